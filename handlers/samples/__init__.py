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


def portrait_matte() -> Pixels:
    """16×16: 1 where the portrait shows its subject, as MediaPipe's selfie segmenter marks her."""
    starts = (0, 6, 5, 5, 5, 6, 5, 3, 3, 2, 1, 0, 0, 0, 0, 0)
    stops = (0, 10, 11, 11, 11, 10, 9, 9, 10, 11, 12, 13, 13, 13, 13, 12)
    return np.array([[a <= x < b for x in range(16)] for a, b in zip(starts, stops, strict=True)])
