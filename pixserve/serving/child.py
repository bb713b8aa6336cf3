"""The driver process: answers its parent's calls until the parent hangs up or dies."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from ..checking.findings import printable
from ..handlers.errors import PixserveError, ServerError, SettingsError, install_hint, summarise


class Parent(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, printable(record.getMessage()))

    def event(self, *values: Any) -> None:
        self.send("event", 0, values)

    def send(self, kind: str, key: int, value: Any) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, key, value))


class _Child:
    def __init__(self, parent: Parent, service: str, address: str | None) -> None:
        self._parent, self._name, self._address = parent, service, address
        self.service: Any = None

    def answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.service = self.service or self._create()
            self._parent.send("result", number, getattr(self.service, method)(*arguments))
        except PixserveError as error:
            self._parent.send("error", number, error)
        except Exception as error:
            traceback.print_exc()
            failure = ServerError(f"Ray failed: {summarise(error)}. Use --verbose for its log.")
            self._parent.send("error", number, failure)

    def _create(self) -> Any:
        try:
            return resolve_name(self._name)(self._address, self._parent)
        except ImportError as error:
            hint = install_hint("ray", "'ray[data,serve]==2.61.*'")
            raise SettingsError(f"Ray is incomplete: {summarise(error)}. {hint}") from None


def main() -> None:
    descriptor, service, address = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    connection, folder = Connection(int(descriptor)), Path.cwd()
    parent, logger = Parent(connection), logging.getLogger("pixserve")
    logger.addHandler(parent)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    child = _Child(parent, service, address or None)
    with suppress(EOFError, OSError):
        while True:
            threading.Thread(target=_stay, args=[child, connection.recv()], daemon=True).start()
    try:
        if child.service and address:
            child.service.leave()
    finally:
        _vanish(folder)


def _stay(child: _Child, call: tuple[int, str, tuple[Any, ...]]) -> None:
    child.answer(*call)
    if call[0] == 0:  # this thread started Ray's processes, and they would end with it
        threading.Event().wait()


def _vanish(folder: Path) -> None:
    """A Ray of our own keeps nothing that is worth a slow, orderly shutdown."""
    # Ray ends this process soon after it sees the others dead, so until last they are only paused.
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.suspend()
    family = psutil.Process().children(recursive=True)
    shutil.rmtree(folder, ignore_errors=True)
    for process in reversed(family):
        with suppress(psutil.Error):
            process.kill()
    os._exit(0)
