"""Claims jobs for this server's models, keeps their leases alive, and records how they end."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...handlers import errors
from ...handlers.wire.headers import tag_for
from ..gateway.queue import Queue
from .attempt import PAUSE_SECONDS, Attempt
from .clip_attempt import ClipAttempt
from .database import Database
from .quota import QUOTA_IS_FULL
from .record import JobRecord
from .redaction import redact
from .store import OUT_OF_ORDER, Store

logger = logging.getLogger("pixserve")

_MORE_SMALL_ONES, _CLIPS_AT_ONCE = 8, 4
_GRACE_SECONDS = 5
"""All leases run out while the database is away. Their servers get this long to renew them."""
_STRANDED_SECONDS = 600
"""Other servers get this long to start, before a job counts as having none with its model."""
_STOP_SECONDS = 5
_STRAYS_SECONDS = 3600


@dataclass
class _Running:
    job: JobRecord
    task: asyncio.Task[None]
    saved: str


class Runner:
    def __init__(self, store: Store, queues: Mapping[str, Queue]) -> None:
        self._store, self._queues = store, queues
        store.redacting = self.redact
        self._running: dict[str, _Running] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._suspects = asyncio.Lock()
        self._has_news, self._claiming = asyncio.Event(), asyncio.Lock()
        self._is_stopping = False
        self._strays: Collection[str] = ()

    def start(self) -> None:
        """Call it once the models are ready."""

        async def start() -> None:
            await self._redact_again()
            self._repeat(self._claim, PAUSE_SECONDS, self._has_news)

        self.in_background(start())
        self._repeat(self._renew, PAUSE_SECONDS)
        self._repeat(self._expire, min(60, self._store.keep_seconds / 10))
        if self._store.is_shared:
            self._repeat(self._announce, 2 * PAUSE_SECONDS)
            self._repeat(self._remove_strays, _STRAYS_SECONDS)

    def backlog(self, model: str) -> float:
        """This server's share of the jobs that wait, and the segments that its clips have left."""
        store = self._store
        lanes = (each for lane, each in store.tallies.items() if lane.startswith(f"{model}/"))
        share = sum(each["queued"] for each in lanes) / (1 + sum(model in o for o in store.others))
        ours = (each.job for each in self._running.values() if each.job.model == model)
        return share + store.is_shared * sum(job.segments_left for job in ours)

    def wake(self) -> None:
        self._has_news.set()

    def redact(self, job: JobRecord) -> None:
        queue = self._queues.get(job.model)
        redact(job, queue.deployment if queue else None)

    async def find(self, key: str) -> JobRecord | None:
        """The row of a job that runs here may be half a second old, so the job stands in for it."""
        job, running = await self._store.find(key), self._running.get(key)
        is_here = job and running and not job.finished and job.lease == running.job.lease
        return running.job if running and is_here else job

    async def wait(self, key: str, seconds: float) -> None:
        """Waits so long, or less if the job runs here and ends."""
        running = self._running.get(key)
        await (asyncio.wait([running.task], timeout=seconds) if running else asyncio.sleep(seconds))

    async def cancel(self, job: JobRecord) -> JobRecord | None:
        """Returns the job once it has ended, which it may have just done by itself."""
        return await asyncio.shield(self.in_background(self._cancel(job)))

    async def remove(self, job: JobRecord) -> None:
        if ended := await self.cancel(job):
            await asyncio.shield(self.in_background(self._store.remove(ended)))
        self.wake()

    def discard(self, job: JobRecord) -> None:
        """Removes a job that no one will ask for. If that cannot be done now, it expires."""

        async def discard() -> None:
            with suppress(*OUT_OF_ORDER):
                await self.remove(await self._store.find(job.id) or job)

        self._store.sent.pop(job.id, None)
        self.in_background(discard())

    async def stop(self) -> None:
        """Leaves the durable jobs to the next server. This is no crash, and counts as none."""

        async def let_go(running: _Running) -> None:
            running.task.cancel()
            await asyncio.wait([running.task])
            await self._let_go(running.job)

        async def stop() -> None:
            async with self._claiming:
                ours = [r for r in self._running.values() if r.job.is_durable or r.job.parent]
            await asyncio.gather(*map(let_go, ours))

        self._is_stopping = True
        await asyncio.wait([self.in_background(stop())], timeout=_STOP_SECONDS)

    def why_it_waits(self, job: JobRecord) -> str | None:
        if job.status != "queued":
            return None if job.finished else job.waits_for
        if not any(each.get(job.model) for each in self._store.others):
            if job.model not in self._queues:
                return f"This server has no model {job.model}. Start it with that model."
            if not (deployment := self._queues[job.model].deployment).accepts:
                return deployment.cause
        return QUOTA_IS_FULL if self._store.quota.waits_for_room else job.waits_for

    def in_background(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    def _repeat(
        self, chore: Callable[[], Awaitable[None]], seconds: float, sooner: Any = None
    ) -> None:
        async def repeat(news: asyncio.Event) -> None:
            told = ""
            while True:
                news.clear()
                try:
                    if self._store.is_open or self._store.is_shared:
                        await chore()
                except OUT_OF_ORDER:
                    pass
                except Exception as error:  # the loop must go on, or every job would stop
                    if told != (told := errors.summarise(error)):
                        logger.warning("Jobs are held up. %s", told, exc_info=True)
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), seconds)

        self.in_background(repeat(sooner or asyncio.Event()))

    def _has_had_contact(self, seconds: float) -> bool:
        since = self._store.answers_since
        return since is not None and time.monotonic() - since > seconds

    async def _claim(self) -> None:
        store = self._store
        await store.refresh()
        for lane, tally in store.tallies.items():
            model, _, kind = lane.rpartition("/")
            queue, unfinished = self._queues.get(model), tally["queued"] + tally["running"]
            if not (unfinished and queue and queue.deployment.accepts):
                continue
            slots = max(1, queue.deployment.slots)
            room = {"clip": _CLIPS_AT_ONCE, "small": slots + _MORE_SMALL_ONES}.get(kind, slots)
            taken = Counter(each.job.lane for each in self._running.values())[lane]
            for _ in range(min(room, unfinished) - taken):
                if store.quota.waits_for_room or not await self._claim_one(lane, queue):
                    break

    async def _claim_one(self, lane: str, queue: Queue) -> bool:
        store = self._store
        async with self._claiming:
            takes_over = self._has_had_contact(_GRACE_SECONDS)
            job = await store.ask(
                Database.claim, lane, store.server, [*self._running], takes_over, self._is_stopping
            )
            if job:
                saved, job.status, job.waits_for = job.as_json(), "queued", None
                job.sent = store.sent.get(job.id)
                task = self.in_background(self._run(job, queue))
                self._running[job.id] = _Running(job, task, saved)
                await asyncio.sleep(0)  # a task that is cancelled before it starts tidies nothing
        return bool(job)

    async def _run(self, job: JobRecord, queue: Queue) -> None:
        store = self._store
        store.quota.follow(job)
        try:
            kind = partial(ClipAttempt, discard=self.discard) if job.clip else Attempt
            changes = await kind(job, queue, store, self._suspects).outcome()
            if changes is None:
                return await self._let_go(job)
            while True:
                with suppress(*OUT_OF_ORDER):
                    ending = self.in_background(self._end(job, True, **changes))
                    await asyncio.shield(ending)
                    return None
                await asyncio.sleep(PAUSE_SECONDS)
        finally:
            del self._running[job.id]
            self.wake()
            await asyncio.shield(self.in_background(store.leave(job)))

    async def _end(self, job: JobRecord, fenced: bool, **changes: Any) -> JobRecord | None:
        now = await self._store.finish(job, fenced, **changes)
        if now and now.is_durable and now.status == changes["status"] and now.lease == job.lease:
            cause = now.error and f", with {json.dumps(now.error.get('message'))[:400]}"
            logger.info(
                "%sThe job %s… of %s has ended: %s%s",
                *(tag_for([now.headers]), now.id[:8], now.model, now.status, cause or "."),
            )
        return now

    async def _cancel(self, job: JobRecord) -> JobRecord | None:
        now = job if job.finished else await self._end(job, False, status="cancelled")
        await self._drop(job, now)
        return now

    async def _drop(self, job: JobRecord, now: JobRecord | None) -> None:
        """Stops this server's try of a job that has ended or is another's, and clears up."""
        if running := self._running.get(job.id):
            running.task.cancel()
            await asyncio.wait([running.task])
            await self._store.tidy(job, now)

    async def _let_go(self, job: JobRecord) -> None:
        job.status, job.starts, job.waits_for = "queued", 0, None
        with suppress(*OUT_OF_ORDER):  # its lease then runs out
            await self._store.save(job, lets_go=True)

    async def _renew(self) -> None:
        store, ours = self._store, list(self._running.values())
        if not (ours or (store.sent and store.is_shared)):
            return
        held = await store.ask(Database.renew, [each.job.lease for each in ours], store.server)
        # Nothing below is waited for, since a slow storage must not cost a lease.
        for each in ours:
            if each.job.lease not in held:
                self.in_background(self._give_up(each))
            elif (state := each.job.as_json()) != each.saved:
                self.in_background(self._save(each, state))

    async def _save(self, running: _Running, state: str) -> None:
        with suppress(*OUT_OF_ORDER):
            await self._store.save(running.job)
            running.saved = state

    async def _give_up(self, running: _Running) -> None:
        with suppress(*OUT_OF_ORDER):
            now = await self._store.find(running.job.id)
            if self._running.get(running.job.id) is running:
                await self._drop(running.job, now)

    async def _announce(self) -> None:
        deployments = (queue.deployment for queue in self._queues.values())
        workers = {each.name: each.accepts * max(1, len(each.pids)) for each in deployments}
        said = None if self._is_stopping else workers
        self._store.others = await self._store.ask(Database.announce, self._store.server, said)

    async def _redact_again(self) -> None:
        """Only now is it known which inputs the models of a migrated folder take."""
        with suppress(*OUT_OF_ORDER):
            for key, sent in list(self._store.sent.items()):
                if (job := await self._store.find(key)) and job.is_durable and not job.finished:
                    stored, job.sent = job.as_json(), sent
                    self.redact(job)
                    if job.as_json() != stored:
                        await self._store.save(job, for_good=True)

    async def _expire(self) -> None:
        store = self._store
        if store.is_shared:  # another server may have cancelled a job that was reserved here
            await self._announce()
            for key in {*store.sent} - await store.ask(Database.known, [*store.sent], True):
                if (job := await store.find(key)) is None or job.finished:  # or it is just new
                    store.sent.pop(key, None)
        served = {*self._queues, *(model for each in store.others for model in each)}
        stranded = [lane for lane in store.tallies if lane.rpartition("/")[0] not in served]
        stranded *= not store.is_shared or self._has_had_contact(_STRANDED_SECONDS)
        while jobs := await store.ask(Database.overdue, time.time() - store.keep_seconds, stranded):
            for job in jobs:
                await self.remove(job)

    async def _remove_strays(self) -> None:
        self._strays = await self._store.remove_strays(self._strays)
