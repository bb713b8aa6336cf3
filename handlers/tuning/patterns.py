"""Pictures that are unlike photos, on which 16-bit arithmetic goes wrong first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..images.picture import Pixels

_TEXT = "Quartz jug 07, #vex & Whom? " * 12


def patterns(height: int, width: int) -> Iterator[tuple[str, Pixels]]:
    """Each with its name, as an error would give it."""
    rows, columns = np.indices((height, width))
    yield "a checkerboard", _rgb((rows + columns) % 2)
    # Every grey dithers to another texture.
    ramp = Image.linear_gradient("L").resize((width, height))
    yield "a 1-bit dither", _rgb(ramp.convert("1"))
    page, font = Image.new("1", (width, height), 1), ImageFont.load_default_imagefont()
    for top in range(0, height, 10):
        ImageDraw.Draw(page).text((1, top), _TEXT[top % 28 :], 0, font)
    yield "text", _rgb(page)


def _rgb(bits: object) -> Pixels:
    return np.dstack([np.where(np.asarray(bits), 255, 0).astype(np.uint8)] * 3)
