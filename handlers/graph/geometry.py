"""Feature maps that move pixels. Each places them by the whole image's size, never by a band's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .filters import clipped, rows_or_fill
from .nodes import FeatureMap, Graph, Span, Values, Window

Indices = NDArray[np.int64]


@dataclass(eq=False, repr=False)
class Pad(FeatureMap):
    """Padding, or cropping where it is constant and negative."""

    mode: str
    sides: tuple[int, int, int, int]
    """Left, right, top and bottom."""
    fill: float = 0.0

    @cached_property
    def source_rows(self) -> Indices:
        return padded_indices(self.inputs[0].height, self.sides[2], self.sides[3], self.mode)

    def needs(self, top: int, bottom: int) -> list[Span]:
        if self.mode == "constant":
            return [clipped(top - self.sides[2], bottom - self.sides[2], self.inputs[0].height)]
        return [span_of(self.source_rows[top:bottom])]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        window, across = windows[0], (*self.sides[:2], 0, 0)
        top_inside, bottom_inside = top - self.sides[2], bottom - self.sides[2]
        if self.mode == "constant":
            band = rows_or_fill(window, top_inside, bottom_inside, self.fill)
            return functional.pad(band, across, value=self.fill)
        band = window.joined()
        if top_inside < 0 or bottom_inside > self.inputs[0].height:
            band = _pick_rows(band, self.source_rows[top:bottom] - window.top)
        return functional.pad(band, across, self.mode)


@dataclass(frozen=True)
class Taps:
    """Along one axis, output i is the sum over t of weights[i, t] × input[indices[i, t]]."""

    indices: Indices
    weights: NDArray[np.float32]


@dataclass(eq=False, repr=False)
class Resize(FeatureMap):
    rows: Taps
    columns: Taps
    stretch: Callable[[Tensor], Tensor]
    """The network's own resize, applied to the width alone."""

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [span_of(self.rows.indices[top:bottom])]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        source, indices = windows[0].joined(), self.rows.indices[top:bottom] - windows[0].top
        weights = torch.from_numpy(self.rows.weights[top:bottom]).to(source.device)
        band = _pick_rows(source, indices[:, 0]).mul_(weights[:, :1])
        for tap in range(1, indices.shape[1]):
            band.addcmul_(_pick_rows(source, indices[:, tap]), weights[:, tap : tap + 1])
        return self.stretch(band)


@dataclass(eq=False, repr=False)
class Shuffle(FeatureMap):
    factor: int

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [(top // self.factor, -(-bottom // self.factor))]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        offset = windows[0].top * self.factor
        band = functional.pixel_shuffle(windows[0].joined(), self.factor)
        return band[:, :, top - offset : bottom - offset]


def before_final_shuffle(graph: Graph) -> tuple[Graph, int]:
    """Also returns the factor of the pixel shuffle that is left out, or 1 if it ends in none."""
    if isinstance(graph.output, Shuffle):
        return Graph(graph.output.inputs[0]), graph.output.factor
    return graph, 1


@dataclass(eq=False, repr=False)
class Unshuffle(FeatureMap):
    factor: int

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [(top * self.factor, bottom * self.factor)]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        return functional.pixel_unshuffle(windows[0].joined(), self.factor)


def spaced_out(source: FeatureMap, patch: Sequence[int], gaps: Sequence[int]) -> Resize:
    """With zeros between its patches, so that a convolution sees each as an image of its own."""

    def taps(length: int, side: int, gap: int) -> Taps:
        number, place = np.divmod(np.arange(length // side * (side + gap) - gap), side + gap)
        nearest = number * side + np.minimum(place, side - 1)
        return Taps(nearest[:, None], (place < side)[:, None].astype(np.float32))

    return _picked(source, *map(taps, source.shape[1:], patch, gaps))


def closed_up(source: FeatureMap, patch: Sequence[int], gaps: Sequence[int]) -> Resize:
    """Without the gaps that `spaced_out` makes."""

    def taps(length: int, side: int, gap: int) -> Taps:
        kept = np.flatnonzero(np.arange(length) % (side + gap) < side)[:, None]
        return Taps(kept, np.ones(kept.shape, np.float32))

    return _picked(source, *map(taps, source.shape[1:], patch, gaps))


def _picked(source: FeatureMap, rows: Taps, columns: Taps) -> Resize:
    def stretch(band: Tensor) -> Tensor:
        weights = torch.from_numpy(columns.weights[:, 0]).to(band.device, band.dtype)
        return _pick_rows(band.mT, columns.indices[:, 0]).mT * weights

    shape = source.shape[0], len(rows.indices), len(columns.indices)
    return Resize([source], shape, rows, columns, stretch)


def padded_indices(length: int, before: int, after: int, mode: str) -> Indices:
    """Where each position of a padded axis comes from; -1 for constant padding."""
    index = np.arange(-before, length + after)
    if mode == "reflect":
        return length - 1 - np.abs(length - 1 - np.abs(index))
    if mode == "replicate":
        return index.clip(0, length - 1)
    return np.where((index >= 0) & (index < length), index, -1)


def interpolation_taps(
    mode: str, length: int, new_length: int, align_corners: bool, factor: float | None
) -> Taps:
    """Follows torch's fp32 arithmetic, so that bands land on the same positions as whole images."""
    position = np.arange(new_length, dtype=np.float32)
    if align_corners:
        source = position * (np.float32(length - 1) / np.float32(max(new_length - 1, 1)))
    else:
        ratio = np.float32(1 / factor) if factor else np.float32(length) / np.float32(new_length)
        source = (position + np.float32(0.5)) * ratio - np.float32(0.5)
    if mode == "bilinear" and length == new_length:
        source = position
    offsets = np.array([0, 1] if mode == "bilinear" else [-1, 0, 1, 2])
    indices = np.floor(source).astype(np.int64)[:, None] + offsets
    distance = np.abs(indices - source[:, None])
    weights = 1 - distance if mode == "bilinear" else _cubic(distance)
    return Taps(indices.clip(0, length - 1), weights.astype(np.float32))


def span_of(indices: Indices) -> Span:
    return int(indices.min()), int(indices.max()) + 1


def _cubic(x: NDArray[np.float64], a: float = -0.75) -> NDArray[np.float64]:
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((x - 5) * x + 8) * x * a - 4 * a)


def _pick_rows(band: Tensor, rows: Indices) -> Tensor:
    index = torch.from_numpy(np.ascontiguousarray(rows)).to(band.device)
    return band.permute(0, 2, 3, 1).index_select(1, index).permute(0, 3, 1, 2)
