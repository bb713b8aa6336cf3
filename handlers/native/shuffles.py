"""Rewrites transposed convolutions and shuffles into forms that the kernels read for free."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..graph.filters import Conv, TransposedConv
from ..graph.geometry import Pad, Resize, Shuffle
from ..graph.nodes import FeatureMap, Graph, Values, Window
from ..graph.pixelwise import Formula, Reordered
from .engine import Engine
from .job import pieces


@dataclass(eq=False, repr=False)
class Spread(FeatureMap):
    """A pixel shuffle of channels that are stored pixel by pixel, so that none has to move."""

    factor: int

    needs = Shuffle.needs

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        packed, offset = windows[0].joined()[0].permute(1, 2, 0), windows[0].top * self.factor
        rows = packed.unflatten(2, (self.factor, -1)).transpose(1, 2)
        rows = rows.reshape(1, -1, self.shape[2], self.shape[0])
        return rows[:, top - offset : bottom - offset].permute(0, 3, 1, 2)


def rewrite(graph: Graph, engine: Engine) -> Graph:
    """The output's own shuffle stays, since writing the pixels does it."""
    reordered = cache(partial(_reordered, engine=engine))
    shuffled = Counter(node.inputs[0] for node in graph.feature_maps if isinstance(node, Reordered))

    def alone(node: FeatureMap) -> bool:
        return graph.readers[node] == 1 and node.fp32

    def rewritten(node: FeatureMap) -> FeatureMap:
        if isinstance(node, TransposedConv) and node.fp32:
            is_plain = node.groups == 1 and node.dilation == (1, 1)
            return _untransposed(node, engine) if is_plain and len(set(node.stride)) == 1 else node
        if isinstance(node, Formula) and node.operator == "add" and all(map(alone, node.inputs)):
            return _added_before_shuffling(node) or node
        conv = next(iter(node.inputs), None)
        if not (isinstance(conv, Conv) and conv.groups == 1 and conv.fp32):
            return node
        if isinstance(node, Reordered) and shuffled[conv] == graph.readers[conv]:
            return reordered(conv, node.order)
        if isinstance(node, Shuffle) and node is not graph.output and alone(conv):
            readers = graph.readers[node], graph.output.inputs
            feeds_a_last_sum = readers[0] == 1 and node in readers[1] and len(readers[1]) == 2
            if not feeds_a_last_sum:
                by_pixel = np.arange(conv.shape[0]).reshape(-1, node.factor**2).T.ravel()
                return Spread([reordered(conv, tuple(by_pixel))], node.shape, node.factor)
        return node

    return graph.rewritten(rewritten)


def _reordered(conv: Conv, order: tuple[int, ...], engine: Engine) -> Conv:
    (weight,) = engine.derived(conv.weight, order, lambda: [conv.weight[list(order)]])
    return replace(conv, weight=weight, bias=None if conv.bias is None else conv.bias[list(order)])


def _untransposed(node: TransposedConv, engine: Engine) -> FeatureMap:
    """Each pixel of a stride × stride square gets an ordinary convolution of its own."""
    source, stride = node.inputs[0], node.stride[0]
    rows, columns = (pieces(side, stride) for side in node.weight.shape[2:])

    def split() -> list[Tensor]:
        _, _, height, width = node.weight.shape
        whole = functional.pad(node.weight, (0, -width % stride, 0, -height % stride))
        taps = whole.reshape(*whole.shape[:2], rows, stride, columns, stride).flip(2, 4)
        return [taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)]

    (weight,) = engine.derived(node.weight, (TransposedConv, stride), split)
    bias = None if node.bias is None else node.bias.repeat(stride**2)
    (above, left), (channels, height, width) = node.padding, node.shape
    tall, wide = pieces(height + above, stride), pieces(width + left, stride)
    sides = columns - 1, wide - source.shape[2], rows - 1, tall - source.height
    shape = (source.shape[0], tall + rows - 1, wide + columns - 1)
    padded = Pad([source], shape, "constant", sides) if any(sides) else source
    conv = Conv([padded], (len(weight), tall, wide), weight, bias, (1, 1), (0, 0), (1, 1), 1)
    spread = Spread([conv], (channels, tall * stride, wide * stride), stride)
    cut = -left, width + left - wide * stride, -above, height + above - tall * stride
    return Pad([spread], node.shape, "constant", cut) if any(cut) else spread


@cache
def _repeater(channels: int, times: int) -> Tensor:
    return torch.eye(channels).repeat_interleave(times, 0)[..., None, None]


def _added_before_shuffling(node: Formula) -> Shuffle | None:
    """Nearest-neighbour enlarging is a pixel shuffle of repeated channels, so one will do."""
    shuffle, resize = sorted(node.inputs, key=lambda source: isinstance(source, Resize))
    if not (isinstance(shuffle, Shuffle) and isinstance(resize, Resize)):
        return None
    factor, small, packed = shuffle.factor, resize.inputs[0], shuffle.inputs[0]
    nearest = all(
        np.array_equal(taps.indices, np.arange(len(taps.indices))[:, None] // factor)
        for taps in (resize.rows, resize.columns)
    )
    if not nearest or small.shape != (shuffle.shape[0], *packed.shape[1:]):
        return None
    weight = _repeater(small.shape[0], factor**2)
    repeated = Conv([small], packed.shape, weight, None, (1, 1), (0, 0), (1, 1), 1)
    return Shuffle([Formula([packed, repeated], packed.shape, "add")], node.shape, factor)
