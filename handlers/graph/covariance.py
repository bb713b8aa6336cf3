"""Attention among channels over the whole picture, as in Restormer, in two passes.

Its scores are sums over all pixels, so the first pass adds them up row by row, as a norm does. The
second multiplies each pixel's values by the small matrix that the softmax gives.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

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


def in_two_passes(
    inputs: list[FeatureMap], scales: Tensor, bias: Tensor | None, least_norm: float | None
) -> ChannelMix:
    """`inputs` are the queries, keys and values. `scales` and `bias` are by head."""
    channels, height, _ = inputs[0].shape
    run = channels // len(scales)

    def matrix(moments: tuple[Tensor, Tensor]) -> Tensor:
        products, squares = (moments[0] * height).split([channels * run, 2 * channels])
        scores = products.view(-1, run, run) * scales[:, None, None]
        if least_norm is not None:
            of_queries, of_keys = squares.sqrt().clamp(min=least_norm).view(2, -1, run)
            scores /= of_keys[:, :, None] * of_queries[:, None]
        if bias is not None:
            scores += bias.mT
        return torch.block_diag(*scores.softmax(1).float())

    sums = RowProducts(inputs[:2], (channels * (run + 2), height, 1), run)
    weights = Derived(matrix, summaries=[Moments(sums)])
    return ChannelMix(inputs[2:], inputs[0].shape, summaries=[weights])
