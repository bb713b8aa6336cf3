"""Rules for feature maps that a network has reshaped, permuted or rolled, as transformers do.

Such a change moves no pixel: it only changes the tensor's `Layout`. An operator on the tensor is
then recorded as the one on the plain image that does the same, such as a 1×1 convolution for a
linear layer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ..graph import Node, Op, Unsupported
from ..layers import pair
from ..layout import CHANNELS, COLUMNS, ROWS, Factor, Factors, Layout, offsets, on_axis, size_of
from ..symbols import pinned
from . import arithmetic, dynamic, scores
from .traced import Arguments, Rule, Traced, all_equal, is_feature_map, slice_bounds, traced_in

_MOST_BRANCHES = 8


def as_image(tensor: Traced) -> Traced:
    """The tensor as a feature map of its own. Reshapes can spell a pixel or channel shuffle."""
    if not (layout := tensor.arrangement):
        return tensor
    if tensor.ndim != 4 or layout.dims[0] or any(layout.shift) or not is_feature_map(tensor):
        raise Unsupported("it rearranges the image's pixels")
    image, (_, channels, rows, columns) = tensor.plain(), layout.dims
    _, _, plain_rows, plain_columns = image.placing.dims
    factor = pinned(size_of(rows) // image.shape[2])
    finer = rows[len(plain_rows) :] + columns[len(plain_columns) :]
    coarser = rows[: len(plain_rows)], columns[: len(plain_columns)]
    if coarser == (plain_rows, plain_columns) and size_of(finer) == factor**2:
        image = _in_order(image, offsets(channels + finer, CHANNELS).tolist())
        return cast(Traced, torch.pixel_shuffle(image, factor)) if factor > 1 else image
    factor = pinned(image.shape[2] // size_of(rows))
    coarse = [(Factor(axis, image.shape[1 + axis] // max(factor, 1), factor),) for axis in (1, 2)]
    if factor > 1 and [rows, columns] == coarse:
        channel, down, across = (offsets(channels, axis) for axis in (CHANNELS, ROWS, COLUMNS))
        order = (channel * factor + down) * factor + across
        return _in_order(torch.pixel_unshuffle(image, factor), order.tolist())
    raise Unsupported("it rearranges the image's pixels")


def pointwise(op: Any, a: Arguments) -> Traced:
    maps = [tensor for tensor in traced_in(a.values()) if is_feature_map(tensor)]
    layout = max(maps, key=lambda tensor: tensor.node.channels).placing
    if any(tensor.placing not in (layout, layout.without_channels()) for tensor in maps):
        return op(**{k: as_image(v) if is_feature_map(v) else v for k, v in a.items()})

    def plain(value: Any) -> Any:
        if is_feature_map(value):
            return value.plain()
        return layout.to_plain(value) if isinstance(value, Tensor) and value.ndim else value

    return op(**{name: plain(value) for name, value in a.items()}).arranged(layout)


def _in_order(image: Any, order: list[int]) -> Traced:
    if order == sorted(order):
        return image
    if not is_feature_map(image):
        return image[:, order]
    return image.then(Op.REORDER, order=tuple(order))


def _reshape(op: Any, a: Arguments) -> Traced:
    if "dtype" in a:
        raise Unsupported("it reads a tensor's bits as another type")
    tensor, name = a["self"], op.overloadpacket.__name__
    old = list(tensor.shape)
    dim: Any = a.get("dim")
    if name == "flatten":
        first, last = a["start_dim"] % len(old), a["end_dim"] % len(old)
        new = [*old[:first], math.prod(old[first : last + 1]), *old[last + 1 :]]
    elif name == "unflatten":
        new = [*old[: dim % len(old)], *a["sizes"], *old[dim % len(old) + 1 :]]
    elif name == "unsqueeze":
        new = [*old[: dim % (len(old) + 1)], 1, *old[dim % (len(old) + 1) :]]
    elif name == "squeeze":
        dims = range(len(old)) if dim is None else [dim] if isinstance(dim, int) else dim
        chosen = {each % len(old) for each in dims}
        new = [side for index, side in enumerate(old) if index not in chosen or side != 1]
    else:
        new = a["shape" if "shape" in a else "size"]
    count, known = math.prod(old), math.prod(side for side in new if side != -1)
    new = [count // known if side == -1 else side for side in new]
    if math.prod(new) != count:
        raise Unsupported("a new shape does not fit its tensor")
    return tensor.arranged(tensor.placing.reshaped(new))


def _transpose(op: Any, a: Arguments) -> Traced:
    tensor = a["self"]
    order = list(range(tensor.ndim))
    order[a["dim0"]], order[a["dim1"]] = order[a["dim1"]], order[a["dim0"]]
    return tensor.arranged(tensor.placing.permuted(order))


def _expand(op: Any, a: Arguments) -> Traced | None:
    tensor, sides = a["self"], a["size"]
    tensor = tensor.reshape(*[1] * (len(sides) - tensor.ndim), *tensor.shape)
    grown = [dim for dim, side in enumerate(sides) if side not in (-1, tensor.shape[dim])]
    if not grown:
        return tensor
    if grown == [0] or len(grown) > 1 or not is_feature_map(tensor) or tensor.node.shape[0] > 1:
        return None
    count = pinned(sides[grown[0]])
    copies: Any = torch.conv2d(tensor.plain(), tensor.example.new_ones(count, 1, 1, 1))
    return copies.arranged(tensor.placing.with_factor(grown[0], Factor(CHANNELS, count, 1)))


def _roll(op: Any, a: Arguments) -> Traced | None:
    layout, shift = a["self"].placing, list(a["self"].placing.shift)
    for step, dim in zip(a["shifts"], a["dims"] or [], strict=False):
        factor = layout.outermost(dim)
        if not factor or factor.axis == CHANNELS or factor.stride > 1:
            return None
        shift[factor.axis] = (shift[factor.axis] - step) % factor.size
    rolled = replace(layout, shift=(shift[0], shift[1], shift[2]))
    return a["self"].arranged(rolled) if a["dims"] else None


def _product(op: Any, a: Arguments) -> Tensor | None:
    first, second = list(a.values())[:2]
    if not isinstance(first, Traced) or not (first.arrangement or is_feature_map(first)):
        return None
    if isinstance(second, Traced):
        if not (second.arrangement or is_feature_map(second)):
            raise Unsupported("it computes a layer's weights from the image")
        filtered = dynamic.product(first, second)
        return scores.product(first, second) if filtered is None else filtered
    is_one_matrix = 2 <= second.ndim <= first.ndim and second.shape[:-2].numel() == 1
    return functional.linear(first, second.view(second.shape[-2:]).T) if is_one_matrix else None


def _channels_last(tensor: Traced, dims: int = 1) -> Layout:
    """Its layout, if its last dimensions are the channels and nothing else."""
    layout = tensor.placing
    if layout.factors(range(-dims, 0)) != Layout.plain(tensor.feature_map.shape).dims[1]:
        raise Unsupported("it has a linear layer or a norm that mixes pixels")
    return layout


def _linear(op: Any, a: Arguments) -> Traced:
    layout, weight = _channels_last(a["input"]), a["weight"]
    result = torch.conv2d(a["input"].plain(), weight[..., None, None], a["bias"])
    return result.arranged(layout.with_factor(-1, Factor(CHANNELS, len(weight), 1)))  # type: ignore[attr-defined]


def _convolution(op: Any, a: Arguments) -> Traced | None:
    """One that sees a single pixel, in any layout, or one that sees each patch as an image."""
    tensor, weight, layout = a["input"], a["weight"], a["input"].placing
    if tensor.ndim != 4 or layout.dims[1] != Layout.plain(tensor.feature_map.shape).dims[1]:
        return None
    sides = zip(weight.shape[2:], pair(a["dilation"]), strict=True)
    reach, gaps = [step * (side - 1) for side, step in sides], pair(a["padding"])
    if a["transposed"] or pair(a["stride"]) != (1, 1) or reach != [2 * gap for gap in gaps]:
        return None
    image, patch = tensor.plain(), tensor.shape[2:]
    if not any(gaps):
        result = op(**a | {"input": image})
    elif any(layout.shift) or layout.dims[2:] != Layout.plain((1, patch[0], patch[1])).dims[2:]:
        return None
    else:
        apart = op(**a | {"input": image.following(_spaced(image.node, "spaced", patch, gaps))})
        result = apart.following(_spaced(apart.node, "closed", patch, gaps))
    return result.arranged(layout.with_factor(1, Factor(CHANNELS, len(weight), 1)))


def _spaced(source: Node, mode: str, patch: Sequence[int], gaps: Sequence[int]) -> Node:
    """With zeros between its patches, so that a convolution sees each alone, or without them."""
    size = (
        length // side * (side + gap) - gap
        if mode == "spaced"
        else (length + gap) // (side + gap) * side
        for length, side, gap in zip(source.shape[1:], patch, gaps, strict=True)
    )
    how = {"mode": mode, "patch": tuple(patch), "gaps": tuple(gaps)}
    return source.then(Op.RESIZE, shape=(source.channels, *size), **how)


def _layer_norm(op: Any, a: Arguments) -> Any:
    layout = _channels_last(a["input"], len(a["normalized_shape"]))
    result: Tensor = a["input"].then(Op.CHANNEL_NORM, epsilon=a["eps"]).arranged(layout)
    result = result if a["weight"] is None else result * a["weight"]
    return result if a["bias"] is None else result + a["bias"]


def _instance_norm(op: Any, a: Arguments) -> Tensor | None:
    """ONNX spells a group norm as a reshape round an instance norm."""
    layout = a["input"].placing
    groups = layout.outermost(1) if layout.dims[1] else Factor(CHANNELS, 1, 1)
    if layout.dims[0] or not groups or groups.axis != CHANNELS or not a["use_input_stats"]:
        return None
    normed: Any = functional.group_norm(a["input"].plain(), groups.size, eps=a["eps"])
    result, along = normed.arranged(layout), (-1, *[1] * (len(layout.dims) - 2))
    result = result if a["weight"] is None else result * a["weight"].view(along)
    return result if a["bias"] is None else result + a["bias"].view(along)


def _resized(tensor: Traced, dim: int, before: int, after: int, fill: float = 0.0) -> Traced | None:
    """Padded along one dimension, or cropped where the numbers are negative."""
    layout, size = tensor.placing, tensor.shape[dim] + before + after
    if not (before or after):
        return tensor
    if size < 1:
        return None
    is_cropped = before <= 0 and after <= 0
    if not (factor := layout.outermost(dim)):
        return _inner_channels(tensor, dim, -before, size) if is_cropped else None
    if layout.shift[factor.axis]:
        return _rolled_part(tensor, dim, factor, -before, size) if is_cropped else None
    image: Any = tensor.plain()
    if factor.axis != CHANNELS:
        sides = [0, 0] * (factor.axis == ROWS) + [before * factor.stride, after * factor.stride]
        image = functional.pad(image, sides, value=fill)
    elif is_cropped:
        image = arithmetic.channels(image, -before * factor.stride, size * factor.stride)
    else:
        return None
    return image.arranged(layout.with_factor(dim, factor._replace(size=size)))


def _inner_channels(tensor: Traced, dim: int, start: int, size: int) -> Traced | None:
    """The same run from each of several blocks of channels, such as half of every head."""
    layout, image = tensor.placing, tensor.plain()
    if [factor.axis for factor in layout.dims[dim]] != [CHANNELS]:
        return None
    ((_, whole, stride),) = layout.dims[dim]
    firsts = range(start * stride, image.shape[1], whole * stride)
    joined: Any = torch.cat([image[:, first : first + size * stride] for first in firsts], 1)

    def closer(factor: Factor) -> Factor:
        is_outer = factor.axis == CHANNELS and factor.stride > stride
        return factor._replace(stride=factor.stride // whole * size) if is_outer else factor

    layout = replace(layout, dims=tuple(tuple(map(closer, each)) for each in layout.dims))
    return joined.arranged(layout.with_factor(dim, Factor(CHANNELS, size, stride)))


def _rolled_part(tensor: Traced, dim: int, factor: Factor, start: int, size: int) -> Traced | None:
    """A run of a rolled axis, unless it wraps round."""
    shift = list(tensor.placing.shift)
    start, shift[factor.axis] = (start + shift[factor.axis]) % factor.size, 0
    if factor.stride > 1 or start + size > factor.size:
        return None
    unrolled = tensor.arranged(replace(tensor.placing, shift=(shift[0], shift[1], shift[2])))
    return _resized(unrolled, dim, -start, start + size - factor.size)


def _slice(op: Any, a: Arguments) -> Traced | None:
    (start, end), length = slice_bounds(a), a["self"].shape[a["dim"]]
    return _resized(a["self"], a["dim"], -start, end - length) if a["step"] == 1 else None


def _select(op: Any, a: Arguments) -> Tensor:
    index = a["index"] % a["self"].shape[a["dim"]]
    return torch.ops.aten.slice(a["self"], a["dim"], index, index + 1).squeeze(a["dim"])


def _pad(op: Any, a: Arguments) -> Traced | None:
    tensor, sides = a["self"], a["pad"]
    for index in range(0, len(sides), 2):
        tensor = _resized(tensor, -1 - index // 2, sides[index], sides[index + 1], a["value"])
        if tensor is None:
            break
    return tensor


def _concatenation(op: Any, a: Arguments) -> Traced | None:
    parts, dim = a["tensors"], a["dim"]
    if not all(map(is_feature_map, parts)):
        return None
    factors = [part.placing.outermost(dim) for part in parts]
    if not all(factor and factor[::2] == (CHANNELS, factors[0].stride) for factor in factors):
        return None
    whole = factors[0]._replace(size=sum(factor.size for factor in factors))
    layouts = [part.placing.with_factor(dim, whole) for part in parts]
    joined: Any = torch.cat([part.plain() for part in parts], 1) if all_equal(layouts) else None
    return joined if joined is None else joined.arranged(layouts.pop())


def _rolled_by_hand(op: Any, a: Arguments) -> Tensor | None:
    """ONNX spells a roll as a tensor's end and then its start."""
    parts, dim = a["tensors"], a["dim"]
    if len(parts) != 2 or not all(is_feature_map(p) and p.node.op is Op.PAD for p in parts):
        return None
    crops, factor = [part.node for part in parts], parts[0].placing.outermost(dim)
    if not factor or factor.axis == CHANNELS or factor.stride > 1:
        return None
    (source,), size = crops[0].inputs, crops[0].shape[factor.axis]
    length = source.shape[factor.axis]
    layouts = [part.placing.with_factor(dim, factor._replace(size=length)) for part in parts]
    if crops[1].inputs != (source,) or not all_equal(layouts):
        return None
    # The second form rolls back what was rolled before.
    for shift, cuts in (
        (size, [(size - length, 0), (0, -size)]),
        (0, [(0, size - length), (-size, 0)]),
    ):
        sides = [(0, 0, *cut) if factor.axis == ROWS else (*cut, 0, 0) for cut in cuts]
        if [crop["sides"] for crop in crops] == sides:
            return Traced(source, parts[0].example, layouts.pop()).roll(shift, dim)
    return None


