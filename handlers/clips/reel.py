"""Says which of a clip's frames a segment needs, and feeds them to the streams of its stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image

from ..blobs import framing
from ..blobs.framing import Head
from ..core.scenes import THUMBNAIL, Scenes
from ..core.smoothing import Smoothing
from ..core.stream import Course, Reach, Stream, courses, unpack
from ..images.picture import Picture, Pixels

Numbered = Iterator[tuple[int, Picture | None]]
"""Frames, each with its number. None stands for a repeat of the frame before."""


def course_of(
    stages: Sequence[Reach], made: range, count: int, places: Any, is_sequential: bool
) -> tuple[range, Head]:
    """The frames to cut out for making these, and all that a `Reel` needs to know of them."""
    found = courses(stages, made, count, places)
    # Memory ends at a cut, which only the frame before shows.
    cut = range(max(found[0].takes.start - is_sequential, 0), found[0].takes.stop)
    new = next((each.makes for each in found if each.reach.interpolates), range(0))
    return cut, {
        "cut": (cut.start, cut.stop),
        "stages": list(map(asdict, stages)),
        "courses": [
            (each.takes.start, each.takes.stop, each.makes.start, each.makes.stop, each.hands_on_at)
            for each in found
        ],
        "places": [(n, float(places[n])) for n in (new.start - 1, *new) if new and n >= 0],
    }


class Reel:
    def __init__(self, head: Head, carried: bytes, smoothing: float, finds_cuts: bool) -> None:
        self._cut, self._scenes = range(*head["cut"]), Scenes(finds_cuts)
        self._streams: list[Stream] = []
        memories = framing.unpack(carried)[1] if carried else []
        stream, places = None, None
        for stage, (*ends, hands_on_at) in zip(head["stages"], head["courses"], strict=True):
            course = Course(Reach(**stage), range(*ends[:2]), range(*ends[2:]), hands_on_at)
            places = dict(head["places"]) if course.reach.interpolates else places
            memory = unpack(memories.pop(0)) if memories else {}
            steadying = Smoothing(smoothing, memory) if smoothing else None
            self._streams.append(
                stream := Stream(course, self._scenes, places, stream, memory, steadying)
            )
        reaches = [each.course.reach for each in self._streams]
        self.stream = stream if smoothing or reaches != [Reach()] else None
        """The last stage's, unless each frame can be run on its own."""
        self._is_sequential = smoothing or any(each.is_recurrent for each in reaches)
        self._spares_repeats = len(reaches) == 1 and not reaches[0].is_recurrent
        self.is_late = False
        """Whether the cut's first frame did not come out."""

    @property
    def is_smoothed(self) -> bool:
        return any(each.smoothing and each.smoothing.statistics for each in self._streams)

    @property
    def cuts(self) -> int:
        """How many there are from the frame before the segment to its last."""
        last = self._streams[-1]
        made = last.course.makes
        first, end = (self._scenes.get(last.shot(n), 0) for n in (max(made[0] - 1, 0), made[-1]))
        return end - first

    def handed_on(self) -> bytes:
        memories = [each.handed_on() for each in self._streams if self._is_sequential]
        return framing.pack({}, memories) if memories else b""

    def frames(self, decoded: Numbered) -> Numbered:
        """The result's frames, each with the clip's own that is shown at its time.

        Before one is yielded, all that it is made from has gone to the first stream.
        """
        first, last = self._streams[0], self._streams[-1]
        pictures, missing = dict[int, Picture](), set[int]()
        filled, earlier = self._filled(decoded, missing), None
        reach, centres = first.course.reach, set(map(first.centre, first.course.makes))
        wanted = {n + step for n in centres for step in range(-reach.before, reach.after + 1)}
        for number in last.course.makes:
            needed = number
            for stream in reversed(self._streams):
                needed = stream.last_needed(needed)
            while needed not in pictures:
                index, picture = next(filled, (0, None))
                if not picture:
                    return
                if self.stream:
                    self._scenes.add(index, _thumbnail(picture))
                if index in wanted:  # at a lower rate, most are not
                    pictures[index] = picture
                    if self.stream:
                        first.held[index] = first.beside[index] = picture
            shot = last.shot(number)
            numbers, time = first.sources(number) if self.stream and first is last else ([shot], 0)
            seen = [pictures[n] for n in numbers]
            recipe = list(map(id, seen)), time * (seen[0] is not seen[-1])
            if shot not in missing or last.places:
                is_repeat = self._spares_repeats and earlier and earlier[0] == recipe
                earlier = recipe, seen  # which keeps their ids from being used again
                yield number, None if is_repeat else pictures[shot]
            for passed in [n for n in pictures if n < shot - last.course.reach.before]:
                del pictures[passed]
        for _ in filled:  # a decoder may report damage only at its end
            pass

    def _filled(self, decoded: Numbered, missing: set[int]) -> Numbered:
        """Every frame of the cut. A neighbour stands in for a packet that held no picture."""
        expected, picture, self.is_late = self._cut.start, None, True
        for number, new in decoded:
            self.is_late &= number != self._cut.start
            missing.update(gap := range(expected, number))
            yield from ((each, picture or new) for each in gap)
            expected, picture = number + 1, new or picture
            yield number, picture
        missing.update(gap := range(expected, self._cut.stop))
        yield from ((each, picture) for each in gap)


def _thumbnail(picture: Picture) -> Pixels:
    step = max(1, min(picture.height // THUMBNAIL[1], picture.width // THUMBNAIL[0]) // 8)
    few = Picture(picture.rgb[::step, ::step])
    return np.asarray(few.to_pil().resize(THUMBNAIL, Image.Resampling.BOX))
