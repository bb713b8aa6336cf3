"""A picture's kernel calls, prepared once and then repeated, as a CUDA graph is.

Each kernel pushes Python out of the CPU's caches. So between two calls, finding memory and filling
in a job take up to a tenth of a run. A replay has done both beforehand.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core.openmp import adapt_to_neighbours, flushing_denormals
from ..core.steps import Steps, within
from ..graph.bands import Plan
from ..graph.nodes import (
    Constant,
    Derived,
    Eager,
    FeatureMap,
    Graph,
    Input,
    Moments,
    RunningMoments,
    Span,
    Summary,
    Whole,
    Window,
)
from ..graph.schedule import Schedule
from ..images.picture import Pixels
from .engine import Engine, Launch, Launched
from .fused import Fused
from .job import pieces

_MOST_FLOATS, _MOST_STEPS, _ALIGNMENT = 2**27, 2048, 1024
_TINY_PIXELS, _TINY_PRODUCTS = 64 * 64, 2**27
_Kernel = Fused | Launched
_Call = tuple[Tensor, list[Window], Launch | None]
"""A band's rows and what it reads. Without a launch, torch computes it."""
Read = Callable[[int, int], Tensor]
"""Gives the picture's rows from a first to an end."""


def replay_of(plan: Plan, engine: Engine) -> Replay | None:
    """None if there is a graph break, or if the bands do not fit in memory as they are."""
    schedule, graph = plan.schedule, plan.schedule.graph
    if len(schedule.steps) > _MOST_STEPS or isinstance(graph.output, Input):
        return None
    if any(isinstance(node, Eager | Whole) for node in graph.nodes):
        return None
    if not all(node.fp32 for node in graph.feature_maps):
        return None
    layout = _Layout(schedule, engine)
    fits = layout.floats <= min(_MOST_FLOATS, plan.held_bytes // 4)
    return Replay(graph, layout, engine) if fits else None


@dataclass(frozen=True, eq=False)
class _Band:
    feature_map: FeatureMap
    top: int
    bottom: int
    place: slice
    reads: list[tuple[Span, list[_Band]]]
    """For each input, the rows that it needs and the bands that hold them."""


class _Layout:
    """Gives each band the first gap that it fits in one block of memory, while it is needed."""

    def __init__(self, schedule: Schedule, engine: Engine) -> None:
        self.bands, self.floats = list[_Band](), 0
        self._kept, self._engine = schedule.kept, engine
        self._alive = defaultdict[FeatureMap, list[_Band]](list)
        self._taken = set[_Band]()
        for step in schedule.steps:
            self._alive[step.feature_map].append(self._add(step.feature_map, step.top, step.bottom))
            for feature_map, row in (*step.frees, (schedule.graph.output, step.bottom)):
                alive = self._alive[feature_map]
                while alive and alive[0].bottom <= row:
                    self._taken.remove(alive.pop(0))

    def _add(self, node: FeatureMap, top: int, bottom: int) -> _Band:
        reads, passing = [], []
        for source, (first, end) in zip(node.inputs, node.needs(top, bottom), strict=True):
            if source in self._kept:
                bands = [b for b in self._alive[source] if b.top < end and b.bottom > first]
            else:
                passing += (bands := [self._add(source, first, end)])
            reads.append(((first, end), bands))
        length = self._engine.band_length(node.shape[0], bottom - top, node.shape[2])
        band = _Band(node, top, bottom, self._gap(pieces(length, _ALIGNMENT) * _ALIGNMENT), reads)
        self._taken.difference_update(passing)
        self._taken.add(band)
        self.bands.append(band)
        return band

    def _gap(self, size: int) -> slice:
        start = 0
        for other in sorted((band.place for band in self._taken), key=lambda place: place.start):
            if other.start - start >= size:
                break
            start = other.stop
        self.floats = max(self.floats, start + size)
        return slice(start, start + size)


class Replay:
    """Its memory comes from the arena for each run, which usually gives it the same address."""

    def __init__(self, graph: Graph, layout: _Layout, engine: Engine) -> None:
        self._graph, self._layout, self._arena = graph, layout, engine.arena
        self._is_tiny = _is_tiny(graph)
        # Other threads would save little on a tiny picture, and then spin while the reply is sent.
        self._engine = engine.on_one_thread if self._is_tiny else engine
        self._recorded: tuple[int, list[_Call]] = 0, []

    def __call__(
        self,
        read: Read,
        shuffle: int,
        value_range: str,
        target: Pixels,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Steps[None]:
        """Writes the result as `Packer.write_pixels` does."""

        def write(top: int, band: Tensor) -> None:
            self._engine.write_pixels(band, shuffle, value_range, target[top * shuffle :])
            if not self._is_tiny:
                adapt_to_neighbours()

        return self.run(read, write, on_progress)

    def run(
        self,
        read: Read,
        take: Callable[[int, Tensor], object],
        on_progress: Callable[[float], None],
    ) -> Steps[None]:
        """`take` gets each band of the output with its first row, and must copy what it keeps."""
        steps = self._steps(read, take, on_progress)
        return steps if self._is_tiny else within(flushing_denormals, steps)

    def _steps(
        self,
        read: Read,
        take: Callable[[int, Tensor], object],
        on_progress: Callable[[float], None],
    ) -> Steps[None]:
        memory, bands = self._arena.empty([self._layout.floats]), self._layout.bands
        address, calls = self._recorded
        if address != memory.data_ptr():
            address, calls = self._recorded = memory.data_ptr(), self._record(memory)
        values = _Values(self._constants)
        for number, (band, (rows, windows, launch)) in enumerate(zip(bands, calls, strict=True), 1):
            node = band.feature_map
            if launch:
                launch.run(self._engine, values.__getitem__)
            elif isinstance(node, Input):
                rows.copy_(read(band.top, band.bottom))
            else:
                rows.copy_(node.compute(windows, band.top, band.bottom, values.__getitem__))
            if launch and isinstance(node, Fused) and node.measured:
                node.merge_sums(launch, values.moments_of(node))
            elif node in self._graph.measured:
                node.measure(rows, values.moments_of(node))
            if node is self._graph.output:
                take(band.top, rows)
            on_progress(number / len(bands))
            yield

    @cached_property
    def _constants(self) -> dict[Summary, Any]:
        return {node: node.value for node in self._graph.nodes if isinstance(node, Constant)}

    def _record(self, memory: Tensor) -> list[_Call]:
        # The calls must not keep the memory from going back to the arena.
        unowned = (ctypes.c_float * len(memory)).from_address(memory.data_ptr())
        memory, calls = torch.frombuffer(unowned, dtype=torch.float32), []

        def rows_of(band: _Band, top: int, bottom: int) -> Tensor:
            top, bottom = max(top, band.top), min(bottom, band.bottom)
            channels, _, width = band.feature_map.shape
            skipped = (top - band.top) * width * self._engine.kernels.pitch(channels)
            place = memory[band.place.start + skipped :]
            return self._engine.as_band(place, channels, bottom - top, width)

        for band in self._layout.bands:
            node, rows = band.feature_map, rows_of(band, band.top, band.bottom)
            windows = [
                Window(span[0], [rows_of(each, *span) for each in holding])
                for span, holding in band.reads
            ]
            launch = node.launch(windows, band.top, rows) if isinstance(node, _Kernel) else None
            calls.append((rows, windows, launch))
        return calls


class _Values(dict[Summary, Any]):
    """One run's summaries. Each is worked out when it is first asked for."""

    def __init__(self, constants: dict[Summary, Any]) -> None:
        super().__init__(constants)
        self._moments: dict[FeatureMap, RunningMoments] = {}

    def moments_of(self, node: FeatureMap) -> RunningMoments:
        if node not in self._moments:
            self._moments[node] = RunningMoments(node.shape[0])
        return self._moments[node]

    def __missing__(self, node: Summary) -> Any:
        if isinstance(node, Derived):
            self[node] = node.function(*[self[each] for each in node.summaries])
        else:
            assert isinstance(node, Moments)
            self[node] = self._moments[node.feature_map].mean_and_variance()
        return self[node]


def _is_tiny(graph: Graph) -> bool:
    fused = [node for node in graph.nodes if isinstance(node, Fused)]
    convolutions = [conv for node in fused for conv in node.convolutions]
    products = sum(conv.weight.numel() * conv.height * conv.shape[2] for conv in convolutions)
    (_, height, width) = next(node.shape for node in graph.nodes if isinstance(node, Input))
    return height * width <= _TINY_PIXELS and products <= _TINY_PRODUCTS
