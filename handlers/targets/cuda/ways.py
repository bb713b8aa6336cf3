"""The ways in which one kernel can run: our own functions, or cuDNN with our pass after it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.graph import Node, Op, in_order
from ...compiler.kernel import Kernel, Load
from ...compiler.layers import reach
from ...compiler.values import constant
from ...compiler.weights import WeightCache
from ...devices.gpu import Function, Gpu, Launcher, checksum
from . import attention
from .anatomy import Anatomy
from .fused import Fused
from .products import weight_of, window_of
from .source import Job, pitch, stored_as
from .tilings import tilings_for


class Way(ABC):
    label: str
    handicap = 1.0

    @property
    @abstractmethod
    def functions(self) -> list[Function]: ...

    @cached_property
    def key(self) -> str:
        """The same for layers that are alike."""
        return "".join(map(checksum, self.functions))

    @abstractmethod
    def __call__(self, job: Any) -> None: ...


class Generated(Way):
    """Its source is written only if it is tried."""

    def __init__(self, gpu: Gpu, label: str, write: Callable[[], Any]) -> None:
        self._gpu, self.label, self._write = gpu, label, write

    @cached_property
    def source(self) -> Any:
        return self._write()

    @cached_property
    def functions(self) -> list[Function]:
        return [self.source.function]

    @cached_property
    def _launch(self) -> Launcher:
        return self._gpu.load(*self.functions)

    def __call__(self, job: Any) -> None:
        self._launch(self.source.blocks(job), [get(job) for get in self.source.getters])


class Library(Way):
    """cuDNN or cuBLAS multiplies, and one pass of ours does all that follows."""

    def __init__(self, gpu: Gpu, anatomy: Anatomy, layer: Node, weights: WeightCache) -> None:
        self._layer, self._weights, kernel = layer, weights, anatomy.kernel
        self._taps, self._stride, self._dilation = window_of(layer)
        self._is_linear = self._taps == self._stride == (1, 1)
        # cuDNN makes a plan for each new size, which takes longer than the layer.
        self.label, self.handicap = ("cuBLAS", 1.0) if self._is_linear else ("cuDNN", 1.2)
        given, loads = layer.inputs[0], anatomy.loads_of(layer)
        self._padding = layer.attributes.get("padding", (0, 0))
        is_in_place = (
            given in kernel.sources and stored_as(given) is torch.float16 and self._stride[0] == 1
        )
        self._gather = None
        if not is_in_place or (self._is_linear and any(self._padding)):
            self._gather = _first(
                gpu, Kernel(given, operands={given: loads}), weights, torch.float16
            )

        self._product = Node(Op.CONV, (), layer.shape)
        load = Load(self._product, layer.channels)
        if (bias := layer.attributes.get("bias")) is not None:
            load = replace(load, coefficients=constant(torch.stack([torch.ones_like(bias), bias])))
        operands = {**kernel.operands, layer: (load,)}
        left = set(in_order(kernel.result, lambda node: node.is_map and node not in operands))
        epilogue = tuple(each for each in kernel.epilogue if each in left - {layer})
        core = kernel.core if kernel.core in left - {layer} else None
        rest = replace(kernel, core=core, epilogue=epilogue, operands=operands)
        self._rest = _first(gpu, rest, weights, stored_as(kernel.result))

    @property
    def functions(self) -> list[Function]:
        return self._rest.functions + (self._gather.functions if self._gather else [])

    @cached_property
    def key(self) -> str:
        return f"{super().key} {self._layer.inputs[0].channels} {window_of(self._layer)}"

    def __call__(self, job: Job) -> None:
        (top, rows), padding = self._input(job), (0, 0) if self._gather else self._padding
        if self._layer.op is Op.CONV:
            given = self._layer["weight"]
            (weight,) = self._weights.get(given, self.label, lambda: [self._padded(given)])
        else:
            weight = self._padded(weight_of(self._layer, job.values))
        if self._is_linear:
            product = functional.linear(rows, weight.flatten(1))
        else:
            image = rows[None].permute(0, 3, 1, 2)
            image = torch.conv2d(image, weight, None, self._stride, padding, self._dilation)
            product = image[0].permute(1, 2, 0).contiguous()
        self._rest(replace(job, windows={**job.windows, self._product: (top, product)}))

    def _input(self, job: Job) -> tuple[int, Tensor]:
        """Also returns the row of the result that it starts with."""
        given = self._layer.inputs[0]
        if not self._gather:
            return job.windows[given]
        height = (len(job.band) - 1) * self._stride[0] + reach(self._taps, self._dilation)[0]  # type: ignore[arg-type]
        width = job.sizes(given.shape[2]) + 2 * self._padding[1]
        rows = job.band.new_empty(height, width, pitch(given.channels), dtype=torch.float16)
        self._gather(replace(job, top=job.top * self._stride[0], band=rows))
        return job.top, rows

    def _padded(self, weight: Tensor) -> Tensor:
        outputs, inputs = (pitch(side) - side for side in weight.shape[:2])
        weight = functional.pad(weight, (0, 0, 0, 0, 0, inputs, 0, outputs))
        return weight.to(self._weights.device, torch.float16, memory_format=torch.channels_last)


def ways_for(gpu: Gpu, kernel: Kernel, weights: WeightCache) -> list[Way]:
    """The one that is usually best comes first."""
    if kernel.result.op in attention.CORES:
        write = partial(attention.source_for, kernel, batch=gpu.windows_a_block, weights=weights)
        return [Generated(gpu, f"{n} warps", partial(write, n)) for n in (4, 2)]
    anatomy, dtype = Anatomy(kernel), stored_as(kernel.result)
    ways: list[Way] = [
        Generated(gpu, str(tiling), partial(Fused, anatomy, tiling, weights, dtype))
        for tiling in gpu.suited(tilings_for(anatomy))
    ]
    for layer in filter(anatomy.loads_of, anatomy.products):
        library = Library(gpu, anatomy, layer, weights)
        # Without tensor cores our own product loses, and takes long to compile.
        return [*ways, library] if gpu.has_tensor_cores else [library]
    return ways


def _first(gpu: Gpu, kernel: Kernel, weights: WeightCache, dtype: torch.dtype) -> Way:
    tiling = gpu.suited(tilings_for(anatomy := Anatomy(kernel)))[0]
    return Generated(gpu, str(tiling), partial(Fused, anatomy, tiling, weights, dtype))
