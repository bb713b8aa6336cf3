"""Max pooling as one call of pooling.h."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..graph.filters import MaxPool
from ..graph.nodes import Values, Window
from .engine import Engine, Windows
from .job import PoolingJob


@dataclass(eq=False, repr=False)
class FusedPool(MaxPool):
    engine: Engine
    first: int
    """The first of its input's channels that it pools."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        engine, (channels, _, width) = self.engine, self.shape
        rows, band = Windows(engine, windows), engine.empty_band(channels, bottom - top, width)
        job = PoolingJob(rows.address, engine.kernels.pitch(self.inputs[0].shape[0]), self.first)
        job.rows, job.columns = self.rows[top:].ctypes.data, self.columns.ctypes.data
        job.out, job.height, job.width = band.data_ptr(), bottom - top, width
        job.out_pitch = engine.kernels.pitch(channels)
        engine.kernels.run("pool", job)
        return band
