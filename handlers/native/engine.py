"""The kernels with their memory: the arena, each thread's scratch, and the packed weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.traits import RANGES
from ..graph.packer import Narrowed, Packer
from ..images.picture import Pixels
from ..images.tensors import NotFinite
from .job import Packing, PixelsJob
from .library import Kernels

_PACKING_BLOCK_FLOATS = 2**15
_MOST_CACHED_WEIGHTS = 4096


class Engine(Packer):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self._callers = threading.local()
        self._weights: dict[object, tuple[Tensor, Tensor]] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """h×W×C, with each pixel padded to whole vectors."""
        height, width, channels = shape
        return self.arena.empty((height, width, self.kernels.pitch(channels)), dtype)[
            ..., :channels
        ]

    def padded(self, rows: Tensor) -> Tensor:
        """h×W×C rows as the kernels read them: as they are if they can be, else a copy."""
        height, width, channels = rows.shape
        pitch = self.kernels.pitch(channels)
        # What the padding holds reaches no result, but it must be there to be read.
        end = (rows.storage_offset() + height * width * pitch) * rows.itemsize
        if rows.stride() == (width * pitch, pitch, 1) and end <= rows.untyped_storage().nbytes():
            return rows
        copy = self.arena.empty((height, width, pitch), rows.dtype)
        if pitch > channels:
            copy.zero_()
        return copy[..., :channels].copy_(rows)

    def scratch(self, floats: int) -> int:
        """The address of `floats` floats for each thread. Each calling thread has its own."""
        memory = getattr(self._callers, "scratch", None)
        if memory is None or len(memory) < floats * self.kernels.threads:
            memory = self._callers.scratch = self.arena.empty(
                [floats * self.kernels.threads]
            ).zero_()
        return int(memory.data_ptr())

    def packed(self, weight: Tensor, kind: object, pack: Callable[[], Tensor]) -> Tensor:
        """Packs a weight once for all image sizes."""
        key = (weight.data_ptr(), weight.shape, weight.stride(), kind)
        if key not in self._weights:
            # A network that computes its weights on every call would fill this for ever.
            if len(self._weights) >= _MOST_CACHED_WEIGHTS:
                self._weights.clear()
            packed = pack()
            self._weights[key] = weight, self.arena.empty(packed.shape).copy_(packed)
        return self._weights[key][1]

    def hold(self, rows: Tensor) -> Tensor:
        return self.padded(rows) if rows.dtype in {torch.float32, torch.int16} else rows

    def narrow(self, rows: Tensor) -> Narrowed:
        rows = self.padded(rows)
        job = self._packing(rows)
        levels = self.empty(rows.shape, torch.int16)
        scales = torch.empty(2, -(-job.pixels // job.block_pixels), job.pitch)
        job.narrow, job.centre, job.step = (t.data_ptr() for t in (levels, *scales))
        self.kernels.run("narrow", job)
        return levels, scales

    def widen(self, levels: Tensor, scales: Tensor, first_row: int) -> Tensor:
        levels, rows = self.padded(levels), self.empty(levels.shape)
        job = self._packing(rows)
        job.narrow, job.centre, job.step = (t.data_ptr() for t in (levels, *scales))
        job.first_pixel = first_row * rows.shape[1]
        self.kernels.run("widen", job)
        return rows

    def write_pixels(self, band: Tensor, shuffle: int, value_range: str, target: Pixels) -> None:
        rows = self.padded(band[0].permute(1, 2, 0).float())
        low, high = map(int, RANGES[value_range])
        job = PixelsJob(rows.data_ptr(), *rows.shape[:2], rows.stride(1), shuffle, low, high)
        job.target, job.bytes = target.ctypes.data, target.itemsize
        job.target_rows, job.target_columns = target.shape[:2]
        self.kernels.run("write_pixels", job)
        if job.not_finite:
            raise NotFinite

    def _packing(self, rows: Tensor) -> Packing:
        pitch = self.kernels.pitch(rows.shape[2])
        return Packing(
            wide=rows.data_ptr(),
            pixels=rows.shape[0] * rows.shape[1],
            pitch=pitch,
            block_pixels=max(128, _PACKING_BLOCK_FLOATS // pitch),
        )


def row_addresses(pieces: Sequence[Tensor]) -> NDArray[np.int64]:
    return np.concatenate(
        [piece.data_ptr() + 4 * piece.stride(0) * np.arange(len(piece)) for piece in pieces]
    )
