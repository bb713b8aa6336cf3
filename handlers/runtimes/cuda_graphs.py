"""torch on CUDA with norms that use the whole GPU, and a CUDA graph for each size that recurs."""

from __future__ import annotations

import copy
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..loading.network import Network
from .eager import EagerRuntime
from .wide_norms import widen_norms

_MOST_GRAPHS = 4
_MOST_SIZES_SEEN = 64
_LARGEST_GRAPH_VALUES = 3 * 2**20
"""A graph keeps its memory for good, and above a megapixel launching kernels costs nothing."""


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    images: Tensor
    output: Tensor


class CudaGraphRuntime(EagerRuntime):
    name = "cudagraph"
    devices = ("cuda",)
    runs_to_settle = 2

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._module = copy.deepcopy(self._module)
        widen_norms(self._module)
        self._seen: OrderedDict[torch.Size, None] = OrderedDict()
        self._recordings: OrderedDict[torch.Size, _Recording] = OrderedDict()

    def __call__(self, images: Tensor) -> Tensor:
        size = images.shape
        if size not in self._recordings:
            recurs = size in self._seen
            self._seen[size] = None
            if len(self._seen) > _MOST_SIZES_SEEN:
                self._seen.popitem(last=False)
            if not recurs or images.numel() > _LARGEST_GRAPH_VALUES:
                return super().__call__(images)
            if len(self._recordings) == _MOST_GRAPHS:
                # It must recur again first, so that sizes taking turns are not always recording.
                self._seen.pop(self._recordings.popitem(last=False)[0], None)
            self._recordings[size] = self._record(images)
        self._recordings.move_to_end(size)
        recording = self._recordings[size]
        with torch.inference_mode(), torch.cuda.device(images.device):
            recording.images.copy_(images)
            recording.graph.replay()
            return recording.output.clone()

    def release_memory(self) -> None:
        self._recordings.clear()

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
