"""How `pixserve replace` reaches a running `pixserve serve`, on either engine.

The socket is in Linux's abstract namespace, so no file is left behind and no network reaches it.
A model is code to run, so each end first checks that the other is the same user.
"""

from __future__ import annotations

import logging
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..archiver.finding import ForeignArchive, ModelSpec
from ..handlers.core.failures import is_ours, own_fault
from ..handlers.errors import PixserveError, ServerError, SettingsError, summarise
from .server import Server

logger = logging.getLogger("pixserve")

Replacement = ModelSpec | ForeignArchive | None
"""None stands for the version before."""

_CREDENTIALS = struct.Struct("iII")
"""Process, user and group."""


@contextmanager
def taking_replacements(server: Server) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_address(server.port))
            listener.listen()
        except (OSError, ServerError) as error:
            logger.warning("`pixserve replace` cannot reach this server. %s", summarise(error))
        else:
            threading.Thread(target=_accept, args=(listener, server), daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone would not wake `accept`


@contextmanager
def connection_to(port: int) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(_address(port)) or not _is_same_user(connection):
            raise ServerError(
                f"No `pixserve serve` of yours is ready on port {port}. Give its `--port`, and run "
                "this as the same user, on the same machine or in the same container."
            )
        yield connection


def ask_to_replace(
    connection: socket.socket, name: str | None, model: Replacement, force: bool
) -> str:
    """Returns the name once the new model serves under it. Its files must last until then."""
    try:
        connection.sendall(pickle.dumps((name, model, force)))
        with connection.makefile("rb") as replies:
            outcome: str | PixserveError = pickle.load(replies)
    except (OSError, EOFError):
        raise ServerError("The server stopped before it could replace the model.") from None
    if isinstance(outcome, PixserveError):
        raise outcome
    return outcome


def _accept(listener: socket.socket, server: Server) -> None:
    with suppress(OSError):
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=_answer, args=(connection, server), daemon=True).start()


def _answer(connection: socket.socket, server: Server) -> None:
    with suppress(OSError), connection, connection.makefile("rb") as requests:
        if not _is_same_user(connection) or not requests.peek():
            return
        outcome: str | PixserveError
        try:
            outcome = _replace(server, *pickle.load(requests))
        except Exception as error:
            logger.debug("The traceback of the failed replacement:", exc_info=True)
            is_bug = is_ours(error) and not isinstance(error, PixserveError | OSError)
            cause = own_fault(error) if is_bug else summarise(error)
            outcome = ServerError(f"{cause} Nothing was replaced.")
            logger.warning("%s", outcome)
        connection.sendall(pickle.dumps(outcome))


def _replace(server: Server, name: str | None, model: Replacement, force: bool) -> str:
    name = name or (server.names[0] if len(server.names) == 1 else model.name if model else "")
    if name not in server.names:
        raise SettingsError(f"Say which model with `--name`: {', '.join(server.names)}.")
    if model:
        server.replace(name, model, force=force)
    else:
        server.rollback(name, force=force)
    logger.info("Replaced the model %s.", name)
    return name


def _address(port: int) -> str:
    if sys.platform != "linux":
        raise ServerError("`pixserve replace` needs Linux. In Python, use `Server.replace`.")
    return f"\0pixserve-{os.getuid()}-{port}"


def _is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.getuid())
