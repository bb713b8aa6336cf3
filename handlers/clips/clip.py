"""What an animation and a video have in common, once they are opened."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import IO, Protocol

import numpy as np

from ..errors import CorruptImage
from ..images.encode import encode
from ..images.picture import Picture, Pixels

BT709 = 1
"""Its code as a matrix, as primaries and as a transfer curve, in ITU-T H.273."""
SRGB_CURVE = 13
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
_WEIGHED_FRAMES = 32


@dataclass(frozen=True)
class StreamInfo:
    """How a clip's frames are stored. It travels with each segment, so it holds plain values."""

    width: int
    height: int
    rate: float
    """The average number of frames a second."""
    is_deep: bool = False
    """Whether it has over 8 bits."""
    may_have_alpha: bool = False
    orientation: int = 1
    """As in EXIF."""
    pixel_aspect: Sequence[int] = (1, 1)
    matrix: int = BT709
    is_full_range: bool = False
    primaries: int = BT709
    transfer: int = SRGB_CURVE
    hdr_peak: float | None = None
    """For HDR: its brightest light, in multiples of white. One value for all avoids flicker."""
    chroma: str = "420"
    """How finely a video's colour is sampled: 420 or less, 422 or 444."""


class Clip(ABC):
    info: StreamInfo
    time_base: Fraction
    times: Sequence[int]
    """When each frame is shown, and then when the last one ends."""
    plays = 0
    """How often it is played. 0 is for ever."""
    is_video = has_sound = False
    has_one_size = True
    notes: dict[str, str]

    def __len__(self) -> int:
        return len(self.times) - 1

    def split(self, most: int) -> list[range]:
        """The frames of each segment."""
        return [range(start, min(start + most, len(self))) for start in range(0, len(self), most)]

    @abstractmethod
    def cut(self, frames: range) -> list[bytes]:
        """All that another process needs to decode these frames. Ask in rising order."""

    @abstractmethod
    def weights(self) -> tuple[Pixels, Pixels]:
        """How much detail each frame has, at least and at most, in any one unit."""

    @abstractmethod
    def is_transparent(self) -> bool:
        """Whether any frame is, which takes decoding them. Many clips never use their alpha."""

    def start_earlier(self, frames: range) -> bool:
        """For a cut whose first frame did not come out. Returns whether another cut may help."""
        return False

    def delays(self, frames: Sequence[int], per_second: int) -> list[int]:
        """How long each of these frames is shown. The roundings do not add up."""
        unit, first = self.time_base * per_second, self.times[frames[0]]
        marks = (round((self.times[n] - first) * unit) for n in [*frames, frames[-1] + 1])
        return [later - earlier for earlier, later in pairwise(marks)]

    def close(self) -> None:  # noqa: B027
        """Lets go of the decoder."""


class PictureClip(Clip):
    """One whose frames are decoded here, and travel as PNG."""

    _last_cut: Mapping[int, bytes] = {}
    """The next may overlap it, and an animation can only be decoded from its start."""

    @abstractmethod
    def pictures(self, frames: Iterable[int]) -> Iterator[Picture]:
        """Ask in rising order."""

    def cut(self, frames: range) -> list[bytes]:
        known = {n: self._last_cut[n] for n in frames if n in self._last_cut}
        new = [number for number in frames if number not in known]
        known |= {n: encode(each, "png") for n, each in zip(new, self.pictures(new), strict=True)}
        self._last_cut = known
        return [known[number] for number in frames]

    def is_transparent(self) -> bool:
        return any(picture.alpha is not None for picture in self.pictures(range(len(self))))

    def weights(self) -> tuple[Pixels, Pixels]:
        some = np.unique(np.linspace(0, len(self) - 1, _WEIGHED_FRAMES).round().astype(int))
        sizes = np.array([len(encode(picture, "png")) for picture in self.pictures(some.tolist())])
        every = np.arange(len(self))
        nearest = sizes[[np.searchsorted(some, every, "right") - 1, np.searchsorted(some, every)]]
        return nearest.min(axis=0), nearest.max(axis=0)


class SegmentWriter(Protocol):
    notes: dict[str, str]

    def add(self, picture: Picture) -> None: ...
    def finish(self) -> list[bytes]: ...


def damaged(kind: str, cause: str) -> CorruptImage:
    return CorruptImage(
        f"The file is {kind}, but {cause}. Send the whole file again, or export it anew."
    )


def boxes(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box of an MP4 or AVIF file in this part, and where its content lies."""
    while start + 8 <= end:
        file.seek(start)
        head = file.read(16)
        size, skipped = int.from_bytes(head[:4], "big") or end - start, 8
        if size == 1:
            size, skipped = int.from_bytes(head[8:], "big"), 16
        if size < skipped:
            return
        yield head[4:8], start + skipped, start + size
        start += size
