"""The one form that an image takes between decoding and encoding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]


_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Metadata:
    """What a file said beside its pixels."""

    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Picture:
    """An upright sRGB image."""

    rgb: Pixels
    """H×W×3, uint8 or uint16, using the type's whole range."""
    alpha: Pixels | None = None
    """H×W, of the same type, not premultiplied. None when the image is opaque."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """What the caller should know; `{"Frames": …}` becomes the header `X-Pixserve-Frames`."""
    metadata: Metadata | None = None
    """None unless the caller has asked for `metadata=keep`."""
    frames: int = 1
    """How many frames or pages its file has. This is the first."""
    full_size: tuple[int, int] | None = None
    """The upright photo's height and width, if `max_side` has shrunk it."""

    @property
    def height(self) -> int:
        return int(self.rgb.shape[0])

    @property
    def width(self) -> int:
        return int(self.rgb.shape[1])

    def noting(self, notes: Mapping[str, str]) -> Picture:
        return replace(self, notes={**self.notes, **notes})

    def to_array(self) -> Pixels:
        """H×W×3, or H×W×4 with alpha."""
        return self.rgb if self.alpha is None else np.dstack([self.rgb, self.alpha])

    def to_pil(self) -> Image.Image:
        """An RGB or RGBA image. Pillow has no 16-bit colour mode, so those are rounded to 8."""
        image = Image.fromarray(to_8_bits(self.to_array()))
        if self.metadata:
            image.info.update({key: kept for key, kept in vars(self.metadata).items() if kept})
        return image

    def with_depth(self, dtype: np.dtype[Any]) -> Picture:
        """The same picture in uint8 or uint16."""
        if dtype == self.rgb.dtype:
            return self
        convert = to_8_bits if dtype == np.uint8 else lambda levels: levels * np.uint16(257)
        alpha = None if self.alpha is None else convert(self.alpha)
        return replace(self, rgb=convert(self.rgb), alpha=alpha)


def to_8_bits(pixels: Pixels) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    result = np.empty(pixels.shape, np.uint8)
    step = max(1, _BLOCK_VALUES * len(pixels) // max(1, pixels.size))
    for top in range(0, len(pixels), step):
        result[top : top + step] = (pixels[top : top + step].astype(np.uint32) + 128) // 257
    return result
