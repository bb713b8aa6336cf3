"""Reads the first frame of a GIF."""

from __future__ import annotations

import io
import struct

from PIL import GifImagePlugin

from . import pillow
from .raster import Admit, CutShort, Damaged, Raster, check_limit

MOST_BLOCKS, MOST_SUB_BLOCKS = 50_000, 500_000
"""A block is a frame or an extension. Its data comes in sub-blocks of up to 255 bytes."""

_EXTENSION, _FRAME, _TRAILER = b"!,;"
_GRAPHIC_CONTROL = b"!\xf9\x04"


def read(data: bytes, admit: Admit) -> Raster:
    # Pillow may allocate the canvas while it opens the file, so the size is found first.
    try:
        width, height, frames, still = survey(data)
    except (IndexError, struct.error):
        raise CutShort from None
    if not frames:
        raise Damaged("it has no frame")
    admit(width, height)
    with pillow.allowing(width * height):
        raster = pillow.to_raster(GifImagePlugin.GifImageFile(io.BytesIO(still)))
    raster.frames = frames
    return raster


def survey(data: bytes) -> tuple[int, int, int, bytes]:
    """Width, height, number of frames, and a file with only the first. The canvas grows to hold it.

    Pillow gets no more than that file, because it takes quadratic time over comments.
    """
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    position, frames, blocks, sub_blocks = 13 + _palette_bytes(flags), 0, 0, 0
    header, control, first = data[:position], b"", b""
    # Some programs leave the trailer out.
    while not (frames and position == len(data)) and (block := data[position]) != _TRAILER:
        start, position = position, position + 1
        if block == _FRAME:
            left, top, across, down, flags = struct.unpack_from("<HHHHB", data, position)
            position += 9 + _palette_bytes(flags)
        if block in (_FRAME, _EXTENSION):
            position += 1
            while (size := data[position]) and sub_blocks <= MOST_SUB_BLOCKS:
                position += size + 1
                sub_blocks += 1
            position += 1
        check_limit(blocks := blocks + 1, MOST_BLOCKS, "blocks")
        check_limit(sub_blocks, MOST_SUB_BLOCKS, "sub-blocks")
        if block == _FRAME and (frames := frames + 1) == 1:
            width, height = max(width, left + across), max(height, top + down)
            first = data[start:position]
        elif not frames and data.startswith(_GRAPHIC_CONTROL, start):
            control = data[start : start + 7] + b"\0"
    return width, height, frames, b"".join([header, control, first, b";"])


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
