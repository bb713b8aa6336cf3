"""Feature maps in which each pixel depends only on the same pixel of the inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .nodes import FeatureMap, Values, Window


@dataclass(eq=False, repr=False)
class PerPixel(FeatureMap):
    function: Callable[..., Tensor]
    """Takes the band's rows as a slice, then the inputs' bands, then the summaries' values."""
    operator: str | None
    """torch's name for it, if it takes the inputs and nothing else."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        bands = (window.joined() for window in windows)
        return self.function(slice(top, bottom), *bands, *map(values, self.summaries))


class Affine(FeatureMap):
    """A scale and a shift for each channel. Its one summary gives both, as fp32 vectors."""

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


class Add(FeatureMap):
    """The sum of two feature maps of one shape."""

    def compute(self, windows: list[Window], top: int, bottom: int, values: Values) -> Tensor:
        return torch.add(windows[0].joined(), windows[1].joined())
