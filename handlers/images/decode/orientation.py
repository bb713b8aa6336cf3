"""Reads and applies EXIF orientation."""

from __future__ import annotations

import struct
from contextlib import suppress

import numpy as np

from ..picture import Pixels
from .raster import row_blocks

_ORIENTATION_TAG = 274
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


def from_exif(exif: object) -> int:
    """1 to 8."""
    block = exif.removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    value = integer_tag(block, _ORIENTATION_TAG) or 1
    return value if 1 <= value <= 8 else 1


def integer_tag(block: bytes, wanted: int) -> int | None:
    """Only this tag of a TIFF directory is read, so damage elsewhere in it does not matter."""
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error, KeyError):
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        (count,) = struct.unpack_from(f"{order}H", block, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", block, entry)
            if tag == wanted:
                return struct.unpack_from(order + _INTEGER_TYPES[kind], block, entry + 8)[0]
    return None


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if 5 <= orientation <= 8 else (width, height)


def upright(samples: Pixels, orientation: int) -> Pixels:
    """H×W×C samples turned upright, contiguous, and copied only if need be."""
    if 5 <= orientation <= 8:
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    if samples.flags.c_contiguous:
        return samples
    result = np.empty(samples.shape, samples.dtype)
    # NumPy is several times slower when its innermost loop runs over three channels.
    for rows in row_blocks(*samples.shape[:2]):
        for channel in range(samples.shape[2]):
            result[rows, :, channel] = samples[rows, :, channel]
    return result
