"""Rules for the operators that look at a whole feature map: norms, global pooling, means."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import arithmetic
from .nodes import Constant, FeatureMap, Moments, Opaque, Summary, derived
from .pixelwise import Affine, Coefficients
from .traced import Arguments, Traced

Statistics = tuple[Tensor, Tensor]
_Column = NDArray[np.float64]


def group_norm(op: Any, a: Arguments) -> Traced:
    return _normalised(a, Moments(a["input"].feature_map), a["num_groups"])


def instance_norm(op: Any, a: Arguments) -> Traced:
    return _per_channel(a, from_image=a["use_input_stats"])


def batch_norm(op: Any, a: Arguments) -> Traced:
    return _per_channel(a, from_image=a["training"])


def global_average(op: Any, a: Arguments) -> Traced:
    if list(a["output_size"]) != [1, 1]:
        raise Opaque("it pools the image to a fixed grid")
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
    groups = 1 if 1 in dims else channels
    count = height * width * channels // groups
    example = image.example.sum(dims, keepdim=a.get("keepdim", False))

    def reduce(statistics: Statistics) -> Tensor:
        mean, variance = _grouped(statistics, groups)
        if name in {"mean", "sum"}:
            result = mean if name == "mean" else mean * count
        else:
            result = variance * (count / max(count - correction, 1e-30))
            result = result if name == "var" else np.sqrt(result)
        return torch.from_numpy(result.reshape(example.shape)).to(example)

    # A norm that is written out by hand then takes one pass over the image, like a built-in one.
    root = arithmetic.square_root_of(image.feature_map) if name in {"mean", "sum"} else None
    if root:
        statistics = derived(lambda of: (of[0].square() + of[1], of[1]), _statistics(root))
    else:
        statistics = _statistics(image.feature_map)
    return Traced(derived(reduce, statistics), example)


def _statistics(feature_map: FeatureMap) -> Summary:
    def scaled(statistics: Statistics, coefficients: Coefficients) -> Statistics:
        scale, shift = (vector.double() for vector in coefficients)
        return statistics[0] * scale + shift, statistics[1] * scale.square()

    if isinstance(feature_map, Affine):
        return derived(scaled, Moments(feature_map.inputs[0]), feature_map.summaries[0])
    return Moments(feature_map)


def _per_channel(a: Arguments, from_image: bool) -> Traced:
    source: Summary = Moments(a["input"].feature_map)
    if not from_image:
        running = (_in_fp64(a["running_mean"]), _in_fp64(a["running_var"]))
        source = Constant(running)
    return _normalised(a, source, groups=a["input"].shape[1])


def _normalised(a: Arguments, source: Summary, groups: int) -> Traced:
    image, epsilon = a["input"], a["eps"]
    channels = image.shape[1]
    weight = torch.ones(channels) if a["weight"] is None else _in_fp64(a["weight"])
    bias = torch.zeros(channels) if a["bias"] is None else _in_fp64(a["bias"])
    gains, offsets = (vector.numpy().reshape(groups, -1) for vector in (weight, bias))

    def scale_and_shift(statistics: Statistics) -> Statistics:
        mean, variance = _grouped(statistics, groups)
        scale = gains / np.sqrt(variance + epsilon)
        both = np.array([scale, offsets - mean * scale], np.float32).reshape(2, -1)
        return torch.from_numpy(both[0]), torch.from_numpy(both[1])

    return arithmetic.affine(image, derived(scale_and_shift, source))


def _grouped(statistics: Statistics, groups: int) -> tuple[_Column, _Column]:
    """Each group's mean and variance. Between two kernels, numpy is far quicker than torch."""
    means, variances = (value.numpy().reshape(groups, -1) for value in statistics)
    if (size := means.shape[1]) == 1:
        return means, variances
    mean = means.sum(1, keepdims=True) / size
    return mean, (variances + (means - mean) ** 2).sum(1, keepdims=True) / size


def _in_fp64(parameter: Tensor) -> Tensor:
    if isinstance(parameter, Traced):
        raise Opaque("it computes a norm's weights from the image")
    return parameter.detach().cpu().double()
