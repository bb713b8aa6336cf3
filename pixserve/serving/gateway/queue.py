"""The requests that wait for one model. They reach its engine only as workers become free."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...handlers.errors import ModelUnavailable, Overloaded, PixserveError, WorkerDied
from ...handlers.wire.headers import SEGMENT
from ..engine import LARGE_BYTES, Answer, Deployment, Message

_LARGE_BYTES, _TIMES_SMALLER, _MOST_PASSING = 2**18, 16, 8
_AHEAD_BYTES, _QUICK_MILLISECONDS = 2**16, 15
_STUCK_SECONDS = 0.5
"""A request that the engine has held for so long, and that no worker reports, has not begun."""


@dataclass(eq=False)
class Entry:
    """A request, from when it is queued until neither the engine nor a worker has it."""

    message: Message
    answer: asyncio.Future[Answer]
    on_progress: Callable[[float], None] | None = None
    """Only a job has it. It is first called when the work begins."""
    may_be_short: bool = True
    is_a_guest: bool = False
    """Whether a worker has paused its long work for it."""
    hosts: Sequence[Entry] = ()
    """That work."""
    is_paused: bool = False
    """Whether it is the long work, and its worker is busy with a guest."""
    sent_to: Deployment | None = None
    seen_at: float = 0.0
    """When it went to the engine, or was last reported by the worker that has it."""

    def report(self, done: float) -> None:
        if self.on_progress and not self.answer.done():
            self.on_progress(done)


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
        self.sent: dict[str, Entry] = {}
        """Those that an engine holds, by their ids."""
        self._passed = 0
        """How many requests have gone ahead of the oldest."""
        self._a_job_was_last = False
        self.swap(deployment)

    @property
    def length(self) -> int:
        """Jobs wait on disk, and are not counted."""
        deployment = self.deployment
        free = len(deployment.pids) * deployment.batch_size - len(deployment.calls)
        return max(0, sum(not each.on_progress for each in self._waiting.values()) - free)

    def check_room(self) -> None:
        deployment = self.deployment
        if not deployment.accepts:
            raise ModelUnavailable(deployment.cause)
        could_be_full = len(self._waiting) + len(deployment.calls) >= deployment.max_queue
        if could_be_full and self.length >= deployment.max_queue:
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
        may_be_short = message.size <= LARGE_BYTES and SEGMENT not in message.headers
        entry = Entry(message, self._loop.create_future(), on_progress, may_be_short)
        self._waiting[message.id] = entry
        entry.answer.add_done_callback(partial(self._forget, message.id))
        self._dispatch()
        return entry.answer

    def swap(self, new: Deployment) -> Deployment:
        """Gives the waiting requests, and all later ones, to `new`. Returns the old deployment."""
        old, self.deployment = self.deployment, new
        new.on_change = partial(self._loop.call_soon_threadsafe, self._changed, new)
        new.on_change()
        return old

    def guest_for(self, batch: Collection[str], running: Collection[str]) -> Entry | None:
        """A request that the worker with this batch should pause for, if it proves to be short.

        One that the engine holds qualifies too, if it is stuck in or behind such a batch.
        """
        deployment, now = self.deployment, time.monotonic()
        is_current = any(self.sent[key].sent_to is deployment for key in batch if key in self.sent)
        if not (is_current and deployment.takes_clips):
            return None
        running = running if len(batch) > 1 else batch  # a request that is alone waits for no one
        stuck = (
            entry
            for key, entry in self.sent.items()
            if (key not in running if key in batch else now - entry.seen_at > _STUCK_SECONDS)
        )
        fitting = (
            entry
            for entry in (*stuck, *self._waiting.values())
            if entry.may_be_short and not (entry.is_a_guest or entry.answer.done())
        )
        return min(fitting, key=_size_class, default=None)

    def begin_visit(self, guest: Entry, batch: Collection[str]) -> None:
        guest.is_a_guest = True
        guest.hosts = [self.sent[key] for key in batch if key in self.sent]
        for host in guest.hosts:
            host.is_paused = host is not guest

    def end_visit(self, guest: Entry, outcome: Answer | PixserveError | None) -> None:
        """With no outcome the request was not short, and it keeps its place."""
        for host in () if isinstance(outcome, WorkerDied) else guest.hosts:
            host.is_paused = False
        guest.hosts = ()
        guest.is_a_guest = guest.may_be_short = False
        if outcome:
            self._settle(guest, outcome)
        self._dispatch()

    def _forget(self, key: str, _: object) -> None:
        self._waiting.pop(key, None)

    def _changed(self, deployment: Deployment) -> None:
        for call in () if deployment.accepts else deployment.calls:
            call.cancel()
        self._dispatch()

    def _dispatch(self, ahead: bool = False) -> None:
        """With `ahead`, each worker's next small request goes to the engine before it is free."""
        deployment = self.deployment
        while len(deployment.calls) < self._slots(ahead) or not deployment.accepts:
            if not (entry := self._next_in_turn()):
                return
            del self._waiting[entry.message.id]
            if not deployment.accepts:
                entry.answer.set_exception(ModelUnavailable(deployment.cause))
                continue
            # It keeps its slot even if its client leaves, until the worker has let go of it.
            self.sent[entry.message.id] = entry
            entry.sent_to, entry.seen_at = deployment, time.monotonic()
            call = self._loop.create_task(deployment.answer(entry.message))
            deployment.calls.add(call)
            call.add_done_callback(partial(self._finish, deployment, entry))
            entry.report(0)

    def _slots(self, ahead: bool) -> int:
        deployment, oldest = self.deployment, next(iter(self._waiting.values()), None)
        is_small = oldest and not oldest.on_progress and oldest.message.size <= _AHEAD_BYTES
        return deployment.slots + (deployment.spare_slots if ahead and is_small else 0)

    def _next_in_turn(self) -> Entry | None:
        """The oldest. But a few far smaller ones may pass each large one, at little cost to it.

        Jobs never take two turns in a row while someone is waiting on a connection.
        """

        def ready(jobs_too: bool) -> Iterator[Entry]:
            for entry in self._waiting.values():
                if not (entry.is_a_guest or entry.answer.done()) and (
                    jobs_too or not entry.on_progress
                ):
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

    def _finish(self, deployment: Deployment, entry: Entry, call: asyncio.Task[Answer]) -> None:
        deployment.calls.discard(call)
        del self.sent[entry.message.id]
        error = ModelUnavailable(deployment.cause) if call.cancelled() else call.exception()
        if isinstance(error, WorkerDied) and entry.is_paused and not entry.answer.done():
            entry.is_paused = False  # its guest was to blame, so it runs again
            self._waiting = {entry.message.id: entry, **self._waiting}
        else:
            self._settle(entry, error or call.result())
        self._dispatch(ahead=not error and _was_quick(call.result()))

    def _settle(self, entry: Entry, outcome: Answer | BaseException) -> None:
        is_answered = entry.answer.done() and not entry.answer.cancelled()
        if isinstance(outcome, Answer) and outcome.account and not is_answered:
            self._count(self.deployment.name, outcome.account)
        if entry.answer.done():
            return
        if isinstance(outcome, Answer):
            entry.answer.set_result(outcome)
        else:
            entry.answer.set_exception(outcome)


def _was_quick(answer: Answer) -> bool:
    """Whether the way to the worker and back is a large part of such a request's time."""
    if answer.status != 200 or not answer.account:
        return False
    return bool(sum(answer.account["milliseconds"].values()) < _QUICK_MILLISECONDS)


def _size_class(entry: Entry) -> bool:
    """Small files go first, and otherwise the oldest does."""
    return entry.message.size > _LARGE_BYTES
