"""Jobs over HTTP: submitting one, and the routes under /jobs."""

from __future__ import annotations

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from ...handlers import errors
from ..engine import Answer
from ..jobs import intake
from ..jobs.attempt import DIRECT_WAIT_SECONDS
from ..jobs.failures import lost
from ..jobs.local import LocalStore
from ..jobs.record import ID, JobRecord
from ..jobs.runner import Runner
from ..jobs.store import OUT_OF_ORDER, Store
from . import pages
from .log import timestamp
from .queue import Queue
from .visit import PIECE_BYTES, Visit

_LONGEST_KEY = 255
_LAST_EVENT = "end"
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"?')
_EVENT_SECONDS, _KEEP_ALIVE_SECONDS = 0.2, 15
_RANGE = re.compile(r"bytes=\s*(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))\s*", re.IGNORECASE)


def asks_for_a_job(visit: Visit) -> bool:
    wishes = _QUOTED.sub("", visit.headers.get("prefer", "")).lower().split(",")
    return any(re.split("[;=]", wish)[0].strip() == "respond-async" for wish in wishes)


class Jobs:
    def __init__(self, store: Store, queues: Mapping[str, Queue]) -> None:
        self.store, self.runner, self._queues = store, Runner(store, queues), queues
        self._held = 0
        """How many callers wait on their connections for a video."""
        self._stand_in: Jobs | None = None

    async def submit(self, visit: Visit, job: JobRecord) -> Answer:
        job.key = visit.headers.get("idempotency-key", "").strip() or None
        if len(job.key or "") > _LONGEST_KEY:
            raise errors.BadRequest(
                f"Idempotency-Key has over {_LONGEST_KEY} characters. Use a UUID."
            )
        await self.store.open()
        job = await self._accept(visit, job, visit.pieces())
        answer = pages.as_json(await self._describe(job), 202)
        answer.headers |= {"Location": f"/jobs/{job.id}", "Preference-Applied": "respond-async"}
        return answer

    async def run_now(
        self, visit: Visit, job: JobRecord, pieces: AsyncIterator[bytes], cleanup: ExitStack
    ) -> Answer:
        """A video whose caller waits is run as a job too, which goes when its caller does."""
        try:
            await self.store.open()
        except errors.FileError:
            if self._stand_in is self:
                raise
            return await self._in_the_temp_folder().run_now(visit, job, pieces, cleanup)
        job.is_durable, most = False, self._queues[job.model].deployment.max_queue
        if self._held >= most:
            raise errors.Overloaded(f"{most} videos already wait. Send this one as a job.")
        self._held += 1
        try:
            cleanup.callback(self.runner.discard, job)
            await self._accept(visit, job, pieces)
            job = await visit.unless_the_client_leaves(self._end_of(job))
        finally:
            self._held -= 1
        return await self._result(job, visit, cleanup)

    async def respond(self, visit: Visit, action: str, key: str, cleanup: ExitStack) -> Answer:
        may_exist = ID.fullmatch(key) and (self.store.is_open or self.store.is_shared)
        job = await self.runner.find(key) if may_exist else None
        if job and visit.caller and job.owner not in {None, visit.caller}:
            job = None  # another caller does not learn that it exists
        if not (job and job.is_durable) or (self.store.expiry(job) or math.inf) < time.time():
            raise errors.NotFound(
                "There is no such job. It may belong to another token, have been removed, or have "
                f"expired: results are kept for {self.store.keep_seconds:,} s. Submit it again."
            )
        if action == "job-result":
            return await self._result(job, visit, cleanup)
        _check_conditions(job, visit)
        if visit.method == "DELETE" and job.finished:
            await self.runner.remove(job)
            job.files = {}
        elif visit.method == "DELETE" or action == "job-cancel":
            job = await self.runner.cancel(job) or job
        elif visit.method == "GET" and (
            action == "job-events" or "text/event-stream" in visit.headers.get("accept", "")
        ):
            if job.finished and visit.headers.get("last-event-id") == _LAST_EVENT:
                return Answer(204, {})  # which keeps an EventSource from connecting again
            headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
            return Answer(200, headers, rest=self._events(job), is_paced=True)
        answer = pages.as_json(await self._describe(job))
        answer.headers["Cache-Control"] = "no-store"
        return answer

    def _in_the_temp_folder(self) -> Jobs:
        """A video need not outlive the server, so that folder does if there is no other."""
        if not self._stand_in:
            store = self.store
            store = LocalStore(Path.cwd() / "videos", store.quota.most_bytes, store.keep_seconds)
            self._stand_in = Jobs(store, self._queues)
            self._stand_in._stand_in = self._stand_in
            self._stand_in.runner.start()
        return self._stand_in

    async def _end_of(self, job: JobRecord) -> JobRecord:
        queue, heard = self._queues[job.model], time.monotonic()
        while True:
            await self.runner.wait(job.id, _EVENT_SECONDS)
            try:
                now, heard = await self.runner.find(job.id), time.monotonic()
            except errors.StoreUnavailable:
                if time.monotonic() - heard > DIRECT_WAIT_SECONDS:
                    raise
                continue
            if not now:
                raise errors.Cancelled("The video's job was removed. Send it again.")
            if now.finished:
                return now
            if not queue.deployment.accepts:
                raise errors.ModelUnavailable(queue.deployment.cause)

    async def _accept(
        self, visit: Visit, job: JobRecord, pieces: AsyncIterator[bytes]
    ) -> JobRecord:
        """Returns the job, or else the earlier one with its key."""
        job.owner = visit.caller
        store, deployment = self.store, self._queues[job.model].deployment
        stated = int(visit.headers.get("content-length", 0))
        if earlier := await store.with_the_key_of(job):
            await intake.digest(job, pieces, stated, deployment)
            return _repeated(earlier, job)
        if not store.answers_since or store.quota.is_tight(stated):
            await store.refresh()  # so that a refusal is true, and comes before the upload
        store.quota.follow(job)
        try:
            await intake.receive(job, pieces, stated, deployment, store)
            job.sent = job.headers, job.fields
            await asyncio.to_thread(self.runner.redact, job)
        except BaseException:
            self.runner.in_background(store.abandon(job))
            raise
        if await asyncio.shield(self.runner.in_background(self._add(job))):
            return job
        if not (earlier := await store.with_the_key_of(job)):  # it came in meanwhile
            raise errors.Overloaded("A job with this key was just removed. Send this one again.")
        return _repeated(earlier, job)

    async def _add(self, job: JobRecord) -> bool:
        try:
            return await self.store.add(job)
        finally:
            self.runner.wake()
            await self.store.leave(job)

    async def _describe(self, job: JobRecord) -> dict[str, Any]:
        try:
            if job.reply:
                await self.store.check(job)
        except errors.ResultLost as error:  # it is not recorded, since the file may be restored
            job = replace(job, status="failed", error=error.as_json())
        why = self.runner.why_it_waits(job)
        times = {"created": job.created, "started": job.started, "finished": job.finished}
        times["expires"] = self.store.expiry(job)
        facts = {f"{name}_at": timestamp(time) for name, time in times.items() if time} | {
            "result": job.status in {"succeeded", "failed"} and f"/jobs/{job.id}/result",
            "error": job.error,
            "waiting_because": why,
        }
        state = {"status": "queued" if why else job.status, "progress": round(job.progress, 4)}
        return {"id": job.id, "model": job.model} | state | {k: v for k, v in facts.items() if v}

    async def _events(self, job: JobRecord) -> AsyncIterator[bytes]:
        """One event for each change. The last is the job's end."""
        told, told_at = dict[str, Any](), 0.0
        while "finished_at" not in told:
            now = told
            with suppress(*OUT_OF_ORDER):  # the stream outlasts that
                if not (found := await self.runner.find(job.id)):
                    return
                now = await self._describe(found)
            if now != told:
                told, told_at = now, time.monotonic()
                last = f"id: {_LAST_EVENT}\n" * ("finished_at" in now)
                yield f"data: {json.dumps(now)}\n{last}\n".encode()
            elif time.monotonic() - told_at > _KEEP_ALIVE_SECONDS:
                told_at = time.monotonic()
                yield b": no news\n\n"
            if "finished_at" not in told:
                await self.runner.wait(job.id, _EVENT_SECONDS)

    async def _result(self, job: JobRecord, visit: Visit, cleanup: ExitStack) -> Answer:
        if job.error and not job.reply:
            return pages.as_json(job.error, job.error["code"])
        if not job.reply:
            fix = (
                "Submit it again." if job.finished else f"Wait until /jobs/{job.id} has succeeded."
            )
            raise errors.Conflict(f"The job is {job.status}, and has no result. {fix}")
        await self.store.check(job)
        size = job.files[job.result].size
        answer, part = Answer(job.reply["status"], dict(job.reply["headers"])), range(size)
        if job.error:
            with closing(await self.store.open_result(job)) as file:
                answer.body = await self.store.in_thread(file.read)
            return answer
        if job.is_durable:
            _check_conditions(job, visit)
            if _names(job, visit.headers.get("if-none-match", ""), weakly=True):
                return Answer(304, {"ETag": _tag(job)})
            answer.headers |= {"Accept-Ranges": "bytes", "ETag": _tag(job)}
        takes_ranges = visit.method == "GET" and visit.headers.get("if-range") in {None, _tag(job)}
        wanted = visit.headers.get("range", "") if takes_ranges else ""
        if answer.status == 200 and (asked := _part_of(wanted, size)) is not None:
            if not (part := asked):
                error = errors.RangeNotSatisfiable(f"The result has {size:,} bytes. Ask for those.")
                answer = pages.refusal(error)
                answer.headers["Content-Range"] = f"bytes */{size}"
                return answer
            answer.status = 206
            answer.headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        answer.headers["Content-Length"] = str(len(part))
        file = cleanup.enter_context(closing(await self.store.open_result(job, part.start)))
        answer.rest = self._read(file, 0 if visit.method == "HEAD" else len(part))
        answer.is_paced = True
        return answer

    async def _read(self, file: IO[bytes], size: int) -> AsyncIterator[bytes]:
        while size:
            if not (piece := await self.store.in_thread(file.read, min(PIECE_BYTES, size))):
                raise lost("result", "was cut short while it was sent")
            size -= len(piece)
            yield piece


