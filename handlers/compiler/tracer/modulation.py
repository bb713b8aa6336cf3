"""Finds StyleGAN's modulated convolutions, whose weights are scaled anew for each picture.

One factor is for each input channel and one for each output channel. Scaling the channels instead
gives the same result with fixed weights, which the kernels can transform and round once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..graph import Node
from .traced import Record, Traced, is_value

_RESHAPES = {"view", "reshape", "_unsafe_view", "squeeze"}
_ATEN, _COLUMN = torch.ops.aten, [1, -1, 1, 1]


@dataclass(frozen=True)
class Modulated:
    weight: Tensor
    of_inputs: tuple[Traced, ...] = ()
    of_outputs: tuple[Traced, ...] = ()

    def convolve(self, record: Record, image: Traced, bias: Any = None, *settings: Any) -> Any:
        """Takes the arguments of `conv2d` apart from the weight."""

        def by_channel(op: Any, tensor: Traced, vector: Tensor) -> Any:
            if isinstance(vector, Traced):
                column = record(_ATEN.reshape.default, (vector, _COLUMN), {})
            else:
                column = vector.view(_COLUMN)
            return record(op, (tensor, column), {})

        for factor in self.of_inputs:
            image = by_channel(_ATEN.mul.Tensor, image, factor)
        image = record(_ATEN.conv2d.default, (image, self.weight, None, *settings), {})
        for factor in self.of_outputs:
            image = by_channel(_ATEN.mul.Tensor, image, factor)
        return image if bias is None else by_channel(_ATEN.add.Tensor, image, bias)


class Modulation:
    def __init__(self) -> None:
        self._known: dict[Node, Modulated] = {}

    def of(self, weight: Any) -> Modulated | None:
        return self._known.get(weight.node) if is_value(weight) else None

    def follow(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Gets each operator with its result."""
        if not is_value(result) or result.dtype != torch.float32:
            return
        found = self.of(args[0]) if name in _RESHAPES else None
        if name == "mul":
            found = self._scaled(*args) or self._scaled(*args[::-1])
        if found and _has_sides(result, found.weight.shape):
            self._known[result.node] = found

    def _scaled(self, weight: Any, factor: Any) -> Modulated | None:
        known = self.of(weight)
        is_fixed = isinstance(weight, Tensor) and not isinstance(weight, Traced)
        if is_fixed and weight.ndim >= 4 and _has_sides(weight, weight.shape[-4:]):
            known = Modulated(weight.reshape(weight.shape[-4:]).float())
        if not (known and is_value(factor)):
            return None
        outputs, inputs = known.weight.shape[:2]
        if _has_sides(factor, (inputs, 1, 1)):
            return replace(known, of_inputs=(*known.of_inputs, factor.now()))
        if _has_sides(factor, (outputs, 1, 1, 1)):
            return replace(known, of_outputs=(*known.of_outputs, factor.now()))
        return None


def _has_sides(tensor: Tensor, sides: tuple[int, ...]) -> bool:
    """Whether that is its shape, apart from leading ones."""
    return tensor.shape == (1,) * (tensor.ndim - len(sides)) + sides
