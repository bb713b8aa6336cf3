"""Parses a TIFF's directories, whatever its samples are. Pillow stops at layouts it cannot show."""

from __future__ import annotations

import struct
from enum import IntEnum

import numpy as np

from ..picture import Pixels
from .raster import CutShort, Damaged, check_limit

MOST_TAGS, MOST_SEGMENTS = 4096, 300_000

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8}
_MAX_PAGES = 65536


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    SAMPLES = 277
    ROWS_PER_STRIP = 278
    STRIP_BYTES = 279
    PLANAR = 284
    PREDICTOR = 317
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_BYTES = 325
    SUB_DIRECTORIES = 330
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    ICC = 34675
    DNG_VERSION = 50706


class Directory:
    """The first page's tags, as unsigned integers, and the number of pages."""

    def __init__(self, data: bytes) -> None:
        self.order = "<" if data.startswith(b"II") else ">"
        self.tags: dict[int, Pixels] = {}
        self._data, self._tag_bytes = data, 0
        big = b"+" in data[2:4]
        self._count, self._offset = ("Q", "Q") if big else ("H", "I")
        self._word = 8 if big else 4
        starts: set[int] = set()
        start = self._number(self._offset, self._word)
        while start and start not in starts and len(starts) < _MAX_PAGES:
            first, size = start + (8 if big else 2), 4 + 2 * self._word
            end = first + size * self._number(self._count, start)
            following = self._number(self._offset, end)
            if not starts:
                check_limit((end - first) // size, MOST_TAGS, "tags")
                for entry in range(first, end, size):
                    self._read_entry(entry)
            starts.add(start)
            start = following
        self.pages = len(starts)

    def get(self, tag: Tag, default: int | None = None) -> int:
        if tag in self.tags:
            return int(self.tags[tag][0])
        if default is None:
            raise Damaged("a tag that it needs is missing")
        return default

    def segments(self) -> list[memoryview]:
        """The compressed strips or tiles."""
        tiled = Tag.TILE_OFFSETS in self.tags
        starts = self.tags.get(Tag.TILE_OFFSETS if tiled else Tag.STRIP_OFFSETS, ())
        sizes = self.tags.get(Tag.TILE_BYTES if tiled else Tag.STRIP_BYTES, ())
        check_limit(len(starts), MOST_SEGMENTS, "strips or tiles")
        spans = [(int(at), int(at) + int(size)) for at, size in zip(starts, sizes, strict=False)]
        if any(end > len(self._data) for _, end in spans):
            raise CutShort
        view = memoryview(self._data)
        return [view[start:end] for start, end in spans]

    def _read_entry(self, entry: int) -> None:
        tag, kind, count = struct.unpack_from(f"{self.order}HH{self._offset}", self._data, entry)
        if kind not in _TYPE_BYTES or not count:
            return
        size, start = _TYPE_BYTES[kind], entry + 4 + self._word
        if size * count > self._word:
            start = self._number(self._offset, start)
        if start + size * count > len(self._data):
            raise CutShort
        self._tag_bytes += size * count  # Pillow copies each tag, and they may overlap
        check_limit(self._tag_bytes, 2 * len(self._data), "bytes of tags")
        self.tags[tag] = np.frombuffer(self._data, f"{self.order}u{size}", count, start)

    def _number(self, code: str, position: int) -> int:
        if position + struct.calcsize(self.order + code) > len(self._data):
            raise CutShort
        return int(struct.unpack_from(self.order + code, self._data, position)[0])
