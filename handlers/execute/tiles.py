"""Blended tiles, for networks that cannot run in exact bands."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..core.steps import Steps
from ..loading.network import Network

RunTile = Callable[[Tensor, float, float], Steps[Tensor]]
"""Gets a tile's levels, and the shares of the work that are done before and after it."""

_OVERLAP = 48


def blended_tiles(
    pixels: Tensor,
    tile: tuple[int, int],
    network: Network,
    run: RunTile,
    write: Callable[[int, Tensor], object],
) -> Steps[None]:
    """`pixels` is at least one tile. `write` gets each finished strip with its first row.

    Tiles start at the network's multiple, so that its strides and windows fall as they do in a
    whole run. Its margin counts for nothing, which makes an unpadded network's tiles exact.
    """
    scale, channels = network.traits.scale, network.output_channels
    rules = scale, network.traits.multiple, network.margin
    layouts = (_layout(pixels.shape[axis], tile[axis], *rules) for axis in (0, 1))
    (tops, down), (lefts, across) = layouts
    unfinished = torch.zeros(1, channels, 0, pixels.shape[1] * scale)
    for row, top in enumerate(tops):
        strip = torch.zeros(1, channels, tile[0] * scale, pixels.shape[1] * scale)
        for number, (left, weights) in enumerate(zip(lefts, across, strict=True), row * len(lefts)):
            shares = (n / len(tops) / len(lefts) for n in (number, number + 1))
            output = yield from run(pixels[top : top + tile[0], left : left + tile[1]], *shares)
            strip[..., left * scale : (left + tile[1]) * scale].addcmul_(
                output.float().cpu(), weights
            )
        strip *= down[row][:, None]
        strip[:, :, : unfinished.shape[2]] += unfinished
        finished = (tops[row + 1] - top if row + 1 < len(tops) else tile[0]) * scale
        unfinished = strip[:, :, finished:].clone()
        write(top * scale, strip[:, :, :finished])


def _layout(
    length: int, side: int, scale: int, multiple: int, margin: int
) -> tuple[list[int], list[Tensor]]:
    """Where tiles start along one axis, and each one's weights, which sum to one everywhere."""
    margin = min(margin, side * 3 // 8)
    overlap = max(min(_OVERLAP, side // 3), 2 * margin)
    unit = multiple if multiple <= side - overlap else 1
    last, longest_step = (length - side) // unit, (side - overlap) // unit
    units = np.linspace(0, last, 1 + math.ceil(last / longest_step)).round().astype(int)
    starts = (unit * units).tolist()
    ramp = torch.arange(side * scale) + 0.5
    # Cubed, so that a tile's outermost pixels, which its padding spoils, count for almost nothing.
    inside = torch.minimum(ramp, ramp.flip(0)) - margin * scale
    taper = (inside / max(1, overlap * scale)).clamp(1e-4, 1) ** 3
    total = torch.zeros(length * scale)
    for start in starts:
        total[start * scale : (start + side) * scale] += taper
    return starts, [taper / total[start * scale : (start + side) * scale] for start in starts]
