"""What the kinds of model share: batching, the fingerprint, and running one file in Python."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from ..clips.conversion import Conversion
from ..core.limits import Limits
from ..core.model import Call, Control, Kind, Model, Options, Outcome, Usage, Values
from ..core.openmp import adapt_to_neighbours
from ..core.settings import Settings
from ..core.traits import Traits
from ..errors import BadRequest, SettingsError
from ..images.reading import ImageLike, check_one_frame, read_picture
from ..loading.source import Source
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
        self.control = Control()
        """Steers calls that are made in Python, with no worker."""
        self._one_at_a_time = threading.RLock()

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
                    outcome = attempt(call, compute, self._alone, call, outcome, control)
                del values[call]
                if not isinstance(outcome, BaseException):
                    outcome = attempt(call, after, self._after, call, outcome)
                yield call, outcome

    def decode(self, image: ImageLike, max_side: int | None = None) -> Any:
        """Turns a path, a file's bytes, a PIL image or an array into what `process` takes."""
        return read_picture(image, self.limits, max_side)

    def decode_for(self, image: ImageLike, options: Options) -> Any:
        """As `decode`, with the options that concern the input."""
        if options.metadata == "keep":
            return read_picture(image, self.limits, options.max_side, keep_metadata=True)
        decoded = self.decode(image, options.max_side)
        if self.signature.gives_tensors:
            check_one_frame(decoded, options.frames)
        return decoded

    def read_keywords(self, keywords: Mapping[str, object]) -> tuple[Values, Options]:
        """Sorts Python's keywords into the model's further inputs and the options."""
        unfit = keywords.keys() - ({"frames"} if self.signature.takes(Kind.PICTURE) else set())
        if unfit and not self.signature.gives(Kind.PICTURE):
            raise BadRequest(f"The model takes no {min(unfit)}. Leave it out.")
        return read_keywords(self.signature, keywords, self.limits)

    @abstractmethod
    def process(
        self, decoded: Any, /, inputs: Values | None = None, options: Options | None = None
    ) -> Any:
        """Runs one decoded file, and returns a `Picture` or what a server would send as JSON."""

    def watch(
        self, progress: Callable[[], None], computing: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Has `progress` called after each band, and each forward pass run inside `computing`."""
        self.control.on_progress, self.control.computing = progress, computing

    def run_step(self, call: Call, control: Control) -> Values:
        """Runs one call, and raises its error."""
        ((_, outcome),) = self.run([call], control)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def run_frames(self, steps: Generator[Call, Values, T]) -> T:
        """Runs each call that a clip yields, and sends it the outputs."""
        with self._one_at_a_time, closing(steps):
            outputs: Any = None
            while True:
                try:
                    call = steps.send(outputs)
                except StopIteration as finished:
                    return finished.value
                outputs = self.run_step(call, self.control)

    def run_segments(self, conversion: Conversion, inputs: Values) -> None:
        self.run_frames(conversion.run(self, inputs, Usage()))

    def _run_one(self, inputs: Values, options: Options | None = None) -> Values:
        with self._one_at_a_time:  # a network holds the further inputs of one call
            return self.run_step(Call(inputs, options or Options()), self.control)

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

    def _alone(self, call: Call, value: Any, control: Control) -> Any:
        with control.running([call]):
            control.checkpoint(0)
            return self._compute([value], control)[0]

    def _together(
        self, group: list[Call], values: dict[Call, Any], control: Control
    ) -> dict[Call, Any]:
        """Returns nothing if they fail. They are then run one by one, to find whose fault it is."""
        with suppress(Exception), control.running(group):
            control.checkpoint(0)
            started = time.perf_counter()
            results = self._compute([values[call] for call in group], control)
            for call in group:
                call.usage.add(self._stages[1], (time.perf_counter() - started) / len(group))
                call.notes["Batch"] = str(len(group))
            return dict(zip(group, results, strict=True))
        return {}


def read_params(
    model: BatchedModel, params: Mapping[str, object], written: Options
) -> tuple[Values, Options]:
    """For `pixserve run`, which has chosen the format and the quality in `written`."""
    try:
        inputs, options = model.read_keywords(params)
    except BadRequest as error:
        advice = " Here it is given as `--param NAME=VALUE`, with a path for a file."
        raise SettingsError(f"{error}{advice * bool(model.signature.further)}") from None
    return inputs, replace(options, format=written.format, quality=written.quality)


def attempt(call: Call, stage: str, step: Callable[..., Any], *arguments: Any) -> Any:
    """Times one step of a call, and returns its result or the error that it raised."""
    try:
        with call.usage.timing(stage):
            return step(*arguments)
    except (Exception, SystemExit) as error:
        return error
