"""Which node each of torch's operators becomes. A rule returns None for a form it leaves alone."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..graph import Op, Unsupported
from ..layers import convolved, padded, pair, reach
from ..symbols import pinned
from ..values import TorchCall
from . import arithmetic, dynamic, statistics
from .traced import Arguments, Rule, Traced, is_feature_map, slice_bounds

RESIZE_MODES = {
    "upsample_nearest2d": "nearest",
    "_upsample_nearest_exact2d": "nearest-exact",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}


def _numbers(value: Any) -> tuple[int, int]:
    first, second = map(pinned, pair(value))
    return first, second


def _convolution(op: Any, a: Arguments) -> Traced:
    image, weight, bias, groups = a["input"], a["weight"], a["bias"], a["groups"]
    if isinstance(weight, Traced) or isinstance(bias, Traced):
        raise Unsupported("it computes a convolution's weights from the image")
    window = {key: _numbers(a[key]) for key in ("stride", "padding", "dilation")}
    if not a["transposed"]:
        return image.following(convolved(image.feature_map, weight, bias, **window, groups=groups))
    stride, padding, dilation = window.values()
    extra, under = _numbers(a["output_padding"]), reach(weight.shape[2:], dilation)
    size = (
        (image.shape[2 + i] - 1) * stride[i] + (under[i] + extra[i] - 2 * padding[i])
        for i in (0, 1)
    )
    layer = window | {"weight": weight, "bias": bias, "groups": groups, "output_padding": extra}
    return image.then(Op.CONV_TRANSPOSE, shape=(weight.shape[1] * groups, *size), **layer)


def _pool(op: Any, a: Arguments) -> Traced:
    image, options = a["self"], {key: value for key, value in a.items() if key != "self"}
    kernel, padding, dilation = pair(a["kernel_size"]), pair(a["padding"]), a.get("dilation", 1)
    stride, under, size = pair(a["stride"] or kernel), reach(kernel, pair(dilation)), []
    for i, length in enumerate(image.shape[2:]):
        room = length + 2 * padding[i] - under[i] + (stride[i] - 1) * a["ceil_mode"]
        is_outside = a["ceil_mode"] and room // stride[i] * stride[i] >= length + padding[i]
        size.append(room // stride[i] + (not is_outside))
        if size[i] < 1:
            raise Unsupported("a pooling does not fit its input")
    shape = image.shape[1], *size
    if op.overloadpacket.__name__ == "max_pool2d" and pair(dilation) == (1, 1):
        window = {"kernel": kernel, "stride": stride, "padding": padding}
        return image.then(Op.MAX_POOL, shape=shape, ceil_mode=a["ceil_mode"], **window)
    call, _ = TorchCall.of(op, image.feature_map, **options)
    rows = {"stride": stride[0], "padding": padding[0], "reach": under[0]}
    return image.then(Op.POOL, shape=shape, call=call, **rows)


def adaptive_max_pool(op: Any, a: Arguments) -> tuple[Traced, Tensor] | None:
    image, size = a["self"], pair(a["output_size"])
    if size[0] < 1 or size[1] < 1:
        return None
    # A network that reads the indices cannot be followed.
    return image.then(Op.MAX_POOL, shape=(image.shape[1], *size)), torch.empty(0)


def _padded(image: Traced, mode: str, sides: list[int], fill: float = 0.0) -> Traced:
    left, right, top, bottom, *further = [*sides, 0, 0, 0, 0]
    _, height, width = image.feature_map.shape
    if any(further) or (mode != "constant" and any(side < 0 for side in sides)):
        raise Unsupported("it pads other dimensions than height and width")
    if mode == "reflect" and not (top < height > bottom and left < width > right):
        raise Unsupported("it reflects more rows than there are")
    return image.following(padded(image.node, (left, right, top, bottom), mode, pinned(fill)))


def _slice(op: Any, a: Arguments) -> Traced | None:
    image, dim, (start, end) = a["self"], a["dim"] % 4, slice_bounds(a)
    if dim == 0 or a["step"] != 1 or start >= end:
        return None
    if dim == 1:
        return arithmetic.channels(image, start, end - start)
    cut = [-start, end - image.shape[dim]]
    return _padded(image, "constant", [0, 0, *cut] if dim == 2 else cut)


def _split(op: Any, a: Arguments) -> list[Tensor]:
    image, dim, sizes = a["self"], a["dim"], a.get("split_sizes") or a["split_size"]
    if not isinstance(sizes, list | tuple):
        length, size = pinned(image.shape[dim]), pinned(sizes)
        sizes = [min(size, length - start) for start in range(0, length, size)]
    ends = accumulate(sizes)
    return [torch.ops.aten.slice(image, dim, e - n, e) for n, e in zip(sizes, ends, strict=True)]


def _resize(op: Any, a: Arguments) -> Traced:
    image, mode = a["self" if "self" in a else "input"], RESIZE_MODES[op.overloadpacket.__name__]
    factors = tuple(map(pinned, a.get("scale_factors") or [a.get("scales_h"), a.get("scales_w")]))
    size = a["output_size"] or [
        side * int(factor) if factor.is_integer() else torch.sym_int(side * factor)
        for side, factor in zip(image.shape[2:], factors, strict=True)
    ]
    if size[0] < 1 or size[1] < 1:
        raise Unsupported("it resizes the image to nothing")
    how = {"mode": mode, "align_corners": a.get("align_corners"), "factors": factors}
    return image.then(Op.RESIZE, shape=(image.shape[1], *size), **how)


def _shuffle(op: Any, a: Arguments) -> Traced:
    (channels, height, width), factor = a["self"].feature_map.shape, a["upscale_factor"]
    shape = (channels // factor**2, height * factor, width * factor)
    return a["self"].then(Op.SHUFFLE, shape=shape, factor=factor)


def _unshuffle(op: Any, a: Arguments) -> Traced:
    (channels, height, width), factor = a["self"].feature_map.shape, a["downscale_factor"]
    if height % factor or width % factor:
        raise Unsupported("a pixel unshuffle does not fit its input")
    shape = (channels * factor**2, height // factor, width // factor)
    return a["self"].then(Op.UNSHUFFLE, shape=shape, factor=factor)


def _dropout(op: Any, a: Arguments) -> Traced:
    if a["train"] and a["p"]:
        raise Unsupported("it applies dropout at inference")
    return a["input"]


def _convert(op: Any, a: Arguments) -> Traced | None:
    image = a["self"]
    if (
        not isinstance(image, Traced)
        or a.get("copy")
        or any(map(is_feature_map, list(a.values())[1:]))
    ):
        return None
    converted = op(image.example, **{key: value for key, value in a.items() if key != "self"})
    unchanged = (converted.dtype, converted.device) == (image.dtype, image.device)
    return image if unchanged else None


IN_ANY_LAYOUT: dict[str, Rule] = {
    "split": _split,
    "split_with_sizes": _split,
    "dropout": _dropout,
    "feature_dropout": _dropout,
    "to": _convert,
}

RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "_convolution": _convolution,
    "im2col": dynamic.unfold,
    "max_pool2d": _pool,
    "avg_pool2d": _pool,
    "adaptive_max_pool2d": adaptive_max_pool,
    "constant_pad_nd": lambda _, a: _padded(a["self"], "constant", a["pad"], a["value"]),
    "reflection_pad2d": lambda _, a: _padded(a["self"], "reflect", a["padding"]),
    "replication_pad2d": lambda _, a: _padded(a["self"], "replicate", a["padding"]),
    "slice": _slice,
    **dict.fromkeys(RESIZE_MODES, _resize),
    "pixel_shuffle": _shuffle,
    "pixel_unshuffle": _unshuffle,
    "group_norm": statistics.group_norm,
    "instance_norm": statistics.instance_norm,
    "batch_norm": statistics.batch_norm,
    "adaptive_avg_pool2d": statistics.global_average,
    "mean": statistics.reduction,
    "sum": statistics.reduction,
    "var": statistics.reduction,
    "std": statistics.reduction,
}
