"""The target whose kernels are generated for a CUDA GPU, in fp16 with sums in fp32."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler.graph import Node, Op
from ...compiler.kernel import Kernel
from ...compiler.layers import is_depthwise
from ...compiler.symbols import Sizes
from ...compiler.tracer.trace import why_torch_cannot_trace
from ...compiler.values import ARITHMETIC, evaluate
from ...compiler.weights import WeightCache
from ...core.traits import RANGES
from ...devices.gpu import Gpu, gpu_of, is_interpreted, why_no_triton
from ...loading.network import Network
from ..interface import KernelTarget, Launch, Stage, Values
from . import attention
from .anatomy import Anatomy
from .fused import CORES
from .levels import Levels, Transfer
from .source import LANES, stored_as
from .stage import Layer, TritonStage, with_padding
from .tally import GpuTally, Norm
from .tuner import Tuner
from .ways import Generated, Way, ways_for

_WITHOUT_UPLOADS = {Op.POOL, Op.PER_PIXEL, Op.CONV_TRANSPOSE, Op.UNFOLD}
"""torch computes these with nothing from the host, so a CUDA graph can hold them."""


class TritonTarget(KernelTarget):
    name, package, precisions, lanes = "triton", "triton", ("fp16",), LANES
    devices, emulated_on, is_tuned = ("cuda",), ("cpu",), True

    def __init__(
        self, network: Network, precision: str, threads: int | None, gpu: Gpu | None = None
    ) -> None:
        super().__init__(network, precision, threads)
        self.gpu, self.weights = gpu or gpu_of(network.device), WeightCache(network.device)
        self.tuner = Tuner(self.gpu, self.version())
        self.is_tuned = self.is_recorded = self.gpu.is_timed
        self.runs_to_settle = 2 * self.is_recorded
        self._levels = dict[Hashable, Way]()

    @classmethod
    def missing(cls) -> str | None:
        return why_no_triton() or why_torch_cannot_trace()

    @classmethod
    def unfit(cls, network: Network, precision: str) -> str | None:
        """A network that overflows in torch's fp16 may not here, since sums have 32 bits."""
        if network.device.type == "cpu" and not is_interpreted():
            return "needs a CUDA GPU, or `TRITON_INTERPRET=1` to try it on a CPU"
        return None

    def lacks(self, kernel: Kernel) -> str | None:
        core = kernel.core
        if not all(node.fp32 for node in (kernel.result, *kernel.sources)):
            return "it is not in fp32"
        if core and core.op in attention.CORES:
            return attention.why_not(kernel)
        is_a_conv = core and core.op is Op.CONV and (core["groups"] == 1 or is_depthwise(core))
        return None if not core or is_a_conv or core.op in CORES else f"no kernel does {kernel}"

    def can_record(self, kernel: Kernel) -> bool:
        return not self.lacks(kernel) or kernel.result.op in {Op.INPUT, *_WITHOUT_UPLOADS}

    def barriers(self, kernel: Kernel) -> set[Node]:
        return set() if self.lacks(kernel) else Anatomy(kernel).barriers(self.gpu.has_tensor_cores)

    def compile(self, kernel: Kernel) -> Callable[[Sizes], Stage]:
        layer = Layer(kernel, ways_for(self.gpu, kernel, self.weights), self.tuner, self.copy)
        return partial(TritonStage, layer)

    def evaluation(self, node: Node) -> Launch:
        if node.op is Op.NORM:
            way = Generated(self.gpu, "norm", partial(Norm, node, self.weights))
            self.gpu.prepare(*way.functions)
            return lambda values: way(way.source.job(values))
        return self._on_the_device(node) if node.op in ARITHMETIC else super().evaluation(node)

    @contextmanager
    def tuning(self) -> Iterator[None]:
        self.tuner.is_timing = True
        try:
            yield
        finally:
            self.tuner.is_timing = False

    @contextmanager
    def computing(self) -> Iterator[None]:
        device = self.network.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield

    def tally(self) -> GpuTally:
        return GpuTally(self.network.device)

    def dtype_of(self, node: Node) -> torch.dtype:
        return stored_as(node)

    def copy(self, band: Tensor, rows: Tensor) -> Tensor:
        if band.shape[1] % LANES:
            with_padding(band)[..., band.shape[1] :].zero_()
        return band.copy_(rows)

    def read_pixels(self, pixels: Tensor, band: Tensor, values: Values) -> None:
        pixels = pixels.to(band.device).contiguous()
        self._converter(pixels, band, None)(Transfer(pixels, with_padding(band), values))

    def write_pixels(self, band: Tensor, shuffle: int, target: Tensor, values: Values) -> None:
        if band.dtype not in {torch.float16, torch.float32}:
            super().write_pixels(band, shuffle, target, values)
        elif len(target := target[: band.shape[2] * shuffle]):
            is_here = target.device == band.device
            levels = target if is_here else torch.empty_like(target, device=band.device)
            self._converter(levels, band, shuffle)(Transfer(levels, with_padding(band), values))
            if not is_here:
                target.copy_(levels)

    def _converter(self, levels: Tensor, band: Tensor, shuffle: int | None) -> Way:
        if (key := (levels.dtype, band.dtype, levels.shape[2], shuffle)) not in self._levels:
            bounds = RANGES[self.network.traits.range]
            write = partial(Levels, self.weights, self.gpu.pixels_a_block, bounds, *key)
            self._levels[key] = Generated(self.gpu, "levels", write)
        return self._levels[key]

    def _on_the_device(self, node: Node) -> Launch:
        device = self.network.device

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        fixed = {each: moved(each["value"]) for each in node.inputs if each.op is Op.CONSTANT}
        attributes = {name: moved(value) for name, value in node.attributes.items()}
        own = node.having(**attributes, **{"device": device} if node.op is Op.COEFFICIENTS else {})

        def launch(values: Values) -> None:
            given = [fixed[each] if each in fixed else values[each] for each in node.inputs]
            values[node] = evaluate(own, given)

        return launch
