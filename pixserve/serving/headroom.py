"""How much memory the host and its GPUs can spare for another model."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..handlers.host import machine
from ..handlers.metrics import gpu

_KEPT_SHARE, _MOST_KEPT_BYTES = 0.1, 2**31
"""So much stays free for the work of the models that are loaded."""
_GPU_LOOK_SECONDS = 15
"""A look at the GPUs starts a process."""
_LEAST_GPU_BYTES = 64 * 2**20
"""CUDA's context alone takes more, so a smaller change is another program's."""


@dataclass(frozen=True)
class Memory:
    """Bytes on the host, and on the fullest GPU."""

    host: float = 0
    gpu: float = 0

    def __add__(self, other: Memory) -> Memory:
        return Memory(self.host + other.host, self.gpu + other.gpu)

    def __sub__(self, other: Memory) -> Memory:
        return Memory(self.host - other.host, self.gpu - other.gpu)

    def overlaps(self, lacking: Memory) -> bool:
        """Whether a model that takes this much takes any of the kind of memory that is lacking."""
        return lacking.host > 0 or (lacking.gpu > 0 and self.gpu > 0)


class Headroom:
    def __init__(self, is_local: bool) -> None:
        """Of workers on other machines nothing is known, so there it always seems ample."""
        self._is_local, self._has_gpus = is_local, is_local
        self._on_gpus: dict[int, float] = {}
        self._looked_at = -math.inf

    def spare(self, is_fresh: bool = False) -> Memory:
        if not self._is_local:
            return Memory(math.inf, math.inf)
        on_gpu = min(self._look_at_gpus(is_fresh).values(), default=math.inf)
        return Memory(_beyond_reserve(machine.available_memory(), machine.host_memory()), on_gpu)

    def measure_from_now(self) -> Callable[[list[int]], Memory]:
        """Returns a function that says what these workers, which start after now, have taken."""
        before = self._look_at_gpus(is_fresh=True)

        def taken_by(pids: list[int]) -> Memory:
            host, after = 0, self._look_at_gpus(is_fresh=True)
            for pid in pids if self._is_local else ():
                with suppress(psutil.Error):
                    host += psutil.Process(pid).memory_full_info().uss
            on_gpu = max((before[each] - after[each] for each in before.keys() & after), default=0)
            return Memory(host, on_gpu if on_gpu > _LEAST_GPU_BYTES else 0)

        return taken_by

    def _look_at_gpus(self, is_fresh: bool) -> dict[int, float]:
        if self._has_gpus and (is_fresh or time.monotonic() - self._looked_at > _GPU_LOOK_SECONDS):
            is_first, self._looked_at = self._looked_at < 0, time.monotonic()
            self._on_gpus = {
                index: _beyond_reserve(
                    2**20 * (read["total"] - read["used"]), 2**20 * read["total"]
                )
                for index, read in gpu.readings()[0].items()
                if _is_visible(index) and {"used", "total"} <= read.keys()
            }
            self._has_gpus = bool(self._on_gpus) or not is_first
        return self._on_gpus


def _beyond_reserve(free: float, total: float) -> float:
    return free - min(_KEPT_SHARE * total, _MOST_KEPT_BYTES)


def _is_visible(index: int) -> bool:
    """GPUs that are named by UUID cannot be told apart here, so then all count."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    return given is None or "GPU-" in given or str(index) in given.replace(" ", "").split(",")
