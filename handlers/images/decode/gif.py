"""Reads the first frame of a GIF."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import TypeVar

from PIL import GifImagePlugin

from . import pillow
from .raster import Admit, CutShort, Damaged, Raster, check_limit

MOST_BLOCKS, MOST_SUB_BLOCKS = 50_000, 500_000
"""A block is a frame or an extension. Its data comes in sub-blocks of up to 255 bytes."""

_Bytes = TypeVar("_Bytes", bytes, memoryview)
_EXTENSION, _FRAME, _TRAILER = b"!,;"
GRAPHIC_CONTROL = b"!\xf9\x04"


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
    width, height = struct.unpack_from("<HH", data, 6)
    frames, control, first = 0, b"", b""
    for block in blocks(data):
        if block[0] == _FRAME and (frames := frames + 1) == 1:
            left, top, across, down = struct.unpack_from("<HHHH", first := block, 1)
            width, height = max(width, left + across), max(height, top + down)
        elif not frames and block.startswith(GRAPHIC_CONTROL):
            control = block[:7] + b"\0"
    return width, height, frames, b"".join([data[: header_length(data)], control, first, b";"])


def blocks(data: _Bytes) -> Iterator[_Bytes]:
    """Each frame and extension. Raises `IndexError` if one is cut short."""
    position, count, sub_blocks, has_frame = header_length(data), 0, 0, False
    # Some programs leave the trailer out.
    while not (has_frame and position == len(data)) and (block := data[position]) != _TRAILER:
        start, position = position, position + 1
        if block == _FRAME:
            position, has_frame = position + 9 + _palette_bytes(data[position + 8]), True
        if block in (_FRAME, _EXTENSION):
            position += 1
            while (size := data[position]) and sub_blocks <= MOST_SUB_BLOCKS:
                position += size + 1
                sub_blocks += 1
            position += 1
        check_limit(count := count + 1, MOST_BLOCKS, "blocks")
        check_limit(sub_blocks, MOST_SUB_BLOCKS, "sub-blocks")
        yield data[start:position]


def header_length(data: bytes | memoryview) -> int:
    return 13 + _palette_bytes(data[10])


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
