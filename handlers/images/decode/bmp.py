"""Reads BMP."""

from __future__ import annotations

import io
import struct

import numpy as np
from PIL import BmpImagePlugin

from ...errors import UnsupportedMedia
from . import levels, pillow
from .raster import Admit, CutShort, Damaged, Raster, check_limit

_FILE_HEADER_BYTES = 14
_V1_HEADER_BYTES, _V3_HEADER_BYTES, _V5_HEADER_BYTES = 40, 56, 124
_MASKS, _MASKS_WITH_ALPHA = 3, 6
_WRAPPED = {4: "JPEG", 5: "PNG"}


def read(data: bytes, admit: Admit) -> Raster:
    header = int.from_bytes(data[_FILE_HEADER_BYTES:18], "little")
    compression = int.from_bytes(data[30:34], "little") if header >= _V1_HEADER_BYTES else 0
    if compression in _WRAPPED:
        raise UnsupportedMedia(
            f"The file is a BMP image with a {_WRAPPED[compression]} inside, as for a printer. "
            "Export it as a plain BMP, or as PNG."
        )
    if compression in (_MASKS, _MASKS_WITH_ALPHA):
        has_alpha = header >= _V3_HEADER_BYTES or compression == _MASKS_WITH_ALPHA
        raster = _read_masked(data, admit, has_alpha)
    else:
        raster = _read_with_pillow(data, admit)
    if header == _V5_HEADER_BYTES and data[70:74] == b"DEBM":
        start, size = struct.unpack_from("<II", data, 126)
        raster.icc = data[_FILE_HEADER_BYTES + start : _FILE_HEADER_BYTES + start + size]
    return raster


def survey(data: bytes) -> BmpImagePlugin.BmpImageFile:
    """Reads the header, and checks that the file's length suits it."""
    image = BmpImagePlugin.BmpImageFile(io.BytesIO(data))
    if image.tile[0][0] == "bmp_rle":
        # Run-length data has no length that the dimensions imply, so the header's is trusted.
        if int.from_bytes(data[2:6], "little") > len(data):
            raise CutShort
        most = 2**20 + 4 * (image.width + 1) * image.height
        check_limit(len(data), most, "bytes for so few pixels")
    return image


def _read_with_pillow(data: bytes, admit: Admit) -> Raster:
    image = survey(data)
    admit(*image.size)
    return pillow.to_raster(image)


def _read_masked(data: bytes, admit: Admit, has_alpha: bool) -> Raster:
    """Each channel has any run of a pixel's bits. Pillow knows only the commonest runs."""
    start, _, width, height, _, bits = struct.unpack_from("<IIiiHH", data, 10)
    masks = [*struct.unpack_from(f"<{3 + has_alpha}I", data, 54)]
    masks = masks if masks[-1] else masks[:3]
    if bits not in (16, 24, 32) or not all(masks):
        raise Damaged("its channel masks are invalid")
    admit(width, abs(height))
    size, stride = bits // 8, (width * bits + 31) // 32 * 4
    if start + stride * (abs(height) - 1) + width * size > len(data):
        raise CutShort
    stored = np.ndarray((abs(height), width, size), np.uint8, data, start, (stride, size, 1))
    stored = np.pad(stored[:: -1 if height > 0 else 1], ((0, 0), (0, 0), (0, 4 - size)))
    is_deep = max(mask.bit_count() for mask in masks) > 8
    channels = [
        levels.scaled(stored.view("<u4") & mask, 0, mask, np.uint16 if is_deep else np.uint8)
        for mask in masks
    ]
    return Raster.interleaved(np.dstack(channels))
