"""Ends a worker that is stuck, so that its server restarts it. A long job that moves lives on.

TorchServe's own `responseTimeout` cannot tell the two apart, so archives set it out of the way.
"""

from __future__ import annotations

import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STDERR = 2
_BUSY_SHARE = 0.05
_REARM_SECONDS = 0.25


class Watchdog:
    """Enter it while there is work. Arming starts a thread, so it stays armed in short gaps."""

    def __init__(
        self, timeout: float, cpu_seconds: Callable[[], float] = time.process_time
    ) -> None:
        self._timeout, self._cpu_seconds = timeout, cpu_seconds
        self._armed_at, self._is_busy = float("-inf"), False
        self._lock = threading.Lock()
        self._disarmer: threading.Thread | None = None
        self._pass: object = None
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> Watchdog:
        with self._lock:
            self._is_busy = True
        self.progress()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_busy = False
            if time.monotonic() - self._armed_at > _REARM_SECONDS:
                self._disarm()
            elif not self._disarmer:
                self._disarmer = threading.Timer(_REARM_SECONDS, self._disarm_if_idle)
                self._disarmer.daemon = True
                self._disarmer.start()

    def progress(self) -> None:
        """Any thread may call it."""
        if time.monotonic() - self._armed_at > _REARM_SECONDS:
            with self._lock:
                if self._is_busy:
                    self._armed_at = time.monotonic()
                    faulthandler.dump_traceback_later(self._timeout, file=_STDERR, exit=True)

    def _disarm_if_idle(self) -> None:
        with self._lock:
            self._disarmer = None
            if not self._is_busy:
                self._disarm()

    def _disarm(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._armed_at = float("-inf")

    @contextmanager
    def while_computing(self) -> Iterator[None]:
        """One forward pass cannot report its progress, so using the CPU counts as progress."""
        if not self._watcher:
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        outer, self._pass = self._pass, self._pass or object()
        try:
            yield
        finally:
            self._pass = outer

    def _watch(self) -> None:
        """Reading the clock may be slow, so it is read here, and seldom."""
        interval, seen, used = self._timeout / 5, None, None
        while True:
            time.sleep(interval)
            last, seen, before = seen, self._pass, used
            used = self._cpu_seconds() if seen else None
            if seen is last and used and before and used - before > _BUSY_SHARE * interval:
                self.progress()
