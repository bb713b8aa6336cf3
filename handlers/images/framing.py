"""Works out which part of a result is shown, at what size, and on what canvas."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.options import Options
from ..errors import BadRequest
from .frames import Frames, bits, blocks, empty

Size = tuple[int, int]
"""A height and a width."""
Box = tuple[slice, slice]
"""Rows and columns."""

_SOLID, _FAINT = 1 / 4, 1 / 8
"""The subject is all that is more opaque than the first, with its fringe down to the second."""


@dataclass(frozen=True)
class Framing:
    """`box` is cut out of a result, resized to `size`, and centred on `canvas`."""

    box: Box
    size: Size
    canvas: Size

    @classmethod
    def of(cls, options: Options, photo: Frames, result: Frames, box: Box | None = None) -> Framing:
        """`box` holds the subject. A scale is a multiple of the photo's size."""
        box = box or whole(result)
        height, width = sides = [part.stop - part.start for part in box]
        margin = round(options.margin * max(sides))
        height, width = height + 2 * margin, width + 2 * margin
        tall, wide = options.output_height, options.output_width
        if options.output_scale:
            longest = options.output_scale * max(photo.width, photo.height)
            scale = longest / max(result.width, result.height)
        else:
            scale = wide / width if wide else tall / height if tall else 1
        canvas = tall or _rounded(height * scale), wide or _rounded(width * scale)
        down, across = canvas[0] / height, canvas[1] / width
        if options.fit in {"contain", "cover"}:
            down = across = (min if options.fit == "contain" else max)(down, across)
        rows, tall = _shown(box[0], down, canvas[0])
        columns, wide = _shown(box[1], across, canvas[1])
        return cls((rows, columns), (tall, wide), canvas)


def _rounded(length: float) -> int:
    return max(1, round(length))


def _shown(part: slice, scale: float, room: int) -> tuple[slice, int]:
    """The middle of `part` that reaches the canvas, and its length there."""
    length = part.stop - part.start
    spare = max(0, math.floor((length - room / scale) / 2))
    return slice(part.start + spare, part.stop - spare), _rounded((length - 2 * spare) * scale)


def subject_of(frames: Frames) -> Box | None:
    """None for an opaque picture. A segmenter's faint specks do not count."""
    if frames.alpha is None:
        return None
    rows, columns = [], torch.zeros(frames.width, device=frames.device)
    for block in blocks(frames.alpha):
        levels = frames.alpha[0, block, :, 0].float()
        rows.append(levels.amax(1))
        columns = torch.maximum(columns, levels.amax(0))
    return _extent(torch.cat(rows) / frames.peak), _extent(columns / frames.peak)


def _extent(cover: Tensor) -> slice:
    shares = cover.cpu().numpy()
    (solid,), (clear,) = (shares > _SOLID).nonzero(), (shares <= _FAINT).nonzero()
    if not len(solid):
        raise BadRequest(
            "The result is transparent all over, so `trim` finds no subject. Send a photo that "
            "shows one, or leave `trim` out."
        )
    first, stop = clear[clear < solid[0]].max(initial=-1), clear[clear > solid[-1]]
    return slice(int(first) + 1, int(stop.min(initial=len(shares))))


def whole(frames: Frames) -> Box:
    return slice(0, frames.height), slice(0, frames.width)


def cropped(frames: Frames, box: Box) -> Frames:
    if box == whole(frames):
        return frames
    return frames.changed(lambda levels: levels[:, box[0], box[1]].contiguous())


def middle(inner: Size, outer: Size) -> Box:
    """Where the one lies when it is centred in the other."""
    top, left = (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
    return slice(top, top + inner[0]), slice(left, left + inner[1])


def within(frames: Frames, canvas: Size) -> Frames:
    """The middle that fits the canvas."""
    size = frames.height, frames.width
    return cropped(frames, middle((min(size[0], canvas[0]), min(size[1], canvas[1])), size))


def padded(frames: Frames, canvas: Size) -> Frames:
    """Centred on a transparent canvas."""
    if (size := (frames.height, frames.width)) == canvas:
        return frames
    rows, columns = middle(size, canvas)
    rgb, alpha = (empty((1, *canvas, n), frames.rgb.dtype, frames.device) for n in (3, 1))
    bits(rgb).zero_()[:, rows, columns] = bits(frames.rgb)
    shown = bits(alpha).zero_()[:, rows, columns]
    shown.copy_(~shown if frames.alpha is None else bits(frames.alpha))
    return replace(frames, rgb=rgb, alpha=alpha)
