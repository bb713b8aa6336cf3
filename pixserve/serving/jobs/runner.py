"""Feeds jobs to their models' queues, a few at a time, and stores what comes back."""

from __future__ import annotations

import asyncio
import errno
import json
import logging
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ...handlers import errors
from ...handlers.blobs import framing
from ...handlers.clips.formats import ALL_TYPES
from ...handlers.core.failures import own_fault
from ...handlers.wire.forms import Part, parts_of
from ...handlers.wire.headers import SEGMENT, TICKET, header_in, tag_for
from ...handlers.wire.messages import Reply
from ..engine import Answer, Body, Deployment, Message
from ..gateway.queue import Queue
from .cutter_process import CutterProcess
from .failures import cannot_write
from .record import UNFINISHED, JobRecord
from .redaction import missing_credentials, redact
from .store import QUOTA_IS_FULL, Store

T = TypeVar("T")

logger = logging.getLogger("pixserve")

MOST_WORKER_DEATHS = 3
MOST_STARTS = 12
"""Where memory runs out, the whole server may be killed. So a job may be to blame for that too."""

_SMALL_BYTES = 2**18
_MORE_SMALL_ONES, _CLIPS_AT_ONCE = 8, 4
_JOINING_SHARE = 0.01
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10
_DIRECT_WAIT_SECONDS = 30
_SEGMENT_FIELD = "pixserve segment"
_CUTTER = f"{__package__}.cutter:Cutter"

Lane = tuple[str, str]
"""A model's name and a kind of job. Each has its own turns, so no kind waits for a longer one."""


