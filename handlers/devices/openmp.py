"""Steers torch's OpenMP threads: how they treat denormals, and whether they spin.

Between two operators these threads spin for milliseconds, which is fastest on an idle machine. On a
shared one, each spins while the thread that it waits for has no core, and both processes crawl.
libgomp reads GOMP_SPINCOUNT only when torch is imported, which is often before us. But it also
spins only briefly while it has more threads than there are cores. So while this process has to wait
for cores, it keeps a second team of threads asleep.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..host.machine import user_chose_the_spin

SCHEDULER_FIGURES = Path("/proc/thread-self/schedstat")

_SAMPLE_NANOSECONDS = 50_000_000
_CROWDED, _QUIET = 0.25, 0.05
"""The time that a thread has waited for a core, as a share of the time that it has run."""
_FLOAT_STATE_BYTES = 64
_FEW_VALUES = 2**20
_REFLUSH_SECONDS = 1
"""libgomp replaces threads when a team's size changes."""

_earlier, _lock = threading.local(), threading.Lock()
_release: threading.Event | None = None


@cache
def parallel_call() -> Any:
    """libgomp's function that runs a C function on each thread of torch's team, or None."""
    with suppress(OSError, AttributeError):
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    return None


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Makes torch's threads treat denormals as zero, since some CPUs are far slower on them."""
    if sys.platform != "linux" or not parallel_call():
        yield
        return
    libm = _libraries()
    earlier, flushing = (ctypes.create_string_buffer(_FLOAT_STATE_BYTES) for _ in range(2))
    libm.fegetenv(earlier)
    torch.set_flush_denormal(True)  # which changes this thread alone
    libm.fegetenv(flushing)
    now, flushed_at = time.monotonic(), getattr(_earlier, "flushed_at", None)
    if flushed_at is None or now - flushed_at > _REFLUSH_SECONDS:
        parallel_call()(libm.fesetenv, flushing, torch.get_num_threads(), 0)
        _earlier.flushed_at = None if flushed_at is None else now
    try:
        yield
    finally:
        if flushed_at is None:
            parallel_call()(libm.fesetenv, earlier, torch.get_num_threads(), 0)
        else:
            libm.fesetenv(earlier)


def leave_the_team_flushing() -> None:
    """For a server's computing thread, whose team does little else. Each change would wake it."""
    _earlier.flushed_at = -math.inf


def sparing_the_team(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Keeps a few quick passes over a small tensor on this thread.

    Each would end by waiting for the whole team, and so for any core that a codec has taken.
    """
    return on_this_thread() if tensor.is_cpu and tensor.numel() <= _FEW_VALUES else nullcontext()


@contextmanager
def on_this_thread() -> Iterator[None]:
    if not parallel_call():
        yield
        return
    # Unlike `torch.set_num_threads`, this keeps oneDNN's cache.
    threads, set_threads = torch.get_num_threads(), _libraries().omp_set_num_threads
    set_threads(1)
    was_alone, _earlier.is_alone = is_on_this_thread(), True
    try:
        yield
    finally:
        _earlier.is_alone = was_alone
        set_threads(threads)


def is_on_this_thread() -> bool:
    return getattr(_earlier, "is_alone", False)


@cache
def _libraries() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def adapt_to_neighbours() -> None:
    """Call it often, from the thread that runs the model."""
    global _release
    if sys.platform != "linux" or user_chose_the_spin():
        return
    if torch.get_num_threads() < 2 or not parallel_call() or (share := _waiting_share()) is None:
        return
    with _lock:
        if share > _CROWDED and not _release:
            _release = threading.Event()
            threading.Thread(target=_keep_a_team_asleep, args=[_release], daemon=True).start()
        elif share < _QUIET and _release:
            _release.set()
            _release = None


def _waiting_share() -> float | None:
    """None until this thread has run long enough to tell."""
    if time.monotonic_ns() - getattr(_earlier, "sampled_at", 0) < _SAMPLE_NANOSECONDS:
        return None
    _earlier.sampled_at = time.monotonic_ns()
    try:
        ran, waited = map(int, SCHEDULER_FIGURES.read_bytes().split()[:2])
    except (OSError, ValueError):
        return 1.0  # giving way without need costs far less than spinning in a crowd
    ran_before, waited_before = getattr(_earlier, "figures", (0, 0))
    if ran - ran_before + waited - waited_before < _SAMPLE_NANOSECONDS:
        return None
    _earlier.figures = ran, waited
    return (waited - waited_before) / max(1, ran - ran_before)


def _keep_a_team_asleep(release: threading.Event) -> None:
    """A team lives as long as the thread that started it."""
    parallel_call()(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    release.wait()
