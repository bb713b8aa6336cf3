"""How much memory a network without a usable graph needs, measured by running it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..loading.network import Network

_LIVE_TENSORS = 8
"""The peak of a run, in multiples of its largest tensor."""
_LEAST_BYTES_PER_PIXEL = 256
# An executor's tensors cannot be seen, so these allow for eight planes of 64 channels at the
# input's size, or three at the output's.
_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT = 2048, 768


class _LargestTensor(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            sizes = (leaf.nbytes for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor))
            self.nbytes = max([self.nbytes, *sizes])
        return result


class Footprint:
    """Fits a power law through two sizes, since attention grows faster than the image."""

    def __init__(self, network: Network) -> None:
        height, width = network.traits.padded(48, 48)
        if network.executor:
            self._pixels, self._exponent = 1, 1.0
            self._bytes = max(_EXPORTED_LEAST, _EXPORTED_AN_OUTPUT * network.traits.scale**2)
            return
        small, large = (_largest(network, n * height, n * width) for n in (1, 2))
        self._pixels, self._bytes = 4 * height * width, _LIVE_TENSORS * large
        self._exponent = max(1.0, math.log(large / small, 4))

    def bytes_for(self, pixels: int) -> int:
        measured = self._bytes * (pixels / self._pixels) ** self._exponent
        return max(int(measured), _LEAST_BYTES_PER_PIXEL * pixels)

    def pixels_within(self, budget: int) -> int:
        measured = self._pixels * (budget / self._bytes) ** (1 / self._exponent)
        return min(int(measured), budget // _LEAST_BYTES_PER_PIXEL)


def _largest(network: Network, height: int, width: int) -> int:
    image = torch.zeros(1, 3, height, width, device=network.device)
    # Outside inference mode, attention is split into its steps, and its score matrix shows.
    with torch.inference_mode(False), torch.no_grad(), _LargestTensor() as largest:
        network.module(image.clone())
    return largest.nbytes
