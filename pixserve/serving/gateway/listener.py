"""The socket that clients reach, served by uvicorn in a thread."""

from __future__ import annotations

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import uvicorn

from ...handlers.errors import ServerError
from ..hosting import Hosting
from .app import Gateway

T = TypeVar("T")

_LAST_REPLIES_SECONDS = 2
_IDLE_SECONDS = 620
"""Longer than load balancers keep a connection, so that it is never we who close one in use."""


class Listener:
    def __init__(self, gateway: Gateway, hosting: Hosting) -> None:
        self._gateway, self._hosting = gateway, hosting
        try:
            listening = socket.create_server((hosting.host, hosting.port))
        except OSError as error:
            raise ServerError(
                f"Cannot listen on {hosting.host}:{hosting.port}: {error.strerror}. "
                "Choose another `--port`."
            ) from None
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = listening.getsockname()[1]
        config = uvicorn.Config(
            gateway,
            interface="asgi3",
            lifespan="off",
            ws="none",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
            ssl_certfile=hosting.tls_cert,
            ssl_keyfile=hosting.tls_key,
        )
        config.load()  # here, where its errors reach the caller
        self._server, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        serving = self._server.serve([listening])
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[serving], daemon=True
        )
        self._thread.start()

    def between_requests(self, action: Callable[[], T]) -> T:
        """Runs it on the gateway's own thread."""

        async def run() -> T:
            return action()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def drain(self) -> None:
        """New requests are refused in words, not by a closed port, until the old ones are done."""
        deadline = time.monotonic() + self._hosting.drain_seconds
        self._gateway.stopping = True
        while self._gateway.accepted and time.monotonic() < deadline:
            time.sleep(0.02)
        for model in self._gateway.models.values():
            model.give_up("The server stopped before this request was done. Send it to another.")
        self._server.should_exit = True
        self._thread.join()
