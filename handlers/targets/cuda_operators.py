"""Stand-ins for the operators that torch runs badly on a CUDA GPU.

They are swapped in below Python, so classes, TorchScript, .pt2 and translations all get them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..compiler.layers import pair
from ..compiler.tracer.trace import by_name
from ..compiler.tracer.traced import Arguments
from ..devices.dispatch import LightDispatchMode

_ATEN = torch.ops.aten


class CudaOperators(LightDispatchMode):
    """Needs inference mode, in which torch passes norms on whole."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _STAND_INS[op](by_name(op, args, kwargs)) if op in _STAND_INS else None
        return op(*args, **kwargs) if result is None else result


def operators_for(device: torch.device) -> AbstractContextManager[object]:
    return CudaOperators() if device.type == "cuda" else nullcontext()


def _group_norm(a: Arguments) -> Tensor:
    return _normalised(a, a["num_groups"])


def _instance_norm(a: Arguments) -> Tensor | None:
    return _normalised(a, a["input"].shape[1]) if a["use_input_stats"] else None


def _normalised(a: Arguments, groups: int) -> Tensor:
    """torch gives each group one block of threads, which leaves most of the GPU idle."""
    features, weight, bias = a["input"], a["weight"], a["bias"]
    grouped = features.unflatten(1, (groups, -1))
    # The deviation, because a variance overflows fp16 far sooner.
    statistics = torch.std_mean(grouped, tuple(range(2, grouped.ndim)), correction=0)
    deviation, mean = (
        value.float()[..., None].expand(-1, -1, grouped.shape[2]).flatten(1) for value in statistics
    )
    scale = (deviation.square() + a["eps"]).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (*scale.shape, *[1] * (features.ndim - 2))
    # Both stay in fp32: in a flat picture they are large, and all but cancel.
    result = torch.empty_like(features)
    return torch.addcmul(shift.view(shape), features, scale.view(shape), out=result)


def _depthwise(a: Arguments) -> Tensor | None:
    """torch's own kernel, because cuDNN compiles one for each new size, which is slow."""
    features, weight, padding = a["input"], a["weight"], a["padding"]
    is_depthwise = features.ndim == weight.ndim == 4 and 1 < a["groups"] == features.shape[1]
    if not (is_depthwise and features.is_cuda) or a.get("transposed"):
        return None
    kernel, stride, dilation = weight.shape[2:], pair(a["stride"]), pair(a["dilation"])
    if isinstance(padding, str):
        if padding != "same" or not all(side % 2 for side in kernel):
            return None
        padding = [side // 2 * gap for side, gap in zip(kernel, dilation, strict=True)]
    window = kernel, a["bias"], stride, pair(padding), dilation
    return _ATEN._conv_depthwise2d(features.contiguous(), weight.contiguous(), *window)


_STAND_INS: dict[Any, Callable[[Arguments], Tensor | None]] = {
    _ATEN.group_norm.default: _group_norm,
    _ATEN.instance_norm.default: _instance_norm,
    _ATEN.conv2d.default: _depthwise,
    _ATEN.conv2d.padding: _depthwise,
    _ATEN._convolution.default: _depthwise,  # as a trace records it
}
