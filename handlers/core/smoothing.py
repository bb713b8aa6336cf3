"""Steadies a network's statistics from frame to frame, so that a still background stays still.

A norm layer scales every pixel by the mean and variance of the whole frame. When something moves
in one corner, those change, and everything else flickers with them. A plain moving average would
still let the background drift. So the more of the picture stands still, the more slowly the
statistics follow. In a pan or a fade they follow at full speed, and at a cut they start anew.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .tensors import Array

_CUT_LEVELS = 30
"""The mean change of a thumbnail, of 255, above which a new scene has begun."""
_STILL_LEVELS = 3


class Smoothing:
    def __init__(self, weight: float, state: Sequence[Array] = ()) -> None:
        """`weight` is the least share of the earlier frames. `state` is from the last segment."""
        self._weight, self._rate = weight, 1.0
        self._thumbnails = list(state[:2])
        """The last frame's, and their average over the frames that the statistics stand for."""
        self._earlier: list[Array] = []
        self.statistics = list(state[2:])
        """Those that the latest frame ran with, in the order in which it needed them."""

    @property
    def state(self) -> list[Array]:
        return [*self._thumbnails, *self.statistics]

    def begin_frame(self, thumbnail: Array) -> None:
        last, average = self._thumbnails or (thumbnail, thumbnail)
        changed = (np.abs(thumbnail - average).max(axis=2) > _STILL_LEVELS).mean()
        is_a_cut = np.abs(thumbnail - last).mean() > _CUT_LEVELS
        self._rate = 1.0 if is_a_cut else (1 - self._weight) * changed**3
        self._thumbnails = [thumbnail, self._moved(average, thumbnail)]
        self._earlier, self.statistics = self.statistics, []

    def blend(self, own: Array) -> Array:
        """Returns what the frame should use in place of its own statistics of one layer."""
        layer = len(self.statistics)
        has_earlier = layer < len(self._earlier) and self._earlier[layer].shape == own.shape
        self.statistics.append(self._moved(self._earlier[layer], own) if has_earlier else own)
        return self.statistics[-1]

    def _moved(self, old: Array, new: Array) -> Array:
        return (1 - self._rate) * old + self._rate * new
