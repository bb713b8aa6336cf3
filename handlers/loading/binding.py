"""Lets a network of several inputs and outputs pass for one that maps a tensor to a tensor.

Masks and other pictures that lie over the photo become further channels of it. So bands and tiles
cut them with the photo, and no runtime needs to know of them. All other values come beside it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.model import Kind
from ..core.traits import RANGES
from ..images.layout import LUMA
from ..images.tensors import to_tensor
from ..samples import COFFEE, sample
from .arguments import Argument, Arguments, Form

_SAMPLE_REFERENCE = (96, 128)
RECALL = "#state"
"""The argument that takes a `Recall`. A name that starts so is for pixserve's own use."""


@dataclass(frozen=True, eq=False)
class Recall:
    """A recurrent network's state for each tile: from the last frame, and for the next."""

    earlier: Mapping[float, Any]
    later: dict[float, Any] = field(default_factory=dict)
    tile: float = 0


@dataclass(frozen=True)
class Binding:
    """One call's further inputs. The empty one stands for defaults, and for sample values."""

    has_alpha: bool = False
    planes: tuple[Argument, ...] = ()
    """Those that follow the photo's own channels."""
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def channels(self) -> int:
        return 3 + self.has_alpha + sum(each.channels for each in self.planes)

    @property
    def numbers(self) -> dict[str, int | float]:
        """The parameters that a compiled network takes as arguments."""
        if any(isinstance(value, np.ndarray) for value in self.values.values()):
            return {}  # such a call is traced for itself anyway
        return {name: value for name, value in self.values.items() if type(value) in (int, float)}

    def for_tile(self, tile: float) -> Binding:
        if RECALL not in self.values:
            return self
        return replace(
            self, values={**self.values, RECALL: replace(self.values[RECALL], tile=tile)}
        )

    @cached_property
    def key(self) -> Hashable:
        """Equal for calls that differ only in those. It is empty if nothing is bound."""

        def kind(value: Any) -> object:
            if isinstance(value, np.ndarray):
                return object()  # no two calls are likely to share one
            return type(value) if type(value) in (int, float) else value

        values = ((name, kind(value)) for name, value in self.values.items())
        return *values, *(each.name for each in self.planes), *["alpha"] * self.has_alpha


UNBOUND = Binding()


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

    def __init__(self, inner: nn.Module, further: Sequence[Argument], value_range: str) -> None:
        super().__init__()
        self.inner, self._further, self._range = inner, further, value_range

    def forward(self, packed: Tensor, binding: Binding = UNBOUND) -> Tensor:
        image, further = self.unpack(packed, binding)
        return self.inner(image, **further)

    def unpack(self, packed: Tensor, binding: Binding = UNBOUND) -> tuple[Tensor, dict[str, Any]]:
        image, given = packed, dict(binding.values)
        if binding.channels > 3:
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
        if argument.channels == 1:
            value = np.rint(value @ LUMA).astype(value.dtype)[..., None]
        tensor = to_tensor(value, value_range, image.device).contiguous()
    else:
        assert argument.spec
        spec = argument.spec.dequantised()
        if argument.field.parameter:  # which may be a symbol
            like = torch.from_numpy(np.empty([side or 1 for side in spec.shape or ()], spec.dtype))
            tensor = torch.full(like.shape, value, dtype=like.dtype, device=image.device)
        else:
            tensor = torch.tensor(np.asarray(value, spec.dtype), device=image.device)
    return tensor.to(image.dtype) if tensor.is_floating_point() else tensor
