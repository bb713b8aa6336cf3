"""Applies a request's options to a result: its size, its strength and its metadata."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..core.limits import Limits
from ..core.model import Options
from . import metadata, resample
from .decode.raster import row_blocks
from .picture import Picture, Pixels


def asked_size(options: Options, original: Picture, result: Picture) -> tuple[int, int] | None:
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


def finished(result: Picture, original: Picture, options: Options, limits: Limits) -> Picture:
    if size := asked_size(options, original, result):
        limits.admit_result(*size)
        result = resample.resize(result, size[1], size[0])
    if options.strength < 1:
        original = resample.resize(original, result.height, result.width)
        result = _mixed(result, original.with_depth(result.rgb.dtype), options.strength)
    if options.metadata != "keep" or not original.metadata:
        return result
    kept = metadata.resized(original.metadata, result.width, result.height)
    if options.format == "npy":
        result = result.noting({"Metadata": "npy holds none"})
    elif options.format == "webp" and kept.dpi and not kept.exif:
        result = result.noting({"Metadata": "WebP holds no DPI"})
    return replace(result, metadata=kept)


def _mixed(result: Picture, original: Picture, strength: float) -> Picture:
    def mix(ours: Pixels | None, theirs: Pixels | None, shape: tuple[int, ...]) -> Pixels:
        dtype = result.rgb.dtype
        opaque, mixed = np.float32(np.iinfo(dtype).max), np.empty(shape, dtype)
        for rows in row_blocks(*shape[:2]):
            new, old = (opaque if p is None else p[rows].astype(np.float32) for p in (ours, theirs))
            mixed[rows] = np.rint(old + (new - old) * np.float32(strength))
        return mixed

    shape, is_opaque = result.rgb.shape, result.alpha is None and original.alpha is None
    alpha = None if is_opaque else mix(result.alpha, original.alpha, shape[:2])
    return replace(result, rgb=mix(result.rgb, original.rgb, shape), alpha=alpha)
