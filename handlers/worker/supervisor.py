"""What goes on around a served model's steps: the watchdog, the log, the context, the gateway."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..scheduling.scheduler import Observer
from ..scheduling.work import Task
from . import log
from .channel import Channel
from .watchdog import Watchdog


class Supervisor(Observer):
    def __init__(self, context: Any, watchdog: Watchdog, between_runs: Callable[[], None]) -> None:
        self._context, self._watchdog, self._between_runs = context, watchdog, between_runs
        self.channel: Channel | None = None

    def busy(self) -> AbstractContextManager[object]:
        return self._watchdog

    def progress(self) -> None:
        self._watchdog.progress()

    def computing(self) -> AbstractContextManager[object]:
        return self._watchdog.while_computing()

    def stepping(self, tasks: Sequence[Task[Any]]) -> AbstractContextManager[object]:
        """Users' code may keep the context that it was loaded with, so there is only that one."""
        requests = [task.request for task in tasks if task.request and task.request.context]
        if requests:
            self._context.request_processor = [request.context for request in requests]
            self._context.request_ids = {index: each.id for index, each in enumerate(requests)}
        if self.channel:
            self.channel.computing([task.ticket for task in tasks])
        return log.about(*requests)

    def between_runs(self) -> None:
        self._between_runs()
