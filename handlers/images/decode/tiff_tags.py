"""Parses a TIFF's directories, whatever its samples are. Pillow stops at layouts it cannot show."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ..picture import Pixels
from .orientation import upright_size
from .raster import CutShort, Damaged, check_limit

MOST_TAGS, MOST_SEGMENTS, MOST_DIRECTORIES = 4096, 300_000, 20_000

Buffer = bytes | bytearray | memoryview

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8}
_MOST_TAGS_IN_ALL = 500_000
_REDUCED, _PAGE, _MASK = 1, 2, 4
"""The bits of `SUBFILE_TYPE`."""
_OLD_REDUCED = 2


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    OLD_SUBFILE_TYPE = 255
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
    PAGE_NUMBER = 297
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
    """One picture's tags, as unsigned integers. Without `start`, it is the file's first."""

    def __init__(self, data: Buffer, start: int | None = None) -> None:
        self.order = "<" if data[:2] == b"II" else ">"
        self.tags: dict[int, Pixels] = {}
        self._data, self._tag_bytes = data, 0
        big = b"+" in bytes(data[2:4])
        self._offset, self._word = ("Q", 8) if big else ("I", 4)
        self.start = start or self._number(self._offset, self._word)
        first, size = self.start + (8 if big else 2), 4 + 2 * self._word
        self.entries = self._number("Q" if big else "H", self.start)
        self.following = self._number(self._offset, first + size * self.entries)
        check_limit(self.entries, MOST_TAGS, "tags")
        for entry in range(first, first + size * self.entries, size):
            self._read_entry(entry)

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, once it is upright."""
        return upright_size(self.get(Tag.WIDTH), self.get(Tag.HEIGHT), self.get(Tag.ORIENTATION, 1))

    @property
    def header(self) -> bytes:
        """That of the same file, if this directory were its first."""
        return bytes(self._data[: self._word]) + struct.pack(self.order + self._offset, self.start)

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


def pages(data: Buffer) -> Iterator[Directory]:
    """At least one. Thumbnails, masks and a pyramid's lower levels are no pages."""
    starts, entries, start, page = set[int | None](), 0, None, None
    while start != 0 and start not in starts:
        each = Directory(data, start)
        starts.add(each.start)
        check_limit(len(starts), MOST_DIRECTORIES, "directories")
        check_limit(entries := entries + each.entries, _MOST_TAGS_IN_ALL, "tags")
        start = each.following
        if _is_page(each, page):
            yield (page := each)
    if not page:
        yield Directory(data)


def _is_page(each: Directory, before: Directory | None) -> bool:
    kind = each.get(Tag.SUBFILE_TYPE, 0)
    if kind & (_REDUCED | _MASK) or each.get(Tag.OLD_SUBFILE_TYPE, 0) == _OLD_REDUCED:
        return False
    if not {Tag.WIDTH, Tag.HEIGHT} <= each.tags.keys():
        return False
    if not before or kind & _PAGE or Tag.PAGE_NUMBER in each.tags:
        return True
    # Slide scanners do not mark their levels. Those are tiled, and halve the page again and again.
    return not (
        Tag.TILE_WIDTH in each.tags.keys() & before.tags.keys()
        and any(
            all(abs(old / 2**n - new) < 1 for old, new in zip(before.size, each.size, strict=True))
            for n in range(1, 16)
        )
    )
