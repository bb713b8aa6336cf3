"""pix2pix's U-Net generator (Isola et al., 2017), of any depth."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..core.settings import Settings
from ..core.traits import Traits
from .interface import Architecture, StateDict
from .pix2pix import Layers, finish


class _Level(nn.Module):
    """Halves the size, runs the levels below, and doubles it. Dropout is left out."""

    def __init__(self, layers: Layers, place: str) -> None:
        super().__init__()
        down = layers.conv(f"{place}.1", 4, stride=2, padding=1)
        steps: list[nn.Module] = [nn.LeakyReLU(0.2), down]
        if layers.has(f"{place}.3.model.1"):
            steps += [layers.norm(f"{place}.2", down), _Level(layers, f"{place}.3.model")]
        up = layers.doubling(f"{place}.{len(steps) + 1}", 4)
        steps += [nn.ReLU(), up, layers.norm(f"{place}.{len(steps) + 2}", up)]
        self.model = nn.Sequential(*steps)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.model(features)], 1)


class UNetGenerator(nn.Module):
    """N×C×H×W in -1..1 to the same size. H and W are multiples of 2 to the power of the depth."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.model = nn.Sequential()
        self.model.add_module(
            "model",
            nn.Sequential(
                layers.conv("model.model.0", 4, stride=2, padding=1),
                _Level(layers, "model.model.1.model"),
                nn.ReLU(),
                layers.doubling("model.model.3", 4),
                nn.Tanh(),
            ),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image)


def _matches(weights: StateDict) -> bool:
    return {f"model.model.{place}.weight" for place in ("0", "1.model.1", "3")} <= weights.keys()


def _build(weights: StateDict, settings: Settings) -> tuple[nn.Module, Traits]:
    network = UNetGenerator(Layers(weights, settings))
    side = 2 ** sum(isinstance(layer, nn.Conv2d) for layer in network.modules())
    return network, Traits("-1..1", multiple=side, min_side=side)


UNET_GENERATOR = Architecture("pix2pix U-Net", _matches, _build, finish, reads=("model_args",))
