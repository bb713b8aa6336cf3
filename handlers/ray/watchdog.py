"""The watchdog, in a process where Ray's own threads use enough CPU to look like progress."""

from __future__ import annotations

import threading
import time

import psutil

from ..worker.watchdog import _BUSY_SHARE, Watchdog


def other_threads() -> set[int]:
    """Before the model is loaded, these are Ray's. Empty where psutil has no real thread ids."""
    ids, own = {thread.id for thread in psutil.Process().threads()}, threading.get_native_id()
    return ids - {own} if own in ids else set()


class RayWatchdog(Watchdog):
    def __init__(self, timeout: float, ignored_threads: set[int]) -> None:
        super().__init__(timeout)
        self._ignored, self._owner = ignored_threads, threading.get_ident()
        self._last: tuple[float, float] | None = None

    def progress(self) -> None:
        # From another thread, it only means that the process has been using the CPU.
        if threading.get_ident() == self._owner or self._model_is_busy():
            super().progress()

    def _model_is_busy(self) -> bool:
        threads = (each for each in psutil.Process().threads() if each.id in self._ignored)
        used = time.process_time() - sum(each.user_time + each.system_time for each in threads)
        last, self._last = self._last, (used, time.monotonic())
        return last is None or used - last[0] > _BUSY_SHARE * (self._last[1] - last[1])
