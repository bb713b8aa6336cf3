"""Runs tasks through one model. One thread computes, while others decode and encode.

Any thread may submit a task, without waiting for it. The thread that calls `run_until` computes:
it steps one of the model's runs at a time, so no task ever runs inside another's call stack.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

from ..core.model import Call, Control, Model, Outcome, Ticket
from ..errors import Cancelled
from ..host.machine import host_memory, usable_cores
from .turns import Batch, Turns
from .work import SMALL_PIXELS, Declined, Room, Streaming, Task, Work

T = TypeVar("T")

DEPTH = 3
"""One batch is decoded, one is computed and one is encoded. More in flight would only wait."""

_MOST_BYTES, _BYTES_A_PIXEL = 2**30, 4
_LONGEST_WAIT_SECONDS = 0.25
_HEAD_START_SECONDS = 0.002
"""Lets the model begin its next call before an encoder competes for cores and Python's lock."""
_CANCELLED = "The work was cancelled before it finished. Send it again."


class Observer:
    """What a server does around the computing. This one does nothing."""

    def busy(self) -> AbstractContextManager[object]:
        """Surrounds each time in which there are tasks."""
        return nullcontext()

    def progress(self) -> None:
        """Called whenever the work is known not to be stuck."""

    def computing(self) -> AbstractContextManager[object]:
        """Surrounds work that cannot report its progress, such as one forward pass."""
        return nullcontext()

    def stepping(self, tasks: Sequence[Task[Any]]) -> AbstractContextManager[object]:
        """Surrounds each step of the model, which works for these tasks."""
        return nullcontext()

    def between_runs(self) -> None:
        """Called on the computing thread, while no run of the model has been put aside."""


