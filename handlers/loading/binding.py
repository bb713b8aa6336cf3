"""Lets a network of several inputs and outputs pass for one that maps a tensor to a tensor.

Masks and other pictures that lie over the photo become further channels of it. So bands and tiles
cut them with the photo, and no runtime needs to know of them. All other values wait in a `Slot`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.model import Kind, Values
from ..core.tensors import TensorSpec, conform
from ..core.traits import RANGES
from ..images import resample
from ..images.decode.raster import row_blocks
from ..images.layout import LUMA
from ..images.picture import Picture, Pixels
from ..images.tensors import to_tensor
from ..samples import COFFEE, sample
from .arguments import Argument, Arguments, Form

_SAMPLE_REFERENCE = (96, 128)


@dataclass(frozen=True)
class Binding:
    """One call's further inputs. The empty one stands for defaults, and for sample values."""

    has_alpha: bool = False
    planes: tuple[Argument, ...] = ()
    """Those that follow the photo's own channels."""
    values: Mapping[str, Any] = field(default_factory=dict)
    key: Hashable = ()
    """Equal for calls that run the same graph, and empty if nothing is bound."""

    @property
    def channels(self) -> int:
        return 3 + self.has_alpha + sum(each.channels for each in self.planes)


class Slot:
    """Holds the binding of the call that is running. Every copy of a network shares it."""

    def __init__(self) -> None:
        self.binding = Binding()

    def __deepcopy__(self, memo: object) -> Slot:
        return self

    @contextmanager
    def holding(self, binding: Binding) -> Iterator[None]:
        earlier, self.binding = self.binding, binding
        try:
            yield
        finally:
            self.binding = earlier


class Called(nn.Module):
    """Passes each argument where the network wants it, and keeps one of its outputs."""

    def __init__(self, inner: nn.Module, arguments: Arguments, output: str | None) -> None:
        super().__init__()
        self.inner, self._arguments, self._output = inner, arguments, output

    def forward(self, image: Tensor, /, **further: Any) -> Any:
        further[self._arguments.photo] = image
        positional = [further.pop(name) for name in self._arguments.positional]
        result = self.inner(*positional, **further)
        return result if self._output is None else named_outputs(result)[self._output]


class Bound(nn.Module):
    """Takes the photo with its planes, and calls the network with all of its arguments."""

    def __init__(
        self, inner: nn.Module, further: Sequence[Argument], slot: Slot, value_range: str
    ) -> None:
        super().__init__()
        self.inner, self._further, self._slot, self._range = inner, further, slot, value_range

    def forward(self, packed: Tensor) -> Tensor:
        image, further = self.unpack(packed)
        return self.inner(image, **further)

    def unpack(self, packed: Tensor) -> tuple[Tensor, dict[str, Any]]:
        binding, image = self._slot.binding, packed
        given = dict(binding.values)
        if packed.shape[1] > 3:  # a probe may run meanwhile, and it brings no planes
            # These are copies, since a network may change its arguments in place.
            start = 3 + binding.has_alpha
            image, (low, high) = packed[:, :start].clone(), RANGES[self._range]
            for each in binding.planes:
                plane, start = packed[:, start : start + each.channels], start + each.channels
                is_mask = each.field.kind is Kind.MASK
                given[each.name] = (plane - low) / (high - low) if is_mask else plane.clone()
        further = {}
        for each in self._further:
            value = given[each.name] if each.name in given else self._unless_given(each, image)
            if value is not None:
                further[each.name] = _as_passed(each, value, image, self._range)
        return image, further

    def _unless_given(self, argument: Argument, image: Tensor) -> Any:
        parameter, spec = argument.field.parameter, argument.spec
        if not argument.field.required:
            return parameter.default if parameter and not argument.has_own_default else None
        if parameter:
            return parameter.example
        if spec:
            # A style vector of zeros would give a flat picture, which shows no value range.
            noise = np.random.default_rng(0).normal(size=[side or 1 for side in spec.shape or ()])
            return noise * (spec.dequantised().dtype.kind == "f")
        if argument.form is Form.REFERENCE:
            return sample(COFFEE, *(argument.size or _SAMPLE_REFERENCE))
        if argument.field.kind is not Kind.MASK:
            return image[:, : argument.channels].clone()
        bluish = (image[:, 2:3] > image[:, :1]).to(image.dtype)  # a ragged part, in any range
        return torch.cat([bluish] * argument.channels, 1)


