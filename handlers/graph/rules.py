"""Which node each of torch's operators becomes. A rule returns None for a form it leaves alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import arithmetic, dynamic, statistics
from .filters import Conv, MaxPool, Pool, TransposedConv, pair
from .geometry import Pad, Resize, Shuffle, Taps, Unshuffle, interpolation_taps
from .nodes import Opaque
from .traced import Arguments, Traced, is_feature_map


def _convolution(op: Any, a: Arguments) -> Traced:
    image, weight, bias = a["input"], a["weight"], a["bias"]
    if isinstance(weight, Traced) or isinstance(bias, Traced):
        raise Opaque("it computes a convolution's weights from the image")
    stride, padding, dilation = (pair(a[key]) for key in ("stride", "padding", "dilation"))
    reach = [dilation[i] * (weight.shape[2 + i] - 1) + 1 for i in (0, 1)]
    size, common = image.shape[2:], (weight, bias, stride, padding, dilation, a["groups"])
    if a["transposed"]:
        extra = pair(a["output_padding"])
        new = [(size[i] - 1) * stride[i] - 2 * padding[i] + reach[i] + extra[i] for i in (0, 1)]
        shape = (weight.shape[1] * a["groups"], new[0], new[1])
        return image.following(TransposedConv([image.feature_map], shape, *common, extra))
    new = [(size[i] + 2 * padding[i] - reach[i]) // stride[i] + 1 for i in (0, 1)]
    if min(new) < 1 or weight.shape[1] * a["groups"] != image.shape[1]:
        raise Opaque("a convolution does not fit its input")
    return image.following(Conv([image.feature_map], (len(weight), new[0], new[1]), *common))


def _pool(op: Any, a: Arguments) -> Traced:
    image, options = a["self"], {key: value for key, value in a.items() if key != "self"}
    kernel, dilation = pair(a["kernel_size"]), pair(a.get("dilation", 1))
    reach = [dilation[i] * (kernel[i] - 1) + 1 for i in (0, 1)]
    channels, height, width = image.feature_map.shape

    def pool(band: Tensor) -> Tensor:
        return op(band, **options)

    tall, wide = pool(torch.ones(1, 1, height, reach[1])), pool(torch.ones(1, 1, reach[0], width))
    shape = (channels, tall.shape[2], wide.shape[3])
    stride, padding = pair(a["stride"] or kernel)[0], pair(a["padding"])[0]
    return image.following(Pool([image.feature_map], shape, pool, stride, padding, reach[0]))


def _max_pool(op: Any, a: Arguments) -> Traced:
    image, pool = a["self"], _pool(op, a)
    if pair(a["dilation"]) != (1, 1):
        return pool
    kernel, padding = pair(a["kernel_size"]), pair(a["padding"])
    stride = pair(a["stride"] or kernel)
    firsts = (np.arange(pool.shape[2 + i]) * stride[i] - padding[i] for i in (0, 1))
    rows, columns = (
        np.stack([first, first + kernel[i]], 1).clip(0, image.shape[2 + i])
        for i, first in enumerate(firsts)
    )

    def narrow(band: Tensor) -> Tensor:
        return op(band, (1, kernel[1]), (1, stride[1]), (0, padding[1]), 1, a["ceil_mode"])

    return image.following(MaxPool([image.feature_map], pool.node.shape, rows, columns, narrow))


def _adaptive_max_pool(op: Any, a: Arguments) -> tuple[Traced, Tensor] | None:
    image, size = a["self"], pair(a["output_size"])
    if min(size) < 1:
        return None
    edges = (np.arange(size[i] + 1) * image.shape[2 + i] for i in (0, 1))
    rows, columns = (
        np.stack([edge[:-1] // size[i], -(-edge[1:] // size[i])], 1) for i, edge in enumerate(edges)
    )

    def narrow(band: Tensor) -> Tensor:
        return op(band, (band.shape[2], size[1]))[0]

    pool = MaxPool([image.feature_map], (image.shape[1], *size), rows, columns, narrow)
    return image.following(pool), torch.empty(0)  # a network that reads the indices is opaque


def _padded(image: Traced, mode: str, sides: list[int], fill: float = 0.0) -> Traced:
    left, right, top, bottom, *further = [*map(int, sides), 0, 0, 0, 0]
    channels, height, width = image.feature_map.shape
    if any(further) or (mode != "constant" and min(sides) < 0):
        raise Opaque("it pads other dimensions than height and width")
    if mode == "reflect" and (max(top, bottom) >= height or max(left, right) >= width):
        raise Opaque("it reflects more rows than there are")
    if not any(sides):
        return image.plain()
    shape = (channels, height + top + bottom, width + left + right)
    return image.following(Pad([image.feature_map], shape, mode, (left, right, top, bottom), fill))


def _slice(op: Any, a: Arguments) -> Traced | None:
    image, dim = a["self"], a["dim"] % 4
    start, end, step = slice(a["start"], a["end"], a["step"]).indices(image.shape[dim])
    if dim == 0 or step != 1 or start >= end:
        return None
    if dim == 1:
        return arithmetic.channels(image, start, end - start)
    cut = [-start, end - image.shape[dim]]
    return _padded(image, "constant", [0, 0, *cut] if dim == 2 else cut)


def _split(op: Any, a: Arguments) -> list[Tensor]:
    image, dim, sizes = a["self"], a["dim"], a.get("split_sizes") or a["split_size"]
    length = image.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    ends = np.cumsum(sizes).tolist()
    return [torch.ops.aten.slice(image, dim, e - n, e) for n, e in zip(sizes, ends, strict=True)]


def _resize(op: Any, a: Arguments) -> Traced:
    image, packet = a["self" if "self" in a else "input"], op.overloadpacket
    channels, *size = image.feature_map.shape
    factors = a.get("scale_factors") or [a.get("scales_h"), a.get("scales_w")]
    new = list(a["output_size"] or [int(size[i] * factors[i]) for i in (0, 1)])
    aligned = [a["align_corners"]] if "align_corners" in a else []

    def taps(axis: int) -> Taps:
        if aligned:
            mode = "bilinear" if "bilinear" in packet.__name__ else "bicubic"
            return interpolation_taps(mode, size[axis], new[axis], aligned[0], factors[axis])
        ramp = torch.arange(size[axis], dtype=torch.float32).view(1, 1, -1, 1)
        picked = packet.default(ramp, [new[axis], 1], factors[axis], None)
        return Taps(picked.view(-1, 1).long().numpy(), np.ones((new[axis], 1), np.float32))

    def stretch(band: Tensor) -> Tensor:
        return packet.default(band, [band.shape[2], new[1]], *aligned, None, factors[1])

    shape = (channels, new[0], new[1])
    return image.following(Resize([image.feature_map], shape, taps(0), taps(1), stretch))


def _shuffle(op: Any, a: Arguments) -> Traced:
    image, factor = a["self"], a["upscale_factor"]
    channels, height, width = image.feature_map.shape
    shape = (channels // factor**2, height * factor, width * factor)
    return image.following(Shuffle([image.feature_map], shape, factor))


def _unshuffle(op: Any, a: Arguments) -> Traced:
    image, factor = a["self"], a["downscale_factor"]
    channels, height, width = image.feature_map.shape
    shape = (channels * factor**2, height // factor, width // factor)
    return image.following(Unshuffle([image.feature_map], shape, factor))


def _dropout(op: Any, a: Arguments) -> Traced:
    if a["train"] and a["p"]:
        raise Opaque("it applies dropout at inference")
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


IN_ANY_LAYOUT: dict[str, arithmetic.Rule] = {
    "split": _split,
    "split_with_sizes": _split,
    "dropout": _dropout,
    "feature_dropout": _dropout,
    "to": _convert,
}

RULES: dict[str, arithmetic.Rule] = {
    "convolution": _convolution,
    "_convolution": _convolution,
    "im2col": dynamic.unfold,
    "max_pool2d": _max_pool,
    "avg_pool2d": _pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "constant_pad_nd": lambda _, a: _padded(a["self"], "constant", a["pad"], a["value"]),
    "reflection_pad2d": lambda _, a: _padded(a["self"], "reflect", a["padding"]),
    "replication_pad2d": lambda _, a: _padded(a["self"], "replicate", a["padding"]),
    "slice": _slice,
    "upsample_nearest2d": _resize,
    "_upsample_nearest_exact2d": _resize,
    "upsample_bilinear2d": _resize,
    "upsample_bicubic2d": _resize,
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
