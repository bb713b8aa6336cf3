"""Where each element of a reshaped, permuted or rolled tensor lies in the original."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .graph import Unsupported

CHANNELS, ROWS, COLUMNS = AXES = range(3)


class Factor(NamedTuple):
    """One digit of an index along an axis: it has `size` values, which lie `stride` apart."""

    axis: int
    size: int
    stride: int


Factors = tuple[Factor, ...]


@dataclass(frozen=True)
class Layout:
    dims: tuple[Factors, ...]
    """Each dimension's factors, the slowest first. One of length 1 has none."""
    shift: tuple[int, int, int] = (0, 0, 0)
    """Position i along an axis shows the element at i + shift, wrapping round."""

    @classmethod
    def plain(cls, shape: Sequence[int]) -> Layout:
        return cls(((), *(merged([Factor(axis, shape[axis], 1)]) for axis in AXES)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dims))

    def factors(self, dims: Iterable[int] | None = None) -> Factors:
        chosen = self.dims if dims is None else [self.dims[dim] for dim in dims]
        return merged(factor for dim in chosen for factor in dim)

    def extent(self, axis: int) -> int:
        return size_of(on_axis(self.factors(), axis))

    @property
    def plain_shape(self) -> tuple[int, int, int]:
        return self.extent(CHANNELS), self.extent(ROWS), self.extent(COLUMNS)

    def reshaped(self, shape: Sequence[int]) -> Layout:
        left, dims = list(self.factors()), []
        for size in shape:
            dim = []
            while size > 1:
                axis, whole, stride = left[0]
                if size % whole == 0:
                    dim.append(left.pop(0))
                elif whole % size == 0:
                    dim.append(Factor(axis, size, stride * whole // size))
                    left[0] = Factor(axis, whole // size, stride)
                else:
                    raise Unsupported("it reshapes the image across its rows")
                size //= dim[-1].size
            dims.append(tuple(dim))
        return replace(self, dims=tuple(dims))

    def permuted(self, order: Iterable[int]) -> Layout:
        return replace(self, dims=tuple(self.dims[dim] for dim in order))

    def outermost(self, dim: int) -> Factor | None:
        """The dimension's only factor, if a run of its indices is a run along one axis."""
        if not self.dims[dim]:
            return Factor(CHANNELS, 1, 1) if self.extent(CHANNELS) == 1 else None
        first, *others = self.dims[dim]
        return None if others or first.size * first.stride != self.extent(first.axis) else first

    def with_factor(self, dim: int, factor: Factor) -> Layout:
        dims = list(self.dims)
        dims[dim] = merged([factor])
        return replace(self, dims=tuple(dims))

    def without_channels(self) -> Layout:
        dims = (merged(f for f in dim if f.axis != CHANNELS) for dim in self.dims)
        return replace(self, dims=tuple(dims))

    def to_plain(self, tensor: Tensor) -> Tensor:
        """A tensor that broadcasts over this layout, as one that broadcasts over the plain one."""
        lacking = len(self.dims) - tensor.ndim
        sides = [*[1] * lacking, *tensor.shape]
        if lacking < 0 or any(s not in (1, n) for s, n in zip(sides, self.shape, strict=True)):
            raise Unsupported("it broadcasts a feature map over a larger tensor")
        digits = [(f, side > 1) for dim, side in zip(self.dims, sides, strict=True) for f in dim]
        varying = {factor.axis for factor, varies in digits if varies}
        if any(self.shift[axis] for axis in varying):
            raise Unsupported("it lays a pattern over a rolled image")
        tensor = tensor.reshape([factor.size if varies else 1 for factor, varies in digits])
        tensor = tensor.expand([f.size if f.axis in varying else 1 for f, _ in digits])
        sides = [self.extent(axis) if axis in varying else 1 for axis in AXES]
        return tensor.permute(self._digits[1]).reshape(1, *sides)

    def from_plain(self, image: Tensor) -> Tensor:
        """What a 1×C×H×W tensor looks like in this layout."""
        digits, order = self._digits
        image = _rolled(image, [-step for step in self.shift])
        image = image.reshape([digits[index].size for index in order])
        return image.permute(np.argsort(order).tolist()).reshape(self.shape)

    def to_plain_whole(self, tensor: Tensor) -> Tensor:
        """The inverse of `from_plain`."""
        digits, order = self._digits
        tensor = tensor.reshape([digit.size for digit in digits]).permute(order)
        return _rolled(tensor.reshape(1, *self.plain_shape), self.shift)

    @property
    def _digits(self) -> tuple[list[Factor], list[int]]:
        """All factors, and their places here in the order in which the plain image has them."""
        digits = [factor for dim in self.dims for factor in dim]
        return digits, sorted(range(len(digits)), key=lambda i: (digits[i].axis, -digits[i].stride))


def _rolled(image: Tensor, shift: Sequence[int]) -> Tensor:
    """`Tensor.roll` would copy it once for each axis."""
    if not any(shift):
        return image
    result, halves = torch.empty_like(image), []
    for step, length in zip(shift[1:], image.shape[2:], strict=True):
        step, rest = step % length, length - step % length
        halves.append([(slice(step, None), slice(rest)), (slice(step), slice(rest, None))])
    for (to_rows, rows), (to_columns, columns) in itertools.product(*halves):
        result[:, :, to_rows, to_columns] = image[:, :, rows, columns]
    return result


def merged(factors: Iterable[Factor]) -> Factors:
    """The shortest way to write them, so that equal layouts compare equal."""
    result: list[Factor] = []
    for factor in (each for each in factors if each.size > 1):
        if result and result[-1][::2] == (factor.axis, factor.size * factor.stride):
            result[-1] = factor._replace(size=result[-1].size * factor.size)
        else:
            result.append(factor)
    return tuple(result)


def size_of(factors: Factors) -> int:
    return math.prod(factor.size for factor in factors)


def on_axis(factors: Factors, axis: int) -> Factors:
    """In the order in which they count along it."""
    return merged(sorted((f for f in factors if f.axis == axis), key=lambda f: -f.stride))


def offsets(factors: Factors, axis: int) -> NDArray[np.int32]:
    """For each index that these factors make up, how far along the axis it lies."""
    result = np.zeros((), np.int32)
    for factor in factors:
        steps = np.arange(factor.size, dtype=np.int32) * (factor.stride * (factor.axis == axis))
        result = np.add.outer(result, steps)
    return result.ravel()
