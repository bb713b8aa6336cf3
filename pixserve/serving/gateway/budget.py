"""Bounds the memory and the disk that clients can fill with uploads and with unread replies."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import IO

from ...handlers.errors import Overloaded, PixserveError
from ..engine import Answer, Body
from .visit import PIECE_BYTES, Visit

_VIEW_BYTES = 2**20
_UNSENT_BYTES = 2**16
"""With more than this in a connection's buffer, uvicorn waits before it writes again."""


class Budget:
    """A number of bytes that requests share. It counts only those that are really there."""

    def __init__(self, size: int, evicts: bool = True) -> None:
        """With `evicts`, a request whose client has stalled is dropped when another needs room."""
        self.size, self._evicts = size, evicts
        self._held: dict[Visit, int] = {}
        self._total = 0

    def hold(self, visit: Visit, size: int, expected: int = 0) -> bool:
        """Lets a request hold `size` bytes, if there is room for all that it is `expected` to."""
        # One request counts for at most half, so that even the largest fits beside small ones.
        size, wanted = (min(n, self.size // 2) for n in (size, max(size, expected)))
        # It must also leave room for smaller ones, which large ones can then never crowd out.
        room = self.size - wanted - min(wanted, self.size // 8)
        before = self._held.get(visit, 0)
        lacking = self._total - before - room if wanted > before else 0
        if lacking > 0 and not (self._evicts and self._evict(lacking, visit)):
            return False
        self._held[visit], self._total = size, self._total - before + size
        return True

    def release(self, visit: Visit) -> None:
        self._total -= self._held.pop(visit, 0)

    def _evict(self, lacking: int, asking: Visit) -> bool:
        """Drops the largest stalled requests, if that makes enough room."""
        stalled = [visit for visit in self._held if visit.has_stalled and visit is not asking]
        if sum(self._held[visit] for visit in stalled) < lacking:
            return False
        for visit in sorted(stalled, key=self._held.__getitem__, reverse=True):
            if lacking > 0:
                lacking -= self._held[visit]
                self.release(visit)
                visit.evict()
        return True


class Outbox:
    """Holds a large or streamed reply while its client takes it: in memory, or else on disk."""

    def __init__(self, visit: Visit, memory: Budget, disk: Budget) -> None:
        self._visit, self._memory, self._disk = visit, memory, disk
        self._parts = asyncio.Queue[Body | range | PixserveError | None]()
        """A range is a part's place in the file, and None is the end."""
        self._in_memory = self._on_disk = 0
        self._file: IO[bytes] | None = None
        self._cleanup = ExitStack()

    async def take(self, answer: Answer) -> None:
        """Moves the answer's content in here, and makes `answer.rest` give it back in pieces."""
        body, answer.body = answer.body, b""
        await self._put(body)
        if answer.rest:
            self._cleanup.callback(asyncio.create_task(self._follow(answer.rest)).cancel)
        else:
            answer.headers["content-length"] = str(len(body))
            self._parts.put_nowait(None)
        answer.rest = self._pieces()

    def close(self) -> None:
        self._cleanup.close()
        self._memory.release(self._visit)
        self._disk.release(self._visit)

    async def _follow(self, stream: AsyncIterator[Body]) -> None:
        try:
            async for part in stream:
                await self._put(part)
            self._parts.put_nowait(None)
        except PixserveError as error:
            self._parts.put_nowait(error)

    async def _put(self, part: Body) -> None:
        if self._memory.hold(self._visit, self._in_memory + len(part)):
            self._in_memory += len(part)
            return self._parts.put_nowait(part)
        place = range(self._on_disk, self._on_disk + len(part))
        try:
            if not self._disk.hold(self._visit, place.stop):
                raise OSError
            self._file = self._file or self._cleanup.enter_context(
                tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            )
            if await asyncio.to_thread(self._file.write, part) < len(part):
                raise OSError
        except OSError:
            raise Overloaded(
                "The server is overloaded: replies that other clients have yet to read leave no "
                "room for this one, in memory or in the temp folder. Try again shortly."
            ) from None
        self._on_disk = place.stop
        return self._parts.put_nowait(place)

    async def _pieces(self) -> AsyncIterator[Body]:
        while (part := await self._parts.get()) is not None:
            if isinstance(part, PixserveError):
                raise part
            if isinstance(part, range):
                for start in range(0, len(part), PIECE_BYTES):
                    yield await self._read(part[start : start + PIECE_BYTES])
                continue
            for piece in _slices(part):
                yield piece
            self._in_memory -= len(part)
            self._memory.hold(self._visit, self._in_memory)

    async def _read(self, place: range) -> bytes:
        assert self._file
        return await asyncio.to_thread(os.pread, self._file.fileno(), len(place), place.start)


def _slices(part: Body) -> Iterator[Body]:
    """An unsent view keeps all of `part`, so two copies push the views out before it is let go."""
    view = memoryview(part)
    body, end = view[: -2 * _UNSENT_BYTES], view[-2 * _UNSENT_BYTES :]
    yield from (body[at : at + _VIEW_BYTES] for at in range(0, len(body), _VIEW_BYTES))
    yield from (bytes(end[at : at + _UNSENT_BYTES]) for at in range(0, len(end), _UNSENT_BYTES))
