"""The nodes that have no rows: constants, a norm's statistics, and calls of torch on them.

Moments are 2×C in fp64, and hold each channel's mean and variance. Coefficients are 2×C in fp32,
and hold each channel's scale and shift. Both lie on the CPU, unless a target keeps them on its GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from .graph import Node, Op, shown
from .symbols import SYMBOLIC


@dataclass(frozen=True, eq=False)
class TorchCall:
    """A function with its arguments, among which a node's inputs have their `places`."""

    function: Callable[..., Any]
    leaves: tuple[Any, ...]
    places: tuple[int, ...]
    structure: pytree.TreeSpec | None
    """None for plain positional arguments, which is quicker."""

    @classmethod
    def of(cls, function: Any, /, *args: Any, **kwargs: Any) -> tuple[TorchCall, tuple[Node, ...]]:
        """Also returns the nodes that it found among the arguments."""
        is_flat = not kwargs and not any(isinstance(arg, list | tuple) for arg in args)
        leaves, structure = (args, None) if is_flat else pytree.tree_flatten((args, kwargs))
        places = tuple(index for index, leaf in enumerate(leaves) if isinstance(leaf, Node))
        fixed = tuple(... if isinstance(leaf, Node) else leaf for leaf in leaves)
        return cls(function, fixed, places, structure), tuple(leaves[index] for index in places)

    def filled(self, given: Sequence[Any]) -> list[Any]:
        leaves = list(self.leaves)
        for index, value in zip(self.places, given, strict=True):
            leaves[index] = value
        return leaves

    def on(self, leaves: list[Any]) -> Any:
        args, kwargs = self.structure.unflatten(leaves) if self.structure else (leaves, {})
        return self.function(*args, **kwargs)

    def __call__(self, *given: Any) -> Any:
        return self.on(self.filled(given))

    @property
    def name(self) -> str:
        return str(self.function.__name__).split(".")[0].strip("_")

    def __str__(self) -> str:
        return f"{self.name}{shown(['_' if leaf is ... else leaf for leaf in self.leaves])}"


def constant(value: Any) -> Node:
    """A tensor or a number. A symbolic one is worked out for each run."""
    if isinstance(value, Tensor):
        return Node(Op.CONSTANT, (), tuple(value.shape), value.dtype, {"value": value})
    op = Op.NUMBER if isinstance(value, SYMBOLIC) else Op.CONSTANT
    return Node(op, (), (), torch.float64, {"value": value})


def derived(op: Op, shape: Sequence[int], dtype: torch.dtype, *inputs: Node, **more: Any) -> Node:
    """It is worked out at once if it is the same for every picture."""
    node = Node(op, inputs, tuple(shape), dtype, more)
    if all(each.op is Op.CONSTANT for each in inputs):
        return constant(evaluate(node, [each["value"] for each in inputs]))
    return node


def moments_of(feature_map: Node) -> Node:
    return Node(Op.MOMENTS, (feature_map,), (2, feature_map.channels), torch.float64)


def affine(source: Node, coefficients: Node) -> Node:
    """Two in a row become one."""
    if source.op is Op.AFFINE:
        source, inner = source.inputs
        coefficients = derived(Op.COMPOSE, inner.shape, inner.dtype, inner, coefficients)
    return source.then(Op.AFFINE, coefficients)


def by_channel(name: str, source: Node, operand: Node) -> Node:
    """add, sub, rsub, mul or div, with one number or with one for each channel."""
    channels = source.channels
    made = derived(
        Op.COEFFICIENTS, (2, channels), torch.float32, operand, name=name, channels=channels
    )
    return affine(source, made)


def uniform(node: Node) -> tuple[Node, float, float]:
    """The node as a scale and a shift of another that are the same for all channels and images."""
    if node.op is Op.AFFINE and node.inputs[1].op is Op.CONSTANT:
        scale, shift = map(set, node.inputs[1]["value"].tolist())
        if len(scale) == len(shift) == 1:
            return node.inputs[0], scale.pop(), shift.pop()
    return node, 1.0, 0.0


def evaluate(node: Node, inputs: Sequence[Any]) -> Any:
    if "call" in node.attributes:
        return node["call"](*inputs)
    return ARITHMETIC[node.op](*inputs, **node.attributes)


