"""A kernel as one call of `convolve`: maybe a convolution, and the layers round it."""

from __future__ import annotations

import ctypes
from array import array
from itertools import accumulate
from typing import Any

from torch import Tensor

from ...compiler.graph import Op
from ...compiler.kernel import Kernel, Load
from ...compiler.symbols import Sizes
from ..interface import Launch, Span, Stage, Values, Window
from . import methods, prologue
from .epilogue import Epilogue
from .launcher import Launcher, Rows
from .structs import C, reserve


class FusedKernel:
    """All that is the same for every size: the weights, the instructions and the scratch memory."""

    def __init__(self, launcher: Launcher, kernel: Kernel) -> None:
        self.launcher, self.kernel, conv, pitch = launcher, kernel, kernel.core, launcher.pitch
        self.is_measured = Op.MOMENTS in kernel.reductions
        epilogue = Epilogue(launcher, kernel)
        self.loads, self.sources = epilogue.loads, [load.source for load in epilogue.loads]

        job = self.job = C.Fused(out_pitch=pitch(kernel.result.channels))
        job.source_count, job.convolved_count = len(self.loads), len(kernel.prologue)
        reserve(job, 2 * max(pitch(load.channels) for load in self.loads))  # for blending
        places = list(accumulate((load.channels for load in kernel.prologue), initial=0))
        job.reads_in_place = not any(place % launcher.lanes for place in places[:-1])
        slack = 0 if job.reads_in_place else launcher.lanes
        packed, pixels = methods.choose(launcher, job, conv, slack)
        self.widest = max([job.out_pitch, *epilogue.widths])

        sources = (self._source(load, epilogue) for load in self.loads)
        self.source_table = (C.Source * job.source_count)(*sources)
        for source, place in zip(self.source_table, places, strict=False):
            source.place = place
        steps = epilogue.assemble(job, pixels)
        instructions = (C.Instruction * len(steps))(*steps)
        job.program, job.instruction_count = ctypes.addressof(instructions), len(steps)
        fixed = (each.data_ptr() if isinstance(each, Tensor) else 0 for each in epilogue.vectors)
        self.addresses = array("q", fixed)
        self.varying = [
            pair for pair in enumerate(epilogue.vectors) if not isinstance(pair[1], Tensor)
        ]
        self._kept = packed, epilogue, instructions
        """What the job points at."""

    def at(self, sizes: Sizes) -> Stage:
        return _FusedStage(self, sizes)

    def _source(self, load: Load, epilogue: Epilogue) -> Any:
        pitch, spread, channels = self.launcher.pitch, load.spread, load.channels
        source = C.Source(pitch(load.source.channels), pitch(channels), vectors=-1, spread=spread)
        source.spread_floats = load.source.channels // spread
        source.blend = bool(load.resize and load.resize["mode"] == "bilinear")
        if load.is_prepared:
            source.vectors, _ = epilogue.scale_and_shift(load.coefficients, channels)
            epilogue.vector(1.0 if load.slope is None else load.slope, channels)
        return source


class _FusedStage(Stage):
    measures = True

    def __init__(self, fused: FusedKernel, sizes: Sizes) -> None:
        super().__init__(fused.kernel, sizes(fused.kernel.result.shape), fused.sources)
        job = self._job = C.Fused.from_buffer_copy(fused.job)
        # A norm's sums follow the tasks, and must not change with the number of threads.
        threads = 2 if fused.is_measured else fused.launcher.threads
        self.step = methods.divide(job, *self.shape[1:], fused.widest, threads)
        self._fused, template = fused, fused.source_table
        self._sources = type(template).from_buffer_copy(template)
        self._tables, self._needs = list[Any](), dict[Span, list[Span]]()
        for load, source in zip(fused.loads, self._sources, strict=True):
            down, across = [prologue.table(load, axis, sizes, source.pitch) for axis in (0, 1)]
            source.row_taps, source.row_tap_count = down.address, down.length
            source.column_taps, source.column_tap_count = across.address, across.length
            self._tables.append((down, across))
        job.sources = ctypes.addressof(self._sources)

    def needs(self, top: int, bottom: int) -> list[Span]:
        if (rows := (top, bottom)) not in self._needs:
            job, loads = self._job, zip(self._fused.loads, self._tables, strict=True)
            under = top * job.stride_y, (bottom - 1) * job.stride_y + methods.reach_of(job)
            self._needs[rows] = [
                down.needs(*(under if index < job.convolved_count else rows), load.spread)
                for index, (load, (down, _)) in enumerate(loads)
            ]
        return self._needs[rows]

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        fused, job, rows = self._fused, C.Fused.from_buffer_copy(self._job), Rows(windows)
        addresses, launcher = fused.addresses[:], fused.launcher
        job.windows, job.vectors = rows.address, addresses.buffer_info()[0]
        job.out, job.top, job.height = band.data_ptr(), top, band.shape[2]
        job.task_count = methods.task_count(job)
        sums = fused.is_measured and job.task_count * (C.SUMS_HEADER + 3 * job.out_pitch)

        def run(values: Values, _: object = (self, rows, band)) -> None:
            vectors = []  # they must live until the call is done
            for index, (node, form) in fused.varying:  # type: ignore[misc]
                vectors.append(form(values[node]))
                addresses[index] = vectors[-1].data_ptr()
            launcher.run("convolve", job, values.is_tiny, sums)
            if sums:
                moments = values[fused.kernel.result]
                launcher.library.merge_sums(job, moments.count, moments.table)
                moments.count += job.height * job.width

        return run
