"""Feeds jobs to their models' queues, a few at a time, and stores what comes back."""

from __future__ import annotations

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...handlers import errors
from ...handlers.clips.formats import ALL_TYPES
from ...handlers.core import framing
from ...handlers.wire.forms import Part, parts_of
from ...handlers.wire.headers import SEGMENT, TICKET, header_in, tag_for
from ...handlers.wire.messages import Reply
from ..engine import Answer, Message
from ..gateway.queue import Queue
from ..process import Child
from .store import UNFINISHED, Job, Store

logger = logging.getLogger("pixserve")

MOST_WORKER_DEATHS = 3
MOST_STARTS = 12
"""Where memory runs out, the whole server may be killed. So a job may be to blame for that too."""

_SMALL_BYTES = 2**18
_MORE_SMALL_ONES, _CLIPS_AT_ONCE = 8, 4
_JOINING_SHARE = 0.01
_PAUSE_SECONDS = 0.5
_SEGMENT_FIELD = "pixserve segment"
_CUTTER = f"{__package__}.cutter:Cutter"

Lane = tuple[str, str]
"""A model's name and a kind of job. Each has its own turns, so no kind waits for a longer one."""


class Runner:
    def __init__(self, store: Store, queues: Mapping[str, Queue]) -> None:
        self._store, self._queues = store, queues
        self._waiting: dict[Lane, dict[Job, None]] = defaultdict(dict)
        self._active: dict[Lane, dict[Job, asyncio.Task[None]]] = defaultdict(dict)
        self._ends: dict[Job, asyncio.Event] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._suspects = asyncio.Lock()
        """Jobs that were on a worker as it died run one at a time, so the blame finds its job."""
        self._is_started = self._is_stopping = False

    def start(self) -> None:
        """Call it once the models are ready."""
        self._is_started = True
        self.in_background(self._expire())
        self._start_more()

    def add(self, job: Job) -> None:
        self._ends[job] = asyncio.Event()
        self._waiting[_lane(job)][job] = None
        self._start_more()

    async def wait(self, job: Job) -> None:
        if end := self._ends.get(job):
            await end.wait()

    async def cancel(self, job: Job) -> None:
        """Returns once the job has ended, which it may have just done by itself."""
        lane = _lane(job)
        if task := self._active[lane].pop(job, None):
            task.cancel()
            await asyncio.wait([task])
        elif self._waiting[lane].pop(job, True):
            return await self.wait(job)
        return await asyncio.shield(self.in_background(self._end(job, status="cancelled")))

    async def remove(self, job: Job) -> None:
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

    def why_it_waits(self, job: Job) -> str | None:
        if job.model not in self._queues:
            return f"This server has no model {job.model}. Start it with that model."
        if not (deployment := self._queues[job.model].deployment).accepts:
            return deployment.cause
        if self._waits_for_room():
            return "The server's jobs fill `--jobs-max-mb`. DELETE those whose results you have."
        return None

    def in_background(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    def _waits_for_room(self) -> bool:
        """Results are often larger than their requests, so they may pass the limit by a few."""
        store = self._store
        return store.used > store.most_bytes and any(job.finished for job in store.jobs.values())

    def _start_more(self) -> None:
        if not self._is_started or self._waits_for_room():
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

    async def _run(self, job: Job, queue: Queue) -> None:
        try:
            _check_record(job)
            answer = await (self._run_clip if job.clip else self._run_whole)(job, queue)
            ending = {"reply": {"status": answer.status, "headers": answer.headers}}
            changes: dict[str, Any] = {"status": "succeeded", "progress": 1.0, **ending}
            if answer.status >= 400:
                changes = {"status": "failed", "error": _error_in(answer), **ending}
        except _Refused as refusal:
            changes = {"status": "failed", "error": _error_in(refusal.answer)}
        except Exception as error:
            if not isinstance(error, errors.PixserveError):
                logger.debug("The traceback of a failed job:", exc_info=True)
                error = errors.ServerError(f"The job failed: {errors.summarise(error)}.")
            changes = {"status": "failed", "error": error.as_json()}
        del self._active[_lane(job)][job]
        await self._end(job, **changes)

    async def _end(self, job: Job, **changes: Any) -> None:
        try:
            await self._store.finish(job, **changes)
        except errors.StoreFull as error:  # the next start runs it again
            vars(job).update(status="failed", error=error.as_json(), finished=time.time())
        if job.is_durable:
            cause = job.error and f": {json.dumps(job.error.get('message'))[:400]}"
            logger.info(
                "%sThe job %s… of %s is %s%s",
                *(tag_for([job.headers]), job.id[:8], job.model, job.status, cause or "."),
            )
        self._ends.pop(job).set()
        self._start_more()

    async def _run_whole(self, job: Job, queue: Queue) -> Answer:
        def read() -> list[Part]:
            kind = header_in(job.headers, "content-type")
            added = [Part(name, "", text.encode()) for name, text in job.fields]
            return [*added, *parts_of(self._store.path(job, "request").read_bytes(), kind)]

        def follow(done: float) -> None:
            job.progress = max(job.progress, min(done, 1 - _JOINING_SHARE))

        answer = await self._ask(job, queue, await asyncio.to_thread(read), job.headers, follow)
        with self._store.writing(), self._store.path(job, "result").open("wb") as file:
            await asyncio.to_thread(file.write, answer.body)
            if answer.rest:
                async for piece in answer.rest:
                    await asyncio.to_thread(file.write, piece)
        return answer

    async def _run_clip(self, job: Job, queue: Queue) -> Answer:
        while True:
            try:
                return await self._cut_and_join(job, queue)
            except errors.ServerError as error:  # the cutter has died
                logger.warning("%s", error)
                await self._blame(job)

    async def _cut_and_join(self, job: Job, queue: Queue) -> Answer:
        assert job.clip
        store, deployment = self._store, queue.deployment
        request = await asyncio.to_thread(store.path(job, "request").read_bytes)
        head, contents = framing.unpack(request)
        fields = [Part(name, "", each) for name, each in zip(head["fields"], contents, strict=True)]
        headers = {k: v for k, v in job.headers.items() if k.lower() != "content-type"}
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
                shares[number] = 0
                show("finished", await cutter.call("keep", answer.body))
                job.starts = job.worker_deaths = 0
                store.resize(job, job.size + len(answer.body))
                await store.save(job)

        cutter = _Cutter(workers)
        try:
            await cutter.call(
                "", _CUTTER, store.path(job), job.clip["options"], deployment.shipment.settings
            )
            show("finished", await cutter.call("done"))
            while await cutter.call("done") < 1:
                await _all([work(number) for number in range(workers)])
            job.status = "running"
            notes = await cutter.call("join")
        finally:
            await asyncio.shield(asyncio.to_thread(cutter.close))
        reply = Reply(b"", ALL_TYPES[job.clip["options"]["format"]]).note(notes | job.clip["notes"])
        return Answer(200, reply.http_headers())

    async def _ask(
        self,
        job: Job,
        queue: Queue,
        parts: list[Part],
        headers: dict[str, str],
        on_progress: Callable[[float], None],
    ) -> Answer:
        def report(done: float) -> None:
            if job.status == "queued":
                job.status, job.starts = "running", job.starts + 1
                job.started = job.started or time.time()
                self.in_background(self._save_if_possible(job))
            on_progress(done)

        async def once() -> Answer:
            key = str(uuid.uuid4())
            ticket = {TICKET: key} if queue.deployment.shipment.is_ours else {}
            return await queue.submit(
                Message(key, parts, headers | ticket, time.monotonic()), report
            )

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

    async def _blame(self, job: Job) -> None:
        """Counts a death, and raises if it is one too many."""
        await asyncio.sleep(_PAUSE_SECONDS)  # if the whole server is being killed, it is none
        job.worker_deaths += 1
        await self._save_if_possible(job)
        _check_record(job)

    async def _save_if_possible(self, job: Job) -> None:
        with suppress(errors.StoreFull):
            if job in self._active[_lane(job)]:
                await self._store.save(job)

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


class _Cutter:
    """The process in cutter.py. Its calls may be long, so they have threads of their own."""

    def __init__(self, callers: int) -> None:
        self._threads = ThreadPoolExecutor(callers + 1)
        self._child = self._threads.submit(Child, False, None, name="FFmpeg", inside=Path.cwd())

    async def call(self, method: str, *arguments: Any) -> Any:
        def call() -> Any:
            return self._child.result().call(method, *arguments)

        return await asyncio.wrap_future(self._threads.submit(call))

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if not self._child.exception():
            self._child.result().close()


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


def _lane(job: Job) -> Lane:
    by_size = "large" if job.request_bytes > _SMALL_BYTES else "small"
    return job.model, "clip" if job.clip else by_size


def _check_record(job: Job) -> None:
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


def _error_in(answer: Answer) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(error := json.loads(answer.body[: 2**16]), dict):
            return {"code": answer.status} | error
    return {"code": answer.status, "message": answer.body[:1000].decode("utf-8", "replace")}
