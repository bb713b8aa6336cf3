"""Makes a network that takes or gives grey, RGBA or Lab take RGB, and give RGB or RGBA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.traits import RANGES, Traits
from ..errors import ModelError
from ..images import lab
from ..images.layout import LUMA


def as_rgb(
    network: nn.Module, traits: Traits, inputs: int, outputs: int, restores: bool
) -> nn.Module:
    """With `restores`, the result shows what the input did, so a grey one gets its colour back."""
    if inputs == outputs == 3:
        return network
    if not {inputs, outputs} <= {1, 3, 4}:
        raise ModelError(
            f"it maps {inputs} channels to {outputs}, and a picture has 1, 3 or 4. "
            "Serve it with `--script FILE.py`, which can make its input from "
            "`pixserve.decode(payload)` and read its output"
        )
    return OtherChannels(network, traits, inputs, outputs, restores and inputs == outputs == 1)


def _mixer(rows: Tensor) -> nn.Conv2d:
    """A fixed matrix over the channels, in the form that every runtime knows."""
    layer = nn.Conv2d(rows.shape[1], len(rows), 1, bias=False)
    layer.weight = nn.Parameter(rows[..., None, None].contiguous(), requires_grad=False)
    return layer


class OtherChannels(nn.Module):
    """If the network takes four channels, a fourth of the image is passed on as its alpha."""

    def __init__(
        self, network: nn.Module, traits: Traits, inputs: int, outputs: int, keeps_colour: bool
    ) -> None:
        super().__init__()
        self.network, self.inputs, self.outputs = network, inputs, outputs
        self.keeps_colour, self.scale = keeps_colour, traits.scale
        self.opaque = RANGES[traits.range][1]
        self.luma = _mixer(torch.tensor(LUMA[None]))

    def forward(self, image: Tensor, /, **further: Any) -> Tensor:
        given = self.luma(image) if self.inputs == 1 else image
        if self.inputs == 4 > image.shape[1]:
            given = torch.cat([image, torch.ones_like(image[:, :1]) * self.opaque], 1)
        if self.keeps_colour:
            colour = image - given
            if self.scale > 1:
                colour = functional.interpolate(colour, scale_factor=self.scale, mode="bicubic")
            return self.network(given, **further) + colour
        result = self.network(given, **further)
        return torch.cat([result] * 3, 1) if self.outputs == 1 else result


class Colouriser(nn.Module):
    """RGB in -1..1 round a network that maps CIELAB's L/50 - 1 to a/110 and b/110."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.luminance = network, _mixer(lab.TO_XYZ[1:2].clone())
        self.to_rgb, self.offsets = _mixer(lab.TO_XYZ.inverse()), _mixer(110 * lab.AB_TO_ROOTS)

    def forward(self, image: Tensor) -> Tensor:
        root = lab.root(self.luminance(lab.to_linear(image / 2 + 0.5)))
        roots = root + self.offsets(self.network((116 * root - 16) / 50 - 1))
        return lab.from_linear(self.to_rgb(lab.cube(roots)).clamp(0, 1)) * 2 - 1
