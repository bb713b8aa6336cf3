"""Every runtime, in the order in which `runtime=auto` tries them: the slow to start come last."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from ..core import extensions
from ..core.settings import RUNTIME_NAMES
from ..errors import summarise
from ..loading.user_code import answer_to_public_name
from .backends import LiteRtRuntime, OnnxRuntime, OpenVinoRuntime
from .compiled import CompiledRuntime
from .cuda_graphs import CudaGraphRuntime
from .eager import EagerRuntime
from .interface import Runtime
from .native import NativeRuntime

logger = logging.getLogger("pixserve")


def _of_other_packages() -> Iterator[type[Runtime]]:
    for name, entry in extensions.registered(extensions.RUNTIMES).items():
        try:
            answer_to_public_name()
            runtime = entry.load()
            if runtime.name != name or name in RUNTIME_NAMES:
                raise ValueError("its `name` must be the entry point's, and none of pixserve's")
        except Exception as error:
            logger.warning(
                "The runtime %s (%s) is left out: %s.", name, entry.value, summarise(error)
            )
        else:
            yield runtime


_IN_ORDER: list[type[Runtime]] = [
    NativeRuntime,
    EagerRuntime,
    CudaGraphRuntime,
    OnnxRuntime,
    OpenVinoRuntime,
    *_of_other_packages(),
    CompiledRuntime,
]
RUNTIMES = {runtime.name: runtime for runtime in _IN_ORDER}


def runtime_named(name: str) -> type[Runtime]:
    """Also knows the runtime that only a TFLite file can have."""
    return LiteRtRuntime if name == LiteRtRuntime.name else RUNTIMES[name]
