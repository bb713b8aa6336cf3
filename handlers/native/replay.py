"""A small picture's kernel calls, prepared once and then repeated, as a CUDA graph is.

Each kernel pushes Python out of the CPU's caches. So between short calls, finding memory and
filling in a job take a good part of the time. A replay has done both beforehand.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from ..core.arena import Arena
from ..core.openmp import adapt_to_neighbours, flushing_denormals
from ..graph.bands import Plan
from ..graph.nodes import (
    Constant,
    Derived,
    FeatureMap,
    Graph,
    Input,
    Moments,
    RunningMoments,
    Summary,
    Window,
)
from ..images.picture import Pixels
from .engine import Engine, Launch
from .fused import Fused
from .job import pieces
from .library import Kernels
from .pooling import FusedPool

_MOST_FLOATS, _ALIGNMENT = 12 * 2**20, 1024
_TINY_PIXELS, _TINY_PRODUCTS = 64 * 64, 2**27


class Replays:
    """Makes an engine's replays. They share one block of memory, so only one can run at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, threading.Lock()
        self.one_thread = Engine(Kernels(engine.kernels.library, 1, engine.kernels.instruction_set))

    @cached_property
    def memory(self) -> Tensor:
        """In an arena of its own, so that only the pages that a replay uses are ever touched."""
        return Arena().empty([_MOST_FLOATS])

    def of(self, plan: Plan) -> Replay | None:
        """None unless kernels make every feature map, each in one band, in the shared memory."""
        schedule, graph = plan.schedule, plan.schedule.graph
        known = Input | Fused | FusedPool | Constant | Derived | Moments
        if len(schedule.steps) > len(schedule.kept) or isinstance(graph.output, Input):
            return None
        if not all(isinstance(node, known) for node in graph.nodes):
            return None
        if not all(isinstance(node, Fused) for node in graph.measured):
            return None
        places = _places(graph, self.engine)
        floats = max(place.stop for place in places.values())
        # The memory stays taken, and a large picture must still find most of its budget.
        if floats > _MOST_FLOATS or 4 * floats > plan.held_bytes // 4:
            return None
        return Replay(graph, places, self)


class Replay:
    def __init__(self, graph: Graph, places: dict[FeatureMap, slice], owner: Replays) -> None:
        self._lock, self._is_tiny = owner.lock, _is_tiny(graph)
        # Other threads would save little on a tiny picture, and then spin while the reply is sent.
        self._engine = owner.one_thread if self._is_tiny else owner.engine
        self._constants = {node: node.value for node in graph.nodes if isinstance(node, Constant)}
        self._steps = [n for n in graph.nodes if not isinstance(n, Input | Constant)]
        self._launches: dict[FeatureMap, Launch] = {}
        bands = {
            node: owner.engine.as_band(owner.memory[place], *node.shape)
            for node, place in places.items()
        }
        for node, band in bands.items():
            if isinstance(node, Fused | FusedPool):
                windows = [Window(0, [bands[source]]) for source in node.inputs]
                self._launches[node] = node.launch(windows, 0, band)
            else:
                self._input = band
        self._output = bands[graph.output]

    def __call__(
        self,
        image: Tensor,
        shuffle: int,
        value_range: str,
        target: Pixels,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> bool:
        """Writes the result as `Packer.write_pixels` does. False if another replay is under way."""
        write = partial(
            self._engine.write_pixels, shuffle=shuffle, value_range=value_range, target=target
        )
        return self.run(image, write, on_progress)

    def run(
        self, image: Tensor, take: Callable[[Tensor], object], on_progress: Callable[[float], None]
    ) -> bool:
        """`take` gets the output, and must copy whatever it keeps of it."""
        if not self._lock.acquire(blocking=False):  # which may be paused in this very thread
            return False
        try:
            with nullcontext() if self._is_tiny else flushing_denormals():
                self._input.copy_(image)
                self._compute(on_progress)
                take(self._output)
        finally:
            self._lock.release()
        if not self._is_tiny:
            adapt_to_neighbours()
        return True

    def _compute(self, on_progress: Callable[[float], None]) -> None:
        values = dict[Summary, Any](self._constants.items())
        for number, node in enumerate(self._steps, 1):
            if isinstance(node, FeatureMap):
                self._launches[node].run(self._engine, values.__getitem__)
                on_progress(number / len(self._steps))
            elif isinstance(node, Derived):
                values[node] = node.function(*[values[each] for each in node.summaries])
            else:
                assert isinstance(node, Moments) and isinstance(node.feature_map, Fused)
                moments = RunningMoments(node.feature_map.shape[0])
                node.feature_map.merge_sums(self._launches[node.feature_map], moments)
                values[node] = moments.mean_and_variance()


def _places(graph: Graph, engine: Engine) -> dict[FeatureMap, slice]:
    """Gives each feature map the first gap that it fits, until its last reader has run."""
    unread = Counter(source for node in graph.feature_maps for source in node.inputs)
    places, taken = dict[FeatureMap, slice](), dict[FeatureMap, slice]()
    for node in graph.feature_maps:
        start, size = 0, pieces(engine.band_length(*node.shape), _ALIGNMENT) * _ALIGNMENT
        for other in sorted(taken.values(), key=lambda place: place.start):
            if other.start - start >= size:
                break
            start = other.stop
        places[node] = taken[node] = slice(start, start + size)
        unread.subtract(node.inputs)
        taken = {each: place for each, place in taken.items() if unread[each]}
    return places


def _is_tiny(graph: Graph) -> bool:
    fused = [node for node in graph.nodes if isinstance(node, Fused)]
    convolutions = [conv for node in fused for conv in node.convolutions]
    products = sum(conv.weight.numel() * conv.height * conv.shape[2] for conv in convolutions)
    (_, height, width) = next(node.shape for node in graph.nodes if isinstance(node, Input))
    return height * width <= _TINY_PIXELS and products <= _TINY_PRODUCTS
