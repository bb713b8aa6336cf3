"""One try of a job: it goes to its model's queue as any request does, and the reply is stored."""

from __future__ import annotations

import asyncio
import errno
import json
import logging
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ...handlers import errors
from ...handlers.blobs import framing
from ...handlers.core.failures import own_fault
from ...handlers.wire.forms import Part, parts_of
from ...handlers.wire.headers import TICKET, header_in
from ..engine import Answer, Body, Deployment, Message
from ..gateway.queue import Queue
from .failures import cannot_write
from .record import JobRecord
from .redaction import missing_credentials
from .store import OUT_OF_ORDER, Store

T = TypeVar("T")

logger = logging.getLogger("pixserve")

MOST_WORKER_DEATHS = 3
MOST_STARTS = 12
"""Where memory runs out, the whole server may be killed. So a job may be to blame for that too."""
PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10
DIRECT_WAIT_SECONDS = 30
JOINING_SHARE = 0.01


class Refused(Exception):
    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class Attempt:
    def __init__(self, job: JobRecord, queue: Queue, store: Store, suspects: asyncio.Lock) -> None:
        """Jobs that were on a worker as it died hold `suspects`, so the blame finds its job."""
        self._job, self._queue, self._store, self._suspects = job, queue, store, suspects
        self._saving: asyncio.Task[None] | None = None

    async def outcome(self) -> dict[str, Any] | None:
        """How the job's record changes. None if its model is out of order on this server."""
        job, store = self._job, self._store
        try:
            _check_record(job)
            if not (job.is_durable or job.parent or job.id in store.sent):
                raise errors.Cancelled("The server that took the video was lost. Send it again.")
            _check_credentials(job, self._queue.deployment)
            await self._patiently(partial(store.fetch, job))
            answer = await self._patiently(self._answer)
            changes = {
                "reply": {"status": answer.status, "headers": answer.headers},
                "files": await self._patiently(partial(store.keep, job, "result")),
            }
        except Refused as refusal:
            return {"status": "failed", "error": _error_in(refusal.answer)}
        except Exception as error:
            if isinstance(error, errors.ModelUnavailable) and job.is_durable:
                await asyncio.sleep(PAUSE_SECONDS)
                return None
            if not isinstance(error, errors.PixserveError):
                logger.debug("The traceback of a failed job:", exc_info=True)
                error = own_fault(error)
            return {"status": "failed", "error": error.as_json()}
        if answer.status >= 400:
            return {"status": "failed", "error": _error_in(answer), **changes}
        return {"status": "succeeded", "progress": 1.0, **changes}

    async def _answer(self) -> Answer:
        """Writes the reply's body to the try's `result`."""
        job, store = self._job, self._store
        headers = job.sent[0] if job.sent else job.headers

        def follow(done: float) -> None:
            job.progress = max(job.progress, min(done, 1 - JOINING_SHARE))

        async def append(piece: Body, start: int) -> int:
            # An animation inside JSON is run as one request, but is held to the quota as any clip.
            is_a_clip = header_in(answer.headers, "x-pixserve-frames").isdigit()
            await self._reserve(len(piece), is_whole=not (start or is_a_clip))
            await self._patiently(partial(store.append, job, piece, start))
            return start + len(piece)

        if job.started or store.path(job, "result").exists():
            await store.recount(job)
        answer = await self._ask(await store.in_thread(self._parts), headers, follow)
        size = await append(answer.body, 0)
        if answer.rest:
            async for piece in answer.rest:
                if piece:  # a large reply of a batch ends with an empty one
                    size = await append(piece, size)
        return answer

    def _parts(self) -> list[Part]:
        job = self._job
        request = self._store.path(job, "request").read_bytes()
        if job.clip or job.parent:
            head, contents = framing.unpack(request)
            return [Part(n, "", each) for n, each in zip(head["fields"], contents, strict=True)]
        headers, fields = job.sent or (job.headers, job.fields)
        added = [Part(name, "", text.encode()) for name, text in fields]
        return [*added, *parts_of(request, header_in(headers, "content-type"))]

    async def _patiently(self, action: Callable[[], Awaitable[T]]) -> T:
        """Tries until the store has room and is there. A caller's connection waits less long."""
        job = self._job
        while True:
            began = time.monotonic()
            try:
                return await action()
            except OUT_OF_ORDER as error:
                if not job.is_durable and job.waited > DIRECT_WAIT_SECONDS:
                    raise
                if not job.waited:
                    logger.warning("The job %s… waits. %s", job.id[:8], error)
                job.waits_for = str(error)
            pause = min(PAUSE_SECONDS + time.monotonic() - began, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)
            job.waits_for, job.waited = None, job.waited + pause

    async def _reserve(self, least: int, most: int = 0, is_whole: bool = False) -> int:
        reserve = partial(self._store.quota.reserve, self._job, least, most, is_whole)
        return await self._patiently(reserve)

    async def _ask(
        self, parts: list[Part], headers: dict[str, str], on_progress: Callable[[float], None]
    ) -> Answer:
        job, queue = self._job, self._queue

        def report(done: float) -> None:
            self._begin()
            on_progress(done)

        async def once() -> Answer:
            key = str(uuid.uuid4())
            ticket = {TICKET: key} if queue.deployment.shipment.is_ours else {}
            message = Message(key, parts, headers | ticket, time.monotonic())
            _check_disk(answer := await queue.submit(message, report))
            return answer

        while True:
            try:
                if not job.worker_deaths:
                    return await once()
                async with self._suspects:
                    return await once()
            except errors.WorkerDied:
                await self._blame()

    def _begin(self) -> None:
        if (job := self._job).status == "queued":
            job.status, job.starts = "running", job.starts + 1
            job.started = job.started or time.time()
            self._saving = asyncio.create_task(self._save())

    async def _save(self) -> None:
        with suppress(*OUT_OF_ORDER):  # the runner tries again
            await self._store.save(self._job)

    async def _blame(self) -> None:
        """Counts a death, and raises if it is one too many."""
        await asyncio.sleep(PAUSE_SECONDS)  # if the whole server is being killed, it is none
        self._job.worker_deaths += 1
        await self._save()
        _check_record(self._job)


