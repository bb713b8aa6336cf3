"""Lets a graph work out its sizes while those are the compiler's symbols, which no tensor can hold.

Such sizes are an array of objects instead. Whatever is not followed here asks a symbol for its
value, and the graph is then traced for each size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_MOVING = {"Gather", "Slice", "Concat", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity"}
_TAKING_SIZES = {
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Pad", "Split"], (1,)),
    **{"Resize": (3,), "Slice": (1, 2), "ConstantOfShape": (0,)},
}
_INTEGERS, _FLOATS = {6, 7}, {1, 11}


def exactly(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """For products and quotients. A graph rounds those to fp32, unless a factor is a power of 2."""

    def call(x: Any, y: Any) -> Any:
        is_whole = not any(isinstance(each, float | torch.SymFloat) for each in (x, y))
        is_dyadic = isinstance(y, int | float) and math.frexp(y)[0] == 0.5
        if not (is_dyadic or (is_whole and function is operator.mul)):
            raise NotImplementedError("it works a size out in fp32")
        return function(x, y)

    return call


def truncated(x: Any, y: Any) -> Any:
    return x // y if (x >= 0) == (y > 0) else -(-x // y)


def _div(x: Any, y: Any) -> Any:
    return exactly(operator.truediv)(x, y) if isinstance(y, float) else truncated(x, y)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Neg": operator.neg, "Equal": operator.eq},
    **{"Mul": exactly(operator.mul), "Div": _div, "Min": torch.sym_min, "Max": torch.sym_max},
    "Mod": lambda x, y, fmod=0: x - y * truncated(x, y) if fmod else x % y,
    "Floor": lambda x: torch.sym_float(math.floor(x)),
    "Ceil": lambda x: torch.sym_float(math.ceil(x)),
    "Where": lambda condition, x, y: x if condition else y,
    "Cast": lambda x, to, **_: (torch.sym_int if to in _INTEGERS else torch.sym_float)(x),
}


def has_symbols(name: str, inputs: Sequence[Any]) -> bool:
    if name == "Shape":
        return any(isinstance(side, SYMBOLS) for side in inputs[0].shape)
    return any(isinstance(each, np.ndarray) for each in inputs)


def run(name: str, function: Callable[..., Any], inputs: Sequence[Any], attributes: Any) -> Any:
    """`function` is the operator `name` on tensors."""
    if name == "Shape":
        sides = inputs[0].shape[attributes.get("start", 0) : attributes.get("end")]
        return _packed(list(sides), (len(sides),))
    count = len(inputs) if name == "Concat" else 1
    if name in _MOVING and any(isinstance(each, np.ndarray) for each in inputs[:count]):
        # The operator moves the places of the numbers, and so says where each of them goes.
        items, places = list[Any](), []
        for each in map(_objects, inputs[:count]):
            places.append(torch.arange(len(items), len(items) + each.size).view(each.shape))
            items += each.ravel().tolist()
        moved = function(*places, *map(_tensor, inputs[count:]), **attributes)
        return _packed([items[place] for place in moved.flatten().tolist()], moved.shape)
    are_sizes = all(isinstance(each, np.ndarray) or type(each) is Tensor for each in inputs)
    if name in _ARITHMETIC and are_sizes and attributes.get("to", 1) in _INTEGERS | _FLOATS:
        operands = np.broadcast(*map(_objects, inputs), np.empty((), object))
        results = [_ARITHMETIC[name](*each[:-1], **attributes) for each in operands]
        return _packed(results, operands.shape)
    given = list(inputs)
    for index, each in enumerate(inputs):
        if isinstance(each, np.ndarray):
            given[index] = each.tolist() if index in _TAKING_SIZES.get(name, ()) else _tensor(each)
    return function(*given, **attributes)


def _packed(items: list[Any], shape: Sequence[int]) -> Any:
    items = [bool(each) if isinstance(each, torch.SymBool) else each for each in items]
    if not any(isinstance(each, SYMBOLS) for each in items):
        return torch.tensor(items, dtype=None if items else torch.int64).view(tuple(shape))
    return np.fromiter(items, object, len(items)).reshape(shape)


def _objects(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else np.array(value.tolist(), object)


def _tensor(value: Any) -> Any:
    return torch.tensor(value.tolist()) if isinstance(value, np.ndarray) else value
