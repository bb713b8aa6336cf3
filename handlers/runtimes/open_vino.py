"""OpenVINO on the CPU. It reads the same ONNX export, with a free height and width."""

from __future__ import annotations

import torch
from torch import Tensor

from ..executors.open_vino import compile_for_cpu, core
from ..loading.network import Network
from .interface import Runtime
from .onnx_export import onnx_model

_PRECISION_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class OpenVinoRuntime(Runtime):
    name = "openvino"
    package = "openvino"
    precisions = ("fp32", "bf16", "fp16")
    memory_factor = 3.0

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        model = core().read_model(onnx_model(network))
        self._model = compile_for_cpu(model, self.threads, _PRECISION_HINTS[precision])

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._model(images.contiguous().numpy())[0])

    def release_memory(self) -> None:
        self._model.release_memory()
