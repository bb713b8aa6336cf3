"""Reads GIF, APNG, WebP and AVIF as whole frames, the way that a browser shows them.

Each frame of a GIF or an APNG is made into a still, so that the still readers' care for colour, 16
bits and damage applies. Pillow's own players drop the low bits and blend transparency wrongly.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, islice

import numpy as np
from PIL import AvifImagePlugin, Image, WebPImagePlugin

from ..core.limits import Limits
from ..images import decode
from ..images.decode import gif, heif, orientation, pillow, png, webp
from ..images.decode.develop import develop
from ..images.decode.raster import CutShort, Damaged
from ..images.encode.png import SIGNATURE, chunk
from ..images.picture import Picture, Pixels
from . import avif_timing
from .clip import PictureClip, StreamInfo
from .formats import moving_format

_TIME_BASE = Fraction(1, 90_000)
_USUAL_DELAY = Fraction(1, 10)
"""For a still. Browsers also use it in place of any delay up to `_TOO_SHORT`."""
_TOO_SHORT = Fraction(1, 100)
_KEEP, _CLEAR, _RESTORE = range(3)
"""What becomes of a frame's rectangle before the next frame. These are APNG's codes."""
_GIF_DISPOSALS = {2: _CLEAR, 3: _RESTORE, 4: _RESTORE}
_PNG_COLOUR = {b"PLTE", b"tRNS", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP"}


@dataclass(frozen=True)
class _Patch:
    """A frame as it is stored: a still that covers a rectangle of the canvas."""

    parts: list[bytes]
    """Joined, they are its file."""
    left: int
    top: int
    delay: Fraction
    disposal: int
    blends: bool = True


class Animation(PictureClip):
    """A still opens as an animation of one frame."""

    time_base = _TIME_BASE

    def __init__(self, data: bytes, limits: Limits, max_side: int | None, for_video: bool) -> None:
        self._data, self._kind = data, moving_format(data)
        self._patches: list[_Patch] = []
        self._first = decode.decode(data, lambda w, h: limits.admit(w, h, max_side))
        self.notes = {k: text for k, text in self._first.notes.items() if k != "Frames"}
        with decode.explaining(data):
            runs = self._survey()
        limits.admit_clip(sum(n for n, _ in runs), float(sum(n * delay for n, delay in runs)))
        delays = [delay for count, delay in runs for _ in range(count)]
        if for_video:
            delays = [delay if delay > _TOO_SHORT else _USUAL_DELAY for delay in delays]
        marks = list(accumulate(delays, initial=Fraction(0)))
        self.times = [round(mark / _TIME_BASE) for mark in marks]
        self.info = StreamInfo(
            self._first.width,
            self._first.height,
            float(len(delays) / (marks[-1] or _USUAL_DELAY)),
            is_deep=self._first.rgb.itemsize > 1,
            may_have_alpha=bool(self._kind),
        )
        self._frames, self._next = self._play(), 0

    def pictures(self, frames: Iterable[int]) -> Iterator[Picture]:
        for number in frames:
            if number < self._next:
                self._frames, self._next = self._play(), 0
            skipped, self._next = number - self._next, len(self)  # after an error, it starts anew
            with decode.explaining(self._data):
                if not (picture := next(islice(self._frames, skipped, None), None)):
                    raise CutShort
            self._next = number + 1
            yield picture

    def _survey(self) -> list[tuple[int, Fraction]]:
        """Finds the loop count, and returns runs of frames that have one delay."""
        data = self._data
        if self._kind == "avif":
            runs, self.plays = avif_timing.read(data)
            return runs
        if self._kind == "webp":
            chunks = list(webp.chunks(data))
            self.plays = next(_little(body[4:6]) for name, body in chunks if name == b"ANIM")
            frames = (body for name, body in chunks if name == b"ANMF")
            return [(1, Fraction(_little(body[12:15]), 1000)) for body in frames]
        if self._kind:
            self._patches, self.plays = (_gif_patches if self._kind == "gif" else _png_patches)(
                data
            )
        return [(1, patch.delay) for patch in self._patches] or [(1, _USUAL_DELAY)]

    def _play(self) -> Iterator[Picture]:
        if self._patches:
            yield from _composited(self._patches, self._first, self._orientation())
        elif self._kind in {"webp", "avif"}:
            yield from self._through_pillow()
        else:
            yield self._first

    def _orientation(self) -> int:
        is_png = self._data.startswith(SIGNATURE)
        return orientation.from_exif(is_png and png.survey(self._data)[0].get(b"eXIf"))

    def _through_pillow(self) -> Iterator[Picture]:
        is_webp, file = self._kind == "webp", io.BytesIO(self._data)
        with pillow.allowing(self._first.width * self._first.height):
            image: Image.Image = (
                WebPImagePlugin.WebPImageFile if is_webp else AvifImagePlugin.AvifImageFile
            )(file)
        cicp = None if is_webp else heif.cicp_in(heif.survey(self._data))
        for number in range(len(self)):
            image.seek(number)
            yield develop(replace(pillow.to_raster(image), cicp=cicp))


def _gif_patches(data: bytes) -> tuple[list[_Patch], int]:
    patches, plays, control = [], 1, b""
    screen = data[10 : gif.header_length(data)]
    for block in gif.blocks(data):
        if block.startswith(gif.GRAPHIC_CONTROL):
            control = block[:7] + b"\0"
        elif block.startswith((b"!\xff\x0bNETSCAPE2.0\x03\x01", b"!\xff\x0bANIMEXTS1.0\x03\x01")):
            repeats = _little(block[16:18])
            plays = repeats and repeats + 1
        elif block.startswith(b","):
            flags, delay = struct.unpack_from("<BH", control, 3) if control else (0, 0)
            parts = [data[:6], block[5:9], screen, control, b",\0\0\0\0", block[5:], b";"]
            disposal = _GIF_DISPOSALS.get(flags >> 2 & 7, _KEEP)
            place = _little(block[1:3]), _little(block[3:5])
            patches.append(_Patch(parts, *place, Fraction(delay, 100), disposal))
            control = b""
    return patches, plays


def _png_patches(data: bytes) -> tuple[list[_Patch], int]:
    """An image that comes before any frame's control chunk is a default image, and no frame."""
    patches: list[_Patch] = []
    header, colour, count, plays = b"", dict[bytes, bytes](), 0, 0
    for name, body in png.chunks(data, also_essential={b"acTL", b"fcTL", b"fdAT"}):
        if name == b"IHDR":
            header = bytes(body)
        elif name in _PNG_COLOUR:
            colour.setdefault(name, chunk(name, bytes(body)))
        elif name == b"acTL":
            count, plays = struct.unpack(">II", body)
        elif name == b"fcTL":
            left, top, ticks, per_second, disposal, blends = struct.unpack(">IIHHBB", body[12:])
            parts = [SIGNATURE, chunk(b"IHDR", bytes(body[4:12]) + header[8:])]
            delay = Fraction(ticks, per_second or 100)
            patches.append(_Patch(parts, left, top, delay, disposal, bool(blends)))
        elif name in {b"IDAT", b"fdAT"} and patches:
            patches[-1].parts.append(chunk(b"IDAT", bytes(body[4 * (name == b"fdAT") :])))
    if len(patches) < count:
        raise Damaged(f"it has only {len(patches):,} of its {count:,} frames")
    for patch in patches:  # only now, since the first control chunk may come before the palette
        patch.parts[2:2] = colour.values()
    return patches, plays


