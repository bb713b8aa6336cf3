"""Says when each frame of an interpolated clip is shown, and which frames it lies between."""

from __future__ import annotations

import copy
import math
from array import array
from fractions import Fraction
from itertools import pairwise

import numpy as np

from ..core.limits import Limits
from ..core.model import Options
from ..core.options import MOST_FPS
from ..core.tensors import Array
from ..errors import BadRequest
from .clip import Clip

_USUAL = "2x"
_LEAST_TICKS, _MOST_TICKS = 10_000, 120_000
"""In a second. Apple's players fail on long files that have many more."""
_ROUNDING_SECONDS, _ROUNDING_SHARE = 0.001, 0.1
"""Matroska rounds times to milliseconds, so a frame that is this near is on time."""
_MOST_GIF_FPS = 50


def retimed(clip: Clip, options: Options, limits: Limits) -> tuple[Clip, Array]:
    """The clip with the result's times, and the place of each new frame among the old ones.

    It starts and ends when the source does, so the sound stays in step.
    """
    asked = options.fps or _USUAL
    rate, is_multiple = Fraction(asked.removesuffix("x")), asked.endswith("x")
    seconds = (clip.times[-1] - clip.times[0]) * clip.time_base
    count = max(1, math.ceil(rate * (len(clip) if is_multiple else seconds) - _ROUNDING_SHARE))
    if is_multiple and count > MOST_FPS * seconds:
        raise BadRequest(
            f"fps={asked} would put {count:,} frames into {float(seconds):.3f} s, over the limit "
            f"of {MOST_FPS} a second. Ask for a rate, such as fps=60."
        )
    limits.admit_clip(count, float(seconds))
    old, steps = np.array(clip.times) * float(clip.time_base), np.arange(count) / float(rate)
    if is_multiple:  # each frame's own time is divided, so a varying rate keeps its frames
        places, times = steps.round(9), np.interp(steps, np.arange(len(old)), old)
        ticks = clip.time_base.denominator * rate.numerator
    else:
        times, ticks = old[0] + steps, rate.numerator
        places = np.interp(times, old, np.arange(len(old)))
        nearest = places.round()
        is_near = np.abs(old[nearest.astype(int)] - times) < _ROUNDING_SECONDS
        places = np.where(is_near & (np.abs(nearest - places) < _ROUNDING_SHARE), nearest, places)
    if options.format == "gif" and count > 1 and np.diff(times).min() < 0.999 / _MOST_GIF_FPS:
        raise BadRequest(
            f"Browsers play a GIF of over {_MOST_GIF_FPS} frames a second slowly, and fps={asked} "
            f"would make one. Ask for fps={_MOST_GIF_FPS} or less, or for webp or mp4."
        )
    ticks = min(ticks * math.ceil(_LEAST_TICKS / ticks), _MOST_TICKS)
    result = copy.copy(clip)
    result.time_base = Fraction(1, ticks)
    result.times = array("q", np.rint(np.append(times, old[-1]) * ticks).astype(np.int64).tobytes())
    return result, np.minimum(places, len(clip) - 1)


def segments_of(own: list[range], places: Array, most: int) -> list[range]:
    """Divides the new frames where the clip's `own` segments end, and further if they are many."""
    ends = np.searchsorted(places, [0, *(frames.stop for frames in own)]).tolist()
    # A long segment is one that lies far from a keyframe, so it is not made shorter.
    parts = zip(pairwise(ends), (max(most, len(frames)) for frames in own), strict=True)
    return [
        range(n, min(n + step, end))
        for (start, end), step in parts
        for n in range(start, end, step)
    ]
