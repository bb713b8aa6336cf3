"""Moves shuffles of pixels and channels to where they cost nothing."""

from __future__ import annotations

from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ..graph import Graph, Node, Op, Readers
from ..layers import convolved
from ..weights import WeightCache
from .rewriting import on_each

_MOST_EXACT_FACTOR = 4
"""With a larger one, torch's fp32 arithmetic may pick another pixel as the nearest."""


def reorder_weights(graph: Graph, weights: WeightCache) -> Graph:
    """A convolution can make its channels in any order."""
    reordered = cache(partial(_reordered, weights=weights))

    def rule(node: Node, readers: Readers) -> Node | None:
        (conv,) = node.inputs
        is_all = _is_dense(conv) and all(reader.op is Op.REORDER for reader in readers[conv])
        return reordered(conv, node["order"]) if is_all else None

    return graph.rewritten(Op.REORDER, rule)


@on_each(Op.ADD)
def add_before_shuffling(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """Nearest-neighbour enlarging is a pixel shuffle of repeated channels, so one will do."""
    shuffle, resize = sorted(node.inputs, key=lambda source: source.op is Op.RESIZE)
    if (shuffle.op, resize.op) != (Op.SHUFFLE, Op.RESIZE) or resize["mode"] != "nearest":
        return None
    factor, (small,), (packed,) = shuffle["factor"], resize.inputs, shuffle.inputs
    if len(readers[shuffle]) > 1 or len(readers[resize]) > 1 or not node.fp32:
        return None
    is_whole = factor <= _MOST_EXACT_FACTOR and set(resize["factors"]) <= {None, factor}
    if not is_whole or small.shape != packed.with_channels(shuffle.channels):
        return None
    repeated = convolved(small, _repeater(small.channels, factor**2, weights.device))
    return packed.then(Op.ADD, repeated).then(Op.SHUFFLE, shape=node.shape, factor=factor)


@on_each(Op.OUTPUT)
def shuffle_while_writing(output: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """The last shuffle is done on the rounded pixels."""
    (last,) = output.inputs
    if last.op is not Op.SHUFFLE:
        return None
    return last.inputs[0].then(Op.OUTPUT, shape=output.shape, shuffle=last["factor"])


@on_each(Op.SHUFFLE)
def shuffle_while_reading(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """If a convolution orders its channels pixel by pixel, the next kernel finds them in place."""
    (conv,), factor = node.inputs, node["factor"]
    if not _is_dense(conv) or len(readers[conv]) > 1:
        return None
    by_pixel = tuple(np.arange(conv.channels).reshape(-1, factor**2).T.ravel().tolist())
    return _reordered(conv, by_pixel, weights).then(Op.SPREAD, shape=node.shape, factor=factor)


def _is_dense(node: Node) -> bool:
    return node.op is Op.CONV and node["groups"] == 1 and node.fp32


def _reordered(conv: Node, order: tuple[int, ...], weights: WeightCache) -> Node:
    (weight,) = weights.get(conv["weight"], order, lambda: [conv["weight"][list(order)]])
    bias = None if conv["bias"] is None else conv["bias"][list(order)]
    return conv.having(weight=weight, bias=bias)


@cache
def _repeater(channels: int, times: int, device: torch.device) -> Tensor:
    return torch.eye(channels, device=device).repeat_interleave(times, 0)[..., None, None]
