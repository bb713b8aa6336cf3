"""torch on CUDA with norms that use the whole GPU, and a CUDA graph for each size that recurs."""

from __future__ import annotations

import copy
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..loading.network import Network
from .eager import EagerRuntime

_MOST_GRAPHS = 4
_MOST_SIZES_SEEN = 64
_IDLE_CALLS = 100
_LARGEST_GRAPH_VALUES = 3 * 2**20
"""A graph keeps its memory for good, and above a megapixel launching kernels costs nothing."""


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    images: Tensor
    output: Tensor


class CudaGraphRuntime(EagerRuntime):
    name = "cudagraph"
    follows_inputs = has_layers = False
    devices = ("cuda",)
    runs_to_settle = 2

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._module = copy.deepcopy(self._module)
        widen_norms(self._module)
        self._calls, self._recordings = 0, dict[torch.Size, _Recording]()
        self._seen = OrderedDict[torch.Size, int]()
        """The number of the latest call at each size."""

    def __call__(self, images: Tensor) -> Tensor:
        size, self._calls = images.shape, self._calls + 1
        recurs = self._seen.pop(size, None) is not None
        self._seen[size] = self._calls
        if len(self._seen) > _MOST_SIZES_SEEN:
            self._seen.popitem(last=False)
        if size not in self._recordings:
            if not (recurs and images.numel() <= _LARGEST_GRAPH_VALUES and self._make_room()):
                return super().__call__(images)
            self._recordings[size] = self._record(images)
        return self._replay(self._recordings[size], images)

    def _make_room(self) -> bool:
        """Only an idle graph gives way, or sizes that take turns would always be recording."""
        for size in list(self._recordings) if len(self._recordings) == _MOST_GRAPHS else ():
            if self._calls - self._seen.get(size, 0) > _IDLE_CALLS:
                del self._recordings[size]
        return len(self._recordings) < _MOST_GRAPHS

    def _replay(self, recording: _Recording, images: Tensor) -> Tensor:
        with torch.inference_mode(), torch.cuda.device(images.device):
            recording.images.copy_(images)
            recording.graph.replay()
            return recording.output.clone()

    def release_memory(self) -> None:
        self._recordings.clear()
        super().release_memory()

    def _record(self, images: Tensor) -> _Recording:
        with torch.inference_mode(), torch.cuda.device(images.device):
            graph, fixed, stream = torch.cuda.CUDAGraph(), images.clone(), torch.cuda.Stream()
            # Libraries set up their workspaces on a stream's first run, which cannot be recorded.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                super().__call__(fixed)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = super().__call__(fixed)
        return _Recording(graph, fixed, output)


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
