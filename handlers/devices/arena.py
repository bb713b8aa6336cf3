"""The memory that bands come from. It is mapped once, so its pages are faulted in only once."""

from __future__ import annotations

import bisect
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_REGION_BYTES = 2**30
"""Only pages that are touched take memory."""
_GRAIN = mmap.PAGESIZE
_Gap = tuple[int, int, int]
"""A region's number, a start and an end."""


class Arena:
    def __init__(self) -> None:
        self._regions: list[mmap.mmap] = []
        self._gaps: list[_Gap] = []
        # A tensor may die in any thread, even inside `empty`, so it only leaves a note.
        self._returned: deque[_Gap] = deque()
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        size = -(-nbytes // _GRAIN) * _GRAIN
        with self._lock:
            self._take_back()
            index = next((i for i, (_, a, b) in enumerate(self._gaps) if b - a >= size), None)
            index = self._grow(size) if index is None else index
            region, start, end = self._gaps[index]
            self._gaps[index : index + 1] = [(region, start + size, end)] * (start + size < end)
        memory = np.frombuffer(self._regions[region], np.uint8, nbytes, start)
        weakref.finalize(
            memory, self._returned.append, (region, start, start + size)
        ).atexit = False
        flat = torch.from_numpy(memory).view(dtype)
        return flat if len(shape) == 1 else flat.view(*shape)

    def release(self) -> None:
        """Gives the free pages back to the system."""
        with self._lock:
            self._take_back()
            self._drop_free_pages()

    def _drop_free_pages(self) -> None:
        for region, start, end in self._gaps:
            self._regions[region].madvise(mmap.MADV_DONTNEED, start, end - start)

    def _take_back(self) -> None:
        while self._returned:
            region, start, end = gap = self._returned.popleft()
            first = last = bisect.bisect(self._gaps, gap)
            if last < len(self._gaps) and self._gaps[last][:2] == (region, end):
                end, last = self._gaps[last][2], last + 1
            if first and self._gaps[first - 1][::2] == (region, start):
                start, first = self._gaps[first - 1][1], first - 1
            self._gaps[first:last] = [(region, start, end)]

    def _grow(self, size: int) -> int:
        self._drop_free_pages()  # or ever larger blocks would each leave their pages behind
        try:
            region = mmap.mmap(-1, max(size, _REGION_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        with suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        self._regions.append(region)
        self._gaps.append((len(self._regions) - 1, 0, len(region)))
        return len(self._gaps) - 1
