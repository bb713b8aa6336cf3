"""Reusing freed memory, because faulting fresh pages in takes up to half of a forward pass.

glibc is told to keep what tensors free, and bands come from an arena that is mapped once.
"""

from __future__ import annotations

import bisect
import ctypes
import gc
import math
import mmap
import os
import platform
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_AT = 0.9
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SECONDS_BETWEEN_LOOKS = 0.01
"""A look takes as long as a small layer does."""


def reuse_freed_memory() -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """For work that makes many lasting objects, such as imports and graphs.

    Python would walk all of torch's objects again and again meanwhile.
    """
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS) if usual[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class HeapLimit:
    """A heap that is never trimmed fragments, so it is trimmed when the process nears a limit."""

    def __init__(self) -> None:
        release_freed_memory()
        self._idle, self._looked_at = _resident_bytes(), 0.0

    def keep_within(self, budget: int) -> None:
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = time.monotonic()
        if _resident_bytes() - self._idle > _TRIM_AT * budget:
            release_freed_memory()


def _resident_bytes() -> int:
    try:
        file = os.open("/proc/self/statm", os.O_RDONLY)  # a file object would take longer
    except OSError:
        return 0
    try:
        return int(os.read(file, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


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
        try:
            region = mmap.mmap(-1, max(size, _REGION_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        with suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        self._regions.append(region)
        self._gaps.append((len(self._regions) - 1, 0, len(region)))
        return len(self._gaps) - 1
