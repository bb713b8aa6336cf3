"""The sockets that clients reach, served by uvicorn on an event loop in its own thread."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import httptools
import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...handlers.errors import BadRequest, ServerError
from ..hosting import Hosting
from . import pages
from .app import Gateway
from .log import log_request

T = TypeVar("T")

_LONGEST_URL, _LONGEST_HEADERS = 8 * 2**10, 32 * 2**10
IDLE_SECONDS = 620
"""Longer than load balancers keep a connection, so that it is never we who close one in use."""


class Listener:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def listen(self, gateway: Gateway, hosting: Hosting) -> tuple[int, int]:
        """Returns the gateway's port and its metrics' port."""
        self._gateway, tls = (
            gateway,
            {"ssl_certfile": hosting.tls_cert, "ssl_keyfile": hosting.tls_key},
        )
        self._server, port = self.serve(gateway, hosting.host, hosting.port, **tls)
        return port, self.serve(gateway.metrics, "127.0.0.1", hosting.metrics_port)[1]

    def between_requests(self, action: Callable[[], T]) -> T:
        """Runs it on the gateway's own thread, and returns its result."""

        async def run() -> T:
            return action()

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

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
            listening = socket.create_server((host, port))
        except OSError as error:
            raise ServerError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port."
            ) from None
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        config = uvicorn.Config(
            app,
            http=_Connection,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            **tls,
        )
        config.load()  # here, where its errors reach the caller
        server = uvicorn.Server(config)
        asyncio.run_coroutine_threadsafe(server.serve([listening]), self.loop)
        return server, listening.getsockname()[1]


class _Connection(HttpToolsProtocol):
    """Adds to uvicorn's HTTP/1.1 what a server needs when no proxy stands in front of it.

    It bounds a request's head, closes a silent connection, refuses bad HTTP in our JSON, serves a
    request that offers an upgrade, and records how the client spelled each header's name.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unfinished_head: int | None = None
        self._heard = self.loop.time()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_silent)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._heard = self.loop.time()
        if self._unfinished_head is not None:
            self._unfinished_head += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse_bad_http()
        if (self._unfinished_head or 0) > _LONGEST_URL + _LONGEST_HEADERS:
            self._refuse_bad_http()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unfinished_head = self._header_bytes = 0
        self._spelling = self.scope["spelling"] = {}  # type: ignore[typeddict-unknown-key]

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes > _LONGEST_HEADERS:
            raise ValueError  # the parser passes it on as its own error
        self._spelling[name.lower().decode()] = name.decode()
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unfinished_head = None
        if len(self.url) > _LONGEST_URL:
            raise ValueError
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._heard = self.loop.time()
        super().on_response_complete()

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn starts no request whose body the parser has skipped

    def _without_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, so the head is parsed again without."""
        kept = [(k, v) for k, v in self.headers if k != b"upgrade"]
        if len(kept) == len(self.headers):  # CONNECT
            return self._refuse_bad_http()
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % (self._spelling[k.decode()].encode(), v) for k, v in kept]
        # Later, because a client could otherwise nest these calls as deeply as it likes.
        self.loop.call_soon(self._resume, b"\r\n".join([*lines, b"", rest]))
        return self.transport.pause_reading()

    def _resume(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.data_received(data)

    def _close_if_silent(self) -> None:
        cycle, silent = self.cycle, self.loop.time() - self._heard
        is_open = cycle and not cycle.response_complete
        if silent < IDLE_SECONDS or (is_open and not cycle.more_body):  # it may wait for us
            wait = IDLE_SECONDS - silent % IDLE_SECONDS
            self._timer = self.loop.call_later(wait, self._close_if_silent)
        elif is_open:
            self._refuse("The body stopped arriving. Check Content-Length, and send it again.")
        else:
            self.transport.close()

    def _refuse_bad_http(self) -> None:
        if self.transport.is_closing():
            return
        message = (
            "This is not valid HTTP, or its URL or headers are too long. Check the client, and "
            "that its URL starts with http://."
        )
        size, client = self._refuse(message), self.client[0] if self.client else "-"
        log_request(client, "GET", "/bad-request", 400, size, 0, "BadRequest", message)

    def _refuse(self, message: str) -> int:
        body = pages.refusal(BadRequest(message)).body
        head = (
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        )
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            self.transport.write(b"%scontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        self.transport.close()
        return len(body)
