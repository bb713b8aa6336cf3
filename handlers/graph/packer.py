"""The conversions around a band run, in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core.arena import Arena
from ..images.picture import Pixels
from ..images.tensors import write_pixels

Narrowed = tuple[Tensor, Tensor]
"""16-bit levels, and the scales that turn them back into values."""

_LEVELS = 32_000
_STRIP_ROWS = 256
_GPU_STRIP_ROWS = 2048
"""More, because the CPU waits for the GPU after each strip."""


class Packer:
    """Converts rows to 16 bits and back, and to pixels. A runtime may bring a faster one."""

    def __init__(self) -> None:
        self.arena = Arena()

    def hold(self, band: Tensor) -> Tensor:
        """A band that is kept for long. Among the heap's temporaries it would fragment it."""
        if not band.is_cpu:
            return band
        _, channels, height, width = band.shape
        return (
            self.arena.empty((1, height, width, channels), band.dtype)
            .permute(0, 3, 1, 2)
            .copy_(band)
        )

    def narrow(self, band: Tensor) -> Narrowed:
        """Fixed point over each channel's own span.

        fp16 would overflow, or lose the faint texture of a flat sky, which a norm then magnifies.
        """
        low, high = band.amin((2, 3), keepdim=True), band.amax((2, 3), keepdim=True)
        centre, step = (low + high) / 2, ((high - low) / (2 * _LEVELS)).clamp_(min=1e-35)
        return (band - centre).div_(step).round_().short(), torch.stack([centre, step])

    def widen(self, levels: Tensor, scales: Tensor, first_row: int) -> Tensor:
        """`levels` are the rows from `first_row` on of what `narrow` gave."""
        return levels.float().mul_(scales[1]).add_(scales[0])

    def write_pixels(self, band: Tensor, shuffle: int, value_range: str, target: Pixels) -> None:
        """A 1×C×h×W band, pixel-shuffled, into as much of the contiguous `target` as it covers."""
        band = torch.pixel_shuffle(band, shuffle) if shuffle > 1 else band
        rows = _STRIP_ROWS if band.is_cpu else _GPU_STRIP_ROWS
        for top in range(0, min(band.shape[2], len(target)), rows):
            strip = band[:, :, top : top + rows]
            write_pixels(strip, value_range, target[top : top + strip.shape[2]])
