"""torch on CUDA, with a CUDA graph for each size that recurs."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..backends.dispatch import LightDispatchMode
from ..core.failures import is_out_of_memory
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from .eager import EagerRuntime
from .interface import Runtime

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
    read: list[Tensor]


class _Reading(LightDispatchMode):
    """Collects the tensors that a run reads but did not make.

    A graph knows only their addresses, and a network may drop one, such as a mask for this size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors, self._known = list[Tensor](), set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += self._new_among((args, kwargs))
        result = op(*args, **(kwargs or {}))
        self._new_among(result)
        return result

    def _new_among(self, values: Any) -> list[Tensor]:
        tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
        found = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        new = [tensor for address, tensor in found.items() if address not in self._known]
        self._known.update(found)
        return new


class CudaGraphRuntime(EagerRuntime):
    name = "cudagraph"
    takes_inputs, forward = False, Runtime.forward
    devices = ("cuda",)
    runs_to_settle = 2

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._calls, self._recordings = 0, dict[torch.Size, _Recording]()
        self._seen = OrderedDict[torch.Size, int]()
        """The number of the latest call at each size."""
        self._builds_on_gpu, self._has_recorded = True, False

    def __call__(self, images: Tensor, binding: Binding = UNBOUND) -> Tensor:
        try:
            return self._run(images)
        except Exception as error:
            if self._has_recorded or not self._builds_on_gpu or is_out_of_memory(error):
                raise
        self._builds_on_gpu = False  # its own tensors may be sizes, which it has to read back
        return self._run(images)

    def _run(self, images: Tensor) -> Tensor:
        size, self._calls = images.shape, self._calls + 1
        recurs = self._seen.pop(size, None) is not None
        self._seen[size] = self._calls
        if len(self._seen) > _MOST_SIZES_SEEN:
            self._seen.popitem(last=False)
        if size not in self._recordings:
            if not (recurs and images.numel() <= _LARGEST_GRAPH_VALUES and self._make_room()):
                return super().__call__(images)
            self._recordings[size], self._has_recorded = self._record(images), True
        return self._replay(self._recordings[size], images)

    def _forward(self, images: Tensor, binding: Binding) -> Tensor:
        # A mask that the network builds on the CPU is slow, and its copy cannot be recorded.
        with images.device if self._builds_on_gpu else nullcontext():
            return super()._forward(images, binding)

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
            recording = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with recording, _Reading() as reading:
                output = super().__call__(fixed)
        return _Recording(graph, fixed, output, reading.tensors)
