"""CycleGAN's ResNet generator (Zhu et al., 2017), with any number of blocks and halvings."""

from __future__ import annotations

import re

from torch import Tensor, nn

from ..core.settings import Settings
from ..core.traits import Traits
from .interface import Architecture, StateDict
from .pix2pix import Layers, finish


class _Block(nn.Module):
    def __init__(self, layers: Layers, place: str) -> None:
        super().__init__()
        reflects = not layers.has(f"{place}.0")
        steps: list[nn.Module] = []

        def add_unit() -> None:
            steps.extend([nn.ReflectionPad2d(1)] * reflects)
            conv = layers.conv(f"{place}.{len(steps)}", 3, padding=0 if reflects else 1)
            steps.extend([conv, layers.norm(f"{place}.{len(steps) + 1}", conv)])

        add_unit()
        steps.append(nn.ReLU())
        if not layers.has(f"{place}.{len(steps) + reflects}"):
            steps.append(nn.Identity())  # where it was trained with dropout
        add_unit()
        self.conv_block = nn.Sequential(*steps)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv_block(features)


class ResNetGenerator(nn.Module):
    """N×C×H×W in -1..1 to the same size."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        steps: list[nn.Module] = [nn.ReflectionPad2d(3)]

        def here(inner: str = "") -> str:
            return f"model.{len(steps)}{inner}"

        def add_unit(conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
            steps.append(conv)
            steps.extend([layers.norm(here(), conv), nn.ReLU()])

        add_unit(layers.conv(here(), 7))
        self.halvings = 0
        while layers.has(here()):
            add_unit(layers.conv(here(), 3, stride=2, padding=1))
            self.halvings += 1
        while layers.has(here(".conv_block.0")) or layers.has(here(".conv_block.1")):
            steps.append(_Block(layers, here(".conv_block")))
        for _ in range(self.halvings):
            add_unit(layers.doubling(here(), 3))
        steps.append(nn.ReflectionPad2d(3))
        self.model = nn.Sequential(*steps, layers.conv(here(), 7), nn.Tanh())

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image)[:, :, : image.shape[2], : image.shape[3]]


def _matches(weights: StateDict) -> bool:
    return "model.1.weight" in weights and any(
        re.fullmatch(r"model\.\d+\.conv_block\.[01]\.weight", key) for key in weights
    )


def _build(weights: StateDict, settings: Settings) -> tuple[nn.Module, Traits]:
    network = ResNetGenerator(Layers(weights, settings))
    # Reflection needs two pixels at the smallest size, and four at the full one.
    return network, Traits("-1..1", min_side=max(4, 2 * 2**network.halvings))


RESNET_GENERATOR = Architecture("CycleGAN ResNet", _matches, _build, finish, reads=("model_args",))
