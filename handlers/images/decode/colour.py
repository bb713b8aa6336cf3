"""Picks the colour description that a viewer would honour, and converts to sRGB by it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..picture import Pixels
from . import hdr, icc, spaces
from .raster import Raster, row_blocks


def to_srgb(raster: Raster) -> Pixels:
    """H×W×3 in the raster's type. May reuse its memory and add to its notes."""
    colour = raster.colour
    height, width, channels = colour.shape
    convert = _conversion(raster)
    if convert is None:
        if channels != 4:
            return colour if channels == 3 else np.dstack([colour] * 3)
        convert = _plain_inks
    rgb = colour if channels == 3 else np.empty((height, width, 3), colour.dtype)
    for rows in row_blocks(height, width):
        rgb[rows] = convert(colour[rows])
    return rgb


def _conversion(raster: Raster) -> Callable[[Pixels], Pixels] | None:
    """None when the samples are to be taken as they are."""
    for primaries, curve in filter(None, (raster.cicp, icc.cicp_in(raster.icc or b""))):
        if curve in hdr.CURVES and raster.colour.shape[2] != 4:
            raster.notes["Profile"] = f"tone-mapped from HDR ({hdr.CURVES[curve]})"
            return hdr.tone_mapping(raster.colour, primaries, curve, raster.hdr_peak)
    if raster.icc is not None:
        try:
            return icc.conversion(raster.icc, raster.colour.shape[2], raster.colour.itemsize)
        except icc.UnusableProfile as error:
            raster.notes["Profile"] = f"ignored: {error}"
    space = None
    if raster.cicp is not None:
        space = spaces.from_cicp(*raster.cicp)
    elif raster.gamma is not None:
        space = spaces.from_gamma(raster.gamma, raster.chromaticity)
    return None if space is None else space.to_srgb


def _plain_inks(cmyk: Pixels) -> Pixels:
    peak = np.iinfo(cmyk.dtype).max
    *inks, black = (peak - cmyk[..., n].astype(f"u{2 * cmyk.itemsize}") for n in range(4))
    return np.stack([((light * black + peak // 2) // peak).astype(cmyk.dtype) for light in inks], 2)
