"""Writes GIF, APNG, WebP, AVIF and TIFF. Each frame is encoded as a still, and those are joined.

Pillow's own writers hold every frame in memory, and merge a frame with an equal one before it.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count
from typing import IO

import numpy as np
from PIL import Image

from ..core.options import Options
from ..errors import TooLarge
from ..images.decode import gif, png, webp
from ..images.encode import MEDIA_TYPES, encode, encode_as
from ..images.encode.png import SIGNATURE, chunk
from ..images.palette import quantise
from ..images.picture import Picture
from . import avif_writer, pages
from .clip import Clip

_LONGEST_SIDES = {"gif": 65_535, "webp": 16_383, "avif": 16_384}
_MOST_PLAYS = 65_535
_NOTHING_SEEN_BELOW = 128


class StillWriter:
    """A segment of an animation is a still for each frame. For AVIF it is one sequence."""

    def __init__(self, options: Options, is_animated: bool) -> None:
        self._options, self._is_animated = options, is_animated
        self._format, self._quality = options.format, options.quality
        self._stills: list[bytes] = []
        self._last: Picture | None = None
        self._has_alpha = False
        self.notes: dict[str, str] = {}

    def add(self, picture: Picture) -> None:
        if max(picture.width, picture.height) > (most := _LONGEST_SIDES.get(self._format, 2**31)):
            raise TooLarge(
                f"The frames are {picture.width}x{picture.height}, and {self._format} allows "
                f"{most:,} pixels a side. Ask for apng."
            )
        self._stills.append(self._stills[-1] if picture is self._last else self._encoded(picture))
        self._last = picture
        self._has_alpha |= picture.alpha is not None

    def finish(self) -> list[bytes]:
        if self._format == "avif" and len(self._stills) > 1:  # as PNGs, they would dwarf the result
            return [avif_writer.from_stills(self._stills, self._quality, self._has_alpha)]
        return self._stills

    def _encoded(self, picture: Picture) -> bytes:
        if self._format in MEDIA_TYPES and not self._is_animated:
            still, notes = encode_as(picture, self._options)
            self.notes |= notes
            return still
        if self._format == "tiff":
            return pages.encoded(picture)
        if self._format == "gif":
            return self._as_gif(picture)
        if self._format == "webp" and self._quality:
            return encode(picture, "webp", self._quality)
        if self._format == "webp":  # the flat colours and thin lines of most animations need it
            picture.to_pil().save(file := io.BytesIO(), "WEBP", lossless=True, quality=25, method=1)
            return file.getvalue()
        if self._format == "avif":
            picture = picture.with_depth(np.dtype(np.uint8))
        if picture.alpha is None:  # all frames of an APNG have the same channels
            peak = np.iinfo(picture.rgb.dtype).max
            picture = replace(
                picture, alpha=np.full(picture.rgb.shape[:2], peak, picture.rgb.dtype)
            )
        return encode(picture, "png")

    def _as_gif(self, picture: Picture) -> bytes:
        picture = picture.with_depth(np.dtype(np.uint8))
        rgb, hidden = picture.rgb, np.zeros(picture.rgb.shape[:2], bool)
        if picture.alpha is not None:
            hidden = picture.alpha < _NOTHING_SEEN_BELOW
            if ((picture.alpha > 0) & (picture.alpha < 255)).any():
                self.notes["Alpha"] = "rounded to all or nothing, as in any GIF"
            rgb = rgb.copy()
            rgb[hidden] = rgb.reshape(-1, 3)[hidden.argmin()]  # so that they use up no colour
        indices, palette = quantise(rgb, 256 - bool(hidden.any()))
        spare = int(indices.max()) + 1
        indices[hidden] = spare % 256
        image = Image.fromarray(indices)
        image.putpalette((palette[:spare].tobytes() + bytes(3))[:768])
        options = {"transparency": spare} if spare < 256 else {}
        image.save(file := io.BytesIO(), "GIF", optimize=False, interlace=False, **options)
        return file.getvalue()


@dataclass(frozen=True)
class Stills:
    """All the frames of a result."""

    clip: Clip
    frames: list[int]
    """The number of each in the clip."""
    files: Callable[[], Iterable[bytes]]
    size: tuple[int, int]
    has_alpha: bool
    quality: int | None


def join(file: IO[bytes], format: str, stills: Stills) -> dict[str, str]:
    """Returns notes for the caller."""
    writers = {"gif": _write_gif, "webp": _write_webp, "avif": _write_avif, "tiff": _write_tiff}
    writers.get(format, _write_png)(file, stills)
    if format == "gif" and stills.clip.is_video and min(stills.clip.delays(stills.frames, 100)) < 2:
        return {"Timing": "browsers play a GIF of over 50 frames a second slowly; ask for webp"}
    return {}


def _write_gif(file: IO[bytes], stills: Stills) -> None:
    plays = min(stills.clip.plays, _MOST_PLAYS)
    file.write(b"GIF89a" + struct.pack("<HHBBB", *stills.size, 0x70, 0, 0))
    if plays != 1:
        file.write(b"!\xff\x0bNETSCAPE2.0\x03\x01" + struct.pack("<HB", max(plays - 1, 0), 0))
    disposal = 2 if stills.has_alpha else 1
    for still, delay in zip(stills.files(), stills.clip.delays(stills.frames, 100), strict=True):
        *before, frame = gif.blocks(still)
        spare = [block[6] for block in before if block.startswith(gif.GRAPHIC_CONTROL)]
        spare = spare if stills.has_alpha else []
        flags = disposal << 2 | bool(spare)
        file.write(
            gif.GRAPHIC_CONTROL + struct.pack("<BHBB", flags, min(delay, 65_535), sum(spare), 0)
        )
        # The still's one palette becomes the frame's own.
        palette = still[13 : gif.header_length(still)]
        file.write(frame[:9] + bytes([0x80 | still[10] & 7]) + palette + frame[10:])
    file.write(b";")


def _write_png(file: IO[bytes], stills: Stills) -> None:
    numbers, delays = count(), stills.clip.delays(stills.frames, 1000)
    for index, (still, delay) in enumerate(zip(stills.files(), delays, strict=True)):
        chunks = list(png.chunks(still))
        if not index:
            file.write(SIGNATURE + chunk(b"IHDR", bytes(chunks[0][1])))
            file.write(chunk(b"acTL", struct.pack(">II", len(delays), stills.clip.plays)))
        per_second = next((n for n in (1000, 100, 10) if delay * n < 65_535_000), 1)
        shown = round(delay * per_second / 1000), per_second
        file.write(chunk(b"fcTL", struct.pack(">III8xHH2x", next(numbers), *stills.size, *shown)))
        for body in (bytes(body) for name, body in chunks if name == b"IDAT"):
            if index:
                file.write(chunk(b"fdAT", struct.pack(">I", next(numbers)) + body))
            else:
                file.write(chunk(b"IDAT", body))
    file.write(chunk(b"IEND", b""))


def _write_webp(file: IO[bytes], stills: Stills) -> None:
    def packed(name: bytes, body: bytes) -> bytes:
        return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)

    size = b"".join((side - 1).to_bytes(3, "little") for side in stills.size)
    is_animated, has_alpha, replaces = 0x02, 0x10, b"\x02"
    file.write(b"RIFF\0\0\0\0WEBP")
    file.write(
        packed(b"VP8X", struct.pack("<I", is_animated | has_alpha * stills.has_alpha) + size)
    )
    file.write(packed(b"ANIM", struct.pack("<IH", 0, min(stills.clip.plays, _MOST_PLAYS))))
    for still, delay in zip(stills.files(), stills.clip.delays(stills.frames, 1000), strict=True):
        picture = b"".join(packed(n, bytes(body)) for n, body in webp.chunks(still) if n != b"VP8X")
        shown = min(delay, 2**24 - 1).to_bytes(3, "little")
        file.write(packed(b"ANMF", bytes(6) + size + shown + replaces + picture))
    length = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", length))


def _write_tiff(file: IO[bytes], stills: Stills) -> None:
    pages.write(file, stills.files())


def _write_avif(file: IO[bytes], stills: Stills) -> None:
    delays, plays = stills.clip.delays(stills.frames, 1000), stills.clip.plays
    avif_writer.join(file, stills.files(), delays, plays, stills.quality, stills.has_alpha)
