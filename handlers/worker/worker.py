"""Answers a batch of requests with one model. A request that fails, fails alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..core.endpoint import EndpointLimits
from ..core.failures import as_our_error
from ..core.limits import Limits, Pace
from ..core.model import Call, Control, Kind, Model, Outcome
from ..core.settings import Settings
from ..errors import ModelError
from ..wire.exchange import Exchange, ReplyLimit
from ..wire.inputs import describe_inputs, sample_request
from ..wire.messages import Reply, Request, error_reply
from . import log

_SHORT_SECONDS = 1.0
_SHORT_PIXELS = (128 * 128, 1024 * 1024)
"""A picture up to the first size is always short. The second bounds the memory that it adds."""


class Worker:
    def __init__(self, model: Model, limit: ReplyLimit | None = None) -> None:
        self.model, self.limit = model, limit or ReplyLimit()
        self._pixels_a_second = 0.0

    @property
    def short_pixels(self) -> int:
        """The size of the largest picture that long work pauses for."""
        least, most = _SHORT_PIXELS
        return int(min(max(least, _SHORT_SECONDS * self._pixels_a_second), most))

    def answer(
        self,
        requests: Sequence[Request],
        control: Control | None = None,
        if_short: bool = False,
        give_way: Callable[[], None] | None = None,
    ) -> list[Reply]:
        """Returns one reply for each request, in order. It never raises.

        Each round takes the next call of every unfinished request, so a request of many images
        holds only one in memory. In a batch, other threads decode and encode while the model and
        its hooks run in this one. With `if_short`, a long request gets the error `NotShort`.
        """
        most = self.short_pixels if if_short else None
        answers = [
            _Answer(Exchange(replace(request, position=position), self.model, self.limit, most))
            for position, request in enumerate(requests)
        ]
        with log.about(*requests):
            replies = self._work_through(answers, control or Control(), give_way or (lambda: None))
        for usage in (reply.usage for reply in replies if not reply.error):
            # A small picture's time is mostly overhead, so it can only prove the model faster.
            speed = usage.input_pixels / max(usage.milliseconds.get("inference", 0) / 1000, 1e-6)
            is_large = usage.input_pixels > self.short_pixels
            self._pixels_a_second = speed if is_large else max(speed, self._pixels_a_second)
        return replies

    def _work_through(
        self, answers: list[_Answer], control: Control, give_way: Callable[[], None]
    ) -> list[Reply]:
        def run(calls: list[Call]) -> Iterator[tuple[Call, Outcome]]:
            give_way()
            for finished in self.model.run(calls, control):
                if finished:
                    yield finished
                give_way()

        if len(answers) == 1:
            ticket = answers[0].exchange.request.ticket
            own = replace(control, tickets=[ticket] if ticket else ())
            answers[0].exchange.pause = lambda: (give_way(), own.checkpoint())[1]
            answers[0].advance(None)
            while call := answers[0].call:
                for _, outcome in run([call]):
                    answers[0].advance(outcome)
            return [answers[0].reply]
        for answer in answers:  # threads within these threads would only fight for Python's lock
            answer.exchange.threads = 1
        with ThreadPoolExecutor(max(1, min(len(answers), self.model.threads))) as codecs:
            steps = [codecs.submit(answer.advance, None) for answer in answers]
            while [step.result() for step in steps]:
                waiting = {answer.call: answer for answer in answers if answer.call}
                outcomes = run(list(waiting))
                steps = [codecs.submit(waiting[call].advance, got) for call, got in outcomes]
        return [answer.reply for answer in answers]

    def warm_up(self, endpoint: EndpointLimits | None = None) -> None:
        """Raises if the model cannot answer. Behind `endpoint`, it also measures its pace."""
        model, limits = self.model, self.model.limits
        model.warm_up()
        if model.signature.takes(Kind.PICTURE):
            model.limits = Limits(
                Settings(), limits.traits
            )  # tight ones must not refuse our sample
            try:
                body = sample_request(describe_inputs(model.signature))
                (reply,) = (trial := Worker(model)).answer([Request({"body": body})])
                self._pixels_a_second = trial._pixels_a_second
            finally:
                model.limits = limits
            # A hook that turns the sample away with a 4xx is working as it was written to.
            if reply.status >= 500:
                raise ModelError(f"It failed on the warm-up image. {reply.error}")
        if endpoint and (seconds := model.seconds_a_pixel()):
            limits.pace = Pace(seconds, endpoint.seconds, endpoint.remedy)


class _Answer:
    """One request on its way. It has a `call` that waits for the model, or else its `reply`."""

    reply: Reply

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self._steps = exchange, exchange.steps()
        self.call: Call | None = None

    def advance(self, outcome: Outcome | None) -> None:
        """Hands the exchange what became of its call, and takes its next call or its reply."""
        notes = self.call.notes if self.call else {}
        if self.call:
            self.call.inputs.clear()  # so that a large photo is freed before its result is encoded
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            self.call = next(self._steps) if outcome is None else self._steps.send(outcome)
            self.call.ticket = self.exchange.request.ticket
            return
        except StopIteration as finished:
            # A hook may raise StopIteration too, and that is a failure like any other.
            reply = self._failed(finished) if finished is outcome else finished.value.note(notes)
        except (Exception, SystemExit) as error:
            reply = self._failed(error)
        usage = self.exchange.usage
        timings = (f"{stage};dur={spent:.1f}" for stage, spent in usage.milliseconds.items())
        reply.headers["Server-Timing"], reply.usage = ", ".join(timings), usage
        self.call, self.reply = None, reply

    def _failed(self, error: BaseException) -> Reply:
        with log.about(self.exchange.request):
            reply = error_reply(as_our_error(error))
        error.__traceback__ = None  # it holds the pixels
        self._steps.close()
        return reply
