"""Rewrites a graph so that each convolution takes in the cheap layers before and after it."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from ..graph.filters import Conv
from ..graph.geometry import Pad, Resize, Shuffle
from ..graph.nodes import FeatureMap, Graph, Moments
from ..graph.pixelwise import Add, Affine, PerPixel, Rectifier
from .engine import Engine
from .fused import Axis, Fused
from .job import Combine
from .methods import is_supported


def fuse(graph: Graph, engine: Engine) -> Graph:
    """Uses `graph` up. Whatever the kernels lack stays as it is, and runs in torch."""
    return _Fusion(graph, engine).run()


@cache
def _repeater(channels: int, times: int) -> torch.Tensor:
    return torch.eye(channels).repeat_interleave(times, 0)[..., None, None]


class _Fusion:
    def __init__(self, graph: Graph, engine: Engine) -> None:
        self._graph, self._engine, self._readers = graph, engine, graph.readers.copy()

    def run(self) -> Graph:
        new: dict[FeatureMap, FeatureMap] = {}
        for node in self._graph.nodes:
            if isinstance(node, Moments):
                node.feature_map = new[node.feature_map]
            elif isinstance(node, FeatureMap):
                node.inputs = [new[source] for source in node.inputs]
                new[node] = self._rewritten(node)
                self._readers[new[node]] = self._graph.readers[node]
        graph = Graph(new[self._graph.output])
        measured = {moments.feature_map for moments in graph.moments}
        for feature_map in graph.feature_maps:
            if isinstance(feature_map, Fused):
                feature_map.measured = feature_map in measured
                feature_map.settle()
        return graph

    def _rewritten(self, node: FeatureMap) -> FeatureMap:
        if not (node.fp32 and all(source.fp32 for source in node.inputs)):
            return node
        if isinstance(node, Conv) and is_supported(node):
            return self._reading(node.inputs[0], node)
        operator = node.operator if isinstance(node, PerPixel) else None
        if isinstance(node, Rectifier) or operator == "sigmoid":
            fused = self._open(node.inputs[0])
            if fused and not fused.sigmoid and (operator or fused.out_slope is None):
                fused.out_slope = node.slope if isinstance(node, Rectifier) else fused.out_slope
                fused.sigmoid = bool(operator)
                return fused
        if isinstance(node, Add) and (shuffled := self._added_before_shuffling(node)):
            return shuffled
        if isinstance(node, Add) or (operator == "mul" and len(node.inputs) == 2):
            return self._combined(node)
        if isinstance(node, Affine | Rectifier) and self._readers[node] > 1:
            self._readers[node] = 1
            return self._reading(node, None)
        return node

    def _added_before_shuffling(self, node: Add) -> Shuffle | None:
        """Nearest-neighbour enlarging is a pixel shuffle of repeated channels, so one will do."""
        shuffle, resize = sorted(
            node.inputs, key=lambda feature_map: isinstance(feature_map, Resize)
        )
        if not (isinstance(shuffle, Shuffle) and isinstance(resize, Resize)):
            return None
        factor, small, packed = shuffle.factor, resize.inputs[0], shuffle.inputs[0]
        nearest = all(
            np.array_equal(taps.indices, np.arange(len(taps.indices))[:, None] // factor)
            for taps in (resize.rows, resize.columns)
        )
        alone = self._readers[shuffle] == self._readers[resize] == 1
        if not (nearest and alone and small.shape[1:] == packed.shape[1:]):
            return None
        weight = _repeater(small.shape[0], factor**2)
        repeated = self._reading(
            small, Conv([small], packed.shape, weight, None, (1, 1), (0, 0), (1, 1), 1)
        )
        repeated.inputs.append(packed)
        repeated.combine = Combine.ADD
        return Shuffle([repeated], node.shape, factor)

    def _combined(self, node: FeatureMap) -> FeatureMap:
        if (
            node.inputs[0].shape != node.inputs[1].shape
            or node.shape[0] < self._engine.kernels.lanes
        ):
            return node
        mine, other = sorted(node.inputs, key=lambda p: (not self._open(p), not self._absorbs(p)))
        fused = self._open(mine) or self._reading(mine, None)
        fused.inputs.append(self._reading(other, None) if self._absorbs(other) else other)
        fused.combine = Combine.ADD if isinstance(node, Add) else Combine.MULTIPLY
        return fused

    def _open(self, feature_map: FeatureMap) -> Fused | None:
        """The feature map, if more can be added to the end of its kernel."""
        if (
            isinstance(feature_map, Fused)
            and self._readers[feature_map] == 1
            and not feature_map.combine
        ):
            return feature_map
        return None

    def _absorbs(self, feature_map: FeatureMap) -> bool:
        if self._readers[feature_map] != 1:
            return False
        if isinstance(feature_map, Pad):
            return feature_map.fill == 0
        if isinstance(feature_map, Resize):
            return feature_map.rows.indices.shape[1] <= 2
        return isinstance(feature_map, Affine | Rectifier)

    def _reading(self, source: FeatureMap, conv: Conv | None) -> Fused:
        """A kernel that reads `source`, taking in as many of the layers that make it as it can."""
        shape, pads, resize, slope, summaries = (conv or source).shape, [], None, None, []
        while isinstance(source, Pad) and self._absorbs(source):
            pads.append(source)
            source = source.inputs[0]
        if isinstance(source, Resize) and self._absorbs(source):
            resize, source = source, source.inputs[0]
        if isinstance(source, Rectifier) and self._absorbs(source):
            slope, source = source.slope, source.inputs[0]
        if isinstance(source, Affine) and self._absorbs(source):
            summaries, source = source.summaries, source.inputs[0]

        rows = Axis.resized(resize.rows) if resize else Axis.plain(source.shape[1])
        columns = Axis.resized(resize.columns) if resize else Axis.plain(source.shape[2])
        for pad in reversed(pads):
            rows = rows.padded(*pad.sides[2:], pad.mode)
            columns = columns.padded(*pad.sides[:2], pad.mode)
        if conv:
            rows = rows.padded(conv.padding[0], conv.padding[0], "constant")
            columns = columns.padded(conv.padding[1], conv.padding[1], "constant")
        blend = resize is not None and resize.rows.indices.shape[1] == 2
        return Fused(
            [source], shape, self._engine, rows, columns, blend, slope, conv, summaries=summaries
        )
