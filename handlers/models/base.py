"""What the kinds of model share: batching, the fingerprint, and running one file in Python."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar

from ..core.limits import Limits
from ..core.model import Call, Control, Model, Outcome, Values
from ..core.openmp import adapt_to_neighbours
from ..core.settings import Settings
from ..core.traits import Traits
from ..images.reading import ImageLike, read_picture
from ..loading.source import Source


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
        self.control = Control()
        """Steers calls that are made in Python, with no worker."""

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint(self.settings)

    def run(self, calls: Sequence[Call], control: Control) -> Iterator[tuple[Call, Outcome]]:
        adapt_to_neighbours()
        before, compute, after = self._stages
        values: dict[Call, Any] = {}
        for call in calls:
            values[call] = attempt(call, before, self._before, call)
        for group in self._groups(values):
            results = self._together(group, values, control) if len(group) > 1 else {}
            for call in group:
                if call in results:
                    outcome = results.pop(call)
                elif not isinstance(outcome := values[call], BaseException):
                    outcome = attempt(call, compute, self._alone, outcome, control)
                del values[call]
                if not isinstance(outcome, BaseException):
                    outcome = attempt(call, after, self._after, call, outcome)
                yield call, outcome

    def decode(self, image: ImageLike, max_side: int | None = None) -> Any:
        """Turns a path, a file's bytes, a PIL image or an array into what `process` takes."""
        return read_picture(image, self.limits, max_side)

    @abstractmethod
    def process(self, decoded: Any, /) -> Any:
        """Runs one decoded file, and returns a `Picture` or what a server would send as JSON."""

    def watch(
        self, progress: Callable[[], None], computing: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Has `progress` called after each band, and each forward pass run inside `computing`."""
        self.control.on_progress, self.control.computing = progress, computing

    def _run_one(self, inputs: Values) -> Values:
        ((_, outcome),) = self.run([Call(inputs)], self.control)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    @abstractmethod
    def _before(self, call: Call) -> Any: ...

    @abstractmethod
    def _compute(self, values: list[Any], control: Control) -> list[Any]: ...

    @abstractmethod
    def _after(self, call: Call, result: Any) -> Values: ...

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

    def _alone(self, value: Any, control: Control) -> Any:
        control.checkpoint(0)
        return self._compute([value], control)[0]

    def _together(
        self, group: list[Call], values: dict[Call, Any], control: Control
    ) -> dict[Call, Any]:
        """Returns nothing if they fail. They are then run one by one, to find whose fault it is."""
        with suppress(Exception):
            control.checkpoint(0)
            started = time.perf_counter()
            results = self._compute([values[call] for call in group], control)
            for call in group:
                call.usage.add(self._stages[1], (time.perf_counter() - started) / len(group))
                call.notes["Batch"] = str(len(group))
            return dict(zip(group, results, strict=True))
        return {}


def attempt(call: Call, stage: str, step: Callable[..., Any], *arguments: Any) -> Any:
    """Times one step of a call, and returns its result or the error that it raised."""
    try:
        with call.usage.timing(stage):
            return step(*arguments)
    except (Exception, SystemExit) as error:
        return error
