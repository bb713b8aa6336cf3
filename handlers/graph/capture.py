"""Runs a network on a tensor without data, to get its graph at one image size.

This works below Python, on torch's operators, so it sees through classes, TorchScript and .pt2
alike, and through any code that branches on the size. It takes milliseconds.
"""

from __future__ import annotations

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

from ..core import torchscript
from ..errors import summarise
from . import arithmetic, rules, scores, views
from .assignments import Assignments, spare_copies
from .breaks import Breaks, LazyAttentionWeights, is_eager
from .experts import with_experts
from .masks import SmallMasks
from .nodes import Branches, Derived, FeatureMap, Graph, Input, Opaque, Shape, Summary
from .pixelwise import PerPixel
from .traced import Arguments, Recording, Traced, is_feature_map, require_fresh, traced_in

# Each is per-pixel when its dimension argument names the channels alone.
_ALONG_A_DIMENSION = {
    *("cat", "slice", "flip", "index_select", "softmax", "_softmax", "linalg_vector_norm"),
    *("sum", "mean", "var", "std", "amax", "amin", "repeat_interleave"),
}
_PER_PIXEL = {"_to_copy", "hardswish", "hardtanh", "hardsigmoid", "elu", "gelu", "mish"}
_PER_PIXEL |= {"softplus", "celu", "silu", "rsub", "zeros_like", "ones_like", "relu6"}
_SAME_TENSOR = {"detach", "alias", "contiguous", "lift_fresh"}
_BREAKS = ContextVar[Breaks | None]("breaks", default=None)


@torch.inference_mode()
def capture(
    module: Callable[[Tensor], Tensor],
    height: int,
    width: int,
    device: torch.device,
    channels: int = 3,
    with_breaks: bool = False,
) -> Graph:
    """Raises Opaque if the network cannot be computed by rows, or even with graph breaks."""
    shape = channels, height, width
    try:
        return _capture(module, shape, device, with_breaks)
    except Branches:
        if (twin := with_experts(module)) is module:
            raise
    return _capture(twin, shape, device, with_breaks)


@cache
def why_torch_cannot_capture() -> str | None:
    """Capturing rests on private parts of torch, which a new release may drop."""
    weight = torch.ones(3, 3, 3, 3, device="cpu")
    try:
        capture(lambda image: functional.conv2d(image, weight).relu_(), 8, 8, weight.device)
    except Exception as error:
        return (
            f"torch {torch.__version__} has changed a private API that pixserve's kernels and "
            f"bands need ({error}). Upgrade pixserve, or install torch 2.16 or older"
        )
    return None


def _capture(
    module: Callable[[Tensor], Tensor], shape: Shape, device: torch.device, with_breaks: bool
) -> Graph:
    breaks = Breaks(_follow, _is_pointwise) if with_breaks else None
    try:
        with (
            _breaking(breaks),
            torchscript.unoptimised(),
            warnings.catch_warnings(),
            Recording(),
            SmallMasks(),
            Assignments(breaks) if breaks else nullcontext(),
            LazyAttentionWeights() if breaks else nullcontext(),
        ):
            warnings.simplefilter("ignore")
            pixel = torch.ones(1, shape[0], 1, 1, device=device)
            output = module(Traced(Input([], shape), pixel))
    except Opaque:
        raise
    except Exception as error:
        # TorchScript wraps whatever an operator raises.
        raise Opaque(summarise(error, 120).split("Opaque: ")[-1]) from error
    if not isinstance(output, Traced):
        raise Opaque("its output does not come from torch's operators")
    require_fresh([output])
    try:
        image = views.as_image(output).feature_map
    except Opaque:
        if not breaks:
            raise
        image = breaks.as_image(output).feature_map
    return spare_copies(Graph(image))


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
    require_fresh(traced_in([*args, *kwargs.values()]))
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
    return slice(a["start"], a["end"], a["step"]).indices(length) == (0, length, 1)


