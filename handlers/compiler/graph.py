"""A network as plain data. `print` shows a graph, one node on each line."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .symbols import SYMBOLIC


class Unsupported(Exception):
    """The network does something that the compiler cannot follow. The text says what."""


class Branches(Unsupported):
    def __init__(self) -> None:
        super().__init__("it branches on pixel values")


class Op(enum.StrEnum):
    """Every operator. A comment names its attributes, and any inputs beyond the first."""

    # These give a feature map, whose shape is its channels, height and width.
    INPUT = enum.auto()
    CONV = enum.auto()  # weight, bias, stride, padding, dilation, groups
    CONV_TRANSPOSE = enum.auto()  # as CONV, and output_padding
    UNFOLD = enum.auto()  # kernel. Each channel becomes one for each place in the kernel
    DYNAMIC_CONV = enum.auto()  # kernel, groups. A second map has each pixel's weights
    MAX_POOL = enum.auto()  # kernel, stride, padding, ceil_mode; none of them if it is adaptive
    POOL = enum.auto()  # call, stride, padding, reach. Any other pooling
    PAD = enum.auto()  # mode, sides (left, right, top, bottom), fill. Negative sides crop
    RESIZE = enum.auto()  # mode, align_corners, factors; or mode, patch, gaps
    SHUFFLE = enum.auto()  # factor
    SPREAD = enum.auto()  # factor. A shuffle of channels that are ordered pixel by pixel
    UNSHUFFLE = enum.auto()  # factor
    ATTENTION = enum.auto()  # groups. The queries, the keys and the values
    ROW_PRODUCTS = enum.auto()  # run. Each row of queries and keys becomes a pixel of sums
    RESUME = enum.auto()  # Its input is a value that holds all of its rows
    CONCAT = enum.auto()
    CHANNELS = enum.auto()  # first
    REORDER = enum.auto()  # order
    AFFINE = enum.auto()  # A second input gives a scale and a shift for each channel
    RECTIFY = enum.auto()  # slope
    CHANNEL_NORM = enum.auto()  # epsilon
    CHANNEL_MIX = enum.auto()  # A second input gives a matrix, by input and output
    PER_PIXEL = enum.auto()  # call. Any other operator of torch's that sees one pixel
    # The second of two maps may have one channel. MINIMUM and MAXIMUM may have a bound instead.
    ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM = "add", "sub", "mul", "div", "minimum", "maximum"
    SIGMOID, SILU, MISH, TANH, GELU, ERF = "sigmoid", "silu", "mish", "tanh", "gelu", "erf"
    EXP, SQRT, RECIPROCAL, ABS = "exp", "sqrt", "reciprocal", "abs"
    MEAN, MEAN_SQUARE = "mean", "mean_square"  # over the channels

    # These give a value, which has no rows. values.py computes them.
    CONSTANT = enum.auto()  # value
    NUMBER = enum.auto()  # value, which is worked out from the sides and the parameters
    MOMENTS = enum.auto()  # Each channel's mean and biased variance over a whole map
    WHOLE = enum.auto()  # A map as one tensor
    NORM = enum.auto()
    REDUCE = enum.auto()
    SCALED_MOMENTS = enum.auto()
    SQUARED_MOMENTS = enum.auto()
    COEFFICIENTS = enum.auto()
    COMPOSE = enum.auto()
    CHANNEL_SOFTMAX = enum.auto()
    TORCH = enum.auto()  # call. Any operator of torch's on small values
    BREAK = enum.auto()  # call, why. The same on whole tensors: a graph break
    OUTPUT = enum.auto()  # shuffle, which is the factor of a last pixel shuffle


_OPS = list(Op)
FEATURE_MAPS = frozenset(_OPS[: _OPS.index(Op.CONSTANT)])
FORMULAS = frozenset(_OPS[_OPS.index(Op.ADD) : _OPS.index(Op.CONSTANT)])


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Node, ...]
    shape: tuple[int, ...]
    """A side may be symbolic, and so may a number among the attributes."""
    dtype: torch.dtype = torch.float32
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    @property
    def is_map(self) -> bool:
        return self.op in FEATURE_MAPS

    @property
    def maps(self) -> list[Node]:
        return [each for each in self.inputs if each.op in FEATURE_MAPS]

    @property
    def values(self) -> list[Node]:
        return [each for each in self.inputs if each.op not in FEATURE_MAPS]

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def fp32(self) -> bool:
        return self.dtype is torch.float32

    def then(
        self, op: Op, *others: Node, shape: tuple[int, ...] | None = None, **attributes: Any
    ) -> Node:
        """A node that reads this one first, and has its type and, by default, its shape."""
        return Node(op, (self, *others), shape or self.shape, self.dtype, attributes)

    def with_channels(self, channels: int) -> tuple[int, ...]:
        return channels, *self.shape[1:]

    def having(self, **attributes: Any) -> Node:
        return replace(self, attributes={**self.attributes, **attributes})


Readers = Mapping[Node, list[Node]]
Rewrite = Callable[[Node, Readers], Node | None]


class Graph:
    def __init__(self, output: Node) -> None:
        self.output = output
        self.nodes = list(in_order(output))
        """Everything that the output depends on, each node after those that it reads."""

    @cached_property
    def readers(self) -> Readers:
        found = defaultdict[Node, list[Node]](list)
        for node in self.nodes:
            for source in node.inputs:
                found[source].append(node)
        return found

    @cached_property
    def _ops(self) -> set[Op]:
        return {node.op for node in self.nodes}

    def rewritten(self, op: Op, rewrite: Rewrite) -> Graph:
        """`rewrite` gets each node of `op` with its inputs replaced, and may return another."""
        if op not in self._ops:
            return self
        new, readers = dict[Node, Node](), defaultdict(list, self.readers)
        for old in self.nodes:
            node = old
            if not new.keys().isdisjoint(old.inputs):
                inputs = tuple(new.get(each, each) for each in old.inputs)
                node = Node(old.op, inputs, old.shape, old.dtype, old.attributes)
                readers[node] = readers[old]
            if node.op is op and (better := rewrite(node, readers)):
                readers[node := better] = readers[better] + readers[old]
            if node is not old:
                new[old] = node
        return Graph(new[self.output]) if new else self

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}

        def line(node: Node) -> str:
            given = [names[each] for each in node.inputs]
            given += [f"{key}={shown(value)}" for key, value in node.attributes.items()]
            return f"{names[node]} = {node.op}({', '.join(given)}): {_typed(node)}"

        return "\n".join(map(line, self.nodes))


def in_order(last: Node, goes_into: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    # Without recursion: some upscalers are a thousand nodes deep.
    seen, stack = {last}, [(last, iter(last.inputs))]
    while stack:
        for source in stack[-1][1]:
            if source not in seen and goes_into(source):
                seen.add(source)
                stack.append((source, iter(source.inputs)))
                break
        else:
            yield stack.pop()[0]


def live_bytes(graph: Graph, size_of: Callable[[Node], int]) -> int:
    """The most memory that whole feature maps hold at once, in a layer-by-layer run."""
    unread, live, peak = Counter(each for node in graph.nodes for each in node.maps), 0, 0
    for node in graph.nodes:
        live += size_of(node) if node.is_map else 0
        peak = max(peak, live)
        for source in node.maps:
            unread[source] -= 1
            live -= 0 if unread[source] else size_of(source)
    return peak


def shown(value: Any) -> str:
    """An attribute in a few words."""
    if isinstance(value, SYMBOLIC):
        return f"{value.node}"
    if isinstance(value, Tensor | np.ndarray):
        return _typed(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(shown, value[:8]))}{', …' * (len(value) > 8)})"
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        parts = (f"{each.name}={shown(getattr(value, each.name))}" for each in fields(value))
        return f"{type(value).__name__}({', '.join(parts)})"
    return str(value)


def _typed(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(shown, value.shape))}]"
