"""ONNX's operators in torch. Each takes its inputs by position and its attributes by name.

Where a later opset has turned an attribute into an input, one parameter serves both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import resizing, spatial
from .spatial import Untranslatable, numbers

_TYPES = {2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}
_TYPES |= {1: torch.float32, 10: torch.float32, 11: torch.float64, 16: torch.float32}

NUMBERS = {
    "Clip": (1, 2),
    "Pad": (1, 2, 3),
    "Pow": (1,),
    "Resize": (1, 2, 3),
    "Upsample": (1,),
}
"""The inputs that only say how an operator works. Constant ones come as Python's numbers."""


def _beside(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Integers stay on the CPU until they meet a tensor that is elsewhere."""

    def call(*inputs: Tensor) -> Tensor:
        device = next((each.device for each in inputs if not each.is_cpu), None)
        return function(*(each.to(device) for each in inputs) if device else inputs)

    return call


def _div(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _pow(x: Tensor, exponent: Any) -> Tensor:
    exponent = torch.as_tensor(exponent) if isinstance(exponent, list) else exponent
    is_several = isinstance(exponent, Tensor) and exponent.numel() > 1
    return (x ** (exponent.to(x.device) if is_several else exponent)).to(x.dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (bound[0] if isinstance(bound, list) else bound for bound in (min, max))
    return x if low is high is None else x.clamp(low, high)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    sides = (*[1] * (x.ndim - slope.ndim), *slope.shape)
    if sides.count(1) < len(sides) - 1:
        return torch.where(x < 0, x * slope, x)
    axis = sides.index(slope.numel()) if slope.numel() > 1 else 1
    return functional.prelu(x.movedim(axis, 1), slope.flatten()).movedim(1, axis)


def _softmax(x: Tensor, axis: int = -1, flattens: bool = False) -> Tensor:
    if flattens and axis % x.ndim != x.ndim - 1:
        return x.flatten(axis).softmax(-1).reshape(x.shape)
    return x.softmax(axis)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **options: Any
) -> Tensor:
    if options.get("training_mode"):
        raise Untranslatable("it uses BatchNormalization in training mode")
    return functional.batch_norm(x, mean, variance, scale, bias, eps=options.get("epsilon", 1e-5))


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, **_: Any) -> Tensor:
    if any(numbers(training_mode)) and numbers(ratio) != [0]:
        raise Untranslatable("it uses Dropout in training mode")
    return x


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reduction(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not (dims := numbers(axes)) and noop_with_empty_axes:
        return x
    return function(x, dim=dims or list(range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)


def _product(x: Tensor, dim: Sequence[int], keepdim: bool) -> Tensor:
    for each in sorted((d % x.ndim for d in dim), reverse=True):
        x = x.prod(each, keepdim)
    return x


def _running_sum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (dim,) = numbers(axis)
    sums = x.flip(dim).cumsum(dim).flip(dim) if reverse else x.cumsum(dim)
    return (sums - x if exclusive else sums).to(x.dtype)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> Tensor:
    a, b = a.T if options.get("transA") else a, b.T if options.get("transB") else b
    product = a @ b * options.get("alpha", 1.0)
    return product if c is None else product + c * options.get("beta", 1.0)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sides = [side if side or allowzero else x.shape[i] for i, side in enumerate(numbers(shape))]
    return x.reshape(sides)


def _expand(x: Tensor, shape: Any) -> Tensor:
    pairs = zip_longest(x.shape[::-1], numbers(shape)[::-1], fillvalue=1)
    return x.expand([own if side == 1 else side for own, side in pairs][::-1])


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(numbers(axes))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    new = numbers(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new)) for axis in new), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = numbers(starts), numbers(ends)
    axes, steps = numbers(axes) or range(len(starts)), numbers(steps) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step > 0:
            x = torch.ops.aten.slice(x, axis, start, end, step)
            continue
        # Backwards from before the start, ONNX still takes the first, where Python takes none.
        picked = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.index_select(axis, torch.tensor(picked, dtype=torch.long, device=x.device))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    return x.split(numbers(split) or -(-x.shape[axis] // num_outputs), axis)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if indices.ndim == 0:
        return x.select(axis, int(indices))
    everything: list[Any] = [slice(None)] * (axis % x.ndim)
    return x[(*everything, indices.long())]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction != "none":
        raise Untranslatable(f"it uses ScatterND with the reduction {reduction}")
    return x.index_put(indices.unbind(-1), updates)


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    if to not in _TYPES:
        raise Untranslatable(f"it uses Cast to the type {to}")
    stays = _TYPES[to] == torch.float32 and x.is_floating_point() and x.dtype != torch.float64
    return x if stays else x.to(_TYPES[to])


def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(numbers(shape)).clone()


_SAME_NAME = "Relu Sigmoid Tanh Erf Exp Log Sqrt Abs Neg Reciprocal Floor Ceil Round Sin Cos Sign"
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _div,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Where": torch.where,
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Sum": lambda *xs: reduce(torch.add, xs),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceL2": torch.linalg.vector_norm,
}

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: _beside(function) for name, function in _BINARY.items()},
    "Not": torch.logical_not,
    "Mod": lambda x, y, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
    "Pow": _pow,
    "Clip": _clip,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": _prelu,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": _cast,
}
"""Each value of their result depends only on the values at its own place."""

OPERATORS: dict[str, Callable[..., Any]] = {
    **POINTWISE,
    **spatial.OPERATORS,
    **{name: partial(_reduction, function) for name, function in _REDUCTIONS.items()},
    "Resize": resizing.resize,
    "Upsample": resizing.upsample,
    "MatMul": _beside(torch.matmul),
    "Softmax": _softmax,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "Gemm": _gemm,
    "CumSum": _running_sum,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Constant": lambda **given: torch.as_tensor(*given.values()),
    "ConstantOfShape": _filled,
    "Range": lambda *bounds: torch.arange(*map(Tensor.item, bounds), dtype=bounds[0].dtype),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Expand": _expand,
    "Tile": lambda x, repeats: x.repeat(numbers(repeats)),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "ScatterND": _scatter,
}
