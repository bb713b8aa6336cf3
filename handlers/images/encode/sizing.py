"""Finds the best quality whose file stays within a size, and encodes the whole picture seldom."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from functools import cache

import numpy as np

from ...errors import TooLarge
from ..picture import Picture, Pixels

_PATCH, _EVERY = 32, 4
"""The sample holds one patch of this side from each square of so many patches a side."""
_MOST_GUESSES = 5
"""If the sample misleads, the search goes on by halves."""


def best_within(
    most_bytes: int, picture: Picture, write: Callable[[Picture, int], bytes], highest: int
) -> tuple[bytes, int]:
    """A file that fits and its quality. The next quality does not fit, or is over `highest`."""
    sample = _sample(picture)
    sampled = cache(lambda quality: len(write(sample, quality)))
    fits, fails, best, tries = 0, highest + 1, b"", 0
    ratio = picture.width * picture.height / (sample.width * sample.height)
    while fails - fits > 1:
        is_guess = sample is not picture and tries < _MOST_GUESSES
        quality, tries = (fits + fails) // 2, tries + 1
        if is_guess:
            left = range(fits + 1, fails)
            quality = left[max(0, bisect_right(left, most_bytes / ratio, key=sampled) - 1)]
        file = write(picture, quality)
        if len(file) <= most_bytes:
            fits, best = quality, file
        else:
            fails = quality
        ratio = len(file) / sampled(quality) if is_guess else ratio
    if not fits:
        raise TooLarge(
            f"The result, {picture.width}x{picture.height}, has {len(file):,} bytes even at "
            f"quality 1, and target_bytes is {most_bytes:,}. Raise that, or ask for a smaller "
            "`output_width`."
        )
    return best, fits


def _sample(picture: Picture) -> Picture:
    """Patches keep the picture's own detail, which shrinking would not."""
    if min(picture.height, picture.width) < 3 * _PATCH * _EVERY:
        return picture

    def patches(pixels: Pixels) -> Pixels:
        rows, columns = (
            np.flatnonzero(np.arange(side) // _PATCH % _EVERY == 1) for side in pixels.shape[:2]
        )
        return pixels.take(rows, 0).take(columns, 1)

    return Picture(patches(picture.rgb), None if picture.alpha is None else patches(picture.alpha))
