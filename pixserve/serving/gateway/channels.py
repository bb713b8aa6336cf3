"""The gateway's end of each worker's connection. handlers/wire/channel.py has the messages."""

from __future__ import annotations

import asyncio
import hmac
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...handlers.blobs.framing import LENGTH_BYTES
from ...handlers.wire import channel as messages
from ...handlers.wire.channel import FromGateway, FromWorker, Hello, Invitation, Logged
from ..engine import PIECE_BYTES, read_exactly

logger = logging.getLogger("pixserve")

_SOCKET_NAME = "workers"
_GREETING_SECONDS = 30


class Channel:
    """One worker's connection."""

    def __init__(self, hello: Hello, writer: asyncio.StreamWriter) -> None:
        self.hello, self.heard_at = hello, time.monotonic()
        self.on_message: Callable[[Any], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self._writer, self._outbox = writer, asyncio.Queue[list[bytes]]()

    def send(self, message: FromGateway) -> None:
        self._outbox.put_nowait(messages.pack(message))

    def close(self) -> None:
        self._writer.transport.abort()

    async def keep_writing(self) -> None:
        """A large body goes in pieces, so that it is not copied and delays no client."""
        with suppress(OSError, RuntimeError):  # the reader finds the connection closed too
            while pieces := await self._outbox.get():
                if sum(map(len, pieces)) <= PIECE_BYTES:
                    pieces = [b"".join(pieces)]
                for piece in pieces:
                    for start in range(0, len(piece), PIECE_BYTES):
                        self._writer.write(memoryview(piece)[start : start + PIECE_BYTES])
                        await self._writer.drain()
                del pieces, piece


class Channels:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.on_open: Callable[[Channel], bool] = lambda _: False
        """Returns whether the worker is wanted. One that is not tries again."""
        self._loop, self._secret = loop, secrets.token_hex(32)

    def open(self, host: str | None) -> Invitation:
        """Listens on `host`, or else in the server's own folder."""
        if host:
            starting = asyncio.start_server(self._serve, host, 0, limit=PIECE_BYTES)
        else:
            path = Path.cwd() / _SOCKET_NAME
            starting = asyncio.start_unix_server(self._serve, path, limit=PIECE_BYTES)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return Invitation(self._server.sockets[0].getsockname(), self._secret)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(EOFError, OSError):
                greeting = reader.readexactly(len(self._secret))
                given = await asyncio.wait_for(greeting, _GREETING_SECONDS)
                if hmac.compare_digest(given, self._secret.encode()):
                    hello = await _read(reader)
                    if isinstance(hello, Hello) and self.on_open(opened := Channel(hello, writer)):
                        await _listen(opened, reader)
        finally:
            writer.close()


async def _listen(channel: Channel, reader: asyncio.StreamReader) -> None:
    writing = asyncio.create_task(channel.keep_writing())
    try:
        while message := await _read(reader):
            channel.heard_at = time.monotonic()
            if isinstance(message, Logged):
                logger.log(message.level, "%s", message.text)
            else:
                channel.on_message(message)
            del message  # it may be large, and the next may be long in coming
    finally:
        writing.cancel()
        channel.on_close()


async def _read(reader: asyncio.StreamReader) -> FromWorker | FromGateway:
    async def length() -> int:
        return int.from_bytes(await reader.readexactly(LENGTH_BYTES), "big")

    left, blocks = await length(), list[bytes]()
    while left > 0:
        blocks.append(await read_exactly(reader, await length()))
        left -= LENGTH_BYTES + len(blocks[-1])
    return messages.unpack(json.loads(blocks[0]), blocks[1:])
