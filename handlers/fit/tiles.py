"""Blended overlapping tiles, for networks that cannot be run exactly in bands."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..picture import Pixels

_OVERLAP = 48


def blended_tiles(
    pixels: Pixels, tile: tuple[int, int], scale: int, run: Callable[[Pixels], Tensor]
) -> Iterator[tuple[int, Tensor]]:
    """The output in finished strips, each with its first row. `pixels` is at least one tile."""
    (tops, down), (lefts, across) = (_layout(pixels.shape[i], tile[i], scale) for i in (0, 1))
    unfinished = torch.zeros(1, 3, 0, pixels.shape[1] * scale)
    for row, top in enumerate(tops):
        strip = torch.zeros(1, 3, tile[0] * scale, pixels.shape[1] * scale)
        for left, weights in zip(lefts, across, strict=True):
            output = run(pixels[top : top + tile[0], left : left + tile[1]]).float().cpu()
            strip[..., left * scale : (left + tile[1]) * scale].addcmul_(output, weights)
        strip *= down[row][:, None]
        strip[:, :, : unfinished.shape[2]] += unfinished
        finished = (tops[row + 1] - top if row + 1 < len(tops) else tile[0]) * scale
        unfinished = strip[:, :, finished:].clone()
        yield top * scale, strip[:, :, :finished]


def _layout(length: int, side: int, scale: int) -> tuple[list[int], list[Tensor]]:
    """Where tiles start along one axis, and each one's weights, which sum to one everywhere."""
    overlap = min(_OVERLAP, side // 3)
    count = max(1, -((overlap - length) // (side - overlap)))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    ramp = torch.arange(side * scale) + 0.5
    # Cubed, so that a tile's outermost pixels, which its padding spoils, count for almost nothing.
    taper = (torch.minimum(ramp, ramp.flip(0)) / max(1, overlap * scale)).clamp(max=1) ** 3
    total = torch.zeros(length * scale)
    for start in starts:
        total[start * scale : (start + side) * scale] += taper
    return starts, [taper / total[start * scale : (start + side) * scale] for start in starts]
