"""Runs a graph band by band within a memory budget, with the result of a whole-image run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.machine import usable_cores
from ..core.smoothing import Smoothing
from .breaks import Resumed
from .nodes import (
    Constant,
    Derived,
    Eager,
    FeatureMap,
    Graph,
    Input,
    Moments,
    Node,
    RunningMoments,
    Summary,
    Whole,
    Window,
)
from .packer import Packer
from .schedule import Schedule
from .store import Allowance, RowStore

_CPU_BAND_BYTES = 16 * 2**20
"""Large enough to hide Python and keep all cores busy, small enough to stay near the cache."""
_BYTES_A_CORE = 4 * 2**20
_GPU_BAND_BYTES = 4 * 2**30
"""Well under 2³¹ elements, which some operators refuse."""
_SMALLEST_BAND_BYTES = 2**16


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    held_bytes: int
    """The memory that held feature maps may take."""
    narrowed: frozenset[FeatureMap] = frozenset()


def plan_bands(graph: Graph, budget: int, on_cpu: bool = True) -> Plan:
    """On a GPU, the largest bands that fit are the fastest."""
    # By cores, not threads: a norm's sums follow the bands, and must not change with the threads.
    best = max(_CPU_BAND_BYTES, usable_cores() * _BYTES_A_CORE) if on_cpu else _GPU_BAND_BYTES
    sizes = [usual := min(budget // 24, best)]
    while sizes[-1] > _SMALLEST_BAND_BYTES:
        sizes.append(sizes[-1] // 2)
    # A norm's input leaves the cache anyway, so there fewer calls win.
    if on_cpu and graph.measured and (larger := min(budget // 24, 2 * best)) > usual:
        sizes.insert(0, larger)
    for band_bytes in sizes:
        schedule = Schedule(graph, band_bytes)
        if sum((waiting := schedule.waiting_bytes()).values()) > budget // 2:
            schedule.held.update(waiting)
        passing, held_peaks = schedule.peak_bytes()
        fits = passing + max(held_peaks.values(), default=0) <= budget
        if fits or (band_bytes <= usual and passing <= budget // 3):
            break
    held_bytes = max(budget - passing, 0)
    narrowed = frozenset(
        feature_map for feature_map, peak in held_peaks.items() if peak > held_bytes
    )
    return Plan(schedule, held_bytes, narrowed)


class BandRun:
    """Iterating gives the output's bands, each with its first row."""

    def __init__(
        self,
        plan: Plan,
        read_input: Callable[[int, int], Tensor],
        packer: Packer,
        on_progress: Callable[[float], None] = lambda _: None,
        smoothing: Smoothing | None = None,
    ) -> None:
        """`on_progress` is given the share of the work that is done, after each band."""
        self._smoothing = smoothing
        self._schedule, self._read_input, self._on_progress = plan.schedule, read_input, on_progress
        self.allowance = Allowance(plan.held_bytes)
        self._stores = {
            feature_map: RowStore(
                packer,
                self.allowance if feature_map in plan.schedule.held else None,
                narrow=feature_map in plan.narrowed,
            )
            for feature_map in plan.schedule.kept
        }
        self._values: dict[Summary, Any] = {}
        graph, self._done = plan.schedule.graph, 0.0
        self._moments = {node: RunningMoments(node.shape[0]) for node in graph.measured}
        self._wholes: dict[FeatureMap, list[Tensor]] = {
            each.feature_map: [] for each in graph.reductions if isinstance(each, Whole)
        }
        self._unread = graph.readers.copy() if self._wholes else Counter[Node]()
        """Counted only where there are graph breaks, whose values are too large to keep."""

    def __iter__(self) -> Iterator[tuple[int, Tensor]]:
        return filter(None, self.steps())

    def steps(self) -> Iterator[tuple[int, Tensor] | None]:
        """Also yields None after each step."""
        graph = self._schedule.graph
        try:
            for number, step in enumerate(self._schedule.steps, 1):
                feature_map = step.feature_map
                band = self._compute(feature_map, step.top, step.bottom)
                if feature_map in graph.measured:
                    feature_map.measure(band, self._moments[feature_map])
                if feature_map in self._wholes:
                    self._wholes[feature_map].append(band)
                if isinstance(feature_map, Resumed) and step.bottom == feature_map.height:
                    self._drop_what_was_read_by(feature_map)
                if feature_map is graph.output:
                    yield step.top, band
                else:
                    self._stores[feature_map].append(step.top, band)
                del band
                for finished, row in step.frees:
                    self._stores[finished].free_above(row)
                self._done = number / len(self._schedule.steps)
                self._on_progress(self._done)
                yield None
        finally:
            for store in self._stores.values():
                store.close()

    def _compute(self, feature_map: FeatureMap, top: int, bottom: int) -> Tensor:
        if isinstance(feature_map, Input):
            return self._read_input(top, bottom)
        windows = [
            self._stores[source].window(*span)
            if source in self._stores
            else Window(span[0], [self._compute(source, *span)])
            for source, span in zip(feature_map.inputs, feature_map.needs(top, bottom), strict=True)
        ]
        return feature_map.compute(windows, top, bottom, self._value)

    def _value(self, summary: Summary) -> Any:
        if isinstance(summary, Constant):
            return summary.value
        waiting = [summary]  # without recursion, since a graph break may hold most of a network
        while summary not in self._values:
            unknown = (each for each in waiting[-1].summaries if each not in self._values)
            if needed := next(unknown, None):
                waiting.append(needed)
                continue
            node = waiting.pop()
            self._values[node] = self._work_out(node)
            self._drop_what_was_read_by(node)
            if isinstance(node, Eager):
                self._on_progress(self._done)
        return self._values[summary]

    def _work_out(self, summary: Summary) -> Any:
        if isinstance(summary, Derived):
            return summary.function(*(self._values[each] for each in summary.summaries))
        if isinstance(summary, Constant):
            return summary.value
        if isinstance(summary, Whole):
            return Window(0, self._wholes.pop(summary.feature_map)).joined()
        assert isinstance(summary, Moments)
        both = self._moments[summary.feature_map].mean_and_variance()
        if not self._smoothing:
            return both
        return tuple(map(torch.tensor, self._smoothing.blend(torch.stack(both).numpy())))

    def _drop_what_was_read_by(self, reader: Node) -> None:
        for summary in reader.summaries if self._unread else ():
            self._unread[summary] -= 1
            if not self._unread[summary]:
                del self._values[summary]
