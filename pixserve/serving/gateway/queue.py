"""The requests that wait for one model, and which of its workers gets each.

A worker of ours gets them over its channel, a few ahead, so that it can decode one while it
computes another. Any other worker gets them through its engine, as it becomes free.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...handlers.errors import ModelUnavailable, Overloaded, WorkerDied
from ...handlers.scheduling.turns import UNDISTURBED_SECONDS
from ...handlers.wire import channel as messages
from ...handlers.wire.headers import MODEL_VERSION, SEGMENT
from ...handlers.wire.messages import SHORT_BYTES
from ..engine import WORKER_DIED, Answer, Deployment, Message
from .channels import Channel

_LARGE_BYTES, _TIMES_SMALLER, _MOST_PASSING = 2**18, 16, 8
_MOST_PREEMPTING = 4
_SILENT_SECONDS, _DECODING_SECONDS = 10, 5


@dataclass(eq=False)
class Entry:
    """A request, from when it is queued until neither the engine nor a worker has it."""

    message: Message
    answer: asyncio.Future[Answer]
    on_progress: Callable[[float], None] | None = None
    """Only a job has it. It is first called when the work begins."""
    may_be_short: bool = True
    is_preempting: bool = False
    """Whether a busy worker has it on the condition that it is short."""
    has_begun: bool = False
    is_being_recalled: bool = False
    was_recalled: bool = False
    """It then waits for a worker that is free, so that it does not go to and fro."""
    is_suspect: bool = False
    """Whether a worker died while holding it. It then runs alone, so that the blame is clear."""
    sent_at: float = 0.0

    def report(self, done: float) -> None:
        if self.on_progress and not self.answer.done():
            self.on_progress(done)


@dataclass(eq=False)
class _Worker:
    channel: Channel
    deployment: Deployment
    held: dict[str, Entry] = field(default_factory=dict)
    computing: list[str] = field(default_factory=list)
    moved_at: float = 0.0
    """Since when its oldest request has been the oldest."""
    is_leaving: bool = False

    @property
    def is_on_long_work(self) -> bool:
        return bool(self.held) and time.monotonic() - self.moved_at > UNDISTURBED_SECONDS

    @property
    def is_free(self) -> bool:
        return len(self.held) < self.deployment.batch_size

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """The lowest gets the next request. A batch is filled before another is begun."""
        is_filling = self.held and self.is_free and not any(e.has_begun for e in self.held.values())
        return not is_filling, self.is_on_long_work, len(self.held)


class Queue:
    """It lives on the gateway's event loop, so it needs no lock."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deployment: Deployment,
        count: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._loop, self._count, self.deployment = loop, count, deployment
        self._waiting: dict[str, Entry] = {}
        self._workers: list[_Worker] = []
        """Those with a channel, of every version of the model."""
        self._in_engine: dict[str, Entry] = {}
        self._passed = 0
        """How many requests have gone ahead of the oldest."""
        self._a_job_was_last = False
        self.loads, self.unloads = 0, dict.fromkeys(["idle", "memory"], 0)
        """Of a model that has `idle_seconds`."""
        self.swap(deployment)

    @property
    def length(self) -> int:
        """Those that a worker holds ahead of their turn wait too. Jobs wait on disk, uncounted."""
        deployment, entries = self.deployment, list(self._waiting.values())
        free = len(deployment.pids) * deployment.batch_size - len(deployment.calls)
        for worker in self._current():
            held = list(worker.held.values())
            free -= min(len(held), deployment.batch_size)
            entries += [entry for entry in held[deployment.batch_size :] if not entry.has_begun]
        return max(0, sum(not (e.on_progress or e.answer.done()) for e in entries) - free)

    def check_room(self) -> None:
        deployment = self.deployment
        if not deployment.accepts:
            raise ModelUnavailable(deployment.cause)
        if deployment.demand >= deployment.max_queue and self.length >= deployment.max_queue:
            raise Overloaded(
                f"The server is overloaded: {deployment.max_queue} requests already wait for "
                f"{deployment.name}. Try again shortly, add workers, or raise `max_queue`."
            )

    def submit(
        self, message: Message, on_progress: Callable[[float], None] | None = None
    ) -> asyncio.Future[Answer]:
        """Cancelling what this returns gives up the request's place, or stops its work."""
        if not on_progress:
            self.check_room()
        may_be_short = message.size <= SHORT_BYTES and SEGMENT not in message.headers
        entry = Entry(message, self._loop.create_future(), on_progress, may_be_short)
        self._waiting[message.id] = entry
        entry.answer.add_done_callback(partial(self._forget, message.id))
        self._dispatch()
        return entry.answer

    def swap(self, new: Deployment) -> Deployment:
        """Gives the waiting requests, and all later ones, to `new`. Returns the old deployment."""
        old, self.deployment = self.deployment, new
        new.used_at, new.demand = time.monotonic(), len(self._waiting)
        new.on_change = partial(self._loop.call_soon_threadsafe, self._changed, new)
        new.on_change()
        return old

    def holds_requests(self, deployment: Deployment) -> bool:
        workers = (worker for worker in self._workers if worker.deployment is deployment)
        return bool(deployment.calls or deployment.streams) or any(w.held for w in workers)

    def attach(self, channel: Channel, deployment: Deployment) -> None:
        """Takes a worker that has just connected."""
        self._workers.append(worker := _Worker(channel, deployment))
        channel.on_message = partial(self._hear, worker)
        channel.on_close = partial(self._lose, worker)
        if channel.hello.depth:
            deployment.direct_pids.add(channel.hello.pid)
        self._dispatch()

    def _forget(self, key: str, _: object) -> None:
        if self._waiting.pop(key, None):
            self._dispatch()

    def _changed(self, deployment: Deployment) -> None:
        for call in () if deployment.accepts else deployment.calls:
            call.cancel()
        for worker in self._workers:  # a machine that is lost closes no connection
            silence = time.monotonic() - max(worker.channel.heard_at, worker.moved_at)
            is_gone = worker.channel.hello.pid not in worker.deployment.pids
            if is_gone and worker.held and silence > _SILENT_SECONDS:
                worker.channel.close()
        self._dispatch()

    def _current(self) -> list[_Worker]:
        """The workers that take requests over their channels."""
        return [
            worker
            for worker in self._workers
            if worker.deployment is self.deployment and not worker.is_leaving
            if worker.channel.hello.depth and worker.channel.hello.pid in self.deployment.pids
        ]

    def _dispatch(self) -> None:
        deployment, workers = self.deployment, self._current()
        while self._waiting:
            worker = min(self._with_room(workers), key=lambda each: each.rank, default=None)
            has_slot = len(deployment.calls) < deployment.engine_slots
            if not (worker or has_slot or not deployment.accepts):
                break
            if not (entry := self._next_in_turn()):
                break
            del self._waiting[entry.message.id]
            if not deployment.accepts:
                entry.answer.set_exception(ModelUnavailable(deployment.cause))
            elif worker and (worker.is_free or not has_slot):
                self._hand_over(entry, worker)
            else:
                self._ask_engine(entry)
        if self._waiting and deployment.takes_clips and all(w.is_on_long_work for w in workers):
            for worker in workers:
                self._preempt(worker)
        held = sum(len(worker.held) for worker in self._workers if worker.deployment is deployment)
        demand = len(self._waiting) + len(deployment.calls) + held
        if demand or deployment.demand:
            deployment.used_at = time.monotonic()
        deployment.demand = demand
        if demand:
            deployment.on_demand()

    def _with_room(self, workers: list[_Worker]) -> Iterator[_Worker]:
        oldest = next(iter(self._waiting.values()))
        all_are_on_long_work = all(worker.is_on_long_work for worker in workers)
        for worker in workers:
            if oldest.is_suspect or any(entry.is_suspect for entry in worker.held.values()):
                most = 1
            elif oldest.was_recalled or (worker.is_on_long_work and not all_are_on_long_work):
                most = self.deployment.batch_size
            else:
                most = self.deployment.batch_size * worker.channel.hello.depth
            if len(worker.held) < most:
                yield worker

    def _next_in_turn(self) -> Entry | None:
        """The oldest. But a few far smaller ones may pass each large one, at little cost to it.

        Jobs never take two turns in a row while someone is waiting on a connection.
        """

        def ready(jobs_too: bool) -> Iterator[Entry]:
            for entry in self._waiting.values():
                if not entry.answer.done() and (jobs_too or not entry.on_progress):
                    yield entry

        jobs_too = not (self._a_job_was_last and any(ready(jobs_too=False)))
        if not (oldest := next(ready(jobs_too), None)):
            return None
        chosen = oldest
        if oldest.message.size > _LARGE_BYTES and self._passed < _MOST_PASSING:
            most = oldest.message.size / _TIMES_SMALLER
            chosen = next((entry for entry in ready(jobs_too) if entry.message.size < most), oldest)
        self._passed = 0 if chosen is oldest else self._passed + 1
        self._a_job_was_last = bool(chosen.on_progress)
        return chosen

    def _preempt(self, worker: _Worker) -> None:
        """Only the worker can tell whether a request is short. Small files are tried first."""
        room = _MOST_PREEMPTING - sum(entry.is_preempting for entry in worker.held.values())
        fitting = [e for e in self._waiting.values() if e.may_be_short and not e.answer.done()]
        fitting.sort(key=lambda entry: entry.message.size > _LARGE_BYTES)
        for entry in [entry for entry in fitting if not entry.is_suspect][:room]:
            del self._waiting[entry.message.id]
            self._hand_over(entry, worker, is_preempting=True)

    def _hand_over(self, entry: Entry, worker: _Worker, is_preempting: bool = False) -> None:
        """It keeps its place there even if its client leaves, until the worker lets go of it."""
        message, is_new, entry.sent_at = entry.message, not entry.sent_at, time.monotonic()
        if is_new:
            worker.deployment.count_request(entry.sent_at - message.arrived)
        if not worker.held:
            worker.moved_at = entry.sent_at
            entry.report(0)
        worker.held[message.id], entry.is_preempting = entry, is_preempting
        names, contents = [p.name for p in message.parts], [p.content for p in message.parts]
        worker.channel.send(
            messages.Submit(message.id, message.headers, is_preempting, names, contents)
        )

    def _ask_engine(self, entry: Entry) -> None:
        def finish(call: asyncio.Task[Answer]) -> None:
            deployment.calls.discard(call)
            del self._in_engine[entry.message.id]
            error = ModelUnavailable(deployment.cause) if call.cancelled() else call.exception()
            self._settle(entry, deployment, error or call.result())
            self._dispatch()

        deployment, self._in_engine[entry.message.id] = self.deployment, entry
        deployment.calls.add(call := self._loop.create_task(deployment.answer(entry.message)))
        call.add_done_callback(finish)
        entry.report(0)

    def _hear(self, worker: _Worker, message: messages.FromWorker) -> None:
        match message:
            case messages.Computing(ids):
                worker.computing = ids
                for entry in filter(None, map(worker.held.get, ids)):
                    entry.has_begun = True
                    entry.report(0)
                return
            case messages.Progress(done):
                self._follow(worker, done)
            case messages.Answered(key, status, headers, account, (body,)):
                entry = self._take_back(worker, key)
                worker.deployment.count_reply(time.monotonic() - entry.sent_at)
                self._settle(entry, worker.deployment, Answer(status, headers, body, account))
            case messages.Returned(key):
                entry = self._take_back(worker, key)
                entry.may_be_short &= not entry.is_preempting or entry.is_being_recalled
                self._put_back(entry)
            case messages.Leaving():
                worker.is_leaving = True
        if worker.is_leaving and not worker.held:
            worker.channel.close()
        self._dispatch()

    def _follow(self, worker: _Worker, done: dict[str, float]) -> None:
        """Passes progress on, cancels what nobody waits for, and recalls what would wait long."""
        others = (other for other in self._current() if other is not worker)
        is_taken = worker.is_on_long_work and any(e.has_begun for e in worker.held.values())
        should_recall = is_taken and not all(other.is_on_long_work for other in others)
        for key, share in done.items():
            entry = worker.held.get(key) or self._in_engine.get(key)
            if not entry or entry.answer.done():
                worker.channel.send(messages.Cancel(key))
            elif entry.has_begun or key in self._in_engine:
                entry.report(share)
            elif should_recall and not entry.is_being_recalled:
                entry.is_being_recalled = entry.was_recalled = True
                worker.channel.send(messages.Recall(key))

    def _take_back(self, worker: _Worker, key: str) -> Entry:
        if key == next(iter(worker.held)):
            worker.moved_at = time.monotonic()
        return worker.held.pop(key)

    def _put_back(self, *entries: Entry) -> None:
        wanted = (entry for entry in (*entries, *self._waiting.values()) if not entry.answer.done())
        in_order = sorted(wanted, key=_place)
        self._waiting = {entry.message.id: entry for entry in in_order}
        for entry in entries:
            entry.has_begun = entry.is_being_recalled = False

    def _lose(self, worker: _Worker) -> None:
        """What the model was computing fails. The rest may be innocent, and run again.

        Long work gets a second try too, if a newcomer's decoding may have been to blame.
        """
        self._workers.remove(worker)
        since = time.monotonic() - _DECODING_SECONDS
        newcomers = [e for e in worker.held.values() if not e.has_begun and e.sent_at > since]
        for key, entry in worker.held.items():
            is_spared = newcomers and worker.is_on_long_work and not entry.is_suspect
            if (key in worker.computing and not is_spared) or len(worker.held) == 1:
                self._settle(entry, worker.deployment, WorkerDied(WORKER_DIED))
            entry.is_suspect = True
        self._put_back(*worker.held.values())
        self._dispatch()

    def _settle(self, entry: Entry, by: Deployment, outcome: Answer | BaseException) -> None:
        if isinstance(outcome, Answer) and outcome.account:
            self._count(self.deployment.name, outcome.account)
        if entry.answer.done():
            return
        if isinstance(outcome, Answer):
            outcome.headers[MODEL_VERSION] = by.shipment.version
            entry.answer.set_result(outcome)
        else:
            entry.answer.set_exception(outcome)


def _place(entry: Entry) -> tuple[bool, float]:
    """Suspects go first, and run one by one, so the smallest of them leads."""
    return not entry.is_suspect, entry.message.size if entry.is_suspect else entry.message.arrived