def _check_record(job: JobRecord) -> None:
    if job.worker_deaths >= MOST_WORKER_DEATHS:
        raise errors.WorkerDied(
            f"The job's worker died {job.worker_deaths} times while running it, so it was given "
            "up. Usually memory ran out, or this input made the model or FFmpeg crash or hang: "
            "try a smaller `max_side`, and see the server's log."
        )
    if job.starts >= MOST_STARTS:
        raise errors.WorkerDied(
            f"The server died {job.starts} times while running this job, so it was given up. "
            "Usually memory ran out: try a smaller `max_side`, or give the server more."
        )


def _check_credentials(job: JobRecord, deployment: Deployment) -> None:
    if missing := missing_credentials(job, deployment):
        raise errors.ResultLost(
            f"The model's code reads the request's {missing[0]}, and the server that had it is "
            "gone. Credentials are never stored, so submit the job again."
        )


def _check_disk(answer: Answer) -> None:
    """A worker may need the disk too, for a large picture's bands or an animation's segments."""
    error = _error_in(answer) if answer.status >= 500 else {}
    if error.get("type") in ("StoreFull", "FileError", "OutOfMemory"):
        for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
            if reason in str(error.get("message")):
                raise cannot_write(OSError(0, reason))


def _error_in(answer: Answer) -> dict[str, Any]:
    start = bytes(answer.body[: 2**16])
    with suppress(ValueError, RecursionError):
        if isinstance(error := json.loads(start), dict):
            return {"code": answer.status} | error
    return {"code": answer.status, "message": start[:1000].decode("utf-8", "replace")}
