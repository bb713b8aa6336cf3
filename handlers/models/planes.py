"""Prepares the pictures that a generator takes beside the photo."""

from __future__ import annotations

from collections.abc import Sequence

from PIL.Image import Resampling
from torch import Tensor

from ..core.model import Kind
from ..images.frames import Frames, bits, computed, inverted, joined, least
from ..images.layout import LUMA
from ..images.picture import Picture, Pixels
from ..images.resample import size_within
from ..images.resizing import resize, scale_plane
from ..images.transparency import fill_transparent
from ..loading.arguments import Argument


def stacked(
    photo: Frames,
    has_alpha: bool,
    planes: Sequence[tuple[Argument, Picture | Frames]],
    notes: dict[str, str],
) -> Tensor:
    """The photo's channels, followed by those of the pictures that lie over it."""
    layers = [fill_transparent(photo)]
    layers += [photo.alpha] if has_alpha and photo.alpha is not None else []
    for argument, given in planes:
        layers += _layers(argument, Frames.of(given).to(photo.device), photo, notes)
    return joined(*layers)


def reference(argument: Argument, image: Picture | Frames, notes: dict[str, str]) -> Pixels:
    """A picture that has a size of its own, such as a style."""
    given = Frames.of(image)
    if argument.size:
        small = resize(given, *argument.size, Resampling.BICUBIC)
    else:
        small = resize(given, *size_within(given.height, given.width, argument.max_side))
    _note_resizing(argument.name, given, small, notes)
    return fill_transparent(small)[0].cpu().numpy()


def _layers(
    argument: Argument, given: Frames, photo: Frames, notes: dict[str, str]
) -> list[Tensor]:
    size, field = (photo.height, photo.width), argument.field
    _note_resizing(field.name, given, photo, notes)
    given = given.with_depth(photo.rgb.dtype)
    if field.kind is not Kind.MASK:
        rgb = fill_transparent(resize(given, *size))
        return [rgb if argument.channels == 3 else _grey(rgb)]
    levels = _marked(given, field.fill)
    if not bits(levels).count_nonzero():
        notes[f"Empty-{field.name}"] = f"no part of it is {field.fill}"
    return [scale_plane(levels, *size)] * argument.channels


def _note_resizing(name: str, given: Frames, used: Frames, notes: dict[str, str]) -> None:
    if (given.height, given.width) != (used.height, used.width):
        notes[f"Resized-{name}"] = f"{given.width}x{given.height} to {used.width}x{used.height}"


def _marked(mask: Frames, fill: str) -> Tensor:
    """Greatest where the model is to fill. Paint that cannot be seen marks nothing."""
    if fill == "transparent":
        assert mask.alpha is not None
        return inverted(mask.alpha)
    levels = _grey(mask.rgb) if fill == "white" else inverted(_grey(mask.rgb))
    return levels if mask.alpha is None else least(levels, mask.alpha)


def _grey(rgb: Tensor) -> Tensor:
    return computed(lambda values: (values @ values.new_tensor(LUMA))[..., None], rgb, channels=1)
