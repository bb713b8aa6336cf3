"""torch on CUDA, with a CUDA graph for each size that recurs."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from ..core.failures import is_out_of_memory
from ..devices.graphs import Recordings
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from .eager import EagerRuntime
from .interface import Runtime

_MOST_GRAPHS = 4
_LARGEST_GRAPH_VALUES = 3 * 2**20
"""A graph keeps its memory for good, and above a megapixel launching kernels costs nothing."""


class CudaGraphRuntime(EagerRuntime):
    name = "cudagraph"
    takes_inputs, forward = False, Runtime.forward
    devices = ("cuda",)
    runs_to_settle = 2

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._recordings, self._builds_on_gpu = Recordings(), True

    def __call__(self, images: Tensor, binding: Binding = UNBOUND) -> Tensor:
        try:
            return self._run(images)
        except Exception as error:
            if self._recordings.has_recorded or not self._builds_on_gpu or is_out_of_memory(error):
                raise
        self._builds_on_gpu = False  # its own tensors may be sizes, which it has to read back
        return self._run(images)

    def _run(self, images: Tensor) -> Tensor:
        eagerly = super().__call__
        if images.numel() > _LARGEST_GRAPH_VALUES:
            return eagerly(images)
        with torch.inference_mode(), torch.cuda.device(images.device):
            return self._recordings(
                images.shape, lambda x: (eagerly(x),), images, 1 / _MOST_GRAPHS
            )[0]

    def _forward(self, images: Tensor, binding: Binding) -> Tensor:
        # A mask that the network builds on the CPU is slow, and its copy cannot be recorded.
        with images.device if self._builds_on_gpu else nullcontext():
            return super()._forward(images, binding)

    def release_memory(self) -> None:
        self._recordings.clear()
        super().release_memory()
