"""Blended tiles, for networks that cannot run in exact bands, and the memory that a tile takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..core.dispatch import LightDispatchMode
from ..images.picture import Pixels
from ..loading.network import Network

_OVERLAP = 48


def blended_tiles(
    pixels: Pixels,
    tile: tuple[int, int],
    scale: int,
    run: Callable[[Pixels, float, float], Tensor],
    channels: int = 3,
    multiple: int = 1,
    margin: int = 0,
) -> Iterator[tuple[int, Tensor] | None]:
    """The output in finished strips, each with its first row. `pixels` is at least one tile.

    It yields None after each tile.

    `run` gets a tile, and the shares of the work that are done before and after it. Tiles start
    at a `multiple`, so that a network's strides and windows fall as they do in a whole run. A
    `margin` at a tile's edges counts for nothing, which makes an unpadded network's tiles exact.
    """
    layouts = (_layout(pixels.shape[axis], tile[axis], scale, multiple, margin) for axis in (0, 1))
    (tops, down), (lefts, across) = layouts
    unfinished = torch.zeros(1, channels, 0, pixels.shape[1] * scale)
    for row, top in enumerate(tops):
        strip = torch.zeros(1, channels, tile[0] * scale, pixels.shape[1] * scale)
        for number, (left, weights) in enumerate(zip(lefts, across, strict=True), row * len(lefts)):
            shares = (n / len(tops) / len(lefts) for n in (number, number + 1))
            output = run(pixels[top : top + tile[0], left : left + tile[1]], *shares).float().cpu()
            strip[..., left * scale : (left + tile[1]) * scale].addcmul_(output, weights)
            yield None
        strip *= down[row][:, None]
        strip[:, :, : unfinished.shape[2]] += unfinished
        finished = (tops[row + 1] - top if row + 1 < len(tops) else tile[0]) * scale
        unfinished = strip[:, :, finished:].clone()
        yield top * scale, strip[:, :, :finished]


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


LIVE_TENSORS = 8
"""The peak of a run, in multiples of its largest tensor."""
_LEAST_BYTES_PER_PIXEL = 256
# A backend's tensors cannot be seen, so these allow for eight feature maps of 64 channels at the
# input's size, or three at the output's.
_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT = 2048, 768


class _LargestTensor(LightDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            sizes = (leaf.nbytes for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor))
            self.nbytes = max([self.nbytes, *sizes])
        return result


class Footprint:
    """Fits a power law through two sizes, since attention grows faster than the image."""

    def __init__(self, network: Network) -> None:
        height, width = network.traits.padded(48, 48)
        if network.backend:
            self._pixels, self._exponent = 1, 1.0
            self._bytes = max(_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT * network.traits.scale**2)
            return
        small, large = (_largest(network, n * height, n * width) for n in (1, 2))
        self._pixels, self._bytes = 4 * height * width, LIVE_TENSORS * large
        self._exponent = max(1.0, math.log(large / small, 4))

    def bytes_for(self, pixels: int) -> int:
        measured = self._bytes * (pixels / self._pixels) ** self._exponent
        return max(int(measured), _LEAST_BYTES_PER_PIXEL * pixels)

    def pixels_within(self, budget: int) -> int:
        measured = self._pixels * (budget / self._bytes) ** (1 / self._exponent)
        return min(int(measured), budget // _LEAST_BYTES_PER_PIXEL)


def _largest(network: Network, height: int, width: int) -> int:
    image = torch.zeros(1, 3, height, width, device=network.device)
    # Outside inference mode, attention is split into its steps, and its score matrix shows.
    with torch.inference_mode(False), torch.no_grad(), _LargestTensor() as largest:
        network.module(image.clone())
    return largest.nbytes
