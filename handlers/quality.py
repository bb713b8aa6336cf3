"""How close two pictures are."""

from __future__ import annotations

import math

from torch import Tensor

IDENTICAL_DB = 99.0


def psnr(first: Tensor, second: Tensor, bounds: tuple[float, float] = (0.0, 1.0)) -> float:
    """PSNR in dB after clamping to `bounds`, as encoding would. 0 for NaN or unequal shapes."""
    if first.shape != second.shape or not (first.isfinite().all() and second.isfinite().all()):
        return 0.0
    low, high = bounds
    first, second = (tensor.float().cpu().clamp(low, high) for tensor in (first, second))
    error = float(((first - second) / (high - low)).square().mean())
    return min(IDENTICAL_DB, -10 * math.log10(error)) if error else IDENTICAL_DB
