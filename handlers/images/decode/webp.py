"""Reads WebP, and the first frame of an animated one."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator

from PIL import WebPImagePlugin

from . import orientation, pillow
from .raster import Admit, CutShort, Damaged, Raster, check_limit

MOST_CHUNKS = 50_000


def read(data: bytes, admit: Admit) -> Raster:
    if 8 + int.from_bytes(data[4:8], "little") > len(data):
        raise CutShort
    # libwebp allocates the canvas while it opens the file, so the size is found first.
    width, height = _canvas(data)
    turn = orientation.from_exif(survey(data))
    admit(*orientation.upright_size(width, height, turn))
    with pillow.allowing(width * height):
        image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    raster = pillow.to_raster(image)
    raster.orientation, raster.frames = turn, image.n_frames
    return raster


def survey(data: bytes) -> bytes:
    """Counts the chunks, and returns the EXIF block."""
    found = [body for name, body in chunks(data) if name == b"EXIF" and len(body)]
    return bytes(found[0]) if found else b""


def chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position, end, count = 12, 8 + int.from_bytes(data[4:8], "little"), 0
    view = memoryview(data)
    while position + 8 <= end:
        check_limit(count := count + 1, MOST_CHUNKS, "chunks")
        name, size = struct.unpack_from("<4sI", data, position)
        yield name, view[position + 8 : position + 8 + size]
        position += 8 + size + size % 2


def _canvas(data: bytes) -> tuple[int, int]:
    kind = data[12:16]
    if kind == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if kind == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return width & 0x3FFF, height & 0x3FFF
    raise Damaged("it has no header")
