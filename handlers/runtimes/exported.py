"""A model that came as ONNX, IR, TFLite or a SavedModel, run by its own executor."""

from __future__ import annotations

from torch import Tensor

from ..executors.interface import Executor
from ..loading.network import Network
from .interface import Runtime


class ExportedRuntime(Runtime):
    def __init__(self, network: Network, executor: Executor, threads: int) -> None:
        super().__init__(network, "exported", threads)
        executor.use_threads(threads)
        self._executor = executor
        self.name = executor.name  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        return self.network.module(images)

    @property
    def label(self) -> str:
        return self._executor.label

    @property
    def is_reference(self) -> bool:
        return True
