"""The one form that an image takes between decoding and encoding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Picture:
    """An upright sRGB image with no metadata."""

    rgb: Pixels
    """H×W×3, uint8 or uint16, using the type's whole range."""
    alpha: Pixels | None = None
    """H×W, of the same type, not premultiplied. None when the image is opaque."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """What the caller should know; `{"Frames": …}` becomes the header `X-Pixserve-Frames`."""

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
        return Image.fromarray(to_8_bits(self.to_array()))


def to_8_bits(pixels: Pixels) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)
