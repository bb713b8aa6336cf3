"""Feature maps made by sliding a window: convolutions and pooling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .nodes import FeatureMap, Span, Values, Window

Pair = tuple[int, int]
"""Vertical, then horizontal."""
Extents = NDArray[np.int64]
"""For each window along an axis, its first position and the one after its last."""


def pair(value: Any) -> Pair:
    numbers = [value] if isinstance(value, int) else list(value)
    return int(numbers[0]), int(numbers[-1])


@dataclass(eq=False, repr=False)
class _Filter(FeatureMap):
    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    costly = True

    @property
    def reach(self) -> int:
        return self.dilation[0] * (self.weight.shape[2] - 1) + 1


class Conv(_Filter):
    def needs(self, top: int, bottom: int) -> list[Span]:
        return [clipped(*self.padded_span(top, bottom), self.inputs[0].height)]

    def padded_span(self, top: int, bottom: int) -> Span:
        """The input rows under the kernel, counting those in the zero padding."""
        first = top * self.stride[0] - self.padding[0]
        return first, first + (bottom - top - 1) * self.stride[0] + self.reach

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        band = rows_or_fill(windows[0], *self.padded_span(top, bottom))
        band = band.contiguous(memory_format=torch.channels_last)
        padding = (0, self.padding[1])
        return torch.conv2d(
            band, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


@dataclass(eq=False, repr=False)
class TransposedConv(_Filter):
    output_padding: Pair

    def needs(self, top: int, bottom: int) -> list[Span]:
        stride, padding = self.stride[0], self.padding[0]
        first = -((self.reach - 1 - top - padding) // stride)
        return [clipped(first, (bottom - 1 + padding) // stride + 1, self.inputs[0].height)]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        spread = torch.conv_transpose2d(
            windows[0].joined(),
            self.weight,
            None,
            self.stride,
            (0, self.padding[1]),
            (0, self.output_padding[1]),
            self.groups,
            self.dilation,
        )
        first = windows[0].top * self.stride[0] - self.padding[0]
        band = rows_or_fill(Window(first, [spread]), top, bottom)
        return band if self.bias is None else band + self.bias.view(1, -1, 1, 1)


@dataclass(eq=False, repr=False)
class Pool(FeatureMap):
    function: Callable[[Tensor], Tensor]
    stride: int
    padding: int
    reach: int

    costly = True

    def needs(self, top: int, bottom: int) -> list[Span]:
        # A window that starts on the stride's grid lets the layer keep its own padding rules:
        # rows that they spoil at a band's inner edges are cut off again.
        height = self.inputs[0].height
        first = min(top * self.stride - self.padding, height - self.reach)
        last = (bottom - 1) * self.stride - self.padding + self.reach
        return [clipped(first // self.stride * self.stride, max(last, self.reach), height)]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        offset = windows[0].top // self.stride
        return self.function(windows[0].joined())[:, :, top - offset : bottom - offset]


@dataclass(eq=False, repr=False)
class MaxPool(FeatureMap):
    """Plain or adaptive. Its windows are placed by the whole image's size."""

    rows: Extents
    columns: Extents
    narrow: Callable[[Tensor], Tensor]
    """The network's own pooling, applied to the width alone."""

    costly = True

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [(int(self.rows[top, 0]), int(self.rows[bottom - 1, 1]))]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        source, rows = self.narrow(windows[0].joined()), self.rows[top:bottom] - windows[0].top
        taps = np.minimum(rows[:, :1] + np.arange(np.diff(rows).max()), rows[:, 1:] - 1)
        pixels = source.permute(0, 2, 3, 1)[:, torch.from_numpy(taps).to(source.device)]
        return pixels.amax(2).permute(0, 3, 1, 2)


def clipped(top: int, bottom: int, height: int) -> Span:
    """The part of a span that lies inside a feature map, or else the nearest row."""
    top = min(max(top, 0), height - 1)
    return top, min(max(bottom, top + 1), height)


def rows_or_fill(window: Window, top: int, bottom: int, fill: float = 0.0) -> Tensor:
    """These rows, with `fill` for those that the window lacks."""
    band = window.joined()
    first, last = max(top, window.top), min(bottom, window.top + band.shape[2])
    if first >= last:
        return band.new_full((1, band.shape[1], bottom - top, band.shape[3]), fill)
    band = band[:, :, first - window.top : last - window.top]
    if (first, last) == (top, bottom):
        return band
    return functional.pad(band, (0, 0, first - top, bottom - last), value=fill)
