"""SRVGGNetCompact: the small Real-ESRGAN upscalers, and the built-in `upscale-x2`."""

from __future__ import annotations

import math
import re

from torch import Tensor, nn
from torch.nn import functional

from ..core.settings import Settings
from ..core.traits import Traits
from .channels import as_rgb
from .interface import Architecture, StateDict


class Compact(nn.Module):
    """N×C×H×W in 0..1 to N×C×(scale·H)×(scale·W). Learns what nearest-neighbour misses."""

    def __init__(self, width: int, depth: int, scale: int, channels: int = 3) -> None:
        super().__init__()
        self.scale = scale
        layers: list[nn.Module] = []
        for inputs in [channels] + [width] * depth:
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.PReLU(width)]
        self.body = nn.Sequential(*layers, nn.Conv2d(width, channels * scale**2, 3, padding=1))

    def forward(self, image: Tensor) -> Tensor:
        detail = functional.pixel_shuffle(self.body(image), self.scale)
        return detail + functional.interpolate(image, scale_factor=self.scale, mode="nearest")


def _last_layer(weights: StateDict) -> int:
    return max(int(key.split(".")[1]) for key in weights)


def _matches(weights: StateDict) -> bool:
    if not weights or not all(re.fullmatch(r"body\.\d+\.(weight|bias)", key) for key in weights):
        return False
    ranks = {key: tensor.ndim for key, tensor in weights.items()}
    layers = (0, 1, _last_layer(weights))
    return [ranks.get(f"body.{index}.weight") for index in layers] == [4, 1, 4]


def _build(weights: StateDict, settings: Settings) -> tuple[nn.Module, Traits]:
    last = _last_layer(weights)
    width, channels = weights["body.0.weight"].shape[:2]
    scale = max(1, math.isqrt(len(weights[f"body.{last}.weight"]) // channels))
    return Compact(width, last // 2 - 1, scale, channels), Traits("0..1", scale=scale)


def _finish(network: nn.Module, traits: Traits) -> nn.Module:
    channels = network.get_parameter("body.0.weight").shape[1]
    return as_rgb(network, traits, channels, channels, restores=True)


COMPACT = Architecture("SRVGGNetCompact", _matches, _build, _finish, reads=())
