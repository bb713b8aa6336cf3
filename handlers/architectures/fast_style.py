"""Johnson et al.'s style network, with the key layout of pytorch/examples' fast_neural_style."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from torch import Tensor, nn

from ..core.settings import Settings
from ..core.traits import Traits
from .channels import as_rgb
from .interface import Architecture, StateDict

_Named = Iterator[tuple[str, nn.Module]]


def _conv(weights: StateDict, place: str, stride: int = 1) -> nn.Sequential:
    outputs, inputs, kernel, _ = weights[f"{place}.conv2d.weight"].shape
    conv = nn.Conv2d(inputs, outputs, kernel, stride)
    return nn.Sequential(OrderedDict(pad=nn.ReflectionPad2d(kernel // 2), conv2d=conv))


def _unit(weights: StateDict, conv: str, norm: str, stride: int = 1, within: str = "") -> _Named:
    yield conv, _conv(weights, within + conv, stride)
    yield norm, nn.InstanceNorm2d(len(weights[f"{within}{norm}.weight"]), affine=True)


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class FastStyle(nn.Sequential):
    """N×3×H×W RGB in 0..255 to the same."""

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image)[:, :, : image.shape[2], : image.shape[3]]


def _layers(weights: StateDict) -> _Named:
    for number, stride in ((1, 1), (2, 2), (3, 2)):
        yield from _unit(weights, f"conv{number}", f"in{number}", stride)
        yield f"relu{number}", nn.ReLU()
    blocks = {key.partition(".")[0] for key in weights if key.startswith("res")}
    for block in (f"res{number + 1}" for number in range(len(blocks))):
        first, second = (_unit(weights, f"conv{n}", f"in{n}", within=f"{block}.") for n in (1, 2))
        yield block, _Residual(OrderedDict([*first, ("relu", nn.ReLU()), *second]))
    for number in (1, 2):
        yield f"enlarge{number}", nn.Upsample(scale_factor=2)
        yield from _unit(weights, f"deconv{number}", f"in{number + 3}")
        yield f"relu{number + 3}", nn.ReLU()
    yield "deconv3", _conv(weights, "deconv3")


def _matches(weights: StateDict) -> bool:
    return {"res1.conv1.conv2d.weight", "in5.weight", "deconv3.conv2d.weight"} <= weights.keys()


def _build(weights: StateDict, settings: Settings) -> tuple[nn.Module, Traits]:
    # Reflection needs two pixels at a quarter of the size.
    return FastStyle(OrderedDict(_layers(weights))), Traits("0..255", min_side=8)


def _finish(network: nn.Module, traits: Traits) -> nn.Module:
    first, last = (network.get_parameter(f"{end}.conv2d.weight") for end in ("conv1", "deconv3"))
    return as_rgb(network, traits, first.shape[1], len(last), restores=False)


FAST_STYLE = Architecture("fast-neural-style", _matches, _build, _finish, reads=())
