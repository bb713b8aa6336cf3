"""Tensor specs, which describe a model's inputs and outputs, and fitting arrays to them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadRequest
from .values import quoted

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int | None, ...]

BYTES = np.dtype(object)
"""Text and files are arrays of `bytes` objects: NumPy's own strings lose their trailing NULs."""
UNNAMED = ""
"""The name of a tensor that came without one."""


@dataclass(frozen=True)
class TensorSpec:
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
        """What the least and the greatest value of an integer spec stand for."""
        (scale, zero), limits = self.quantisation or (1.0, 0), np.iinfo(self.dtype)
        return (limits.min - zero) * scale, (limits.max - zero) * scale

    def dequantised(self) -> TensorSpec:
        return (
            TensorSpec(self.name, np.dtype(np.float32), self.shape) if self.quantisation else self
        )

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


MOST_ROWS = 4096
"""Of a request to a model that must be run row by row."""


def by_spec(tensors: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
    """A lone tensor goes to a lone input whatever it is called: exports rename them."""
    if len(tensors) == len(specs) == 1:
        return {specs[0].name: next(iter(tensors.values()))}
    if set(tensors) != {spec.name for spec in specs}:
        raise _mismatch(specs, tensors, "Send each input by its name.")
    return tensors


def conform(
    tensors: Tensors, specs: Sequence[TensorSpec], row_by_row: bool, loose: bool
) -> Tensors:
    """With `loose`, the batch's axis may be left out, and rows may be flat."""
    if row_by_row:
        specs = [replace(spec, shape=(None, *(spec.shape or ())[1:])) for spec in specs]
    fitted = {}
    for spec in specs:
        array = tensors[spec.name]
        array = _reshaped(array, spec) if loose else array
        if not spec.fits(array.shape):
            raise _mismatch(specs, tensors, "Send that shape; ? is any length.")
        if not array.size:
            raise _mismatch(specs, tensors, "Send at least one value.")
        fitted[spec.name] = cast(array, spec)
    if row_by_row:
        rows = {len(array) for array in fitted.values()}
        if len(rows) > 1 or max(rows) > MOST_ROWS:
            raise _mismatch(specs, tensors, f"Send as many rows of each, {MOST_ROWS:,} at most.")
    return fitted


def what_came(tensors: Tensors) -> str:
    shown = [
        (f"{quoted(name)} as " if name else "") + described(array.dtype, array.shape)
        for name, array in list(tensors.items())[:8]
    ]
    return " and ".join(shown) or "no tensor"


def _mismatch(specs: Sequence[TensorSpec], tensors: Tensors, fix: str) -> BadRequest:
    expected = " and ".join(map(str, specs))
    return BadRequest(f"The model expected {expected}, but got {what_came(tensors)}. {fix}")


def _reshaped(array: Array, spec: TensorSpec) -> Array:
    if not spec.shape or spec.fits(array.shape):
        return array
    if spec.fits((1, *array.shape)):
        return array[None]
    row = [side for side in spec.shape[1:] if side is not None]
    is_known = len(row) == len(spec.shape) - 1
    if is_known and array.ndim in (1, 2) and array.shape[-1] == math.prod(row):
        return array.reshape(math.prod(array.shape[:-1]), *row)
    return array


def cast(array: Array, spec: TensorSpec) -> Array:
    """To the spec's type, unless that would change a value. Floats may be quantised."""
    if array.dtype == spec.dtype:
        return np.require(array, requirements=["C", "A"])
    if not array.size:
        return array.astype(spec.dtype)
    if BYTES in (array.dtype, spec.dtype):
        raise _mismatch([spec], {spec.name: array}, "Send that type.")
    least, most = array.min(), array.max()
    if spec.quantisation and array.dtype.kind == "f":
        (low, high), step = spec.real_range, spec.quantisation[0]
        if low - step <= least and most <= high + step:
            return spec.from_real(array)
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype, order="C")
        if spec.dtype.kind == "f":
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result == array) & ((result < 0) == (array < 0))
    if not np.all(kept):
        real = " Or send floats from {:.4g} to {:.4g}." if spec.quantisation else ""
        raise BadRequest(
            f"The model expected {spec}, but got {array.dtype.name} values from {least} to {most}, "
            f"some of which that type cannot hold. Send {spec.dtype.name} values."
            + (real and real.format(*spec.real_range))
        )
    return result
