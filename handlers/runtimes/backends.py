"""The runtimes that hand the network to a backend, as its own file or as an ONNX export."""

from __future__ import annotations

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.onnx_runtime import session_options
from ..backends.open_vino import compile_for_cpu, core
from ..loading.network import Network
from .interface import Runtime
from .onnx_export import onnx_model, quantised


class ExportedRuntime(Runtime):
    def __init__(self, network: Network, backend: Backend, threads: int) -> None:
        super().__init__(network, "exported", threads)
        backend.use_threads(threads)
        self._backend = backend
        self.name = backend.name  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        return self.network.module(images)

    @property
    def label(self) -> str:
        return self._backend.label

    @property
    def is_reference(self) -> bool:
        return True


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
