"""What a graph says of attention: its groups of pixels, and its fused form in a graph break."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Positions = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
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

    def needs(self, top: int, bottom: int, height: int) -> tuple[int, int]:
        """The rows that those groups hold."""
        tops = self.tops[self.touching(top, bottom)]
        return max(int(tops[0]), 0), min(int(tops[-1]) + self.rows, height)

    def grid(self, height: int) -> tuple[int, int]:
        """The step and the phase of the bands that cut no group. In a grid, groups share rows."""
        step = height if np.any(np.diff(self.tops) < self.rows) else self.rows
        return step, int(self.tops[0]) % step


def attend(
    queries: Tensor, transposed_keys: Tensor, values: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    """A target may run this call with a kernel of its own."""
    depth = max(queries.shape[-1], values.shape[-1])  # torch fuses only equally deep heads
    q, k, v = (
        functional.pad(tokens, (0, depth - tokens.shape[-1])).contiguous()
        for tokens in by_head(queries, transposed_keys.mT, values)
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return mixed[..., : values.shape[-1]].reshape(*queries.shape[:-1], -1)


def by_head(*tensors: Tensor) -> list[Tensor]:
    """Fused attention takes only four dimensions."""
    return [each if each.ndim == 4 else each[None] for each in tensors]
