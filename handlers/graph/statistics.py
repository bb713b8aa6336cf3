"""Rules for the operators that look at a whole feature map: norms, global pooling, means."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .nodes import Derived, Moments, Opaque, Summary
from .pixelwise import Affine
from .traced import Traced

Arguments = dict[str, Any]
Statistics = tuple[Tensor, Tensor]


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


def reduction(op: Any, a: Arguments) -> Traced | None:
    """mean, sum, var or std over the height and width, and maybe the channels too."""
    image, name = a["self"], op.overloadpacket.__name__
    dims = a.get("dim") or range(4)
    dims = sorted({dim % 4 for dim in ([dims] if isinstance(dims, int) else dims)})
    if dims[-2:] != [2, 3]:
        return None
    channels, height, width = image.feature_map.shape
    groups = 1 if 1 in dims else channels
    count = height * width * channels // groups
    correction = a.get("correction", a.get("unbiased"))
    correction = 1 if correction is None else correction
    example = image.example.sum(dims, keepdim=a.get("keepdim", False))

    def reduce(statistics: Statistics) -> Tensor:
        mean, variance = _grouped(statistics, groups)
        variance = variance * count / max(count - correction, 1e-30)
        result = {"mean": mean, "sum": mean * count, "var": variance, "std": variance.sqrt()}[name]
        return result.to(example).view(example.shape)

    return Traced(Derived(reduce, summaries=[Moments(image.feature_map)]), example)


def _per_channel(a: Arguments, from_image: bool) -> Traced:
    source: Summary = Moments(a["input"].feature_map)
    if not from_image:
        running = (_in_fp64(a["running_mean"]), _in_fp64(a["running_var"]))
        source = Derived(lambda: running)
    return _normalised(a, source, groups=a["input"].shape[1])


def _normalised(a: Arguments, source: Summary, groups: int) -> Traced:
    image, epsilon = a["input"], a["eps"]
    channels = image.shape[1]
    weight = torch.ones(channels) if a["weight"] is None else _in_fp64(a["weight"])
    bias = torch.zeros(channels) if a["bias"] is None else _in_fp64(a["bias"])

    def scale_and_shift(statistics: Statistics) -> Statistics:
        mean, variance = (
            value.repeat_interleave(channels // groups) for value in _grouped(statistics, groups)
        )
        scale = weight * (variance + epsilon).rsqrt()
        return scale.float(), (bias - mean * scale).float()

    summary = Derived(scale_and_shift, summaries=[source])
    return image.following(
        Affine([image.feature_map], image.feature_map.shape, summaries=[summary])
    )


def _grouped(statistics: Statistics, groups: int) -> Statistics:
    means, variances = (value.view(groups, -1) for value in statistics)
    mean = means.mean(1, keepdim=True)
    return mean[:, 0], (variances + (means - mean).square()).mean(1)


def _in_fp64(parameter: Tensor) -> Tensor:
    if isinstance(parameter, Traced):
        raise Opaque("it computes a norm's weights from the image")
    return parameter.cpu().double()
