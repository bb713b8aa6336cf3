"""The kernels with their memory: the arena, each thread's scratch, and the packed weights."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arena import Arena
from ..core.traits import RANGES
from ..graph.nodes import Shape, Summary, Values, Window
from ..graph.packer import Narrowed, Packer
from ..images.picture import Pixels
from ..images.tensors import NotFinite
from .job import AttentionJob, Job, Packing, PixelsJob, PoolingJob
from .library import Kernels

_PACKING_BLOCK_FLOATS = 2**15
_MOST_CACHED_WEIGHTS = 4096


class Engine(Packer):
    def __init__(self, kernels: Kernels, uses_levels: bool = False) -> None:
        """With `uses_levels`, matrix products take 16-bit integers wherever that is faster."""
        super().__init__()
        self.kernels, self.uses_levels = kernels, uses_levels
        self.scratch_arena = Arena()
        """Among the bands, what outlives a run would split the gap that the next one needs."""
        self._callers = threading.local()
        self._weights: dict[object, tuple[Tensor, list[Tensor]]] = {}

    @cached_property
    def on_one_thread(self) -> Engine:
        return Engine(Kernels(self.kernels.library, 1, self.kernels.instruction_set))

    def empty_band(
        self, channels: int, height: int, width: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        memory = self.arena.empty([self.band_length(channels, height, width)], dtype)
        return self.as_band(memory, channels, height, width)

    def band_length(self, channels: int, height: int, width: int) -> int:
        """Each pixel is padded to whole vectors, and one more vector follows."""
        return height * width * self.kernels.pitch(channels) + self.kernels.lanes

    def as_band(self, memory: Tensor, channels: int, height: int, width: int) -> Tensor:
        """1×C×h×W, channels last."""
        pitch = self.kernels.pitch(channels)
        strides = height * width * pitch, 1, width * pitch, pitch
        return memory.as_strided((1, channels, height, width), strides)

    def readable(self, band: Tensor) -> Tensor:
        """A band as the kernels read it: itself if it is like an `empty_band`, else a copy."""
        _, channels, height, width = band.shape
        pitch = self.kernels.pitch(channels)
        # What the padding holds reaches no result, but it must be there to be read.
        end = (band.storage_offset() + self.band_length(channels, height, width)) * band.itemsize
        if (
            band.stride()[1:] == (1, width * pitch, pitch)
            and end <= band.untyped_storage().nbytes()
        ):
            return band
        return self.empty_band(channels, height, width, band.dtype).copy_(band)

    def scratch(self, floats: int) -> int:
        """The address of at least this many floats. Each calling thread has its own."""
        own = self._callers
        if getattr(own, "floats", 0) < floats:
            own.memory = self.scratch_arena.empty([floats]).zero_()
            own.floats, own.address = floats, own.memory.data_ptr()
        return int(own.address)

    def derived(
        self, weight: Tensor, kind: object, make: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        """Another form of a weight, made once for all image sizes."""
        key = (weight.data_ptr(), weight.shape, weight.stride(), kind)
        if key not in self._weights:
            # A network that computes its weights on every call would fill this for ever.
            if len(self._weights) >= _MOST_CACHED_WEIGHTS:
                self._weights.clear()
            forms = [self.arena.empty(form.shape, form.dtype).copy_(form) for form in make()]
            self._weights[key] = weight, forms
        return self._weights[key][1]

    def hold(self, band: Tensor) -> Tensor:
        return self.readable(band) if band.dtype in {torch.float32, torch.int16} else band

    def narrow(self, band: Tensor) -> Narrowed:
        job = self._packing(band := self.readable(band))
        levels = self.empty_band(band.shape[1], band.shape[2], band.shape[3], torch.int16)
        scales = torch.empty(2, -(-job.pixels // job.block_pixels), job.pitch)
        job.narrow, job.centre, job.step = (t.data_ptr() for t in (levels, *scales))
        self.kernels.run("narrow", job)
        return levels, scales

    def widen(self, levels: Tensor, scales: Tensor, first_row: int) -> Tensor:
        _, channels, height, width = levels.shape
        levels, band = self.readable(levels), self.empty_band(channels, height, width)
        job = self._packing(band)
        job.narrow, job.centre, job.step = (t.data_ptr() for t in (levels, *scales))
        job.first_pixel = first_row * width
        self.kernels.run("widen", job)
        return band

    def write_pixels(self, band: Tensor, shuffle: int, value_range: str, target: Pixels) -> None:
        band = self.readable(band.float())
        low, high = map(int, RANGES[value_range])
        job = PixelsJob(band.data_ptr(), *band.shape[2:], band.stride(3), shuffle, low, high)
        job.target, job.bytes = target.ctypes.data, target.itemsize
        job.target_rows, job.target_columns = target.shape[:2]
        self.kernels.run("write_pixels", job)
        if job.not_finite:
            raise NotFinite

    def _packing(self, band: Tensor) -> Packing:
        pitch = self.kernels.pitch(band.shape[1])
        return Packing(
            wide=band.data_ptr(),
            pixels=band.shape[2] * band.shape[3],
            pitch=pitch,
            block_pixels=max(128, _PACKING_BLOCK_FLOATS // pitch),
        )


class Launch(NamedTuple):
    """One kernel call, ready to run as often as wanted."""

    kernel: str
    job: Job | AttentionJob | PoolingJob
    kept: object
    """What the job points at."""
    vectors: Sequence[tuple[int, Summary]] = ()
    """Those that depend on the image, each with its place in `addresses`."""
    addresses: array[int] | None = None
    sum_floats: int = 0
    """What its tasks add up for a norm lies in the scratch memory, until the next call."""

    def run(self, engine: Engine, values: Values) -> None:
        job = self.job
        if self.addresses is not None:
            for index, vector in self.vectors:
                self.addresses[index] = values(vector).data_ptr()
        if not isinstance(job, PoolingJob):
            floats = job.scratch_floats * engine.kernels.threads
            job.scratch = engine.scratch(floats + self.sum_floats)
            if self.sum_floats:
                job.partials = job.scratch + 4 * floats
        engine.kernels.run(self.kernel, job)


class Launched:
    """A feature map whose every band is one kernel call."""

    engine: Engine
    shape: Shape

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        raise NotImplementedError

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        band = self.engine.empty_band(self.shape[0], bottom - top, self.shape[2])
        self.launch(windows, top, band).run(self.engine, values)
        return band


class Windows:
    """The addresses of the rows that a kernel reads. They hold as long as this lives."""

    def __init__(self, engine: Engine, windows: Sequence[Window]) -> None:
        self._pieces = [list(map(engine.readable, window.pieces)) for window in windows]
        self._rows, self._table = [array("q") for _ in windows], array("q")
        for window, pieces, rows in zip(windows, self._pieces, self._rows, strict=True):
            for piece in pieces:
                start, down = piece.data_ptr(), 4 * piece.stride(2)
                rows.extend(range(start, start + piece.shape[2] * down, down))
            self._table.extend((rows.buffer_info()[0], window.top, len(rows)))
        self.address = self._table.buffer_info()[0]
