"""Writes an animated AVIF from sequences that were encoded apart, as a video's segments are.

Pillow encodes each sequence. The first one's boxes then get the samples and the times of all.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby, islice
from typing import IO

import numpy as np
from PIL import AvifImagePlugin, Image

from ..host.machine import usable_cores
from ..images.decode import png
from ..images.decode.pillow import allowing
from ..images.encode.lossy import write_avif
from ..images.encode.png import SIGNATURE
from .avif_timing import found
from .clip import boxes

_MOST_AT_ONCE = 60
"""Of frames that were stored as PNG."""
_TO_SAMPLES = (b"mdia", b"minf", b"stbl")
_FOR_EVER = 2**64 - 1

Sample = tuple[int, int]
"""Its place in a file, and its size."""


def from_stills(stills: Sequence[bytes], quality: int | None, has_alpha: bool) -> bytes:
    """`stills` are RGBA PNGs. One alone gives an AVIF that is no sequence."""

    def frame(number: int) -> Image.Image:
        raster = png.read(stills[number], lambda *_: None)
        return Image.fromarray(np.dstack([raster.colour, raster.alpha][: 1 + has_alpha]))  # type: ignore[arg-type]

    return write_avif(_Played(frame, len(stills)), quality, usable_cores())


def _with_alpha(sequence: bytes, quality: int | None) -> bytes:
    opaque = AvifImagePlugin.AvifImageFile(io.BytesIO(sequence))

    def frame(number: int) -> Image.Image:
        opaque.seek(number)
        with allowing(opaque.width * opaque.height):
            return opaque.convert("RGBA")

    return write_avif(_Played(frame, opaque.n_frames), quality, usable_cores())


class _Played(Image.Image):
    """An image whose frames Pillow's encoder can step through, with one in memory at a time."""

    def __init__(self, frame: Callable[[int], Image.Image], count: int) -> None:
        super().__init__()
        self._frame, self.n_frames, self.is_animated = frame, count, count > 1
        self.seek(0)

    def seek(self, frame: int) -> None:
        if frame >= self.n_frames:
            raise EOFError
        shown, self._shown = self._frame(frame), frame
        self._mode, self._size, self.im = shown.mode, shown.size, shown.im

    def tell(self) -> int:
        return self._shown


def join(
    file: IO[bytes],
    parts: Iterable[bytes],
    delays: list[int],
    plays: int,
    quality: int | None,
    has_alpha: bool,
) -> None:
    """Each of `parts` is a sequence, or one frame as PNG. `delays` are in milliseconds."""
    if len(delays) == 1:
        file.write(from_stills(list(parts), quality, has_alpha))
        return
    owed = 0
    for index, delay in enumerate(delays):  # AVIF has no delay of 0, so later frames pay it back
        delays[index] = max(1, delay - owed)
        owed += delays[index] - delay
    sequences = _sequences(parts, quality, has_alpha)
    first = next(sequences)
    tracks: list[list[Sample]] = [[] for _ in range(1 + has_alpha)]
    blank, keys = [[(0, 0)] * len(delays)] * len(tracks), []
    room = len(_header(first[0], blank, range(len(delays)), delays, plays)) + 16
    file.seek(room)
    for content, count in chain([first], sequences):
        keys.append(len(tracks[0]))
        for samples in islice(zip(*_samples(content), strict=True), count):
            for track, (start, size) in zip(tracks, samples, strict=True):
                track.append((file.tell(), size))
                file.write(content[start : start + size])
    size, header = file.tell() - room, _header(first[0], tracks, keys, delays, plays)
    file.seek(0)
    file.write(header + _box(b"free", bytes(room - 16 - len(header))))
    file.write(struct.pack(">I4s", 8 + size, b"mdat"))


def _sequences(
    parts: Iterable[bytes], quality: int | None, has_alpha: bool
) -> Iterator[tuple[bytes, int | None]]:
    """Each has the same tracks, and comes with the number of its frames that count."""
    for are_stills, alike in groupby(parts, lambda part: part.startswith(SIGNATURE)):
        while some := list(islice(alike, _MOST_AT_ONCE if are_stills else 1)):
            if are_stills:
                yield from_stills(some * (1 + (len(some) == 1)), quality, has_alpha), len(some)
            elif len(_samples(some[0])) == 1 + has_alpha:
                yield some[0], None
            else:
                yield _with_alpha(some[0], quality), None


def _samples(content: bytes) -> list[list[Sample]]:
    """Those of the colour track, and of any alpha track. libavif writes each as one chunk."""
    file, tracks = io.BytesIO(content), []
    for track in list(found(file, 0, len(content), b"moov", b"trak")):
        start, end = next(found(file, *track, *_TO_SAMPLES, b"stsz"))
        sizes = np.frombuffer(content[start + 12 : end], ">u4").tolist()
        start, end = next(found(file, *track, *_TO_SAMPLES, b"stco"))
        (place,) = struct.unpack(">I", content[start + 8 : end])
        tracks.append(list(zip(accumulate(sizes, initial=place), sizes, strict=False)))
    return tracks


def _header(
    model: bytes, tracks: list[list[Sample]], keys: Sequence[int], delays: list[int], plays: int
) -> bytes:
    """All that comes before the samples: `model`'s boxes, which have 64-bit times, changed."""
    once, file, each_track = sum(delays), io.BytesIO(model), iter(tracks)
    whole = plays * once or _FOR_EVER
    moved = {old[0][0]: new[0][0] for old, new in zip(_samples(model), tracks, strict=True)}
    durations = {
        b"mvhd": (24, whole),
        b"tkhd": (28, whole),
        b"mdhd": (24, once),
        b"elst": (8, once),
    }

    def copy(start: int, end: int, samples: Sequence[Sample] = ()) -> Iterator[bytes]:
        tables = {
            b"stts": [len(delays), *(n for delay in delays for n in (1, delay))],
            b"stsc": [1, 1, 1, 1],
            b"stsz": [0, len(samples), *(size for _, size in samples)],
            b"stco": [len(samples), *(place for place, _ in samples)],
            b"stss": [len(keys), *(key + 1 for key in keys)],
        }
        names = set()
        for name, first, last in list(boxes(file, start, end)):
            body = bytearray(model[first:last])
            if name in {b"moov", b"trak", b"edts", *_TO_SAMPLES}:
                body[:] = b"".join(
                    copy(first, last, next(each_track) if name == b"trak" else samples)
                )
            elif name == b"meta":
                body[4:] = b"".join(copy(first + 4, last))
            elif name == b"iloc":  # where a viewer of stills finds the first frame
                for at in range(14, len(body), 14):
                    struct.pack_into(">I", body, at, moved[struct.unpack_from(">I", body, at)[0]])
            elif name in durations:
                struct.pack_into(">Q", body, *durations[name])
                body[3] = plays != 1 if name == b"elst" else body[3]
            names.add(name)
            if name not in {b"mdat", *tables}:
                yield _box(name, body)
        for name, numbers in tables.items() if b"stsd" in names else ():
            yield _box(name, np.array([0, *numbers], ">u4").tobytes())

    return b"".join(copy(0, len(model)))


def _box(name: bytes, body: bytes | bytearray) -> bytes:
    return struct.pack(">I4s", 8 + len(body), name) + body
