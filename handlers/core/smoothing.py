"""Steadies a network's statistics from frame to frame, so that a still background stays still.

A norm layer scales every pixel by the mean and variance of the whole frame. When something moves
in one corner, those change, and everything else flickers with them.
"""

from __future__ import annotations

import numpy as np

from .tensors import Array


class Smoothing:
    def __init__(self, weight: float, earlier: list[Array] | None = None) -> None:
        """`weight` is the share of the earlier frames, from 0 to 1."""
        self.weight = weight
        self.earlier = earlier or []
        """The statistics that the last frame ran with, in the order in which it needed them."""
        self._current: list[Array] = []

    def blend(self, statistics: Array) -> Array:
        """Returns what the frame should use in place of its own statistics of one layer."""
        layer = len(self._current)
        if layer < len(self.earlier) and self.earlier[layer].shape == statistics.shape:
            statistics = self.weight * self.earlier[layer] + (1 - self.weight) * statistics
        self._current.append(np.asarray(statistics))
        return statistics

    def end_frame(self) -> None:
        self.earlier, self._current = self._current, []

    def reset(self) -> None:
        """Forgets the earlier frames, as at a cut."""
        self.earlier = []
