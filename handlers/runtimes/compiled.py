"""torch.compile, which fuses norms and activations on any device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..images.tensors import to_tensor
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from ..samples import PORTRAIT, sample
from ..targets.interface import Unavailable
from .eager import EagerRuntime
from .interface import Runtime


class CompiledRuntime(EagerRuntime):
    name = "compile"
    takes_inputs, forward = False, Runtime.forward
    devices = ("cpu", "cuda")
    least_tune_seconds = 180

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        if isinstance(network.module.inner, torch.jit.ScriptModule):
            raise Unavailable("TorchScript cannot be compiled again")
        self._module = torch.compile(self._module, dynamic=not network.traits.fixed_size)  # type: ignore[assignment]
        # Compiled once, for all sizes. Equal sides would be compiled in as always equal.
        size = network.traits.fixed_size or network.traits.padded(200, 264)
        super().__call__(to_tensor(sample(PORTRAIT, *size), network.traits.range, network.device))

    def __call__(self, images: Tensor, binding: Binding = UNBOUND) -> Tensor:
        # A size that the compiled code does not cover runs eagerly instead of waiting a minute.
        with torch.compiler.set_stance("eager_on_recompile"):
            return super().__call__(images)

    def _operators(self) -> AbstractContextManager[object]:
        return nullcontext()  # the compiler makes its own
