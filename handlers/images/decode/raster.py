"""What a format's reader hands back: the samples as stored, and how to interpret them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...errors import TooLarge
from ..picture import Pixels

Admit = Callable[[int, int], None]

_BLOCK_PIXELS = 1 << 17


class Damaged(Exception):
    """A fault in a file. The text completes "The file is a PNG image, but …"."""


class CutShort(Damaged):
    def __init__(self) -> None:
        super().__init__("it is cut short")


def check_limit(count: int, most: int, what: str) -> None:
    """Bounds the parts of a file that take time to read and bring no pixels."""
    if count > most:
        raise TooLarge(
            f"The file has over {most:,} {what}, far more than a real picture has. "
            "Export it anew from an image editor."
        )


@dataclass
class Raster:
    colour: Pixels
    """H×W×1 (grey), ×3 (RGB) or ×4 (CMYK, 0 is no ink); uint8 or uint16. May be overwritten."""
    alpha: Pixels | None = None
    premultiplied: bool = False
    orientation: int = 1
    frames: int = 1
    icc: bytes | None = None
    """Empty when the file has a profile that could not be extracted."""
    cicp: tuple[int, int] | None = None
    """The ITU-T H.273 codes of the primaries and of the transfer curve."""
    hdr_peak: float | None = None
    """The light that becomes white, where that is not to be measured in this picture."""
    gamma: float | None = None
    chromaticity: tuple[float, ...] | None = None
    """x and y of white, red, green and blue."""
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def interleaved(cls, samples: Pixels) -> Raster:
        """From H×W×C samples that are grey, grey + alpha, RGB or RGBA."""
        if samples.shape[2] in (2, 4):
            return cls(samples[..., :-1], samples[..., -1])
        return cls(samples)


def row_blocks(height: int, width: int) -> Iterator[slice]:
    """Runs of rows small enough for their temporaries to stay in cache."""
    step = max(1, _BLOCK_PIXELS // width)
    for top in range(0, height, step):
        yield slice(top, min(top + step, height))
