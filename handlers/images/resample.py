"""Resizes pictures and alpha, and chooses the colour that a network sees under transparency."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from PIL import Image

from .picture import Picture, Pixels

_BLOCK_PIXELS = 1 << 20
_LANCZOS = Image.Resampling.LANCZOS


def shrink(picture: Picture, max_side: int) -> Picture:
    """The picture with its longer side at most `max_side`."""
    return resize(picture, *size_within(picture.height, picture.width, max_side))


def size_within(height: int, width: int, max_side: int) -> tuple[int, int]:
    if (longer := max(height, width)) <= max_side:
        return height, width
    return max(1, round(height * max_side / longer)), max(1, round(width * max_side / longer))


def resize(
    picture: Picture, height: int, width: int, kernel: Image.Resampling = _LANCZOS
) -> Picture:
    if (height, width) == (picture.height, picture.width):
        return picture
    dtype = picture.rgb.dtype
    if picture.alpha is None and dtype == np.uint8:
        resized = Image.fromarray(picture.rgb).resize((width, height), kernel)
        return replace(picture, rgb=np.array(resized))

    # Colour is weighted by alpha, so that what is hidden does not bleed into what is seen.
    size = (height, width, kernel)
    coverage = None if picture.alpha is None else _resized(picture.alpha, None, *size)
    rgb = np.empty((height, width, 3), dtype)
    for channel in range(3):
        plane = _resized(picture.rgb[..., channel], picture.alpha, *size)
        if coverage is not None:
            plane /= np.maximum(coverage, 0.25)
        rgb[..., channel] = _rounded(plane, picture.rgb)
    alpha = None if coverage is None else _rounded(coverage, picture.rgb)
    return replace(picture, rgb=rgb, alpha=alpha)


def scale_alpha(alpha: Pixels, height: int, width: int) -> Pixels:
    """Bilinear: a kernel with negative lobes would dent the opaque area beside an edge."""
    if alpha.shape == (height, width):
        return alpha
    return np.array(Image.fromarray(alpha).resize((width, height), Image.Resampling.BILINEAR))


def fill_transparent(picture: Picture) -> Pixels:
    """RGB in which each fully transparent pixel has the colour of a visible one near it."""
    if picture.alpha is None or picture.alpha.all() or not picture.alpha.any():
        return picture.rgb
    # With a fourth sample a pixel is one machine word, which NumPy moves far faster.
    padded = np.zeros((picture.height, picture.width, 4), picture.rgb.dtype)
    for channel in range(3):
        padded[..., channel] = picture.rgb[..., channel]
    _spread(padded.view(f"u{4 * padded.itemsize}")[..., 0], picture.alpha > 0)
    return np.stack([padded[..., channel] for channel in range(3)], axis=-1)


def _spread(colours: Pixels, known: Pixels) -> None:
    """Fills in place: two pixels outwards at this size, and the rest from half the size."""
    for _ in range(2):
        for plane, mask in ((colours, known), (colours.T, known.T)):
            for target, source in ((np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])):
                edge = mask[source] > mask[target]
                np.copyto(plane[target], plane[source], where=edge)
                mask[target] |= edge
    if known.all():
        return
    coarse = colours[::2, ::2].copy()
    _spread(coarse, known[::2, ::2].copy())
    height, width = known.shape
    widened = coarse.repeat(2, axis=1)[:, :width]
    np.copyto(colours[::2], widened, where=~known[::2])
    np.copyto(colours[1::2], widened[: height // 2], where=~known[1::2])


def _resized(
    plane: Pixels, weights: Pixels | None, height: int, width: int, kernel: Image.Resampling
) -> Pixels:
    """float32. Rows are narrowed in blocks, so the full-size plane is never held as floats."""
    narrow = Image.new("F", (width, len(plane)))
    step = max(1, _BLOCK_PIXELS // plane.shape[1])
    for top in range(0, len(plane), step):
        block = plane[top : top + step].astype(np.float32)
        if weights is not None:
            block *= weights[top : top + step]
        narrow.paste(Image.fromarray(block).resize((width, len(block)), kernel), (0, top))
    return np.array(narrow.resize((width, height), kernel))


def _rounded(plane: Pixels, like: Pixels) -> Pixels:
    return np.rint(plane, out=plane).clip(0, np.iinfo(like.dtype).max, out=plane).astype(like.dtype)
