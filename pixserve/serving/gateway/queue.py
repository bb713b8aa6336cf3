"""The requests that wait for one model. They reach its engine only as workers become free."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ...handlers.errors import ModelUnavailable, Overloaded
from ..engine import Answer, Deployment, Message

_LARGE_BYTES, _TIMES_SMALLER, _MOST_PASSING = 2**18, 16, 8


class Queue:
    """It lives on the gateway's event loop, so it needs no lock."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deployment: Deployment,
        count: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._loop, self._count, self.deployment = loop, count, deployment
        self._waiting: dict[asyncio.Future[Answer], Message] = {}
        self._passed = 0
        """How many requests have gone ahead of the oldest."""
        self.swap(deployment)

    @property
    def length(self) -> int:
        return max(0, self._beyond_the_workers())

    def check_room(self) -> None:
        deployment = self.deployment
        if not deployment.accepts:
            raise ModelUnavailable(deployment.cause)
        if self._beyond_the_workers() >= deployment.max_queue:
            raise Overloaded(
                f"The server is overloaded: {deployment.max_queue} requests already wait for "
                f"{deployment.name}. Try again shortly, add workers, or raise `max_queue`."
            )

    def submit(self, message: Message) -> asyncio.Future[Answer]:
        """Cancelling what this returns gives up the request's place."""
        self.check_room()
        answer = self._loop.create_future()
        self._waiting[answer] = message
        answer.add_done_callback(lambda _: self._waiting.pop(answer, None))
        self._dispatch()
        return answer

    def swap(self, new: Deployment) -> Deployment:
        """Gives the waiting requests, and all later ones, to `new`. Returns the old deployment."""
        old, self.deployment = self.deployment, new
        new.on_change = partial(self._loop.call_soon_threadsafe, self._changed, new)
        new.on_change()
        return old

    def _beyond_the_workers(self) -> int:
        deployment = self.deployment
        running = len(deployment.pids) * deployment.batch_size
        return len(self._waiting) + len(deployment.calls) - running

    def _changed(self, deployment: Deployment) -> None:
        for call in () if deployment.accepts else deployment.calls:
            call.cancel()
        self._dispatch()

    def _dispatch(self) -> None:
        deployment = self.deployment
        while self._waiting and (
            len(deployment.calls) < deployment.slots or not deployment.accepts
        ):
            answer = self._next_in_turn()
            message = self._waiting.pop(answer)
            if answer.cancelled():
                continue
            if not deployment.accepts:
                answer.set_exception(ModelUnavailable(deployment.cause))
                continue
            # It keeps its slot even if its client leaves, because the worker is still busy with it.
            call = self._loop.create_task(deployment.answer(message))
            deployment.calls.add(call)
            call.add_done_callback(partial(self._finish, deployment, answer))

    def _next_in_turn(self) -> asyncio.Future[Answer]:
        """The oldest. But a few far smaller ones may pass each large one, at little cost to it."""
        oldest, message = next(iter(self._waiting.items()))
        chosen = oldest
        if message.size > _LARGE_BYTES and self._passed < _MOST_PASSING:
            most = message.size / _TIMES_SMALLER
            chosen = next((key for key, m in self._waiting.items() if m.size < most), oldest)
        self._passed = 0 if chosen is oldest else self._passed + 1
        return chosen

    def _finish(
        self, deployment: Deployment, answer: asyncio.Future[Answer], call: asyncio.Task[Answer]
    ) -> None:
        deployment.calls.discard(call)
        self._dispatch()
        error = ModelUnavailable(deployment.cause) if call.cancelled() else call.exception()
        if not error and (account := call.result().account):
            self._count(deployment.name, account)
        if answer.cancelled():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(call.result())
