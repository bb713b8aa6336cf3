"""Works through the items: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..handlers.clips.conversion import Conversion
from ..handlers.core.model import Options, Ticket, Usage, Values
from ..handlers.models.base import BatchedModel, read_params
from ..handlers.models.files import file_work
from ..handlers.scheduling.scheduler import DEPTH, Observer, Scheduler
from ..handlers.scheduling.work import Task, Work
from ..handlers.wire.messages import file_content, notes_of
from ..s3 import REQUESTS_AT_ONCE, S3Object
from .clips import run_clip
from .ledger import Ledger, Report
from .places import read
from .plan import RunItem, RunPlan

_BYTES_AHEAD = 2**27


def run_locally(model: BatchedModel, plan: RunPlan, progress: bool) -> Report:
    inputs, options = read_params(model, plan.params, plan.options)
    with Ledger(plan, model.source, replace(model.settings, workers=1), progress) as ledger:
        runner = _Runner(model, inputs, options, plan, ledger)
        runner.run_stills()
        for item in (item for item in ledger.waiting if item.is_clip and not ledger.has_stopped):
            drive = partial(runner.run_segments, item)
            run_clip(item, replace(options, format=item.format), model.limits, ledger, drive)
    return ledger.report


class _Runner(Observer):
    def __init__(
        self, model: BatchedModel, inputs: Values, options: Options, plan: RunPlan, ledger: Ledger
    ) -> None:
        self._model, self._inputs, self._options = model, inputs, options
        self._plan, self._ledger, self._scheduler = plan, ledger, Scheduler(model, self)
        self._in_flight: dict[RunItem, Ticket] = {}

    def progress(self) -> None:
        for item, ticket in self._in_flight.copy().items():
            self._ledger.advance(item, ticket.done)

    def stepping(self, tasks: Sequence[Task[Any]]) -> AbstractContextManager[object]:
        _settle(*(task.request for task in tasks if task.request))
        return nullcontext()

    def run_stills(self) -> None:
        """Each is decoded once the one before has begun, so they run in order."""
        ends = deque[Future[None]]()
        readers = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            for item, content in self._reading_ahead(readers):
                if len(ends) == DEPTH:  # so that a slow disk cannot pile up results in memory
                    self._scheduler.run_until(ends.popleft())
                if self._ledger.has_stopped:
                    return
                work, begun, end = (
                    self._still(item, content, [*ends]),
                    Future[None](),
                    Future[None](),
                )
                self._in_flight[item] = ticket = Ticket("")
                ends.append(end)
                self._scheduler.submit(Task(work, partial(self._end, item, end), ticket, begun))
                self._scheduler.run_until(begun)
            for end in ends:
                self._scheduler.run_until(end)
        finally:
            self._in_flight.clear()
            readers.shutdown(wait=False, cancel_futures=True)
            self._scheduler.abandon()

    def _reading_ahead(
        self, readers: ThreadPoolExecutor
    ) -> Iterator[tuple[RunItem, Callable[[], bytes]]]:
        """Each still, with what gives its bytes. Objects on S3 are asked for before their turn."""
        ahead = deque[tuple[RunItem, Callable[[], bytes], int]]()
        for item in (item for item in self._ledger.waiting if not item.is_clip):
            content = partial(read, item.source, self._model.limits)
            if isinstance(item.source, S3Object):
                ahead.append((item, readers.submit(content).result, item.source.size))
            else:
                ahead.append((item, content, 0))
            while len(ahead) > REQUESTS_AT_ONCE or sum(each[2] for each in ahead) > _BYTES_AHEAD:
                yield ahead.popleft()[:2]
        while ahead:
            yield ahead.popleft()[:2]

    def run_segments(self, item: RunItem, conversion: Conversion) -> None:
        self._in_flight = {item: (ticket := Ticket(""))}
        self._scheduler.run(conversion.run(self._model, self._inputs, Usage()), ticket)

    def _still(
        self, item: RunItem, source: Callable[[], bytes], earlier: list[Future[None]]
    ) -> Work[None]:
        model, options, is_open = self._model, self._options, self._plan.is_format_open
        # A pipe could not be looked at beforehand.
        is_unseen = is_open and isinstance(item.source, Path) and not item.source.is_file()
        result = yield from file_work(model, source(), self._inputs, options, is_open, is_unseen)
        content = file_content(result, options)
        wait(earlier)
        self._ledger.save(item, content, notes_of(result))

    def _end(self, item: RunItem, end: Future[None], task: Task[None], error: Any) -> None:
        try:
            if self._in_flight.pop(item, None) and error:
                self._ledger.fail(item, error)
        finally:
            _settle(task.request, end)


def _settle(*futures: Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
