"""Writes PNG. Blocks of rows are filtered and deflated independently, then joined."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable, Iterable
from functools import partial

from ..decode.raster import row_blocks
from ..picture import Metadata, Picture, Pixels
from . import deflate, paeth
from .rows import blocks, channels, interleaved, mapped

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY_SHARE = 0.9
"""A block counts as grey if more of its last row is."""
_COLOUR_TYPES = {3: 2, 4: 6}
_MIN_BLOCKS_A_THREAD = 4
_INCH = 0.0254


def write(picture: Picture, threads: int = 1, pause: Callable[[], None] = lambda: None) -> bytes:
    """`pause` is called after each block of rows, and may raise."""
    spans = blocks(picture)
    threads = min(threads, len(spans) // _MIN_BLOCKS_A_THREAD)
    return file_of(picture, mapped(partial(compressed, picture), spans, threads, pause))


def write_plane(
    levels: Pixels,
    chunks: list[tuple[bytes, bytes]],
    kept: Metadata | None,
    threads: int,
    pause: Callable[[], None],
) -> bytes:
    """H×W greys or, if one of the further `chunks` is a palette, indices."""
    has_palette = b"PLTE" in dict(chunks)

    def piece(rows: slice) -> deflate.Piece:
        samples = levels[max(rows.start - 1, 0) : rows.stop, :, None]
        stored = samples.astype(samples.dtype.newbyteorder(">"), order="C").view("u1")
        return deflate.piece(paeth.filtered(stored, rows.start > 0), repeats=has_palette)

    pieces = mapped(piece, list(row_blocks(*levels.shape)), threads, pause)
    return _file(levels, 3 if has_palette else 0, chunks, kept, pieces)


def compressed(picture: Picture, rows: slice) -> deflate.Piece:
    # Filters predict from the row above, so that row comes too.
    samples = interleaved(picture, slice(max(rows.start - 1, 0), rows.stop))
    stored = samples.astype(samples.dtype.newbyteorder(">"), copy=False).view("u1")
    is_grey = bool((samples[-1, :, 0] == samples[-1, :, 1]).mean() > GREY_SHARE)
    return deflate.piece(paeth.filtered(stored, has_row_above=rows.start > 0), repeats=is_grey)


def chunk(name: bytes, body: bytes) -> bytes:
    return b"".join(_parts(name, body))


def _parts(name: bytes, body: bytes | memoryview) -> list[bytes | memoryview]:
    checksum = deflate.crc32(body, zlib.crc32(name))
    return [struct.pack(">I4s", len(body), name), body, struct.pack(">I", checksum)]


def file_of(picture: Picture, pieces: Iterable[deflate.Piece]) -> bytes:
    """It reads none of the picture's pixels."""
    return _file(picture.rgb, _COLOUR_TYPES[channels(picture)], [], picture.metadata, pieces)


def _file(
    samples: Pixels,
    kind: int,
    chunks: list[tuple[bytes, bytes]],
    kept: Metadata | None,
    pieces: Iterable[deflate.Piece],
) -> bytes:
    file = io.BytesIO()

    def put(name: bytes, body: bytes | memoryview) -> None:
        file.writelines(_parts(name, body))

    file.write(SIGNATURE)
    height, width = samples.shape[:2]
    put(b"IHDR", struct.pack(">IIBB3x", width, height, 8 * samples.itemsize, kind))
    for name, body in chunks:
        put(name, body)
    if kept:
        if kept.dpi:
            put(b"pHYs", struct.pack(">IIB", *(round(dots / _INCH) for dots in kept.dpi), 1))
        if kept.exif:
            put(b"eXIf", kept.exif.removeprefix(b"Exif\0\0"))
        if kept.xmp:
            put(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + kept.xmp)
    for part in deflate.stream(pieces):
        put(b"IDAT", part)
    put(b"IEND", b"")
    return file.getvalue()
