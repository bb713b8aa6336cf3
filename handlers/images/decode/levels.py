"""Scales samples of any numeric type to uint8 or uint16."""

from __future__ import annotations

import numpy as np

from ..picture import Pixels
from .raster import row_blocks


def scaled(samples: Pixels, black: float, white: float, dtype: type[np.integer]) -> Pixels:
    """Maps `black`..`white` to the whole range of `dtype`. NaN becomes black."""
    peak = np.iinfo(dtype).max
    result = np.empty(samples.shape, dtype)
    for rows in row_blocks(*samples.shape[:2]):
        with np.errstate(all="ignore"):
            block = (samples[rows].astype(np.float64) - black) * (peak / (white - black))
        result[rows] = np.rint(np.nan_to_num(block, copy=False).clip(0, peak))
    return result


def fitted(samples: Pixels, notes: dict[str, str]) -> Pixels:
    """For image files whose type has no natural white: floats, signed and 32-bit integers."""
    low, high, whole = 0.0, 0.0, True
    for rows in row_blocks(*samples.shape[:2]):
        block = samples[rows][np.isfinite(samples[rows])]
        low, high = min(low, float(block.min(initial=0))), max(high, float(block.max(initial=0)))
        whole = whole and bool((block == np.rint(block)).all())
    is_float = samples.dtype.kind == "f"
    if low == 0:
        if is_float and high <= 1:
            return scaled(samples, 0, 1, np.uint16)
        if whole and high <= 255:
            return scaled(samples, 0, 255, np.uint8)
        if whole and high <= 65535:
            return scaled(samples, 0, 65535, np.uint16)
    high = max(high, 1)
    notes["Levels"] = f"scaled from {low:.6g}..{high:.6g}"
    return scaled(samples, low, high, np.uint16)
