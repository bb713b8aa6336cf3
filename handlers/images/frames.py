"""Pixels as tensors on any device. Models pass pictures to each other in this form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices.transfers import moved
from .decode.raster import row_blocks
from .picture import Metadata, Picture, Pixels

_HOST_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.uint8: np.dtype(np.uint8),
    torch.uint16: np.dtype(np.uint16),
}
_DEVICE_BLOCK_PIXELS = 1 << 22
"""A GPU needs few and large steps."""


@dataclass(frozen=True, eq=False)
class Frames:
    """Upright sRGB pictures of one size. `Picture` is the host's view of one of them."""

    rgb: Tensor
    """N×H×W×3 levels, uint8 or uint16, using the type's whole range."""
    alpha: Tensor | None = None
    """N×H×W×1, of the same type, not premultiplied. None when they are opaque."""
    notes: Mapping[str, str] = field(default_factory=dict)
    metadata: Metadata | None = None

    @classmethod
    def of(cls, image: Picture | Frames) -> Frames:
        """Shares a picture's memory."""
        if isinstance(image, Frames):
            return image
        alpha = None if image.alpha is None else as_levels(image.alpha[..., None])
        return cls(as_levels(image.rgb), alpha, image.notes, image.metadata)

    def picture(self) -> Picture:
        """The only frame. On a CPU this copies nothing."""
        here = self.to(torch.device("cpu"))
        (rgb,) = here.rgb.numpy()
        alpha = None if here.alpha is None else here.alpha.numpy()[0, ..., 0]
        return Picture(rgb, alpha, self.notes, self.metadata)

    @property
    def height(self) -> int:
        return self.rgb.shape[1]

    @property
    def width(self) -> int:
        return self.rgb.shape[2]

    @property
    def device(self) -> torch.device:
        return self.rgb.device

    @property
    def peak(self) -> int:
        return peak_of(self.rgb)

    def noting(self, notes: Mapping[str, str]) -> Frames:
        return replace(self, notes={**self.notes, **notes})

    def changed(self, change: Callable[[Tensor], Tensor]) -> Frames:
        """With the same change made to the colours and to the alpha."""
        rgb = change(self.rgb)
        return replace(self, rgb=rgb, alpha=None if self.alpha is None else change(self.alpha))

    def to(self, device: torch.device) -> Frames:
        return self if device == self.device else self.changed(lambda each: moved(each, device))

    def with_depth(self, dtype: torch.dtype) -> Frames:
        if dtype == self.rgb.dtype:
            return self
        if self.rgb.is_cpu:  # the codecs' own way takes less time there
            return Frames.of(self.picture().with_depth(_HOST_TYPES[dtype]))
        factor = torch.iinfo(dtype).max / self.peak
        return self.changed(lambda levels: computed(lambda v: v.mul_(factor), levels, dtype=dtype))


def as_levels(pixels: Pixels) -> Tensor:
    """H×W×C to 1×H×W×C. Only an array that is scattered or read-only is copied."""
    is_usable = pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) >= 0
    return torch.from_numpy((pixels if is_usable else pixels.copy())[None])


def peak_of(levels: Tensor) -> int:
    return 255 if levels.dtype == torch.uint8 else 65535


def bits(levels: Tensor) -> Tensor:
    """A view that torch can index and invert, which it cannot do with uint16 on every device."""
    return levels.view(torch.int16) if levels.dtype == torch.uint16 else levels


def inverted(levels: Tensor) -> Tensor:
    return (~bits(levels)).view(levels.dtype)


def least(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == torch.uint8:
        return torch.minimum(first, second)
    return computed(torch.minimum, first, second)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":  # NumPy asks for huge pages, which are filled far sooner
        return torch.from_numpy(np.empty(shape, _HOST_TYPES[dtype]))
    return torch.empty(shape, dtype=dtype, device=device)


def joined(*layers: Tensor) -> Tensor:
    """The layers' channels, one after the other."""
    if len(layers) == 1:
        return layers[0]
    planes = [plane for layer in layers for plane in layer.unbind(3)]
    result = empty((*planes[0].shape, len(planes)), planes[0].dtype, planes[0].device)
    for rows in blocks(result):
        for channel, plane in enumerate(planes):
            result[:, rows, :, channel] = plane[:, rows]
    return result


def blocks(levels: Tensor) -> Iterator[slice]:
    """Runs of rows, so that no large picture is ever held as floats."""
    count, height, width = levels.shape[:3]
    if levels.is_cpu:
        return row_blocks(height, count * width)
    step = max(1, _DEVICE_BLOCK_PIXELS // (count * width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def computed(
    function: Callable[..., Tensor],
    *levels: Tensor,
    channels: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Rounds what `function` makes of each pixel's levels, which it gets as floats to use up."""
    first = levels[0]
    shape = (*first.shape[:3], channels or first.shape[3])
    result = empty(shape, dtype or first.dtype, first.device)
    for rows in blocks(first):
        result[:, rows] = function(*(each[:, rows].float() for each in levels)).round_()
    return result
