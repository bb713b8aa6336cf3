"""ONNX Runtime on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ..executors.onnx_runtime import session_options
from ..loading.network import Network
from .int8 import quantised
from .interface import Runtime
from .onnx_export import onnx_model


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    package = "onnxruntime"
    precisions = ("fp32", "int8")
    memory_factor = 4.0

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        options = session_options(self.threads)
        import onnxruntime

        model = onnx_model(network)
        model = quantised(model, network) if precision == "int8" else model
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"image": images.contiguous().numpy()})[0])
