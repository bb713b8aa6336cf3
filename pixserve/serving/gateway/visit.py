"""One HTTP request and its reply, from the first byte to the line in the log."""

from __future__ import annotations

import asyncio
import json
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...handlers.errors import Overloaded, PixserveError
from ...handlers.wire.headers import REQUEST_ID
from ..engine import Answer, Body, joined
from ..tokens import Token
from .log import log_request

T = TypeVar("T")

PIECE_BYTES = 2**18
"""A larger reply counts against a budget. A file is read in pieces of this size."""
STEP_BYTES = 2**16
"""A client makes progress each time that it has sent or taken this much."""

_STALL_SECONDS = 2
_CLIENT_LEFT = 499
_LONGEST_ERROR = 2**16
_NEVER_A_LIST = {"authorization", "content-type", REQUEST_ID}
"""Joining these would make them useless, so the last line counts."""
_USABLE_ID = re.compile(r"[A-Za-z0-9_.:/+=@-]{1,128}")


class Visit:
    def __init__(self, scope: Scope, receive: Receive, send: Send, turns: asyncio.Lock) -> None:
        """All large transfers share `turns`."""
        self.scope, self._receive, self._send, self._turns = scope, receive, send, turns
        self.arrived, self.id, self.method = time.monotonic(), str(uuid.uuid4()), scope["method"]
        self.headers = _joined(scope["headers"])
        query = scope["query_string"]
        self.query = QueryParams(query).multi_items() if query else []
        self.model: str | None = None
        """Set once the request is accepted for a model."""
        given = self.headers.get(REQUEST_ID, "")
        self.request_id = given if _USABLE_ID.fullmatch(given) else self.id
        self.reply_headers = scope["reply_headers"] = {REQUEST_ID: self.request_id}
        """Those that any reply to it carries."""
        self.token: Token | None = None
        self.is_for_a_model = False
        self.is_a_poll = False
        """An open playground asks every two seconds, which is logged only if something is wrong."""
        # What a trace needs to know afterwards.
        self.status, self.error_type, self.route = _CLIENT_LEFT, "", ""
        self.received = self.answered = 0.0
        self.milliseconds: dict[str, float] = {}
        self._waiting: asyncio.Task[Any] | None = None
        self._interruption: Exception | None = None
        self._moved, self._stepped = 0, self.arrived
        self._client_is_due = False

    @property
    def caller(self) -> str | None:
        """The name of its token."""
        return self.token.name if self.token else None

    @property
    def has_stalled(self) -> bool:
        """Whether it waits for its client, which has made no progress of late."""
        return self._client_is_due and time.monotonic() - self._stepped > _STALL_SECONDS

    def evict(self) -> None:
        """Ends a stalled request: an upload with a 503, and a reply by closing its connection."""
        error = Overloaded(
            "The upload stalled while other requests needed the memory that it held. Send it again."
        )
        if not self.interrupt(error):
            self.scope["transport"].abort()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._waiting = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if not self._interruption:
                raise
            raise self._interruption from None
        finally:
            self._waiting = None

    def interrupt(self, error: Exception) -> bool:
        """Raises `error` in a request that is inside `interruptible`. Returns whether it was."""
        self._interruption = error
        return bool(self._waiting and self._waiting.cancel())

    async def body(self, admit: Callable[[int], None]) -> bytes:
        """`admit` is given the size so far after each piece, and raises if that is too much."""
        pieces, size = [], 0
        try:
            async for piece in self.pieces():
                pieces.append(piece)
                admit(size := size + len(piece))
            return await joined(pieces)
        finally:
            pieces.clear()  # an error's traceback would keep them

    async def pieces(self) -> AsyncIterator[bytes]:
        while not self.received:
            yield await self._next_piece()

    async def unless_the_client_leaves(self, answer: Awaitable[T]) -> T:
        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.interrupt(ClientDisconnect())

        watcher = asyncio.create_task(watch())
        try:
            return await answer
        finally:
            watcher.cancel()

    async def reply(self, answer: Answer, closing: bool) -> None:
        """Sends the reply and logs it. With `closing`, the connection takes no further request."""
        self.answered = time.monotonic()
        self.milliseconds = answer.account["milliseconds"] if answer.account else {}
        if error := _error_in(answer):
            error.setdefault("request_id", self.request_id)
            if self.scope["path"].startswith(("/v1/", "/v2")):
                # That is where the clients of TF Serving and Open Inference look.
                error.setdefault("error", error.get("message"))
            answer.body = json.dumps(error).encode()
        headers = {"cache-control": "no-store"}
        headers |= {"retry-after": "1"} if answer.status == 503 else {}
        headers |= {name.lower(): value for name, value in answer.headers.items()}
        if vary := "vary" in self.reply_headers and headers.get("vary"):
            self.reply_headers["vary"] += f", {vary}"
        headers |= self.reply_headers
        if not answer.rest and (answer.body or answer.status not in {204, 304}):
            headers["content-length"] = str(len(answer.body))
        # A client that asked leave to send its body may now send it or not.
        if closing or ("expect" in self.headers and not self.received):
            headers["connection"] = "close"
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": answer.status, "headers": raw})
        size = await self._write(answer.body)
        if answer.rest:
            try:
                async for piece in answer.rest:
                    size += await self._write(piece)
                    await self._take_turn()
            except PixserveError as failure:
                self.log(failure.status, size, failure.as_json())
                raise  # the connection is closed, which tells the client that the body is cut off
        self.log(answer.status, size, error)

    async def end(self) -> None:
        """Reads and drops an unwanted body first, since closing now would hide the reply."""
        with suppress(ClientDisconnect):
            while not self.received:
                await self._next_piece()
        await self._send({"type": "http.response.body"})

    def log(
        self, status: int = _CLIENT_LEFT, size: int = 0, error: dict[str, Any] | None = None
    ) -> None:
        if refusal := self.scope.get("refusal"):
            status, error = refusal["code"], refusal
        client, path = self.scope.get("client") or ["-"], self.scope["raw_path"].decode("latin-1")
        cause = (str(error["type"]), str(error.get("message", ""))) if error else ("", "")
        spent = 1000 * (time.monotonic() - self.arrived)
        self.status, self.error_type = status, cause[0]
        names = self.request_id, self.caller or ""
        if status != 200 or not self.is_a_poll:
            log_request(client[0], self.method, path, status, size, spent, *cause, *names)

    async def _next_piece(self) -> bytes:
        self._client_is_due = True
        event = await self._receive()
        if event["type"] == "http.disconnect":
            raise ClientDisconnect
        self._count(len(piece := event.get("body", b"")))
        if event.get("more_body"):
            await self._take_turn()
        else:
            self.received = time.monotonic()
        return piece

    async def _write(self, piece: Body) -> int:
        if self.scope["transport"].is_closing():
            while (await self._receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect
        self._client_is_due = True
        await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        self._count(len(piece))
        return len(piece)

    def _count(self, size: int) -> None:
        self._client_is_due, self._moved = False, self._moved + size
        if self._moved >= STEP_BYTES:
            self._moved, self._stepped = 0, time.monotonic()

    async def _take_turn(self) -> None:
        """Each round of the event loop moves one piece, so many transfers never delay /ping."""
        async with self._turns:
            await asyncio.sleep(0)


def _joined(lines: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Several lines with one name are one list, as in RFC 9110. A proxy may also repeat a line."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in dict.fromkeys(lines):
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        if name in headers and name not in _NEVER_A_LIST:
            value = headers[name] + ("; " if name == "cookie" else ", ") + value
        headers[name] = value
    return headers


def _error_in(answer: Answer) -> dict[str, Any] | None:
    """The body of an error that has a type, whoever made it."""
    if answer.status >= 400 and len(answer.body) <= _LONGEST_ERROR and not answer.rest:
        with suppress(ValueError, RecursionError):
            error = json.loads(bytes(answer.body))
            return error if isinstance(error, dict) and error.get("type") else None
    return None
