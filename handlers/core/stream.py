"""A clip's frames on their way through a model that sees time, with what it remembers of them.

Each scene is run as a clip of its own: memory starts anew at a cut, and nothing looks across one.
A stream belongs to one segment of one request, and reaches the model as a part of its calls.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .scenes import Scenes
from .smoothing import Smoothing

Memory = dict[str, Any]
"""Arrays, or tensors on any device, alone or in tuples, lists and mappings."""


@dataclass(frozen=True)
class Reach:
    """What a network sees of a clip besides the current frame."""

    before: int = 0
    after: int = 0
    interpolates: bool = False
    is_recurrent: bool = False


INTERPOLATES = Reach(after=1, interpolates=True)


@dataclass(frozen=True)
class Course:
    """One stage's part in a segment. Frames are numbered anew after a stage that interpolates."""

    reach: Reach
    takes: range
    makes: range
    hands_on_at: int
    """The first frame that it makes in the next segment, which may overlap this one."""


def courses(
    stages: Sequence[Reach], made: range, count: int, places: Sequence[float] | None
) -> list[Course]:
    """What each stage must do for the last to make these frames of a clip of `count`.

    `places` says where among the clip's frames each interpolated one lies.
    """
    found, following = list[Course](), made.stop
    count_now = count if places is None else len(places)
    for reach in reversed(stages):
        first, last, next_first = made.start, made.stop - 1, following
        if reach.interpolates:
            assert places is not None
            # From the frame before on, so that at a lower rate no frame falls between segments.
            first, last, next_first = (
                int(places[max(n, 0)]) for n in (first - 1, last, following - 1)
            )
            count_now = count
        takes = range(max(first - reach.before, 0), min(last + reach.after + 1, count_now))
        found.insert(0, Course(reach, takes, made, following))
        made, following = takes, max(next_first - reach.before, 0)
    return found


@dataclass(eq=False)
class Stream:
    """A model is one stage. A chain has a further one for each later step that sees time."""

    course: Course
    scenes: Scenes
    places: Mapping[int, float] | None = None
    """Those of the frames that it makes, if it or an earlier stage interpolates."""
    earlier: Stream | None = None
    memory: Memory = field(default_factory=dict)
    smoothing: Smoothing | None = None
    held: dict[int, Any] = field(default_factory=dict)
    """The frames that it takes, by number. The model may put its own form of one in its place."""
    beside: dict[int, Any] = field(default_factory=dict)
    """For a chain, each of them as it came, or else all that the earlier steps made for it."""

    def __post_init__(self) -> None:
        self.number = self.course.makes.start - 1
        """Of the frame that is being made."""
        self._handed_on: bytes | None = None

    def shot(self, number: int) -> int:
        """The clip's own frame that is shown at the time of one that this stage makes."""
        return number if self.places is None else int(self.places[number])

    def centre(self, number: int) -> int:
        """The taken frame that is shown then."""
        return self.shot(number) if self.course.reach.interpolates else number

    def last_needed(self, number: int) -> int:
        return min(self.centre(number) + self.course.reach.after, self.course.takes[-1])

    def sources(self, number: int) -> tuple[list[int], float]:
        """The taken frames that this one is made from, and its time after the first of them."""
        reach, centre = self.course.reach, self.centre(number)

        def scene_of(taken: int) -> int:
            return self.scenes[self.earlier.shot(taken) if self.earlier else taken]

        around = range(centre - reach.before, centre + reach.after + 1)
        seen = [n for n in around if n in self.course.takes and scene_of(n) == scene_of(centre)]
        numbers = [min(max(n, seen[0]), seen[-1]) for n in around]
        time = round(self.places[number] % 1, 6) if self.places and reach.interpolates else 0
        if reach.interpolates and not (time and len(seen) > 1):
            return [centre, centre], 0
        return numbers, time

    def begin(self, number: int) -> None:
        """Call it just before each frame is made, in rising order."""
        if number >= self.course.hands_on_at:
            self.handed_on()
        if self.memory and self.scenes[self.shot(number)] != self.scenes[self.shot(self.number)]:
            self.memory.clear()
        if self.smoothing:
            self.smoothing.begin_frame(self.scenes.thumbnails[self.shot(number)])
        self.number, needed = number, self.centre(number) - self.course.reach.before
        for passed in [each for each in list(self.held) if each < needed]:
            del self.held[passed]
            self.beside.pop(passed, None)

    def handed_on(self) -> bytes:
        """The memory that the next segment begins with. Only here does it leave its device."""
        self._handed_on = self._handed_on or pack(self.memory)
        return self._handed_on


def pack(memory: Memory) -> bytes:
    """An npz file, whose last array is the JSON that says where each of the others belongs."""
    arrays: list[Any] = []

    def outline(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {"dict": [[key, outline(part)] for key, part in value.items()]}
        if isinstance(value, tuple | list):
            return {"list" if isinstance(value, list) else "tuple": list(map(outline, value))}
        if hasattr(value, "cpu"):
            value = (value.float() if value.is_floating_point() else value).cpu().numpy()
        if not isinstance(value, np.ndarray):
            return {"plain": value}
        arrays.append(value)
        return {"array": len(arrays) - 1}

    text = json.dumps(outline(memory))
    np.savez(file := io.BytesIO(), *arrays, np.array(text))
    return file.getvalue()


def unpack(packed: bytes) -> Memory:
    """Tensors come back as arrays."""
    *arrays, text = np.load(io.BytesIO(packed), allow_pickle=False).values()

    def built(outline: Any) -> Any:
        ((kind, content),) = outline.items()
        if kind == "dict":
            return {key: built(part) for key, part in content}
        if kind in {"list", "tuple"}:
            return (list if kind == "list" else tuple)(map(built, content))
        return arrays[content] if kind == "array" else content

    return built(json.loads(str(text)))
