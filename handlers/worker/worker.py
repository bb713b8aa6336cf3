"""Answers requests with one model, several at a time. A request that fails, fails alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from ..core.endpoint import EndpointLimits
from ..core.failures import as_our_error
from ..core.limits import Limits, Pace
from ..core.model import Kind, Model, Ticket, Usage
from ..core.settings import Settings
from ..errors import ModelError
from ..scheduling.scheduler import Observer, Scheduler
from ..scheduling.work import Task
from ..wire.exchange import Exchange, ReplyLimit
from ..wire.headers import NOT_FROM_HOOKS
from ..wire.inputs import describe_inputs, sample_request
from ..wire.messages import SHORT_BYTES, Reply, Request, error_reply
from . import log

_SHORT_SECONDS = 1.0
_SHORT_PIXELS = (128 * 128, 1024 * 1024)
"""A picture up to the first size is always short. The second bounds the memory that it adds."""
_SMALL_BYTES = 2**20


class Worker:
    def __init__(
        self,
        model: Model,
        limit: ReplyLimit | None = None,
        observer: Observer | None = None,
        name: str | None = None,
    ) -> None:
        self.model, self.limit, self.name = model, limit or ReplyLimit(), name
        self.scheduler = Scheduler(model, observer)
        self.can_batch = not model.signature.takes(Kind.PAYLOAD)
        """False if the user's code sees each request, and so must be told which is running."""
        self.on_reply: Callable[[Reply], None] = lambda _: None
        self._pixels_a_second = 0.0

    @property
    def short_pixels(self) -> int:
        """The size of the largest picture that long work pauses for."""
        least, most = _SHORT_PIXELS
        return int(min(max(least, _SHORT_SECONDS * self._pixels_a_second), most))

    def batch(self, size: int, delay_ms: float = 0) -> None:
        """From now on so many requests are computed together, if they come within the delay."""
        turns = self.scheduler.turns
        turns.batch_size, turns.delay = size if self.can_batch else 1, delay_ms / 1000

    def submit(self, request: Request, only_if_short: bool = False) -> Future[Reply]:
        """Any thread may call it. The future always gets a reply."""
        task, reply = self._prepare(request)
        task.only_if_short = only_if_short
        self.scheduler.submit(task)
        return reply

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """Computes on this thread until this batch has its replies. It never raises."""
        turns, prepared = self.scheduler.turns, [self._prepare(each) for each in requests]
        self.batch(max(len(requests), turns.batch_size), 1000 * turns.delay)
        for task, _ in prepared:
            task.waits_for_batch = False
        self.scheduler.submit(*(task for task, _ in prepared))
        for _, reply in prepared:
            self.scheduler.run_until(reply)
        return [reply.result() for _, reply in prepared]

    def warm_up(self, endpoint: EndpointLimits | None = None) -> None:
        """Raises if the model cannot answer. Behind `endpoint`, it also measures its pace."""
        model, limits = self.model, self.model.limits
        model.warm_up()
        if model.signature.takes(Kind.PICTURE) or model.signature.draws:
            # Tight limits must not refuse our sample.
            model.limits = Limits(Settings(), limits.traits)
            try:
                body = sample_request(describe_inputs(model.signature), model.signature.draws)
                (reply,) = (trial := Worker(model)).answer([Request({"body": body})])
                self._pixels_a_second = trial._pixels_a_second
            finally:
                model.limits = limits
            # A hook that turns the sample away with a 4xx is working as it was written to.
            if reply.status >= 500:
                raise ModelError(f"It failed on the warm-up image. {reply.error}")
        if endpoint and (seconds := model.seconds_a_pixel()):
            limits.pace = Pace(seconds, endpoint.seconds, endpoint.remedy)

    def _prepare(self, request: Request) -> tuple[Task[Reply], Future[Reply]]:
        named = replace(request, model=self.name or request.model)
        exchange, reply = (
            Exchange(named, self.model, self.limit, self.short_pixels),
            Future[Reply](),
        )
        on_end, ticket = partial(self._reply, exchange, reply), request.ticket or Ticket("")
        with log.about(request):  # its codecs keep this thread's context
            task = Task(exchange.steps(), on_end, ticket, request)
        task.is_small = request.size <= _SMALL_BYTES and "content-encoding" not in request.headers
        task.is_short = request.size <= SHORT_BYTES and self.model.signature.takes_clips
        exchange.pause = partial(self.scheduler.checkpoint, task)
        return task, reply

    def _reply(
        self,
        exchange: Exchange,
        future: Future[Reply],
        task: Task[Reply],
        outcome: Reply | BaseException,
    ) -> None:
        del exchange.pause  # a cycle would keep the bodies until the next collection
        usage, context = exchange.usage, exchange.request.context
        if isinstance(outcome, Reply):
            reply = outcome.note(task.notes)
            self._learn_speed(usage)
        else:
            reply = error_reply(as_our_error(outcome))
            outcome.__traceback__ = None  # it holds the pixels
        own = context.get_response_headers() if context else {}
        own = {name: text for name, text in own.items() if name.lower() not in NOT_FROM_HOOKS}
        timings = (f"{stage};dur={spent:.1f}" for stage, spent in usage.milliseconds.items())
        reply.headers = own | reply.headers | {"Server-Timing": ", ".join(timings)}
        reply.usage = usage
        self.on_reply(reply)
        future.set_result(reply)

    def _learn_speed(self, usage: Usage) -> None:
        """A small picture's time is mostly overhead, so it can only prove the model faster."""
        speed = usage.input_pixels / max(usage.milliseconds.get("inference", 0) / 1000, 1e-6)
        is_large = usage.input_pixels > self.short_pixels
        self._pixels_a_second = speed if is_large else max(speed, self._pixels_a_second)
