"""Max pooling as one call of pooling.h."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..graph.filters import MaxPool
from ..graph.nodes import Window
from .engine import Engine, Launch, Launched, Windows
from .job import PoolingJob


@dataclass(eq=False, repr=False)
class FusedPool(Launched, MaxPool):
    engine: Engine
    first: int
    """The first of its input's channels that it pools."""

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        """Prepares the call that fills `band` with the rows from `top` on."""
        rows, pitch = Windows(self.engine, windows), self.engine.kernels.pitch
        job = PoolingJob(rows.address, pitch(self.inputs[0].shape[0]), self.first)
        job.rows, job.columns = self.rows[top:].ctypes.data, self.columns.ctypes.data
        job.out, job.out_pitch = band.data_ptr(), pitch(self.shape[0])
        job.height, job.width = band.shape[2:]
        return Launch("pool", job, (self, rows, band))
