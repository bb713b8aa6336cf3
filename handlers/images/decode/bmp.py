"""Reads BMP."""

from __future__ import annotations

import io
import struct

from PIL import BmpImagePlugin

from . import pillow
from .raster import Admit, CutShort, Raster

_FILE_HEADER_BYTES = 14
_V5_HEADER_BYTES = 124


def read(data: bytes, admit: Admit) -> Raster:
    image = BmpImagePlugin.BmpImageFile(io.BytesIO(data))
    admit(*image.size)
    # Run-length data has no length that the dimensions imply, so the header's is trusted.
    if image.tile[0][0] == "bmp_rle" and int.from_bytes(data[2:6], "little") > len(data):
        raise CutShort
    raster = pillow.to_raster(image)
    if data[_FILE_HEADER_BYTES] == _V5_HEADER_BYTES and data[70:74] == b"DEBM":
        start, size = struct.unpack_from("<II", data, 126)
        raster.icc = data[_FILE_HEADER_BYTES + start : _FILE_HEADER_BYTES + start + size]
    return raster