class Runner:
    def __init__(self, store: Store, queues: Mapping[str, Queue]) -> None:
        self._store, self._queues = store, queues
        self._waiting: dict[Lane, dict[JobRecord, None]] = defaultdict(dict)
        self._active: dict[Lane, dict[JobRecord, asyncio.Task[None]]] = defaultdict(dict)
        self._ends: dict[JobRecord, asyncio.Event] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._suspects = asyncio.Lock()
        """Jobs that were on a worker as it died run one at a time, so the blame finds its job."""
        self._is_started = self._is_stopping = False

    def start(self) -> None:
        """Call it once the models are ready."""
        self._is_started = True
        self.in_background(self._redact_again())
        self.in_background(self._expire())
        self._start_more()

    async def open(self) -> None:
        """Opens the store, and takes up the jobs that were left unfinished."""
        await self._store.open(self.redact)
        self.in_background(self._keep_up())
        for job in list(self._store.jobs.values()):
            if not job.finished:
                self.add(job)

    def redact(self, job: JobRecord) -> None:
        queue = self._queues.get(job.model)
        redact(job, queue.deployment if queue else None)

    def add(self, job: JobRecord) -> None:
        self._ends[job] = asyncio.Event()
        self._waiting[_lane(job)][job] = None
        self._start_more()

    async def wait(self, job: JobRecord) -> None:
        if end := self._ends.get(job):
            await end.wait()

    async def cancel(self, job: JobRecord) -> None:
        """Returns once the job has ended, which it may have just done by itself."""
        lane = _lane(job)
        if task := self._active[lane].pop(job, None):
            task.cancel()
            await asyncio.wait([task])
        elif self._waiting[lane].pop(job, True):
            return await self.wait(job)
        return await asyncio.shield(self.in_background(self._end(job, status="cancelled")))

    async def remove(self, job: JobRecord) -> None:
        await self.cancel(job)
        if job.id in self._store.jobs:
            await self._store.remove(job)
        self._start_more()

    async def stop(self) -> None:
        """Leaves the durable jobs for the next start. This is no crash, and counts as none."""
        self._is_stopping = True
        for active in list(self._active.values()):
            for job in [job for job in active if job.is_durable]:
                if task := active.pop(job, None):
                    task.cancel()
                    job.status, job.starts = "queued", 0
                    self._waiting[_lane(job)][job] = None
                    await self._store.save(job)
        await self._store.catch_up()

    def why_it_waits(self, job: JobRecord) -> str | None:
        if job.status != "queued":
            return None if job.finished else job.waits_for
        if job.model not in self._queues:
            return f"This server has no model {job.model}. Start it with that model."
        if not (deployment := self._queues[job.model].deployment).accepts:
            return deployment.cause
        return QUOTA_IS_FULL if self._store.waits_for_room else job.waits_for

    def in_background(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    def _start_more(self) -> None:
        if not self._is_started or self._store.waits_for_room:
            return
        for lane, waiting in self._waiting.items():
            if not (queue := self._queues.get(lane[0])):
                continue
            slots = max(1, queue.deployment.slots)
            room = {"clip": _CLIPS_AT_ONCE, "large": slots, "small": slots + _MORE_SMALL_ONES}
            while len(self._active[lane]) < room[lane[1]]:
                job = next((j for j in waiting if not (j.is_durable and self._is_stopping)), None)
                if not job:
                    break
                del waiting[job]
                self._active[lane][job] = self.in_background(self._run(job, queue))

    async def _run(self, job: JobRecord, queue: Queue) -> None:
        changes: dict[str, Any]
        try:
            _check_record(job)
            _check_credentials(job, queue.deployment)
            changes = await self._given_room(job, partial(self._try, job, queue))
        except _Refused as refusal:
            changes = {"status": "failed", "error": _error_in(refusal.answer)}
        except Exception as error:
            if not isinstance(error, errors.PixserveError):
                logger.debug("The traceback of a failed job:", exc_info=True)
                error = own_fault(error)
            changes = {"status": "failed", "error": error.as_json()}
        del self._active[_lane(job)][job]
        await self._end(job, **changes)

    async def _try(self, job: JobRecord, queue: Queue) -> dict[str, Any]:
        """Returns how the job's record changes."""
        await self._store.check(job)
        answer = await (self._run_clip if job.clip else self._run_whole)(job, queue)
        changes = {
            "reply": {"status": answer.status, "headers": answer.headers},
            "files": await self._store.seal(job, "result"),
        }
        if answer.status >= 400:
            return {"status": "failed", "error": _error_in(answer), **changes}
        return {"status": "succeeded", "progress": 1.0, **changes}

    async def _given_room(self, job: JobRecord, write: Callable[[], Awaitable[T]]) -> T:
        """Tries until the disk and the quota have room. A caller's connection waits less long."""
        while True:
            began = time.monotonic()
            try:
                return await write()
            except errors.StoreFull as error:
                if not job.is_durable and job.waited > _DIRECT_WAIT_SECONDS:
                    raise
                if not job.waited:
                    logger.warning("The job %s… waits. %s", job.id[:8], error)
                job.waits_for = str(error)
            pause = min(_PAUSE_SECONDS + time.monotonic() - began, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)
            job.waits_for, job.waited = None, job.waited + pause

    async def _reserve(
        self, job: JobRecord, least: int, most: int = 0, is_whole: bool = False
    ) -> int:
        return await self._given_room(job, partial(self._store.reserve, job, least, most, is_whole))

    async def _end(self, job: JobRecord, **changes: Any) -> None:
        await self._store.finish(job, **changes)
        if job.is_durable:
            cause = job.error and f": {json.dumps(job.error.get('message'))[:400]}"
            logger.info(
                "%sThe job %s… of %s is %s%s",
                *(tag_for([job.headers]), job.id[:8], job.model, job.status, cause or "."),
            )
        self._ends.pop(job).set()
        self._start_more()

    async def _run_whole(self, job: JobRecord, queue: Queue) -> Answer:
        store, (headers, fields) = self._store, job.sent or (job.headers, job.fields)

        def read() -> list[Part]:
            kind = header_in(headers, "content-type")
            added = [Part(name, "", text.encode()) for name, text in fields]
            return [*added, *parts_of(store.path(job, "request").read_bytes(), kind)]

        def follow(done: float) -> None:
            job.progress = max(job.progress, min(done, 1 - _JOINING_SHARE))

        async def append(piece: Body, start: int) -> int:
            # An animation inside JSON is run as one request, but is held to the quota as any clip.
            is_a_clip = header_in(answer.headers, "x-pixserve-frames").isdigit()
            await self._reserve(job, len(piece), is_whole=not (start or is_a_clip))
            await self._given_room(job, partial(store.append, job, piece, start))
            return start + len(piece)

        if job.started or store.path(job, "result").exists():
            await store.recount(job)
        answer = await self._ask(job, queue, await asyncio.to_thread(read), headers, follow)
        size = await append(answer.body, 0)
        if answer.rest:
            async for piece in answer.rest:
                if piece:  # a large reply of a batch ends with an empty one
                    size = await append(piece, size)
        return answer

    async def _run_clip(self, job: JobRecord, queue: Queue) -> Answer:
        while True:
            try:
                return await self._cut_and_join(job, queue)
            except errors.InternalError:
                raise
            except errors.ServerError as error:  # the cutter has died or hung
                logger.warning("%s", error)
                await self._blame(job)

    async def _cut_and_join(self, job: JobRecord, queue: Queue) -> Answer:
        assert job.clip
        store, deployment = self._store, queue.deployment
        request = await asyncio.to_thread(store.path(job, "request").read_bytes)
        head, contents = framing.unpack(request)
        fields = [Part(name, "", each) for name, each in zip(head["fields"], contents, strict=True)]
        sent = job.sent[0] if job.sent else job.headers
        headers = {k: v for k, v in sent.items() if k.lower() != "content-type"}
        headers[SEGMENT] = _SEGMENT_FIELD
        workers = max(1, deployment.slots // deployment.batch_size, len(deployment.pids))
        shares: dict[object, float] = {}

        def show(key: object, done: float, weight: float = 1) -> None:
            shares[key] = done * weight
            job.progress = max(job.progress, (1 - _JOINING_SHARE) * min(1, sum(shares.values())))

        async def work(number: int) -> None:
            while segment := await cutter.call("take"):
                parts = [Part(_SEGMENT_FIELD, "", segment.content), *fields]
                follow = partial(show, number, weight=segment.share)
                answer = await self._ask(job, queue, parts, headers, follow)
                if answer.status >= 400:
                    raise _Refused(answer)
                await self._reserve(job, len(answer.body))
                keep = partial(cutter.call, "keep", bytes(answer.body))
                done, freed = await self._given_room(job, keep)
                store.resize(job, job.size - freed)
                shares[number] = 0
                show("finished", done)
                job.starts = job.worker_deaths = 0
                await store.save(job)

        async def join() -> dict[str, str]:
            """The result's size is not known beforehand, but is seldom more than the job has."""
            notes, size = None, 0
            while notes is None:
                await store.recount(job)
                size = await self._reserve(job, size + 1, max(job.size, 4 * size))
                notes = await cutter.call("join", size)
            return notes

        await store.recount(job)
        settings = deployment.shipment.settings
        cutter = CutterProcess(workers, settings.stall_seconds)
        try:
            await cutter.call(
                "", _CUTTER, store.path(job), job.clip["options"], settings, store.most_bytes
            )
            show("finished", await cutter.call("done"))
            while await cutter.call("done") < 1:
                await _all([work(number) for number in range(workers)])
            job.status = "running"
            notes = await join()
        finally:
            await cutter.close()
        reply = Reply(b"", ALL_TYPES[job.clip["options"]["format"]]).note(notes | job.clip["notes"])
        return Answer(200, reply.http_headers())

    async def _ask(
        self,
        job: JobRecord,
        queue: Queue,
        parts: list[Part],
        headers: dict[str, str],
        on_progress: Callable[[float], None],
    ) -> Answer:
        def report(done: float) -> None:
            if job.status == "queued":
                job.status, job.starts = "running", job.starts + 1
                job.started = job.started or time.time()
                self.in_background(self._store.save(job))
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
                await self._blame(job)
            except errors.ModelUnavailable:
                if not job.is_durable:
                    raise
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _blame(self, job: JobRecord) -> None:
        """Counts a death, and raises if it is one too many."""
        await asyncio.sleep(_PAUSE_SECONDS)  # if the whole server is being killed, it is none
        job.worker_deaths += 1
        await self._store.save(job)
        _check_record(job)

    async def _redact_again(self) -> None:
        """Only now is it known which inputs the models take."""
        for job in [job for job in self._store.jobs.values() if job.sent and job.is_durable]:
            stored = job.as_file()
            self.redact(job)
            if job.as_file() != stored:
                await self._store.save(job)

    async def _keep_up(self) -> None:
        while True:
            began = time.monotonic()
            await self._store.catch_up()
            await asyncio.sleep(2 * _PAUSE_SECONDS + time.monotonic() - began)

    async def _expire(self) -> None:
        store = self._store
        while True:
            for job in list(store.jobs.values()):
                is_stranded = job.status in UNFINISHED and job.model not in self._queues
                due = job.created + store.keep_seconds if is_stranded else store.expiry(job)
                if due and due < time.time() and job.is_durable:
                    with suppress(errors.StoreFull):
                        await self.remove(job)
            await asyncio.sleep(min(60, store.keep_seconds / 10))


class _Refused(Exception):
    def __init__(self, answer: Answer) -> None:
        self.answer = answer


async def _all(chores: list[Coroutine[Any, Any, None]]) -> None:
    """As `asyncio.gather`, but one failure ends the others."""
    tasks = [asyncio.create_task(chore) for chore in chores]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _lane(job: JobRecord) -> Lane:
    by_size = "large" if job.request_bytes > _SMALL_BYTES else "small"
    return job.model, "clip" if job.clip else by_size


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
            f"The server was restarted, and the model's code reads the request's {missing[0]}. "
            "Credentials are never stored, so submit the job again."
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
