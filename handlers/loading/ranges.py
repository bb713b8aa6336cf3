"""Finds the pixel values that a network takes and gives, by running a sample photo.

A wrong range raises no error and only makes the picture worse, so a doubt ends in a question.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torch.nn import functional

from ..core.traits import RANGES, Traits
from ..errors import ModelError
from ..images.picture import Pixels
from ..images.tensors import psnr, to_tensor
from ..samples import PORTRAIT, sample
from .undecided import Undecided

_SAME_PICTURE_DB = 45.0
_RESTORED_DB = 20.0
_CLEAR_LEAD_DB = 1.0
_MENDED_DB = 0.3
_NOISE_LEVELS = 20
_LIKE = 0.85


def restores(module: nn.Module, device: torch.device, traits: Traits) -> bool:
    """Whether its result shows the photo that it was given."""
    small, target = small_and_sharp(traits, device)
    return psnr(_result(module, small, traits.range, device), target) >= _RESTORED_DB


def shows_the_photo(module: nn.Module, device: torch.device, traits: Traits) -> bool:
    """As `restores`, but in any tones. A matte, a depth map or a drawing does not."""
    small, target = small_and_sharp(traits, device)
    return likeness(_result(module, small, traits.range, device), target) >= _LIKE


def likeness(first: Tensor, second: Tensor) -> float:
    """The correlation of two pictures' brightness, at the second's size."""
    pair = functional.adaptive_avg_pool2d(first, (second.shape[2], second.shape[3])), second
    greys = torch.stack([each.mean(1).flatten() for each in pair])
    return float(greys.corrcoef()[0, 1].nan_to_num())


def _result(module: nn.Module, pixels: Pixels, label: str, device: torch.device) -> Tensor:
    """In 0..1."""
    low, high = RANGES[label]
    with torch.inference_mode():
        output = module(to_tensor(pixels, label, device).contiguous())[:, :3].float()
    return (output - low) / (high - low)


def small_and_sharp(traits: Traits, device: torch.device) -> tuple[Pixels, Tensor]:
    side = max(32, 160 // traits.scale)
    height, width = traits.padded(*(traits.fixed_size or (side, side)))
    original = sample(PORTRAIT, height * traits.scale, width * traits.scale)
    small = np.array(Image.fromarray(original).resize((width, height), Image.Resampling.BICUBIC))
    return small, to_tensor(original, "0..1", device)


def find_range(
    module_for: Callable[[str], nn.Module], name: str, device: torch.device, traits: Traits
) -> str:
    small, target = small_and_sharp(traits, device)

    question = (
        f"Running {name} does not show which pixel values it was trained on. Give them as "
        f"{', '.join(f'`--set range={label}`' for label in RANGES)}: whichever its training used. "
        "If it answers in another range, set `output_range` too; if it is a segmenter, "
        "`task=mask`; if it makes no pictures, `task=tensors`."
    )

    def in_each_range(pixels: Pixels) -> dict[str, Tensor]:
        return {label: _result(module_for(label), pixels, label, device) for label in RANGES}

    outputs = in_each_range(small)
    if not any(output.isfinite().all() for output in outputs.values()):
        raise ModelError(
            f"{name} returns NaN or infinity for an ordinary photo. Check its forward."
        )
    fitting = {label: out for label, out in outputs.items() if _fills_range(out)}

    def mends(label: str) -> bool:
        """Whether it improves a small, a noisy or a blurred photo more than any other range."""
        noise = np.random.default_rng(0).normal(0, _NOISE_LEVELS, small.shape)
        blurred = np.array(Image.fromarray(small).filter(ImageFilter.GaussianBlur(1)))
        for pixels in (small, (small + noise).clip(0, 255).astype(np.uint8), blurred):
            given = to_tensor(pixels, "0..1", device)
            before = psnr(functional.interpolate(given, target.shape[2:], mode="bicubic"), target)
            made = outputs if pixels is small else in_each_range(pixels)
            scores = {each: psnr(output, target) for each, output in made.items()}
            if scores.pop(label) >= max(before, *scores.values()) + _MENDED_DB:
                return True
        return False

    # A network without biases scales with its input, and only its zero matters.
    plain = outputs["0..1"]
    is_picture = (plain > -0.1).float().mean() > 0.97 and plain.clamp(0, 1).std() > 0.01
    if is_picture and psnr(plain, outputs["0..255"]) >= _SAME_PICTURE_DB:
        is_signed = psnr(outputs["-1..1"], target) >= psnr(plain, target) + _CLEAR_LEAD_DB
        return "-1..1" if is_signed and mends("-1..1") else "0..1"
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
        # A filter changes the photo least in the widest range, which so proves nothing by itself.
        narrower = [label for label in others if label in list(RANGES)[: list(RANGES).index(best)]]
        is_clear = first >= _RESTORED_DB and all(lead >= _CLEAR_LEAD_DB for lead in leads)
        is_contested = any(likeness(fitting[label], target) >= _LIKE for label in narrower)
        if is_clear and (not is_contested or mends(best)):
            return best
        if is_clear:
            raise Undecided(question, range=best)
    else:  # a low-light enhancer burns an ordinary photo out
        lit = [label for label, out in in_each_range(small // 4).items() if _fills_range(out)]
        if len(lit) == 1:
            return lit[0]
    raise ModelError(question)


def other_output_range(
    module_for: Callable[[str | None], nn.Module], device: torch.device, traits: Traits
) -> str | None:
    """For a file that records its input's range: the output's, if that is clearly not the same."""
    small, target = small_and_sharp(traits, device)
    if _fills_range(same := _result(module_for(None), small, traits.range, device)):
        return None
    is_lost = same.std() < 0.01 or ((same < -0.1) | (same > 1.1)).float().mean() > 0.1
    for label in RANGES:
        output = _result(module_for(label), small, traits.range, device)
        if _fills_range(output) and (is_lost or psnr(output, target) >= _RESTORED_DB):
            return label
    return None


def _fills_range(output: Tensor) -> bool:
    """Whether an output, mapped to 0..1, looks like a picture: inside it, and on both sides."""
    inside = ((output > -0.1) & (output < 1.1)).float().mean()
    saturated = ((output < 0.01) | (output > 0.99)).float().mean()
    dark, bright = (output < 0.4).float().mean(), (output > 0.55).float().mean()
    return bool(inside > 0.97 and saturated < 0.5 and dark > 0.03 and bright > 0.03)
