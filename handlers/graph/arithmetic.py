"""Rules for arithmetic on each pixel. They also find the layers that people write out by hand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .nodes import Constant, FeatureMap, Summary, derived
from .pixelwise import (
    Affine,
    ChannelNorm,
    Channels,
    Coefficients,
    Concat,
    Formula,
    Rectifier,
    composed,
)
from .traced import Arguments, Traced, is_feature_map

Rule = Callable[[Any, Arguments], Any]

_AS_COEFFICIENTS: dict[str, Callable[[Tensor], Coefficients]] = {
    "add": lambda vector: (torch.ones_like(vector), vector),
    "sub": lambda vector: (torch.ones_like(vector), -vector),
    "rsub": lambda vector: (-torch.ones_like(vector), vector),
    "mul": lambda vector: (vector, torch.zeros_like(vector)),
    "div": lambda vector: (1 / vector, torch.zeros_like(vector)),
}


def affine(image: Traced, coefficients: Summary) -> Traced:
    source = image.feature_map
    if isinstance(source, Affine):
        source, coefficients = source.inputs[0], composed(source.summaries[0], coefficients)
    return image.following(Affine([source], source.shape, summaries=[coefficients]))


def uniform(node: FeatureMap) -> tuple[FeatureMap, float, float]:
    """The node as a scale and a shift of another that are the same for all channels and images."""
    if isinstance(node, Affine) and isinstance(summary := node.summaries[0], Constant):
        scale, shift = (set(vector.tolist()) for vector in summary.value)
        if len(scale) == len(shift) == 1:
            return node.inputs[0], scale.pop(), shift.pop()
    return node, 1.0, 0.0


def channel_norm(image: Traced, epsilon: float) -> Traced:
    return image.following(ChannelNorm([image.feature_map], image.feature_map.shape, epsilon))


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


def square_root_of(node: FeatureMap) -> FeatureMap | None:
    """What a node multiplies by itself, if it does."""
    factors = _operands(node, "mul")
    return factors[0] if factors and factors[0] is factors[1] else None


def channels(image: Traced, first: int, count: int) -> Traced:
    source = image.feature_map
    return image.following(Channels([source], (count, *source.shape[1:]), first))


def _formula(operator: str, *images: Traced, bound: float | None = None) -> Traced:
    inputs = [image.feature_map for image in images]
    count = 1 if operator.startswith("mean") else max(source.shape[0] for source in inputs)
    return images[0].following(Formula(inputs, (count, *inputs[0].shape[1:]), operator, bound))


def _operands(node: FeatureMap, operator: str) -> list[FeatureMap]:
    return node.inputs if isinstance(node, Formula) and node.operator == operator else []


def _binary(op: Any, a: Arguments) -> Tensor | None:
    name, first, second = op.overloadpacket.__name__, a["self"], a["other"]
    if a.get("alpha", 1) != 1 or a.get("rounding_mode"):
        return None
    if is_feature_map(first) and is_feature_map(second):
        return _of_two_maps(*(("sub", second, first) if name == "rsub" else (name, first, second)))
    if name not in _AS_COEFFICIENTS:
        return None
    if not is_feature_map(first):
        if name == "div":
            second, name = second.reciprocal(), "mul"
        first, second, name = second, first, {"sub": "rsub", "rsub": "sub"}.get(name, name)
    count = first.shape[1]
    if isinstance(second, Tensor):
        sides = (*[1] * (4 - second.ndim), *second.shape)
        if sides not in {(1, 1, 1, 1), (1, count, 1, 1)} or second.dtype == torch.float64:
            return None

    def coefficients(value: Tensor | float) -> Coefficients:
        vector = torch.as_tensor(value, dtype=torch.float32, device="cpu")
        return _AS_COEFFICIENTS[name](vector.reshape(-1).expand(count))

    given = second.node if isinstance(second, Traced) else Constant(second)
    return affine(first, derived(coefficients, given))


def _of_two_maps(name: str, first: Traced, second: Traced) -> Tensor | None:
    counts = first.shape[1], second.shape[1]
    if first.shape[2:] != second.shape[2:] or (counts[0] != counts[1] and min(counts) > 1):
        return None
    if name == "div" and counts[1] < counts[0]:
        name, second = "mul", _formula("reciprocal", second)
    if name == "mul":
        for one, other in (first, second), (second, first):
            if (known := _known_product(one, other.feature_map)) is not None:
                return known
    if counts[0] < counts[1] and name not in {"sub", "div"}:
        first, second = second, first
    return _formula(name, first, second)


def _known_product(image: Traced, factor: FeatureMap) -> Tensor | None:
    """SiLU, GELU or a channel norm, as exports and older code spell them."""
    node = image.feature_map
    if _operands(factor, "sigmoid") == [node]:
        return _formula("silu", image)
    inner, scale, shift = uniform(factor)
    if scale == shift and (argument := _operands(inner, "erf")):
        (source, gain, offset), (own, own_gain, own_offset) = uniform(argument[0]), uniform(node)
        if source is own and offset == own_offset == 0 and math.isclose(gain**2, 0.5, rel_tol=1e-6):
            gelu = _formula("gelu", image.following(source))
            return gelu * (2 * scale * own_gain) if gain > 0 else None
    root = _operands(factor, "reciprocal")
    if root and (variance := _operands(root[0], "sqrt")) and (raw := _before_centring(node)):
        inner, scale, epsilon = uniform(variance[0])
        if scale > 0 and any(_before_centring(d) is raw for d in _operands(inner, "mean_square")):
            return channel_norm(image.following(raw), epsilon / scale) * scale**-0.5
    return None


def _before_centring(node: FeatureMap) -> FeatureMap | None:
    terms = _operands(node, "sub")
    return terms[0] if terms and _operands(terms[1], "mean") == terms[:1] else None


def _clamped(image: Traced, low: Any, high: Any) -> Traced | None:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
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
    if isinstance(slope, Traced):
        return None
    return image.following(Rectifier([image.feature_map], image.feature_map.shape, slope))


def _concatenation(op: Any, a: Arguments) -> Traced | None:
    parts = a["tensors"]
    if a["dim"] % 4 != 1 or not all(map(is_feature_map, parts)):
        return None
    if len({part.shape[2:] for part in parts}) > 1:
        return None
    shape = (sum(part.shape[1] for part in parts), parts[0].shape[2], parts[0].shape[3])
    return parts[0].following(Concat([part.feature_map for part in parts], shape))


def _norm(op: Any, a: Arguments) -> Tensor | None:
    is_plain = a.get("ord", a.get("p")) == 2 and a.get("keepdim") and not a.get("dtype")
    if not is_plain or [dim % 4 for dim in a["dim"] or ()] != [1]:
        return None
    return (_formula("mean_square", a["self"]) * a["self"].shape[1]).sqrt()


def _unary(op: Any, a: Arguments) -> Traced | None:
    is_exact = a.get("approximate", "none") == "none"
    return _formula(op.overloadpacket.__name__, a["self"]) if is_exact else None


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_AS_COEFFICIENTS, "minimum", "maximum"], _binary),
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
