"""Jobs over HTTP: submitting one, and the routes under /jobs."""

from __future__ import annotations

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

from ...handlers import errors
from ..engine import Answer
from ..jobs import intake
from ..jobs.runner import Runner
from ..jobs.store import Job, Store
from . import pages
from .log import timestamp
from .queue import Queue
from .visit import PIECE_BYTES, Visit

_LONGEST_KEY = 255
_EVENT_SECONDS, _KEEP_ALIVE_SECONDS = 0.2, 15
_RANGE = re.compile(r"bytes=\s*(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))\s*", re.IGNORECASE)


def asks_for_a_job(visit: Visit) -> bool:
    wishes = visit.headers.get("prefer", "").lower().split(",")
    return any(wish.partition(";")[0].strip() == "respond-async" for wish in wishes)


class Jobs:
    def __init__(self, store: Store, queues: Mapping[str, Queue]) -> None:
        self.store, self.runner, self._queues = store, Runner(store, queues), queues
        self._opening: asyncio.Task[None] | None = None
        self._storing: dict[Job, asyncio.Task[None]] = {}
        self._held = 0
        """How many callers wait on their connections for a video."""

    async def open(self) -> None:
        """Opens the store unless it is open, and takes up the jobs that were left unfinished."""

        async def take_up() -> None:
            await self.store.open()
            for job in list(self.store.jobs.values()):
                if not job.finished:
                    self.runner.add(job)

        if not self._opening or (self._opening.done() and self._opening.exception()):
            self._opening = self.runner.in_background(take_up())
        await asyncio.shield(self._opening)

    async def submit(self, visit: Visit, job: Job) -> Answer:
        job.key = visit.headers.get("idempotency-key", "").strip() or None
        if len(job.key or "") > _LONGEST_KEY:
            raise errors.BadRequest(
                f"Idempotency-Key has over {_LONGEST_KEY} characters. Use a UUID."
            )
        job = await self._accept(visit, job, visit.pieces())
        answer = pages.as_json(self._describe(job), 202)
        answer.headers |= {"Location": f"/jobs/{job.id}", "Preference-Applied": "respond-async"}
        return answer

    async def run_now(
        self, visit: Visit, job: Job, pieces: AsyncIterator[bytes], cleanup: ExitStack
    ) -> Answer:
        """A video whose caller waits is run as a job too, which goes when its caller does."""
        job.is_durable, most = False, self._queues[job.model].deployment.max_queue
        if self._held >= most:
            raise errors.Overloaded(f"{most} videos already wait. Send this one as a job.")
        self._held += 1
        try:
            await self._accept(visit, job, pieces)
            cleanup.callback(lambda: self.runner.in_background(self.runner.remove(job)))
            await visit.unless_the_client_leaves(self.runner.wait(job))
        finally:
            self._held -= 1
        return self._result(job, cleanup)

    async def respond(self, visit: Visit, action: str, key: str, cleanup: ExitStack) -> Answer:
        job = self.store.jobs.get(key)
        if job and visit.caller and job.owner not in {None, visit.caller}:
            job = None  # another caller does not learn that it exists
        if not job or (self.store.expiry(job) or time.time() + 1) < time.time():
            raise errors.NotFound(
                "There is no such job. It may belong to another token, have been removed, or have "
                f"expired: results are kept for {self.store.keep_seconds:,} s. Submit it again."
            )
        if action == "job-result":
            is_same = visit.headers.get("if-range", _tag(job)) == _tag(job)
            wanted = visit.headers.get("range", "") if is_same else ""
            return self._result(job, cleanup, wanted, visit.method == "HEAD")
        if action == "job-cancel":
            await self.runner.cancel(job)
        elif visit.method == "DELETE":
            await (self.runner.remove if job.finished else self.runner.cancel)(job)
        elif visit.method == "GET" and (
            action == "job-events" or "text/event-stream" in visit.headers.get("accept", "")
        ):
            headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
            return Answer(200, headers, rest=self._events(job), is_paced=True)
        answer = pages.as_json(self._describe(job))
        answer.headers["Cache-Control"] = "no-store"
        return answer

    async def _accept(self, visit: Visit, job: Job, pieces: AsyncIterator[bytes]) -> Job:
        """Returns the job, or else the earlier one with its key."""
        await self.open()
        job.owner = visit.caller
        store, deployment = self.store, self._queues[job.model].deployment
        stated = int(visit.headers.get("content-length", 0))
        if earlier := store.with_the_key_of(job):
            await intake.digest(job, pieces, stated, deployment)
            return await self._repeated(earlier, job)
        store.begin()
        try:
            await intake.receive(job, pieces, stated, deployment, store)
        except BaseException:
            self.runner.in_background(store.remove(job))
            raise
        if earlier := store.with_the_key_of(job):  # it came in meanwhile
            self.runner.in_background(store.remove(job))
            return await self._repeated(earlier, job)
        store.enlist(job)
        self._storing[job] = storing = self.runner.in_background(self._add(job))
        await asyncio.shield(storing)
        return job

    async def _add(self, job: Job) -> None:
        try:
            await self.store.commit(job)
        except errors.StoreFull:
            await self.store.remove(job)
            raise
        finally:
            del self._storing[job]
        self.runner.add(job)

    async def _repeated(self, earlier: Job, job: Job) -> Job:
        if earlier.digest != job.digest:
            raise errors.Conflict(
                "This Idempotency-Key belongs to a job with another model, body or options. "
                "Give each job a key of its own."
            )
        if storing := self._storing.get(earlier):
            await asyncio.shield(storing)
        return earlier

    def _describe(self, job: Job) -> dict[str, Any]:
        times = {"created": job.created, "started": job.started, "finished": job.finished}
        times["expires"] = self.store.expiry(job)
        facts = {f"{name}_at": timestamp(time) for name, time in times.items() if time} | {
            "result": job.status in {"succeeded", "failed"} and f"/jobs/{job.id}/result",
            "error": job.error,
            "waiting_because": job.status == "queued" and self.runner.why_it_waits(job),
        }
        state = {"status": job.status, "progress": round(job.progress, 4)}
        return {"id": job.id, "model": job.model} | state | {k: v for k, v in facts.items() if v}

    async def _events(self, job: Job) -> AsyncIterator[bytes]:
        """One event for each change. The last is the job's end."""
        told, told_at = None, 0.0
        while job.id in self.store.jobs:
            if (now := self._describe(job)) != told:
                told, told_at = now, time.monotonic()
                yield f"data: {json.dumps(now)}\n\n".encode()
            elif time.monotonic() - told_at > _KEEP_ALIVE_SECONDS:
                told_at = time.monotonic()
                yield b": no news\n\n"
            if "finished_at" in now:
                return
            await asyncio.sleep(_EVENT_SECONDS)

    def _result(
        self, job: Job, cleanup: ExitStack, wanted: str = "", head_only: bool = False
    ) -> Answer:
        if job.error and not job.reply:
            return pages.as_json(job.error, job.error["code"])
        if not job.reply:
            fix = (
                "Submit it again." if job.finished else f"Wait until /jobs/{job.id} has succeeded."
            )
            raise errors.Conflict(f"The job is {job.status}, and has no result. {fix}")
        file = cleanup.enter_context(self.store.path(job, "result").open("rb"))
        size = os.fstat(file.fileno()).st_size
        answer, part = Answer(job.reply["status"], dict(job.reply["headers"])), range(size)
        if job.error:
            answer.body = file.read()
            return answer
        if job.is_durable:
            answer.headers |= {"Accept-Ranges": "bytes", "ETag": _tag(job)}
        if answer.status == 200 and (asked := _part_of(wanted, size)) is not None:
            if not (part := asked):
                error = errors.RangeNotSatisfiable(f"The result has {size:,} bytes. Ask for those.")
                answer = pages.refusal(error)
                answer.headers["Content-Range"] = f"bytes */{size}"
                return answer
            answer.status = 206
            answer.headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        answer.headers["Content-Length"] = str(len(part))
        answer.rest, answer.is_paced = _read(file, range(0) if head_only else part), True
        return answer


def _part_of(wanted: str, size: int) -> range | None:
    """None for no range, and for several or a malformed one, which HTTP lets a server ignore."""
    if not (match := _RANGE.fullmatch(wanted)) or (match[2] and int(match[2]) < int(match[1])):
        return None
    if match[3]:
        return range(max(0, size - int(match[3])), size)
    return range(int(match[1]), min(int(match[2] or size) + 1, size))


async def _read(file: IO[bytes], part: range) -> AsyncIterator[bytes]:
    for start in part[::PIECE_BYTES]:
        length = min(PIECE_BYTES, part.stop - start)
        yield await asyncio.to_thread(os.pread, file.fileno(), length, start)


def _tag(job: Job) -> str:
    return f'"{job.id}"'
