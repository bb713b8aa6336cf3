"""The inside of a `Child`. It answers its parent's calls until the parent hangs up or dies."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from ..handlers.core.failures import own_fault
from ..handlers.core.values import printable
from ..handlers.errors import PixserveError, ServerError, SettingsError, install_hint, summarise

RAY_HINT = install_hint("ray", "'ray[data,serve]==2.61.*'")
FIELDS = "fields"
"""The attribute of a log record that holds its parts by name, for a log in JSON."""


class Parent(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(
            "log", record.levelno, (printable(record.getMessage()), getattr(record, FIELDS, {}))
        )

    def event(self, *values: Any) -> None:
        self.send("event", 0, values)

    def send(self, kind: str, key: int, value: Any) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, key, value))


class _Calls:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self.service: Any = None

    def answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            action = getattr(self.service, method) if method else self._create
            self._parent.send("result", number, action(*arguments))
        except PixserveError as error:
            self._parent.send("error", number, error)
        except Exception as error:
            traceback.print_exc()
            theirs = ServerError(f"Ray failed: {summarise(error)}. Use --verbose for its log.")
            self._parent.send("error", number, theirs if _is_rays(error) else own_fault(error))
        if not method:  # this thread may have started Ray's processes, which would end with it
            threading.Event().wait()

    def _create(self, service: str, *arguments: Any) -> None:
        try:
            self.service = resolve_name(service)(self._parent, *arguments)
        except ImportError as error:
            whose, hint = (
                ("Ray", RAY_HINT) if _is_rays(error) else ("pixserve", "Install it again.")
            )
            raise SettingsError(f"{whose} is incomplete: {summarise(error)}. {hint}") from None


def _is_rays(error: Exception) -> bool:
    """TorchServe is another process, whose failures are reported by the code that calls it."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    modules += [error.name or ""] if isinstance(error, ImportError) else []
    owners = [name.partition(".")[0] for name in modules]
    return next((name for name in reversed(owners) if name in {"ray", "pixserve"}), "") == "ray"


def main() -> None:
    descriptor, _ = sys.argv[1:]  # the second is there for `ps` to show
    os.set_inheritable(int(descriptor), False)
    connection, folder = Connection(int(descriptor)), Path.cwd()
    parent, logger = Parent(connection), logging.getLogger("pixserve")
    logger.addHandler(parent)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    calls = _Calls(parent)
    with suppress(EOFError, OSError):
        while True:
            threading.Thread(target=calls.answer, args=connection.recv(), daemon=True).start()
    try:
        if calls.service:
            calls.service.leave()
    finally:
        _vanish(folder)


def _vanish(folder: Path) -> None:
    """Kills every process below this one. None keeps anything that is worth an orderly end."""
    # Ray ends this process soon after it sees the others dead, so until last they are only paused.
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.suspend()
    family = psutil.Process().children(recursive=True)
    shutil.rmtree(folder, ignore_errors=True)
    for process in reversed(family):
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