def _covers(factors: Factors, layout: Layout, *axes: int) -> bool:
    """Whether they are the whole of these axes, and nothing else."""
    extents = (layout.extent(axis) if axis in axes else 1 for axis in (CHANNELS, ROWS, COLUMNS))
    return all(size_of(on_axis(factors, axis)) == size for axis, size in enumerate(extents))


def _reduction(op: Any, a: Arguments) -> Tensor | None:
    tensor, dims = a["self"], a.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(tensor.ndim)
    dims = sorted(dim % tensor.ndim for dim in dims)
    layout, keeps = tensor.placing, a.get("keepdim")
    reduced = layout.factors(dims)
    shape = [1 if d in dims else n for d, n in enumerate(tensor.shape) if keeps or d not in dims]
    if "dim" not in a:
        return op(**a | {"self": tensor.plain()})

    def on_image(*axes: int) -> Any:
        return op(**a | {"self": tensor.plain(), "dim": list(axes), "keepdim": True})

    if _covers(reduced, layout, CHANNELS):
        return on_image(1).arranged(layout.without_channels().reshaped(shape))
    if a.get("ord", a.get("p")) == 2 and keeps:
        return scores.norms_of(tensor, dims)
    if _covers(reduced, layout, CHANNELS, ROWS, COLUMNS):
        return on_image(1, 2, 3).reshape(shape)
    if _covers(reduced, layout, ROWS, COLUMNS):
        others = layout.factors(dim for dim in range(tensor.ndim) if dim not in dims)
        return _in_order(on_image(2, 3), offsets(others, CHANNELS).tolist()).reshape(shape)
    return _sum_of_branches(op, a, dims) if len(dims) == 1 else None


