"""Rules for the operators that look at a whole feature map: norms, global pooling, means."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..graph import Node, Op, Unsupported
from ..values import affine, constant, derived, moments_of
from . import arithmetic
from .traced import Arguments, Traced


def group_norm(op: Any, a: Arguments) -> Traced:
    return _normalised(a, moments_of(a["input"].feature_map), a["num_groups"])


def instance_norm(op: Any, a: Arguments) -> Traced:
    return _per_channel(a, from_image=a["use_input_stats"])


def batch_norm(op: Any, a: Arguments) -> Traced:
    return _per_channel(a, from_image=a["training"])


def global_average(op: Any, a: Arguments) -> Traced:
    if list(a["output_size"]) != [1, 1]:
        raise Unsupported("it pools the image to a fixed grid")
    return a["self"].mean((2, 3), keepdim=True)


def reduction(op: Any, a: Arguments) -> Tensor | None:
    """mean, sum, var or std over the height and width, over the channels, or over all three."""
    image, name = a["self"], op.overloadpacket.__name__
    dims = a.get("dim") or range(4)
    dims = sorted({dim % 4 for dim in ([dims] if isinstance(dims, int) else dims)})
    correction = a.get("correction", a.get("unbiased"))
    correction = 1 if correction is None else correction
    if dims == [1] and image.feature_map.fp32 and not a.get("dtype"):
        result = arithmetic.channel_reduction(image, name, correction)
        return result if a.get("keepdim") else result.squeeze(1)
    if dims[-2:] != [2, 3]:
        return None
    channels, height, width = image.feature_map.shape
    count = constant(height * width * (channels if 1 in dims else 1))
    like = image.example.sum(dims, keepdim=a.get("keepdim", False))
    # A norm that is written out by hand then takes one pass over the image, like a built-in one.
    root = arithmetic.square_root_of(image.feature_map) if name in {"mean", "sum"} else None
    moments = _moments(root or image.feature_map)
    moments = moments.then(Op.SQUARED_MOMENTS) if root else moments
    how = {"name": name, "correction": correction, "like": like}
    return Traced(derived(Op.REDUCE, like.shape, like.dtype, moments, count, **how), like)


def _moments(node: Node) -> Node:
    if node.op is Op.AFFINE:
        return moments_of(node.inputs[0]).then(Op.SCALED_MOMENTS, node.inputs[1])
    return moments_of(node)


def _per_channel(a: Arguments, from_image: bool) -> Traced:
    moments = moments_of(a["input"].feature_map)
    if not from_image:
        moments = constant(torch.stack([_in_fp64(a["running_mean"]), _in_fp64(a["running_var"])]))
    return _normalised(a, moments, groups=a["input"].shape[1])


def _normalised(a: Arguments, moments: Node, groups: int) -> Traced:
    image, channels = a["input"], a["input"].shape[1]
    weight = torch.ones(channels) if a["weight"] is None else _in_fp64(a["weight"])
    bias = torch.zeros(channels) if a["bias"] is None else _in_fp64(a["bias"])
    gains, offsets = (vector.numpy().reshape(groups, -1) for vector in (weight, bias))
    how = {"gains": gains, "offsets": offsets, "epsilon": a["eps"]}
    coefficients = derived(Op.NORM, moments.shape, torch.float32, moments, **how)
    return image.following(affine(image.feature_map, coefficients))


def _in_fp64(parameter: Tensor) -> Tensor:
    if isinstance(parameter, Traced):
        raise Unsupported("it computes a norm's weights from the image")
    return parameter.detach().cpu().double()
