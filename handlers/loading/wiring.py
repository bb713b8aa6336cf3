"""Lets a network that sees time pass for one that takes a photo and further inputs.

The other frames become pictures that lie over the current one, so bands, tiles and kernels serve
them as they serve a mask. Left out, they are copies of it, and state starts anew: that is a still.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..backends.pytorch import named_outputs
from ..core.model import Kind
from ..core.stream import Reach
from ..errors import ModelError
from ..images.layout import ImageSpec, rearranged
from .arguments import Argument, Arguments, Form
from .binding import RECALL, Recall

Feeds = dict[str, Any]
Sides = tuple[int | tuple[int, Fraction], ...]
"""Each is a length, or an axis of the N×C×H×W frame with a factor."""

PHOTO = "#photo"
_MATTING_SIDE = 512


@dataclass(frozen=True)
class Slot:
    """An input that takes frames. Without a T among its axes, they lie side by side on C."""

    name: str
    axes: str
    count: int = 1
    has_time: bool = False
    """Whether a last channel holds the time."""

    def filled(self, frames: Sequence[Tensor], time: float) -> Tensor:
        if "T" in self.axes:
            return rearranged(torch.stack(list(frames), 1), "NTCHW", self.axes)
        planes = [*frames, *[torch.full_like(frames[0][:, :1], time)] * self.has_time]
        return rearranged(torch.cat(planes, 1) if len(planes) > 1 else planes[0], "NCHW", self.axes)


@dataclass(frozen=True)
class Uniform:
    """An input that gets one number throughout."""

    name: str
    sides: Sides | None
    """None for Python's own number."""

    def shape(self, frame: Tensor) -> list[int]:
        def length(axis: int, factor: Fraction) -> int:
            return frame.shape[axis] if factor == 1 else math.ceil(frame.shape[axis] * factor)

        return [side if isinstance(side, int) else length(*side) for side in self.sides or ()]

    def filled(self, value: float, frame: Tensor) -> Any:
        if self.sides is None:
            return value
        return torch.full(self.shape(frame), value, dtype=frame.dtype, device=frame.device)


@dataclass(frozen=True)
class Wiring:
    reach: Reach
    slots: tuple[Slot, ...]
    frames: tuple[str, ...]
    """The argument that each frame comes as, in the order of time."""
    time: str
    """The argument that the time comes as."""
    further: tuple[Argument, ...]
    others: tuple[Argument, ...] = ()
    """Those that have nothing to do with time."""
    timer: Uniform | None = None
    """Where the time goes, if it has an input of its own."""
    ratio: Uniform | None = None
    """Robust Video Matting's `downsample_ratio`."""
    zeros: tuple[Uniform, ...] = ()
    """What state starts as, where its argument has no default."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """For each input, the name of an output, or a list of them."""
    pictures: Mapping[str, str] = field(default_factory=dict)
    """The axes of each output that may be the result."""
    usual_range: str | None = None

    @property
    def arguments(self) -> Arguments:
        return Arguments(self.further, (PHOTO,), PHOTO)

    def feeds(self, image: Tensor, further: Mapping[str, Any]) -> Feeds:
        if image.shape[1] != 3:
            raise ModelError(f"it takes 3 channels, not {image.shape[1]}")
        frames = [image if name == PHOTO else further[name] for name in self.frames]
        time = further.get(self.time, 0)
        feeds = {a.name: _arranged(a, further[a.name]) for a in self.others if a.name in further}
        for slot in self.slots:
            feeds[slot.name], frames = slot.filled(frames[: slot.count], time), frames[slot.count :]
        if self.timer:
            feeds[self.timer.name] = self.timer.filled(time, image)
        if self.ratio:  # unless it is given, it is chosen as that network's authors advise
            ratio = further.get(self.ratio.name) or min(1.0, _MATTING_SIDE / max(image.shape[2:]))
            feeds[self.ratio.name] = self.ratio.filled(ratio, image)
        recall: Recall | None = further.get(RECALL)
        if recall and (earlier := recall.earlier.get(recall.tile)):
            return feeds | pytree.tree_map(lambda value: _beside(value, image), earlier)
        given = {name: further[name] for name in self.state if name in further}
        return feeds | {each.name: each.filled(0, image) for each in self.zeros} | given

    def picture(self, output: Tensor, axes: str) -> Tensor:
        """Of a result for each frame of the window, the current one's is kept."""
        if "T" in axes:
            axis = axes.index("T")
            output = output.select(axis, self.reach.before * (output.shape[axis] > 1))
        return rearranged(output, axes.replace("T", ""), "NCHW")

    def call(
        self, run: Callable[[Feeds], Any], image: Tensor, further: Mapping[str, Any], output: str
    ) -> Any:
        """Returns the picture `output`, or without one all outputs by their names."""
        result = run(self.feeds(image, further))
        if recall := further.get(RECALL):
            recall.later[recall.tile] = fed_back(self.state, result)
        outputs = named_outputs(result)
        if output:
            return self.picture(outputs[output], self.pictures[output])
        return {
            name: self.picture(each, self.pictures[name])
            if name in self.pictures
            else torch.empty(0)
            for name, each in outputs.items()
        }


class Wired(nn.Module):
    """A torch module that sees time."""

    def __init__(self, inner: nn.Module, positional: Sequence[str], wiring: Wiring) -> None:
        super().__init__()
        self.inner, self._positional, self.wiring = inner, positional, wiring

    def forward(self, image: Tensor, /, **further: Any) -> Any:
        return self.wiring.call(self._run, image, further, "")

    def _run(self, feeds: Feeds) -> Any:
        return call_with(self.inner, self._positional, feeds)


def call_with(module: nn.Module, positional: Sequence[str], feeds: Feeds) -> Any:
    named = {name: value for name, value in feeds.items() if name not in positional}
    return module(*(feeds[name] for name in positional), **named)


def top_parts(result: Any) -> dict[str, Any]:
    """Under the names that `named_outputs` gives them, though they may hold several tensors."""
    if isinstance(result, list | tuple):
        return {f"output_{index}": part for index, part in enumerate(result)}
    if isinstance(result, Mapping):
        return {str(name): part for name, part in result.items()}
    return {"output": result}


def parts_of(result: Any) -> dict[str, Any]:
    return top_parts(result) | named_outputs(result)


def fed_back(pairs: Mapping[str, Any], result: Any) -> Feeds:
    parts = parts_of(result)
    return {
        name: tuple(parts[n] for n in output) if isinstance(output, list) else parts[output]
        for name, output in pairs.items()
    }


def _arranged(argument: Argument, value: Any) -> Any:
    """A further picture gets the layout that the file records for it."""
    is_picture = argument.form in (Form.PLANE, Form.REFERENCE) and argument.field.spec
    if not (is_picture and argument.field.spec and (image := ImageSpec.of(argument.field.spec))):
        return value
    is_levels = argument.field.kind is Kind.MASK and image.range == "0..255"
    return rearranged(value * 255 if is_levels else value, "NCHW", image.axes)


def _beside(value: Any, image: Tensor) -> Any:
    """A copy, since a network may change its state in place, and a failed run is tried again."""
    value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor):
        return value
    return value.to(image.device, image.dtype if value.is_floating_point() else None, copy=True)