def _sum_of_branches(op: Any, a: Arguments, dims: list[int]) -> Tensor | None:
    """A sum or a mean over a few runs of channels, as in a selective kernel."""
    tensor, name, factor = a["self"], op.overloadpacket.__name__, a["self"].placing.outermost(*dims)
    if name not in {"sum", "mean"} or a.get("dtype") or not tensor.is_floating_point():
        return None
    if not factor or factor.axis != CHANNELS or factor.size > _MOST_BRANCHES:
        return None
    first, *others = tensor.split(1, *dims)
    total: Tensor = sum(others, first)
    total = total if name == "sum" else total / factor.size
    return total if a.get("keepdim") else total.squeeze(*dims)


_RESHAPES = ["view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"]

REARRANGING: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(["matmul", "bmm", "mm"], _product),
    "permute": lambda _, a: a["self"].arranged(a["self"].placing.permuted(a["dims"])),
    "transpose": _transpose,
    "expand": _expand,
    "clone": lambda _, a: a["self"].arranged(a["self"].placing),
    "scaled_dot_product_attention": scores.fused,
}
"""For whatever has a layout: feature maps, scores and norms."""

ANY_FEATURE_MAP: dict[str, Rule] = {
    "roll": _roll,
    "cat": _rolled_by_hand,
    "select": _select,
    "unbind": lambda _, a: [
        a["self"].select(a["dim"], index) for index in range(a["self"].shape[a["dim"]])
    ],
    "linear": _linear,
    "addmm": lambda _, a: a["mat1"] @ a["mat2"] * a["alpha"] + a["self"] * a["beta"],
    "layer_norm": _layer_norm,
}

ON_VIEWS: dict[str, Rule] = {
    **dict.fromkeys(["mean", "sum", "var", "std", "linalg_vector_norm", "norm"], _reduction),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["softmax", "_softmax"], scores.softmax_over_pixels),
    "instance_norm": _instance_norm,
    "slice": _slice,
    "constant_pad_nd": _pad,
    "cat": _concatenation,
}
