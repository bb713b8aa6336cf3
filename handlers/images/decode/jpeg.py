"""Reads JPEG, and the first picture of an MPO.

The segments are walked here first. That finds a file past the limits before any of it is decoded,
and keeps from Pillow the metadata that it would parse slowly and that we do not use.
"""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, JpegImagePlugin

from ...errors import UnsupportedMedia
from . import orientation, pillow
from .raster import Admit, CutShort, Raster, check_limit

MOST_SCANS, MOST_SEGMENTS, MOST_TABLE_BYTES = 100, 10_000, 2**20

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_AFTER_PIXELS = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_SCAN_OR_END = re.compile(rb"\xff(\xd9|\xda\0(\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04))")
_TRAILER = re.compile(rb"\0\0..[\x01-\x7f]\0\0\0[A-Z]\w{7}|\0\0\0.ftyp", re.DOTALL)
"""Samsung's entries and a motion photo's video, which would pass for a cut file's missing part."""
_END, _SCAN, _FIRST_METADATA = 0xD9, 0xDA, 0xE0
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = {0xC2, 0xCA}
_JFIF, _ADOBE, _ICC = b"JFIF", b"Adobe", b"ICC_PROFILE\0"
_EXIF, _MPF, _XMP = b"Exif\0\0", b"MPF\0", b"http://ns.adobe.com/xap/"
_MPF_COUNT_TAG = 0xB001
_LONGEST_ZEROS = 64
_DIVISORS = {8: 24, 4: 8, 2: 4}
"""What libjpeg may divide a size by, and how much smaller the final picture must then be. Its
filter is plain, and this keeps photos 45 dB from those that Lanczos' alone has shrunk."""
_END_MARKER = b"\xff\xd9"
# Valid as pixel data, whether the decoder next expects more bits or any restart marker.
_FILLER = b"".join(b"\x5a\x93\x2c" * 1000 + bytes([0xFF, 0xD0 + n % 8]) for n in range(9))


@dataclass
class _Layout:
    tables: list[bytes] = field(default_factory=list)
    """The segments before the first scan that decoding needs."""
    metadata: dict[bytes, list[bytes]] = field(default_factory=dict)
    """Segments, by the name that their content starts with."""
    frame: bytes = b""
    scans: list[bytes] = field(default_factory=list)
    """Each scan's header."""
    start: int = 0
    end: int | None = None
    """Where the first scan starts, and where the last one ends."""
    has_end_marker: bool = False
    is_whole: bool = False
    """Whether every scan has begun."""

    def first(self, name: bytes) -> bytes:
        return self.metadata.get(name, [b""])[0][4 + len(name) :]

    @property
    def header(self) -> bytes:
        kept = ((_JFIF, 1), (_ADOBE, 1), (_ICC, 255))
        metadata = (each for name, most in kept for each in self.metadata.get(name, [])[:most])
        return b"".join([b"\xff\xd8", *metadata, *self.tables])

    @property
    def has_every_scan(self) -> bool:
        """A progressive file is whole once each coefficient of each channel has its last bit."""
        missing = {(channel, n) for channel in self.frame[10::3] for n in range(64)}
        for scan in self.scans:
            first, last, bits = scan[-3:] if self.frame[1] in _PROGRESSIVE else (0, 63, 0)
            if not bits & 0x0F:
                missing -= {(c, n) for c in scan[5:-3:2][:4] for n in range(first, last + 1)}
        return not missing


