"""Keeps other forms of a network's weights, so that each is made once for all of its traces."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_MOST_WEIGHTS = 4096
"""A network that computes its weights on every call would otherwise fill this for ever."""


class WeightCache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._forms: dict[Hashable, tuple[Tensor, list[Tensor]]] = {}

    def get(self, weight: Tensor, kind: Hashable, make: Callable[[], list[Tensor]]) -> list[Tensor]:
        version = 0 if weight.is_inference() else weight._version
        key = weight.data_ptr(), weight.shape, weight.stride(), version, kind
        if not (found := self._forms.get(key)):
            if len(self._forms) >= _MOST_WEIGHTS:
                self._forms.clear()
            found = self._forms[key] = weight, make()  # kept, so that no other gets its address
        return found[1]
