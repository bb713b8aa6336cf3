"""Rewrites a graph into as few kernel calls as possible, since each call's result goes to memory.

It works from the output backwards. A kernel takes in every layer whose result nothing else reads:
any number that see one pixel at a time, and one convolution that sees more. What that leaves it to
read is stored by other kernels, or by torch where the kernels lack a layer.
"""

from __future__ import annotations

import heapq
from collections import Counter

import torch

from ..graph.attention import Attention
from ..graph.covariance import RowProducts
from ..graph.filters import Conv, MaxPool
from ..graph.flash import Attend
from ..graph.nodes import Eager, FeatureMap, Graph
from ..graph.pixelwise import Channels
from . import lowering, shuffles
from .attention import FusedAttend, FusedAttention, FusedProducts, suits_the_kernel
from .engine import Engine
from .fused import Fused
from .methods import is_supported
from .pooling import FusedPool
from .program import can_compile
from .reading import Reader


@torch.inference_mode()
def fuse(graph: Graph, engine: Engine) -> Graph:
    """Uses `graph` up."""
    for node in graph.nodes:
        if isinstance(node, Eager) and isinstance(attend := node.function, Attend):
            node.function = FusedAttend(attend.scale, attend.bias, engine)
    return _Fusion(lowering.rewrite(shuffles.rewrite(graph, engine), engine), engine).run()


def _is_fusable(node: FeatureMap) -> bool:
    is_known = can_compile(node) or (isinstance(node, Conv) and is_supported(node))
    return is_known and node.fp32 and all(source.fp32 for source in node.inputs)


class _Fusion:
    def __init__(self, graph: Graph, engine: Engine) -> None:
        self._graph, self._engine = graph, engine
        self._reader = Reader(graph.readers, _is_fusable)
        self._order = {node: index for index, node in enumerate(graph.feature_maps)}

    def run(self) -> Graph:
        graph, new = self._graph, dict[FeatureMap, FeatureMap]()
        stored = {graph.output, *(reduction.feature_map for reduction in graph.reductions)}
        for node in reversed(graph.feature_maps):
            if node in stored:
                new[node] = self._kernel_for(node)
                stored.update(new[node].inputs)
        for node in new.values():
            node.inputs = [new[source] for source in node.inputs]
        for reduction in graph.reductions:
            reduction.feature_map = new[reduction.feature_map]
        return Graph(new[graph.output])

    def _kernel_for(self, node: FeatureMap) -> FeatureMap:
        if isinstance(node, Attention) and suits_the_kernel(node.groups.tokens, node.groups.run):
            attention = FusedAttention(node.inputs, node.shape, node.groups, self._engine)
            attention.step, attention.phase = node.step, node.phase
            attention.prepare(self._reader)
            return attention
        if isinstance(node, RowProducts):
            products = FusedProducts(node.inputs, node.shape, node.run, self._engine)
            products.prepare(self._reader)
            return products
        if isinstance(node, MaxPool) and node.fp32:
            reading, windows = self._reader.in_place(node.inputs[0]), (node.rows, node.columns)
            return FusedPool(
                [reading.stored], node.shape, *windows, node.narrow, self._engine, reading.first
            )
        is_only_a_view = isinstance(node, Channels) and self._graph.readers[node.inputs[0]] > 1
        is_only_read = all(part.stored is not node for part in self._reader.read(node))
        if not (_is_fusable(node) or is_only_read) or is_only_a_view:
            return node
        is_measured = node in self._graph.measured
        fused = Fused([], node.shape, self._engine, *self._layers_of(node), is_measured)
        fused.prepare(self._reader, node)
        return fused

    def _layers_of(self, result: FeatureMap) -> tuple[Conv | None, list[FeatureMap]]:
        conv, layers, reads = None, [], Counter[FeatureMap]()
        # The latest first, so that all of a node's readers come before it.
        waiting = [-self._order[result]]
        while waiting:
            node = self._graph.feature_maps[-heapq.heappop(waiting)]
            is_ours = node is result or reads[node] == self._graph.readers[node]
            if not (is_ours and _is_fusable(node)):
                continue
            if can_compile(node):
                layers.append(node)
                for source in set(node.inputs) - reads.keys():
                    heapq.heappush(waiting, -self._order[source])
                reads.update(node.inputs)
            elif isinstance(node, Conv):
                conv = conv or node
        return conv, layers[::-1]
