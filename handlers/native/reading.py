"""What a kernel does to an input as it reads it, so that those layers' results are never stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..graph.geometry import Pad, Resize, Taps, padded_indices
from ..graph.nodes import FeatureMap, Node, Span, Summary
from ..graph.pixelwise import Affine, Channels, Concat, Rectifier
from .job import TAP
from .shuffles import Spread


@dataclass(frozen=True, eq=False)
class Axis:
    """For each position along an axis, after resizing and padding, where it reads the input."""

    taps: NDArray[np.void]
    zero: NDArray[np.bool_]

    @staticmethod
    @lru_cache(64)
    def plain(length: int) -> Axis:
        return Axis.resized(Taps(np.arange(length)[:, None], np.ones((length, 1), np.float32)))

    @staticmethod
    def resized(source: Taps) -> Axis:
        taps = np.zeros(len(source.indices), TAP)
        taps["first"], taps["second"] = source.indices[:, 0], source.indices[:, -1]
        taps["weight"] = source.weights[:, -1]
        return Axis(taps, source.weights.sum(1) == 0)

    def padded(self, before: int, after: int, mode: str) -> Axis:
        index = padded_indices(len(self.taps), before, after, mode)
        nearest = padded_indices(len(self.taps), before, after, "replicate")
        # Zeros keep the nearest row's taps, so that the rows a band needs never jump back.
        source = np.where(index < 0, nearest, index)
        return Axis(self.taps[source], self.zero[source] | (index < 0))

    def for_kernel(self, place: Callable[[NDArray[np.int32]], object]) -> NDArray[np.void]:
        taps = self.taps.copy()
        taps["first"], taps["second"] = place(taps["first"]), place(taps["second"])
        taps["first"][self.zero] = -1
        return taps


@dataclass(frozen=True, eq=False)
class Reading:
    """In order, each optional: shuffle, a run of channels, norm, rectifier, resize, padding."""

    stored: FeatureMap
    channels: int
    rows: Axis
    columns: Axis
    spread: int = 1
    first: int = 0
    coefficients: Summary | None = None
    slope: float | Tensor | None = None
    is_resized: bool = False
    blends: bool = False
    is_padded: bool = False

    @classmethod
    def of(cls, node: FeatureMap) -> Reading:
        return cls(node, node.shape[0], Axis.plain(node.height), Axis.plain(node.shape[2]))

    @property
    def is_moved(self) -> bool:
        return self.is_resized or self.is_padded

    @property
    def is_prepared(self) -> bool:
        return self.coefficients is not None or self.slope is not None

    @property
    def is_as_stored(self) -> bool:
        """Whether its pixels can be used where they lie, apart from any padding."""
        return not (self.is_resized or self.is_prepared) and self.spread == 1

    def padded(self, left: int, right: int, top: int, bottom: int, mode: str) -> Reading:
        rows, columns = self.rows.padded(top, bottom, mode), self.columns.padded(left, right, mode)
        return replace(self, rows=rows, columns=columns, is_padded=True)

    def needs(self, top: int, bottom: int) -> Span:
        taps = self.rows.taps[top:bottom]
        return int(taps["first"].min()) // self.spread, int(taps["second"].max()) // self.spread + 1


class Reader:
    def __init__(self, readers: Counter[Node], is_fusable: Callable[[FeatureMap], bool]) -> None:
        self._readers, self._is_fusable = readers, is_fusable

    def read(self, node: FeatureMap) -> list[Reading]:
        """The node's channels in order, from feature maps that are stored."""
        return (self._through(node) if node.fp32 else None) or [Reading.of(node)]

    def in_place(self, node: FeatureMap) -> Reading:
        """For a kernel that can only pick a run of channels."""
        part, *others = self.read(node)
        return part if part.is_as_stored and not (part.is_padded or others) else Reading.of(node)

    def _through(self, node: FeatureMap) -> list[Reading] | None:
        if isinstance(node, Concat):
            return [part for source in node.inputs for part in self.read(source)]
        if isinstance(node, Channels):
            return _run_of(self._reading(node, lambda p: not p.is_prepared), node)
        if isinstance(node, Spread):
            return [replace(Reading.of(node), stored=node.inputs[0], spread=node.factor)]
        if isinstance(node, Pad) and node.fill == 0:
            return [part.padded(*node.sides, node.mode) for part in self.read(node.inputs[0])]
        if isinstance(node, Resize) and (taps := node.rows.indices.shape[1]) <= 2:
            rows, columns = Axis.resized(node.rows), Axis.resized(node.columns)
            return [
                replace(part, rows=rows, columns=columns, is_resized=True, blends=taps == 2)
                for part in self._reading(node, lambda p: not p.is_moved)
            ]
        if isinstance(node, Affine | Rectifier) and self._is_best_left_to_its_reader(node):
            part, *others = self.read(node.inputs[0])
            if others or part.is_moved or part.slope is not None:
                return None
            if isinstance(node, Rectifier):
                return [replace(part, slope=node.slope)]
            return None if part.is_prepared else [replace(part, coefficients=node.summaries[0])]
        return None

    def _reading(self, node: FeatureMap, suits: Callable[[Reading], bool]) -> list[Reading]:
        parts = self.read(node.inputs[0])
        return parts if all(map(suits, parts)) else [Reading.of(node.inputs[0])]

    def _is_best_left_to_its_reader(self, node: FeatureMap) -> bool:
        """It is, unless the kernel that makes its input can apply it once, on the way out."""
        source = node.inputs[0]
        if self._readers[node] > 1 or not source.fp32:
            return False
        if isinstance(source, Affine) and self._readers[source] == 1:
            return self._is_best_left_to_its_reader(source)
        return self._readers[source] > 1 or not self._is_fusable(source)


def _run_of(parts: list[Reading], node: Channels) -> list[Reading]:
    chosen, start = [], -node.first
    for part in parts:
        first, end = max(start, 0), min(start + part.channels, node.shape[0])
        if first < end:
            chosen.append(replace(part, first=part.first + first - start, channels=end - first))
        start += part.channels
    return chosen
