"""Reads and writes a TIFF of several pages. Unlike frames, pages may differ in size and depth."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import IO

import numpy as np

from ..blobs import framing
from ..core.limits import Limits
from ..images import decode
from ..images.decode import tiff
from ..images.decode.develop import develop
from ..images.decode.tiff_tags import Tag
from ..images.encode.tiff import LONG, SHORT, page_of
from ..images.picture import Picture
from .clip import PictureClip, StreamInfo

_PAGE = 2


class Pages(PictureClip):
    time_base = Fraction(1, 10)
    """As an animation, each page is shown for this long."""

    def __init__(self, data: bytes, limits: Limits, max_side: int | None) -> None:
        self._data, self.notes = data, {}
        with decode.explaining(data):
            self._pages = tiff.pages(data)
            sizes = {page.size for page in self._pages}
            is_deep = any(page.get(Tag.BITS, 1) > 8 for page in self._pages)
        limits.admit_clip(len(self._pages), 0)
        for size in sizes:
            limits.admit(*size, max_side)
        self.has_one_size = len(sizes) == 1
        self.times = range(len(self._pages) + 1)
        largest = max(sizes, key=lambda size: size[0] * size[1])
        self.info = StreamInfo(*largest, float(1 / self.time_base), is_deep, may_have_alpha=True)

    def pictures(self, frames: Iterable[int]) -> Iterator[Picture]:
        for number in frames:
            with decode.explaining(self._data):
                picture = develop(tiff.read_page(self._data, self._pages[number], lambda *_: None))
            self.notes |= picture.notes
            yield picture


def encoded(picture: Picture) -> bytes:
    """A page's tags and its strips, for `write`."""
    tags, strips = page_of(picture)
    return framing.pack({"tags": [(Tag.SUBFILE_TYPE, (LONG, [_PAGE])), *tags.items()]}, strips)


def write(file: IO[bytes], pages: Iterable[bytes]) -> None:
    def append(content: bytes) -> int:
        start = file.seek(0, 2)
        file.write(content + bytes(len(content) % 2))
        return start

    link = append(b"II*\0\0\0\0\0") + 4
    for head, strips in map(framing.unpack, pages):
        entries, tags = [], dict(head["tags"])
        tags[Tag.STRIP_OFFSETS] = LONG, [append(strip) for strip in strips]
        for tag, (kind, numbers) in sorted(tags.items()):
            value = np.array(numbers, "<u2" if kind == SHORT else "<u4").tobytes()
            value = value if len(value) <= 4 else struct.pack("<I", append(value))
            entries.append(struct.pack("<HHI4s", tag, kind, len(numbers), value))
        start = append(struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4))
        file.seek(link)
        file.write(struct.pack("<I", start))
        link = start + 2 + 12 * len(entries)
