"""Reads the first frame of a GIF."""

from __future__ import annotations

import io
import struct

from PIL import GifImagePlugin

from . import pillow
from .raster import Admit, CutShort, Raster

_EXTENSION, _FRAME, _TRAILER = b"!,;"


def read(data: bytes, admit: Admit) -> Raster:
    # Pillow may allocate the canvas while it opens the file, so the size is found first.
    try:
        width, height, frames = _survey(data)
    except (IndexError, struct.error):
        raise CutShort from None
    admit(width, height)
    with pillow.allowing(width * height):
        image = GifImagePlugin.GifImageFile(io.BytesIO(data))
    if image.size != (width, height):  # Malformed blocks can be read in two ways.
        admit(*image.size)
    raster = pillow.to_raster(image)
    raster.frames = frames
    return raster


def _survey(data: bytes) -> tuple[int, int, int]:
    """Width, height and number of frames. The canvas grows to hold the first frame."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    position, frames = 13 + _palette_bytes(flags), 0
    while (block := data[position]) != _TRAILER:
        position += 1
        if block == _FRAME:
            left, top, across, down, flags = struct.unpack_from("<HHHHB", data, position)
            if not frames:
                width, height = max(width, left + across), max(height, top + down)
            frames += 1
            position += 9 + _palette_bytes(flags)
        elif block != _EXTENSION:
            continue
        position += 1
        while data[position]:
            position += data[position] + 1
        position += 1
    return width, height, frames


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
