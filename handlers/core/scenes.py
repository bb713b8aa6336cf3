"""Finds the cuts between a clip's scenes.

A cut depends on two frames alone, so every segment finds the same ones.
"""

from __future__ import annotations

from itertools import product

import numpy as np

from .tensors import Array

THUMBNAIL = (32, 18)
_CUT_LEVELS = 30
"""The mean change of a thumbnail, of 255, above which a new scene has begun."""
_DIM_LEVELS, _MOST_OF_IT, _UNLIKE = 4, 0.7, 0.3
_PAN = 3
"""The cells of a thumbnail by which a camera may move in one frame."""


class Scenes(dict[int, int]):
    """The number of each frame's scene, counted from the first that was added."""

    def __init__(self, finds_cuts: bool = True) -> None:
        self.thumbnails: dict[int, Array] = {}
        self._finds_cuts = finds_cuts

    def add(self, number: int, thumbnail: Array) -> None:
        before = self.thumbnails.get(number - 1)
        begins = self._finds_cuts and before is not None and is_cut(before, thumbnail)
        self.thumbnails[number], self[number] = thumbnail, self.get(number - 1, 0) + begins


def is_cut(before: Array, after: Array) -> bool:
    """Whether the picture has changed more than a moving camera would explain."""
    before, after = before.astype(np.float32), after.astype(np.float32)
    if not _differ(before, after):
        return False
    height, width = before.shape[0] - 2 * _PAN, before.shape[1] - 2 * _PAN
    middle = after[_PAN:-_PAN, _PAN:-_PAN]
    shifts = product(range(2 * _PAN + 1), repeat=2)
    moved = (before[y : y + height, x : x + width] for y, x in shifts)
    return _differ(min(moved, key=lambda each: np.abs(each - middle).mean()), middle)


def _differ(before: Array, after: Array) -> bool:
    change = np.abs(after - before)
    if change.mean() > _CUT_LEVELS:
        return True
    # Two dim scenes differ by few levels, but nearly everywhere, and in their shapes.
    if (change.max(axis=2) > _DIM_LEVELS).mean() < _MOST_OF_IT:
        return False
    first, second = (each - each.mean(axis=(0, 1)) for each in (before, after))
    spread = first.std() * second.std()
    return bool(spread > _DIM_LEVELS**2 and (first * second).mean() < _UNLIKE * spread)
