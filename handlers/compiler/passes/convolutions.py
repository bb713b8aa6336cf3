"""Spells the rarer kinds of convolution with dense and depthwise ones."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial, reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from ..graph import Node, Op, Readers
from ..layers import convolved, is_depthwise, is_per_pixel, padded, run_of
from ..weights import WeightCache
from .rewriting import on_each

_DENSE_CHANNELS = 32
"""Small groups go together, up to this many channels, since a vector holds several anyway."""


@on_each(Op.CONV_TRANSPOSE)
def untranspose(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """Each pixel of a stride × stride square gets an ordinary convolution of its own."""
    (source,), weight, stride = node.inputs, node["weight"], node["stride"][0]
    if not node.fp32 or (node["groups"], node["dilation"], node["stride"][1]) != (
        1,
        (1, 1),
        stride,
    ):
        return None
    rows, columns = (_pieces(side, stride) for side in weight.shape[2:])

    def split() -> list[Tensor]:
        whole = functional.pad(weight, (0, -weight.shape[3] % stride, 0, -weight.shape[2] % stride))
        taps = whole.reshape(*whole.shape[:2], rows, stride, columns, stride).flip(2, 4)
        return [taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)]

    (by_pixel,) = weights.get(weight, (node.op, stride), split)
    bias = None if node["bias"] is None else node["bias"].repeat(stride**2)
    (above, left), (channels, height, width) = node["padding"], node.shape
    tall, wide = _pieces(height + above, stride), _pieces(width + left, stride)
    sides = columns - 1, wide - source.shape[2], rows - 1, tall - source.shape[1]
    conv = convolved(padded(source, sides), by_pixel, bias)
    spread = conv.then(Op.SPREAD, shape=(channels, tall * stride, wide * stride), factor=stride)
    cut = -left, width + left - wide * stride, -above, height + above - tall * stride
    return replace(padded(spread, cut), shape=node.shape)


@on_each(Op.CONV)
def ungroup(conv: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """Dense convolutions side by side, whose weights are zero between the groups."""
    whole, groups = conv["weight"], conv["groups"]
    if groups == 1 or is_depthwise(conv) or not conv.fp32:
        return None
    inputs, outputs = whole.shape[1], conv.channels // groups
    together = max(1, _DENSE_CHANNELS // max(inputs, outputs))

    def dense(some: Tensor) -> Tensor:
        spread = torch.einsum("goiyx,gh->gohiyx", some, torch.eye(len(some), device=some.device))
        return spread.flatten(2, 3).flatten(0, 1)

    def split() -> list[Tensor]:
        return list(map(dense, whole.unflatten(0, (groups, -1)).split(together)))

    parts = []
    for index, weight in enumerate(weights.get(whole, (conv.op, groups), split)):
        source = run_of(conv.inputs[0], index * together * inputs, weight.shape[1])
        bias = None if conv["bias"] is None else conv["bias"].split(together * outputs)[index]
        part = conv.having(weight=weight, bias=bias, groups=1)
        parts.append(replace(part, inputs=(source,), shape=conv.with_channels(len(weight))))
    return parts[0].then(Op.CONCAT, *parts[1:], shape=conv.shape) if parts[1:] else parts[0]


@on_each(Op.DYNAMIC_CONV)
def split_by_taps(node: Node, readers: Readers, weights: WeightCache) -> Node:
    """Products and sums within each pixel, so that its many weights never leave the cache."""
    (source, kernels), groups, terms = node.inputs, node["groups"], []
    channels, outputs = source.channels, node.channels // groups
    offsets = (range(-(side // 2), side // 2 + 1) for side in node["kernel"])
    for index, (down, across) in enumerate(product(*offsets)):
        neighbour = padded(source, (-across, across, -down, down))
        own = _made_alone(kernels, index * outputs * channels, outputs * channels)
        repeated = neighbour.then(Op.CONCAT, *[neighbour] * (outputs - 1), shape=own.shape)
        terms.append(own.then(Op.MUL, repeated))
    total = reduce(lambda one, other: one.then(Op.ADD, other), terms)
    return convolved(total, _adder(groups, channels // groups, outputs, weights.device))


@cache
def _adder(groups: int, inputs: int, outputs: int, device: torch.device) -> Tensor:
    """From channels by output, group and input to their sums, by group and output."""
    reordering = torch.eye(groups * outputs).unflatten(1, (groups, outputs)).mT.flatten(1)
    return reordering.repeat_interleave(inputs, 1)[..., None, None].to(device)


def _made_alone(node: Node, first: int, count: int) -> Node:
    """A run of channels. A 1×1 convolution makes just those."""
    if not is_per_pixel(node):
        return run_of(node, first, count)
    part = partial(torch.narrow, dim=0, start=first, length=count)
    bias = None if node["bias"] is None else part(node["bias"])
    return convolved(node.inputs[0], part(node["weight"]), bias)


def _pieces(length: int, piece: int) -> int:
    return (length + piece - 1) // piece
