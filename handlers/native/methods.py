"""Picks how a convolution is computed, and divides a layer's work into tasks."""

from __future__ import annotations

import torch
from torch import Tensor

from ..graph.filters import Conv
from . import weights
from .engine import Engine
from .job import BLOCK, PIXELS, Job, Method, pieces
from .winograd import TILINGS, Tiling

_LEAST_WINOGRAD_DEPTH = 72
"""With fewer multiplications for each output, the transforms cost more than they save."""
_TILE_FLOATS = 100_000
"""Transformed tiles in one task: about what a core's own cache holds."""
_PATCH_FLOATS = 32_000
_BATCH_PIXELS = 48
_LEAST_TASKS = 8


def is_supported(conv: Conv) -> bool:
    depthwise = conv.groups == conv.shape[0] == conv.inputs[0].shape[0]
    return conv.weight.dtype == torch.float32 and (conv.groups == 1 or depthwise)


def is_per_pixel(conv: Conv) -> bool:
    return (conv.weight.shape[2:], conv.stride, conv.padding, conv.groups) == _PER_PIXEL


_PER_PIXEL = (1, 1), (1, 1), (0, 0), 1


def tiling_for(conv: Conv) -> Tiling | None:
    _, channels, rows, columns = conv.weight.shape
    plain = rows == columns and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    return TILINGS.get(rows) if plain and channels * rows**2 >= _LEAST_WINOGRAD_DEPTH else None


def task_count(job: Job, rows: int) -> int:
    if job.method == Method.WINOGRAD:
        return pieces(pieces(rows, job.tile) * pieces(job.width, job.tile), job.task_columns)
    return pieces(rows, job.task_rows) * pieces(job.width, job.task_columns)


def without_convolution(job: Job, height: int, widest: int, threads: int) -> None:
    """`widest` is the most floats that a pixel has anywhere in the program."""
    job.kernel_rows = job.kernel_columns = job.stride_y = job.stride_x = 1
    job.batch_columns = _share(job.width, _BATCH_PIXELS, PIXELS)
    # Narrow maps have heavy layers and few pixels. Their rows are shared out as evenly as can be.
    fitting = range(max(1, 3 * _BATCH_PIXELS // 2 // job.width), 0, -1)
    job.batch_rows = min(
        fitting,
        key=lambda rows: pieces(pieces(height, rows), threads) * (rows * job.width + PIXELS),
    )
    batches = pieces(job.width, job.batch_columns) * pieces(height, job.batch_rows)
    most = min(_PATCH_FLOATS // 2 // widest // job.batch_columns, batches // _LEAST_TASKS)
    job.task_rows = job.batch_rows
    job.task_columns = _share(job.width, max(1, most) * job.batch_columns, job.batch_columns)


def with_convolution(engine: Engine, job: Job, conv: Conv, slack: int) -> list[object]:
    """Returns what the job points at. A patch's pixels get `slack` floats beyond their own."""
    job.pitch = engine.kernels.pitch(conv.inputs[0].shape[0])
    job.patch_pitch = spread(job.pitch + slack)
    job.kernel_rows, job.kernel_columns = conv.weight.shape[2:]
    job.stride_y, job.stride_x = conv.stride
    job.dilation_y, job.dilation_x = conv.dilation
    if not (tiling := tiling_for(conv)):
        return [_rectangles(engine, job, conv)]
    job.transform = tiling.coefficients.data_ptr()
    return [_winograd(engine, job, conv, tiling)]


def _winograd(engine: Engine, job: Job, conv: Conv, tiling: Tiling) -> weights.Packed:
    levels, points = (
        tiling.suits_levels and weights.in_levels(engine, conv.weight),
        tiling.points**2,
    )
    element = weights.elements(conv.weight, levels)
    job.method, job.points, job.tile = Method.WINOGRAD, tiling.points, tiling.tile
    job.batch_rows = job.batch_columns = tiling.tile
    job.block_stride = (points + 1) * BLOCK
    # An odd number of blocks spreads the tiles over the cache's sets.
    blocks = pieces(max(len(element) if levels else job.pitch, conv.shape[0]), BLOCK) | 1
    job.tile_stride = blocks * job.block_stride
    job.task_columns = PIXELS * min(max(_TILE_FLOATS // job.tile_stride // PIXELS, 2), 4)
    job.patch_columns = tiling.points
    job.patch_at = job.reserve(tiling.points * job.patch_columns * job.patch_pitch)
    job.half_way_at = job.reserve(points * job.pitch)
    job.tiles_at = job.reserve(job.task_columns * job.tile_stride)
    if levels:
        job.points_at = job.reserve(points * job.patch_pitch)
        job.steps_at = job.reserve(job.task_columns * points)

    def arrange(weight: Tensor) -> Tensor:
        return tiling.transform_weights(weight)[:, None]

    offsets = element // BLOCK * job.block_stride + element % BLOCK
    packed = weights.pack(engine, conv, tiling, arrange, offsets, levels)
    job.matrix = packed.matrix
    return packed


def _rectangles(engine: Engine, job: Job, conv: Conv) -> weights.Packed:
    dense, levels = conv.groups == 1, weights.in_levels(engine, conv.weight)
    job.method = Method.DIRECT if dense else Method.DEPTHWISE
    job.task_rows = 1 if job.kernel_rows == 1 else _share(conv.height, 6, 1)
    patch_rows = (job.task_rows - 1) * job.stride_y + conv.reach
    # In whole blocks of pixels, so that no kernel reads beyond the patch.
    columns = _PATCH_FLOATS // (patch_rows * job.stride_x * job.patch_pitch)
    columns = min(max(columns, _BATCH_PIXELS if job.kernel_rows == 1 else 12), 96)
    job.task_columns = _share(job.width, columns, PIXELS)
    job.batch_columns = _share(job.task_columns, _BATCH_PIXELS, PIXELS)
    job.batch_rows = _share(job.task_rows, _BATCH_PIXELS // job.batch_columns, 1)
    reach = (job.kernel_columns - 1) * job.dilation_x + 1
    job.patch_columns = (job.task_columns - 1) * job.stride_x + reach
    job.patch_at = job.reserve(patch_rows * job.patch_columns * job.patch_pitch)
    job.steps_at = job.reserve(job.patch_columns)

    rows = torch.arange(job.kernel_rows) * job.dilation_y * job.patch_columns
    taps = (rows[:, None] + torch.arange(job.kernel_columns) * job.dilation_x) * job.patch_pitch
    offsets = taps[..., None] + weights.elements(conv.weight, levels)
    panel = None if dense else engine.kernels.lanes
    packed = weights.pack(engine, conv, panel, weights.by_taps, offsets, levels, panel)
    job.matrix = packed.matrix
    return packed


def spread(pitch: int) -> int:
    """Pixels a power of two apart would all compete for the same few cache sets."""
    return pitch + BLOCK if pitch % 64 == 0 else pitch


def _share(length: int, most: int, unit: int) -> int:
    """The size of equal shares of about `most` at the most, in whole units."""
    return unit * pieces(pieces(length, pieces(length, most)), unit)
