"""Spells the convolutions that the kernels lack with layers that they have."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial, reduce
from itertools import product

import torch
from torch import Tensor

from ..graph.dynamic import DynamicConv
from ..graph.filters import Conv
from ..graph.geometry import Pad
from ..graph.nodes import FeatureMap, Graph
from ..graph.pixelwise import Channels, Concat, Formula
from .engine import Engine
from .methods import is_per_pixel, is_supported

_DENSE_CHANNELS = 32
"""Small groups go together, up to this many channels, since a vector holds several anyway."""


def rewrite(graph: Graph, engine: Engine) -> Graph:
    def rewritten(node: FeatureMap) -> FeatureMap:
        if isinstance(node, Conv) and node.groups > 1 and node.fp32 and not is_supported(node):
            return _ungrouped(node, engine)
        return _by_taps(node) if isinstance(node, DynamicConv) and node.fp32 else node

    return graph.rewritten(rewritten)


def _ungrouped(conv: Conv, engine: Engine) -> FeatureMap:
    """Dense convolutions side by side, whose weights are zero between the groups."""
    inputs, outputs = conv.weight.shape[1], conv.shape[0] // conv.groups
    together = max(1, _DENSE_CHANNELS // max(inputs, outputs))

    def dense(groups: Tensor) -> Tensor:
        spread = torch.einsum("goiyx,gh->gohiyx", groups, torch.eye(len(groups)))
        return spread.flatten(2, 3).flatten(0, 1)

    def split() -> list[Tensor]:
        return list(map(dense, conv.weight.unflatten(0, (conv.groups, -1)).split(together)))

    parts: list[FeatureMap] = []
    for index, weight in enumerate(engine.derived(conv.weight, (Conv, conv.groups), split)):
        source = _run_of(conv.inputs[0], index * together * inputs, weight.shape[1])
        bias = None if conv.bias is None else conv.bias.split(together * outputs)[index]
        shape = (len(weight), *conv.shape[1:])
        parts.append(
            replace(conv, inputs=[source], shape=shape, weight=weight, bias=bias, groups=1)
        )
    return Concat(parts, conv.shape) if len(parts) > 1 else parts[0]


def _by_taps(node: DynamicConv) -> FeatureMap:
    """Products and sums within each pixel, so that its many weights never leave the cache."""
    source, weights = node.inputs
    channels, outputs = source.shape[0], node.shape[0] // node.groups
    terms = []
    offsets = (range(-(side // 2), side // 2 + 1) for side in node.kernel)
    for index, (down, across) in enumerate(product(*offsets)):
        neighbour = Pad([source], source.shape, "constant", (-across, across, -down, down))
        own = _made_alone(weights, index * outputs * channels, outputs * channels)
        repeated = Concat([neighbour] * outputs, own.shape)
        terms.append(Formula([own, repeated], own.shape, "mul"))
    total = reduce(lambda one, other: Formula([one, other], one.shape, "add"), terms)
    adder = _adder(node.groups, channels // node.groups, outputs)
    return Conv([total], node.shape, adder, None, (1, 1), (0, 0), (1, 1), 1)


@cache
def _adder(groups: int, inputs: int, outputs: int) -> Tensor:
    """From channels by output, group and input to their sums, by group and output."""
    reordering = torch.eye(groups * outputs).unflatten(1, (groups, outputs)).mT.flatten(1)
    return reordering.repeat_interleave(inputs, 1)[..., None, None]


def _made_alone(node: FeatureMap, first: int, count: int) -> FeatureMap:
    """A run of channels. A 1×1 convolution makes just those."""
    if not (isinstance(node, Conv) and is_per_pixel(node)):
        return _run_of(node, first, count)
    part = partial(torch.narrow, dim=0, start=first, length=count)
    bias = None if node.bias is None else part(node.bias)
    return replace(node, shape=(count, *node.shape[1:]), weight=part(node.weight), bias=bias)


def _run_of(node: FeatureMap, first: int, count: int) -> FeatureMap:
    return node if count == node.shape[0] else Channels([node], (count, *node.shape[1:]), first)
