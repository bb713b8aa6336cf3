"""Steadies a network's statistics from frame to frame, so that a still background stays still.

A norm layer scales every pixel by the mean and variance of the whole frame. When something moves
in one corner, those change, and everything else flickers with them. A plain moving average would
still let the background drift. So the more of the picture stands still, the more slowly the
statistics follow. In a pan or a fade they follow at full speed, and at a cut they start anew.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .tensors import Array

_STILL_LEVELS = 3
_KEY = "#smoothing"


class Smoothing:
    def __init__(self, weight: float, memory: dict[str, Any]) -> None:
        """`weight` is the least share of the earlier frames, and `memory` is the stream's."""
        self._weight, self._memory, self._rate = weight, memory, 1.0
        self._earlier: list[Array] = []
        self.statistics: list[Array] = []
        """Those that the latest frame ran with, in the order in which it needed them."""

    def begin_frame(self, thumbnail: Array) -> None:
        thumbnail = thumbnail.astype(float)
        # The average is over the frames that the statistics stand for.
        average, self._earlier = self._memory.get(_KEY, (thumbnail, []))
        changed = (np.abs(thumbnail - average).max(axis=2) > _STILL_LEVELS).mean()
        self._rate, self.statistics = (1 - self._weight) * changed**3, []
        self._memory[_KEY] = self._moved(average, thumbnail), self.statistics

    def blend(self, own: Array) -> Array:
        """Returns what the frame should use in place of its own statistics of one layer."""
        layer = len(self.statistics)
        has_earlier = layer < len(self._earlier) and self._earlier[layer].shape == own.shape
        self.statistics.append(self._moved(self._earlier[layer], own) if has_earlier else own)
        return self.statistics[-1]

    def _moved(self, old: Array, new: Array) -> Array:
        return (1 - self._rate) * old + self._rate * new
