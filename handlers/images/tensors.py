"""Converts between integer pixels and a network's floats, and compares two outputs."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..core.traits import RANGES
from ..devices.openmp import sparing_the_team
from ..errors import InferenceError
from .frames import as_levels, peak_of
from .picture import Pixels


class NotFinite(InferenceError):
    def __init__(
        self,
        message: str = "The network returned NaN or infinity for this image. "
        "Check the model's `range` setting and its weights.",
    ) -> None:
        super().__init__(message)


def to_tensor(pixels: Pixels | Tensor, value_range: str, device: torch.device) -> Tensor:
    """H×W×C levels on any device to 1×C×H×W floats, channels last."""
    low, high = RANGES[value_range]
    levels = pixels[None] if isinstance(pixels, Tensor) else as_levels(pixels)
    if device.type == "cuda" and levels.is_cpu:  # levels cross to a GPU faster than floats
        levels = levels.pin_memory().to(device, non_blocking=True)
    # Apple's GPUs take no uint16 in torch 2.6.
    with sparing_the_team(levels):
        is_bytes = levels.dtype == torch.uint8
        floats = levels.to(device).float() if is_bytes else levels.float().to(device)
        floats.mul_((high - low) / peak_of(levels))
        return (floats.add_(low) if low else floats).permute(0, 3, 1, 2)


def write_pixels(tensor: Tensor, value_range: str, target: Pixels | Tensor) -> None:
    """Rounds the top left of a 1×C×H×W output into `target`, H'×W'×C on any device."""
    low, high = RANGES[value_range]
    target = target if isinstance(target, Tensor) else torch.from_numpy(target)
    peak = peak_of(target)
    levels = tensor[0, :, : target.shape[0], : target.shape[1]].permute(1, 2, 0)
    with sparing_the_team(levels):
        gain = peak / (high - low)
        levels = torch.add(0.5 - low * gain, levels.float(), alpha=gain)
        if not math.isfinite(levels.sum()):
            raise NotFinite
        levels.clamp_(0, peak)
        if levels.is_cpu and not levels.is_contiguous():
            # A copy would move one value at a time, where this transposes with vectors.
            planes = levels.permute(2, 0, 1).reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
            levels = torch.channel_shuffle(planes, levels.shape[2]).view(levels.shape)
        if levels.device != target.device:
            levels = levels.byte() if target.dtype == torch.uint8 else levels.to(target.device)
        if levels.is_cpu and levels.is_contiguous() and target.is_cpu:  # numpy's cast is vectorised
            np.copyto(target.numpy(), levels.detach().numpy(), "unsafe")
        else:
            target.copy_(levels)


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
