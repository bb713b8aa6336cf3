"""Gives a photo a classifier's shape as its training did: by stretching, cropping or padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL.Image import Resampling

from ..core.settings import Settings
from ..errors import SettingsError
from ..images import resample
from ..images.picture import Picture

FITTING = ("input_fit", "crop_pct", "pad_level", "interpolation")
_MOST_SPARE = 8
"""A photo that is longer than its crop by more is cut first, so that a strip costs no memory."""


@dataclass(frozen=True)
class Fitting:
    fit: str = "stretch"
    share: float = 1
    level: int = 0
    kernel: Resampling = Resampling.BILINEAR

    @classmethod
    def of(cls, settings: Settings, usual: Settings) -> Fitting:
        """`usual` holds where the settings are silent."""
        says_how = settings.input_fit or settings.crop_pct or settings.pad_level is not None
        given = settings if says_how else usual
        implied = {"cover": given.crop_pct, "contain": given.pad_level}
        fits = {fit for fit, value in implied.items() if value is not None}
        if len(fits := fits | ({given.input_fit} if given.input_fit else set())) > 1:
            raise SettingsError(
                "`crop_pct` is for input_fit=cover, and `pad_level` for input_fit=contain. "
                "Leave out what does not belong."
            )
        kernel = Resampling[(settings.interpolation or usual.interpolation or "bilinear").upper()]
        return cls(min(fits, default="stretch"), given.crop_pct or 1, given.pad_level or 0, kernel)

    def __call__(self, photo: Picture, height: int, width: int) -> Picture:
        if self.fit == "stretch":
            return resample.resize(photo, height, width, self.kernel)
        if self.fit == "contain":
            scale = min(height / photo.height, width / photo.width)
            rows, columns = (max(1, round(side * scale)) for side in (photo.height, photo.width))
            return _padded(
                resample.resize(photo, rows, columns, self.kernel), height, width, self.level
            )
        # These round as torchvision's Resize and CenterCrop do.
        outer = _floor(height / self.share), _floor(width / self.share)
        scale = max(outer[0] / photo.height, outer[1] / photo.width)
        photo = _centre(photo, *(1 + int(_MOST_SPARE * side / scale) for side in outer))
        sides = _floor(photo.height * scale), _floor(photo.width * scale)
        return _centre(resample.resize(photo, *sides, self.kernel), height, width)


def _floor(length: float) -> int:
    return int(length + 1e-6)


def _centre(photo: Picture, height: int, width: int) -> Picture:
    top, left = (max(0, round(spare / 2)) for spare in (photo.height - height, photo.width - width))
    part = np.s_[top : top + height, left : left + width]
    return Picture(photo.rgb[part], None if photo.alpha is None else photo.alpha[part])


def _padded(photo: Picture, height: int, width: int, level: int) -> Picture:
    margins = [(n // 2, n - n // 2) for n in (height - photo.height, width - photo.width)]
    peak = np.iinfo(photo.rgb.dtype).max
    rgb = np.pad(photo.rgb, [*margins, (0, 0)], constant_values=level * peak // 255)
    alpha = None if photo.alpha is None else np.pad(photo.alpha, margins, constant_values=peak)
    return Picture(rgb, alpha)
