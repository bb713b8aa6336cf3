"""Applies a request's options to a result: its size, its strength and its metadata."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ..core.limits import Limits
from ..core.model import Options
from . import metadata
from .frames import Frames, computed
from .resizing import resize


def asked_size(options: Options, original: Frames, result: Frames) -> tuple[int, int] | None:
    """The width and height that the options ask for. A scale is a multiple of the input's size."""
    wide, tall, width, height = (
        options.output_width,
        options.output_height,
        result.width,
        result.height,
    )
    if options.output_scale:
        scale = options.output_scale * max(original.width, original.height) / max(width, height)
    elif wide or tall:
        scale = wide / width if wide else (tall or 0) / height
    else:
        return None
    return wide or max(1, round(width * scale)), tall or max(1, round(height * scale))


def finished(result: Frames, original: Frames, options: Options, limits: Limits) -> Frames:
    if size := asked_size(options, original, result):
        limits.admit_result(*size)
        result = resize(result, size[1], size[0])
    if options.strength < 1:
        original = resize(original.to(result.device), result.height, result.width)
        result = _mixed(result, original.with_depth(result.rgb.dtype), options.strength)
    if options.metadata != "keep" or not original.metadata:
        return result
    kept = metadata.resized(original.metadata, result.width, result.height)
    if options.format == "npy":
        result = result.noting({"Metadata": "npy holds none"})
    elif options.format == "webp" and kept.dpi and not kept.exif:
        result = result.noting({"Metadata": "WebP holds no DPI"})
    return replace(result, metadata=kept)


def _mixed(result: Frames, original: Frames, strength: float) -> Frames:
    def towards(ours: Tensor, theirs: Tensor) -> Tensor:
        return theirs.lerp_(ours, strength)

    rgb, ours, theirs = computed(towards, result.rgb, original.rgb), result.alpha, original.alpha
    if ours is not None and theirs is not None:
        return replace(result, rgb=rgb, alpha=computed(towards, ours, theirs))
    if (only := theirs if ours is None else ours) is None:
        return replace(result, rgb=rgb)
    share, peak = (strength if only is ours else 1 - strength), result.peak
    return replace(result, rgb=rgb, alpha=computed(lambda v: (v - peak) * share + peak, only))
