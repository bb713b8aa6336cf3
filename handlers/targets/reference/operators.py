"""Each operator on a band of rows. Its inputs are the rows that it needs, and stay unchanged."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.graph import Node, Op
from ...compiler.layers import reach
from ...compiler.symbols import Sizes
from ..geometry import (
    NEAREST,
    Indices,
    Taps,
    clipped,
    padded_indices,
    pooling_extents,
    resize_taps,
    resizing,
    span_of,
)
from ..interface import Span
from .attention import attend_in_groups

_ATEN = torch.ops.aten
_RESIZES = NEAREST | {
    "bilinear": _ATEN.upsample_bilinear2d.default,
    "bicubic": _ATEN.upsample_bicubic2d.default,
}


def _channels_last(function: Callable[..., Tensor], band: Tensor, *more: Any) -> Tensor:
    return function(band.permute(0, 2, 3, 1), *more).permute(0, 3, 1, 2)


def _affine(band: Tensor, coefficients: Tensor) -> Tensor:
    scale, shift = coefficients.to(band.device).view(2, 1, -1, 1, 1)
    return (band * scale).add_(shift)


def _rectify(band: Tensor, slope: float | Tensor) -> Tensor:
    if isinstance(slope, Tensor):
        return functional.prelu(band, slope)
    return functional.leaky_relu(band, slope)


def _channel_norm(band: Tensor, epsilon: float) -> Tensor:
    return _channels_last(functional.layer_norm, band, band.shape[1:2], None, None, epsilon)


def _bounded(name: str, band: Tensor, other: Tensor | None = None, bound: float = 0) -> Tensor:
    return getattr(torch, name)(band, torch.tensor(bound) if other is None else other)


def _concat(*bands: Tensor) -> Tensor:
    return torch.cat([band.permute(0, 2, 3, 1) for band in bands], 3).permute(0, 3, 1, 2)


def _row_products(queries: Tensor, keys: Tensor, run: int) -> Tensor:
    """The products of each key with its head's queries, the queries' squares, the keys' squares."""
    queries, keys = (each[0].transpose(0, 1).unflatten(1, (-1, run)) for each in (queries, keys))
    sums = keys @ queries.mT, queries.square().sum(3), keys.square().sum(3)
    return torch.cat([each.flatten(1) for each in sums], 1).T[None, :, :, None]


_ROW_BY_ROW: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "sigmoid", "tanh", "erf")},
    **{op: getattr(torch, op) for op in ("exp", "sqrt", "reciprocal", "abs")},
    **{op: getattr(functional, op) for op in ("silu", "mish", "gelu")},
    **{op: partial(_bounded, op) for op in ("minimum", "maximum")},
    Op.MEAN: partial(torch.mean, dim=1, keepdim=True),
    Op.MEAN_SQUARE: lambda band: band.square().mean(1, keepdim=True),
    Op.AFFINE: _affine,
    Op.RECTIFY: _rectify,
    Op.CHANNEL_NORM: _channel_norm,
    Op.CHANNEL_MIX: lambda band, matrix: _channels_last(torch.matmul, band, matrix.to(band.device)),
    Op.CONCAT: _concat,
    Op.REORDER: lambda band, order: band[:, order],
    Op.ROW_PRODUCTS: _row_products,
}


class Operator:
    """A node at one size. Unless a subclass says otherwise, a row needs only the same row."""

    grid = 1, 0
    """The step and the phase of its cheapest bands."""

    def __init__(self, node: Node, sizes: Sizes) -> None:
        self.node, self.sizes, self.shape = node, sizes, sizes(node.shape)
        self.work_bytes = 4 * self.shape[0] * self.shape[1] * self.shape[2]

    @cached_property
    def source_height(self) -> int:
        return int(self.sizes(self.node.inputs[0].shape[1]))

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [self.rows(top, bottom)] * len(self.node.maps)

    def rows(self, top: int, bottom: int) -> Span:
        return top, bottom

    def compute(self, top: int, bottom: int, /, *inputs: Any) -> Tensor:
        return _ROW_BY_ROW[self.node.op](*inputs, **self.node.attributes)


class _Channels(Operator):
    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        return inputs[0].narrow(1, self.node["first"], self.shape[0])


class _Resume(Operator):
    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        return inputs[0][:, :, top:bottom]


class _PerPixel(Operator):
    def compute(self, top: int, bottom: int, /, *inputs: Any) -> Tensor:
        """Of a pattern that has the image's size, such as a grid, it takes the band's part."""
        call, bands = self.node["call"], zip(self.node.inputs, inputs, strict=True)
        own = {id(band) for node, band in bands if node.is_map}

        def part(leaf: Any) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.shape[-2] > 1
            return leaf[..., top:bottom, :] if has_rows and id(leaf) not in own else leaf

        return call.on(list(map(part, call.filled(inputs))))


