"""Takes pixels and colour information out of a Pillow image.

Readers build a format's Pillow class themselves. `Image.open` would try other decoders, and
would apply Pillow's size limit before the caller's.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from ..picture import Pixels
from . import levels, orientation
from .raster import Raster, row_blocks

_READ_AS_STORED = {"L", "LA", "La", "RGB", "RGBA", "RGBa", "CMYK", "I", "F"}


class _SizeGuard:
    """Pillow's limit is a global, so it is lifted only while an admitted image needs that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._saved: int | None = None

    @contextmanager
    def allowing(self, pixels: int) -> Iterator[None]:
        with self._lock:
            limit = self._saved if self._holders else Image.MAX_IMAGE_PIXELS
            # For AVIF it is halved, and counts the padding of a grid's tiles.
            lifted = limit is not None and pixels > limit // 4
            if lifted:
                self._saved, Image.MAX_IMAGE_PIXELS = limit, None
                self._holders += 1
        try:
            yield
        finally:
            if lifted:
                with self._lock:
                    self._holders -= 1
                    if not self._holders:
                        Image.MAX_IMAGE_PIXELS = self._saved


allowing = _SizeGuard().allowing


def to_raster(image: Image.Image) -> Raster:
    with allowing(image.width * image.height):
        image.load()
    info, mode = image.info, image.mode
    notes: dict[str, str] = {}
    if mode in _READ_AS_STORED or mode.startswith("I;16"):
        samples = to_array(image)
    elif mode in ("P", "PA"):
        samples = to_array(image, "RGBA" if image.has_transparency_data else "RGB")
    else:
        samples = to_array(image, "L" if mode == "1" else "RGB")
    key = info.get("transparency") if mode in ("1", "L", "I", "I;16", "RGB") else None
    visible = (samples != key).any(axis=2) if isinstance(key, int | tuple) else None
    if mode in ("I", "F"):
        samples = levels.fitted(samples, notes)

    raster = Raster(samples) if mode == "CMYK" else Raster.interleaved(samples)
    if visible is not None:
        raster.alpha = visible.astype(samples.dtype) * np.iinfo(samples.dtype).max
    raster.notes = notes
    raster.premultiplied = mode in ("La", "RGBa")
    raster.orientation = orientation.from_exif(info.get("exif"))
    if info.get("icc_profile") and mode != "LAB":
        raster.icc = info["icc_profile"] if isinstance(info["icc_profile"], bytes) else b""
    if "srgb" not in info and mode != "CMYK":
        raster.gamma, raster.chromaticity = info.get("gamma"), info.get("chromaticity")
    return raster


def to_array(image: Image.Image, mode: str | None = None) -> Pixels:
    """H×W×C, writable, in native byte order. `np.array(image)` would hold two more copies."""
    width, height = image.size
    result = np.empty(0)
    for rows in row_blocks(height, width):
        with allowing(width * (rows.stop - rows.start)):
            part = image.crop((0, rows.start, width, rows.stop))
        block = np.atleast_3d(np.asarray(part.convert(mode) if mode else part))
        if rows.start == 0:
            result = np.empty((height, *block.shape[1:]), block.dtype.newbyteorder("="))
        result[rows] = block
    return result
