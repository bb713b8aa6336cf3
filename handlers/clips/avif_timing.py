"""Reads an animated AVIF's delays and its loop count. Pillow tells neither beforehand."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import IO

from .clip import boxes

_REPEATS = 1
"""A flag of the edit list. The track's duration then says for how long."""
_MOST_PLAYS = 2**31 - 1
"""More count as for ever, since no other format could hold their number."""


def read(data: bytes) -> tuple[list[tuple[int, Fraction]], int]:
    """Returns runs of frames, each as its length and its delay, and the number of plays."""
    file = io.BytesIO(data)
    start, _ = next(found(file, 0, len(data), b"moov", b"trak", b"mdia", b"mdhd"))
    (per_second,) = struct.unpack_from(">I", data, start + (20 if data[start] else 12))
    start, end = next(found(file, 0, len(data), *b"moov trak mdia minf stbl stts".split()))
    runs = struct.iter_unpack(">II", data[start + 8 : end])
    delays = [(count, Fraction(ticks, per_second)) for count, ticks in runs]
    for start, _ in found(file, 0, len(data), b"moov", b"trak", b"edts", b"elst"):
        if not data[start + 3] & _REPEATS:
            return delays, 1
        once = int.from_bytes(data[start + 8 : start + (16 if data[start] else 12)], "big")
        start, _ = next(found(file, 0, len(data), b"moov", b"trak", b"tkhd"))
        whole = data[start + 28 : start + 36] if data[start] else data[start + 20 : start + 24]
        plays = -(-int.from_bytes(whole, "big") // once)
        return delays, 0 if set(whole) == {255} or plays > _MOST_PLAYS else plays
    return delays, 0


def found(file: IO[bytes], start: int, end: int, *path: bytes) -> Iterator[tuple[int, int]]:
    for name, *inside in boxes(file, start, end):
        if name == path[0]:
            yield from found(file, *inside, *path[1:]) if path[1:] else [(inside[0], inside[1])]  # type: ignore[arg-type]
