"""Follows pixels through a module, to find a result that is made from an earlier picture.

A network that keeps the first picture of each size repeats its results, so no comparison shows it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.pytorch import named_outputs
from ..backends.torchscript import unoptimised
from ..devices.dispatch import LightDispatchMode, tensors_in

_MOST_RUNS, _MOST_SECONDS = 2000, 1.0
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_SHAPED_AS = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_EXITS = {"item", "_local_scalar_dense", "detach", "resolve_conj"}
"""What torch calls as values become Python's or numpy's."""


def leaks(run: Callable[[Tensor], Any], picture: Tensor, other: Tensor) -> bool:
    """Both pictures have shapes that the network has not seen."""
    ages, deadline = _Ages(), time.monotonic() + _MOST_SECONDS
    with suppress(Exception), torch.inference_mode(), unoptimised():
        for number in range(_MOST_RUNS):
            if ages.oldest_in(run, picture.roll(number, -1), number) < number:
                return True
            # One that holds on to a picture may begin to use it after any number of calls.
            if not ages.of_memory or (number and time.monotonic() > deadline):
                break
        # NaN marks pixels outside torch too. On a GPU it could become an index, and spoil CUDA.
        if ages.have_left and picture.is_cpu and not _has_nan(run(picture.clone())):
            run(other * math.nan)
            return _has_nan(run(other))
    return False


def _has_nan(result: Any) -> bool:
    return any(each.isnan().any() for each in named_outputs(result).values())


class _Ages(LightDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.of_memory = WeakKeyDictionary[torch.UntypedStorage, int]()
        """The earliest run whose picture it was computed from."""
        self.have_left = False
        """Whether pixels may have gone where they cannot be followed."""

    def oldest_in(self, run: Callable[[Tensor], Any], picture: Tensor, number: int) -> int:
        self.of_memory[picture.untyped_storage()] = number
        with self:
            results = list(named_outputs(run(picture)).values())
        return min(self._of(results), default=number)

    def _of(self, tensors: object) -> list[int]:
        return [self.of_memory[each] for each in _memories(tensors) if each in self.of_memory]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        skips_first = name in _OVERWRITING or name.endswith("_like") or name.startswith("new_")
        ages = self._of(args[1:] if skips_first else args[:1] if name in _SHAPED_AS else args)
        self.have_left |= bool(ages) and name in _EXITS
        result = func(*args, **(kwargs or {}))
        for memory in _memories(result):
            if ages:
                self.of_memory[memory] = min(ages)
            else:
                self.of_memory.pop(memory, None)
        return result


def _memories(tensors: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_in(tensors) if each.layout == torch.strided]
