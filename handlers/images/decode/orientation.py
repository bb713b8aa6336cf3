"""Reads and applies EXIF orientation."""

from __future__ import annotations

import struct

import numpy as np

from ..picture import Pixels
from .raster import row_blocks

_ORIENTATION_TAG = 274
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


def from_exif(exif: object) -> int:
    """1 to 8. Only this tag is read, so damage elsewhere in the block does not matter."""
    if not isinstance(exif, bytes):
        return 1
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + _INTEGER_TYPES[kind], exif, entry + 8)
                return value if 1 <= value <= 8 else 1
    except (struct.error, KeyError):
        pass
    return 1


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
