"""The order in which a graph's bands are computed and freed.

Rows are made top to bottom, on demand, and dropped as soon as nothing below needs them. A norm
needs statistics of its whole input, so it ends a pass: that input is finished and held, and the
next pass consumes it. A network without norms is one pass and holds only a few rows a layer.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from .nodes import FeatureMap, Graph, Input, Span

_WORKSPACE_BANDS = 6
"""Temporaries alive while one band is computed, in multiples of the largest of them."""
_WAITING_BANDS = 2
"""A feature map that keeps more of its bands at once is waiting for a slower path."""


@dataclass(frozen=True)
class Step:
    feature_map: FeatureMap
    top: int
    bottom: int
    frees: tuple[tuple[FeatureMap, int], ...]
    """Feature maps whose rows above the given one are not needed after this step."""


class Schedule:
    def __init__(self, graph: Graph, band_bytes: int, most_rows: int | None = None) -> None:
        self.graph = graph
        goals = [*(reduction.feature_map for reduction in graph.reductions), graph.output]
        self.kept = {
            feature_map
            for feature_map in graph.feature_maps
            if (feature_map.costly or graph.readers[feature_map] > 1)
            and not isinstance(feature_map, Input)
        } | set(goals)
        """Feature maps whose rows are computed once and stored. Others are computed when read."""
        self.held: set[FeatureMap] = set()
        """Kept feature maps that may go to 16 bits or to disk. At first these are the ones that
        outlive the pass that makes them, and so are stored whole."""
        self.steps: list[Step] = []

        self._done = dict.fromkeys(self.kept, 0)
        self._pass_of: dict[FeatureMap, FeatureMap] = {}
        # For each kept feature map, the first row that each of its readers still needs.
        self._needed: dict[FeatureMap, dict[FeatureMap, int]] = defaultdict(dict)
        self._rows: dict[FeatureMap, int] = {}
        self.workspace_bytes = 0
        for feature_map in self.kept:
            for source, _ in self._sources(feature_map, 0, feature_map.height):
                self._needed[source][feature_map] = 0
            row_bytes = self._largest(feature_map) // feature_map.height + 1
            rows = min(band_bytes // row_bytes, most_rows or band_bytes)
            rows = min(rows, feature_map.height + 2 * feature_map.step)
            self._rows[feature_map] = max(1, rows // feature_map.step) * feature_map.step
            workspace = (
                _WORKSPACE_BANDS * row_bytes * min(self._rows[feature_map], feature_map.height)
            )
            self.workspace_bytes = max(self.workspace_bytes, workspace)
        self._depth = {node: index for index, node in enumerate(graph.feature_maps)}
        self._ahead = self._running_ahead()
        for goal in goals:
            self._finish(goal)

    def peak_bytes(self) -> tuple[int, dict[FeatureMap, int]]:
        """Returns, for fp32, the most that passing rows and workspace take. Also returns, for
        each held feature map, the most that all held ones take during its life.
        """
        bands: dict[FeatureMap, deque[Span]] = defaultdict(deque)
        alive: set[FeatureMap] = set()
        used, passing_peak, held_peaks = {True: 0, False: 0}, 0, dict.fromkeys(self.held, 0)
        for step in self.steps:
            bands[step.feature_map].append((step.top, step.bottom))
            used[step.feature_map in self.held] += (
                step.bottom - step.top
            ) * step.feature_map.row_bytes
            passing_peak = max(passing_peak, used[False])
            if step.feature_map in self.held:
                alive.add(step.feature_map)
                for feature_map in alive:
                    held_peaks[feature_map] = max(held_peaks[feature_map], used[True])
            for feature_map, row in step.frees:
                while bands[feature_map] and bands[feature_map][0][1] <= row:
                    top, bottom = bands[feature_map].popleft()
                    used[feature_map in self.held] -= (bottom - top) * feature_map.row_bytes
                if row == feature_map.height:
                    alive.discard(feature_map)
        return passing_peak + self.workspace_bytes, held_peaks

    def waiting_bytes(self) -> dict[FeatureMap, int]:
        """The most that each feature map takes whose rows wait long, as a skip connection's do.

        Smaller bands do not shorten that wait.
        """
        first, waiting = dict.fromkeys(self.kept, 0), dict[FeatureMap, int]()
        for step in self.steps:
            node, rows = step.feature_map, step.bottom - first[step.feature_map]
            if rows > _WAITING_BANDS * self._rows[node] and node not in self.held:
                waiting[node] = max(waiting.get(node, 0), rows * node.row_bytes)
            first.update(step.frees)
        return waiting

    def _running_ahead(self) -> dict[FeatureMap, int]:
        """The rows to make at once where small layers feed far larger ones, as in an upscaler."""
        shares: dict[FeatureMap, float] = {}
        for node in filter(self.kept.__contains__, self.graph.feature_maps):
            above = (shares[source] for source, _ in self._sources(node, 0, node.height))
            shares[node] = min([self._rows[node] / node.height, 1, *above])
        return {
            node: math.ceil(shares[node] * node.height / node.step) * node.step
            for node, readers in self._needed.items()
            if node.costly and all(shares[node] >= 2 * shares[reader] for reader in readers)
        }

    def _finish(self, goal: FeatureMap) -> None:
        wanted = [(goal, goal.height)]
        while wanted:
            feature_map, until = wanted[-1]
            top = self._done[feature_map]
            if top >= until:
                wanted.pop()
                continue
            step = feature_map.step
            start = top - (top - feature_map.phase) % step
            # The odd rows come first. Left to the end, they would pull a few rows through every
            # layer above, once for each layer.
            rows = (-((start - until) // step) * step - 1) % self._rows[feature_map] + 1
            if feature_map in self._ahead:
                rows = min(self._rows[feature_map], self._ahead[feature_map])
            bottom = min(start + rows, feature_map.height)
            sources = list(self._sources(feature_map, top, bottom))
            lacking = [(source, end) for source, (_, end) in sources if self._done[source] < end]
            if lacking:
                # The deepest first, since it pulls the others further than this step would.
                wanted.append(max(lacking, key=lambda entry: self._depth[entry[0]]))
                continue
            self._pass_of.setdefault(feature_map, goal)
            self.held.update(s for s, _ in sources if self._pass_of[s] is not goal)
            self._done[feature_map] = bottom
            self.steps.append(
                Step(feature_map, top, bottom, self._frees(feature_map, bottom, sources))
            )

    def _frees(
        self, reader: FeatureMap, bottom: int, sources: list[tuple[FeatureMap, Span]]
    ) -> tuple[tuple[FeatureMap, int], ...]:
        first = {
            feature_map: feature_map.height
            for feature_map in (reader, *(source for source, _ in sources))
        }
        if bottom < reader.height:
            for source, (top, _) in self._sources(reader, bottom, reader.height):
                first[source] = min(first[source], top)
        for source, _ in sources:
            self._needed[source][reader] = first[source]
        return tuple((p, min(self._needed[p].values(), default=p.height)) for p in first)

    def _sources(
        self, feature_map: FeatureMap, top: int, bottom: int
    ) -> Iterator[tuple[FeatureMap, Span]]:
        """The rows of kept feature maps that these rows are computed from."""
        for source, span in zip(feature_map.inputs, feature_map.needs(top, bottom), strict=True):
            if source in self.kept:
                yield source, span
            else:
                yield from self._sources(source, *span)

    def _largest(self, feature_map: FeatureMap) -> int:
        """The size of the largest feature map that computing this one touches."""
        sizes = (
            source.row_bytes * source.height if source in self.kept else self._largest(source)
            for source in feature_map.inputs
        )
        return max([feature_map.work_bytes * feature_map.height, *sizes])
