"""The order in which a graph's bands are computed and freed.

Rows are made top to bottom, on demand, and dropped as soon as nothing below needs them. A norm
needs statistics of its whole input, so it ends a pass: that input is finished and held, and the
next pass consumes it. A network without norms is one pass and holds only a few rows a layer.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from ..graph.nodes import Graph, Input, Plane, Span

_WORKSPACE_BANDS = 6
"""Temporaries alive while one band is computed, in multiples of the largest of them."""


@dataclass(frozen=True)
class Step:
    plane: Plane
    top: int
    bottom: int
    frees: tuple[tuple[Plane, int], ...]
    """Planes whose rows above the given one are not needed after this step."""


class Schedule:
    def __init__(self, graph: Graph, band_bytes: int, most_rows: int | None = None) -> None:
        self.graph = graph
        self.kept = {
            plane
            for plane in graph.planes
            if (plane.costly or graph.readers[plane] > 1) and not isinstance(plane, Input)
        } | {graph.output, *(moments.plane for moments in graph.moments)}
        """Planes whose rows are computed once and stored. Others are computed when read."""
        self.held: set[Plane] = set()
        """Kept planes that outlive the pass that makes them, and so are stored whole."""
        self.steps: list[Step] = []

        self._done = dict.fromkeys(self.kept, 0)
        self._pass_of: dict[Plane, Plane] = {}
        # For each kept plane, the first row that each of its readers still needs.
        self._needed: dict[Plane, dict[Plane, int]] = defaultdict(dict)
        self._rows: dict[Plane, int] = {}
        self.workspace_bytes = 0
        for plane in self.kept:
            for source, _ in self._sources(plane, 0, plane.height):
                self._needed[source][plane] = 0
            row_bytes = self._largest(plane) // plane.height + 1
            rows = min(band_bytes // row_bytes, most_rows or plane.height)
            self._rows[plane] = max(1, rows // plane.step) * plane.step
            workspace = _WORKSPACE_BANDS * row_bytes * min(self._rows[plane], plane.height)
            self.workspace_bytes = max(self.workspace_bytes, workspace)
        for goal in [*(moments.plane for moments in graph.moments), graph.output]:
            self._finish(goal)

    def peak_bytes(self) -> tuple[int, dict[Plane, int]]:
        """In fp32: the most that passing rows and workspace take, and for each held plane, the
        most that all held planes take during its life."""
        bands: dict[Plane, deque[Span]] = defaultdict(deque)
        alive: set[Plane] = set()
        used, passing_peak, held_peaks = {True: 0, False: 0}, 0, dict.fromkeys(self.held, 0)
        for step in self.steps:
            bands[step.plane].append((step.top, step.bottom))
            used[step.plane in self.held] += (step.bottom - step.top) * step.plane.row_bytes
            passing_peak = max(passing_peak, used[False])
            if step.plane in self.held:
                alive.add(step.plane)
                for plane in alive:
                    held_peaks[plane] = max(held_peaks[plane], used[True])
            for plane, row in step.frees:
                while bands[plane] and bands[plane][0][1] <= row:
                    top, bottom = bands[plane].popleft()
                    used[plane in self.held] -= (bottom - top) * plane.row_bytes
                if row == plane.height:
                    alive.discard(plane)
        return passing_peak + self.workspace_bytes, held_peaks

    def _finish(self, goal: Plane) -> None:
        wanted = [(goal, goal.height)]
        while wanted:
            plane, until = wanted[-1]
            top = self._done[plane]
            if top >= until:
                wanted.pop()
                continue
            rows = min(self._rows[plane], -((top - until) // plane.step) * plane.step)
            bottom = min(top + rows, plane.height)
            sources = list(self._sources(plane, top, bottom))
            lacking = [(source, end) for source, (_, end) in sources if self._done[source] < end]
            if lacking:
                wanted.append(lacking[0])
                continue
            self._pass_of.setdefault(plane, goal)
            self.held.update(s for s, _ in sources if self._pass_of[s] is not goal)
            self._done[plane] = bottom
            self.steps.append(Step(plane, top, bottom, self._frees(plane, bottom, sources)))

    def _frees(
        self, reader: Plane, bottom: int, sources: list[tuple[Plane, Span]]
    ) -> tuple[tuple[Plane, int], ...]:
        first = {plane: plane.height for plane in (reader, *(source for source, _ in sources))}
        if bottom < reader.height:
            for source, (top, _) in self._sources(reader, bottom, reader.height):
                first[source] = min(first[source], top)
        for source, _ in sources:
            self._needed[source][reader] = first[source]
        return tuple((p, min(self._needed[p].values(), default=p.height)) for p in first)

    def _sources(self, plane: Plane, top: int, bottom: int) -> Iterator[tuple[Plane, Span]]:
        """The rows of kept planes that these rows are computed from."""
        for source, span in zip(plane.inputs, plane.needs(top, bottom), strict=True):
            if source in self.kept:
                yield source, span
            else:
                yield from self._sources(source, *span)

    def _largest(self, plane: Plane) -> int:
        """The size of the largest plane that computing this one touches."""
        sizes = (
            source.row_bytes * source.height if source in self.kept else self._largest(source)
            for source in plane.inputs
        )
        return max([plane.row_bytes * plane.height, *sizes])
