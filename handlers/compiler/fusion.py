"""Divides a graph into as few kernels as possible, since each one's result goes to memory.

It works from the output backwards. A kernel takes in every layer whose result nothing else reads:
any number that see one pixel at a time, and one convolution that sees more. What that leaves it to
read is stored by other kernels.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import replace

from .graph import FORMULAS, Graph, Node, Op
from .kernel import Kernel, Load
from .layers import is_depthwise, is_per_pixel

_EPILOGUE = FORMULAS - {Op.ERF}  # outside GELU it is too rare for a target to need it
_EPILOGUE |= {Op.AFFINE, Op.RECTIFY, Op.CHANNEL_NORM, Op.CHANNEL_MIX, Op.CONCAT, Op.CHANNELS}
_READ_IN_PLACE = {Op.ATTENTION, Op.ROW_PRODUCTS, Op.MAX_POOL}
"""Cores that can pick a run of channels, as when queries, keys and values lie side by side."""
REDUCTIONS = frozenset({Op.MOMENTS, Op.WHOLE})


def fuse(graph: Graph, barriers: Set[Node] = frozenset()) -> list[Kernel]:
    """Each kernel comes after those that it reads. The `barriers` are stored in any case."""
    fusion, kernels = _Fusion(graph, barriers), []
    stored = {source for node in graph.nodes if not node.is_map for source in node.maps}
    for node in reversed(fusion.maps):
        if node in stored:
            kernels.append(fusion.kernel_for(node))
            stored.update(kernels[-1].sources)
    return kernels[::-1]


def _is_fusable(node: Node) -> bool:
    is_conv = node.op is Op.CONV and (node["groups"] == 1 or is_depthwise(node))
    return (is_conv or node.op in _EPILOGUE) and all(each.fp32 for each in (node, *node.maps))


def _whole(node: Node) -> Load:
    return Load(node, node.channels)


class _Fusion:
    def __init__(self, graph: Graph, barriers: Set[Node]) -> None:
        self.maps, self._readers = [node for node in graph.nodes if node.is_map], graph.readers
        self._order = {node: index for index, node in enumerate(self.maps)}
        self._barriers, self._passed = set(barriers), set[Node]()

    def kernel_for(self, result: Node) -> Kernel:
        """Its sources bound its nodes, so it must not both load a map and look through it."""
        self._passed.clear()
        kernel = self._kernel(result)
        if not (both := self._passed.intersection(kernel.sources) - self._barriers):
            return kernel
        self._barriers |= both
        return self.kernel_for(result)

    def _kernel(self, result: Node) -> Kernel:
        reductions = REDUCTIONS.intersection(reader.op for reader in self._readers[result])
        if not _is_fusable(result):
            if loads := result.fp32 and self._through(result):
                return Kernel(result, operands={result: loads}, reductions=reductions)
            load = self._in_place if result.op in _READ_IN_PLACE else _whole
            return Kernel(result, tuple(map(load, result.maps)), result, reductions=reductions)
        conv, epilogue = self._layers_of(result)
        prologue = self._loads(conv.inputs[0]) if conv else ()
        if conv and any(conv["padding"]):
            down, across = conv["padding"]
            prologue = _padded(prologue, "constant", (across, across, down, down))
        own = {conv, *epilogue}
        read = (source for node in epilogue for source in node.maps if source not in own)
        operands = {source: self._loads(source) for source in read}
        return Kernel(result, prologue, conv, epilogue, operands, reductions)

    def _layers_of(self, result: Node) -> tuple[Node | None, tuple[Node, ...]]:
        conv, layers, reads = None, [], Counter[Node]()
        # The latest first, so that all of a node's readers come before it.
        waiting = [-self._order[result]]
        while waiting:
            node = self.maps[-heapq.heappop(waiting)]
            is_ours = reads[node] == len(self._readers[node]) and node not in self._barriers
            if not ((is_ours or node is result) and _is_fusable(node)):
                continue
            if node.op is Op.CONV and not is_per_pixel(node):
                conv = conv or node
                continue
            layers.append(node)
            for source in set(node.maps) - reads.keys():
                heapq.heappush(waiting, -self._order[source])
            reads.update(node.maps)
        return conv, tuple(layers[::-1])

    def _in_place(self, node: Node) -> Load:
        load, *others = self._loads(node)
        return load if load.is_as_stored and not others else _whole(node)

    def _loads(self, node: Node) -> tuple[Load, ...]:
        """The node's channels in order, from maps that are stored."""
        if node.fp32 and node not in self._barriers and (loads := self._through(node)):
            self._passed.add(node)
            return loads
        return (_whole(node),)

    def _through(self, node: Node) -> tuple[Load, ...] | None:
        if node.op is Op.CONCAT:
            return tuple(load for source in node.inputs for load in self._loads(source))
        if node.op is Op.CHANNELS:
            loads = self._input_of(node, lambda load: not load.is_prepared)
            # A kernel's sources must bound its nodes, so no part of a concatenation may drop out.
            is_each_read = len(run := _run_of(loads, node)) == len(loads)
            return run if is_each_read else _run_of((_whole(node.inputs[0]),), node)
        if node.op is Op.SPREAD:
            return (Load(node.inputs[0], node.channels, node["factor"]),)
        if node.op is Op.PAD and node["fill"] == 0:
            return _padded(self._loads(node.inputs[0]), node["mode"], node["sides"])
        if node.op is Op.RESIZE and node["mode"] != "bicubic":
            loads = self._input_of(node, lambda load: not load.is_moved)
            return tuple(replace(load, resize=node) for load in loads)
        if node.op in {Op.AFFINE, Op.RECTIFY} and self._is_best_left_to_its_reader(node):
            load, *others = self._loads(node.inputs[0])
            if others or load.is_moved or load.slope is not None:
                return None
            if node.op is Op.RECTIFY:
                return (replace(load, slope=node["slope"]),)
            return None if load.is_prepared else (replace(load, coefficients=node.inputs[1]),)
        return None

    def _input_of(self, node: Node, suits: Callable[[Load], bool]) -> tuple[Load, ...]:
        loads = self._loads(node.inputs[0])
        return loads if all(map(suits, loads)) else (_whole(node.inputs[0]),)

    def _is_best_left_to_its_reader(self, node: Node) -> bool:
        """It is, unless the kernel that makes its input can apply it once, on the way out."""
        source = node.inputs[0]
        if len(self._readers[node]) > 1 or not source.fp32:
            return False
        is_shared = len(self._readers[source]) > 1
        if source.op is Op.AFFINE and not is_shared:
            return self._is_best_left_to_its_reader(source)
        return is_shared or not _is_fusable(source)


def _padded(loads: tuple[Load, ...], mode: str, sides: tuple[int, ...]) -> tuple[Load, ...]:
    return tuple(replace(load, padding=(*load.padding, (mode, sides))) for load in loads)


def _run_of(loads: tuple[Load, ...], node: Node) -> tuple[Load, ...]:
    chosen, start = [], -node["first"]
    for load in loads:
        first, end = max(start, 0), min(start + load.channels, node.channels)
        if first < end:
            chosen.append(replace(load, first=load.first + first - start, channels=end - first))
        start += load.channels
    return tuple(chosen)
