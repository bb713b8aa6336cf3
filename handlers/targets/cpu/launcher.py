"""What every kernel of one target shares: the library, scratch memory and the packed weights."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler.weights import WeightCache
from ...devices.arena import Arena
from ...devices.openmp import is_on_this_thread
from ..interface import Launch, Values, Window
from .library import Library


class Launcher:
    def __init__(self, library: Library, threads: int, uses_levels: bool) -> None:
        """With `uses_levels`, matrix products take 16-bit integers wherever that is faster."""
        self.library, self.threads, self.uses_levels = library, threads, uses_levels
        self.pitch, self.lanes, self.panel = library.pitch, library.lanes, library.panel
        self.arena = Arena()
        """Among the bands, what outlives a run would split the gap that the next one needs."""
        self._callers, self._weights = threading.local(), WeightCache(torch.device("cpu"))

    def packed(
        self, weight: Tensor, kind: Hashable, make: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        def in_the_arena() -> list[Tensor]:
            return [self.arena.empty(form.shape, form.dtype).copy_(form) for form in make()]

        return self._weights.get(weight, kind, in_the_arena)

    def team(self, is_tiny: bool = False) -> int:
        """How many threads a kernel that this thread launches now runs on."""
        return 1 if is_tiny or is_on_this_thread() else self.threads

    def run(self, kernel: str, job: Any, is_tiny: bool = False, sum_floats: int = 0) -> None:
        """What its tasks add up for a norm lies in the scratch memory, until the next call."""
        threads, own = self.team(is_tiny), self._callers
        floats = job.scratch_floats * threads
        if getattr(own, "floats", 0) < floats + sum_floats:
            own.memory = self.arena.empty([floats + sum_floats]).zero_()
            own.floats, own.address = len(own.memory), own.memory.data_ptr()
        job.scratch = own.address
        if sum_floats:
            job.partials = own.address + 4 * floats
        self.library.run(kernel, job, threads)

    def launch(self, kernel: str, job: Any, *kept: object) -> Launch:
        """`kept` is what the job points at."""

        def run(values: Values, _: object = kept) -> None:
            self.run(kernel, job, values.is_tiny)

        return run


class Rows:
    """The addresses of the rows that a kernel reads. They hold as long as this lives."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows, self._rows, self._table = windows, list[Any](), array("q")
        for top, pieces in windows:
            first, *others = (_rows(p.data_ptr(), 4 * p.stride(2), p.shape[2]) for p in pieces)
            self._rows.append(rows := sum(others, first))
            self._table.extend((rows.buffer_info()[0], top, len(rows)))
        self.address = self._table.buffer_info()[0]


@lru_cache(64)
def _rows(start: int, down: int, count: int) -> array[int]:
    """Layers of one shape take turns at the same few places."""
    return array("q", np.arange(start, start + count * down, down).tobytes())
