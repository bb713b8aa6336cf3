"""Two small real photos, for probing a network, judging a runtime and warming up.

portrait.png is cut from NASA's portrait of Eileen Collins (public domain), and coffee.png from a
photo by Rachel Michetti (CC0). Both come through scikit-image.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from ..images.picture import Pixels

PORTRAIT = Path(__file__).with_name("portrait.png")
COFFEE = Path(__file__).with_name("coffee.png")


def sample(path: Path, height: int, width: int) -> Pixels:
    """H×W×3 uint8. Cropped or mirrored to size, since resizing would change its sharpness."""
    with Image.open(path, formats=["PNG"]) as photo:
        pixels = np.asarray(photo)
    spare = [(max(0, pixels.shape[0] - height)) // 2, max(0, pixels.shape[1] - width) // 2]
    pixels = pixels[spare[0] :, spare[1] :][:height, :width]
    missing = ((0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0))
    return np.pad(pixels, missing, mode="symmetric")
