"""One try of a clip: it is cut here, its segments run here and elsewhere, and they are joined.

A segment for another server is a job of its own, which holds all that it needs. If that job fails
or comes from another version of the model, the segment runs here.
"""

from __future__ import annotations

import asyncio
import io
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from ...handlers import errors
from ...handlers.blobs import framing
from ...handlers.clips.formats import ALL_TYPES
from ...handlers.wire.forms import Part
from ...handlers.wire.headers import SEGMENT
from ...handlers.wire.messages import Reply
from ..engine import Answer
from .attempt import JOINING_SHARE, PAUSE_SECONDS, Attempt, Refused
from .cutter_process import CutterProcess
from .database import Database
from .record import JobRecord
from .store import OUT_OF_ORDER

logger = logging.getLogger("pixserve")

_SEGMENT_FIELD = "pixserve segment"
_CUTTER = f"{__package__}.cutter:Cutter"
_MOST_OFFERS = 32
_POLL_SECONDS = 0.1

Follow = Callable[[float], None]


class ClipAttempt(Attempt):
    def __init__(self, *arguments: Any, discard: Callable[[JobRecord], None]) -> None:
        super().__init__(*arguments)
        self._discard, self._shares = discard, dict[object, float]()
        self._spreads = self._store.is_shared and not self._job.withheld
        self._own_model: str | None = None
        """The fingerprint on the last segment that ran here."""
        self._knows_its_model = asyncio.Event()

    async def _answer(self) -> Answer:
        self._fields = await self._store.in_thread(self._parts)
        if self._store.is_shared:
            with suppress(*OUT_OF_ORDER):
                for earlier in await self._store.ask(Database.segments_of, self._job):
                    self._discard(earlier)
        while True:
            try:
                return await self._cut_and_join()
            except errors.InternalError:
                raise
            except errors.ServerError as error:  # the cutter has died or hung
                logger.warning("%s", error)
                await self._blame()

    async def _cut_and_join(self) -> Answer:
        job, store, settings = self._job, self._store, self._queue.deployment.shipment.settings
        assert job.clip
        await store.recount(job)
        self._shares.clear()
        self._cutter = cutter = CutterProcess(settings.stall_seconds)
        try:
            quota = store.quota.most_bytes
            await cutter.call("", _CUTTER, store.path(job), job.clip["options"], settings, quota)
            self._show("finished", await cutter.call("done"))
            while await cutter.call("done") < 1:
                await self._run_segments()
            job.status = "running"
            notes = await self._join()
        finally:
            job.segments_left = 0
            await cutter.close()
        reply = Reply(b"", ALL_TYPES[job.clip["options"]["format"]]).note(notes | job.clip["notes"])
        return Answer(200, reply.http_headers())

    async def _run_segments(self) -> None:
        """Keeps a segment on its way to each worker of every server, until none is left."""
        tasks: dict[asyncio.Task[None], bool] = {}
        try:
            while True:
                deployment, others = self._queue.deployment, self._store.others
                here = max(1, deployment.slots // deployment.batch_size, len(deployment.pids))
                elsewhere = self._spreads * sum(each.get(deployment.name, 0) for each in others)
                for is_offered, most in (False, here), (True, min(elsewhere, _MOST_OFFERS)):
                    while [*tasks.values()].count(is_offered) < most:
                        if not (segment := await self._cutter.call("take")):
                            break
                        self._job.segments_left = segment.left
                        run = self._run_segment(segment.content, segment.share, is_offered)
                        tasks[asyncio.create_task(run)] = is_offered
                if not tasks:
                    return
                done, _ = await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    del tasks[task]
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_segment(self, content: bytes, share: float, is_offered: bool) -> None:
        job, store, key = self._job, self._store, object()
        parts = [Part(_SEGMENT_FIELD, "", content), *self._fields]
        follow = partial(self._show, key, weight=share)
        finished = await self._offer(parts, follow) if is_offered else None
        if finished is None:
            answer = await self._ask(parts, _for_a_segment((job.sent or [job.headers])[0]), follow)
            if answer.status >= 400:
                raise Refused(answer)
            self._own_model = _model_of(finished := bytes(answer.body))
            self._knows_its_model.set()
        await self._reserve(len(finished))
        done, freed, names = await self._patiently(partial(self._cutter.call, "keep", finished))
        if store.is_shared:
            await self._patiently(partial(store.keep, job, *names))
        self._shares.pop(key, None)
        self._show("finished", max(done, self._shares["finished"]))
        job.size -= freed
        job.starts = job.worker_deaths = 0

    async def _offer(self, parts: list[Part], follow: Follow) -> bytes | None:
        """The finished segment, or None if it has to run here."""
        clip, store = self._job, self._store
        headers = _for_a_segment(clip.headers)
        offer = JobRecord(clip.model, headers, is_durable=False, parent=clip.id, owner="")

        def write() -> int:
            request = framing.pack({"fields": [p.name for p in parts]}, [p.content for p in parts])
            with store.writing():
                store.path(offer).mkdir(0o700)
                return store.path(offer, "request").write_bytes(request)

        try:
            try:
                offer.size = await store.in_thread(write)
                await store.add(offer)
            finally:
                await store.leave(offer)
            while (now := await store.find(offer.id)) and not now.finished:
                if now.waits_for or store.quota.waits_for_room or not store.others:
                    return None
                follow(now.progress)
                await asyncio.sleep(_POLL_SECONDS)
            if not (now and now.status == "succeeded"):
                return None
            await store.check(now)
            with closing(await store.open_result(now)) as file:
                finished = await store.in_thread(file.read)
        except (*OUT_OF_ORDER, errors.ResultLost, OSError):
            await asyncio.sleep(PAUSE_SECONDS)
            return None
        finally:
            self._discard(offer)
        await self._knows_its_model.wait()
        if _model_of(finished) != self._own_model:
            self._spreads = False
            return None
        return finished

    async def _join(self) -> dict[str, str]:
        """The result's size is not known beforehand, but is seldom more than the job has."""
        job, notes, size = self._job, None, 0
        while notes is None:
            await self._store.recount(job)
            size = await self._reserve(size + 1, max(job.size, 4 * size))
            notes = await self._cutter.call("join", size)
        return notes

    def _show(self, key: object, done: float, weight: float = 1) -> None:
        self._shares[key] = done * weight
        total = (1 - JOINING_SHARE) * min(1, sum(self._shares.values()))
        self._job.progress = max(self._job.progress, total)


def _for_a_segment(headers: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in headers.items() if name.lower() != "content-type"}
    return kept | {SEGMENT: _SEGMENT_FIELD}


def _model_of(finished: bytes) -> str:
    return framing.read(io.BytesIO(finished), head_only=True)[0]["model"]
