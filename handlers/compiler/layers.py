"""Makes the nodes that both the tracer and the passes need, and answers questions about them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .graph import Node, Op, Unsupported

Pair = tuple[int, int]
"""Vertical, then horizontal."""


def pair(value: Any) -> Pair:
    numbers = value if isinstance(value, Sequence) else [value]
    return numbers[0], numbers[-1]


def reach(kernel: Sequence[int], dilation: Pair) -> Pair:
    """How many rows and columns lie under a window."""
    return dilation[0] * (kernel[0] - 1) + 1, dilation[1] * (kernel[1] - 1) + 1


def convolved(
    source: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Node:
    under = reach(weight.shape[2:], dilation)
    size = [(source.shape[1 + i] + (2 * padding[i] - under[i])) // stride[i] + 1 for i in (0, 1)]
    if size[0] < 1 or size[1] < 1 or weight.shape[1] * groups != source.channels:
        raise Unsupported("a convolution does not fit its input")
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return source.then(Op.CONV, shape=(len(weight), *size), weight=weight, bias=bias, **window)


def is_depthwise(conv: Node) -> bool:
    return bool(conv["groups"] == conv.channels == conv.inputs[0].channels)


def is_per_pixel(node: Node) -> bool:
    """Whether it is a dense 1×1 convolution."""
    if node.op is not Op.CONV:
        return False
    window = node["weight"].shape[2:], node["stride"], node["padding"], node["groups"]
    return window == ((1, 1), (1, 1), (0, 0), 1)


def padded(source: Node, sides: Sequence[int], mode: str = "constant", fill: float = 0.0) -> Node:
    """`sides` are left, right, top and bottom."""
    if all(isinstance(side, int) for side in sides) and not any(sides):
        return source
    channels, height, width = source.shape
    shape = channels, height + (sides[2] + sides[3]), width + (sides[0] + sides[1])
    return source.then(Op.PAD, shape=shape, mode=mode, sides=tuple(sides), fill=fill)


def run_of(source: Node, first: int, count: int) -> Node:
    if count == source.channels:
        return source
    if source.op is not Op.CONCAT:
        return source.then(Op.CHANNELS, shape=source.with_channels(count), first=first)
    parts = []
    for part in source.inputs:
        start, end = max(first, 0), min(first + count, part.channels)
        parts += [run_of(part, start, end - start)] if start < end else []
        first -= part.channels
    one, *others = parts
    return one.then(Op.CONCAT, *others, shape=source.with_channels(count)) if others else one
