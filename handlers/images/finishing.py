"""Applies a request's options to a result: its framing, strength, background and metadata."""

from __future__ import annotations

from dataclasses import replace

from PIL import ImageColor
from torch import Tensor

from ..core.limits import Limits
from ..core.options import Options
from . import backgrounds, metadata
from .frames import Frames, computed
from .framing import Framing, cropped, padded, subject_of, whole, within
from .picture import Picture
from .resizing import resize

_WITHOUT_DPI = {"webp": "WebP", "avif": "AVIF"}


def admit(options: Options, photo: Frames, limits: Limits) -> None:
    """Refuses a size that is past a limit before any work is done."""
    if options.output_scale or options.output_width or options.output_height:
        limits.admit_result(*Framing.of(options, photo, photo).canvas[::-1])


def finished(
    result: Frames, photo: Frames, options: Options, limits: Limits, scene: Picture | None = None
) -> Frames:
    """`scene` is the picture that was sent as the background."""
    subject = subject_of(result) if options.trim else None
    if options.trim and not subject:
        result = result.noting({"Trim": "no effect, because nothing is transparent"})
    framing = Framing.of(options, photo, result, subject)
    if framing.canvas != (result.height, result.width):
        limits.admit_result(*framing.canvas[::-1])
    colour = ImageColor.getrgb(options.background or "") if options.has_colour else None
    shown = cropped(result, framing.box)
    shown = backgrounds.over(shown, colour) if colour else shown  # opaque pixels resize faster
    shown = resize(shown, *framing.size)
    if options.strength < 1:
        before = photo.to(result.device)
        if framing.box != whole(result):
            before = cropped(resize(before, result.height, result.width), framing.box)
        before = resize(before, *framing.size).with_depth(result.rgb.dtype)
        shown = _mixed(shown, before, options.strength)
    shown, canvas = within(shown, framing.canvas), framing.canvas
    if shown.alpha is not None or (shown.height, shown.width) != canvas:
        if colour:
            shown = backgrounds.laid(shown, backgrounds.plain(colour, shown, canvas))
        elif options.background == "blur":
            shown = backgrounds.laid(shown, backgrounds.blurred(photo, result, framing))
        elif options.background == "picture" and scene:
            shown = backgrounds.laid(shown, backgrounds.covering(scene, shown, canvas))
        else:
            shown = padded(shown, canvas)
    return _with_metadata(shown, photo, options)


def _with_metadata(result: Frames, photo: Frames, options: Options) -> Frames:
    if options.metadata != "keep" or not photo.metadata:
        return result
    kept = metadata.resized(photo.metadata, result.width, result.height)
    if options.format == "npy":
        result = result.noting({"Metadata": "npy holds none"})
    elif options.format in _WITHOUT_DPI and kept.dpi and not kept.exif:
        result = result.noting({"Metadata": f"{_WITHOUT_DPI[options.format]} holds no DPI"})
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
