"""The runtimes that hand the network to a backend, as its own file or as an ONNX export."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.onnx_runtime import OnnxBackend
from ..backends.open_vino import OpenVinoBackend
from ..loading.network import Network
from .interface import Runtime
from .onnx_export import onnx_model, quantised


class ExportedRuntime(Runtime):
    follows_inputs = True

    def __init__(self, network: Network, backend: Backend, threads: int) -> None:
        super().__init__(network, "exported", threads)
        backend.use_threads(threads)
        self._backend = backend
        self.name = backend.name  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        return self.network.module(images)

    def abort(self) -> None:
        self._backend.abort()

    @property
    def label(self) -> str:
        return self._backend.label

    @property
    def is_reference(self) -> bool:
        return True


class _OnnxExportRuntime(Runtime):
    """Exports a torch network to ONNX, and runs the export on a backend."""

    backend: ClassVar[type[Backend]]

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        model = onnx_model(network)
        model = quantised(model, network) if precision == "int8" else model
        path = network.source.weights
        self._backend = self.backend(path, "onnx", self.threads, None, model, precision)

    def __call__(self, images: Tensor) -> Tensor:
        outputs = self._backend.run({self._backend.inputs[0].name: images.contiguous().numpy()})
        return torch.from_numpy(next(iter(outputs.values())))

    def abort(self) -> None:
        self._backend.abort()

    def release_memory(self) -> None:
        super().release_memory()
        self._backend.release_memory()


class OnnxRuntime(_OnnxExportRuntime):
    name = package = "onnxruntime"
    backend = OnnxBackend
    precisions = ("fp32", "int8")
    memory_factor = 4.0


class OpenVinoRuntime(_OnnxExportRuntime):
    name = package = "openvino"
    backend = OpenVinoBackend
    precisions = ("fp32", "bf16", "fp16")
    memory_factor = 3.0
