"""GroupNorm and InstanceNorm as one reduction and one multiply-add.

torch's CUDA kernels give each group one thread block, so a single image with one group uses a
sliver of the GPU, and they convert channels-last features back and forth.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn


class WideNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm | nn.InstanceNorm2d) -> None:
        super().__init__()
        self.groups = norm.num_groups if isinstance(norm, nn.GroupNorm) else None
        self.weight, self.bias, self.epsilon = norm.weight, norm.bias, norm.eps

    def forward(self, features: Tensor) -> Tensor:
        channels = features.shape[1]
        groups = self.groups or channels
        grouped = features.unflatten(1, (groups, -1))
        # The deviation, because a variance overflows fp16 far sooner.
        statistics = torch.std_mean(grouped, tuple(range(2, grouped.ndim)), correction=0)
        deviation, mean = (
            value.float()[..., None].expand(-1, -1, channels // groups).flatten(1)
            for value in statistics
        )
        scale = (deviation.square() + self.epsilon).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        shape = (*scale.shape, *[1] * (features.ndim - 2))
        scale, shift = (value.to(features.dtype).view(shape) for value in (scale, shift))
        return torch.addcmul(shift, features, scale, out=torch.empty_like(features))


def widen_norms(module: nn.Module) -> None:
    """Replaces them in place. Subclasses, which may compute anything, are left alone."""
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            plain_instance = type(child) is nn.InstanceNorm2d and not child.track_running_stats
            if type(child) is nn.GroupNorm or plain_instance:
                setattr(parent, name, WideNorm(child))  # type: ignore[arg-type]
