"""Lays a result over a colour, a picture or its own blurred photo."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..core.options import Options
from .edges import spread
from .frames import Frames, blocks, computed, empty
from .framing import Framing, Size, cropped, middle, within
from .picture import Picture
from .resample import size_within
from .resizing import resize

WHITE = (255, 255, 255)

_BLUR = 0.02
"""The Gaussian's deviation, as a share of the photo's longer side."""
_BLUR_SIDE = 200
"""So wide a blur leaves no detail that this size would lose."""

_fitted = WeakKeyDictionary[Picture, Frames]()
"""A clip or a folder asks for the same background again and again."""


def over(frames: Frames, colour: tuple[int, ...]) -> Frames:
    if frames.alpha is None:
        return frames
    behind, peak = _levels(colour, frames), frames.peak
    rgb = computed(lambda rgb, cover: behind.lerp(rgb, cover.div_(peak)), frames.rgb, frames.alpha)
    return replace(frames, rgb=rgb, alpha=None)


def laid(frames: Frames, behind: Tensor) -> Frames:
    """Centred on `behind`, which is used up."""
    rows, columns = middle((frames.height, frames.width), (behind.shape[1], behind.shape[2]))
    rgb, under, peak = frames.rgb, behind[:, rows, columns], frames.peak
    if frames.alpha is not None:
        rgb = computed(lambda a, b, cover: b.lerp_(a, cover.div_(peak)), rgb, under, frames.alpha)
    under.copy_(rgb)
    return replace(frames, rgb=behind, alpha=None)


def plain(colour: tuple[int, ...], like: Frames, canvas: Size) -> Tensor:
    row = _levels(colour, like).repeat(canvas[1], 1).to(like.rgb.dtype)
    return empty((1, *canvas, 3), row.dtype, like.device).copy_(row)


def covering(picture: Picture, like: Frames, canvas: Size) -> Tensor:
    """The middle of a picture, which fills the canvas."""
    known = _fitted.get(picture)
    if not known or (known.height, known.width) != canvas:
        whole = over(Frames.of(picture).to(like.device), WHITE)
        framing = _cover(whole, canvas)
        known = _fitted[picture] = within(
            resize(cropped(whole, framing.box), *framing.size), canvas
        )
    return known.to(like.device).with_depth(like.rgb.dtype).rgb.clone()


def blurred(photo: Frames, result: Frames, framing: Framing) -> Tensor:
    """What the photo shows round a cut-out, in its place. An opaque result is its own backdrop."""
    size = size_within(result.height, result.width, _BLUR_SIDE)
    if result.alpha is None:
        photo, framing = result, _cover(result, framing.canvas)
    planes = _small(photo.rgb, size).to(result.device) * (result.peak / photo.peak)
    if result.alpha is not None:  # the subject's own colours would give it a halo
        weights = 1 - _small(result.alpha, size) / result.peak
        if photo.alpha is not None:  # what is hidden may have any colour
            shown = _small(photo.alpha, size).to(result.device) / photo.peak
            weights = (weights + 1e-3) * shown
        weights = weights.clamp_(min=0) + 1e-9
        planes = spread(planes * weights, weights)
    planes = _gaussian(planes, _BLUR * max(size))
    rows, columns = (
        _linear(part, length, room, whole, small, result.device)
        for part, length, room, whole, small in zip(
            *vars(framing).values(), (result.height, result.width), size, strict=True
        )
    )
    lines = (planes[0] @ columns.T).permute(1, 2, 0).flatten(1)
    behind = empty((1, *framing.canvas, 3), result.rgb.dtype, result.device)
    for block in blocks(behind):
        levels = (rows[block] @ lines).round_().clamp_(0, result.peak)
        behind[0, block] = levels.unflatten(1, (-1, 3))
    return behind


def _small(levels: Tensor, size: Size) -> Tensor:
    """1×C×H×W floats. Most pixels are skipped, since the blur would average them anyway."""
    step = max(1, max(levels.shape[1:3]) // (3 * _BLUR_SIDE))
    some = levels[:, ::step, ::step].float().permute(0, 3, 1, 2)
    return functional.adaptive_avg_pool2d(some, size)


def _gaussian(planes: Tensor, deviation: float) -> Tensor:
    def weights(length: int) -> Tensor:
        places = torch.arange(length, device=planes.device)
        # The floor keeps denormals out, on which some CPUs are far slower.
        return ((places[:, None] - places) / deviation).square().mul(-0.5).clamp(-30).softmax(1)

    return weights(planes.shape[2]) @ planes @ weights(planes.shape[3]).T


def _linear(
    part: slice, length: int, room: int, whole: int, small: int, device: torch.device
) -> Tensor:
    """Each canvas pixel's weights for the small picture's. The picture is mirrored outside."""
    places = torch.arange(room, device=device) + 0.5 - (room - length) // 2
    places = (part.start + places * ((part.stop - part.start) / length)) / whole
    places = (1 - (places % 2 - 1).abs()) * small - 0.5
    distances = places.clamp(0, small - 1)[:, None] - torch.arange(small, device=device)
    return (1 - distances.abs()).clamp(min=0)


def _levels(colour: tuple[int, ...], like: Frames) -> Tensor:
    return torch.tensor(colour, device=like.device) * (like.peak / 255)


def _cover(frames: Frames, canvas: Size) -> Framing:
    options = Options(output_height=canvas[0], output_width=canvas[1], fit="cover")
    return Framing.of(options, frames, frames)
