"""The target that needs nothing but torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ...compiler.graph import Node
from ...compiler.kernel import Kernel
from ...compiler.symbols import Sizes
from ..cuda_operators import operators_for
from ..interface import KernelTarget, Launch, Span, Stage, Values, Window
from .operators import operator_for


class TorchTarget(KernelTarget):
    name = "torch"
    devices = ("cpu", "cuda", "mps")

    def compile(self, kernel: Kernel) -> Callable[[Sizes], Stage]:
        return partial(TorchStage, kernel)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), operators_for(self.network.device):
            yield


class TorchStage(Stage):
    def __init__(
        self, kernel: Kernel, sizes: Sizes, copy: Callable[[Tensor, Tensor], object] = Tensor.copy_
    ) -> None:
        self._copy = copy
        self._layers = layers = {node: operator_for(node, sizes) for node in kernel.nodes}
        self._reads = Counter(source for node in layers for source in node.maps)
        sources = [node for node in self._reads if node not in layers]
        super().__init__(kernel, sizes(kernel.result.shape), sources)
        if kernel.core in layers:
            self.step, self.phase = layers[kernel.core].grid
        self.work_bytes = max(layer.work_bytes for layer in layers.values()) // self.shape[1]

    def needs(self, top: int, bottom: int) -> list[Span]:
        spans = self._spans(top, bottom)
        return [spans[source] for source in self.sources]

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        spans = self._spans(top, top + band.shape[2])
        firsts = {node: span[0] for node, span in spans.items()}
        firsts |= {node: each.top for node, each in zip(self.sources, windows, strict=True)}

        def run(values: Values) -> None:
            stored = zip(self.sources, windows, strict=True)
            rows = {node: each.joined().to(node.dtype) for node, each in stored}
            unread = self._reads.copy()
            for node, layer in self._layers.items():
                needs = iter(layer.needs(*spans[node]))
                given: list[Any] = [
                    _within(rows[each], firsts[each], *next(needs)) if each.is_map else values[each]
                    for each in node.inputs
                ]
                rows[node] = layer.compute(*spans[node], *given)
                for source in node.maps:
                    unread[source] -= 1
                    if not unread[source]:
                        del rows[source]
            self._copy(band, rows[self.kernel.result])

        return run

    def _spans(self, top: int, bottom: int) -> dict[Node, Span]:
        """The rows of each node that any of its readers needs."""
        spans = {self.kernel.result: (top, bottom)}
        for node, layer in reversed(self._layers.items()):
            for source, (first, end) in zip(node.maps, layer.needs(*spans[node]), strict=True):
                others = spans.get(source, (first, end))
                spans[source] = min(first, others[0]), max(end, others[1])
        return spans


def _within(rows: Tensor, first: int, top: int, bottom: int) -> Tensor:
    return rows if bottom - top == rows.shape[2] else rows[:, :, top - first : bottom - first]
