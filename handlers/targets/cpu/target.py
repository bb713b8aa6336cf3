"""The target whose kernels are our own C: convolutions and attention, with their layers fused."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler.attention import attend
from ...compiler.graph import Node, Op
from ...compiler.kernel import Kernel
from ...compiler.layers import is_depthwise
from ...compiler.symbols import Sizes
from ...compiler.tracer.trace import why_torch_cannot_trace
from ...core.traits import RANGES
from ...images.tensors import NotFinite
from ...loading.network import Network
from ..interface import KernelTarget, Launch, Stage, Values
from . import attention
from .build import source_checksum
from .channel_attention import quicker
from .fused import FusedKernel
from .launcher import Launcher
from .library import Library, NotBuilt, load_library
from .pooling import PoolingStage
from .structs import C, pieces

_PACKING_BLOCK_FLOATS = 2**15
_STAGES: dict[Op, Callable[[Launcher, Kernel, Sizes], Stage]] = {
    Op.ATTENTION: attention.AttentionStage,
    Op.ROW_PRODUCTS: attention.ProductsStage,
    Op.MAX_POOL: PoolingStage,
}


class CpuTarget(KernelTarget):
    name = "native"
    precisions = ("fp32", "int16")

    def __init__(
        self, network: Network, precision: str, threads: int | None, library: Library | None = None
    ) -> None:
        super().__init__(network, precision, threads)
        self._library = library or Library(load_library())
        self._launcher = Launcher(self._library, self.threads, uses_levels=precision == "int16")
        self.lanes = self._library.lanes

    @classmethod
    def version(cls) -> str | None:
        return f"{super().version()}, kernels {source_checksum()}"

    @classmethod
    def missing(cls) -> str | None:
        try:
            load_library()
        except NotBuilt as reason:
            return str(reason)
        return why_torch_cannot_trace()

    @property
    def label(self) -> str:
        return f"{super().label} ({self._library.instruction_set})"

    def lacks(self, kernel: Kernel) -> str | None:
        core = kernel.core
        if not all(node.fp32 for node in (kernel.result, *kernel.sources)):
            return "it is not in fp32"
        if core and core.op is Op.ATTENTION:
            return attention.why_not(core["groups"].tokens, core["groups"].run)
        is_a_conv = core and core.op is Op.CONV and (core["groups"] == 1 or is_depthwise(core))
        return None if not core or is_a_conv or core.op in _STAGES else f"no kernel does {kernel}"

    def compile(self, kernel: Kernel) -> Callable[[Sizes], Stage]:
        if kernel.core and kernel.core.op in _STAGES:
            return partial(_STAGES[kernel.core.op], self._launcher, kernel)
        return FusedKernel(self._launcher, kernel).at

    def evaluation(self, node: Node) -> Launch:
        return quicker(node, super().evaluation(node))

    def replacement(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return (
            attention.TensorAttention(self._launcher, self.arena)
            if function is attend
            else function
        )

    def narrow(self, band: Tensor) -> tuple[Tensor, Tensor]:
        job, levels = self._packing(band), self.empty_band(band.shape[1:], torch.int16)
        scales = torch.empty(2, pieces(job.pixels, job.block_pixels), job.pitch)
        job.narrow, job.centre, job.step = (each.data_ptr() for each in (levels, *scales))
        self._library.run("narrow", job, self.threads)
        return levels, scales

    def widen(self, levels: Tensor, scales: Tensor, first_row: int) -> Tensor:
        job = self._packing(band := self.empty_band(levels.shape[1:]))
        job.narrow, job.centre, job.step = (each.data_ptr() for each in (levels, *scales))
        job.first_pixel = first_row * band.shape[3]
        self._library.run("widen", job, self.threads)
        return band

    def write_pixels(self, band: Tensor, shuffle: int, target: Tensor, values: Values) -> None:
        if target.shape[2] != 3 or band.dtype != torch.float32:
            super().write_pixels(band, shuffle, target, values)
            return
        low, high = map(int, RANGES[self.network.traits.range])
        job = C.Pixels(band.data_ptr(), *band.shape[2:], band.stride(3), shuffle, low, high)
        job.target, job.bytes = target.data_ptr(), target.itemsize
        job.target_rows, job.target_columns = target.shape[:2]
        self._library.run("write_pixels", job, self._launcher.team(values.is_tiny))
        if job.not_finite:
            raise NotFinite

    def write_output(self, output: Tensor, target: Tensor) -> None:
        rows, (_, _, _, width) = min(output.shape[2], len(target)) - 1, output.shape
        is_packed = output.stride()[1:] == (1, 3 * width, 3) and target.is_contiguous()
        if is_packed and rows > 0 and width >= self.lanes and output.dtype == torch.float32:
            self.write_pixels(output[:, :, :rows], 1, target, Values())
            output, target = output[:, :, rows:], target[rows:]  # the kernel would read beyond it
        super().write_output(output, target)

    def _packing(self, band: Tensor) -> Any:
        pitch, pixels = self.pitch(band.shape[1]), band.shape[2] * band.shape[3]
        block = max(128, _PACKING_BLOCK_FLOATS // pitch)
        return C.Packing(wide=band.data_ptr(), pixels=pixels, pitch=pitch, block_pixels=block)
