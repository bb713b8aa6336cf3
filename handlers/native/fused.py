"""A feature map that one kernel call computes, with the layers around its convolution."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..graph.filters import Conv
from ..graph.geometry import Taps, padded_indices
from ..graph.nodes import BandMoments, FeatureMap, Span, Values, Window
from .engine import Engine, row_addresses
from .job import SUMS_HEADER, TAP, Combine, Job, Method
from .methods import Recipe, recipe_for


@dataclass(frozen=True)
class Axis:
    """For each position along an axis, after resizing and padding, where it reads the source."""

    taps: NDArray[np.void]
    zero: NDArray[np.bool_]

    @classmethod
    def plain(cls, length: int) -> Axis:
        return cls.resized(Taps(np.arange(length)[:, None], np.ones((length, 1), np.float32)))

    @classmethod
    def resized(cls, source: Taps) -> Axis:
        taps = np.zeros(len(source.indices), TAP)
        taps["first"], taps["second"] = source.indices[:, 0], source.indices[:, -1]
        taps["weight"] = source.weights[:, -1]
        return cls(taps, np.zeros(len(taps), bool))

    def padded(self, before: int, after: int, mode: str) -> Axis:
        index = padded_indices(len(self.taps), before, after, mode)
        nearest = padded_indices(len(self.taps), before, after, "replicate")
        # Zeros keep the nearest row's taps, so that the rows a band needs never jump back.
        source = np.where(index < 0, nearest, index)
        return Axis(self.taps[source], self.zero[source] | (index < 0))

    def for_kernel(self) -> NDArray[np.void]:
        taps = self.taps.copy()
        taps["first"][self.zero] = -1
        return taps


@dataclass(eq=False, repr=False)
class Fused(FeatureMap):
    """In order, each optional: norm (the one summary), rectifier, resize, padding, convolution,
    rectifier, sigmoid, and a sum or product with the second input."""

    engine: Engine
    rows: Axis
    columns: Axis
    blend: bool
    slope: float | Tensor | None
    conv: Conv | None
    out_slope: float | Tensor | None = None
    sigmoid: bool = False
    combine: Combine = Combine.ALONE
    measured: bool = False
    """Whether a norm will ask for its moments."""
    _moments: dict[int, BandMoments] = field(default_factory=dict)

    @property
    def costly(self) -> bool:  # type: ignore[override]
        return self.conv is not None

    @property
    def row_bytes(self) -> int:
        return 4 * self.engine.kernels.pitch(self.shape[0]) * self.shape[2]

    def needs(self, top: int, bottom: int) -> list[Span]:
        stride, reach = (self.conv.stride[0], self.conv.reach) if self.conv else (1, 1)
        taps = self.rows.taps[top * stride : (bottom - 1) * stride + reach]
        source = int(taps["first"].min()), int(taps["second"].max()) + 1
        return [source, (top, bottom)][: len(self.inputs)]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        engine, recipe = self.engine, self.recipe
        job = Job.from_buffer_copy(recipe.job)
        pieces = [[engine.padded(p[0].permute(1, 2, 0)) for p in w.pieces] for w in windows]
        addresses = [row_addresses(rows) for rows in pieces]
        job.rows, job.other_rows = addresses[0].ctypes.data, addresses[-1].ctypes.data
        job.first_row, job.row_count = windows[0].top, len(addresses[0])
        if self.summaries:
            affine = [_per_channel(part, job.pitch) for part in values(self.summaries[0])]
            job.scale, job.shift = (part.data_ptr() for part in affine)

        band = engine.empty((bottom - top, job.width, self.shape[0]))
        job.out, job.top, job.height = band.data_ptr(), top, bottom - top
        job.task_count = recipe.task_count(job.height)
        job.scratch = engine.scratch(job.scratch_floats)
        if self.measured:
            partials = engine.arena.empty((job.task_count, SUMS_HEADER + 3 * job.out_pitch))
            job.partials = partials.data_ptr()
        engine.kernels.run("convolve", job)
        if self.measured:
            self._moments[job.out] = self._merged(job)
        return band.unsqueeze(0).permute(0, 3, 1, 2)

    def moments_of(self, band: Tensor) -> BandMoments:
        return self._moments.pop(band.data_ptr())

    @cached_property
    def recipe(self) -> Recipe:
        recipe = recipe_for(self.engine, self.conv, self.inputs[0].shape[0], self.shape[2])
        job = recipe.job

        def keep(value: float | Tensor, pitch: int) -> int:
            recipe.tensors.append(_per_channel(value, pitch))
            return recipe.tensors[-1].data_ptr()

        self._taps = self.rows.for_kernel(), self.columns.for_kernel()
        job.row_taps, job.column_taps = (taps.ctypes.data for taps in self._taps)
        job.row_tap_count, job.column_tap_count = map(len, self._taps)
        job.blend, job.sigmoid, job.combine = self.blend, self.sigmoid, self.combine
        if self.summaries or self.slope is not None:
            slope = 1.0 if self.slope is None else self.slope
            job.scale, job.shift, job.slope = (keep(v, job.pitch) for v in (1.0, 0.0, slope))
        if self.out_slope is not None:
            job.out_slope = keep(self.out_slope, job.out_pitch)
        bias = self.conv.bias if self.conv else None
        if bias is not None or job.out_slope or job.sigmoid or job.combine:
            job.bias = keep(0.0 if bias is None else bias, job.out_pitch)
        return recipe

    def settle(self) -> None:
        """Once nothing more will be fused into it."""
        job = self.recipe.job
        self.step = job.tile if job.method == Method.WINOGRAD else job.task_rows

    def _merged(self, job: Job) -> BandMoments:
        merged = np.empty((2, job.out_pitch))
        outputs = (ctypes.c_void_p(row.ctypes.data) for row in merged)
        self.engine.kernels.library.merge_sums(ctypes.byref(job), *outputs)
        mean, squares = torch.from_numpy(merged[:, : self.shape[0]])
        return BandMoments(job.height * job.width, mean, squares.clamp(min=0))


def _per_channel(value: float | Tensor, pitch: int) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() == 1:
        return torch.full((pitch,), float(torch.as_tensor(value).detach()))
    if len(value) == pitch:
        return value.contiguous()
    return torch.cat([value, torch.zeros(pitch - len(value))])
