"""ONNX Runtime on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import telemetry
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
        telemetry.switch_off()
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        # Its arena and its plans grow with every new size. malloc reuses memory without that.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # Its threads would otherwise spin on while the reply is encoded.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model = onnx_model(network)
        model = quantised(model, network) if precision == "int8" else model
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"image": images.contiguous().numpy()})[0])
