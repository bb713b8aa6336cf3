"""Finds out how far blended tiles would take one picture from a whole run, which does not fit.

Tiles go wrong where they differ from each other, as sky does from ground. So the trial's picture
is a mosaic of the most unlike parts of the real one. It is run whole, and with a tile on each part.
"""

from __future__ import annotations

import bisect
import math

import numpy as np
import torch
from torch import Tensor

from ..core.steps import Steps
from ..core.traits import RANGES
from ..errors import TooLarge
from ..images.picture import Pixels
from ..images.tensors import psnr
from ..loading.network import Network
from .footprint import Footprint
from .tiles import RunTile, blended_tiles

LEAST_TILED_DB = 40.0
_ROUNDING_MARGIN = 0.95
_LARGEST_SIDE = 400
_MOST_PARTS_A_SIDE, _MOST_SAMPLES_A_SIDE = 24, 32


def require_faithful_tiles(
    pixels: Tensor, tile: tuple[int, int], footprint: Footprint, run: RunTile, room: int, why: str
) -> Steps[float]:
    """Returns their decibels, or raises TooLarge. `why` says what rules bands out."""
    network, (height, width) = footprint.network, pixels.shape[:2]
    decibels = yield from decibels_of_tiles(pixels.cpu().numpy(), tile, network, run)
    if decibels >= LEAST_TILED_DB:
        return decibels
    side, more = _what_would_fit((height, width), footprint, room)
    raise TooLarge(
        f"A {width}x{height} picture does not fit in memory whole, and tiles would change it: "
        f"in a trial they were {decibels:.0f} dB from a whole run, and {LEAST_TILED_DB:.0f} "
        f"are needed. {network.name} cannot run in exact bands, because {why}. Send it with `",
        f"`, raise the setting `memory_mb` by {more:,}, or "
        "accept the tiles with the setting `tiles=true`.",
    ).fits_at(side, max(height, width))


def too_large_for_state(size: tuple[int, int], footprint: Footprint, room: int) -> TooLarge:
    side, more = _what_would_fit(size, footprint, room)
    return TooLarge(
        f"A {size[1]}x{size[0]} frame does not fit in memory whole, and a recurrent network cannot "
        "run it in parts. Send the clip with `",
        f"`, or raise the setting `memory_mb` by {more:,}.",
    ).fits_at(side, max(size))


def _what_would_fit(size: tuple[int, int], footprint: Footprint, room: int) -> tuple[int, int]:
    """The longer side that fits, and the further MiB that this size needs."""

    def bytes_at(side: int) -> int:
        shrunk = (math.ceil(each * side / max(size)) for each in size)
        return footprint.bytes_for(math.prod(footprint.network.traits.padded(*shrunk)))

    side = bisect.bisect(range(1, max(size)), _ROUNDING_MARGIN * room, key=bytes_at)
    return max(1, side), (bytes_at(max(size)) - room >> 20) + 1


def decibels_of_tiles(
    pixels: Pixels, tile: tuple[int, int], network: Network, run: RunTile
) -> Steps[float]:
    """The trial takes about the memory of one `tile`, and at most the time of three."""
    traits, strips = network.traits, list[Tensor]()
    is_cut = np.less(tile, pixels.shape[:2])
    sides = np.minimum(tile, _LARGEST_SIDE)
    # Two tiles of three fifths of a side overlap by a third, which is the most that any do.
    small = traits.padded(*np.where(is_cut, sides * 3 // 5, sides).tolist())
    # An odd step is the worst for strides that the network's `multiple` does not show.
    step = (np.multiply(small, 2) // 3 // traits.multiple - 1 | 1).clip(1) * traits.multiple
    height, width = (small + is_cut * step).tolist()
    down, across = (1 + is_cut).tolist()
    parts = _unlike_parts(pixels, -(-height // down), -(-width // across), down * across)
    rows = [np.hstack(parts[row * across :][:across]) for row in range(down)]
    mosaic = torch.from_numpy(np.vstack(rows)[:height, :width])
    whole = (yield from run(mosaic, 0, 0)).to("cpu", copy=True)
    yield from blended_tiles(
        mosaic, small, network, lambda part, *_: run(part, 0, 0), lambda _, s: strips.append(s)
    )
    return psnr(torch.cat(strips, 2), whole, RANGES[traits.range])


def _unlike_parts(pixels: Pixels, height: int, width: int, count: int) -> list[Pixels]:
    """Each is the one whose colour and contrast are farthest from those of the parts before it."""

    def starts(length: int, side: int) -> list[int]:
        many = min(-(-length // side), _MOST_PARTS_A_SIDE)
        return np.linspace(0, length - side, many).astype(int).tolist()

    parts = [
        pixels[top : top + height, left : left + width]
        for top in starts(pixels.shape[0], height)
        for left in starts(pixels.shape[1], width)
    ]
    step = max(height, width) // _MOST_SAMPLES_A_SIDE | 1  # odd, so that a fine pattern shows
    samples = (part[::step, ::step] for part in parts)
    looks = np.array([[*each.mean((0, 1)), *each.std((0, 1))] for each in samples])
    chosen = [np.linalg.norm(looks - looks.mean(0), axis=1).argmax()]
    while len(chosen) < count:
        chosen.append(np.linalg.norm(looks[:, None] - looks[chosen], axis=2).min(1).argmax())
    return [parts[index] for index in chosen]
