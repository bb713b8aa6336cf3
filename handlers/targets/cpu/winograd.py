"""The Toom-Cook matrices behind winograd.h, for the points 0, ±p and infinity."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor


@dataclass(frozen=True)
class Tiling:
    tile: int
    pairs: tuple[float, ...]
    """Spread evenly about 1 on a log scale, which keeps rounding errors smallest."""

    @property
    def points(self) -> int:
        return 2 * len(self.pairs) + 2

    @property
    def suits_levels(self) -> bool:
        """More points magnify rounding errors too much for 16 bits."""
        return self.points <= 8

    @cached_property
    def coefficients(self) -> Tensor:
        """What `forward` and then `backward` in winograd.h read."""
        squares = np.square(self.pairs)
        numbers = list(polynomial.polyfromroots(squares)[:-1])
        for index, point in enumerate(self.pairs):
            numbers += [point, *polynomial.polyfromroots(np.delete(squares, index))[:-1]]
        numbers += [point**power for point in self.pairs for power in range(self.tile)]
        return torch.tensor(numbers, dtype=torch.float32)

    def transform_weights(self, weight: Tensor) -> Tensor:
        """out×in×r×r to points²×in×out, with the vertical point the slower one."""
        finite = np.array([0, *(sign * point for point in self.pairs for sign in (1, -1))])
        powers = np.arange(weight.shape[-1])
        rows = [p**powers / np.prod(p - np.delete(finite, i)) for i, p in enumerate(finite)]
        matrix = torch.from_numpy(np.array([*rows, powers == powers[-1]]))
        taps = weight.permute(2, 3, 1, 0).flatten(0, 1)
        return torch.tensordot(torch.kron(matrix, matrix).float(), taps, 1)


TILINGS = {
    3: Tiling(6, (1, 2, 1 / 2)),
    5: Tiling(6, (4 / 5, 5 / 4, 2 / 5, 5 / 2)),
    7: Tiling(6, (1, 3 / 2, 2 / 3, 3, 1 / 3)),
    9: Tiling(4, (1, 3 / 2, 2 / 3, 3, 1 / 3)),
}
"""By the kernel's size."""