class _Window(Operator):
    """Slides a window, with zeros beyond the edges."""

    def __init__(self, node: Node, sizes: Sizes) -> None:
        super().__init__(node, sizes)
        if node.op is Op.UNFOLD:
            self.stride, self.reach, self.padding = 1, node["kernel"][0], node["kernel"][0] // 2
        else:
            self.stride, self.padding = node["stride"][0], node["padding"][0]
            self.reach = reach(node["weight"].shape[2:], node["dilation"])[0]

    def under(self, top: int, bottom: int) -> Span:
        first = top * self.stride - self.padding
        return first, first + (bottom - top - 1) * self.stride + self.reach

    def rows(self, top: int, bottom: int) -> Span:
        return clipped(*self.under(top, bottom), self.source_height)

    def padded(self, band: Tensor, top: int, bottom: int) -> Tensor:
        return _rows_or_fill(band, self.rows(top, bottom)[0], *self.under(top, bottom))


class _Conv(_Window):
    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        band = self.padded(inputs[0], top, bottom).contiguous(memory_format=torch.channels_last)
        layer = {**self.node.attributes, "padding": (0, self.node["padding"][1])}
        return torch.conv2d(band, **layer)


class _Unfold(_Window):
    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        kernel, pixels = (
            self.node["kernel"],
            self.padded(inputs[0], top, bottom)[0].permute(1, 2, 0),
        )
        pixels = functional.pad(pixels, (0, 0, kernel[1] // 2, kernel[1] // 2))
        places = product(*map(range, kernel))
        taps = [pixels[y : y + bottom - top, x : x + self.shape[2]] for y, x in places]
        return torch.stack(taps, -1).flatten(2).permute(2, 0, 1)[None]


class _ConvTranspose(_Window):
    def rows(self, top: int, bottom: int) -> Span:
        first = -((self.reach - 1 - top - self.padding) // self.stride)
        return clipped(first, (bottom - 1 + self.padding) // self.stride + 1, self.source_height)

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        node, first = self.node, self.rows(top, bottom)[0] * self.stride - self.padding
        across = {key: (0, node[key][1]) for key in ("padding", "output_padding")}
        layer: dict[str, Any] = {**node.attributes, **across, "bias": None}
        spread = torch.conv_transpose2d(inputs[0], **layer)
        band = _rows_or_fill(spread, first, top, bottom)
        return band if node["bias"] is None else band + node["bias"].view(1, -1, 1, 1)


class _Pool(Operator):
    def rows(self, top: int, bottom: int) -> Span:
        # A window that starts on the stride's grid lets the layer keep its own padding rules:
        # rows that they spoil at a band's inner edges are cut off again.
        stride, padding, under = (self.node[key] for key in ("stride", "padding", "reach"))
        first = min(top * stride - padding, self.source_height - under)
        last = (bottom - 1) * stride - padding + under
        return clipped(first // stride * stride, max(last, under), self.source_height)

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        offset = self.rows(top, bottom)[0] // self.node["stride"]
        return self.node["call"](*inputs)[:, :, top - offset : bottom - offset]


class _MaxPool(Operator):
    @cached_property
    def _extents(self) -> Indices:
        return pooling_extents(self.node, 0, self.sizes)

    def rows(self, top: int, bottom: int) -> Span:
        return int(self._extents[top, 0]), int(self._extents[bottom - 1, 1])

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        node, band, rows = self.node, inputs[0], self._extents[top:bottom] - self._extents[top, 0]
        if "kernel" in node.attributes:
            across = (1, node["kernel"][1]), (1, node["stride"][1]), (0, node["padding"][1])
            band = torch.max_pool2d(band, *across, ceil_mode=node["ceil_mode"])
        else:
            band = functional.adaptive_max_pool2d(band, (band.shape[2], self.shape[2]))
        taps = np.minimum(rows[:, :1] + np.arange(np.diff(rows).max()), rows[:, 1:] - 1)
        pixels = band.permute(0, 2, 3, 1)[:, torch.from_numpy(taps).to(band.device)]
        return pixels.amax(2).permute(0, 3, 1, 2)


class _Pad(Operator):
    def __init__(self, node: Node, sizes: Sizes) -> None:
        super().__init__(node, sizes)
        self.sides, self.mode = sizes(node["sides"]), node["mode"]

    @cached_property
    def _source_rows(self) -> Indices:
        return padded_indices(self.source_height, self.sides[2], self.sides[3], self.mode)

    def rows(self, top: int, bottom: int) -> Span:
        if self.mode == "constant":
            return clipped(top - self.sides[2], bottom - self.sides[2], self.source_height)
        return span_of(self._source_rows[top:bottom])

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        band, across, fill = inputs[0], (*self.sides[:2], 0, 0), self.node["fill"]
        first, inside = self.rows(top, bottom)[0], (top - self.sides[2], bottom - self.sides[2])
        if self.mode == "constant":
            return functional.pad(_rows_or_fill(band, first, *inside, fill), across, value=fill)
        if inside[0] < 0 or inside[1] > self.source_height:
            band = _pick_rows(band, self._source_rows[top:bottom] - first)
        return functional.pad(band, across, self.mode)


class _Resize(Operator):
    @cached_property
    def _taps(self) -> Taps:
        return resize_taps(*resizing(self.node, 0, self.sizes))

    def rows(self, top: int, bottom: int) -> Span:
        return span_of(self._taps.indices[top:bottom])

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        node, indices = self.node, self._taps.indices[top:bottom]
        band = _blend_rows(inputs[0], Taps(indices - indices.min(), self._taps.weights[top:bottom]))
        if node["mode"] not in _RESIZES:
            return _blend_rows(band.mT, resize_taps(*resizing(node, 1, self.sizes))).mT
        size, aligned = [bottom - top, self.shape[2]], node["align_corners"]
        options = [aligned] * (aligned is not None)
        return _RESIZES[node["mode"]](band, size, *options, None, node["factors"][1])


class _Shuffle(Operator):
    def rows(self, top: int, bottom: int) -> Span:
        return top // self.node["factor"], -(-bottom // self.node["factor"])

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        factor = self.node["factor"]
        if self.node.op is Op.SHUFFLE:
            band = functional.pixel_shuffle(inputs[0], factor)
        else:
            rows = inputs[0][0].permute(1, 2, 0).unflatten(2, (factor, -1)).transpose(1, 2)
            band = rows.reshape(1, -1, self.shape[2], self.shape[0]).permute(0, 3, 1, 2)
        return band.narrow(2, top % factor, bottom - top)


class _Unshuffle(Operator):
    def rows(self, top: int, bottom: int) -> Span:
        return top * self.node["factor"], bottom * self.node["factor"]

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        return functional.pixel_unshuffle(inputs[0], self.node["factor"])


class _Attention(Operator):
    def __init__(self, node: Node, sizes: Sizes) -> None:
        super().__init__(node, sizes)
        groups = node["groups"]
        scores = 1 if groups.by_channel else groups.tokens / groups.run
        self.grid, self.work_bytes = (
            groups.grid(self.shape[1]),
            int(self.work_bytes * max(2, scores / 2)),
        )

    def rows(self, top: int, bottom: int) -> Span:
        return self.node["groups"].needs(top, bottom, self.shape[1])

    def compute(self, top: int, bottom: int, /, *inputs: Tensor) -> Tensor:
        return attend_in_groups(self.node["groups"], inputs, self.rows(top, bottom)[0], top, bottom)


_OPERATORS: dict[Op, type[Operator]] = {
    Op.CHANNELS: _Channels,
    Op.RESUME: _Resume,
    Op.PER_PIXEL: _PerPixel,
    Op.CONV: _Conv,
    Op.CONV_TRANSPOSE: _ConvTranspose,
    Op.UNFOLD: _Unfold,
    Op.POOL: _Pool,
    Op.MAX_POOL: _MaxPool,
    Op.PAD: _Pad,
    Op.RESIZE: _Resize,
    Op.SHUFFLE: _Shuffle,
    Op.SPREAD: _Shuffle,
    Op.UNSHUFFLE: _Unshuffle,
    Op.ATTENTION: _Attention,
}


def operator_for(node: Node, sizes: Sizes) -> Operator:
    return _OPERATORS.get(node.op, Operator)(node, sizes)


def _rows_or_fill(band: Tensor, own_top: int, top: int, bottom: int, fill: float = 0.0) -> Tensor:
    """These rows, with `fill` for those that the band lacks."""
    first, last = max(top, own_top), min(bottom, own_top + band.shape[2])
    if first >= last:
        return band.new_full((1, band.shape[1], bottom - top, band.shape[3]), fill)
    band = band[:, :, first - own_top : last - own_top]
    if (first, last) == (top, bottom):
        return band
    return functional.pad(band, (0, 0, first - top, bottom - last), value=fill)


def _pick_rows(band: Tensor, rows: Indices) -> Tensor:
    index = torch.from_numpy(np.ascontiguousarray(rows)).to(band.device)
    return _channels_last(torch.index_select, band, 1, index)


def _blend_rows(source: Tensor, taps: Taps) -> Tensor:
    weights = torch.from_numpy(taps.weights).to(source.device, source.dtype)
    band = _pick_rows(source, taps.indices[:, 0]).mul_(weights[:, :1])
    for tap in range(1, taps.indices.shape[1]):
        band.addcmul_(_pick_rows(source, taps.indices[:, tap]), weights[:, tap : tap + 1])
    return band