def _as_passed(argument: Argument, value: Any, image: Tensor, value_range: str) -> Any:
    if argument.form in (Form.PLANE, Form.PYTHON):
        return value
    if argument.form is Form.REFERENCE:
        value = _grey(value)[..., None] if argument.channels == 1 else value
        tensor = to_tensor(value, value_range, image.device).contiguous()
    else:
        assert argument.spec
        spec = argument.spec.dequantised()
        if argument.field.parameter:
            value = np.full([side or 1 for side in spec.shape or ()], value)
        tensor = torch.tensor(np.asarray(value, spec.dtype), device=image.device)
    return tensor.to(image.dtype) if tensor.is_floating_point() else tensor


def bind(
    picture: Picture, inputs: Values, further: Sequence[Argument], takes_alpha: bool
) -> tuple[Pixels, Binding, dict[str, str]]:
    """Returns the pixels with their planes, the binding for them, and notes for the caller."""
    layers = [resample.fill_transparent(picture)]
    layers += [picture.alpha] if takes_alpha and picture.alpha is not None else []
    has_alpha, planes, values, notes = len(layers) > 1, [], {}, dict[str, str]()
    for each in (each for each in further if each.name in inputs):
        value, parameter = inputs[each.name], each.field.parameter
        if each.form is Form.PLANE:
            planes.append(each)
            layers.append(_plane(each, value, picture, notes))
        elif each.form is Form.REFERENCE:
            values[each.name] = _reference(each, value, notes)
        elif not parameter:
            spec = each.spec or TensorSpec(each.name, value.dtype)
            values |= conform({each.name: value}, [spec.dequantised()], False, loose=True)
        elif value != parameter.default:
            values[each.name] = value
    # An array is told apart by an object of its own, since no two calls are likely to share one.
    facts = [(k, object() if isinstance(v, np.ndarray) else v) for k, v in values.items()]
    key = (*facts, *(each.name for each in planes), *["alpha"] * has_alpha)
    pixels = np.dstack(layers) if len(layers) > 1 else layers[0]
    return pixels, Binding(has_alpha, tuple(planes), values, key), notes


def _plane(argument: Argument, given: Picture, photo: Picture, notes: dict[str, str]) -> Pixels:
    size, field = (photo.height, photo.width), argument.field
    if (given.height, given.width) != size:
        sizes = f"{given.width}x{given.height} to {photo.width}x{photo.height}"
        notes[f"Resized-{field.name}"] = sizes
    given = given.with_depth(photo.rgb.dtype)
    if field.kind is not Kind.MASK:
        rgb = resample.fill_transparent(resample.resize(given, *size))
        return rgb if argument.channels == 3 else _grey(rgb)
    levels = _marked(given, field.fill)
    if not levels.any():
        notes[f"Empty-{field.name}"] = f"no part of it is {field.fill}"
    return np.dstack([resample.scale_alpha(levels, *size)] * argument.channels)


def _marked(mask: Picture, fill: str) -> Pixels:
    """H×W, and greatest where the model is to fill. Paint that cannot be seen marks nothing."""
    if fill == "transparent":
        assert mask.alpha is not None
        return ~mask.alpha
    levels = _grey(mask.rgb) if fill == "white" else ~_grey(mask.rgb)
    return levels if mask.alpha is None else np.minimum(levels, mask.alpha)


def _reference(argument: Argument, given: Picture, notes: dict[str, str]) -> Pixels:
    if argument.size:
        small = resample.resize(given, *argument.size, Image.Resampling.BICUBIC)
    else:
        small = resample.shrink(given, argument.max_side)
    if small is not given:
        sizes = f"{given.width}x{given.height} to {small.width}x{small.height}"
        notes[f"Resized-{argument.name}"] = sizes
    return resample.fill_transparent(small)


def _grey(rgb: Pixels) -> Pixels:
    grey = np.empty(rgb.shape[:2], rgb.dtype)
    for rows in row_blocks(*rgb.shape[:2]):
        grey[rows] = np.rint(rgb[rows] @ LUMA)
    return grey
