"""Chooses what the model computes next: the oldest calls in batches, and short ones in between."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.model import Call, Control, Run
from .work import Task

UNDISTURBED_SECONDS = 0.4
"""Work that is done sooner is short itself, and pauses for no one."""
_MOST_CREDIT_SECONDS = 1.0


@dataclass(eq=False)
class Batch:
    """One run of the model, with the calls that it has yet to finish."""

    tasks: dict[Call, Task[Any]]
    control: Control
    run: Run


class Turns:
    """It holds at most two batches: the one whose turn it is, and one that pre-empts it."""

    def __init__(self, begin: Callable[[Sequence[Task[Any]]], Batch]) -> None:
        self.batch_size, self.delay = 1, 0.0
        self.submitted = 0
        self.current: Batch | None = None
        self.preempting: Batch | None = None
        self._begin = begin
        self._began_at = self._counted_at = self._credit = 0.0
        """Long work earns a second of credit with each second, and short tasks spend it."""

    @property
    def unfinished(self) -> list[Batch]:
        return [batch for batch in (self.preempting, self.current) if batch and batch.tasks]

    def next_batch(self, tasks: Sequence[Task[Any]]) -> Batch | float | None:
        """The batch to step, or else the seconds after which time alone may change that."""
        now = time.monotonic()
        passed, self._counted_at = now - self._counted_at, now
        self._credit += -passed if self.preempting else passed
        self._credit = min(self._credit, _MOST_CREDIT_SECONDS)
        if self.preempting and not self.preempting.tasks:
            self.preempting = None
        if self.current and not self.current.tasks:
            self.current = None
        if self.preempting:
            return self.preempting
        if not (holders := [task for task in tasks if task.has_turn]):
            return self._new_turn(tasks, now)
        short = [task for task in tasks if task.is_ready and task.is_short and not task.has_turn]
        is_long = now - self._began_at > UNDISTURBED_SECONDS
        is_large = not all(task.is_short for task in holders)
        # One that was let in only for being short has waited already.
        due = [task for task in short if is_long or (is_large and task.only_if_short)]
        if due and self._credit > 0:
            due.sort(key=lambda task: task.calls[0].usage.input_pixels)
            self.preempting = self._begin(due[: self.batch_size])
            return self.preempting
        if not self.current and all(task.is_ready for task in holders):
            self.current = self._begin(holders)
        return self.current or (UNDISTURBED_SECONDS / 10 if short else None)

    def _new_turn(self, tasks: Sequence[Task[Any]], now: float) -> Batch | float | None:
        if not (ready := [task for task in tasks if task.is_ready]):
            return None
        first = ready[0]
        # A short one in a long batch would have to wait for its end.
        chosen = [task for task in ready if task.is_short == first.is_short][: self.batch_size]
        if len(chosen) < self.batch_size and not first.has_begun:
            end = first.number + self.batch_size
            unready = (task for task in tasks if not (task.calls or task.has_begun))
            is_decoding = any(task.number < end and task.wanted_room is None for task in unready)
            if is_decoding and not first.waits_for_batch:
                return None  # no reply leaves before the whole batch is done
            # The model is idle, so it waits no longer for a picture that is being decoded.
            left = first.arrived + self.delay - now
            if first.waits_for_batch and (is_decoding or self.submitted < end) and left > 0:
                return left
        for task in chosen:
            task.has_turn = True
        self._began_at, self._credit = now, max(self._credit, 0)
        self.current = self._begin(chosen)
        return self.current
