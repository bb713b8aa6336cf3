"""Rules for a few values that a network spreads over the picture, such as a level of noise.

The result is one pixel that is resized to the picture, which a kernel reads for nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph import Node, Op
from ..symbols import SYMBOLIC
from ..values import constant
from .traced import Arguments, Rule, Traced, is_feature_map, is_value

_FILLS = {"zeros": 0.0, "ones": 1.0}


def spread_value(tensor: Traced, beside: Traced) -> Tensor | None:
    """The 1×C×1×1 values that were spread to make it, if they fit the other's channels."""
    node = tensor.feature_map
    if node.op is not Op.RESIZE or (pixel := node.inputs[0]).op is not Op.RESUME:
        return None
    if pixel.shape[1:] != (1, 1) or node.channels not in (1, beside.shape[1]):
        return None
    (value,) = pixel.inputs
    return value["value"] if value.op is Op.CONSTANT else Traced(value, tensor.example)


def _spread(values: Any, shape: Sequence[int]) -> Traced:
    values = values.reshape(1, -1, 1, 1)
    values = (
        values
        if values.shape[1] == shape[1]
        else values.repeat(1, shape[1] // values.shape[1], 1, 1)
    )
    node, example = (
        (values.node, values.example) if is_value(values) else (constant(values), values)
    )
    pixel = Node(Op.RESUME, (node,), (shape[1], 1, 1), values.dtype)
    how = {"mode": "nearest", "align_corners": None, "factors": (None, None)}
    return Traced(pixel.then(Op.RESIZE, shape=tuple(shape[1:]), **how), torch.ones_like(example))


def _is_a_picture(shape: Sequence[int]) -> bool:
    """Only symbolic sides show that it is one, and not some layer's weights."""
    is_symbolic = [isinstance(side, SYMBOLIC) for side in shape]
    return is_symbolic == [False, False, True, True] and shape[0] == 1


def _filled(op: Any, a: Arguments) -> Traced | None:
    like, name = a.get("self"), op.overloadpacket.__name__
    shape = a["size"] if "size" in a else a["self"].shape
    is_like_one = "size" not in a and is_feature_map(like) and not a["self"].arrangement
    if not (is_like_one or _is_a_picture(shape)):
        return None
    kind = name.removeprefix("new_").removesuffix("_like")
    how: Any = {key: a[key] or getattr(like, key, None) for key in ("dtype", "device")}
    values = torch.full((1,), a["fill_value"] if kind == "full" else _FILLS[kind], **how)
    return _spread(values, shape) if values.dtype == torch.float32 else None


def _expanded(op: Any, a: Arguments) -> Traced | None:
    values, name = a["self" if "self" in a else "input"], op.overloadpacket.__name__
    if (isinstance(values, Traced) and not is_value(values)) or values.dtype != torch.float32:
        return None
    own = [*[1] * (4 - values.ndim), *values.shape]
    if name == "repeat":
        shape = [side * times for side, times in zip(own, a["repeats"], strict=False)]
    elif name == "expand":
        shape = [old if new == -1 else new for old, new in zip(own, a["size"], strict=False)]
    else:
        shape = [*own[:2], *(a["output_size"] or ())]
    is_a_pixel = len(own) == len(a.get("size") or a.get("repeats") or own) and own[2:] == [1, 1]
    return _spread(values, shape) if is_a_pixel and _is_a_picture(shape) else None


RULES: dict[str, Rule] = {
    **{
        spelling.format(name): _filled
        for name in ("full", *_FILLS)
        for spelling in ("{}", "new_{}", "{}_like")
    },
    **dict.fromkeys(["expand", "repeat", "upsample_nearest2d", "upsample_bilinear2d"], _expanded),
}
