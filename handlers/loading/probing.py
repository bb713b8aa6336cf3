"""Finds an unknown network's scale, size rules and value range by running it.

A wrong range raises no error and only makes the picture worse, so a doubt ends in a question.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.failures import explain
from ..core.settings import Settings
from ..core.traits import RANGES, Traits
from ..errors import ModelError
from ..images.picture import Pixels
from ..images.tensors import psnr, to_tensor
from ..samples import PORTRAIT, sample
from .arguments import Arguments
from .binding import Bound, Called, Slot
from .outputs import choose_output
from .programs import Size

_USUAL_SIDES = (64, 128, 256, 224, 384, 512)
_SECONDS_OF_FAILURES = 15.0
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512)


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
            "`--set input_size=WIDTHxHEIGHT`. To serve its tensors as they are, "
            "add `--set task=tensors`."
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
    warnings: Sequence[str] = ()


def find_interface(
    module: nn.Module,
    guesses: Sequence[Arguments],
    settings: Settings,
    device: torch.device,
    size: Size | None,
) -> Interface:
    """Takes the first guess that runs. If none does, `find_size_rules` will report why."""
    sizes = [size] if size else [(side, side) for side in _USUAL_SIDES]
    patience = _Patience()
    for (height, width), inputs, arguments in itertools.product(sizes, (3, 1, 4), guesses):
        if not patience.allows(height, width):
            break
        started = time.perf_counter()
        photo = torch.full((1, 3, height, width), 0.5, device=device)
        further = Bound(module, arguments.further, Slot(), "0..1").unpack(photo)[1]
        try:
            with torch.inference_mode():
                image = photo[:, :1].repeat(1, inputs, 1, 1)
                result = Called(module, arguments, None)(image, **further)
        except Exception:
            patience.count_failure(height, width, started)
            continue
        outputs = named_outputs(result)
        shapes = {k: v.shape for k, v in outputs.items() if v.is_floating_point() and v.ndim == 4}
        scales = {name: shape[2] // height for name, shape in shapes.items()}
        pictures = [
            name
            for count in (3, 1, 4)
            for name, shape in shapes.items()
            if scales[name] and shape[1:] == (count, scales[name] * height, scales[name] * width)
        ]
        # One whose size is off may only need another multiple.
        if not (fitting := pictures or [name for name, shape in shapes.items() if shape[1] == 3]):
            return Interface(arguments)
        name, warnings = choose_output(list(outputs), fitting, settings)
        channels = (inputs, shapes[name][1]) if pictures else (3, 3)
        output = None if isinstance(result, Tensor) else name
        return Interface(arguments, output, channels, scales[name], warnings)
    return Interface(guesses[0])


def restores(module: nn.Module, device: torch.device, traits: Traits) -> bool:
    """Whether its result shows the photo that it was given."""
    small, target = _small_and_sharp(traits, device)
    low, high = RANGES[traits.range]
    with torch.inference_mode():
        output = module(to_tensor(small, traits.range, device).contiguous())[:, :3]
    return psnr((output - low) / (high - low), target) >= _RESTORED_DB


def _small_and_sharp(traits: Traits, device: torch.device) -> tuple[Pixels, Tensor]:
    side = max(32, 160 // traits.scale)
    height, width = traits.padded(*(traits.fixed_size or (side, side)))
    original = sample(PORTRAIT, height * traits.scale, width * traits.scale)
    small = np.array(Image.fromarray(original).resize((width, height), Image.Resampling.BICUBIC))
    return small, to_tensor(original, "0..1", device)


def _smallest_side(prober: _Prober, scale: int, multiple: int, working: int) -> int:
    low, high = 0, working // multiple
    while high - low > 1:
        middle = (low + high) // 2
        fits = prober.scale_at(middle * multiple, middle * multiple) == scale
        low, high = (low, middle) if fits else (middle, high)
    return high * multiple


_SAME_PICTURE_DB = 45.0
_RESTORED_DB = 20.0
_CLEAR_LEAD_DB = 1.0


def find_range(
    module: nn.Module,
    name: str,
    device: torch.device,
    traits: Traits,
    output_range: str | None = None,
) -> str:
    small, target = _small_and_sharp(traits, device)

    def in_each_range(pixels: Pixels) -> dict[str, Tensor]:
        outputs = {}
        for label in RANGES:
            low, high = RANGES[output_range or label]
            with torch.inference_mode():
                output = module(to_tensor(pixels, label, device).contiguous())[:, :3].float()
            outputs[label] = (output - low) / (high - low)
        return outputs

    outputs = in_each_range(small)
    if not any(output.isfinite().all() for output in outputs.values()):
        raise ModelError(
            f"{name} returns NaN or infinity for an ordinary photo. Check its forward."
        )
    fitting = {label: out for label, out in outputs.items() if _fills_range(out)}

    if fitting:
        best, *others = sorted(fitting, key=lambda label: -psnr(fitting[label], target))
        if all(psnr(fitting[best], fitting[other]) >= _SAME_PICTURE_DB for other in others):
            return next(iter(fitting))
        # An upscaler or denoiser gives the photo back best in its own range.
        # Too large a range only weakens its biases, and too small a one magnifies them, so a
        # network of 0..255 would not do as well in 0..1.
        rivals = [label for label in others if (best, label) != ("0..1", "0..255")]
        first = psnr(fitting[best], target)
        leads = (first - psnr(fitting[label], target) for label in rivals)
        if first >= _RESTORED_DB and all(lead >= _CLEAR_LEAD_DB for lead in leads):
            return best
    else:  # a low-light enhancer burns an ordinary photo out
        lit = [label for label, out in in_each_range(small // 4).items() if _fills_range(out)]
        if len(lit) == 1:
            return lit[0]
    raise ModelError(
        f"Running {name} does not show which pixel values it was trained on. Give them as "
        f"{', '.join(f'`--set range={label}`' for label in RANGES)}: whichever its training used. "
        "If it answers in another range, set `output_range` too; if it is a segmenter, "
        "`task=mask`; if it makes no pictures, `task=tensors`."
    )


def _fills_range(output: Tensor) -> bool:
    """Whether an output, mapped to 0..1, looks like a picture: inside it, and on both sides."""
    inside = ((output > -0.1) & (output < 1.1)).float().mean()
    saturated = ((output < 0.01) | (output > 0.99)).float().mean()
    dark, bright = (output < 0.4).float().mean(), (output > 0.55).float().mean()
    return bool(inside > 0.97 and saturated < 0.5 and dark > 0.03 and bright > 0.03)
