"""The four types that every layer shares: `Signature`, `Call`, `Control` and `Model`.

A model's signature says what it takes and gives. A request is parsed into calls that fit the
signature, and `Model.run` turns each call into outputs. Callers look at the signature, and never at
the class of the model that they hold.
"""

from __future__ import annotations

import enum
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BadRequest, Cancelled, SettingsError
from .limits import Limits
from .options import Options as Options
from .parameters import Parameter
from .settings import Settings
from .smoothing import Smoothing
from .stream import Reach, Stream
from .tensors import BYTES, Tensors, TensorSpec


class Kind(enum.Enum):
    PICTURE = "picture"
    """A `Picture`. A field that has a tensor spec also takes or gives that tensor."""
    MASK = "mask"
    """A `Picture` that marks a part of the first input."""
    PARAMETER = "parameter"
    """One number, truth value or text."""
    TENSOR = "tensor"
    CLASSES = "classes"
    """A score for each class."""
    OBJECTS = "objects"
    """For each photo, a list in JSON of labels, scores and boxes."""
    EMBEDDING = "embedding"
    """A vector for each photo."""
    PAYLOAD = "payload"
    """A `Payload`, which the model reads or writes in its own way."""


@dataclass(frozen=True)
class Field:
    """One named input or output."""

    name: str
    kind: Kind
    spec: TensorSpec | None = None
    ranking: Callable[[Tensors], Tensors] | None = None
    """For classes: turns the outputs into the `label`, `index` and `score` of the best ones."""
    required: bool = True
    parameter: Parameter | None = None
    fill: str = "white"
    """For a mask: whether `white`, `black` or `transparent` marks the part to fill."""
    is_aligned: bool = False
    """Whether it lies over the first input, pixel for pixel."""
    labels: tuple[str, ...] = ()
    """For a map of classes or for objects: the name of each class, as far as they are known."""
    is_private: bool = False
    """For a chain's step: whether a request may give it only if the chain's file says so."""
    is_one_hot: bool = False
    """For a class's number: whether the tensor that it stands for may be sent instead."""
    is_for_stills: bool = False
    """Whether a clip brings it by itself, as it does the next frame."""


SEED = Field("seed", Kind.PARAMETER, required=False, parameter=Parameter("integer", min=0))


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    stages: tuple[Reach, ...] = (Reach(),)
    """What it sees of a clip. A chain has a further stage for each later step that sees time."""
    why_no_clips: str = ""
    """For a network that sees time in a way that is not known, with what would tell."""
    task: str = ""
    """The setting of that name, if callers need it to read a result, as with `depth`."""

    def require_clips(self) -> None:
        """Called before frames are run."""
        if self.why_no_clips:
            raise BadRequest(self.why_no_clips)

    def takes(self, kind: Kind) -> bool:
        return any(each.kind is kind and each.required for each in self.inputs)

    def gives(self, kind: Kind) -> bool:
        return any(each.kind is kind for each in self.outputs)

    @property
    def draws(self) -> bool:
        """Whether it makes a picture from a seed, and takes no photo."""
        return self.task == "generate"

    @property
    def further(self) -> dict[str, Field]:
        """What a model that makes pictures takes beside the photo, by name."""
        fields = self.inputs if self.draws else self.inputs[1:]
        return {each.name: each for each in fields} if self.gives(Kind.PICTURE) else {}

    def ranked(self, outputs: Tensors) -> Tensors:
        """Returns a classifier's best classes, and any other model's outputs as they are."""
        return next((each.ranking(outputs) for each in self.outputs if each.ranking), outputs)

    @property
    def input_specs(self) -> list[TensorSpec]:
        return [each.spec for each in self.inputs if each.spec]

    @property
    def output_specs(self) -> list[TensorSpec]:
        return [each.spec for each in self.outputs if each.spec]

    @property
    def takes_files(self) -> bool:
        """Whether one file will do as a request. A model with one input of bytes decodes it."""
        has_bytes = [spec.dtype for spec in self.input_specs] == [BYTES]
        return has_bytes or not (self.draws or self.takes(Kind.TENSOR))

    @property
    def takes_clips(self) -> bool:
        """Whether it turns a picture into a picture, and so can run frames."""
        return self.takes(Kind.PICTURE) and self.gives(Kind.PICTURE) and not self.draws

    @property
    def gives_tensors(self) -> bool:
        """Whether its answer to a file is numbers or classes, and so is sent as JSON."""
        return not (self.gives(Kind.PICTURE) or self.gives(Kind.PAYLOAD))


@dataclass(frozen=True)
class Payload:
    """A body that pixserve passes on unread."""

    body: bytes
    headers: Mapping[str, str]
    """With lower-case names."""


@dataclass
class Usage:
    """What answering one request took."""

    milliseconds: dict[str, float] = field(default_factory=dict)
    input_pixels: int = 0
    output_pixels: int = 0

    def add(self, stage: str, seconds: float) -> None:
        self.milliseconds[stage] = self.milliseconds.get(stage, 0) + 1000 * seconds

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(stage, time.perf_counter() - started)


Values = dict[str, Any]
"""Pictures, arrays, files or payloads, by the names of a signature's fields."""


@dataclass(eq=False)
class Ticket:
    """One request in a worker, as the gateway follows it."""

    id: str
    done: float = 0.0
    is_cancelled: bool = False


