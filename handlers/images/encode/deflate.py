"""Builds one zlib stream from independently compressed pieces, with ISA-L when it is there."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..picture import Pixels

isal: Any
try:
    from isal import isal_zlib as isal
except ImportError:
    isal = None

_WIDE_WINDOW, _NARROW_WINDOW = -15, -9  # Negative: no header and no checksum.
_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"
ADLER_MODULUS = 65521


class Piece(NamedTuple):
    deflated: bytes | memoryview
    adler: int
    length: int


def piece(rows: Pixels, repeats: bool) -> Piece:
    """`repeats` says that distant matches are worth seeking, as in grey stored as RGB.

    In a colour photo they are chance, and cost more bits than the bytes that they replace.
    """
    data = rows.reshape(-1).data
    if isal is None:
        strategy = zlib.Z_DEFAULT_STRATEGY if repeats else zlib.Z_RLE
        compressor = zlib.compressobj(1, zlib.DEFLATED, _WIDE_WINDOW, 9, strategy)
        deflated = compressor.compress(data)
    else:
        # Started with no history, ISA-L's output can vary with its memory address. So the first
        # bytes go out as a stored block and become its history.
        start = bytes(data[:8])
        window = _WIDE_WINDOW if repeats else _NARROW_WINDOW
        compressor = isal.compressobj(2, zlib.DEFLATED, window, zdict=start)
        stored = struct.pack("<xHH", len(start), len(start) ^ 0xFFFF) + start
        deflated = stored + compressor.compress(data[len(start) :])
    # A sync flush ends on a byte boundary and leaves the stream open for the next piece.
    deflated += compressor.flush(zlib.Z_SYNC_FLUSH)
    return Piece(deflated, (isal or zlib).adler32(data), len(data))


def inflated(piece: Piece) -> Pixels:
    rows = (isal or zlib).decompressobj(_WIDE_WINDOW).decompress(piece.deflated)
    return np.frombuffer(rows, np.uint8)


def stream(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    header, low, high = _HEADER, 1, 0
    for deflated, adler, length in pieces:
        yield header + deflated if header else deflated
        header = b""
        high = (high + (adler >> 16) + length * (low - 1)) % ADLER_MODULUS
        low = (low + (adler & 0xFFFF) - 1) % ADLER_MODULUS
    yield _LAST_BLOCK + (high << 16 | low).to_bytes(4, "big")


def crc32(data: bytes | memoryview, start: int) -> int:
    return int((isal or zlib).crc32(data, start))
