"""The restoration networks that the spandrel package knows."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.traits import Traits
from .channels import as_rgb
from .interface import StateDict
from .spandrel_import import import_spandrel

# spandrel gives this as a minimum, but a linear layer reads the whole feature map.
_FIXED_SIZES = {"GFPGAN": (512, 512)}
# spandrel passes 0..1 straight in, though its authors train and run it on -1..1. For RestoreFormer,
# the other face restorer, spandrel's own call converts.
_RANGES = {"GFPGAN": "-1..1"}
_SPAN_LAYER = re.compile(r"(conv_[12]|block_\d\.c[123]_r)(\.eval_conv)?\.weight")


def detect(weights: StateDict) -> Any:
    """spandrel's architecture for these weights, or None."""
    known = import_spandrel().MAIN_REGISTRY.architectures("detection")
    return next((entry.architecture for entry in known if entry.detect(weights)), None)


def unfused(weights: StateDict) -> StateDict:
    """A fused ("slim") SPAN checkpoint in the form that spandrel knows. Any other is unchanged.

    Each of its convolutions is given training branches that add up to exactly itself.
    """
    is_span = {"conv_cat.weight", "upsampler.0.weight"} <= weights.keys()
    fused = [found for key in weights if (found := _SPAN_LAYER.fullmatch(key))]
    if not is_span or "conv_1.sk.weight" in weights or len(fused) < 3:
        return weights
    result = dict(weights)
    for found in fused:
        kernel = result.pop(found[0]).float()
        outputs, inputs = kernel.shape[:2]
        bias = result.pop(found[0].removesuffix("weight") + "bias", torch.zeros(outputs)).float()
        branches = {
            "eval_conv": (kernel, bias),
            "sk": (torch.zeros(outputs, inputs, 1, 1), torch.zeros(outputs)),
            "conv.0": (torch.eye(2 * inputs, inputs)[..., None, None], torch.zeros(2 * inputs)),
            "conv.1": (
                functional.pad(kernel, (0, 0, 0, 0, 0, inputs, 0, outputs)),
                torch.zeros(2 * outputs),
            ),
            "conv.2": (torch.eye(outputs, 2 * outputs)[..., None, None], bias),
        }
        for name, pair in branches.items():
            result[f"{found[1]}.{name}.weight"], result[f"{found[1]}.{name}.bias"] = pair
    return result


def load(architecture: Any, weights: StateDict) -> tuple[nn.Module, Traits]:
    descriptor = architecture.load(dict(weights))
    _fold_branches(descriptor.model)
    sizes = descriptor.size_requirements
    unfit = {"fp16": not descriptor.supports_half, "bf16": not descriptor.supports_bfloat16}
    traits = Traits(
        _RANGES.get(architecture.id, "0..1"),
        descriptor.scale,
        fixed_size=_FIXED_SIZES.get(architecture.id),
        tiles_well=descriptor.tiling.name == "SUPPORTED",
        unfit_precisions=tuple(name for name in unfit if unfit[name]),
    )
    if not sizes.square:
        traits = replace(traits, multiple=sizes.multiple_of, min_side=max(sizes.minimum, 1))
    if isinstance(descriptor, import_spandrel().MaskedImageModelDescriptor):
        return Inpainter(descriptor), traits
    channels = descriptor.input_channels, descriptor.output_channels
    return as_rgb(_Called(descriptor), traits, *channels, restores=True), traits


class Inpainter(nn.Module):
    """A descriptor's call with a mask, which spandrel wants as zeros and ones."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.model, self._call = descriptor.model, descriptor._call_fn

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        return self._call(self.model, image, (mask > 0.5).to(image.dtype))


class _Called(nn.Module):
    """A descriptor's call. The pipeline does its clamping and padding, except to a square."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.model, self._call = descriptor.model, descriptor._call_fn
        self._sizes, self._scale = descriptor.size_requirements, descriptor.scale

    def forward(self, image: Tensor) -> Tensor:
        if not self._sizes.square:
            return self._call(self.model, image)
        height, width = image.shape[2:]
        right, below = self._sizes.get_padding(width, height)
        mirrored = min(right, width - 1), min(below, height - 1)
        image = functional.pad(image, (0, mirrored[0], 0, mirrored[1]), "reflect")
        image = functional.pad(image, (0, right - mirrored[0], 0, below - mirrored[1]), "replicate")
        return self._call(self.model, image)[:, :, : height * self._scale, : width * self._scale]


def _fold_branches(model: nn.Module) -> None:
    """SPAN merges its training branches into one convolution on every call. Once is enough."""
    layer: Any
    for place, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv3XC" and not layer.has_relu:
            layer.update_params()
            model.set_submodule(place, layer.eval_conv)
