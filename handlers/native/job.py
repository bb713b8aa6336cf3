"""The structures of job.h."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

import numpy as np

TAP = np.dtype([("first", np.int32), ("second", np.int32), ("weight", np.float32)])
BLOCK = 16
PIXELS = 6
SUMS_HEADER = 16


class Method(enum.IntEnum):
    NO_CONVOLUTION, DIRECT, DEPTHWISE, WINOGRAD = range(4)


class Place(enum.IntEnum):
    REGISTER, VECTOR, SOURCE, OUTPUT = range(4)


class Operation(enum.IntEnum):
    LOAD, COPY, AFFINE, AFFINE_RECTIFY, AFFINE_ADD, RECTIFY = range(6)
    ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM = range(6, 12)
    SIGMOID, SILU, MISH, TANH, GELU, EXP, SQRT, RECIPROCAL, ABS = range(12, 21)
    MEAN, MEAN_SQUARE, NORMALISE, MULTIPLY = range(21, 25)


def _fields(names: str, **structures: type[ctypes.Structure]) -> list[tuple[str, Any]]:
    """A star marks a pointer. What is not one of the `structures` is a 64-bit integer."""
    return [
        (name[1:], ctypes.c_void_p)
        if name[0] == "*"
        else (name, structures.get(name, ctypes.c_int64))
        for name in names.split()
    ]


class Source(ctypes.Structure):
    _fields_ = _fields("""
        pitch floats place vectors *row_taps *column_taps row_tap_count column_tap_count blend
        spread spread_floats
    """)


class Matrix(ctypes.Structure):
    _fields_ = _fields("*weights *steps *bias *offsets depth channels pitch")


class Operand(ctypes.Structure):
    _fields_ = _fields("place index offset stride")


class Instruction(ctypes.Structure):
    _fields_ = _fields(
        "operation channels spreads to a b c d matrix",
        **dict.fromkeys(["to", *"abcd"], Operand),
        matrix=Matrix,
    )


class Job(ctypes.Structure):
    _fields_ = _fields(
        """
        *sources *windows *vectors source_count method convolved_count pitch
        kernel_rows kernel_columns stride_y stride_x dilation_y dilation_x matrix
        *transform points tile block_stride tile_stride reads_in_place slope convolved
        *program instruction_count product_blocks *out top height width out_pitch *partials
        task_rows task_columns task_count batch_rows batch_columns
        patch_columns patch_pitch patch_at tiles_at half_way_at points_at steps_at
        *scratch scratch_floats
        """,
        matrix=Matrix,
        convolved=Operand,
    )

    def reserve(self, floats: int) -> int:
        """Returns where these floats begin in each thread's scratch memory."""
        start: int = self.scratch_floats
        # One block more, for what is read or written in whole vectors.
        self.scratch_floats += (pieces(floats, BLOCK) + 1) * BLOCK
        return start


class AttentionJob(ctypes.Structure):
    _fields_ = _fields("""
        *windows *pitches *firsts *pixels pixel_count run by_channel normalises is_linear
        *tops *lefts top_count left_count head_count *kinds *scales *bias *least_norm
        *out top height width out_pitch task_heads task_queries batch_queries
        *scratch scratch_floats
    """)


class Tokens(ctypes.Structure):
    _fields_ = _fields("*first item_stride head_stride stride depth_stride count depth")


class TensorAttentionJob(ctypes.Structure):
    _fields_ = _fields(
        """
        queries keys values bias *scale *out item_count head_count task_queries batch_queries
        *scratch scratch_floats
        """,
        **dict.fromkeys(["queries", "keys", "values", "bias"], Tokens),
    )


class PoolingJob(ctypes.Structure):
    _fields_ = _fields("*window pitch first *rows *columns *out height width out_pitch")


class Packing(ctypes.Structure):
    _fields_ = _fields("*wide *narrow pixels pitch *centre *step block_pixels first_pixel")


class PixelsJob(ctypes.Structure):
    _fields_ = _fields("""
        *values rows columns pitch factor low high
        *target target_rows target_columns bytes not_finite
    """)


def team_for(job: ctypes.Structure, threads: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * (16 * (1 + threads)))(ctypes.addressof(job), threads)


def pieces(length: int, piece: int) -> int:
    return -(-length // piece)
