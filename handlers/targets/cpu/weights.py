"""Lays a layer's weights out for multiply.h, in fp32 or as pairs of 16-bit levels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.graph import Node
from .launcher import Launcher
from .structs import C, pieces

_LEAST_LEVEL_CHANNELS = 16
"""With fewer going in or coming out, rounding the pixels costs more than it saves."""
_MOST_LEVEL, _MOST_NORM = 32_767, 65_000
"""Times a pixel's norm in levels.h, the second stays below 2³¹."""


@dataclass(frozen=True)
class Packed:
    matrix: Any
    tensors: tuple[Tensor, ...]
    """What it points at."""


def in_levels(launcher: Launcher, weight: Tensor) -> bool:
    return launcher.uses_levels and min(weight.shape[:2]) >= _LEAST_LEVEL_CHANNELS


def elements(weight: Tensor, levels: bool) -> Tensor:
    """Counts the floats that one pixel brings to the product, or an even number of pairs."""
    return torch.arange(2 * pieces(weight.shape[1], 4) if levels else weight.shape[1])


def pack(
    launcher: Launcher,
    conv: Node,
    kind: Hashable,
    arrange: Callable[[Tensor], Tensor],
    offsets: Tensor,
    levels: bool,
    panel: int | None = None,
) -> Packed:
    """`arrange` gives [matrix][tap][input][output], and `offsets` where each element lies."""
    weight, pitch = conv["weight"], launcher.pitch(conv.channels)

    def make() -> list[Tensor]:
        matrices = _padded(launcher, arrange(weight))
        matrices, *steps = _rounded(matrices) if levels else [matrices]
        return [_in_panels(matrices.flatten(1, 2), panel or launcher.panel), *steps]

    weights, *steps = launcher.packed(weight, (kind, levels), make)
    offsets = offsets.flatten().int()
    bias = torch.zeros(pitch)
    if conv["bias"] is not None:
        bias[: len(weight)] = conv["bias"]
    matrix = C.Matrix(weights.data_ptr(), steps[0].data_ptr() if steps else None)
    matrix.bias, matrix.offsets = bias.data_ptr(), offsets.data_ptr()
    matrix.depth, matrix.channels, matrix.pitch = len(offsets), weight.shape[1], pitch
    return Packed(matrix, (weights, *steps, bias, offsets))


def laid_out(launcher: Launcher, matrix: Tensor) -> Tensor:
    """One picture's weights, by input and output, for a matrix that is `without_weights`."""
    return _in_panels(_padded(launcher, matrix), launcher.panel)


def without_weights(launcher: Launcher, channels: int) -> Packed:
    """A square matrix in fp32, whose weights come with each picture."""
    offsets, pitch = torch.arange(channels, dtype=torch.int32), launcher.pitch(channels)
    matrix = C.Matrix(offsets=offsets.data_ptr(), depth=channels, channels=channels, pitch=pitch)
    return Packed(matrix, (offsets,))


def by_taps(weight: Tensor) -> Tensor:
    return weight.permute(2, 3, 1, 0).flatten(0, 1)[None]


def _padded(launcher: Launcher, matrices: Tensor) -> Tensor:
    missing = launcher.pitch(matrices.shape[-1]) - matrices.shape[-1]
    return functional.pad(matrices, (0, missing)) if missing else matrices


def _in_panels(matrices: Tensor, panel: int) -> Tensor:
    return torch.cat([part.flatten(-2) for part in matrices.split(panel, -1)], -1)


def _rounded(matrices: Tensor) -> list[Tensor]:
    """Pairs of levels, and what a level stands for in each column."""
    norms, peaks = matrices.square().sum((1, 2)).sqrt(), matrices.abs().amax((1, 2))
    steps = torch.maximum(norms / _MOST_NORM, peaks / _MOST_LEVEL).clamp(min=1e-30)
    levels = (matrices / steps[:, None, None]).round_().short()
    halves = functional.pad(levels, (0, 0, 0, levels.shape[2] % 2)).chunk(2, 2)
    pairs = torch.stack(halves, -1).view(torch.int32)[..., 0]
    return [functional.pad(pairs, (0, 0, 0, pairs.shape[2] % 2)), steps]