def _repeated(earlier: JobRecord, job: JobRecord) -> JobRecord:
    if earlier.digest != job.digest:
        raise errors.KeyReused(
            "This Idempotency-Key belongs to a job with another model, body or options. "
            "Give each job a key of its own."
        )
    return earlier


def _check_conditions(job: JobRecord, visit: Visit) -> None:
    """A job has one tag for all its life. It has no date, so conditions on dates are ignored."""
    wanted, unwanted = visit.headers.get("if-match", "*"), visit.headers.get("if-none-match", "")
    is_a_change = visit.method not in {"GET", "HEAD"}
    if not _names(job, wanted) or (is_a_change and _names(job, unwanted, weakly=True)):
        raise errors.PreconditionFailed(
            f"The job's ETag is {_tag(job)}, which If-Match or If-None-Match rules out. "
            "Correct that header, or leave it out."
        )


def _names(job: JobRecord, tags: str, weakly: bool = False) -> bool:
    listed = {tag.strip() for tag in tags.split(",")}
    return bool(listed & {"*", _tag(job)}) or (weakly and f"W/{_tag(job)}" in listed)


def _part_of(wanted: str, size: int) -> range | None:
    """None for no range, and for several or a malformed one, which HTTP lets a server ignore."""
    if not (match := _RANGE.fullmatch(wanted)) or (match[2] and int(match[2]) < int(match[1])):
        return None
    if match[3]:
        return range(max(0, size - int(match[3])), size)
    return range(int(match[1]), min(int(match[2] or size) + 1, size))


def _tag(job: JobRecord) -> str:
    return f'"{job.id}"'
