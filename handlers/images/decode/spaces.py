"""Colour spaces made of tone curves and a matrix, converted to sRGB at full 16-bit precision."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..picture import Pixels

_D65 = (0.3127, 0.3290)
_SRGB = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_CICP_PRIMARIES = {
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3_PRIMARIES),
    12: (*_D65, *_P3_PRIMARIES),
}
# Browsers show the remaining SDR curves, BT.709's among them, as sRGB.
_CICP_EXPONENTS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_D50_XYZ = (0.9642, 1.0, 0.8249)
_BRADFORD = ((0.8951, 0.2664, -0.1614), (-0.7502, 1.7135, 0.0367), (0.0389, -0.0685, 1.0296))


class Space:
    def __init__(self, curves: Sequence[Pixels], to_xyz: Pixels | None) -> None:
        """`curves`: linear light at each of `levels()`, one for all channels or one for each.

        `to_xyz`: linear RGB to D50 XYZ, or None for sRGB's primaries.
        """
        self._curves = [np.asarray(curve, np.float32) for curve in curves]
        self._matrix = None
        if to_xyz is not None:
            self._matrix = np.linalg.solve(_to_xyz(_SRGB), to_xyz).astype(np.float32)

    def to_srgb(self, samples: Pixels) -> Pixels:
        """H×W×1 or H×W×3 in; H×W×3 of the same type out."""
        return encoded(self.to_linear(samples), samples.dtype)

    def to_linear(self, samples: Pixels) -> list[Pixels]:
        """The light in each of sRGB's primaries, which may lie outside 0..1."""
        peak = np.iinfo(samples.dtype).max
        planes = [
            self._curves[channel % len(self._curves)][:: 65535 // peak].take(
                samples[..., channel % samples.shape[2]]
            )
            for channel in range(3)
        ]
        if self._matrix is not None:
            planes = [r * planes[0] + g * planes[1] + b * planes[2] for r, g, b in self._matrix]
        return planes


def encoded(planes: Sequence[Pixels], dtype: np.dtype) -> Pixels:
    """H×W×3 sRGB samples, from the light in each primary."""
    result = np.empty((*planes[0].shape, 3), dtype)
    for channel, plane in enumerate(planes):
        light = plane.clip(0, 1)
        coded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        result[..., channel] = np.rint(coded * np.iinfo(dtype).max)
    return result


@cache
def levels() -> Pixels:
    """Every 16-bit level, as 0..1."""
    return np.linspace(0, 1, 65536)


def from_cicp(primaries: int, transfer: int) -> Space | None:
    """None when the codes mean sRGB, or as good as."""
    to_xyz, exponent = cicp_to_xyz(primaries), _CICP_EXPONENTS.get(transfer)
    if to_xyz is None and exponent in (None, 2.2):
        return None
    x = levels()
    if exponent is None:
        curve = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    else:
        curve = x**exponent
    return Space([curve], to_xyz)


def cicp_to_xyz(primaries: int) -> Pixels | None:
    return _to_xyz(_CICP_PRIMARIES[primaries]) if primaries in _CICP_PRIMARIES else None


def from_gamma(gamma: float, chromaticity: Sequence[float] | None) -> Space | None:
    """From PNG's gAMA and cHRM. None when they are nonsense or the usual stand-in for sRGB."""
    if not 0.01 <= gamma <= 10:
        return None
    to_xyz = None
    if chromaticity is not None and not np.allclose(chromaticity, _SRGB, atol=0.01):
        try:
            with np.errstate(all="raise"):
                to_xyz = _to_xyz(chromaticity)
        except (np.linalg.LinAlgError, FloatingPointError):
            to_xyz = None
    if to_xyz is None and abs(gamma * 2.2 - 1) < 0.05:
        return None
    return Space([levels() ** (1 / gamma)], to_xyz)


def _to_xyz(chromaticity: Sequence[float]) -> Pixels:
    x, y = np.reshape(chromaticity, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white, primaries = points[:, 0] / y[0], points[:, 1:]
    cones = np.array(_BRADFORD)
    adapt = np.linalg.solve(cones, np.diag((cones @ _D50_XYZ) / (cones @ white)) @ cones)
    return adapt @ (primaries * np.linalg.solve(primaries, white))
