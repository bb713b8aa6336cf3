"""Runs a network on a tensor without data, to get its graph.

This works below Python, on torch's operators, so it sees through classes, TorchScript and .pt2
alike. It takes milliseconds.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from ...backends import torchscript
from ..graph import Branches, Graph, Node, Op, Unsupported
from ..symbols import SYMBOLIC, hint, pinned
from ..values import TorchCall, constant, pixel_linear
from . import arithmetic, numbers, rules, scores, views
from .assignments import Assignments
from .breaks import Breaks, LazyAttentionWeights, is_eager, reason
from .masks import SmallMasks
from .symbolic import SymbolicCalls
from .traced import (
    Arguments,
    Recording,
    Rule,
    Traced,
    all_equal,
    flat,
    is_feature_map,
    is_value,
    mapped,
    require_fresh,
    slice_bounds,
    traced_in,
)

# Each is per-pixel when its dimension argument names the channels alone.
_ALONG_A_DIMENSION = {
    *("cat", "slice", "flip", "index_select", "softmax", "_softmax", "linalg_vector_norm"),
    *("sum", "mean", "var", "std", "amax", "amin", "repeat_interleave"),
}
_PER_PIXEL = {"_to_copy", "hardswish", "hardtanh", "hardsigmoid", "elu", "gelu", "mish"}
_PER_PIXEL |= {"softplus", "celu", "silu", "rsub", "zeros_like", "ones_like", "relu6"}
_TAKES_NUMBERS = {"full", "full_like", "new_full", "fill", "masked_fill", "scalar_tensor"}
_SAME_TENSOR = {"detach", "alias", "contiguous", "lift_fresh"}
_BREAKS = ContextVar[Breaks | None]("breaks", default=None)


@torch.inference_mode()
def trace(
    forward: Callable[[Tensor], Tensor],
    shape: tuple[int, int, int],
    device: torch.device,
    is_symbolic: bool = False,
    with_breaks: bool = True,
) -> Graph:
    """Raises Unsupported. Only a trace without symbols can have graph breaks."""
    breaks = Breaks(_follow, _is_pointwise) if with_breaks and not is_symbolic else None
    try:
        with (
            _breaking(breaks),
            torchscript.unoptimised(),
            warnings.catch_warnings(),
            Recording(is_symbolic),
            SmallMasks(),
            Assignments(breaks) if breaks else SymbolicCalls(),
            LazyAttentionWeights() if breaks else nullcontext(),
        ):
            warnings.simplefilter("ignore")
            pixel = torch.ones(1, shape[0], 1, 1, device=device)
            output = forward(Traced(Node(Op.INPUT, (), shape), pixel))
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(reason(error)) from error
    if not isinstance(output, Traced):
        raise Unsupported("its output does not come from torch's operators")
    require_fresh([output])
    try:
        image = views.as_image(output).feature_map
    except Unsupported:
        if not breaks:
            raise
        image = breaks.as_image(output).feature_map
    return Graph(image.then(Op.OUTPUT, shuffle=1))


@cache
def why_torch_cannot_trace() -> str | None:
    """Tracing rests on private parts of torch, which a new release may drop."""
    weight = torch.ones(3, 3, 3, 3, device="cpu")
    try:
        trace(lambda image: functional.conv2d(image, weight).relu_(), (3, 8, 8), weight.device)
    except Exception as error:
        return (
            f"torch {torch.__version__} has changed a private API that pixserve's kernels and "
            f"bands need ({error}). Upgrade pixserve, or install torch 2.16 or older"
        )
    return None


@contextmanager
def _breaking(breaks: Breaks | None) -> Iterator[None]:
    token = _BREAKS.set(breaks)
    try:
        yield
    finally:
        _BREAKS.reset(token)


def record(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    if name in _SAME_TENSOR or (name == "slice" and _keeps_all(by_name(op, args, kwargs))):
        return args[0]
    if name == "_assert_tensor_metadata":
        return None
    require_fresh(traced_in(args, kwargs))
    if op._schema.is_mutable:
        return _record_in_place(op, args, kwargs)
    if breaks := _BREAKS.get():
        with _breaking(None):  # a rule's own operators must be followed, or the rule fails whole
            result = breaks.record(op, args, kwargs)
    else:
        result = _follow(op, args, kwargs)
    if op.is_view and result is not args[0]:
        _note_view(op, args, kwargs, result)
    return result


Traced.record = record


def _keeps_all(a: Arguments) -> bool:
    """Whether a slice is a bare colon, which torch 2.6 passes on and later releases leave out."""
    length = a["self"].shape[a["dim"]]
    if isinstance(a["end"], SYMBOLIC) and a["end"].node is not getattr(length, "node", None):
        return False  # it may at some sizes, which is not worth a trace of their own
    return bool(a["step"] == 1 and slice_bounds(a) == (0, length))


def _follow(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, traced = op.overloadpacket.__name__, traced_in(args, kwargs)
    named = by_name(op, args, kwargs)
    if name in numbers.RULES and (spread := numbers.RULES[name](op, named)) is not None:
        return spread
    if all(map(is_value, traced)):
        return _record_on_values(op, name, args, kwargs)
    result = next((r for r in _attempts(op, name, named, traced) if r is not None), None)
    if result is None:
        result = op.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise Unsupported(f"it uses {name}, which may mix distant pixels")
    return result


def _note_view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    base = args[0]
    if not isinstance(base, Traced) or (is_value(base) and not is_eager(base)):
        return
    for view in traced_in([result]):
        base.add_view(view)
    if op.overloadpacket.__name__ == "slice" and base.ndim == 4 and not base.arrangement:
        named = by_name(op, args, kwargs)
        if named["dim"] % 4 == named["step"] == 1:
            result.channels_of = base, slice_bounds(named)[0]


def _attempts(op: Any, name: str, named: Arguments, traced: list[Traced]) -> Iterator[Any]:
    """What each rule that may fit makes of the operator, from the most special on."""

    def by(table: dict[str, Rule]) -> Any:
        return table[name](op, named) if name in table else None

    yield by(rules.IN_ANY_LAYOUT)
    yield by(views.REARRANGING)
    maps = [tensor for tensor in traced if not is_value(tensor)]
    if not all(map(is_feature_map, maps)):
        yield scores.record(name, named)
        return
    yield by(views.ANY_FEATURE_MAP)
    if any(tensor.arrangement for tensor in maps):
        yield by(views.ON_VIEWS)
        if _is_pointwise(op):
            yield views.pointwise(op, named)
        if name in rules.RULES or name in {"cat", "prelu"}:
            yield op(**pytree.tree_map_only(Traced, views.as_image, named))
        return
    if all(tensor.dtype == torch.float32 for tensor in traced):
        yield by(arithmetic.RULES)
    yield by(rules.RULES)
    if _is_per_pixel(op, name, named):
        yield _record_generic(op, (), named)


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    named = _defaults(op)
    return named | dict(zip(named, args, strict=False)) | kwargs


@cache
def _defaults(op: Any) -> Arguments:
    return {parameter.name: parameter.default_value for parameter in op._schema.arguments}


def _is_pointwise(op: Any) -> bool:
    return op.overloadpacket.__name__ in _PER_PIXEL or torch.Tag.pointwise in op.tags


def _is_per_pixel(op: Any, name: str, named: dict[str, Any]) -> bool:
    if name in _ALONG_A_DIMENSION:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or []
        return [dim % 4 for dim in dims] == [1]
    if name == "index":
        indices = named["indices"]
        return len(indices) == 2 and indices[0] is None and indices[1].ndim == 1
    if name == "repeat":
        return list(named["repeats"][-2:]) == [1, 1]
    return _is_pointwise(op)


def _record_in_place(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    name, target = op.overloadpacket.__name__, args[0]
    twin = "normal_functional" if name == "normal_" else name.rstrip("_")
    pure = getattr(getattr(torch.ops.aten, twin, None), op._overloadname, None)
    if not isinstance(target, Traced) or pure in (None, op):
        raise Unsupported(f"it overwrites part of a tensor with {name}")
    result = args[1] if name == "copy_" else record(pure, args, kwargs)
    if not isinstance(result, Traced) or (name == "copy_" and result.shape != target.shape):
        raise Unsupported(f"it overwrites part of a tensor with {name}")
    target.overwrite(result)
    return target


def _record_on_values(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "conv2d":  # channel attention, for which a convolution costs too much to set up
        a = by_name(op, args, kwargs)
        sides = (*a["input"].shape[2:], *a["weight"].shape[2:])
        if sides == (1, 1, 1, 1) and a["groups"] == 1 and a["padding"] in ([0], [0, 0]):
            operands = a["input"], a["weight"].flatten(1), a["bias"]
            return _record_generic(pixel_linear, operands, {})
    return _record_generic(op, args, kwargs)


def _record_generic(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any operator on values alone, or a per-pixel one on feature maps."""
    traced = traced_in(args, kwargs)
    examples = {each.node: each.example for each in traced}
    if any(isinstance(each, SYMBOLIC) for each in flat(args, kwargs)):
        args, kwargs = _with_numbers(op, args, kwargs)
        if not traced and not any(isinstance(each, Node) for each in flat(args, kwargs)):
            return op(*args, **kwargs)
    args, kwargs = mapped(operator.attrgetter("node"), args, kwargs)
    call, inputs = TorchCall.of(op, *args, **kwargs)
    leaves = call.filled([examples[n] if n in examples else hint(n["value"]) for n in inputs])
    if not (maps := [node for node in inputs if node.is_map]):
        return _values(call, inputs, call.on(leaves))
    if not all_equal([node.shape[1:] for node in maps]):
        raise Unsupported("it broadcasts one feature map over another")
    example = call.on([_corner(leaf, maps[0]) for leaf in leaves])
    if example.ndim != 4 or (example.shape[0], *example.shape[2:]) != (1, 1, 1):
        raise Unsupported(f"it reshapes the image with {op.overloadpacket.__name__}")
    shape = maps[0].with_channels(example.shape[1])
    return Traced(Node(Op.PER_PIXEL, inputs, shape, example.dtype, {"call": call}), example)


