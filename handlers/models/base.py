"""What the kinds of model share: batching, the fingerprint, and running a call in Python."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from ..clips.conversion import Conversion
from ..core.limits import Limits
from ..core.model import Call, Control, Kind, Model, Options, Outcome, Run, Usage, Values
from ..core.settings import Settings
from ..core.steps import Steps, finish, within
from ..core.traits import Traits
from ..devices.openmp import adapt_to_neighbours
from ..errors import BadRequest, SettingsError
from ..loading.source import Source
from ..scheduling.scheduler import Scheduler
from ..scheduling.work import Work
from ..wire.inputs import read_keywords

T = TypeVar("T")


class BatchedModel(Model):
    """Runs calls in three steps. The middle one takes like calls together where it may.

    A subclass writes the steps `_before`, `_compute` and `_after`. If it can batch, it also writes
    `_shape` and `_most_together`.
    """

    _stages: ClassVar[tuple[str, str, str]] = ("decode", "inference", "encode")
    """The names under which the three steps are timed."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self.limits = Limits(settings, Traits("0..1"))
        self._one_at_a_time = threading.RLock()
        """Keeps apart the threads of a Python program, which has no scheduler."""

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint(self.settings)

    def run(self, calls: Sequence[Call], control: Control) -> Run:
        adapt_to_neighbours()
        before, _, after = self._stages
        values = {call: attempt(call, before, self._before, call, control) for call in calls}
        for group in self._groups(values):
            if len(group) > 1:  # if they fail, they run one by one, to find whose fault it is
                with suppress(Exception):
                    results = yield from self._computed(group, values, control)
                    for call in group:
                        del values[call]
                        call.notes["Batch"] = str(len(group))
            for call in group:
                if call not in values:
                    outcome = results.pop(0)
                elif not isinstance(outcome := values[call], BaseException):
                    try:
                        (outcome,) = yield from self._computed([call], values, control)
                    except (Exception, SystemExit) as error:
                        outcome = error
                values.pop(call, None)
                if not isinstance(outcome, BaseException):
                    outcome = attempt(call, after, self._after, call, outcome, control)
                yield call, outcome

    def read_keywords(self, keywords: Mapping[str, object]) -> tuple[Values, Options]:
        """Sorts Python's keywords into the model's further inputs and the options."""
        unfit = keywords.keys() - ({"frames"} if self.signature.takes(Kind.PICTURE) else set())
        if unfit and not self.signature.gives(Kind.PICTURE):
            raise BadRequest(f"The model takes no {min(unfit)}. Leave it out.")
        return read_keywords(self.signature, keywords, self.limits)

    def outputs_of(self, call: Call, control: Control) -> Steps[Values]:
        """Runs one call as a part of other work, and raises its error."""
        with closing(self.run([call], control)) as run:
            while not (finished := next(run)):
                yield
        if isinstance(outcome := finished[1], BaseException):
            raise outcome
        yield
        return outcome

    def complete(self, call: Call, control: Control | None = None) -> Values:
        """Runs one call to its end, and raises its error."""
        with self._one_at_a_time:
            return finish(self.outputs_of(call, control or Control()))

    def outcome(self, call: Call, control: Control | None = None) -> Outcome:
        """As `complete`, but an error is returned."""
        with self._one_at_a_time:
            ((_, outcome),) = filter(None, self.run([call], control or Control()))
        return outcome

    def run_frames(self, work: Work[T]) -> T:
        """Does a clip's work, with this thread computing."""
        with self._one_at_a_time:
            return Scheduler(self).run(work)

    def run_segments(self, conversion: Conversion, inputs: Values) -> None:
        self.run_frames(conversion.run(self, inputs, Usage()))

    @abstractmethod
    def _before(self, call: Call, control: Control) -> Any: ...

    @abstractmethod
    def _compute(self, values: list[Any], control: Control) -> Steps[list[Any]]: ...

    @abstractmethod
    def _after(self, call: Call, result: Any, control: Control) -> Values: ...

    def _shape(self, value: Any) -> Hashable:
        """Values of one shape may be computed together."""
        return None

    def _most_together(self, value: Any) -> int:
        return 1

    def _groups(self, values: dict[Call, Any]) -> list[list[Call]]:
        alike, groups = defaultdict(list), []
        for call, value in values.items():
            alike[call if isinstance(value, BaseException) else self._shape(value)].append(call)
        for calls in alike.values():
            most = self._most_together(values[calls[0]]) if len(calls) > 1 else 1
            groups += [calls[start : start + most] for start in range(0, len(calls), most)]
        return groups

    def _computed(
        self, group: list[Call], values: dict[Call, Any], control: Control
    ) -> Steps[list[Any]]:
        """Each call is charged its share of the time, and none while the work is put aside."""
        control, spent, stage = control.of(group), Usage(), self._stages[1]
        try:
            control.checkpoint(0)
            steps = self._compute([values[call] for call in group], control)
            return (yield from within(partial(spent.timing, stage), steps))
        finally:
            for call in group:
                call.usage.add(stage, spent.milliseconds.get(stage, 0) / 1000 / len(group))


def read_params(
    model: BatchedModel, params: Mapping[str, object], written: Options
) -> tuple[Values, Options]:
    """For `pixserve run`, which has chosen the format and the quality in `written`."""
    try:
        inputs, options = model.read_keywords(params)
        options = replace(options, format=written.format, quality=written.quality)
    except BadRequest as error:
        advice = " Here it is given as `--param NAME=VALUE`, with a path for a file."
        raise SettingsError(f"{error}{advice * bool(model.signature.further)}") from None
    options.check_format()
    return inputs, options


def attempt(call: Call, stage: str, step: Callable[..., Any], *arguments: Any) -> Any:
    """Times one step of a call, and returns its result or the error that it raised."""
    try:
        with call.usage.timing(stage):
            return step(*arguments)
    except (Exception, SystemExit) as error:
        return error
