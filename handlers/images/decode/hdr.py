"""Tone-maps HDR pictures, in the PQ or the HLG curve of ITU-R BT.2100, to sRGB."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..picture import Pixels
from . import spaces

CURVES = {16: "PQ", 18: "HLG"}
"""By their codes in ITU-T H.273."""

_WHITE_NITS = 203
"""What ITU-R BT.2408 takes for the white of paper, which becomes sRGB's white."""
_HLG_DISPLAY_NITS, _HLG_GAMMA = 1000, 1.2
_LUMINANCE = (0.2126, 0.7152, 0.0722)
_SAMPLED_SIDE = 512
_PEAK_PERCENTILE = 99.9


def tone_mapping(
    samples: Pixels, primaries: int, curve: int, peak: float | None = None
) -> Callable[[Pixels], Pixels]:
    """A conversion for any rows of these samples. It dims only a picture that exceeds white."""
    brightest = peak_of(samples, primaries, curve) if peak is None else peak

    def convert(part: Pixels) -> Pixels:
        planes = _light(part, primaries, curve)
        gain = _roll_off(np.max(planes, axis=0), brightest) if brightest > 1 else 1
        return spaces.encoded([plane * gain for plane in planes], part.dtype)

    return convert


def peak_of(samples: Pixels, primaries: int, curve: int) -> float:
    """The picture's brightest light, a few stray pixels aside, in multiples of white."""
    down, across = (1 + side // _SAMPLED_SIDE for side in samples.shape[:2])
    planes = _light(samples[::down, ::across], primaries, curve)
    return float(np.percentile(np.max(planes, axis=0), _PEAK_PERCENTILE))


def _light(part: Pixels, primaries: int, curve: int) -> list[Pixels]:
    planes = [np.maximum(plane, 0) for plane in _space(primaries, curve).to_linear(part)]
    if CURVES[curve] == "PQ":
        return planes
    # HLG holds the scene's light, which a display shows with more contrast.
    gain = sum(map(np.multiply, _LUMINANCE, planes)) ** (_HLG_GAMMA - 1)
    return [plane * gain * (_HLG_DISPLAY_NITS / _WHITE_NITS) for plane in planes]


@lru_cache(4)
def _space(primaries: int, curve: int) -> spaces.Space:
    table = (_pq if CURVES[curve] == "PQ" else _hlg)(spaces.levels())
    return spaces.Space([table], spaces.cicp_to_xyz(primaries))


def _roll_off(brightest: Pixels, peak: float) -> Pixels:
    """The gain that keeps all below a knee, and brings `peak` to white on Reinhard's curve.

    All three channels get the same gain, so hues stay as they are.
    """
    knee = (1 + 1 / peak) / 2
    level = np.maximum(brightest, knee)
    over, white = (level - knee) / (1 - knee), (peak - knee) / (1 - knee)
    mapped = knee + (1 - knee) * over * (1 + over / white**2) / (1 + over)
    return np.minimum(mapped, 1) / level


def _pq(coded: Pixels) -> Pixels:
    root = coded ** (32 / 2523)
    share = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 299 / 16 * root)) ** (8192 / 1305)
    return share * (10_000 / _WHITE_NITS)


def _hlg(coded: Pixels) -> Pixels:
    upper = (np.exp((coded - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(coded <= 0.5, coded**2 / 3, upper)
