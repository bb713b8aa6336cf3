"""Attention among channels over the whole picture, as in Restormer, in two passes.

Its scores are sums over all pixels, so the first pass adds them up row by row, as a norm does. The
second multiplies each pixel's values by the small matrix that the softmax gives.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import Attention
from .nodes import Derived, FeatureMap, Moments, Values, Window
from .pixelwise import ChannelMix


@dataclass(eq=False, repr=False)
class RowProducts(FeatureMap):
    """Its inputs are the queries and the keys. Each of their rows becomes one pixel of sums.

    First come the products of each key with the queries of its head, then the queries' squares, and
    then the keys' squares.
    """

    run: int
    """The channels of one head."""

    costly = True

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        queries, keys = (
            window.joined()[0].transpose(0, 1).unflatten(1, (-1, self.run)) for window in windows
        )
        sums = keys @ queries.mT, queries.square().sum(3), keys.square().sum(3)
        return torch.cat([each.flatten(1) for each in sums], 1).T[None, :, :, None]


def is_over_the_whole_picture(node: Attention) -> bool:
    groups, (_, height, width) = node.groups, node.shape
    return groups.by_channel and not groups.is_linear and len(groups.pixels) == height * width


def in_two_passes(node: Attention) -> ChannelMix:
    groups, (channels, height, _) = node.groups, node.shape
    run, kinds = groups.run, torch.from_numpy(groups.kinds).flatten().long()

    def matrix(moments: tuple[Tensor, Tensor]) -> Tensor:
        products, squares = (moments[0] * height).split([channels * run, 2 * channels])
        scores = products.view(-1, run, run) * groups.scales[kinds, None, None]
        if groups.least_norm is not None:
            of_queries, of_keys = squares.sqrt().clamp(min=groups.least_norm).view(2, -1, run)
            scores /= of_keys[:, :, None] * of_queries[:, None]
        if groups.bias is not None:
            scores += groups.bias[kinds].mT
        return torch.block_diag(*scores.softmax(1).float())

    sums = RowProducts(node.inputs[:2], (channels * (run + 2), height, 1), run)
    weights = Derived(matrix, summaries=[Moments(sums)])
    return ChannelMix(node.inputs[2:], node.shape, summaries=[weights])
