"""The gateway's side of the process in cutter.py, which it never waits for blindly."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ...handlers.errors import FileError, ServerError, StoreFull
from ..process import Child

_STOPPED_SECONDS = 5
_TIMES_LONGER_IF_BUSY = 3
"""An encoder may compute for long between two reads, but so does an endless loop."""
_DYING_SECONDS = 5
_MOST_CALLS = 16


class CutterProcess:
    """Its calls may be long, so they have threads of their own."""

    def __init__(self, stall_seconds: int) -> None:
        self._threads, self._stall_seconds = ThreadPoolExecutor(_MOST_CALLS), stall_seconds
        self._child = self._threads.submit(_start)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `ServerError` if the process dies or hangs."""

        def call() -> Any:
            return self._child.result().call(method, *arguments)

        reply = asyncio.wrap_future(self._threads.submit(call))
        # Rounds are counted, and not the clock's seconds, since the whole server may be paused.
        stopped = idle = silent = 0
        before = None
        try:
            while (await asyncio.wait([reply], timeout=1))[1]:
                is_stopped, *now = self._signs()
                stopped = (stopped + 1) * is_stopped
                idle = (idle + 1) * (now == before)
                silent = (silent + 1) * bool(before and now[0] == before[0])
                if (
                    stopped >= _STOPPED_SECONDS
                    or idle >= self._stall_seconds
                    or silent >= _TIMES_LONGER_IF_BUSY * self._stall_seconds
                ):
                    raise ServerError(
                        f"pixserve's process for FFmpeg made no progress for "
                        f"{max(stopped, silent)} s. If it was only slow, raise `stall_seconds`."
                    )
                before = now
            return reply.result()
        finally:
            reply.cancel()

    async def close(self) -> None:
        """It is killed, since every file that it has finished is whole."""

        def kill() -> None:
            if not self._child.exception():
                self._child.result().process.kill()
                self._child.result().close()

        self._threads.shutdown(wait=False)
        # Even a killed process stays for as long as its disk does not answer.
        killing = asyncio.get_running_loop().run_in_executor(None, kill)
        await asyncio.wait([killing], timeout=_DYING_SECONDS)

    def _signs(self) -> tuple[bool, object, object]:
        """Whether it is stopped, what it has read and written, and the CPU time that it has had."""
        with suppress(psutil.Error):
            if self._child.done() and not self._child.exception():
                process = psutil.Process(self._child.result().process.pid)
                is_stopped = process.status() in {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}
                traffic = getattr(process, "io_counters", process.cpu_times)()  # macOS counts none
                return is_stopped, traffic, process.cpu_times()
        return False, object(), object()


def _start() -> Child:
    try:
        return Child(False, None, name="FFmpeg", inside=Path.cwd())
    except FileError as error:
        raise StoreFull(str(error)) from None
