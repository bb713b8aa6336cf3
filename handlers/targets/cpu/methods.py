"""Picks how a convolution is computed, and divides a layer's work into tasks."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...compiler.graph import Node
from . import weights
from .launcher import Launcher
from .structs import C, pieces, reserve
from .winograd import TILINGS, Tiling

_LEAST_WINOGRAD_DEPTH = 72
"""With fewer multiplications for each output, the transforms cost more than they save."""
_SMALL_SIDE, _WIDE = 12, 256
"""Winograd's weights are seven times as large. So few tiles do not pay for reading them."""
_TILE_FLOATS = 100_000
"""Transformed tiles in one task: about what a core's own cache holds."""
_PATCH_FLOATS = 32_000
_BATCH_PIXELS, _NARROW_BATCH_PIXELS, _TASK_ROWS = 48, 96, 6
_LEAST_TASKS = 8


def tiling_for(conv: Node) -> Tiling | None:
    _, channels, rows, columns = conv["weight"].shape
    plain = rows == columns and conv["stride"] == conv["dilation"] == (1, 1) and conv["groups"] == 1
    if not plain or channels * rows**2 < _LEAST_WINOGRAD_DEPTH:
        return None
    is_small = all(isinstance(side, int) and side <= _SMALL_SIDE for side in conv.shape[1:])
    return None if is_small and channels >= _WIDE else TILINGS.get(rows)


def choose(
    launcher: Launcher, job: Any, conv: Node | None, slack: int
) -> tuple[weights.Packed | None, int]:
    """Returns the weights, and the most pixels in a batch. A patch's get `slack` more floats."""
    if not conv:
        job.kernel_rows = job.kernel_columns = job.stride_y = job.stride_x = 1
        return None, _NARROW_BATCH_PIXELS
    job.pitch = launcher.pitch(conv.inputs[0].channels)
    job.patch_pitch = spread(job.pitch + slack)
    job.kernel_rows, job.kernel_columns = conv["weight"].shape[2:]
    job.stride_y, job.stride_x = conv["stride"]
    job.dilation_y, job.dilation_x = conv["dilation"]
    if not (tiling := tiling_for(conv)):
        return _rectangles(launcher, job, conv), _BATCH_PIXELS
    job.transform = tiling.coefficients.data_ptr()
    return _winograd(launcher, job, conv, tiling), tiling.tile**2


def divide(job: Any, height: int, width: int, widest: int, threads: int) -> int:
    """Sets the tasks for a size, and returns their rows. A pixel has at most `widest` floats."""
    job.width = width
    if job.method == C.Method.WINOGRAD:
        each = pieces(pieces(height, job.tile) * pieces(width, job.tile), threads)
        job.task_columns = min(job.task_columns, C.PIXELS * pieces(each, C.PIXELS))
        return int(job.tile)
    if job.method == C.Method.NO_CONVOLUTION:
        tasks = _pixel_tasks(height, width, widest, threads)
    else:
        tasks = _patch_tasks(height, width, job.task_rows, job.task_columns)
    job.task_rows, job.task_columns, job.batch_rows, job.batch_columns = tasks
    return tasks[0]


def task_count(job: Any) -> int:
    if job.method == C.Method.WINOGRAD:
        return pieces(pieces(job.height, job.tile) * pieces(job.width, job.tile), job.task_columns)
    return pieces(job.height, job.task_rows) * pieces(job.width, job.task_columns)


def reach_of(job: Any) -> int:
    return int((job.kernel_rows - 1) * job.dilation_y + 1)


