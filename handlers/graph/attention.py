"""A feature map made by attention within windows, grids or other groups of pixels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .nodes import FeatureMap, Span, Values, Window

Positions = NDArray[np.int32]


@dataclass(frozen=True)
class Groups:
    """Each combination of a top, a left and a head is a group, whose values mix together."""

    tops: Positions
    """Ascending. A shifted window at the image's edge may begin above it or end below it."""
    lefts: Positions
    pixels: Positions
    """A row and a column for each pixel of a group, from its corner. Columns wrap round."""
    run: int
    """The channels of one head."""
    by_channel: bool
    """Whether the tokens are a head's channels. Otherwise they are the pixels."""
    kinds: Positions
    """By top, left and head: which scale and bias the group has."""
    scales: Tensor
    bias: Tensor | None
    """By kind, query and key."""
    least_norm: float | None
    """If it is set, queries and keys are divided by their norms, or by at least this."""
    is_linear: bool
    """Whether the softmax is over each key's own values, and the scores get none."""

    @property
    def rows(self) -> int:
        return int(self.pixels[:, 0].max()) + 1

    @property
    def tokens(self) -> int:
        return self.run if self.by_channel else len(self.pixels)

    def touching(self, top: int, bottom: int) -> slice:
        """The tops of the groups that reach into these rows."""
        return slice(*np.searchsorted(self.tops, [top - self.rows + 1, bottom]))


@dataclass(eq=False, repr=False)
class Attention(FeatureMap):
    """Its inputs are the queries, the keys and the values."""

    groups: Groups

    costly = True

    @property
    def spans_the_image(self) -> bool:
        return self.step == self.height

    @property
    def work_bytes(self) -> int:
        scores = 1 if self.groups.by_channel else self.groups.tokens / self.groups.run
        return int(self.row_bytes * max(2, scores / 2))

    def needs(self, top: int, bottom: int) -> list[Span]:
        tops = self.groups.tops[self.groups.touching(top, bottom)]
        return [(max(int(tops[0]), 0), min(int(tops[-1]) + self.groups.rows, self.height))] * 3

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        groups, (channels, _, width) = self.groups, self.shape
        chosen, (first, last) = groups.touching(top, bottom), self.needs(top, bottom)[0]
        rows = groups.tops[chosen, None, None] + groups.pixels[:, 0]
        columns = (groups.lefts[:, None] + groups.pixels[:, 1]) % width
        # One pixel of zeros, after the last, stands for all that lie outside the image.
        inside, outside = (rows >= first) & (rows < last), (last - first) * width
        places = np.where(inside, (rows.astype(np.int64) - first) * width + columns, outside)
        device = windows[0].pieces[0].device
        index = torch.from_numpy(places).flatten(0, 1).to(device)

        def tokens_of(window: Window) -> Tensor:
            pixels = window.joined().permute(0, 2, 3, 1).reshape(-1, channels)
            grouped = functional.pad(pixels, (0, 0, 0, 1))[index].unflatten(2, (-1, groups.run))
            return grouped.permute(0, 2, 3, 1) if groups.by_channel else grouped.transpose(1, 2)

        queries, keys, mixed = map(tokens_of, windows)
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
