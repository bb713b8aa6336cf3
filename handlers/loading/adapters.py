"""Modules that stand round a network, so that it maps RGB to RGB of a whole multiple."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backends.conventions import Conventions
from ..core.traits import RANGES
from ..errors import ModelError
from ..images.lab import from_linear, to_linear


@dataclass(frozen=True)
class Margin:
    """A network without padding makes `scale` × its input, less `lost` pixels at each edge."""

    scale: int
    lost: int
    spare: int = 0
    """Further padding at the right and the bottom, which keeps the network's strides whole."""

    @property
    def width(self) -> int:
        """In the input's pixels."""
        return -(-self.lost // self.scale)

    def inside(self, size: tuple[int, int]) -> tuple[int, int]:
        """The picture that has this size once it is padded."""
        return size[0] - 2 * self.width - self.spare, size[1] - 2 * self.width - self.spare


class Padded(nn.Module):
    """Repeats the edge's pixels, as waifu2x does. `planes` are the inputs that lie over them."""

    def __init__(self, inner: nn.Module, margin: Margin, planes: Collection[str] = ()) -> None:
        super().__init__()
        self.inner, self._margin, self._planes = inner, margin, planes

    def forward(self, image: Tensor, /, **further: Any) -> Tensor:
        margin, scale = self._margin, self._margin.scale
        sides = [margin.width, margin.width + margin.spare] * 2
        for name in further.keys() & self._planes:
            further[name] = functional.pad(further[name], sides, "replicate")
        result = self.inner(padded := functional.pad(image, sides, "replicate"), **further)
        if any(result.shape[n] != scale * padded.shape[n] - 2 * margin.lost for n in (2, 3)):
            raise ModelError(f"for a {tuple(padded.shape)} image it returns {tuple(result.shape)}")
        start = scale * margin.width - margin.lost
        if not (start or margin.spare):
            return result
        return result[:, :, start:, start:][..., : scale * image.shape[2], : scale * image.shape[3]]


class Converted(nn.Module):
    """Gives a network its photo and its other `pictures` as it takes them, and reads its result."""

    def __init__(
        self, inner: nn.Module, takes: Coding, gives: Coding, pictures: Collection[str]
    ) -> None:
        super().__init__()
        self.inner, self.takes, self.gives, self._pictures = inner, takes, gives, pictures

    def forward(self, image: Tensor, /, **further: Any) -> Tensor:
        for name in further.keys() & self._pictures:
            further[name] = self.takes.encode(further[name])
        return self.gives.decode(self.inner(self.takes.encode(image), **further))


class Coding(nn.Module):
    """Between sRGB in `value_range` and a tensor's own conventions."""

    gain: Tensor
    offset: Tensor

    def __init__(self, conventions: Conventions, value_range: str) -> None:
        super().__init__()
        self._low, self._high = low, high = RANGES[value_range]
        self._is_bgr, self._is_linear = conventions.channels == "bgr", conventions.is_linear
        self._is_scaled = bool(conventions.mean) and conventions.range != value_range
        if self._is_scaled:
            mean, std = (
                torch.tensor(v).view(1, -1, 1, 1) for v in (conventions.mean, conventions.std)
            )
            self.register_buffer("gain", 255 / (high - low) / std)
            self.register_buffer("offset", -low * self.gain - mean / std)

    @property
    def changes_values(self) -> bool:
        return self._is_bgr or self._is_linear or self._is_scaled

    def encode(self, image: Tensor) -> Tensor:
        image = self._recoloured(image, to_linear)
        return image * self.gain + self.offset if self._is_scaled else image

    def decode(self, values: Tensor) -> Tensor:
        values = (values - self.offset) / self.gain if self._is_scaled else values
        return self._recoloured(values, from_linear)

    def _recoloured(self, image: Tensor, curve: Any) -> Tensor:
        if image.shape[1] == 4 and (self._is_bgr or self._is_linear):
            return torch.cat([self._recoloured(image[:, :3], curve), image[:, 3:]], 1)
        if self._is_linear:
            span = self._high - self._low
            image = curve(((image - self._low) / span).clamp(0, 1)) * span + self._low
        return image.flip(1) if self._is_bgr and image.shape[1] == 3 else image