def read(data: bytes, admit: Admit, max_side: int | None = None) -> Raster:
    """With `max_side`, the picture may come smaller, though never below twice that."""
    layout = survey(data)
    if not layout.scans:
        raise CutShort
    if layout.frame[4:5] not in {b"\x08", b""}:
        raise UnsupportedMedia(
            f"The file is a JPEG image with {layout.frame[4]} bits a sample, which cannot be read. "
            "Export it as an 8-bit JPEG, or as PNG."
        )
    scans = data[layout.start : layout.end]
    if not layout.has_end_marker and (trailer := _TRAILER.search(scans)):
        scans = scans[: trailer.start()]
    if not layout.has_end_marker and scans.endswith(bytes(_LONGEST_ZEROS)):  # a stopped download
        scans = scans.rstrip(b"\0")
        scans += b"\0" * scans.endswith(b"\xff")
    image, turn = _opened(layout, scans), orientation.from_exif(layout.first(_EXIF))
    admit(*orientation.upright_size(*image.size, turn))
    is_closed = layout.has_end_marker and layout.is_whole
    raster = _decoded(image, max_side := max_side if is_closed else None)
    has_broken_profile = _ICC in layout.metadata and raster.icc is None
    del image
    # libjpeg paints missing rows grey and says nothing. If none is missing, it reads no filler.
    if not is_closed or (raster.colour[-1, -1] == 128).all():
        filled = _decoded(_opened(layout, scans.rstrip(b"\xff") + _FILLER), max_side)
        has_every_scan = layout.has_end_marker or layout.is_whole
        if not (has_every_scan and np.array_equal(raster.colour, filled.colour)):
            raise CutShort
    raster.orientation, raster.icc = turn, b"" if has_broken_profile else raster.icc
    pictures = orientation.integer_tag(layout.first(_MPF), _MPF_COUNT_TAG) or 1
    if pictures > 1 and b"hdrgm:Version" not in layout.first(_XMP):  # a gain map counts as one
        raster.notes["Frames"] = f"first of {pictures}"
    return raster


def _opened(layout: _Layout, scans: bytes) -> Image.Image:
    """It reads only the header."""
    whole = b"".join([layout.header, scans, _END_MARKER])
    with pillow.allowing(int.from_bytes(layout.frame[5:7]) * int.from_bytes(layout.frame[7:9])):
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(whole))
    image.decodermaxblock = len(whole)  # fed in pieces, libjpeg reads padding again and again
    return image


def _decoded(image: Image.Image, max_side: int | None) -> Raster:
    """A divisor that left a part of a pixel over would shift the picture."""
    width, height = image.size
    for divisor, least in _DIVISORS.items():
        is_exact = width % divisor == height % divisor == 0
        if is_exact and max_side and max(width, height) >= least * max_side:
            image.draft(None, (width // divisor, height // divisor))
            break
    return pillow.to_raster(image)


def survey(data: bytes) -> _Layout:
    layout, position, segments, table_bytes = _Layout(), 2, 0, 0
    while marker := (_AFTER_PIXELS if layout.is_whole else _MARKER).search(data, position):
        start, kind = marker.start(), marker[0][1]
        # With no end marker, a camera's trailer follows the last pixel, and may hold any bytes.
        if kind == _END or (layout.is_whole and not _SCAN_OR_END.match(data, start)):
            layout.end, layout.has_end_marker = start, kind == _END
            break
        position = marker.end() + int.from_bytes(data[start + 2 : start + 4], "big")
        if position > len(data):
            raise CutShort
        check_limit(segments := segments + 1, MOST_SEGMENTS, "segments")
        segment = data[start:position]
        if kind >= _FIRST_METADATA:
            for name in (_JFIF, _ADOBE, _ICC, _EXIF, _MPF, _XMP):
                if segment.startswith(name, 4) and not layout.scans:
                    layout.metadata.setdefault(name, []).append(segment)
            continue
        check_limit(table_bytes := table_bytes + len(segment), MOST_TABLE_BYTES, "bytes of tables")
        if kind == _SCAN:
            layout.start = layout.start or start
            layout.scans.append(segment)
            check_limit(len(layout.scans), MOST_SCANS, "scans")
            layout.is_whole = layout.is_whole or (bool(layout.frame) and layout.has_every_scan)
        elif not layout.scans:
            layout.tables.append(segment)
            layout.frame = segment if kind in _FRAMES else layout.frame
    return layout
