"""Finds an unknown network's scale and size rules by running it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

from ..errors import ModelError
from ..fit.tensors import to_tensor
from ..samples import PORTRAIT, sample
from ..traits import Traits
from .programs import Size
from .user_code import explain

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


def _smallest_side(prober: _Prober, scale: int, multiple: int, working: int) -> int:
    low, high = 0, working // multiple
    while high - low > 1:
        middle = (low + high) // 2
        fits = prober.scale_at(middle * multiple, middle * multiple) == scale
        low, high = (low, middle) if fits else (middle, high)
    return high * multiple
