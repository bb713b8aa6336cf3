"""Steers glibc's heap and Python's collector. It imports no torch, so it can surround that import.

glibc is told to keep what tensors free, because faulting fresh pages in takes up to half of a
forward pass.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGEST_REUSED_BYTES = 2**25
_TRIM_AT = 0.9
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SECONDS_BETWEEN_LOOKS = 0.01
"""A look takes as long as a small layer does."""


def reuse_freed_memory() -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def reuse_some_freed_memory() -> None:
    """For a process that passes bodies on. It keeps up to 64 MiB, and gives the rest back."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED_BYTES)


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
        if self.growth > _TRIM_AT * budget:
            release_freed_memory()

    @property
    def growth(self) -> int:
        """The bytes that the process has taken since it was idle."""
        return _resident_bytes() - self._idle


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
