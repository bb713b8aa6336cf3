"""Max pooling as one call of pooling.h."""

from __future__ import annotations

from torch import Tensor

from ...compiler.kernel import Kernel
from ...compiler.symbols import Sizes
from ..geometry import pooling_extents
from ..interface import Launch, Span, Stage, Window
from .launcher import Launcher, Rows
from .structs import C


class PoolingStage(Stage):
    def __init__(self, launcher: Launcher, kernel: Kernel, sizes: Sizes) -> None:
        super().__init__(kernel, sizes(kernel.result.shape), kernel.sources)
        self._launcher = launcher
        self._rows, self._columns = (pooling_extents(kernel.result, i, sizes) for i in (0, 1))

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [(int(self._rows[top, 0]), int(self._rows[bottom - 1, 1]))]

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        rows, (load,), launcher = Rows(windows), self.kernel.prologue, self._launcher
        job = C.Pooling(rows.address, launcher.pitch(load.source.channels), load.first)
        job.rows, job.columns = self._rows[top:].ctypes.data, self._columns.ctypes.data
        job.out, job.out_pitch = band.data_ptr(), launcher.pitch(self.shape[0])
        job.height, job.width = band.shape[2:]

        def run(*_: object, kept: object = (self, rows, band)) -> None:
            launcher.library.run("pool", job, launcher.team())

        return run
