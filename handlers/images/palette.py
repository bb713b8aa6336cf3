"""Reduces a picture to a palette. It does not dither, which would make a still background crawl."""

from __future__ import annotations

import numpy as np
from PIL import Image

from .picture import Pixels

_CUT_SAMPLES, _REFINING_SAMPLES, _ROUNDS = 2048, 8192, 3
_BLOCK = 1024
"""So many colours' distances from a palette stay in the cache."""

CLASS_COLOURS = np.array(
    [
        [sum((n >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)]
        for n in range(256)
    ],
    np.uint8,
)
"""The colours of Pascal VOC's classes, which deal the bits of an index out to the channels."""


def quantise(rgb: Pixels, most: int) -> tuple[Pixels, Pixels]:
    """From H×W×3 bytes to H×W indices and their colours. Up to `most` colours are kept exactly."""
    red, green, blue = (rgb[..., channel].ravel().astype("<u4") for channel in range(3))
    keys, places = np.unique(red | green << 8 | blue << 16, return_inverse=True)
    colours = keys.view(np.uint8).reshape(-1, 4)[:, :3]
    if len(colours) > most:
        # A rare colour would seldom be drawn among the pixels alone.
        draw = np.random.default_rng(0).integers
        drawn = places[draw(len(places), size=_REFINING_SAMPLES)]
        drawn[::4] = draw(len(colours), size=len(drawn[::4]))
        palette = _palette(colours[drawn], most)
        colours, places = palette, _nearest(colours, palette)[places]
    return places.astype(np.uint8).reshape(rgb.shape[:2]), colours


def _palette(samples: Pixels, most: int) -> Pixels:
    """Median cut, refined by k-means. On all pixels, Pillow's takes ten times as long."""
    cut = Image.fromarray(samples[None, :_CUT_SAMPLES]).quantize(most, Image.Quantize.MEDIANCUT)
    palette = np.array(cut.getpalette(), np.uint8).reshape(-1, 3)
    for _ in range(_ROUNDS):
        owners = _nearest(samples, palette)
        counts = np.bincount(owners, minlength=len(palette))
        sums = np.stack([np.bincount(owners, each, len(palette)) for each in samples.T], 1)
        palette[counts > 0] = np.rint(sums[counts > 0] / counts[counts > 0, None])
    return palette


def _nearest(colours: Pixels, palette: Pixels) -> Pixels:
    """All products are whole numbers that fp32 holds, so every machine finds the same."""
    centres = palette.astype(np.float32)
    weights = np.vstack([-2 * centres.T, np.square(centres).sum(1)])
    points = np.column_stack([colours, np.ones(len(colours), np.uint8)]).astype(np.float32)
    blocks = (points[start : start + _BLOCK] for start in range(0, len(points), _BLOCK))
    return np.concatenate([(block @ weights).argmin(1).astype(np.uint8) for block in blocks])
