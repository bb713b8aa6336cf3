"""Every runtime, in the order in which `runtime=auto` tries them."""

from __future__ import annotations

from .eager import EagerRuntime
from .interface import Runtime
from .onnx_runtime import OnnxRuntime

RUNTIMES: dict[str, type[Runtime]] = {
    runtime.name: runtime for runtime in (EagerRuntime, OnnxRuntime)
}
