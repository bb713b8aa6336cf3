"""ONNX Runtime on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import telemetry
from ..loading.network import Network
from .interface import Runtime
from .onnx_export import onnx_model


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    package = "onnxruntime"
    memory_factor = 3.0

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
        self._session = onnxruntime.InferenceSession(
            onnx_model(network), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"image": images.contiguous().numpy()})[0])
