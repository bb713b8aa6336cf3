"""Feature maps in which each pixel depends only on the same pixel of the inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .nodes import FeatureMap, Summary, Values, Window, derived

Coefficients = tuple[Tensor, Tensor]
"""A scale and a shift for each channel, as fp32 vectors on the CPU."""

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "minimum", "maximum")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "exp", "erf", "sqrt", "abs")},
    "reciprocal": torch.reciprocal,
    "silu": functional.silu,
    "mish": functional.mish,
    "gelu": functional.gelu,
    "mean": partial(torch.mean, dim=1, keepdim=True),
    "mean_square": lambda band: band.square().mean(1, keepdim=True),
}


@dataclass(eq=False, repr=False)
class PerPixel(FeatureMap):
    """Any operator of torch's that has no node of its own."""

    function: Callable[..., Tensor]
    """Takes the band's rows as a slice, then the inputs' bands, then the summaries' values."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        bands = (window.joined() for window in windows)
        return self.function(slice(top, bottom), *bands, *map(values, self.summaries))


@dataclass(eq=False, repr=False)
class Formula(FeatureMap):
    """One of `FUNCTIONS`. A second input may have one channel, which then stands for all."""

    operator: str
    bound: float | None = None
    """For a minimum or maximum of one input."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        bands = [window.joined() for window in windows]
        bands += [] if self.bound is None else [torch.tensor(self.bound)]
        return FUNCTIONS[self.operator](*bands)


class Affine(FeatureMap):
    """A scale and a shift for each channel. Its one summary gives the `Coefficients`."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        band = windows[0].joined()
        scale, shift = (v.to(band.device).view(1, -1, 1, 1) for v in values(self.summaries[0]))
        return (band * scale).add_(shift)


@dataclass(eq=False, repr=False)
class Rectifier(FeatureMap):
    """ReLU, LeakyReLU or PReLU."""

    slope: float | Tensor

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        if isinstance(self.slope, Tensor):
            return functional.prelu(windows[0].joined(), self.slope)
        return functional.leaky_relu(windows[0].joined(), self.slope)


@dataclass(eq=False, repr=False)
class ChannelNorm(FeatureMap):
    """Brings each pixel's channels to a mean of 0 and a variance of 1."""

    epsilon: float

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        pixels = windows[0].joined().permute(0, 2, 3, 1)
        return functional.layer_norm(pixels, self.shape[:1], eps=self.epsilon).permute(0, 3, 1, 2)


class ChannelMix(FeatureMap):
    """A 1×1 convolution whose weights depend on the picture. Its one summary gives them, as a
    square fp32 matrix on the CPU, by input and output."""

    costly = True

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        pixels = windows[0].joined().permute(0, 2, 3, 1)
        return (pixels @ values(self.summaries[0]).to(pixels.device)).permute(0, 3, 1, 2)


class Concat(FeatureMap):
    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        return torch.cat([window.joined() for window in windows], 1)


@dataclass(eq=False, repr=False)
class Channels(FeatureMap):
    """A run of its input's channels."""

    first: int

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        return windows[0].joined()[:, self.first : self.first + self.shape[0]]


@dataclass(eq=False, repr=False)
class Reordered(FeatureMap):
    """Its input's channels in another order."""

    order: tuple[int, ...]

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        return windows[0].joined()[:, self.order]


def composed(inner: Summary, outer: Summary) -> Summary:
    """The coefficients of two affine layers in a row."""

    def both(first: Coefficients, second: Coefficients) -> Coefficients:
        return first[0] * second[0], first[1] * second[0] + second[1]

    return derived(both, inner, outer)