def pixel_linear(pixel: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1×1 convolution of maps that have one pixel."""
    return functional.linear(pixel.flatten(1), weight, bias).view(len(pixel), -1, 1, 1)


def _array(tensor: Tensor) -> Any:
    """Between two kernels on a CPU, numpy is far quicker than torch."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _stacked(*rows: Any) -> Tensor:
    return torch.stack(rows) if isinstance(rows[0], Tensor) else torch.from_numpy(np.array(rows))


def _coefficients(operand: Tensor | float, name: str, channels: int, device: Any = "cpu") -> Tensor:
    if not isinstance(operand, Tensor):  # filled in, because a CUDA graph can hold no upload
        operand = torch.full((), float(operand), device=device)
    vector = operand.detach().to(device, torch.float32)
    vector = vector.reciprocal() if name == "div" else -vector if name == "sub" else vector
    rows: Any = np.zeros((2, channels), "f4") if vector.is_cpu else vector.new_zeros(2, channels)
    rows[0] += -1 if name == "rsub" else 1
    rows[0 if name in {"mul", "div"} else 1] = _array(vector).reshape(-1)
    return torch.from_numpy(rows) if vector.is_cpu else rows


def _compose(inner: Tensor, outer: Tensor) -> Tensor:
    both = inner * outer[0]
    both[1] += outer[1]
    return both


def _norm(moments: Tensor, gains: Any, offsets: Any, epsilon: float) -> Tensor:
    """`gains` and `offsets` are by group and channel."""
    mean, variance = _grouped(moments, len(gains))
    scale = gains / np.sqrt(variance + epsilon)
    return torch.from_numpy(np.array([scale, offsets - mean * scale], np.float32).reshape(2, -1))


def _reduce(moments: Tensor, count: int, name: str, correction: float, like: Tensor) -> Tensor:
    """mean, sum, var or std, over `count` values for each element of `like`."""
    mean, variance = _grouped(moments, like.numel())
    if name in {"mean", "sum"}:
        result = mean if name == "mean" else mean * count
    else:
        result = variance * (count / max(count - correction, 1e-30))
        result = result if name == "var" else result**0.5
    if isinstance(result, np.ndarray) and like.is_cpu and like.dtype == torch.float32:
        return torch.from_numpy(result.astype(np.float32).reshape(like.shape))
    return torch.as_tensor(result).reshape(like.shape).to(like, copy=True)


def _grouped(moments: Tensor, groups: int) -> tuple[Any, Any]:
    means, variances = _array(moments).reshape(2, groups, -1)
    if (size := means.shape[1]) == 1:
        return means, variances
    mean = means.sum(1, keepdims=True) / size
    return mean, (variances + (means - mean) ** 2).sum(1, keepdims=True) / size


def _scaled_moments(moments: Tensor, coefficients: Tensor) -> Tensor:
    (mean, variance), (scale, shift) = _array(moments), _array(coefficients.double())
    return _stacked(mean * scale + shift, variance * scale**2)


def _squared_moments(moments: Tensor) -> Tensor:
    """Only the mean is that of the squares."""
    mean, variance = _array(moments)
    return _stacked(mean**2 + variance, variance)


def _channel_softmax(
    moments: Tensor,
    rows: int,
    run: int,
    scales: Tensor,
    bias: Tensor | None,
    least_norm: float | None,
) -> Tensor:
    """From the moments of ROW_PRODUCTS to the matrix of CHANNEL_MIX. `scales` are by head."""
    products, squares = (moments[0] * rows).split([len(scales) * run * n for n in (run, 2)])
    scores = products.view(-1, run, run) * scales[:, None, None]
    if least_norm is not None:
        of_queries, of_keys = squares.sqrt().clamp(min=least_norm).view(2, -1, run)
        scores /= of_keys[:, :, None] * of_queries[:, None]
    if bias is not None:
        scores += bias.mT
    return torch.block_diag(*scores.softmax(1).float())


ARITHMETIC: dict[Op, Callable[..., Any]] = {
    Op.COEFFICIENTS: _coefficients,
    Op.COMPOSE: _compose,
    Op.NORM: _norm,
    Op.REDUCE: _reduce,
    Op.SCALED_MOMENTS: _scaled_moments,
    Op.SQUARED_MOMENTS: _squared_moments,
    Op.CHANNEL_SOFTMAX: _channel_softmax,
}
