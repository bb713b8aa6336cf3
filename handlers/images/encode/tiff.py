"""Writes TIFF, without loss and at the picture's own depth. Pillow cannot write 16-bit colour."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from ...errors import TooLarge
from ..decode.tiff_tags import Tag
from ..picture import Metadata, Picture
from . import deflate, rows

SHORT, LONG = 3, 4
_DEFLATE, _RGB, _DIFFERENCES, _STRAIGHT_ALPHA, _INCHES = 8, 2, 2, 2, 2
_MOST_BYTES = 2**32 - 2**24
"""Its offsets have 32 bits."""

Tags = dict[int, tuple[int, list[int]]]
"""Each one's type and numbers."""


def page_of(
    picture: Picture, threads: int = 1, pause: Callable[[], None] = lambda: None
) -> tuple[Tags, list[bytes]]:
    """The strips, and every tag but their places."""

    def strip(block: slice) -> bytes:
        samples = rows.interleaved(picture, block)
        steps = np.diff(samples, axis=1, prepend=samples.dtype.type(0))
        little = steps.astype(steps.dtype.newbyteorder("<"), copy=False)
        return b"".join(deflate.stream([deflate.piece(little.view(np.uint8), True)]))

    blocks, channels = rows.blocks(picture), rows.channels(picture)
    strips = list(rows.mapped(strip, blocks, threads, pause))
    tags: Tags = {
        Tag.WIDTH: (LONG, [picture.width]),
        Tag.HEIGHT: (LONG, [picture.height]),
        Tag.BITS: (SHORT, [8 * picture.rgb.itemsize] * channels),
        Tag.COMPRESSION: (SHORT, [_DEFLATE]),
        Tag.PHOTOMETRIC: (SHORT, [_RGB]),
        Tag.SAMPLES: (SHORT, [channels]),
        Tag.ROWS_PER_STRIP: (LONG, [blocks[0].stop]),
        Tag.STRIP_BYTES: (LONG, [len(strip) for strip in strips]),
        Tag.PREDICTOR: (SHORT, [_DIFFERENCES]),
    }
    return tags | ({Tag.EXTRA_SAMPLES: (SHORT, [_STRAIGHT_ALPHA])} if channels == 4 else {}), strips


def write(picture: Picture, threads: int, pause: Callable[[], None]) -> bytes:
    """An EXIF block is a TIFF's head and directory, so Pillow's writer of those serves."""
    (tags, strips), kept = page_of(picture, threads, pause), picture.metadata or Metadata()
    *places, end = accumulate(map(len, strips), initial=0)
    if end > _MOST_BYTES:
        raise TooLarge(f"The result has {end:,} bytes, and a TIFF holds 4 GB. Ask for PNG.")
    directory = Image.Exif()
    directory.load(kept.exif)
    directory.endian = "<"
    directory.update({int(tag): tuple(numbers) for tag, (_, numbers) in tags.items()})
    directory[Base.StripOffsets] = tuple(places)  # Pillow counts these from the directory's end
    if kept.xmp:
        directory[Base.XMLPacket] = kept.xmp
    if kept.dpi:
        directory[Base.XResolution], directory[Base.YResolution] = kept.dpi
        directory[Base.ResolutionUnit] = _INCHES
    return b"".join([directory.tobytes().removeprefix(b"Exif\0\0"), *strips])
