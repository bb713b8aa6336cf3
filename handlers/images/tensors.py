"""Converts between integer pixels and a network's floats, and compares two outputs."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..core.traits import RANGES
from ..errors import InferenceError
from .picture import Pixels


class NotFinite(InferenceError):
    def __init__(
        self,
        message: str = "The network returned NaN or infinity for this image. "
        "Check the model's `range` setting and its weights.",
    ) -> None:
        super().__init__(message)


def to_tensor(pixels: Pixels, value_range: str, device: torch.device) -> Tensor:
    """H×W×3 integers to 1×3×H×W floats, channels last."""
    low, high = RANGES[value_range]
    if pixels.dtype == np.uint8:
        # Bytes cross to a GPU four times faster than floats.
        tensor = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        tensor = tensor.pin_memory() if device.type == "cuda" else tensor
        tensor = tensor.to(device, non_blocking=device.type == "cuda").float()
    else:
        tensor = torch.from_numpy(pixels.astype(np.float32, order="C")).to(device)
    tensor.mul_((high - low) / np.iinfo(pixels.dtype).max).add_(low)
    return tensor.unsqueeze(0).permute(0, 3, 1, 2)


def write_pixels(tensor: Tensor, value_range: str, target: Pixels) -> None:
    """Rounds the top left of a 1×3×H×W output into `target`, H'×W'×3."""
    low, high = RANGES[value_range]
    peak = np.iinfo(target.dtype).max
    levels = tensor[0, :, : target.shape[0], : target.shape[1]].permute(1, 2, 0).float()
    levels = levels * (peak / (high - low))
    if not math.isfinite(levels.sum()):
        raise NotFinite
    levels.add_(0.5 - low * peak / (high - low)).clamp_(0, peak)
    if target.dtype == np.uint8:
        torch.from_numpy(target).copy_(levels if levels.is_cpu else levels.byte())
    else:
        target[...] = levels.cpu().numpy()


IDENTICAL_DB = 99.0


def psnr(first: Tensor, second: Tensor, bounds: tuple[float, float] = (0.0, 1.0)) -> float:
    """PSNR in dB after clamping to `bounds`, as encoding would. 0 for NaN or unequal shapes."""
    if first.shape != second.shape or not (first.isfinite().all() and second.isfinite().all()):
        return 0.0
    low, high = bounds
    first, second = (tensor.float().cpu().clamp(low, high) for tensor in (first, second))
    error = float(((first - second) / (high - low)).square().mean())
    return min(IDENTICAL_DB, -10 * math.log10(error)) if error else IDENTICAL_DB


def agreement(values: Tensor, expected: Tensor) -> float:
    """The PSNR of values whose range is not known, against the largest that is expected."""
    peak = float(expected.abs().max()) or 1
    return psnr(values, expected, (-peak, peak))
