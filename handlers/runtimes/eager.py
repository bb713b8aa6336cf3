"""Plain torch, channels last. In fp32 it is the reference."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..backends import torchscript
from ..core.model import Control
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from ..targets.cuda_operators import operators_for
from .interface import DTYPES, Runtime
from .layers import Layers


class EagerRuntime(Runtime):
    name = "torch"
    takes_inputs: ClassVar[bool] = True
    precisions = ("fp32", "fp16", "bf16")
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda", "mps")

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._dtype, self._module = DTYPES[precision], network.module
        if precision != "fp32":
            self._module = copy.deepcopy(network.module).to(self._dtype)
        self._layout, self._layers = torch.channels_last, Layers()

    def forward(self, fresh: Callable[[], Tensor], binding: Binding, control: Control) -> Tensor:
        with control.computing(), self._layers.checked(control):
            return self._in_its_layout(fresh, binding)

    def __call__(self, images: Tensor, binding: Binding = UNBOUND) -> Tensor:
        return self._in_its_layout(partial(images.to, self._dtype, copy=True), binding)

    def _in_its_layout(self, fresh: Callable[[], Tensor], binding: Binding) -> Tensor:
        try:
            return self._forward(fresh(), binding)
        except RuntimeError as error:
            # A network that calls .view() on its features needs the plain layout.
            if self._layout is not torch.channels_last or "view" not in str(error):
                raise
        self._layout = torch.contiguous_format
        return self._forward(fresh(), binding)

    def _forward(self, images: Tensor, binding: Binding) -> Tensor:
        with torch.inference_mode(), torchscript.unoptimised(), self._operators():
            images = images.to(self._dtype).contiguous(memory_format=self._layout)
            return self._module(images, binding)

    def _operators(self) -> AbstractContextManager[object]:
        return operators_for(self.network.device)
