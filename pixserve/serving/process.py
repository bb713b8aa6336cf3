"""Starts the child process that holds a server or a Ray driver, and calls methods in it."""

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
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ..handlers.errors import FileError, ServerError, SettingsError
from ..handlers.host import telemetry
from ..handlers.host.machine import describe_exit
from .child import FIELDS, RAY_HINT
from .hosting import DATABASE_VARIABLE, TOKEN_VARIABLE

logger = logging.getLogger("pixserve")

_LONGEST_TEMP_FOLDER = {"Ray": 14, "TorchServe": 60}
"""Workers' sockets lie inside it, Ray's deeply, and a socket's path may have about 100 bytes."""
_CLEAN_UP_SECONDS = 120
_FOR_ANY_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A waiting request finds a free replica by polling, by default as slowly as twice a second.
    "RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S": "0.05",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "2",
}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On Linux too, this keeps Ray from finding an outside address to listen on, by way of 8.8.8.8.
A driver that joins a cluster takes its node's address either way."""
_FOR_OUR_OWN_RAY = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through it
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it listens on every interface
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_ROTATION_MAX_BYTES": str(10 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Child:
    """A process with a temp folder of its own. Both go when this is closed, or when we die."""

    def __init__(
        self,
        on_ray: bool,
        address: str | None,
        on_event: Callable[..., None] | None = None,
        *,
        name: str | None = None,
        inside: Path | None = None,
    ) -> None:
        """`name` is what errors call it, if it holds no engine. Its folder then lies `inside`."""
        if on_ray and not find_spec("ray"):
            raise SettingsError(f"`--engine ray` needs Ray. {RAY_HINT}")
        engine = name or ("Ray" if on_ray else "TorchServe")
        self._name = f"pixserve's process for {engine}" if name or on_ray else "pixserve's gateway"
        with needing_room():
            roomy = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER.get(engine, 0)
            self.folder = Path(
                tempfile.mkdtemp(prefix="pixserve-", dir=inside or (None if roomy else "/tmp"))
            )
            try:
                environment = telemetry.switched_off(_environment(on_ray, address), self.folder)
            except OSError:
                shutil.rmtree(self.folder)
                raise
        ours, theirs = socket.socketpair()
        path = [str(Path(entry).absolute()) for entry in sys.path]  # so that it finds this pixserve
        start = f"import sys; sys.path[:] = {path!a}; from {__package__}.child import main; main()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), engine],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._socket = ours
        self._link = _Link(Connection(os.dup(ours.fileno())), on_event)
        self.close = weakref.finalize(self, _close, self.process, ours, self.folder)
        self._lines: deque[str] = deque(maxlen=200)
        self._reader = threading.Thread(
            target=_keep_output, args=[self.process.stdout, self._lines], daemon=True
        )
        self._reader.start()

    def create(self, service: str, *arguments: Any) -> None:
        """Makes the child's one object, of the class with this dotted name."""
        self.call("", service, *arguments)

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Runs a method of that object, and returns its result or raises its error."""
        try:
            return self._link.send(method, arguments).result(timeout)
        except EOFError:
            raise self._ended() from None
        except futures.TimeoutError:
            raise ServerError(f"{self._name} does not answer. Use --verbose for its log.") from None

    def hang_up(self) -> None:
        """Has the child end, without waiting for that. A call in progress raises `ServerError`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _ended(self) -> ServerError:
        if not self.close.alive:
            return ServerError("It has been stopped. Start another.")
        status = describe_exit(self.process.wait())
        self._reader.join(5)
        last = next((line for line in reversed(list(self._lines)) if line), "it logged nothing")
        return ServerError(
            f"{self._name} ended with {status}: {last[:500]} Use --verbose for the rest."
        )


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
            logger.log(key, "%s", value[0], extra={FIELDS: value[1]})
        elif kind == "event" and self._on_event:
            self._on_event(*value)
        elif kind == "error":
            self._waiting.pop(key).set_exception(value)
        else:
            self._waiting.pop(key).set_result(value)


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # shutil.copytree gathers its errors in a list.
        reason = error.strerror or error.args[0][0][-1]
        raise FileError(
            f"Cannot write the server's temp folder: {reason}. "
            "Make room, or point TMPDIR at a larger disk."
        ) from None


def _environment(on_ray: bool, address: str | None) -> dict[str, str]:
    hidden = {TOKEN_VARIABLE, DATABASE_VARIABLE}
    environment = {k: v for k, v in os.environ.items() if k not in hidden}
    environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    # Relative paths would change their meaning in the child's own folder.
    for key in {"PIXSERVE_CACHE", "PYTHONPATH"} & environment.keys():
        paths = filter(None, environment[key].split(os.pathsep))
        environment[key] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    if on_ray and address is None:
        environment |= _FOR_OUR_OWN_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return environment | _FOR_ANY_RAY | ON_LOOPBACK if on_ray else environment


def _keep_output(stream: IO[bytes], lines: deque[str]) -> None:
    with stream:
        for raw in stream:
            lines.append(raw.decode("utf-8", "replace").rstrip())
            logger.debug("%s", lines[-1])


def _close(process: subprocess.Popen[bytes], link: socket.socket, folder: Path) -> None:
    with link, suppress(OSError):
        link.shutdown(socket.SHUT_WR)  # the child takes this as it would our death
    process.send_signal(signal.SIGCONT)  # or a stopped one would not see that
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLEAN_UP_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
