"""The gateway's end of each worker's connection. handlers/wire/channel.py has the messages."""

from __future__ import annotations

import asyncio
import hmac
import json
import logging
import secrets
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...handlers.blobs.framing import LENGTH_BYTES
from ...handlers.wire import channel as messages
from ...handlers.wire.channel import FromGateway, FromWorker, Hello, Invitation, Logged

logger = logging.getLogger("pixserve")

_SOCKET_NAME = "workers"
_GREETING_SECONDS = 30
_READ_BYTES = 2**18
"""The event loop reads up to 32 times before it turns to a client."""


class Channel(asyncio.BufferedProtocol):
    """One worker's connection. Only the kernel copies a body, in either direction."""

    hello: Hello

    def __init__(self, secret: bytes, on_open: Callable[[Channel], bool]) -> None:
        self.heard_at = time.monotonic()
        self.on_message: Callable[[Any], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self._reader = self._listen(secret, on_open)
        self._unfilled = next(self._reader)

    def send(self, message: FromGateway) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(messages.pack(message))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._greeting = asyncio.get_running_loop().call_later(_GREETING_SECONDS, self.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._greeting.cancel()
        self._reader.close()
        del self._unfilled  # a body that was cut off may be large
        self.on_close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self.heard_at, self._unfilled = time.monotonic(), self._unfilled[nbytes:]
        try:
            while not self._unfilled:
                self._unfilled = next(self._reader)
        except StopIteration:
            self.close()

    def _listen(
        self, secret: bytes, on_open: Callable[[Channel], bool]
    ) -> Generator[memoryview, None, None]:
        """Yields each buffer that is to be filled next. It ends if the worker is not wanted."""
        yield (given := memoryview(bytearray(len(secret))))
        hello = hmac.compare_digest(given, secret) and (yield from _read())
        if not isinstance(hello, Hello):
            return
        self.hello = hello
        self._greeting.cancel()
        if on_open(self):
            while True:
                self._hear((yield from _read()))

    def _hear(self, message: FromWorker | FromGateway) -> None:
        if isinstance(message, Logged):
            logger.log(message.level, "%s", message.text)
        else:
            self.on_message(message)


class Channels:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.on_open: Callable[[Channel], bool] = lambda _: False
        """Returns whether the worker is wanted. One that is not tries again."""
        self._loop, self._secret = loop, secrets.token_hex(32)

    def open(self, host: str | None) -> Invitation:
        """Listens on `host`, or else in the server's own folder."""

        def channel() -> Channel:
            return Channel(self._secret.encode(), lambda opened: self.on_open(opened))

        if host:
            starting = self._loop.create_server(channel, host, 0)
        else:
            starting = self._loop.create_unix_server(channel, Path.cwd() / _SOCKET_NAME)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return Invitation(self._server.sockets[0].getsockname(), self._secret)


def _read() -> Generator[memoryview, None, FromWorker | FromGateway]:
    length, blocks = memoryview(bytearray(LENGTH_BYTES)), list[memoryview]()
    yield length
    left = int.from_bytes(length, "big")
    while left > 0:
        yield length
        # Unlike a bytearray, this is not filled with zeros first, and gets huge pages.
        blocks.append(np.empty(int.from_bytes(length, "big"), np.uint8).data)
        yield blocks[-1]
        left -= LENGTH_BYTES + len(blocks[-1])
    return messages.unpack(json.loads(bytes(blocks[0])), blocks[1:])