@lru_cache(64)
def _pixel_tasks(height: int, width: int, widest: int, threads: int) -> tuple[int, ...]:
    columns = _share(width, _BATCH_PIXELS, C.PIXELS)
    # Narrow maps have heavy layers and few pixels. Their rows are shared out as evenly as can be.
    rows = min(
        range(max(1, _NARROW_BATCH_PIXELS // width), 0, -1),
        key=lambda rows: pieces(pieces(height, rows), threads) * (rows * width + C.PIXELS),
    )
    batches = pieces(width, columns) * pieces(height, rows)
    most = min(_PATCH_FLOATS // 2 // widest // columns, batches // _LEAST_TASKS)
    return rows, _share(width, max(1, most) * columns, columns), rows, columns


@lru_cache(64)
def _patch_tasks(height: int, width: int, most_rows: int, most_columns: int) -> tuple[int, ...]:
    # In whole blocks of pixels, so that no kernel reads beyond the patch.
    rows, columns = _share(height, most_rows, 1), _share(width, most_columns, C.PIXELS)
    across = _share(columns, _BATCH_PIXELS, C.PIXELS)
    return rows, columns, _share(rows, _BATCH_PIXELS // across, 1), across


def _winograd(launcher: Launcher, job: Any, conv: Node, tiling: Tiling) -> weights.Packed:
    levels, points = (
        tiling.suits_levels and weights.in_levels(launcher, conv["weight"]),
        tiling.points**2,
    )
    element = weights.elements(conv["weight"], levels)
    job.method, job.points, job.tile = C.Method.WINOGRAD, tiling.points, tiling.tile
    job.batch_rows = job.batch_columns = tiling.tile
    job.block_stride = (points + 1) * C.BLOCK
    # An odd number of blocks spreads the tiles over the cache's sets.
    blocks = pieces(max(len(element) if levels else job.pitch, conv.shape[0]), C.BLOCK) | 1
    job.tile_stride = blocks * job.block_stride
    job.task_columns = C.PIXELS * min(max(_TILE_FLOATS // job.tile_stride // C.PIXELS, 2), 4)
    job.patch_columns = tiling.points
    job.patch_at = reserve(job, tiling.points * job.patch_columns * job.patch_pitch)
    job.half_way_at = reserve(job, points * job.pitch)
    job.tiles_at = reserve(job, job.task_columns * job.tile_stride)
    if levels:
        job.points_at = reserve(job, points * job.patch_pitch)
        job.steps_at = reserve(job, job.task_columns * points)

    def arrange(weight: Tensor) -> Tensor:
        return tiling.transform_weights(weight)[:, None]

    offsets = element // C.BLOCK * job.block_stride + element % C.BLOCK
    packed = weights.pack(launcher, conv, tiling, arrange, offsets, levels)
    job.matrix = packed.matrix
    return packed


def _rectangles(launcher: Launcher, job: Any, conv: Node) -> weights.Packed:
    dense, levels = conv["groups"] == 1, weights.in_levels(launcher, conv["weight"])
    job.method = C.Method.DIRECT if dense else C.Method.DEPTHWISE
    job.task_rows = 1 if job.kernel_rows == 1 else _TASK_ROWS  # the most, as are the columns
    patch_rows = (job.task_rows - 1) * job.stride_y + reach_of(job)
    columns = _PATCH_FLOATS // (patch_rows * job.stride_x * job.patch_pitch)
    job.task_columns = min(max(columns, _BATCH_PIXELS if job.kernel_rows == 1 else 12), 96)
    reach = (job.kernel_columns - 1) * job.dilation_x + 1
    job.patch_columns = (pieces(job.task_columns, C.PIXELS) * C.PIXELS - 1) * job.stride_x + reach
    job.patch_at = reserve(job, patch_rows * job.patch_columns * job.patch_pitch)
    job.steps_at = reserve(job, job.patch_columns)

    rows = torch.arange(job.kernel_rows) * job.dilation_y * job.patch_columns
    taps = (rows[:, None] + torch.arange(job.kernel_columns) * job.dilation_x) * job.patch_pitch
    offsets = taps[..., None] + weights.elements(conv["weight"], levels)
    panel = None if dense else launcher.lanes
    packed = weights.pack(launcher, conv, panel, weights.by_taps, offsets, levels, panel)
    job.matrix = packed.matrix
    return packed


def spread(pitch: int) -> int:
    """Pixels a power of two apart would all compete for the same few cache sets."""
    return pitch + C.BLOCK if pitch % 64 == 0 else pitch


def _share(length: int, most: int, unit: int) -> int:
    """The size of equal shares of about `most` at the most, in whole units."""
    return unit * pieces(pieces(length, pieces(length, most)), unit)
