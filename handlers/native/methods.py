"""Picks how a convolution is computed, and lays out its weights and its tasks for that."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.filters import Conv
from .engine import Engine
from .job import BLOCK, PATCH_TILES, Job, Method
from .winograd import TILINGS, Tiling

_LEAST_WINOGRAD_CHANNELS = 8
"""With fewer going in, the transforms cost more than they save."""
_TILE_FLOATS = 100_000
"""Transformed tiles in one task: about what a core's own cache holds."""
_PATCH_FLOATS = 32_000


@dataclass
class Recipe:
    job: Job
    """Filled in as far as it is the same for every band."""
    tensors: list[Tensor]
    """What the job points at."""

    def task_count(self, rows: int) -> int:
        job = self.job
        if job.method == Method.WINOGRAD:
            tiles = _pieces(rows, job.tile) * _pieces(job.width, job.tile)
            return _pieces(tiles, job.task_columns)
        return _pieces(rows, job.task_rows) * _pieces(job.width, job.task_columns)


def is_supported(conv: Conv) -> bool:
    depthwise = conv.groups == conv.shape[0] == conv.inputs[0].shape[0]
    return conv.weight.dtype == torch.float32 and (conv.groups == 1 or depthwise)


def recipe_for(engine: Engine, conv: Conv | None, channels: int, width: int) -> Recipe:
    """`channels` go in, and `width` pixels a row come out."""
    pitch = engine.kernels.pitch(channels)
    job = Job(pitch=pitch, out_pitch=pitch, width=width, patch_pitch=_spread(pitch))
    job.kernel_rows = job.kernel_columns = job.stride_y = job.stride_x = 1
    job.dilation_y = job.dilation_x = 1
    tensors = []
    if conv is None:
        job.method, job.task_rows, job.task_columns = Method.COPY, 1, max(1, _PATCH_FLOATS // pitch)
    else:
        job.out_pitch = engine.kernels.pitch(conv.shape[0])
        job.kernel_rows, job.kernel_columns = conv.weight.shape[2:]
        job.stride_y, job.stride_x = conv.stride
        job.dilation_y, job.dilation_x = conv.dilation
        tiling = tiling_for(conv)
        tensors = _winograd(engine, job, conv, tiling) if tiling else _rectangles(engine, job, conv)
        job.weights, job.offsets = tensors[0].data_ptr(), tensors[1].data_ptr()
        job.depth = len(tensors[1])
    job.scratch_floats += _pieces(2 * pitch, BLOCK) * BLOCK + job.patch_floats
    return Recipe(job, tensors)


def tiling_for(conv: Conv) -> Tiling | None:
    _, channels, rows, columns = conv.weight.shape
    plain = rows == columns and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    return TILINGS.get(rows) if plain and channels >= _LEAST_WINOGRAD_CHANNELS else None


def _winograd(engine: Engine, job: Job, conv: Conv, tiling: Tiling) -> list[Tensor]:
    job.method, job.points, job.tile = Method.WINOGRAD, tiling.points, tiling.tile
    job.block_stride = (tiling.points**2 + 1) * BLOCK
    tile_floats = (_pieces(max(job.pitch, job.out_pitch), BLOCK) | 1) * job.block_stride
    job.task_columns = 6 * min(max(_TILE_FLOATS // tile_floats // 6, 2), 4)
    job.patch_columns = (PATCH_TILES - 1) * tiling.tile + tiling.points
    job.patch_floats = _pieces(tiling.points * job.patch_columns * job.patch_pitch, BLOCK) * BLOCK
    job.scratch_floats = job.task_columns * tile_floats

    weights = engine.packed(
        conv.weight, tiling, lambda: _in_panels(engine, tiling.transform_weights(conv.weight))
    )
    channel = torch.arange(conv.weight.shape[1], dtype=torch.int32)
    coefficients = tiling.coefficients()
    job.transform = coefficients.data_ptr()
    return [weights, channel // BLOCK * job.block_stride + channel % BLOCK, coefficients]


def _rectangles(engine: Engine, job: Job, conv: Conv) -> list[Tensor]:
    dense, weight = conv.groups == 1, conv.weight
    job.method = Method.DIRECT if dense else Method.DEPTHWISE
    job.task_rows = 1 if job.kernel_rows == 1 else 6
    patch_rows = (job.task_rows - 1) * job.stride_y + conv.reach
    # Multiples of 12 are whole blocks for both kinds, so no kernel reads beyond the patch.
    columns = _PATCH_FLOATS // (patch_rows * job.stride_x * job.patch_pitch)
    job.task_columns = 12 * min(max(columns // 12, 4 if job.kernel_rows == 1 else 1), 8)
    reach = (job.kernel_columns - 1) * job.dilation_x + 1
    job.patch_columns = (job.task_columns - 1) * job.stride_x + reach
    job.patch_floats = _pieces(patch_rows * job.patch_columns * job.patch_pitch, BLOCK) * BLOCK

    rows = torch.arange(job.kernel_rows) * job.dilation_y * job.patch_columns
    taps = (rows[:, None] + torch.arange(job.kernel_columns) * job.dilation_x) * job.patch_pitch
    offsets = (taps[..., None] + torch.arange(weight.shape[1])).flatten().int()

    def pack() -> Tensor:
        matrix = weight.permute(2, 3, 1, 0).reshape(1, len(offsets), len(weight))
        return _in_panels(engine, matrix, None if dense else engine.kernels.lanes)

    return [engine.packed(weight, job.method, pack), offsets]


def _in_panels(engine: Engine, matrices: Tensor, panel: int | None = None) -> Tensor:
    """[matrix][depth][channel] to [matrix][panel][depth][channel in panel]."""
    channels = matrices.shape[2]
    matrices = functional.pad(matrices, (0, engine.kernels.pitch(channels) - channels))
    matrices[matrices.abs() < 1e-30] = 0  # denormals are many times slower on some CPUs
    return torch.cat(
        [part.flatten(1) for part in matrices.split(panel or engine.kernels.panel, 2)], 1
    )


def _spread(pitch: int) -> int:
    """Pixels a power of two apart would all compete for the same few cache sets."""
    return pitch + BLOCK if pitch % 64 == 0 else pitch


def _pieces(length: int, piece: int) -> int:
    return -(-length // piece)
