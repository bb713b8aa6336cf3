"""The two kinds of node: feature maps, which have rows, and summaries of a whole feature map."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, int, int]
"""Channels, height and width."""
Span = tuple[int, int]
"""A first row, and the row after the last."""
Values = Callable[["Summary"], Any]


class Opaque(Exception):
    """The network does something that cannot be computed by rows. The text says what."""


class Branches(Opaque):
    def __init__(self) -> None:
        super().__init__("it branches on pixel values")


@dataclass
class Window:
    """Consecutive rows of a feature map from `top` on, in one or more 1×C×h×W pieces."""

    top: int
    pieces: Sequence[Tensor]

    def joined(self) -> Tensor:
        if len(self.pieces) == 1:
            return self.pieces[0]
        return torch.cat([piece.permute(0, 2, 3, 1) for piece in self.pieces], 1).permute(
            0, 3, 1, 2
        )


class RunningMoments:
    """The statistics of a feature map's bands so far."""

    def __init__(self, channels: int) -> None:
        self.count, self.table = 0, np.zeros((2, channels))
        """Each channel's mean, and its sum of squared distances from that."""

    def add(self, count: int, mean: Tensor, squares: Tensor) -> None:
        gap, share = mean.cpu().numpy() - self.table[0], count / (self.count + count)
        self.table += gap * share, squares.cpu().numpy() + gap**2 * (self.count * share)
        self.count += count

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.table[0]), torch.from_numpy(self.table[1] / self.count)


@dataclass(eq=False, repr=False)
class FeatureMap:
    """A 1×C×H×W feature map."""

    inputs: list[FeatureMap]
    shape: Shape
    summaries: list[Summary] = field(default_factory=list, kw_only=True)
    step: int = field(default=1, kw_only=True)
    """Rows are cheapest in multiples of this, counted from `phase`."""
    phase: int = field(default=0, kw_only=True)
    fp32: bool = field(default=True, kw_only=True)

    costly: ClassVar[bool] = False
    """Costly rows are computed once and kept. Others are recomputed wherever they are read."""

    @property
    def height(self) -> int:
        return self.shape[1]

    @property
    def row_bytes(self) -> int:
        return 4 * self.shape[0] * self.shape[2]

    @property
    def work_bytes(self) -> int:
        """The size of the largest temporary that computing a row makes."""
        return self.row_bytes

    def needs(self, top: int, bottom: int) -> list[Span]:
        """For each input, the rows that these rows depend on."""
        return [(top, bottom)] * len(self.inputs)

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        """These rows, from a window on each input. The windows must not be changed."""
        raise NotImplementedError

    def measure(self, band: Tensor, moments: RunningMoments) -> None:
        """Adds the band that `compute` has just returned."""
        pixels = band.permute(0, 2, 3, 1).reshape(-1, band.shape[1]).float()
        mean = pixels.mean(0)
        moments.add(len(pixels), mean, (pixels - mean).square_().sum(0))


class Input(FeatureMap):
    """The image. Whoever runs the graph supplies its rows."""


@dataclass(eq=False, repr=False)
class Summary:
    """A value that depends on whole feature maps. Outside a graph break, it is small."""

    summaries: list[Summary] = field(default_factory=list, kw_only=True)


@dataclass(eq=False, repr=False)
class Reduction(Summary):
    """It is known once all rows of a feature map have been made, so it ends a pass."""

    feature_map: FeatureMap


class Moments(Reduction):
    """Each channel's mean and biased variance over a whole feature map, as two fp64 vectors."""


class Whole(Reduction):
    """The feature map itself, for a graph break."""


@dataclass(eq=False, repr=False)
class Derived(Summary):
    """`function` of the values of `summaries`."""

    function: Callable[..., Any]


class Eager(Derived):
    """An operator in a graph break, whose result may be as large as a feature map."""


@dataclass(eq=False, repr=False)
class Constant(Summary):
    """A value that is the same for every image."""

    value: Any


def derived(function: Callable[..., Any], *summaries: Summary) -> Summary:
    """Worked out at once if it depends on no image."""
    known = [summary.value for summary in summaries if isinstance(summary, Constant)]
    if len(known) == len(summaries):
        return Constant(function(*known))
    return Derived(function, summaries=list(summaries))


Node = FeatureMap | Summary


class Graph:
    def __init__(self, output: FeatureMap) -> None:
        self.output = output
        self.nodes = list(_in_order(output))
        """Everything that the output depends on, each node after those that it reads."""
        self.feature_maps = [node for node in self.nodes if isinstance(node, FeatureMap)]
        self.reductions = [node for node in self.nodes if isinstance(node, Reduction)]
        self.measured = {each.feature_map for each in self.reductions if isinstance(each, Moments)}
        self.readers = Counter(read for node in self.nodes for read in _reads(node))

    def rewritten(self, replace: Callable[[FeatureMap], FeatureMap]) -> Graph:
        """Uses this graph up. `replace` gets each feature map, with its inputs replaced already."""
        new: dict[FeatureMap, FeatureMap] = {}
        for node in self.nodes:
            if isinstance(node, Reduction):
                node.feature_map = new[node.feature_map]
            elif isinstance(node, FeatureMap):
                node.inputs = [new[source] for source in node.inputs]
                new[node] = replace(node)
        return Graph(new[self.output])

    def live_bytes(self) -> int:
        """The most fp32 memory that whole feature maps hold at once, in a layer-by-layer run."""
        unread, live, peak = self.readers.copy(), 0, 0
        for node in self.nodes:
            live += node.row_bytes * node.height if isinstance(node, FeatureMap) else 0
            peak = max(peak, live)
            for read in _reads(node):
                unread[read] -= 1
                if isinstance(read, FeatureMap) and not unread[read]:
                    live -= read.row_bytes * read.height
        return peak


def _reads(node: Node) -> list[Node]:
    if isinstance(node, Reduction):
        return [node.feature_map]
    return [*(node.inputs if isinstance(node, FeatureMap) else ()), *node.summaries]


def _in_order(output: FeatureMap) -> Iterator[Node]:
    # Without recursion: some upscalers are a thousand nodes deep.
    seen: set[Node] = {output}
    stack: list[tuple[Node, Iterator[Node]]] = [(output, iter(_reads(output)))]
    while stack:
        reads = stack[-1][1]
        unseen = next((read for read in reads if read not in seen), None)
        if unseen is None:
            yield stack.pop()[0]
        else:
            seen.add(unseen)
            stack.append((unseen, iter(_reads(unseen))))
