"""Turns stored samples into a picture: straight alpha, sRGB, upright."""

from __future__ import annotations

import numpy as np

from ..picture import Picture, Pixels
from .colour import to_srgb
from .orientation import upright
from .raster import Raster, row_blocks


def develop(raster: Raster) -> Picture:
    alpha = raster.alpha
    if alpha is not None and alpha.min() == np.iinfo(alpha.dtype).max:
        alpha = None
    if alpha is not None and raster.premultiplied:
        _unpremultiply(raster.colour, alpha)
    rgb = upright(to_srgb(raster), raster.orientation)
    if alpha is not None:
        alpha = upright(alpha[..., None], raster.orientation)[..., 0]
    if raster.frames > 1:
        raster.notes["Frames"] = f"first of {raster.frames}"
    return Picture(rgb, alpha, raster.notes, frames=raster.frames)


def _unpremultiply(colour: Pixels, alpha: Pixels) -> None:
    peak = np.iinfo(colour.dtype).max
    for rows in row_blocks(*alpha.shape):
        cover = alpha[rows, :, None].astype(np.uint32)
        straight = (colour[rows].astype(np.uint32) * peak + cover // 2) // np.maximum(cover, 1)
        colour[rows] = np.minimum(straight, peak)
