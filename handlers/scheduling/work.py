"""What the pipeline runs: a generator that decodes, yields what it needs, and encodes.

The code between two yields runs on a codec's thread. An error of the model is raised at the yield.
"""

from __future__ import annotations

import contextvars
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ..core.limits import Limits
from ..core.model import Call, Ticket, Values
from ..errors import PixserveError

T = TypeVar("T")

SMALL_PIXELS = 2**21
"""A picture and its result of so many pixels need no `Room`: their number is bounded instead."""


@dataclass(frozen=True)
class Room:
    """Waits until there is memory for so many pixels. It takes the place of any earlier room."""

    pixels: int
    is_short: bool = False


@dataclass(frozen=True)
class Stream:
    """Runs calls in order. While one is computed, the next is read and the last is written."""

    calls: Iterator[Call]
    write: Callable[[Values], None]
    begin: Callable[[Call], None] = lambda _: None
    """Runs just before a call is computed, and after the one before it has been."""


Work = Generator[Call | Room | Stream, Any, T]
"""For a `Call` it is sent the outputs."""


@dataclass(eq=False)
class Task(Generic[T]):
    """One request, clip or file in the pipeline. The fields from `number` on are the pipeline's."""

    work: Work[T]
    on_end: Callable[[Task[T], T | BaseException], None]
    """Gets what the work returned or raised, on any thread."""
    ticket: Ticket = field(default_factory=lambda: Ticket(""))
    request: Any = None
    is_small: bool = False
    """Whether its codecs are so quick that another thread is not worth waking."""
    is_short: bool = False
    """Whether long work may pause for it. It ends once the work asks for room that is not short."""
    only_if_short: bool = False
    """Whether it then fails with `Declined`."""
    waits_for_batch: bool = True
    """False if it comes in a batch that a server has gathered."""

    number: int = 0
    notes: dict[str, str] = field(default_factory=dict)
    """Those of its last call."""
    arrived: float = 0.0
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    calls: deque[Call] = field(default_factory=deque)
    """Those that are decoded, and wait for the model."""
    room: int = 0
    wanted_room: int | None = None
    streaming: Streaming | None = None
    refusal: BaseException | None = None
    """What it ends with, as soon as no thread is working on it."""
    has_begun: bool = False
    has_turn: bool = False
    """Whether it keeps the model between its calls. Only short tasks may run meanwhile."""
    is_computing: bool = False
    has_ended: bool = False

    @property
    def is_ready(self) -> bool:
        return bool(self.calls) and not self.is_computing


@dataclass
class Streaming:
    """How far a `Stream` has come."""

    stream: Stream
    outputs: deque[Values] = field(default_factory=deque)
    held: int = 0
    """Calls that have been read and are not yet written."""
    is_reading: bool = False
    is_writing: bool = False
    is_read_out: bool = False


class Declined(PixserveError):
    """The task was given back before it had any effect, so it can run elsewhere or later."""


class _NeedsRoom(Exception):
    def __init__(self, room: Room) -> None:
        self.room = room


def decoded(read: Callable[[Limits], T], limits: Limits, short_pixels: float = math.inf) -> Work[T]:
    """Returns what `read` does. If a header shows a large picture, it first waits for room."""

    def judge(held: int, computed: int) -> None:
        if held > SMALL_PIXELS or computed > short_pixels:
            raise _NeedsRoom(Room(held, is_short=computed <= short_pixels))

    try:
        return read(replace(limits, on_admit=judge))
    except _NeedsRoom as need:
        room = need.room
    yield room
    return read(limits)
