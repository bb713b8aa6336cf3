"""What the two generators of junyanz/pytorch-CycleGAN-and-pix2pix have in common."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..core.settings import Settings
from ..core.traits import Traits
from ..core.values import quoted
from ..errors import SettingsError
from .channels import Colouriser, as_rgb
from .interface import StateDict

_STATISTICS = ("stored", "image")


class Layers:
    """Makes each layer in the shape that its weights have."""

    def __init__(self, weights: StateDict, settings: Settings) -> None:
        self.weights = weights
        # Its authors train on one picture at a time, and test without `.eval()`.
        statistics = (settings.model_args or {}).get("statistics", "image")
        if statistics not in _STATISTICS:
            raise SettingsError(
                f"statistics in model_args is {quoted(statistics)}, "
                f"but must be {' or '.join(_STATISTICS)}."
            )
        self._stored = statistics == "stored"

    def has(self, place: str) -> bool:
        """Whether there is a convolution there."""
        weight = self.weights.get(f"{place}.weight")
        return weight is not None and weight.ndim == 4

    def conv(self, place: str, kernel: int, **options: Any) -> nn.Conv2d:
        outputs, inputs = self.weights[f"{place}.weight"].shape[:2]
        return nn.Conv2d(inputs, outputs, kernel, bias=f"{place}.bias" in self.weights, **options)

    def doubling(self, place: str, kernel: int) -> nn.ConvTranspose2d:
        inputs, outputs = self.weights[f"{place}.weight"].shape[:2]
        bias = f"{place}.bias" in self.weights
        return nn.ConvTranspose2d(inputs, outputs, kernel, 2, 1, kernel % 2, bias=bias)

    def norm(self, place: str, after: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
        if f"{place}.weight" in self.weights:
            if self._stored and f"{place}.running_mean" in self.weights:
                return nn.BatchNorm2d(after.out_channels)
            return nn.InstanceNorm2d(after.out_channels, affine=True)
        # Instance norm has no weights, but only it makes upstream give convolutions a bias.
        if after.bias is not None or f"{place}.running_mean" in self.weights:
            return nn.InstanceNorm2d(after.out_channels)
        return nn.Identity()


def finish(network: nn.Module, traits: Traits) -> nn.Module:
    convs = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    channels = convs[0].in_channels, convs[-1].out_channels
    if channels == (1, 2):
        return Colouriser(network)
    return as_rgb(network, traits, *channels, restores=False)
