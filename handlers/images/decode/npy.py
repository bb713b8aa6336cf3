"""Reads NumPy arrays and .npy files. Nothing here can unpickle."""

from __future__ import annotations

import ast
import math
import re
from typing import Any

import numpy as np

from ...errors import BadRequest, UnsupportedMedia
from ..picture import Pixels
from . import levels
from .raster import Admit, CutShort, Damaged, Raster

_MAX_HEADER_BYTES = 4096
# Arithmetic leaves floats a hair outside their range. This is a quarter of an 8-bit level.
_SLACK = 1e-3


def read(data: bytes, admit: Admit) -> Raster:
    samples = _channels_last(view(data))
    admit(samples.shape[1], samples.shape[0])
    return Raster.interleaved(_to_levels(samples))


def unwrap_file(data: bytes) -> bytes:
    """The file that `np.save(np.array(file_bytes))` wrapped, or else `data` itself."""
    array = view(data)
    # `item()` would strip the trailing NULs, with which many image files end.
    return array.tobytes() if holds_file(array) else data


def holds_file(array: Pixels) -> bool:
    return array.dtype.kind == "S" and array.size == 1


def to_raster(array: Pixels) -> Raster:
    return Raster.interleaved(_to_levels(_channels_last(array)))


def view(data: bytes) -> Pixels:
    start = 10 if data[6:7] == b"\x01" else 12
    end = start + int.from_bytes(data[8:start], "little")
    if end > len(data):
        raise CutShort
    if end > _MAX_HEADER_BYTES:
        raise Damaged("its header is too long")
    try:
        header: dict[str, Any] = ast.literal_eval(data[start:end].decode("latin-1"))
        code, shape, fortran = header["descr"], header["shape"], header["fortran_order"]
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise Damaged("its header is invalid") from None
    if not isinstance(code, str) or not re.fullmatch(r"[<>|=]?[biufS]\d+", code):
        raise _not_numbers()
    dtype, count = np.dtype(code), math.prod(shape)
    if count * dtype.itemsize > len(data) - end:
        raise Damaged("it is cut short: its header promises more data than follows")
    return np.frombuffer(data, dtype, count, end).reshape(shape, order="F" if fortran else "C")


def _not_numbers() -> UnsupportedMedia:
    return UnsupportedMedia(
        "The array holds objects, text or records, not pixels. "
        "Send numbers, such as `np.asarray(image.convert('RGB'))`."
    )


def _channels_last(array: Pixels) -> Pixels:
    if array.dtype.kind not in "biuf":
        raise _not_numbers()
    samples = array[0] if array.ndim == 4 and len(array) == 1 else array
    if samples.size and samples.ndim == 2:
        return samples[..., None]
    if samples.size and samples.ndim == 3:
        if samples.shape[2] <= 4:
            return samples
        if samples.shape[0] <= 4:
            return samples.transpose(1, 2, 0)
    raise BadRequest(
        f"The array has shape {array.shape}, which is not one image. "
        "Send HxW, HxWxC or CxHxW, with 1 to 4 channels and at least one pixel."
    )


def _to_levels(samples: Pixels) -> Pixels:
    """A copy as uint8 or uint16."""
    kind = samples.dtype.kind
    if kind == "u" and samples.itemsize <= 2:
        return samples.astype(f"u{samples.itemsize}", order="C")
    if kind == "b":
        return np.where(samples, np.uint8(255), np.uint8(0))
    low, high = float(samples.min()), float(samples.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise BadRequest("The array holds NaN or infinity. Replace them, as `np.nan_to_num` does.")
    found = f"The array holds {samples.dtype.name} values from {low:.6g} to {high:.6g}."
    if kind != "f":
        if low < 0 or high > 255:
            raise BadRequest(f"{found} Send integers in 0..255, or uint16 for 0..65535.")
        return samples.astype(np.uint8, order="C")
    white = 1 if high < 2 else 255
    if low < -_SLACK * white or high > (1 + _SLACK) * white:
        raise BadRequest(f"{found} Scale or clip floats to 0..1 or 0..255, or send uint8.")
    return levels.scaled(samples, 0, white, np.uint8)
