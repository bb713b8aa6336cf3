"""Writes the kernels that turn a picture's levels into a band, and a band into levels.

The job of either is the H×W×C levels, the h×W×pitch band and the run's values.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.weights import WeightCache
from ..interface import Values
from .source import Source, pieces, pitch, power_of_two
from .tally import note_overflow


class Transfer(NamedTuple):
    levels: Tensor
    band: Tensor
    values: Values


class Levels(Source):
    def __init__(
        self,
        weights: WeightCache,
        pixels: int,
        bounds: tuple[float, float],
        dtype: torch.dtype,
        band_dtype: torch.dtype,
        channels: int,
        shuffle: int | None,
    ) -> None:
        """It reads levels if `shuffle` is None, and otherwise writes them."""
        super().__init__("write_levels" if shuffle else "read_levels", weights)
        (low, high), peak, self._pixels = bounds, torch.iinfo(dtype).max, pixels
        self.tensor("levels", dtype, lambda job: job.levels)
        self.tensor("band", band_dtype, lambda job: job.band)
        self.number("count", lambda job: job.levels.shape[0] * job.levels.shape[1])
        self.write(f"""
            pixel = tl.program_id(0) * {pixels} + tl.arange(0, {pixels})[:, None]
            c = tl.arange(0, {power_of_two(channels if shuffle else pitch(channels))})[None, :]
            levels = LEVELS + pixel.to(tl.int64) * {channels} + c
            is_real = (pixel < count) & (c < {channels})
        """)
        if not shuffle:
            self.write(f"""
                value = tl.load(levels, mask=is_real).to(tl.float32) * {(high - low) / peak!r}
                value = tl.where(is_real, value + {low!r}, 0.0).to(tl.float16)
                is_stored = (pixel < count) & (c < {pitch(channels)})
                tl.store(BAND + pixel.to(tl.int64) * {pitch(channels)} + c, value, mask=is_stored)
            """)
            return
        self.number("columns", lambda job: job.levels.shape[1])
        self.number("width", lambda job: job.band.shape[1])
        n, gain = shuffle, peak / (high - low)
        self.write(f"""
            y, x = pixel // columns, pixel % columns
            place = (y // {n} * width + x // {n}).to(tl.int64) * {pitch(channels * n * n)}
            place += y % {n} * {n} + x % {n}
            value = tl.load(BAND + place + c * {n * n}, mask=is_real, other=0)
            level = tl.maximum(value.to(tl.float32) * {gain!r} + {0.5 - low * gain!r}, 0.0)
            level = tl.minimum(level, {peak}.0).to(tl.int32)
            tl.store(levels, level.to(LEVELS.dtype.element_ty), mask=is_real)
        """)
        note_overflow(self, "value")

    def blocks(self, job: Transfer) -> int:
        return pieces(job.levels.shape[0] * job.levels.shape[1], self._pixels)
