"""The structures of job.h."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

import numpy as np

TAP = np.dtype([("first", np.int32), ("second", np.int32), ("weight", np.float32)])
BLOCK = 16
SUMS_HEADER = 16
PATCH_TILES = 3


class Method(enum.IntEnum):
    COPY, DIRECT, DEPTHWISE, WINOGRAD = range(4)


class Combine(enum.IntEnum):
    ALONE, ADD, MULTIPLY = range(3)


def _fields(names: str) -> list[tuple[str, Any]]:
    """A star marks a pointer. Everything else is a 64-bit integer."""
    return [
        (name.lstrip("*"), ctypes.c_void_p if name[0] == "*" else ctypes.c_int64)
        for name in names.split()
    ]


class Job(ctypes.Structure):
    _fields_ = _fields("""
        *rows first_row row_count pitch *scale *shift *slope
        *row_taps *column_taps row_tap_count column_tap_count blend
        method kernel_rows kernel_columns stride_y stride_x dilation_y dilation_x
        *weights *offsets depth *transform points tile block_stride
        *out top height width out_pitch *bias *out_slope sigmoid combine *other_rows *partials
        task_rows task_columns task_count patch_columns patch_pitch patch_floats
        *scratch scratch_floats next_task next_thread
    """)


class Packing(ctypes.Structure):
    _fields_ = _fields(
        "*wide *narrow pixels pitch *centre *step block_pixels first_pixel next_task"
    )


class PixelsJob(ctypes.Structure):
    _fields_ = _fields("""
        *values rows columns pitch factor low high
        *target target_rows target_columns bytes not_finite next_task
    """)
