"""The sockets that clients reach, served by uvicorn on an event loop in its own thread."""

from __future__ import annotations

import asyncio
import gc
import resource
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvicorn
import uvloop
from starlette.types import ASGIApp

from ...handlers.errors import ServerError, SettingsError
from ..hosting import Hosting
from . import connection
from .app import Gateway
from .visit import PIECE_BYTES

T = TypeVar("T")

_MOST_OPEN_FILES, _BACKLOG = 2**16, 2048
_TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25
"""conda-forge builds Python against old headers, so its `socket` lacks the name."""
_PLAIN: dict[str, Any] = {
    "http": connection.Connection,
    "interface": "asgi3",
    "lifespan": "off",
    "ws": "none",
    "log_level": "warning",
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "timeout_keep_alive": connection.IDLE_SECONDS,
}


class Listener:
    def __init__(self) -> None:
        # The usual limit of 1,024 would let a few clients take every connection.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_OPEN_FILES if hard < 0 else min(hard, _MOST_OPEN_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def listen(self, gateway: Gateway, hosting: Hosting) -> tuple[int, int]:
        """Returns the gateway's port and its metrics' port."""
        self._gateway, tls = (
            gateway,
            {"ssl_certfile": hosting.tls_cert, "ssl_keyfile": hosting.tls_key},
        )
        gc.freeze()  # or a full collection would hold requests up while it walks every import
        self._server, port = self.serve(gateway, hosting.host, hosting.port, **tls)
        return port, self.serve(gateway.metrics, hosting.metrics_host, hosting.metrics_port)[1]

    def renew_certificate(self) -> None:
        """Connections that are open keep the one that they began with."""
        config = self._server.config
        fresh = uvicorn.Config(
            config.app, ssl_certfile=config.ssl_certfile, ssl_keyfile=config.ssl_keyfile, **_PLAIN
        )
        try:
            fresh.load()
        except OSError as error:  # the files have changed once more
            raise SettingsError(f"Cannot load the certificate: {error}. Copy it again.") from None
        config.ssl = fresh.ssl

    def between_requests(self, action: Callable[[], T]) -> T:
        """Runs it on the gateway's own thread, and returns its result."""

        async def run() -> T:
            return action()

        return self.wait_for(run())

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def is_busy(self) -> bool:
        """Whether an accepted request lacks its reply, or a client has yet to take all of one."""

        def busy() -> bool:
            connections: Any = self._server.server_state.connections
            unsent = (each.transport.get_write_buffer_size() for each in connections)
            return bool(self._gateway.accepted) or any(unsent)

        return self.between_requests(busy)

    def serve(self, app: ASGIApp, host: str, port: int, **tls: Any) -> tuple[uvicorn.Server, int]:
        """Returns the running server and the port that it took."""
        try:
            listening = socket.create_server((host, port), backlog=_BACKLOG)
        except OSError as error:
            raise ServerError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port."
            ) from None
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel would hold megabytes of each unread reply, and hide a slow reader's progress.
        with suppress(OSError):
            listening.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, PIECE_BYTES)
        with suppress(AttributeError):  # Linux hands a connection over with its first bytes
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        config = uvicorn.Config(app, **_PLAIN, **tls)
        config.load()  # here, where its errors reach the caller
        server = uvicorn.Server(config)
        asyncio.run_coroutine_threadsafe(server.serve(sockets=[]), self.loop)
        self.loop.call_soon_threadsafe(_accept, listening, server)
        return server, listening.getsockname()[1]


def _accept(listening: socket.socket, server: uvicorn.Server) -> None:
    """uvloop would take one connection a round, so /ping would wait behind a burst of uploads.

    This takes them all at once. Those that are seen to bring a body then start one by one.
    """
    loop, turns, starting = asyncio.get_running_loop(), asyncio.Lock(), set[asyncio.Task[None]]()
    protocol = partial(connection.Connection, server.config, server.server_state, {})

    async def start(client: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionError):
            if client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"P":  # POST or PUT
                async with turns:
                    await asyncio.sleep(0)
        with suppress(OSError):  # the client has left, or its TLS is wrong
            await loop.connect_accepted_socket(protocol, client, ssl=server.config.ssl)

    def take_all() -> None:
        try:
            for _ in range(_BACKLOG):
                starting.add(task := loop.create_task(start(listening.accept()[0])))
                task.add_done_callback(starting.discard)
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # no file or memory is left, and trying again at once would spin
            loop.remove_reader(listening)
            loop.call_later(0.1, loop.add_reader, listening, take_all)

    listening.setblocking(False)
    loop.add_reader(listening, take_all)
