"""A feature map that one kernel call computes: maybe a convolution, and the layers round it."""

from __future__ import annotations

import ctypes
from array import array
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..graph.filters import Conv
from ..graph.nodes import Constant, FeatureMap, RunningMoments, Span, Values, Window
from . import methods
from .engine import Engine, Launch, Windows
from .job import SUMS_HEADER, Instruction, Job, Method, Source
from .program import Program
from .reading import Reader, Reading


@dataclass(eq=False, repr=False)
class Fused(FeatureMap):
    engine: Engine
    conv: Conv | None
    """The convolution that sees more than one pixel, which comes first."""
    layers: list[FeatureMap]
    """Those that see one pixel at a time."""
    measured: bool = False
    """Whether a norm will ask for its moments."""
    _needs: dict[Span, list[Span]] = field(default_factory=dict)
    _unmeasured: dict[int, Launch] = field(default_factory=dict)

    @property
    def costly(self) -> bool:  # type: ignore[override]
        return bool(self.convolutions)

    @property
    def convolutions(self) -> list[Conv]:
        return [node for node in (self.conv, *self.layers) if isinstance(node, Conv)]

    @property
    def row_bytes(self) -> int:
        return 4 * self.engine.kernels.pitch(self.shape[0]) * self.shape[2]

    def prepare(self, reader: Reader, result: FeatureMap) -> None:
        """Finds its inputs, and fills in its job as far as that is the same for every band."""
        engine, conv, pitch = self.engine, self.conv, self.engine.kernels.pitch
        convolved = reader.read(conv.inputs[0]) if conv else []
        if conv and any(conv.padding):
            down, across = conv.padding
            convolved = [part.padded(across, across, down, down, "constant") for part in convolved]
        program = Program(engine, reader.read, list(convolved))
        program.compile(conv, self.layers, result)
        self._readings = program.readings
        self.inputs = [reading.stored for reading in self._readings]

        job = self._job = Job(width=self.shape[2], out_pitch=pitch(self.shape[0]))
        job.source_count, job.convolved_count = len(self._readings), len(convolved)
        job.reserve(2 * max(pitch(reading.channels) for reading in self._readings))  # for blending
        places = np.cumsum([0] + [part.channels for part in convolved]).tolist()
        self._kept: list[object] = [program.steps]
        """What the job points at."""
        if conv:
            job.reads_in_place = not any(place % engine.kernels.lanes for place in places[:-1])
            slack = 0 if job.reads_in_place else engine.kernels.lanes
            self._kept += methods.with_convolution(engine, job, conv, slack)
        else:
            # A norm's sums follow the tasks, and must not change with the number of threads.
            threads = 2 if self.measured else engine.kernels.threads
            widest = max([job.out_pitch, *program.widths])
            methods.without_convolution(job, self.height, widest, threads)
        self.step = job.tile if job.method == Method.WINOGRAD else job.task_rows

        sources = (Source * job.source_count)(*(self._source(r, program) for r in self._readings))
        for source, place in zip(sources, places, strict=False):
            source.place = place
        steps = program.assemble(job)
        instructions = (Instruction * len(steps))(*steps)
        job.sources, job.program = ctypes.addressof(sources), ctypes.addressof(instructions)
        job.instruction_count, vectors = len(steps), program.vectors
        self._kept += [sources, instructions, vectors]
        known = (each.value.data_ptr() if isinstance(each, Constant) else 0 for each in vectors)
        self._addresses = array("q", known)
        self._varying = [pair for pair in enumerate(vectors) if not isinstance(pair[1], Constant)]
        self.summaries = [vector for _, vector in self._varying]

    def needs(self, top: int, bottom: int) -> list[Span]:
        if (top, bottom) not in self._needs:
            self._needs[top, bottom] = self._spans(top, bottom)
        return self._needs[top, bottom]

    def _spans(self, top: int, bottom: int) -> list[Span]:
        stride, reach = (self.conv.stride[0], self.conv.reach) if self.conv else (1, 1)
        under, convolved = (top * stride, (bottom - 1) * stride + reach), self._job.convolved_count
        return [
            reading.needs(*(under if index < convolved else (top, bottom)))
            for index, reading in enumerate(self._readings)
        ]

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        """Prepares the call that fills `band` with the rows from `top` on."""
        job, rows = Job.from_buffer_copy(self._job), Windows(self.engine, windows)
        addresses = self._addresses[:]
        job.windows, job.vectors = rows.address, addresses.buffer_info()[0]
        job.out, job.top, job.height = band.data_ptr(), top, band.shape[2]
        job.task_count = methods.task_count(job, job.height)
        sums = job.task_count * (SUMS_HEADER + 3 * job.out_pitch) if self.measured else 0
        return Launch("convolve", job, (self, rows, band), self._varying, addresses, sums)

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        band = self.engine.empty_band(self.shape[0], bottom - top, self.shape[2])
        launch = self.launch(windows, top, band)
        launch.run(self.engine, values)
        if self.measured:
            self._unmeasured[band.data_ptr()] = launch
        return band

    def measure(self, band: Tensor, moments: RunningMoments) -> None:
        self.merge_sums(self._unmeasured.pop(band.data_ptr()), moments)

    def merge_sums(self, launch: Launch, moments: RunningMoments) -> None:
        """Adds what the tasks of this launch summed up when it ran just now."""
        seen, channels = ctypes.c_int64(moments.count), ctypes.c_int64(self.shape[0])
        table = ctypes.byref(ctypes.c_double.from_buffer(moments.table.data))
        self.engine.kernels.function("merge_sums")(ctypes.byref(launch.job), seen, channels, table)
        moments.count += launch.job.height * launch.job.width

    def _source(self, reading: Reading, program: Program) -> Source:
        pitch, spread, channels = self.engine.kernels.pitch, reading.spread, reading.channels
        source = Source(pitch(reading.stored.shape[0]), pitch(channels), vectors=-1, spread=spread)
        each = reading.stored.shape[0] // spread**2
        source.spread_floats, source.blend = spread * each, reading.blends
        rows = reading.rows.for_kernel(lambda y: y)
        columns = reading.columns.for_kernel(
            lambda x: x // spread * source.pitch + x % spread * each + reading.first
        )
        source.row_taps, source.column_taps = rows.ctypes.data, columns.ctypes.data
        source.row_tap_count, source.column_tap_count = len(rows), len(columns)
        self._kept += [rows, columns]
        if reading.is_prepared:
            coefficients = reading.coefficients or Constant((1.0, 0.0))
            source.vectors = program.vector(coefficients, channels, 0)
            program.vector(coefficients, channels, 1)
            program.vector(Constant(1.0 if reading.slope is None else reading.slope), channels)
        return source
