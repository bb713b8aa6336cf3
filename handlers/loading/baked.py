"""Finds a size that tracing has turned into a constant, as it does with `int(x.shape[2])`.

Other sizes stay live in a trace. So a number that fits the traced size, and is still the same when
the picture is larger, stands for that size.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.dispatch import Watching
from ..core.torchscript import unoptimised
from ..core.traits import Traits
from .programs import Size

logger = logging.getLogger("pixserve")

_ARITHMETIC = {"mul", "div"}
_PLACES = {"slice": 1, "select": 1, "split": 2, "split_with_sizes": 2, "roll": 2}
"""Operators that take a place along an axis, with the index of the argument that names the axis."""
_POOLS = {"avg_pool2d", "max_pool2d_with_indices"}
_LEAST_SIDE, _LEAST_AREA = 16, 1024
"""Smaller numbers are as likely to be the network's own."""


class _Call(NamedTuple):
    name: str
    shape: tuple[int, ...]
    numbers: list[list[float]]
    """Those in each argument."""


def keeping_baked_size(
    module: nn.Module, name: str, size: Size, traits: Traits, device: torch.device
) -> Traits:
    """`traits` are those of a module that runs at other sizes than the traced `size`."""
    if not (number := _baked_number(module, size, traits, device)):
        return traits
    logger.info(
        "%s keeps its size of %dx%d, because its constant %g may stand for the size. To run each "
        "photo at its own size, save it with `torch.jit.script`, or give its class and state dict.",
        *(name, size[1], size[0], number),
    )
    return replace(traits, multiple=1, min_side=1, fixed_size=size)


def _baked_number(module: nn.Module, size: Size, traits: Traits, device: torch.device) -> float:
    """0 if there is none."""
    larger = traits.padded(size[0] + _LEAST_SIDE, size[1] + 2 * _LEAST_SIDE)
    pairs: list[tuple[_Call, _Call]] = []
    with suppress(Exception):  # then it is no plain trace
        pairs = list(zip(*(_calls(module, each, device) for each in (size, larger)), strict=True))
    areas = set[int]()
    for call, other in pairs:
        sides = {
            a: n for a, (n, m) in enumerate(zip(call.shape, other.shape, strict=False)) if n != m
        }
        areas |= {math.prod(sides.values()), math.prod(call.shape)} if sides else set()
        fixed = [
            ours for ours, theirs in zip(call.numbers, other.numbers, strict=True) if ours == theirs
        ]
        numbers = [abs(n) for each in fixed for n in each if n]
        if call.name in _ARITHMETIC:
            counts: set[float] = {area for area in areas if area >= _LEAST_AREA}
            # What has no sides left is a statistic, and may be a sum over a row.
            counts |= set() if sides else {*size, *map(math.sqrt, counts)}
            found = [
                n for n in numbers for c in counts if math.isclose(max(n, 1 / n), c, rel_tol=1e-6)
            ]
        else:
            if call.name in _PLACES:
                axes = [a for each in call.numbers[_PLACES[call.name] :][:1] for a in each] or [0]
                sides = {a: n for a, n in sides.items() if a in axes or a - len(call.shape) in axes}
            elif call.name not in _POOLS:
                continue
            parts = {side / count for side in sides.values() for count in (1, 2, 4)}
            found = [n for n in numbers if n >= _LEAST_SIDE and n in parts]
        if found:
            return found[0]
    return 0


def _calls(module: nn.Module, size: Size, device: torch.device) -> list[_Call]:
    calls = []

    def watch(name: str, arguments: tuple[Any, ...]) -> None:
        # A live size is a tensor too, and arithmetic on it is no concern.
        if tensors := [each for each in arguments if isinstance(each, Tensor) and each.ndim]:
            calls.append(_Call(name, tuple(tensors[0].shape), list(map(_numbers, arguments))))

    with torch.no_grad(), unoptimised(), Watching(watch):
        module(torch.full((1, 3, *size), 0.5, device=device))
    return calls


def _numbers(argument: Any) -> list[float]:
    if isinstance(argument, Tensor):
        return [] if argument.ndim else [argument.item()]
    items = argument if isinstance(argument, list) else [argument]
    return [each for each in items if isinstance(each, int | float)]