@dataclass(eq=False)
class Call:
    """One run of a model. A request that holds several images becomes a call for each."""

    inputs: Values
    options: Options = Options()  # noqa: RUF009
    usage: Usage = field(default_factory=Usage)
    loose: bool = False
    """Whether its tensors may lack their batch axis, as they may in CSV and npy."""
    is_for_a_file: bool = False
    """Whether its picture will only be encoded, as the options say. A GPU may then begin that."""
    notes: dict[str, str] = field(default_factory=dict)
    """What the model tells the caller. `{"Batch": "3"}` becomes the header `X-Pixserve-Batch`."""
    ticket: Ticket | None = None
    span: tuple[float, float] = (0.0, 1.0)
    """The part of its request's progress that this call stands for."""
    stream: Stream | None = None
    """For a frame that depends on others."""
    prepared: Any = None
    """What `Model.prepare` has made of its inputs, or the error that it met."""


@dataclass
class _Progress:
    """What all the parts of one run share."""

    done: float = 0.0
    abort: Callable[[], object] | None = None


@dataclass
class Control:
    """Carries progress out of one run, and cancellation and a deadline into it.

    Each part of the run gets a copy that is narrowed to it, so nothing has to be restored.
    """

    on_progress: Callable[[], None] = lambda: None
    """Called at every checkpoint."""
    computing: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds work that has no checkpoints, such as one forward pass."""
    deadline: float | None = None
    """A time on the clock of `time.monotonic`."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    tickets: Sequence[Ticket] = ()
    """Those of the calls that this part computes."""
    stream: Stream | None = None
    holds_network: bool = False
    """A hook may have left state in the network, so work must not yield before a `forward`."""
    span: tuple[float, float] = (0.0, 1.0)
    """The share of the run that this part stands for."""
    _progress: _Progress = field(default_factory=_Progress)

    @property
    def done(self) -> float:
        """How much of the run is done, from 0 to 1."""
        return self._progress.done

    @property
    def smoothing(self) -> Smoothing | None:
        return self.stream.smoothing if self.stream else None

    @property
    def is_cancelled(self) -> bool:
        """Calls that are computed together go on while any of them is still wanted."""
        tickets = self.tickets
        return self.cancelled.is_set() or (bool(tickets) and all(t.is_cancelled for t in tickets))

    def checkpoint(self, done: float | None = None) -> None:
        """Long loops call this with the share of their part that is done. Raises `Cancelled`."""
        if done is not None:
            done = self._in_run(done) if done < 1 else self.span[1]
            if done > self._progress.done:
                self._progress.done = done
            for ticket in self.tickets:
                ticket.done = max(ticket.done, done)
        self.on_progress()
        if self.is_cancelled:
            raise Cancelled("The work was cancelled before it finished. Send it again.")
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise Cancelled("The work passed its deadline. Send a smaller input.")

    def part(self, start: float, end: float) -> Control:
        """For a step that takes this part from `start` to `end`."""
        return replace(self, span=(self._in_run(start), self._in_run(end)))

    def of(self, calls: Sequence[Call]) -> Control:
        """For computing these calls. Those that a model makes for its own steps inherit."""
        (start, end), has_tickets = calls[0].span, any(call.ticket for call in calls)
        return replace(
            self,
            span=(self._in_run(start), self._in_run(end)),
            tickets=[call.ticket or Ticket("") for call in calls] if has_tickets else self.tickets,
            stream=calls[0].stream or self.stream,
        )

    @contextmanager
    def abortable(self, abort: Callable[[], object]) -> Iterator[None]:
        """Surrounds a backend's run, which another thread can make fail by calling `abort`."""
        self._progress.abort = lambda: self.is_cancelled and abort()
        try:
            with self.computing():
                yield
        except Exception:
            if self.is_cancelled:
                self.checkpoint()
            raise
        finally:
            self._progress.abort = None

    def abort_if_cancelled(self) -> None:
        if abort := self._progress.abort:
            abort()

    def _in_run(self, share: float) -> float:
        start, end = self.span
        return (1 - share) * start + share * end


Outcome = Values | BaseException
Run = Generator[tuple[Call, Outcome] | None, None, None]


class Model(ABC):
    signature: Signature
    settings: Settings
    limits: Limits
    threads: int
    passes_at_once = 1
    """With so many calls under way, `prepare` computes each of them on a core of its own."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with anything besides the input that a result depends on."""

    @abstractmethod
    def run(self, calls: Sequence[Call], control: Control) -> Run:
        """Yields each call with its outputs or its error, as soon as that call is done.

        One call's error never fails another, and the order is the model's to choose. In between it
        yields None. After any yield, the caller may step another run of this model.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the management API and `pixserve build` report. It has the key `warnings`."""

    @abstractmethod
    def benchmark(self, side: int) -> dict[str, Any]:
        """Times every way to run the model on this machine, for `pixserve bench`."""

    def explain(self, side: int) -> dict[str, Any]:
        """Times each of the model's kernels, for `pixserve bench --explain`."""
        raise SettingsError(
            "Only a single model that makes pictures is compiled into kernels. Leave `--explain` "
            "out, or give one step of a chain."
        )

    def prepare(self, call: Call, under_way: int) -> None:  # noqa: B027
        """May do a part of the call's work early, on any thread. `run` reports any error.

        `under_way` counts the calls that have yet to be computed, with this one.
        """

    def warm_up(self) -> None:  # noqa: B027
        """Tries a model whose signature does not show what to send it. Raises if it is broken."""

    def gpu_for(self, width: int, height: int) -> Any:
        """The CUDA device on which it takes and gives pictures of this size as `Frames`, if any."""
        return None

    def seconds_a_pixel(self) -> float | None:
        """Measures the model's pace, if its time grows with the picture."""
        return None

    def share_machine(self, workers: int) -> None:  # noqa: B027
        """Takes one worker's share of the cores and the memory."""

    def attach(self, handler: Any) -> None:  # noqa: B027
        """Lets a handler's three hooks take part, if the model makes pictures."""