def _composited(patches: list[_Patch], first: Picture, turn: int) -> Iterator[Picture]:
    """`first` is upright already, while the patches lie on the canvas as it is stored."""
    canvas = np.zeros(
        (*orientation.upright_size(first.height, first.width, turn), 4), first.rgb.dtype
    )
    peak = np.iinfo(canvas.dtype).max

    def admit(width: int, height: int) -> None:
        if width * height > max(4 * first.width * first.height, 2**20):
            raise Damaged("one of its frames is far larger than the picture")

    for patch in patches:
        picture = decode.decode(b"".join(patch.parts), admit)
        place = canvas[patch.top :, patch.left :][: picture.height, : picture.width]
        before = place.copy() if patch.disposal == _RESTORE else 0
        alpha = np.full(picture.rgb.shape[:2], peak) if picture.alpha is None else picture.alpha
        new = np.dstack([picture.rgb, alpha.astype(canvas.dtype)])[: len(place), : place.shape[1]]
        place[...] = _over(new, place) if patch.blends and picture.alpha is not None else new
        frame, is_opaque = orientation.upright(canvas, turn), canvas[..., 3].min() == peak
        yield Picture(frame[..., :3].copy(), None if is_opaque else frame[..., 3].copy())
        if patch.disposal != _KEEP:
            place[...] = before


def _over(front: Pixels, back: Pixels) -> Pixels:
    peak = np.float32(np.iinfo(front.dtype).max)
    own = front[..., 3:] / peak
    theirs = back[..., 3:] / peak * (1 - own)
    both = own + theirs
    rgb = (front[..., :3] * own + back[..., :3] * theirs) / np.maximum(both, 1e-9)
    return np.rint(np.dstack([rgb, both * peak])).astype(front.dtype)


def _little(digits: bytes | memoryview) -> int:
    return int.from_bytes(digits, "little")
