"""AnimeGANv2, with the key layout of the bryandlee/animegan2-pytorch checkpoints."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from ..core.settings import Settings
from ..core.traits import Traits
from .interface import Architecture, StateDict


def _unit(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, depthwise: bool = False
) -> nn.Sequential:
    return nn.Sequential(
        nn.ReflectionPad2d((0, 1, 0, 1) if stride == 2 else kernel // 2),
        nn.Conv2d(
            inputs, outputs, kernel, stride, groups=inputs if depthwise else 1, bias=depthwise
        ),
        nn.GroupNorm(1, outputs),
        nn.LeakyReLU(0.2, inplace=True),
    )


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        wide = 2 * inputs
        self.adds_input = inputs == outputs
        self.layers = nn.Sequential(
            _unit(inputs, wide, kernel=1),
            _unit(wide, wide, depthwise=True),
            nn.Conv2d(wide, outputs, 1, bias=False),
            nn.GroupNorm(1, outputs),
        )

    def forward(self, features: Tensor) -> Tensor:
        changed = self.layers(features)
        return features + changed if self.adds_input else changed


class AnimeGANv2(nn.Module):
    """N×3×H×W RGB in -1..1 to the same. Without `align_corners`, H and W are multiples of 4."""

    def __init__(self, align_corners: bool = True) -> None:
        super().__init__()
        self.align_corners = align_corners
        self.block_a = nn.Sequential(_unit(3, 32, 7), _unit(32, 64, stride=2), _unit(64, 64))
        self.block_b = nn.Sequential(_unit(64, 128, stride=2), _unit(128, 128))
        self.block_c = nn.Sequential(
            _unit(128, 128),
            *(_InvertedResidual(width, 256) for width in (128, 256, 256, 256)),
            _unit(256, 128),
        )
        self.block_d = nn.Sequential(_unit(128, 128), _unit(128, 128))
        self.block_e = nn.Sequential(_unit(128, 64), _unit(64, 64), _unit(64, 32, 7))
        self.out_layer = nn.Sequential(nn.Conv2d(32, 3, 1, bias=False), nn.Tanh())

    def forward(self, image: Tensor) -> Tensor:
        features = self.block_a(image)
        half_size = list(features.shape[2:])
        features = self._enlarge(self.block_c(self.block_b(features)), half_size)
        features = self._enlarge(self.block_d(features), list(image.shape[2:]))
        return self.out_layer(self.block_e(features))

    def _enlarge(self, features: Tensor, size: list[int]) -> Tensor:
        if self.align_corners:
            return functional.interpolate(features, size, mode="bilinear", align_corners=True)
        return functional.interpolate(features, scale_factor=2.0, mode="bilinear")


def _matches(weights: StateDict) -> bool:
    return {"block_a.0.1.weight", "block_c.1.layers.1.1.weight"} <= weights.keys()


def _build(weights: StateDict, settings: Settings) -> tuple[nn.Module, Traits]:
    multiple = 1 if settings.align_corners else 4
    # Reflection needs two pixels at a quarter of the size.
    return AnimeGANv2(settings.align_corners), Traits("-1..1", multiple=multiple, min_side=8)


ANIMEGAN = Architecture("AnimeGANv2", _matches, _build, reads=("align_corners",))
