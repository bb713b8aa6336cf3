"""Puts a child process's end into words."""

from __future__ import annotations

import signal


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"{signal.strsignal(-status)} (signal {-status}){hint}"
