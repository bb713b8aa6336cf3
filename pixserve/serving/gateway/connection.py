"""One client's connection: uvicorn's HTTP/1.1, with what it needs when no proxy stands in front."""

from __future__ import annotations

import asyncio
import uuid
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ...handlers.errors import BadRequest, RequestTimeout
from ...handlers.wire.headers import REQUEST_ID
from . import pages
from .log import log_request
from .visit import STEP_BYTES

IDLE_SECONDS = 620
"""Longer than load balancers keep a connection, so that it is never we who close one in use."""
UPLOAD_SECONDS = 20
"""The time for a request's head, and then for each `STEP_BYTES` of its body."""
UNREAD_SECONDS = 60
"""How long a client may take nothing of its reply."""

_LONGEST_URL, _LONGEST_HEADERS = 8 * 2**10, 32 * 2**10
_MOST_PIPELINED = 100
# Each chunk costs a call in Python. Beyond the first ones, they must have some size on average.
_FREE_CHUNKS, _LEAST_CHUNK_BYTES = 10_000, 32
_NOT_HTTP = (
    "This is not valid HTTP, or its URL or headers are too long. Check the client, and that its "
    "URL starts with http://."
)


class Connection(HttpToolsProtocol):
    """Bounds what a client may send and how slow it may be, and refuses bad HTTP in our JSON.

    It also serves a request that offers an upgrade. It adds to each request's scope its
    `transport`, the `spelling` of each header's name, and any `refusal` that was sent from here.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unfinished_head: int | None = None
        self._running: Any = None
        self._since = self._drained = self.loop.time()
        self._arrived = self._unsent = 0
        self._fault = _NOT_HTTP
        self._timer = self.loop.call_later(UPLOAD_SECONDS / 10, self._check_pace)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._running and not self._running.response_complete:
            # uvicorn tells only the last of several pipelined requests.
            self._running.disconnected = True
            self._running.message_event.set()
        self._running = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._arrived += len(data)
        if self._arrived >= STEP_BYTES:
            self._restart_clock()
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

    def resume_writing(self) -> None:
        self._drained = self.loop.time()
        super().resume_writing()

    # The parser passes on an error of the next four methods as its own.

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            self._fault = f"Over {_MOST_PIPELINED} requests are pipelined. Wait for their replies."
            raise ValueError
        super().on_message_begin()
        self._restart_clock()
        self._unfinished_head = self._header_bytes = 0
        self._spare_chunks: float = _FREE_CHUNKS
        self._spelling: dict[str, str] = {}
        self.scope.update(spelling=self._spelling, transport=self.transport)  # type: ignore[call-arg]

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes > _LONGEST_HEADERS:
            raise ValueError
        self._spelling[name.lower().decode()] = name.decode()
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unfinished_head = None
        if len(self.url) > _LONGEST_URL:
            raise ValueError
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        spare = self._spare_chunks + len(body) / _LEAST_CHUNK_BYTES - 1
        self._spare_chunks = min(spare, _FREE_CHUNKS)
        if spare < 0:
            self._fault = (
                f"The body has over {_FREE_CHUNKS:,} chunks of under {_LEAST_CHUNK_BYTES} bytes. "
                "Send larger chunks, or the whole body with Content-Length."
            )
            raise ValueError
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._restart_clock()
        super().on_response_complete()

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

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

    def _restart_clock(self) -> None:
        self._since, self._arrived = self.loop.time(), 0

    def _check_pace(self) -> None:
        self._timer = self.loop.call_later(UPLOAD_SECONDS / 10, self._check_pace)
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._drained = now
        self._unsent = unsent
        is_open = self._running and not self._running.response_complete
        if now - self._drained > UNREAD_SECONDS:
            self.transport.abort()
        elif is_open and (self.flow.read_paused or not self._running.more_body):
            self._restart_clock()  # the client waits for us
        elif (is_open or self._unfinished_head is not None) and now - self._since > UPLOAD_SECONDS:
            self._refuse(
                RequestTimeout(
                    f"The request stopped arriving, or brought under {STEP_BYTES >> 10} KiB in "
                    f"{UPLOAD_SECONDS} s. Check Content-Length and the network, and send it again."
                )
            )
        elif now - self._since > IDLE_SECONDS:
            self.transport.close()

    def _refuse_bad_http(self) -> None:
        self._refuse(BadRequest(self._fault))

    def _refuse(self, error: BadRequest) -> None:
        """Answers, unless a reply has begun, and closes the connection."""
        if self.transport.is_closing():
            return
        running = self._running
        is_open = running and not running.response_complete
        if not (is_open and running.response_started):
            own = running.scope.get("reply_headers", {}) if is_open else {}
            headers = {REQUEST_ID: str(uuid.uuid4()), "content-type": "application/json"} | own
            body = pages.as_json(error.as_json() | {"request_id": headers[REQUEST_ID]}).body
            headers |= {"content-length": len(body), "connection": "close"}
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
            self.transport.write(STATUS_LINE[error.status] + head + b"\r\n" + body)
            if is_open:
                running.scope["refusal"] = error.as_json()  # its own line in the log then has it
            else:
                client, name = self.client[0] if self.client else "-", type(error).__name__
                facts = error.status, len(body), 0, name, str(error), headers[REQUEST_ID]
                log_request(client, "GET", "/bad-request", *facts)
        self.transport.close()
