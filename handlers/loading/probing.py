"""Finds an unknown network's scale, size rules and value range by running it.

A wrong range raises no error and only makes the picture worse, so a doubt ends in a question.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..architectures.channels import as_rgb
from ..core.failures import explain
from ..core.traits import RANGES, Traits
from ..errors import ModelError
from ..images.tensors import psnr, to_tensor
from ..samples import PORTRAIT, sample
from .programs import Size

_USUAL_SIDES = (64, 128, 256, 224, 384, 512)
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512)


class NotPictures(ModelError):
    """It may be a classifier, or a model of tensors."""


class _Prober:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self.faults: list[str] = []

    def scale_at(self, height: int, width: int) -> int | None:
        """The whole factor between output and input at this size, if there is one."""
        image = to_tensor(sample(PORTRAIT, height, width), "0..1", self._device)
        try:
            with torch.inference_mode():
                shape = tuple(self._module(image.contiguous()).shape)
        except Exception as error:
            self.faults.append(explain(error))
            return None
        scale = shape[2] // height if len(shape) == 4 else 0
        if scale and shape == (1, 3, scale * height, scale * width):
            return scale
        self.faults.append(f"for a (1, 3, {height}, {width}) image it returns {shape}")
        return None


def find_size_rules(
    module: nn.Module, name: str, device: torch.device, exported: Size | None, only: bool
) -> Traits:
    """`exported` is a size that should work; with `only`, no other is tried."""
    prober = _Prober(module, device)
    sizes = [exported] if exported else []
    sizes += [] if only else [(side, side) for side in _USUAL_SIDES]
    size, scale = next(((s, k) for s in sizes if (k := prober.scale_at(*s))), ((0, 0), 0))
    if not scale:
        raise NotPictures(
            f"{name} does not turn an RGB image into one of the same size or a whole multiple: "
            f"{prober.faults[0]}. Correct that; if it takes one size only, give it as "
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


def as_rgb_if_grey(module: nn.Module, device: torch.device, size: Size | None) -> nn.Module:
    """Wraps a network that takes or gives one channel as RGB to RGB, and returns any other."""
    sizes = [size] if size else [(side, side) for side in _USUAL_SIDES]
    for (height, width), inputs in itertools.product(sizes, (3, 1)):
        try:
            with torch.inference_mode():
                output = module(torch.full((1, inputs, height, width), 0.5, device=device))
        except Exception:
            continue
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim == 4):
            break
        scale, outputs = output.shape[2] // height, output.shape[1]
        if scale and outputs in (1, 3) and output.shape[2:] == (scale * height, scale * width):
            wrapped = as_rgb(module, Traits("0..1", scale), inputs, outputs, restores=True)
            return module if wrapped is module else wrapped.to(device)
        break
    return module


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
    side = max(32, 160 // traits.scale)
    height, width = traits.padded(*(traits.fixed_size or (side, side)))
    original = sample(PORTRAIT, height * traits.scale, width * traits.scale)
    small = np.array(Image.fromarray(original).resize((width, height), Image.Resampling.BICUBIC))
    target = to_tensor(original, "0..1", device)

    outputs = {}
    for label in RANGES:
        low, high = RANGES[output_range or label]
        with torch.inference_mode():
            output = module(to_tensor(small, label, device).contiguous()).float()
        outputs[label] = (output - low) / (high - low)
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
    raise ModelError(
        f"Running {name} does not show which pixel values it was trained on. Give them as "
        f"{', '.join(f'`--set range={label}`' for label in RANGES)}: whichever its training used. "
        "If it answers in another range, set `output_range` too; if it makes no pictures, "
        "`task=tensors`."
    )


def _fills_range(output: Tensor) -> bool:
    """Whether an output, mapped to 0..1, looks like a picture: inside it, and on both sides."""
    inside = ((output > -0.1) & (output < 1.1)).float().mean()
    saturated = ((output < 0.01) | (output > 0.99)).float().mean()
    dark, bright = (output < 0.4).float().mean(), (output > 0.55).float().mean()
    return bool(inside > 0.97 and saturated < 0.5 and dark > 0.03 and bright > 0.03)
