"""Where workers check in during long work. The other end is handlers/worker/steering.py.

A worker opens a connection with the secret, and then asks one question at a time:

    check-in   Here is my progress. Which of my requests are cancelled, and does a short one wait?
    take       Give me that short request.
    reply      Here is its reply.
    decline    It is not short after all.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...handlers.core import framing
from ...handlers.core.framing import Head
from ...handlers.errors import WorkerDied
from ...handlers.wire.headers import STEERING_VARIABLE
from ..engine import WORKER_DIED, Answer, Message
from .queue import Entry, Queue

_SOCKET_NAME = "steering"
_GREETING_SECONDS = 30


class Steering:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queues: Mapping[str, Queue] = {}
        self._loop, self._secret = loop, secrets.token_hex(32)

    def open(self, host: str | None) -> dict[str, str]:
        """Listens on `host`, or else in the server's own folder, and says so for the workers."""
        if host:
            starting = asyncio.start_server(self._serve, host, 0)
        else:
            starting = asyncio.start_unix_server(self._serve, Path.cwd() / _SOCKET_NAME)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        address = self._server.sockets[0].getsockname()
        return {STEERING_VARIABLE: json.dumps({"address": address, "secret": self._secret})}

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        visit: tuple[Queue, Entry] | None = None
        try:
            with suppress(EOFError, OSError, asyncio.TimeoutError):
                greeting = reader.readexactly(len(self._secret))
                given = await asyncio.wait_for(greeting, _GREETING_SECONDS)
                while hmac.compare_digest(given, self._secret.encode()):
                    length = await reader.readexactly(framing.LENGTH_BYTES)
                    rest = await reader.readexactly(int.from_bytes(length, "big"))
                    head, blocks = framing.unpack(length + rest)
                    if visit and head["action"] in {"reply", "decline"}:
                        (queue, guest), visit = visit, None
                        queue.end_visit(guest, _answer_in(head, blocks))
                    if head["action"] == "take" and (visit := self._find_guest(head)):
                        visit[0].begin_visit(visit[1], head["progress"])
                        writer.write(_packed(visit[1].message))
                    else:
                        writer.write(framing.pack(self._check_in(head)))
                    del rest, blocks
        finally:
            writer.close()
            if visit:
                visit[0].end_visit(visit[1], WorkerDied(WORKER_DIED))

    def _check_in(self, head: Head) -> Head:
        cancelled = []
        for key, done in head.get("progress", {}).items():
            entry = next((q.sent[key] for q in self.queues.values() if key in q.sent), None)
            if entry:
                entry.seen_at = time.monotonic()
                entry.report(done)
            if not entry or entry.answer.done():
                cancelled.append(key)
        return {"cancelled": cancelled, "someone_waits": bool(self._find_guest(head))}

    def _find_guest(self, head: Head) -> tuple[Queue, Entry] | None:
        for queue in self.queues.values():
            if guest := queue.guest_for(head.get("progress", ()), head.get("running", ())):
                return queue, guest
        return None


def _packed(message: Message) -> bytes:
    head = {"id": message.id, "headers": message.headers, "fields": [p.name for p in message.parts]}
    return framing.pack(head, [part.content for part in message.parts])


def _answer_in(head: Head, blocks: list[bytes]) -> Answer | None:
    if head["action"] == "decline":
        return None
    return Answer(head["status"], head["headers"], blocks[0], head["account"])
