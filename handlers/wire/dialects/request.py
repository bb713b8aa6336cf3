"""A request of tensors, and the way back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.tensors import Array, Tensors
from ...core.values import quoted
from ...errors import BadRequest, TooLarge
from ..messages import Reply

Writer = Callable[[Tensors], Reply]

MOST_AXES = 8
MOST_TENSORS = 64
MOST_VALUES = 2**26
"""In one tensor."""
MOST_WRITTEN_VALUES = 2**23
"""In a body that spells its values out, as JSON and CSV do: each becomes a Python object."""


@dataclass(frozen=True)
class TensorRequest:
    tensors: Tensors
    writers: Mapping[str, Writer]
    """By media type. The first is the request's own."""
    options: Mapping[str, object] = field(default_factory=dict)
    loose: bool = False
    """Whether the dialect leaves open if there is a batch axis."""


def checked_shape(sides: object, name: str) -> tuple[int, ...]:
    if (
        not isinstance(sides, Sequence)
        or isinstance(sides, str)
        or len(sides) > MOST_AXES
        or not all(type(side) is int and side > 0 for side in sides)
    ):
        raise BadRequest(
            f"The shape of {quoted(name)} is {quoted(sides)}. "
            f"Give up to {MOST_AXES} whole numbers, each 1 or more."
        )
    if math.prod(sides) > MOST_VALUES:
        raise TooLarge(f"{quoted(name)} has over {MOST_VALUES:,} values. Send it in parts.")
    return tuple(sides)


def check_count(tensors: int) -> None:
    if tensors > MOST_TENSORS:
        raise BadRequest(f"The request has over {MOST_TENSORS} tensors. Send the model's alone.")


def shaped(values: Array, shape: tuple[int, ...], name: str) -> Array:
    if values.size != math.prod(shape):
        raise BadRequest(
            f"{quoted(name)} has the shape {list(shape)}, which takes {math.prod(shape):,} values, "
            f"but {values.size:,} came. Make them agree."
        )
    return values.reshape(shape)


def from_buffer(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], name: str) -> Array:
    if len(content) != (due := math.prod(shape) * dtype.itemsize):
        raise BadRequest(
            f"{quoted(name)} is {dtype.name} {list(shape)}, which takes {due:,} bytes, "
            f"but {len(content):,} came. Make them agree."
        )
    if dtype.kind == "b":
        return np.frombuffer(content, np.uint8).reshape(shape).astype(bool)
    return np.frombuffer(content, dtype).reshape(shape)


def chosen(outputs: Tensors, names: Sequence[str]) -> Tensors:
    """The outputs that were asked for. A lone one answers to any name."""
    if len(names) == len(outputs) == 1:
        return {names[0]: next(iter(outputs.values()))}
    for name in names:
        if name not in outputs:
            raise BadRequest(f"There is no output {quoted(name)}. Ask for {', '.join(outputs)}.")
    return {name: outputs[name] for name in names} or outputs