def _with_numbers(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A symbol becomes a node where it is only an operand. One that sets a shape is pinned."""
    is_operand = _is_pointwise(op) or op.overloadpacket.__name__ in _TAKES_NUMBERS

    def each(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(pinned, value))
        return constant(value) if is_operand and isinstance(value, SYMBOLIC) else pinned(value)

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def _values(call: TorchCall, inputs: tuple[Node, ...], example: Any) -> Any:
    if isinstance(example, Tensor):
        node = Node(Op.TORCH, inputs, tuple(example.shape), example.dtype, {"call": call})
        return Traced(node, example)
    if not isinstance(example, list | tuple):
        raise Branches
    several = Node(Op.TORCH, inputs, (), attributes={"call": call})
    parts = (TorchCall.of(operator.getitem, several, index) for index in range(len(example)))
    return type(example)(_values(*part, each) for part, each in zip(parts, example, strict=True))


def _corner(leaf: Any, feature_map: Node) -> Any:
    """The first pixel of an operand, which may be a pattern of the map's own size."""
    if not isinstance(leaf, Tensor) or leaf.ndim < 2 - leaf.is_floating_point():
        return leaf
    sides = zip(leaf.shape[::-1], feature_map.shape[:0:-1], strict=False)
    if any(side != 1 and side != length for side, length in sides):
        raise Unsupported("it lays a pattern of another size over the image")
    return leaf[..., :1, :1] if leaf.ndim > 1 else leaf[:1]
