"""Every runtime, in the order in which `runtime=auto` tries them: the slow to start come last."""

from __future__ import annotations

from .compiled import CompiledRuntime
from .cuda_graphs import CudaGraphRuntime
from .eager import EagerRuntime
from .interface import Runtime
from .native import NativeRuntime
from .onnx_runtime import OnnxRuntime
from .open_vino import OpenVinoRuntime

RUNTIMES: dict[str, type[Runtime]] = {
    runtime.name: runtime
    for runtime in (
        NativeRuntime,
        EagerRuntime,
        CudaGraphRuntime,
        OnnxRuntime,
        OpenVinoRuntime,
        CompiledRuntime,
    )
}
