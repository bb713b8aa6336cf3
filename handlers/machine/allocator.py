"""Makes glibc reuse freed memory.

By default every large tensor is mapped afresh, and faulting its pages in takes up to half of a
forward pass. Other C libraries are left alone.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_AT = 0.9


def reuse_freed_memory() -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


class HeapLimit:
    """A heap that is never trimmed fragments, so it is trimmed when the process nears a limit."""

    def __init__(self) -> None:
        release_freed_memory()
        self._idle = _resident_bytes()

    def keep_within(self, budget: int) -> None:
        if _resident_bytes() - self._idle > _TRIM_AT * budget:
            release_freed_memory()


def _resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return 0


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
