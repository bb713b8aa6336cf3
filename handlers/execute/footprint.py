"""How much memory a network takes for a picture, and whether it can do with less."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..compiler.graph import Unsupported
from ..compiler.program import Compiler
from ..devices.device import CPU
from ..devices.dispatch import LightDispatchMode
from ..host.memory import HeapLimit
from ..loading.binding import Binding
from ..loading.network import Network
from ..runtimes.interface import Runtime

Size = tuple[int, int]

_LIVE_TENSORS = 8
"""The peak of a run, in multiples of its largest tensor."""
_LEAST_BYTES_PER_PIXEL = 256
# A backend's tensors cannot be seen, so these allow for eight feature maps of 64 channels at the
# input's size, or three at the output's.
_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT = 2048, 768
_ESTIMATE_MARGIN, _SMALLEST_TILE = 2, 32
_LARGEST_GPU_TENSOR_BYTES = 4 * 2**31 - 1


class Footprint:
    """All of a network's executables share one, and with it the compiler."""

    def __init__(self, network: Network) -> None:
        self.network, self.compiler = network, Compiler(network.module, network.device)
        self._last_whole: tuple[object, int] = None, 0
        self.inexact_because: str | None = None
        """Why pictures too large for memory get tiles, or None if they get exact bands."""
        if network.traits.fixed_size:
            self.inexact_because = "the model takes one size only"
        elif network.is_recurrent:
            self.inexact_because = "it is recurrent"
        elif network.backend:
            self.inexact_because = f"{network.backend.name} runs its graph as a whole"

    @cached_property
    def heap(self) -> HeapLimit:
        return HeapLimit()

    def obstacle(self, size: Size, binding: Binding, with_breaks: bool = True) -> str | None:
        """Why a picture of this size cannot run in bands."""
        try:
            return (
                self.inexact_because
                or self.compiler.program(*size, binding, with_breaks)[0].why_not_in_bands
            )
        except Unsupported as reason:
            return str(reason)

    def fits(self, size: Size, binding: Binding, runtime: Runtime | None, budget: int) -> bool:
        """On a GPU an estimate comes first, since a trace may take longer than the run."""
        room = self.at_once(runtime, budget)
        on_gpu = self.network.device != CPU and not self.network.traits.fixed_size
        if on_gpu and _ESTIMATE_MARGIN * self.bytes_for(math.prod(size)) <= room:
            return True
        if self._last_whole[0] != (key := (size, binding.key, dict(binding.numbers), runtime)):
            self._last_whole = key, self.whole_bytes(size, binding, runtime)
        return self._last_whole[1] <= room

    def whole_bytes(self, size: Size, binding: Binding, runtime: Runtime | None) -> int:
        if self.network.traits.fixed_size:
            return 0
        if self.obstacle(size, binding):
            return self.bytes_for(math.prod(size))
        program, sizes = self.compiler.program(*size, binding)
        return int(program.live_bytes(sizes) * (runtime.memory_factor if runtime else 1))

    def at_once(self, runtime: Runtime | None, budget: int) -> int:
        """What one whole run may take. Some GPU operators refuse a tensor of 2³¹ elements."""
        tensors = runtime.memory_factor if runtime and not self.inexact_because else _LIVE_TENSORS
        most = int(tensors * _LARGEST_GPU_TENSOR_BYTES)
        return budget if self.network.device == CPU else min(budget, most)

    def tile(self, size: Size, runtime: Runtime | None, budget: int) -> Size:
        traits = self.network.traits
        if traits.fixed_size:
            return traits.fixed_size
        side = math.isqrt(self.pixels_within(self.at_once(runtime, budget) * 3 // 4))
        side = max(side // traits.multiple * traits.multiple, _SMALLEST_TILE)
        height, width = traits.padded(side, side)
        return min(height, size[0]), min(width, size[1])

    def bytes_for(self, pixels: int) -> int:
        """An estimate, for a network that has no graph to count on."""
        at_pixels, nbytes, exponent = self._law
        return max(int(nbytes * (pixels / at_pixels) ** exponent), _LEAST_BYTES_PER_PIXEL * pixels)

    def pixels_within(self, budget: int) -> int:
        at_pixels, nbytes, exponent = self._law
        measured = at_pixels * (budget / nbytes) ** (1 / exponent)
        return min(int(measured), budget // _LEAST_BYTES_PER_PIXEL)

    @cached_property
    def _law(self) -> tuple[int, int, float]:
        """A power law through two sizes, since attention grows faster than the image."""
        network = self.network
        if network.backend:
            return 1, max(_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT * network.traits.scale**2), 1.0
        height, width = network.traits.padded(48, 48)
        small, large = (_largest(network, n * height, n * width) for n in (1, 2))
        return 4 * height * width, _LIVE_TENSORS * large, max(1.0, math.log(large / small, 4))


class _LargestTensor(LightDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            sizes = (leaf.nbytes for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor))
            self.nbytes = max([self.nbytes, *sizes])
        return result


def _largest(network: Network, height: int, width: int) -> int:
    image = torch.zeros(1, 3, height, width, device=network.device)
    # Outside inference mode, attention is split into its steps, and its score matrix shows.
    with torch.inference_mode(False), torch.no_grad(), _LargestTensor() as largest:
        with suppress(RuntimeError):  # it may write to a buffer that it made in inference mode
            network.module(image.clone())
            return largest.nbytes
        with torch.inference_mode():
            network.module(image)
    return largest.nbytes
