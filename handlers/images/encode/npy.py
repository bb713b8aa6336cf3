"""Writes .npy: H×W×3 or H×W×4, in the picture's type."""

from __future__ import annotations

import io

from numpy.lib.format import write_array_header_1_0

from ..picture import Picture
from .rows import blocks, channels, interleaved


def write(picture: Picture) -> bytes:
    file = io.BytesIO()
    shape = picture.height, picture.width, channels(picture)
    write_array_header_1_0(
        file, {"descr": picture.rgb.dtype.str, "fortran_order": False, "shape": shape}
    )
    for rows in blocks(picture):
        file.write(interleaved(picture, rows).data)
    return file.getvalue()
