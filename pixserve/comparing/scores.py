"""PSNR and SSIM of two pictures in 8 bits, on their colours and on their luma."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..handlers.images.picture import Picture, to_8_bits

Planes = NDArray[np.float32]
Scores = dict[str, float | None]

NAMES = ("psnr", "ssim", "psnr_y", "ssim_y")
IDENTICAL = 100.0
"""The PSNR of equal pictures, in dB, since JSON and means have no use for infinity."""

_LUMA = np.array([65.481, 128.553, 24.966], np.float32) / 255  # BT.601, from 16 to 235
_WINDOW, _SIGMA, _C1, _C2 = 11, 1.5, (0.01 * 255) ** 2, (0.03 * 255) ** 2  # Wang et al., 2004
_BAND = 32
_GAUSSIAN = np.exp(-((np.arange(_WINDOW) - _WINDOW // 2) ** 2) / (2 * _SIGMA**2))
_FILTER = np.array(
    [np.pad(_GAUSSIAN / _GAUSSIAN.sum(), (row, _BAND - 1 - row)) for row in range(_BAND)],
    np.float32,
)
"""Filters a band's columns as one product of matrices, which is NumPy's quickest way."""


def score(first: Picture, second: Picture, border: int = 0) -> Scores:
    """The luma's scores leave out the `border`. A picture under 11 pixels has no SSIM."""
    has_alpha = first.alpha is not None or second.alpha is not None
    border = border if min(first.height, first.width) > 2 * border else 0
    inner = slice(border, first.height - border), slice(border, first.width - border)

    def colours(picture: Picture, rows: slice) -> Planes:
        return planes(picture, rows, has_alpha)

    def luma(picture: Picture, rows: slice) -> Planes:
        rgb = planes(picture, rows, has_alpha)[:3, :, inner[1]]
        return np.tensordot(_LUMA, rgb, 1)[None] + 16

    on_colours = ((colours(first, r), colours(second, r)) for r in _bands(0, first.height))
    on_luma = ((luma(first, r), luma(second, r)) for r in _bands(border, inner[0].stop))
    return dict(zip(NAMES, (*_psnr_and_ssim(on_colours), *_psnr_and_ssim(on_luma)), strict=True))


def planes(picture: Picture, rows: slice, has_alpha: bool) -> Planes:
    """C×H×W. With alpha, that is a fourth plane, and colours count as far as they show."""
    rgb = to_8_bits(picture.rgb[rows]).transpose(2, 0, 1).astype(np.float32, order="C")
    if not has_alpha:
        return rgb
    alpha = np.full_like(rgb[:1], 255)
    if picture.alpha is not None:
        alpha[0] = to_8_bits(picture.alpha[rows])
    return np.concatenate([rgb * (alpha / 255), alpha])


def _bands(top: int, bottom: int) -> Iterator[slice]:
    """They overlap by a window, and keep the memory small and in the cache."""
    return (slice(row, min(row + _BAND + _WINDOW - 1, bottom)) for row in range(top, bottom, _BAND))


def _psnr_and_ssim(bands: Iterator[tuple[Planes, Planes]]) -> tuple[float, float | None]:
    squares, values, similarity, windows = 0.0, 0, 0.0, 0
    for first, second in bands:
        difference = first - second
        squares += float(np.square(difference[:, :_BAND]).sum(dtype=np.float64))
        values += difference[:, :_BAND].size
        if min(first.shape[1:]) >= _WINDOW:
            for total, gap in zip(first + second, difference, strict=True):
                ssim = _ssim(total, gap)
                similarity += float(ssim.sum(dtype=np.float64))
                windows += ssim.size
    psnr = 10 * math.log10(255**2 * values / squares) if squares else IDENTICAL
    return min(psnr, IDENTICAL), similarity / windows if windows else None


def _ssim(total: Planes, gap: Planes) -> Planes:
    """From the planes' sum and difference, which takes four filters and is exact for equal ones."""
    centre = total.mean()  # so that fp32 can hold the variance
    total = total - centre
    down = _filtered(np.stack([total, gap, total * total, gap * gap]))
    total, gap, total_squares, gap_squares = _filtered(down.transpose(0, 2, 1))
    gap *= gap
    variance_of_total, variance_of_gap = total_squares - total * total, gap_squares - gap
    total += centre
    lightness = 1 - 2 * gap / (total * total + gap + 2 * _C1)
    return lightness * (1 - 2 * variance_of_gap / (variance_of_total + variance_of_gap + 2 * _C2))


def _filtered(maps: Planes) -> Planes:
    """Down the columns, wherever the window fits."""
    rows = maps.shape[1] - _WINDOW + 1
    result = np.empty((len(maps), rows, maps.shape[2]), np.float32)
    for row in range(0, rows, _BAND):
        size = min(_BAND, rows - row)
        band = maps[:, row : row + size + _WINDOW - 1]
        np.matmul(_FILTER[:size, : band.shape[1]], band, out=result[:, row : row + size])
    return result
