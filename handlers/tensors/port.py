"""One input or output of a model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int | None, ...]

BYTES = np.dtype(object)
"""Text and files are arrays of `bytes` objects: NumPy's own strings lose their trailing NULs."""
UNNAMED = ""
"""The name of a tensor that came without one."""


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None = None
    """None for a side that is free, or for the whole if even the rank is unknown."""
    quantisation: tuple[float, int] | None = None
    """The scale and zero point by which its integers stand for real numbers."""

    def __str__(self) -> str:
        return f"{self.name!r} as {described(self.dtype, self.shape)}"

    @property
    def real_range(self) -> tuple[float, float]:
        """What the least and the greatest value of an integer port stand for."""
        (scale, zero), limits = self.quantisation or (1.0, 0), np.iinfo(self.dtype)
        return (limits.min - zero) * scale, (limits.max - zero) * scale

    def dequantised(self) -> Port:
        return Port(self.name, np.dtype(np.float32), self.shape) if self.quantisation else self

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(due in (None, side) for due, side in zip(self.shape, shape, strict=True))
        )

    def from_real(self, values: Array) -> Array:
        if self.dtype.kind not in "iu":
            return values.astype(self.dtype, order="C", copy=False)
        (scale, zero), limits = self.quantisation or (1.0, 0), np.iinfo(self.dtype)
        levels = np.rint(values / scale + zero).clip(limits.min, limits.max)
        return np.asarray(levels, self.dtype, order="C")

    def to_real(self, values: Array) -> Array:
        if not self.quantisation:
            return values
        scale, zero = self.quantisation
        return np.asarray((values.astype(np.float32) - zero) * np.float32(scale))


def shape_of(sides: Iterable[object]) -> Shape:
    """Runtimes mark a free side with a name, None or -1."""
    return tuple(int(s) if isinstance(s, int | np.integer) and s >= 0 else None for s in sides)


def described(dtype: np.dtype[Any], shape: Shape | None) -> str:
    kind = "bytes" if dtype == BYTES else dtype.name
    if shape is None:
        return f"{kind} of any shape"
    return f"{kind} [{', '.join('?' if side is None else str(side) for side in shape)}]"


def bytes_array(items: Iterable[bytes | str], shape: tuple[int, ...] = (-1,)) -> Array:
    values = [i.encode("utf-8", "replace") if isinstance(i, str) else bytes(i) for i in items]
    return np.array(values, BYTES).reshape(shape)