class Scheduler:
    def __init__(self, model: Model, observer: Observer | None = None) -> None:
        self._model, self._observer = model, observer or Observer()
        self.turns = Turns(self._begin)
        self._changed = threading.Condition()
        """Guards all that follows, and the pipeline's fields of each task."""
        self._tasks: list[Task[Any]] = []
        self._chores = deque[Callable[[], None]]()
        """A lone task's codecs, for the computing thread."""
        self._coding: dict[Task[Any], float] = {}
        """When each task's codecs last moved, while they run."""
        memory = min(_MOST_BYTES, host_memory() // 32, (model.settings.memory_mb or 2**20) * 2**20)
        self.most_pixels = memory // _BYTES_A_PIXEL
        """The room that large pictures share. One that needs more is held alone."""

    @property
    def tickets(self) -> list[Ticket]:
        with self._changed:
            return [task.ticket for task in self._tasks if not task.has_ended]

    def submit(self, *tasks: Task[Any]) -> None:
        """The caller bounds their number. More than `DEPTH` batches gain nothing."""
        with self._changed:
            for task in tasks:
                task.number, task.arrived = self.turns.submitted, time.monotonic()
                self.turns.submitted += 1
                self._tasks.append(task)
            for task in tasks:
                self._resume(task, None)
            self._changed.notify()

    def run(self, work: Work[T], ticket: Ticket | None = None) -> T:
        """Does one piece of work, with this thread computing."""
        future = Future[T]()

        def end(_: Task[T], outcome: Any) -> None:
            is_error = isinstance(outcome, BaseException)
            (future.set_exception if is_error else future.set_result)(outcome)

        try:
            self.submit(Task(work, end, ticket or Ticket(""), is_small=True))
            self.run_until(future)
        finally:
            self.abandon()
        return future.result()

    def run_until(self, future: Future[Any]) -> None:
        """Computes on this thread. Tasks that are left then wait for the next call."""
        future.add_done_callback(lambda _: self._wake())
        while not future.done():
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or future.done())
            with self._observer.busy():
                while self._tasks and not future.done():
                    self._take_a_step(future)

    def cancel(self, ticket: str) -> None:
        """Work that is being computed stops at its next checkpoint."""
        with self._changed:
            for task in [task for task in self._tasks if task.ticket.id == ticket]:
                self._cancel(task)
            for batch in self.turns.unfinished:
                batch.control.abort_if_cancelled()

    def recall(self, ticket: str) -> None:
        """The task fails with `Declined`, unless the model has begun it."""
        with self._changed:
            for task in [task for task in self._tasks if task.ticket.id == ticket]:
                if not task.has_begun:
                    self._refuse(task, Declined())

    def abandon(self) -> None:
        """Cancels every task, and waits until none is touching a file. For the computing thread."""
        with self._changed:
            for task in [task for task in self._tasks if not task.has_ended]:
                self._cancel(task)
        for batch in self.turns.unfinished:
            self._deliver(batch, {call: task.refusal for call, task in batch.tasks.items()})
        while self._tasks:
            self._take_a_step(Future())

    def checkpoint(self, task: Task[Any]) -> None:
        """For a codec that takes long. It raises if the task should stop."""
        self._coding[task] = time.monotonic()
        if not self.turns.unfinished:  # a model that is stuck must not be hidden
            self._progress()
        if task.ticket.is_cancelled:
            raise Cancelled(_CANCELLED)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _progress(self) -> None:
        """Nor may the model's progress hide a codec that is stuck."""
        oldest = min(list(self._coding.values()), default=math.inf)
        if time.monotonic() - oldest < self._model.settings.stall_seconds:
            self._observer.progress()

    # The computing thread

    def _take_a_step(self, until: Future[Any]) -> None:
        if not self.turns.unfinished:
            self._observer.between_runs()
        with self._changed:
            chosen = self._chores.popleft() if self._chores else self.turns.next_batch(self._tasks)
            if not (isinstance(chosen, Batch) or callable(chosen)):
                if not self._coding:
                    self._observer.progress()  # it is only waiting for a batch to fill
                if self._tasks and not until.done():
                    self._changed.wait(min(chosen or math.inf, _LONGEST_WAIT_SECONDS))
                return
        if not isinstance(chosen, Batch):
            chosen()
            return
        try:
            with self._observer.stepping(list(chosen.tasks.values())):
                outcomes = dict([finished] if (finished := next(chosen.run)) else [])
        except Exception as error:  # a fault of ours, since a run yields its calls' errors
            outcomes = dict.fromkeys(chosen.tasks, error)
        if outcomes:
            self._deliver(chosen, outcomes)

    def _begin(self, tasks: Sequence[Task[Any]]) -> Batch:
        calls = {task.calls.popleft(): task for task in tasks}
        for call, task in calls.items():
            task.has_begun = task.is_computing = True
            call.ticket = task.ticket
            if task.streaming:
                task.streaming.stream.begin(call)
        control = Control(self._progress, self._observer.computing)
        return Batch(calls, control, self._model.run(list(calls), control))

    def _deliver(self, batch: Batch, outcomes: dict[Call, Any]) -> None:
        finished = {call: batch.tasks.pop(call) for call in outcomes}
        if not batch.tasks:
            batch.run.close()
        self._progress()
        with self._changed:
            for call, task in finished.items():
                call.inputs.clear()  # so that a large photo is freed before its result is encoded
                outcome: Outcome = outcomes[call]
                task.is_computing, task.notes = False, call.notes
                if not task.streaming:
                    task.has_turn &= call.span[1] < 1
                    task.is_small &= _pixels(outcome) <= SMALL_PIXELS
                    is_awaited = any(other.is_ready for other in self._tasks)
                    self._resume(task, task.refusal or outcome, _HEAD_START_SECONDS * is_awaited)
                    continue
                if isinstance(outcome, BaseException):
                    task.refusal = task.refusal or outcome
                else:
                    task.streaming.outputs.append(outcome)
                self._pump(task, task.streaming)

    # Any thread, with the lock held

    def _resume(self, task: Task[Any], given: object, delay: float = 0) -> None:
        start = time.monotonic() + delay
        advance = partial(task.context.copy().run, self._advance, task, given, start)
        if task.is_small and all(other is task or other.has_ended for other in self._tasks):
            self._chores.append(advance)
        else:
            self._coding[task] = time.monotonic()
            _codec_threads(os.getpid()).submit(advance)

    def _cancel(self, task: Task[Any]) -> None:
        task.ticket.is_cancelled = True
        self._refuse(task, Cancelled(_CANCELLED))

    def _refuse(self, task: Task[Any], error: BaseException) -> None:
        task.refusal = task.refusal or error
        if task.streaming:
            self._pump(task, task.streaming)
        elif task.calls or task.wanted_room is not None:
            task.calls.clear()
            task.wanted_room = None
            self._resume(task, task.refusal)
        self._changed.notify()

    def _share_room(self) -> None:
        """In order of arrival. Short tasks have room of their own, so that they can pass."""
        for is_short in (False, True):
            alike = [task for task in self._tasks if task.is_short == is_short]
            is_blocked = False
            for task in (task for task in alike if task.wanted_room is not None):
                taken, wanted = sum(other.room for other in alike), task.wanted_room or 0
                is_blocked |= bool(taken) and taken + wanted > self.most_pixels
                if task.has_begun or not is_blocked:  # others may be waiting for it to end
                    task.room, task.wanted_room = wanted, None
                    self._resume(task, None)

    def _pump(self, task: Task[Any], state: Streaming) -> None:
        """Starts whichever of a stream's reading and writing can go on, or ends the stream."""
        if task.refusal:
            task.calls.clear()
            state.outputs.clear()
        is_over, codecs = state.is_read_out or task.refusal, _codec_threads(os.getpid())
        if not (is_over or state.is_reading) and state.held < DEPTH:
            state.is_reading = True
            codecs.submit(task.context.copy().run, self._read, task, state)
        if state.outputs and not state.is_writing:
            state.is_writing = True
            codecs.submit(task.context.copy().run, self._write, task, state)
        self._coding.pop(task, None)
        if state.is_reading or state.is_writing:
            self._coding[task] = time.monotonic()
        task.has_turn &= bool(not is_over or task.calls or task.is_computing)
        if is_over and not (task in self._coding or task.calls or task.is_computing):
            task.streaming = None
            self._resume(task, task.refusal)
        self._changed.notify()

    # The codecs' threads

    def _advance(self, task: Task[Any], given: object, start: float) -> None:
        if (delay := start - time.monotonic()) > 0:
            time.sleep(delay)
        try:
            work = task.work
            need = work.throw(given) if isinstance(given, BaseException) else work.send(given)
            if isinstance(need, Call):
                waiting = (t for t in self._tasks.copy() if t.is_computing or not t.has_begun)
                self._model.prepare(need, sum(not each.has_ended for each in waiting))
        except StopIteration as finished:
            return self._end(task, finished.value)
        except BaseException as error:
            # A hook may raise StopIteration too, which a generator turns into another error.
            self._end(task, given if isinstance(given, StopIteration) else error)
            if isinstance(error, KeyboardInterrupt):
                raise
            return None
        with self._changed:
            self._coding.pop(task, None)
            if isinstance(need, Room):
                task.is_small, task.is_short = False, task.is_short and need.is_short
                if task.only_if_short and not task.is_short:
                    task.refusal = task.refusal or Declined()
            if task.refusal:
                self._resume(task, task.refusal)
            elif isinstance(need, Room):
                task.room, task.wanted_room = 0, need.pixels
                self._share_room()
            elif isinstance(need, Call):
                task.calls.append(need)
            else:
                task.is_small, task.streaming = False, Streaming(need)
                self._pump(task, task.streaming)
            return self._changed.notify()

    def _end(self, task: Task[Any], outcome: object) -> None:
        """`on_end` may write a reply, which counts as a part of the task."""
        task.has_ended, task.has_turn = True, False
        try:
            task.on_end(task, outcome)
        finally:
            with self._changed:
                self._tasks.remove(task)
                self._coding.pop(task, None)
                self._share_room()
                self._changed.notify()

    def _read(self, task: Task[Any], state: Streaming) -> None:
        call = self._attempt(task, next, state.stream.calls, None)
        with self._changed:
            state.is_reading, state.is_read_out = False, not call
            state.held += bool(call)
            task.calls.extend([call] if call else [])
            self._pump(task, state)

    def _write(self, task: Task[Any], state: Streaming) -> None:
        self._attempt(task, lambda: state.stream.write(state.outputs.popleft()))
        with self._changed:
            state.is_writing, state.held = False, state.held - 1
            self._pump(task, state)

    def _attempt(self, task: Task[Any], step: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return step(*arguments)
        except BaseException as error:
            task.refusal = task.refusal or error
            return None


def _pixels(outcome: Outcome) -> int:
    values = () if isinstance(outcome, BaseException) else outcome.values()
    return sum(getattr(each, "width", 0) * getattr(each, "height", 0) for each in values)


@cache
def _codec_threads(process: int) -> ThreadPoolExecutor:
    """The same few serve every task. glibc gives each new thread another heap to fill."""
    return ThreadPoolExecutor(usable_cores() + DEPTH, "codec")
