"""Finds the value range that an unknown network was trained on, when running it makes that clear.

A wrong range raises no error and only makes the picture worse, so doubt ends in a question.
"""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..errors import ModelError
from ..fit.tensors import to_tensor
from ..quality import psnr
from ..samples import PORTRAIT, sample
from ..traits import RANGES, Traits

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
