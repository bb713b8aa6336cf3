"""Finds how to call an unknown network, and its scale and size rules, by running it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.failures import explain
from ..core.settings import Settings
from ..core.traits import RANGES, Traits
from ..errors import OWN_CODE, ModelError
from ..images.tensors import to_tensor
from ..samples import PORTRAIT, sample
from .adapters import Margin
from .arguments import Arguments
from .binding import Bound, Called
from .margins import find_margin, may_be_unpadded
from .outputs import choose_output, likeliest_pictures
from .programs import Size
from .state import state_arguments

_USUAL_SIDES = (64, 128, 256, 224, 384, 512)
_SECONDS_OF_FAILURES = 15.0
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)


class NotPictures(ModelError):
    """It may be a classifier, or a model of tensors."""


class MaybeNotRgba(NotPictures):
    """It has four channels, which may as well be latents or classes."""


class _Patience:
    """Bounds the time that failing probes take, by what the slowest took for its size."""

    def __init__(self) -> None:
        self._left, self._pace = _SECONDS_OF_FAILURES, 0.0

    def allows(self, height: int, width: int) -> bool:
        return self._pace * height * width <= self._left

    def count_failure(self, height: int, width: int, started: float) -> None:
        spent = time.perf_counter() - started
        self._left, self._pace = self._left - spent, max(self._pace, spent / (height * width))


class _Prober:
    def __init__(self, module: nn.Module, device: torch.device, channels: int) -> None:
        self._module, self._device, self._channels = module, device, channels
        self.faults: list[str] = []
        self.untried: list[str] = []
        self._patience = _Patience()

    def scale_at(self, height: int, width: int) -> int | None:
        """The whole factor between output and input at this size, if there is one."""
        if not self._patience.allows(height, width):
            self.untried.append(f"{width}x{height}")
            return None
        started = time.perf_counter()
        if not (scale := self._run(height, width)):
            self._patience.count_failure(height, width, started)
        return scale

    def _run(self, height: int, width: int) -> int | None:
        image = to_tensor(sample(PORTRAIT, height, width), "0..1", self._device)
        try:
            with torch.inference_mode():
                shape = tuple(self._module(image.contiguous()).shape)
        except Exception as error:
            self.faults.append(explain(error))
            return None
        scale = shape[2] // height if len(shape) == 4 else 0
        if scale and shape == (1, self._channels, scale * height, scale * width):
            return scale
        self.faults.append(f"for a (1, 3, {height}, {width}) image it returns {shape}")
        return None


def find_size_rules(
    module: nn.Module,
    name: str,
    device: torch.device,
    exported: Size | None,
    only: bool,
    channels: int,
) -> Traits:
    """`exported` is a size that should work; with `only`, no other is tried."""
    prober = _Prober(module, device, channels)
    sizes = [exported] if exported else []
    sizes += [] if only else [(side, side) for side in _USUAL_SIDES]
    size, scale = next(((s, k) for s in sizes if (k := prober.scale_at(*s))), ((0, 0), 0))
    if not scale:
        untried = f" It is too slow to try at {', '.join(prober.untried)}." * bool(prober.untried)
        raise NotPictures(
            f"{name} does not turn an RGB image into one of the same size or a whole multiple: "
            f"{prober.faults[0]}.{untried} Correct that; if it takes one size only, give it as "
            "`--set input_size=WIDTHxHEIGHT`, and if it takes several frames, set `window`. "
            f"To serve its tensors as they are, add `--set task=tensors`. {OWN_CODE}"
        )
    fixed = Traits("0..1", scale, fixed_size=size)
    if only:
        return fixed
    # A large example would make every further run slow.
    if max(size) > 128 and prober.scale_at(64, 64) == scale:
        size = (64, 64)

    for multiple in (m for m in _MULTIPLES if m <= min(size)):
        # Consecutive multiples, so that a stricter rule cannot pass by luck.
        first = min(size) // multiple + 1
        sides = [multiple * (first + step) for step in range(4 if multiple < 32 else 2)]
        pairs = zip(sides[::2], sides[1::2], strict=True)
        if all(prober.scale_at(*pair) == scale for pair in pairs):
            least = _smallest_side(prober, scale, multiple, sides[0])
            return replace(fixed, multiple=multiple, min_side=least, fixed_size=None)
    if not exported and prober.scale_at(size[0] * 2, size[1] * 2) != scale and scale > 1:
        raise ModelError(
            f"{name} has a size baked in, and the file does not record which. "
            "Give it as `--set input_size=WIDTHxHEIGHT`."
        )
    return fixed


@dataclass(frozen=True)
class Interface:
    """How to call a network, and which of its outputs to keep."""

    arguments: Arguments = field(default_factory=Arguments)
    output: str | None = None
    """None if it returns one tensor."""
    channels: tuple[int, int] = (3, 3)
    """Of the photo that it takes, and of the picture that it gives."""
    scale: int = 1
    margin: Margin | None = None
    size: Size | None = None
    """One at which it has made a picture, before any padding."""
    state: tuple[str, ...] = ()
    """The arguments that take what it gave for the frame before."""


def find_interface(
    module: nn.Module,
    guesses: Sequence[Arguments],
    settings: Settings,
    device: torch.device,
    size: Size | None,
    only: bool,
) -> Interface:
    """Takes the first guess that runs. If none does, `find_size_rules` will report why."""
    sizes = [size] if size else [(side, side) for side in _USUAL_SIDES]
    patience = _Patience()
    for (height, width), inputs, arguments in itertools.product(sizes, (3, 1, 4), guesses):
        if not patience.allows(height, width):
            break
        started, trial = time.perf_counter(), _Trial(module, arguments, inputs)
        photo = torch.full((1, 3, height, width), 0.5, device=device)
        trial.further(photo)  # an input that is declared wrongly is no reason to try on
        try:
            result = trial(photo)
        except Exception:
            patience.count_failure(height, width, started)
            continue
        return _interface_of(trial, photo, result, settings, only)
    return Interface(guesses[0])


@dataclass(frozen=True)
class _Trial:
    """Calls a network with RGB, whatever it takes, and with sample values for the rest."""

    module: nn.Module
    arguments: Arguments
    channels: int

    def further(self, photo: Tensor, value_range: str = "0..1") -> dict[str, Any]:
        return Bound(self.module, self.arguments.further, value_range).unpack(photo)[1]

    def __call__(self, photo: Tensor, value_range: str = "0..1", /, **more: Any) -> Any:
        opaque = torch.full_like(photo[:, :1], RANGES[value_range][1])
        planes = {1: [photo.mean(1, keepdim=True)], 3: [photo], 4: [photo, opaque]}[self.channels]
        further = self.further(photo, value_range) | more
        with torch.inference_mode():
            return Called(self.module, self.arguments, None)(torch.cat(planes, 1), **further)


def _interface_of(
    trial: _Trial, photo: Tensor, result: Any, settings: Settings, only: bool
) -> Interface:
    size = height, width = photo.shape[2], photo.shape[3]
    outputs = named_outputs(result)
    shapes = {
        name: tensor.shape
        for count in (3, 1, 4)
        for name, tensor in outputs.items()
        if tensor.is_floating_point() and tensor.ndim == 4 and tensor.shape[1] == count
    }
    whole = {
        name: shape
        for name, shape in shapes.items()
        if (scale := shape[2] // height) and shape[2:] == (scale * height, scale * width)
    }
    fitting = list(whole or shapes)
    if settings.output is None and len(whole) > 1:
        with suppress(Exception):  # then all of them are listed
            fitting = likeliest_pictures(
                lambda *given: named_outputs(trial(*given)), whole, size, settings, photo.device
            )
    elif settings.output is None and not whole:
        rank = {name: (shape[1] == 3, shape[2]) for name, shape in shapes.items()}
        fitting = [name for name in shapes if rank[name] == max(rank.values())]
    if not whole and not any(may_be_unpadded(size, shapes[name][2:]) for name in fitting):
        fitting = [name for name in fitting if shapes[name][1] == 3]
    if not fitting:
        return Interface(trial.arguments)
    name = choose_output(list(outputs), fitting, settings)
    found = Interface(trial.arguments, None if isinstance(result, Tensor) else name)
    made = shapes[name][2], shapes[name][3]
    unpadded = find_margin(lambda image: named_outputs(trial(image))[name], photo, made, only)
    if not (whole or unpadded):  # one whose size is off may only need another multiple
        return found
    margin, size = unpadded or (None, size)
    return replace(
        found,
        channels=(trial.channels, shapes[name][1]),
        scale=margin.scale if margin else made[0] // height,
        margin=margin,
        size=size,
        state=state_arguments(trial.module, partial(trial, photo), trial.further(photo), name),
    )


def _smallest_side(prober: _Prober, scale: int, multiple: int, working: int) -> int:
    low, high = 0, working // multiple
    while high - low > 1:
        middle = (low + high) // 2
        fits = prober.scale_at(middle * multiple, middle * multiple) == scale
        low, high = (low, middle) if fits else (middle, high)
    return high * multiple
