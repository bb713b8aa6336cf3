"""Reads from a spec how a model wants a photo: layout, channels, size and value range."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ..core.tensors import Array, Shape, TensorSpec
from ..core.traits import RANGES

Arranged = TypeVar("Arranged", bound=Any)
"""An array or a tensor."""

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_RANGE_SLACK = 0.05
_SMALLEST_PHOTO = 8


@dataclass(frozen=True)
class ImageSpec:
    spec: TensorSpec
    axes: str
    """The order of N, C, H and W in the spec. Some have no N or no C."""

    @classmethod
    def of(cls, spec: TensorSpec, alpha: bool = False) -> ImageSpec | None:
        """With `alpha`, four channels count as a picture too."""
        if spec.dtype.kind not in "fiu" or not (axes := image_axes(spec.shape, alpha=alpha)):
            return None
        found = cls(spec, axes)
        sides = [side for side in (found._side("H"), found._side("W")) if side is not None]
        # Without a channel axis, only a fixed size sets a picture apart from a sequence.
        if min(sides, default=_SMALLEST_PHOTO) < _SMALLEST_PHOTO or not ("C" in axes or found.size):
            return None
        return found

    @property
    def channels(self) -> int:
        return self._side("C") or 1

    @property
    def copies(self) -> int:
        """How many pictures the model needs in a batch."""
        return self._side("N") or 1

    @property
    def size(self) -> tuple[int, int] | None:
        """Height and width, if they are fixed."""
        height, width = self._side("H"), self._side("W")
        return (height, width) if height and width else None

    @property
    def range(self) -> str | None:
        """What the spec's type or quantisation shows. Floats show nothing."""
        if self.spec.dtype.kind == "f":
            return None
        if not self.spec.quantisation:
            return "0..255"
        least, most = self.spec.real_range
        for label, (low, high) in RANGES.items():
            if max(abs(least - low), abs(most - high)) <= _RANGE_SLACK * (high - low):
                return label
        return None

    def tensor(self, image: Array) -> Array:
        """From C×H×W real values. A model that needs a larger batch gets copies."""
        batch = np.broadcast_to(image, (self.copies, *image.shape))
        return self.spec.from_real(rearranged(batch, "NCHW", self.axes))

    def _side(self, axis: str) -> int | None:
        assert self.spec.shape
        return self.spec.shape[self.axes.index(axis)] if axis in self.axes else None


def with_channels(spec: TensorSpec) -> list[TensorSpec]:
    """The pictures that a spec may stand for if its channel axis was exported as dynamic."""
    if not spec.shape or len(spec.shape) != 4 or ImageSpec.of(spec):
        return []
    free = [(count, axis) for count in (3, 1) for axis in (1, 3) if spec.shape[axis] is None]
    shapes = ((*spec.shape[:axis], count, *spec.shape[axis + 1 :]) for count, axis in free)
    return [found for shape in shapes if ImageSpec.of(found := replace(spec, shape=shape))]


def image_axes(shape: Shape | None, prefer: str = "NCHW", alpha: bool = False) -> str | None:
    """The layout in which a shape is a grey, RGB or, with `alpha`, RGBA picture."""
    layouts = sorted(("NCHW", "NHWC", "HWC", "CHW", "NHW"), key=lambda axes: axes != prefer)
    for axes in layouts:
        if shape and len(axes) == len(shape):
            channels = (1, 3) if "N" in axes else (3,)
            if "C" not in axes or shape[axes.index("C")] in channels:
                return axes
    if alpha and shape and len(shape) == 4:
        return next((a for a in layouts if len(a) == 4 and shape[a.index("C")] == 4), None)
    return None


def rearranged(array: Arranged, axes: str, wanted: str) -> Arranged:
    """An axis that is not wanted must have length one, and one that is missing gets that length."""
    missing = [axis for axis in wanted if axis not in axes]
    array, axes = array[(..., *[None] * len(missing))], axes + "".join(missing)
    order = [*wanted, *(axis for axis in axes if axis not in wanted)]
    permute: Any = getattr(array, "permute", array.transpose)
    return permute([axes.index(axis) for axis in order]).reshape(
        [array.shape[axes.index(axis)] for axis in wanted]
    )
