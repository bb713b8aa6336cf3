"""What a server's processes inherit from ours, on either engine."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ..handlers.core import telemetry
from ..handlers.core.machine import describe_exit
from ..handlers.errors import ServerError, SettingsError, install_hint
from .hosting import TOKEN_VARIABLE


def inherited_environment() -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if k != TOKEN_VARIABLE}
    # Relative paths would change their meaning in a child's own folder.
    for key in {"PIXSERVE_CACHE", "PYTHONPATH"} & environment.keys():
        paths = filter(None, environment[key].split(os.pathsep))
        environment[key] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    return environment


logger = logging.getLogger("pixserve")

_LONGEST_TEMP_FOLDER = 16
"""Ray's sockets lie deep inside it, and their paths may have about 100 bytes."""
_CLEAN_UP_SECONDS = 120
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    # A waiting request finds a free replica by polling, by default as slowly as twice a second.
    "RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S": "0.05",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "2",
}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On Linux too, this keeps Ray from finding an outside address to listen on, by way of 8.8.8.8.
A driver that joins a cluster takes its node's address either way."""
_FOR_OUR_OWN = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through it
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it listens on every interface
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_ROTATION_MAX_BYTES": str(10 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Driver:
    """`call` runs a method of the class `service`, a dotted name, in the child."""

    def __init__(
        self, service: str, address: str | None, on_event: Callable[..., None] | None = None
    ) -> None:
        if not find_spec("ray"):
            hint = install_hint("ray", "'ray[data,serve]==2.61.*'")
            raise SettingsError(f"`--engine ray` needs Ray. {hint}")
        roomy = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        self.folder = Path(tempfile.mkdtemp(prefix="pixserve-", dir=None if roomy else "/tmp"))
        ours, theirs = socket.socketpair()
        start = f"from {__package__}.child import main; main()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), service, address or ""],
                cwd=self.folder,
                env=telemetry.switched_off(_environment(address), self.folder),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._link = _Link(Connection(os.dup(ours.fileno())), on_event)
        self.close = weakref.finalize(self, _close, self.process, ours, self.folder)
        self._lines: deque[str] = deque(maxlen=200)
        self._reader = threading.Thread(
            target=_keep_output, args=[self.process.stdout, self._lines], daemon=True
        )
        self._reader.start()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._link.send(method, arguments).result()
        except EOFError:
            raise self.ended() from None

    def ended(self) -> ServerError:
        if not self.close.alive:
            return ServerError("It has been stopped. Start another.")
        status = describe_exit(self.process.wait())
        self._reader.join(5)
        last = next((line for line in reversed(list(self._lines)) if line), "it logged nothing")
        return ServerError(f"Ray ended with {status}: {last[:500]} Use --verbose for the rest.")


class _Link:
    """Matches replies with calls, and passes the child's log on."""

    def __init__(self, connection: Connection, on_event: Callable[..., None] | None) -> None:
        self._connection, self._on_event = connection, on_event
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers, self._lock = count(), threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        with self._lock:
            number = next(self._numbers)
            reply = self._waiting[number] = Future()
            try:
                self._connection.send((number, method, arguments))
            except OSError:
                raise EOFError from None
            return reply

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._take(*self._connection.recv())
        finally:
            with self._lock:
                self._connection.close()
                for reply in self._waiting.values():
                    reply.set_exception(EOFError())

    def _take(self, kind: str, key: int, value: Any) -> None:
        if kind == "log":
            logger.log(key, "%s", value)
        elif kind == "event" and self._on_event:
            self._on_event(*value)
        elif kind == "error":
            self._waiting.pop(key).set_exception(value)
        else:
            self._waiting.pop(key).set_result(value)


def _environment(address: str | None) -> dict[str, str]:
    own = _FOR_OUR_OWN | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if address is None else {}
    return inherited_environment() | _ALWAYS | ON_LOOPBACK | own


def _keep_output(stream: IO[bytes], lines: deque[str]) -> None:
    with stream:
        for raw in stream:
            lines.append(raw.decode("utf-8", "replace").rstrip())
            logger.debug("%s", lines[-1])


def _close(process: subprocess.Popen[bytes], link: socket.socket, folder: Path) -> None:
    with link, suppress(OSError):
        link.shutdown(socket.SHUT_WR)  # the child takes this as it would our death
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLEAN_UP_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
