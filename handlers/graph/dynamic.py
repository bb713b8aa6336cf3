"""Convolutions whose weights differ from pixel to pixel, as in KBNet.

A network spells one as an unfold and a small matrix product for each pixel. The two become one
node, which reads the neighbours where they lie.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product as pairs
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .filters import Pair, clipped, pair, rows_or_fill
from .layout import CHANNELS, Factor, Factors, Layout, merged
from .nodes import FeatureMap, Span, Values, Window
from .pixelwise import Reordered
from .traced import Arguments, Traced, is_feature_map


@dataclass(eq=False, repr=False)
class _Neighbours(FeatureMap):
    """Reads a window round each pixel of its first input, with zeros beyond the edges."""

    kernel: Pair

    def needs(self, top: int, bottom: int) -> list[Span]:
        reach, others = self.kernel[0] // 2, [(top, bottom)] * (len(self.inputs) - 1)
        return [clipped(top - reach, bottom + reach, self.height), *others]

    def taps(self, window: Window, top: int, bottom: int) -> Iterator[Tensor]:
        """For each place in the kernel, the pixels that lie under it, as h×W×C."""
        (down, across), width = (side // 2 for side in self.kernel), self.shape[2]
        pixels = rows_or_fill(window, top - down, bottom + down)[0].permute(1, 2, 0)
        pixels = functional.pad(pixels, (0, 0, across, across))
        for row, column in pairs(*map(range, self.kernel)):
            yield pixels[row : row + bottom - top, column : column + width]


class Unfolded(_Neighbours):
    """Each channel becomes one for each place in the kernel."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        pixels = torch.stack(list(self.taps(windows[0], top, bottom)), -1)
        return pixels.flatten(2).permute(2, 0, 1)[None]


@dataclass(eq=False, repr=False)
class DynamicConv(_Neighbours):
    """Its second input holds the weights: by tap, by output of a group, and by input channel."""

    groups: int

    costly = True

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        outputs, channels = self.shape[0] // self.groups, self.inputs[0].shape[0]
        weights = windows[1].joined()[0].permute(1, 2, 0).unflatten(2, (-1, outputs, channels))
        first, *others = (tap[:, :, None] for tap in self.taps(windows[0], top, bottom))
        total = weights[:, :, 0] * first
        for index, tap in enumerate(others, 1):
            total.addcmul_(weights[:, :, index], tap)
        # torch's own sum is slow over so short a dimension.
        head, *rest = total.unflatten(3, (self.groups, -1)).unbind(4)
        return sum(rest, head).transpose(2, 3).flatten(2).permute(2, 0, 1)[None]


def unfold(op: Any, a: Arguments) -> Tensor | None:
    """Only one that has a window for each pixel."""
    image, kernel = a["self"], pair(a["kernel_size"])
    is_centred = kernel == tuple(2 * gap + 1 for gap in pair(a["padding"]))
    if not is_centred or {*pair(a["stride"]), *pair(a["dilation"])} != {1}:
        return None
    channels, height, width = image.feature_map.shape
    shape = (channels * kernel[0] * kernel[1], height, width)
    unfolded: Tensor = image.following(Unfolded([image.feature_map], shape, kernel))
    return unfolded.flatten(2)


def product(weights: Traced, patches: Traced) -> Traced | None:
    """Each pixel's matrices times its own neighbours, one matrix for each group of channels."""
    node = patches.node
    if not (isinstance(node, Unfolded) and is_feature_map(weights) and weights.ndim > 2):
        return None
    (source,), (outputs, length) = node.inputs, weights.shape[-2:]
    taps, groups = node.kernel[0] * node.kernel[1], node.shape[0] // length
    matrices, vectors = (_without_matrices(each) for each in (weights, patches))
    if not matrices or matrices != vectors or patches.shape[-2:] != (length, 1) or length % taps:
        return None
    by_tap = np.arange(groups * outputs * length).reshape(groups, outputs, -1, taps)
    order = tuple(by_tap.transpose(3, 1, 0, 2).ravel().tolist())
    inputs = [source, Reordered([weights.node], weights.node.shape, order)]
    result = DynamicConv(inputs, (groups * outputs, *node.shape[1:]), node.kernel, groups)
    dims = (*(_scaled(dim, length) for dim in weights.placing.dims[:-1]), ())
    return weights.following(result).arranged(replace(matrices, dims=dims))


def _without_matrices(tensor: Traced) -> Layout | None:
    """The layout of its other dimensions, if the last two are a run of a pixel's channels."""
    layout, size = tensor.placing, tensor.shape[-2] * tensor.shape[-1]
    if layout.factors([-2, -1]) != merged([Factor(CHANNELS, size, 1)]):
        return None
    return replace(layout, dims=tuple(_scaled(dim, size) for dim in layout.dims[:-2]))


def _scaled(factors: Factors, divisor: int) -> Factors:
    """The same factors, where each run of `divisor` channels has become one."""
    return tuple(
        factor._replace(stride=factor.stride // divisor) if factor.axis == CHANNELS else factor
        for factor in factors
    )
