"""Ends a frozen worker from outside, so that its server restarts it.

The watchdog lives inside the worker and runs only during a request. It cannot see a process that
was stopped, or one whose interpreter a native call holds between requests. So a thread sends beats
down a pipe, and a small process kills the worker when they stop. Run as a script, this file is that
process, so it imports only the standard library.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time

_BEAT_SECONDS = 0.5
_SLACK_SECONDS = 2
"""The watchdog goes first where it can, because it also says where the worker is stuck."""

_timeout: float | None = None


def watch(timeout: float) -> None:
    """From now on, this process is killed once its Python code has not run for so long."""
    import subprocess
    import threading

    global _timeout
    is_watched, _timeout = _timeout is not None, timeout
    if not is_watched:
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(timeout)]
        watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

        def beat() -> None:
            while watcher.stdin and watcher.poll() is None:
                watcher.stdin.write(b"%f\n" % (_timeout or timeout))
                time.sleep(_BEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()


def _listen(worker: int, timeout: float) -> None:
    # Counting the missed beats, unlike reading a clock, forgives a pause of the whole machine.
    missed = 0
    while os.getppid() == worker:
        if select.select([0], [], [], _BEAT_SECONDS)[0]:
            if not (beats := os.read(0, 2**16).split()):
                return
            missed, timeout = 0, float(beats[-1])
        elif (missed := missed + 1) * _BEAT_SECONDS > timeout + _SLACK_SECONDS:
            try:
                print(
                    f"pixserve: The worker {worker} was frozen for {timeout:g} s, and is being "
                    "ended. If a native call of the model takes that long, raise `stall_seconds`.",
                    flush=True,
                )
            finally:
                os.kill(worker, signal.SIGKILL)
            return


if __name__ == "__main__":
    _listen(int(sys.argv[1]), float(sys.argv[2]))
