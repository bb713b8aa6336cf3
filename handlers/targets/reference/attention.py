"""Attention within windows, grids or other groups of pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.attention import Groups


def attend_in_groups(
    groups: Groups, bands: Sequence[Tensor], first: int, top: int, bottom: int
) -> Tensor:
    """`bands` are the queries, the keys and the values, from the row `first` on."""
    _, channels, height, width = bands[0].shape
    chosen, last = groups.touching(top, bottom), first + height
    rows = groups.tops[chosen, None, None] + groups.pixels[:, 0]
    columns = (groups.lefts[:, None] + groups.pixels[:, 1]) % width
    # One pixel of zeros, after the last, stands for all that lie outside the image.
    inside, outside = (rows >= first) & (rows < last), (last - first) * width
    places = np.where(inside, (rows.astype(np.int64) - first) * width + columns, outside)
    device = bands[0].device
    index = torch.from_numpy(places).flatten(0, 1).to(device)

    def tokens_of(band: Tensor) -> Tensor:
        pixels = band.permute(0, 2, 3, 1).reshape(-1, channels)
        grouped = functional.pad(pixels, (0, 0, 0, 1))[index].unflatten(2, (-1, groups.run))
        return grouped.permute(0, 2, 3, 1) if groups.by_channel else grouped.transpose(1, 2)

    queries, keys, mixed = map(tokens_of, bands)
    if (least := groups.least_norm) is not None:
        queries, keys = (functional.normalize(t, dim=-1, eps=least) for t in (queries, keys))
    kinds = torch.from_numpy(groups.kinds[chosen].astype(np.int64)).flatten(0, 1)
    queries = queries * groups.scales[kinds][..., None, None].to(device)
    bias = None if groups.bias is None else groups.bias.to(device)[kinds]
    if groups.is_linear:
        mixed = queries @ keys.softmax(-1).mT @ mixed
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, mixed, bias, scale=1)
    mixed = mixed.permute(0, 3, 1, 2) if groups.by_channel else mixed.transpose(1, 2)
    result = mixed.new_empty(outside + 1, channels)
    result[index] = mixed.flatten(2)
    band = result[(top - first) * width : (bottom - first) * width]
    return band.view(1, -1, width, channels).permute(0, 3, 1, 2)
