"""Rules for arithmetic on each pixel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..graph import Node, Op
from ..layers import run_of
from ..symbols import pinned
from ..values import by_channel, constant
from .numbers import spread_value
from .traced import Arguments, Rule, Traced, all_equal, is_feature_map

_BY_CHANNEL = ("add", "sub", "rsub", "mul", "div")


def channel_reduction(image: Traced, name: str, correction: float) -> Tensor:
    """mean, sum, var or std over the channels, which leaves one."""
    node, count = image.feature_map, image.shape[1]
    if name in {"var", "std"}:
        centred = image - channel_reduction(image, "mean", 0)
        assert isinstance(centred, Traced)
        variance = _formula("mean_square", centred) * (count / max(count - correction, 1e-30))
        return variance if name == "var" else variance.sqrt()
    squared = square_root_of(node)
    mean = _formula("mean_square", image.following(squared)) if squared else _formula("mean", image)
    return mean if name == "mean" else mean * count


def square_root_of(node: Node) -> Node | None:
    """What a node multiplies by itself, if it does."""
    return node.inputs[0] if node.op is Op.MUL and node.inputs[0] is node.inputs[1] else None


def channels(image: Traced, first: int, count: int) -> Traced:
    return image.following(run_of(image.feature_map, pinned(first), pinned(count)))


def _formula(operator: str, *images: Traced, **bound: float) -> Traced:
    first, *others = maps = [image.feature_map for image in images]
    count = 1 if operator.startswith("mean") else max(each.channels for each in maps)
    return images[0].then(Op(operator), *others, shape=first.with_channels(count), **bound)


def _binary(op: Any, a: Arguments) -> Tensor | None:
    name, first, second = op.overloadpacket.__name__, a["self"], a["other"]
    if a.get("alpha", 1) != 1 or a.get("rounding_mode"):
        return None
    if is_feature_map(first) and is_feature_map(second):
        if first.shape[2:] != second.shape[2:]:
            return None
        if name in _BY_CHANNEL and (value := spread_value(second, first)) is not None:
            second = value
        elif name in _BY_CHANNEL and (value := spread_value(first, second)) is not None:
            first = value
        else:
            swapped = "sub", second, first
            return _of_two_maps(*(swapped if name == "rsub" else (name, first, second)))
    if name not in _BY_CHANNEL:
        return None
    if not is_feature_map(first):
        if name == "div":
            second, name = second.reciprocal(), "mul"
        first, second, name = second, first, {"sub": "rsub", "rsub": "sub"}.get(name, name)
    if isinstance(second, Tensor):
        sides = (*[1] * (4 - second.ndim), *second.shape)
        if sides not in {(1, 1, 1, 1), (1, first.shape[1], 1, 1)} or second.dtype == torch.float64:
            return None
    given = second.node if isinstance(second, Traced) else constant(second)
    return first.following(by_channel(name, first.feature_map, given))


def _of_two_maps(name: str, first: Traced, second: Traced) -> Tensor | None:
    counts = first.shape[1], second.shape[1]
    if counts[0] != counts[1] and min(counts) > 1:
        return None
    if name == "div" and counts[1] < counts[0]:
        name, second = "mul", _formula("reciprocal", second)
    if counts[0] < counts[1] and name not in {"sub", "div"}:
        first, second = second, first
    return _formula(name, first, second)


def _clamped(image: Traced, low: Any, high: Any) -> Traced | None:
    if not all(isinstance(bound, int | float | None) for bound in (low, high)):
        return None
    image = image if low is None else _formula("maximum", image, bound=float(low))
    return image if high is None else _formula("minimum", image, bound=float(high))


def _power(op: Any, a: Arguments) -> Tensor | None:
    image, exponent = a["self"], a["exponent"]
    if isinstance(exponent, Tensor):
        is_one_number = not isinstance(exponent, Traced) and exponent.numel() == 1
        exponent = exponent.item() if is_one_number else None
    if exponent == 0.5:
        return image.sqrt()
    return image * image if exponent == 2 else None


def _rectifier(op: Any, a: Arguments) -> Traced | None:
    image, slope = a["self"], a["weight"] if "weight" in a else a.get("negative_slope", 0.0)
    return None if isinstance(slope, Traced) else image.then(Op.RECTIFY, slope=pinned(slope))


def _concatenation(op: Any, a: Arguments) -> Traced | None:
    parts = a["tensors"]
    if a["dim"] % 4 != 1 or not all(map(is_feature_map, parts)):
        return None
    if not all_equal([part.shape[2:] for part in parts]):
        return None
    first, *others = (part.feature_map for part in parts)
    shape = first.with_channels(sum(part.shape[1] for part in parts))
    return parts[0].then(Op.CONCAT, *others, shape=shape)


def _norm(op: Any, a: Arguments) -> Tensor | None:
    is_plain = a.get("ord", a.get("p")) == 2 and a.get("keepdim") and not a.get("dtype")
    if not is_plain or [dim % 4 for dim in a["dim"] or ()] != [1]:
        return None
    return (_formula("mean_square", a["self"]) * a["self"].shape[1]).sqrt()


def _unary(op: Any, a: Arguments) -> Traced | None:
    is_exact = a.get("approximate", "none") == "none"
    return _formula(op.overloadpacket.__name__, a["self"]) if is_exact else None


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_BY_CHANNEL, "minimum", "maximum"], _binary),
    **dict.fromkeys(["sigmoid", "silu", "tanh", "gelu", "erf", "exp", "sqrt", "abs"], _unary),
    **dict.fromkeys(["relu", "leaky_relu", "prelu"], _rectifier),
    **dict.fromkeys(["mish", "reciprocal"], _unary),
    "rsqrt": lambda _, a: a["self"].sqrt().reciprocal(),
    "neg": lambda _, a: a["self"] * -1,
    "square": lambda _, a: a["self"] * a["self"],
    "pow": _power,
    "clamp": lambda _, a: _clamped(a["self"], a["min"], a["max"]),
    "clamp_min": lambda _, a: _clamped(a["self"], a["min"], None),
    "hardtanh": lambda _, a: _clamped(a["self"], a["min_val"], a["max_val"]),
    "relu6": lambda _, a: _clamped(a["self"], 0, 6),
    "hardsigmoid": lambda _, a: _clamped(a["self"] / 6 + 0.5, 0, 1),
    "hardswish": lambda _, a: a["self"] * _clamped(a["self"] / 6 + 0.5, 0, 1),
    "cat": _concatenation,
    "linalg_vector_norm": _norm,
    "norm": _norm,
}
"""For feature maps in fp32."""
