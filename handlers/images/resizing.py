"""Resizes frames where they are, with Pillow's filters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional

from ..devices.openmp import on_this_thread, sparing_the_team
from . import resample
from .frames import Frames, as_levels, peak_of
from .picture import Picture

_HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")
_BLOCK = 512
"""How many rows or columns of the result one product makes."""
_FILTERS: dict[Resampling, tuple[float, Callable[[Tensor], Tensor]]] = {
    Resampling.BOX: (0.5, lambda x: ((x > -0.5) & (x <= 0.5)).to(x.dtype)),
    Resampling.BILINEAR: (1, lambda x: (1 - x.abs()).clamp(min=0)),
    Resampling.BICUBIC: (2, lambda x: _cubic(x.abs())),
    Resampling.LANCZOS: (3, lambda x: x.sinc() * (x / 3).sinc() * (x.abs() < 3)),
}
"""Each one's reach, and its weight at a distance."""


def resize(
    frames: Frames, height: int, width: int, kernel: Resampling = Resampling.LANCZOS
) -> Frames:
    if (height, width) == (frames.height, frames.width):
        return frames
    if frames.rgb.is_cpu:
        return Frames.of(resize_picture(frames.picture(), height, width, kernel))
    if frames.alpha is None:
        return replace(frames, rgb=_resized(frames.rgb, height, width, kernel))
    alpha, peak = frames.alpha, frames.peak

    # Colour is weighted by alpha, so that what is hidden does not bleed into what is seen.
    def weighted(part: slice) -> Tensor:
        cover = alpha[:, :, part].float()
        return torch.cat([frames.rgb[:, :, part].float() * cover, cover], 3)

    def unweighted(sums: Tensor) -> Tensor:
        sums[..., :3] /= sums[..., 3:].clamp(min=0.25)
        return sums.round_().clamp_(0, peak)

    narrow = alpha.new_empty((len(alpha), frames.height, width, 4), dtype=torch.float32)
    both = alpha.new_empty((len(alpha), height, width, 4))
    _along(2, narrow, frames.width, kernel, weighted, lambda sums: sums)
    _along(1, both, frames.height, kernel, lambda part: narrow[:, part], unweighted)
    return replace(frames, rgb=both[..., :3], alpha=both[..., 3:])


def resize_picture(
    picture: Picture, height: int, width: int, kernel: Resampling = Resampling.LANCZOS
) -> Picture:
    """torch has a vectorised Lanczos filter for bytes, which is several times Pillow's speed."""
    is_plain = picture.alpha is None and picture.rgb.itemsize == 1
    if not (is_plain and kernel == Resampling.LANCZOS and _HAS_LANCZOS):
        return resample.resize(picture, height, width, kernel)
    levels = as_levels(picture.rgb).permute(0, 3, 1, 2)
    with sparing_the_team(levels):
        resized = functional.interpolate(levels, (height, width), mode="lanczos", antialias=True)
    return replace(picture, rgb=resized[0].permute(1, 2, 0).contiguous().numpy())


def shrink(picture: Picture, height: int, width: int) -> Picture:
    """For a codec's thread, which would otherwise start a team of its own."""
    with on_this_thread():
        return resize_picture(picture, height, width)


def scale_plane(plane: Tensor, height: int, width: int) -> Tensor:
    """An alpha or a mask, N×H×W×1."""
    if plane.shape[1:3] == (height, width):
        return plane
    if plane.is_cpu:
        (host,) = plane[..., 0].numpy()
        return as_levels(resample.scale_alpha(host, height, width)[..., None])
    return _resized(plane, height, width, Resampling.BILINEAR)


def _resized(levels: Tensor, height: int, width: int, kernel: Resampling) -> Tensor:
    def rounded(sums: Tensor) -> Tensor:
        return sums.add_(0.5).floor_().clamp_(0, peak_of(levels))

    count, tall, wide, channels = levels.shape
    is_deep = levels.dtype != torch.uint8  # Pillow rounds bytes between its two passes
    between = torch.float32 if is_deep else torch.uint8
    narrow = levels.new_empty((count, tall, width, channels), dtype=between)
    result = levels.new_empty((count, height, width, channels))
    _along(2, narrow, wide, kernel, lambda p: levels[:, :, p], Tensor.float if is_deep else rounded)
    _along(1, result, tall, kernel, lambda part: narrow[:, part], rounded)
    return result


def _along(
    axis: int,
    target: Tensor,
    length: int,
    kernel: Resampling,
    read: Callable[[slice], Tensor],
    finish: Callable[[Tensor], Tensor],
) -> None:
    """Fills `target` from a source that is `length` long on this axis, and otherwise alike."""
    (reach, weight), step = _FILTERS[kernel], length / target.shape[axis]
    stretch = max(step, 1)
    block = max(1, int(_BLOCK / stretch))
    for start in range(0, target.shape[axis], block):
        end = min(start + block, target.shape[axis])
        first = max(0, math.floor(start * step - reach * stretch))
        last = min(length, math.ceil(end * step + reach * stretch))
        made, given = (
            torch.arange(*span, dtype=torch.float64, device=target.device) + 0.5
            for span in ((start, end), (first, last))
        )
        weights = weight((given[:, None] - made * step) * (1 / stretch))
        sums = (
            read(slice(first, last)).float().movedim(axis, 3) @ (weights / weights.sum(0)).float()
        )
        target.narrow(axis, start, end - start).copy_(finish(sums.movedim(3, axis)))


def _cubic(x: Tensor) -> Tensor:
    outer = -0.5 * (((x - 5) * x + 8) * x - 4) * (x < 2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
