"""A kernel at one size, which runs in the way that the tuner has chosen."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...compiler.graph import Op
from ...compiler.kernel import Kernel
from ...compiler.symbols import Sizes
from ...devices.gpu import Function
from ..interface import Launch, Span, Stage, Values, Window
from ..reference.target import TorchStage
from .attention import CORES
from .source import Job, pitch
from .tuner import Tuner
from .ways import Way


@dataclass
class Layer:
    """All that is the same for every size."""

    kernel: Kernel
    ways: Sequence[Way]
    tuner: Tuner
    copy: Callable[[Tensor, Tensor], Tensor]
    chosen: Way | None = None

    def __post_init__(self) -> None:
        self.tuner.prepare(self.ways)
        self.measures = Op.MOMENTS in self.kernel.reductions and self.kernel.result.op not in CORES

    def __call__(self, job: Job) -> None:
        result = self.kernel.result
        if not self.chosen:
            earlier = job.values.pop(result, None)  # trials add to the moments too
            self.chosen = self.tuner.choose(self.kernel, self.ways, job, _InTorch(self))
            job.values.pop(result, None)
            job.values.update({result: earlier} if earlier else {})
        self.chosen(job)
        if self.measures and not isinstance(self.chosen, _InTorch):
            job.values[result].count += job.band.shape[0] * job.band.shape[1]


class _InTorch(Way):
    """What a way is compared with, and what is left if none works."""

    label = key = "torch"

    def __init__(self, layer: Layer) -> None:
        self._kernel, self._copy, self._measures = layer.kernel, layer.copy, layer.measures

    @property
    def functions(self) -> list[Function]:
        return []

    def __call__(self, job: Job) -> None:
        stage, result = TorchStage(self._kernel, job.sizes, self._copy), self._kernel.result
        windows = [
            Window(job.windows[each][0], [_as_band(job.windows[each][1], each.channels)])
            for each in stage.sources
        ]
        stage.launch(windows, job.top, band := _as_band(job.band, result.channels))(job.values)
        if self._measures:
            job.values[result].add(band)


class TritonStage(Stage):
    def __init__(self, layer: Layer, sizes: Sizes) -> None:
        kernel = layer.kernel
        super().__init__(kernel, sizes(kernel.result.shape), kernel.sources)
        self._layer, self._sizes, self._tables = layer, sizes, dict[Hashable, Tensor]()
        self.measures = layer.measures
        if kernel.result.op is Op.ATTENTION:
            self.step, self.phase = kernel.result["groups"].grid(self.shape[1])

    @cached_property
    def _in_torch(self) -> TorchStage:
        return TorchStage(self.kernel, self._sizes)

    def needs(self, top: int, bottom: int) -> list[Span]:
        spans = dict(zip(self._in_torch.sources, self._in_torch.needs(top, bottom), strict=True))
        return [spans[source] for source in self.sources]

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        def run(values: Values) -> None:
            rows = dict(zip(self.sources, map(_in_one_piece, windows), strict=True))
            self._layer(Job(self._sizes, rows, top, with_padding(band), values, self._tables))

        return run


def with_padding(band: Tensor) -> Tensor:
    """h×W×pitch, from 1×C×h×W."""
    _, channels, height, width = band.shape
    return band.as_strided((height, width, run := pitch(channels)), (width * run, run, 1))


def _as_band(rows: Tensor, channels: int) -> Tensor:
    return rows[None, ..., :channels].permute(0, 3, 1, 2)


def _in_one_piece(window: Window) -> tuple[int, Tensor]:
    first, *others = map(with_padding, window.pieces)
    return window.top, torch.cat([first, *others]) if others else first
