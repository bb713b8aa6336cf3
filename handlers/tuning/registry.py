"""Every target, in the order in which `runtime=auto` tries them: the slow to start come last."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from ..core.settings import RUNTIME_NAMES
from ..errors import summarise
from ..host import extensions
from ..loading.user_code import answer_to_public_name
from ..runtimes.compiled import CompiledRuntime
from ..runtimes.cuda_graphs import CudaGraphRuntime
from ..runtimes.eager import EagerRuntime
from ..runtimes.exported import LiteRtRuntime, OnnxRuntime, OpenVinoRuntime
from ..runtimes.interface import Runtime
from ..targets.cpu.target import CpuTarget
from ..targets.cuda.target import TritonTarget
from ..targets.interface import Target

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


_IN_ORDER: list[type[Target]] = [
    CpuTarget,
    TritonTarget,
    EagerRuntime,
    CudaGraphRuntime,
    OnnxRuntime,
    OpenVinoRuntime,
    *_of_other_packages(),
    CompiledRuntime,
]
TARGETS = {target.name: target for target in _IN_ORDER}


def target_named(name: str) -> type[Target]:
    """Also knows the runtime that only a TFLite file can have."""
    return LiteRtRuntime if name == LiteRtRuntime.name else TARGETS[name]