def _follow(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, traced = op.overloadpacket.__name__, list(traced_in([*args, *kwargs.values()]))
    if all(isinstance(tensor.node, Summary) for tensor in traced):
        return _record_on_summaries(op, name, args, kwargs)
    named = by_name(op, args, kwargs)
    result = next((r for r in _attempts(op, name, named, traced) if r is not None), None)
    if result is None:
        result = op.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise Opaque(f"it uses {name}, which may mix distant pixels")
    return result


def _note_view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    base = args[0]
    if not isinstance(base, Traced) or (isinstance(base.node, Summary) and not is_eager(base)):
        return
    for view in traced_in([result]):
        base.add_view(view)
    if op.overloadpacket.__name__ == "slice" and base.ndim == 4 and not base.arrangement:
        named = by_name(op, args, kwargs)
        if named["dim"] % 4 == named["step"] == 1:
            result.channels_of = base, slice(named["start"], None).indices(base.shape[1])[0]


def _attempts(op: Any, name: str, named: Arguments, traced: list[Traced]) -> Iterator[Any]:
    """What each rule that may fit makes of the operator, from the most special on."""

    def by(table: dict[str, arithmetic.Rule]) -> Any:
        return table[name](op, named) if name in table else None

    yield by(rules.IN_ANY_LAYOUT)
    yield by(views.REARRANGING)
    maps = [tensor for tensor in traced if not isinstance(tensor.node, Summary)]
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
        raise Opaque(f"it overwrites part of a tensor with {name}")
    result = args[1] if name == "copy_" else record(pure, args, kwargs)
    if not isinstance(result, Traced) or (name == "copy_" and result.shape != target.shape):
        raise Opaque(f"it overwrites part of a tensor with {name}")
    target.overwrite(result)
    return target


def _record_on_summaries(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "conv2d":  # channel attention, for which a convolution costs too much to set up
        a = by_name(op, args, kwargs)
        sides = (*a["input"].shape[2:], *a["weight"].shape[2:])
        if sides == (1, 1, 1, 1) and a["groups"] == 1 and a["padding"] in ([0], [0, 0]):
            return _record_generic(_linear, (a["input"], a["weight"].flatten(1), a["bias"]), {})
    return _record_generic(op, args, kwargs)


def _linear(pixel: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(pixel.flatten(1), weight, bias).view(len(pixel), -1, 1, 1)


def _record_generic(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any operator on summaries alone, or a per-pixel one on feature maps."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    is_flat = not kwargs and not any(isinstance(arg, list | tuple) for arg in args)
    feature_maps = [i for i, leaf in enumerate(leaves) if is_feature_map(leaf)]
    small = [
        i for i, leaf in enumerate(leaves) if isinstance(leaf, Traced) and i not in feature_maps
    ]
    traced = [leaves[i] for i in feature_maps + small]
    constants = [None if isinstance(leaf, Traced) else leaf for leaf in leaves]

    def call(rows: slice | None, *given: Tensor, columns: slice = slice(None)) -> Any:
        filled = list(constants)
        for index, value in zip(feature_maps + small, given, strict=True):
            filled[index] = value
        if rows is not None:
            filled = [
                v if i in feature_maps else _part(v, rows, columns) for i, v in enumerate(filled)
            ]
        call_args, call_kwargs = (filled, {}) if is_flat else structure.unflatten(filled)
        return op(*call_args, **call_kwargs)

    examples, nodes = [t.example for t in traced], [t.node for t in traced]
    if not feature_maps:
        return _summaries(call, call(None, *examples), nodes)

    inputs: list[FeatureMap] = nodes[: len(feature_maps)]
    if len({feature_map.shape[1:] for feature_map in inputs}) > 1:
        raise Opaque("it broadcasts one feature map over another")
    example = call(slice(1), *examples, columns=slice(1))
    if example.ndim != 4 or (example.shape[0], *example.shape[2:]) != (1, 1, 1):
        raise Opaque(f"it reshapes the image with {op.overloadpacket.__name__}")
    shape = (example.shape[1], *inputs[0].shape[1:])
    return Traced(PerPixel(inputs, shape, call, summaries=nodes[len(feature_maps) :]), example)


def _summaries(call: Callable[..., Any], example: Any, nodes: list[Any]) -> Any:
    whole = Derived(lambda *given: call(None, *given), summaries=nodes)
    if isinstance(example, Tensor):
        return Traced(whole, example)
    if not isinstance(example, list | tuple):
        raise Branches
    parts = (Derived(lambda v, i=i: v[i], summaries=[whole]) for i in range(len(example)))
    return type(example)(map(Traced, parts, example))


def _part(value: Any, rows: slice, columns: slice) -> Any:
    """The part of an image-sized constant, such as a coordinate grid, that lies over a band."""
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    if value.ndim > 1 and value.shape[-2] > 1:
        value = value[..., rows, :]
    return value[..., columns] if value.is_floating_point() or value.ndim > 1 else value
