"""Finds a size that tracing has turned into a constant, as it does with `int(x.shape[2])`.

Other sizes stay live in a trace. So a number that is still the same when the picture is larger must
be one that networks usually have.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.torchscript import unoptimised
from ..core.traits import Traits
from ..devices.dispatch import LightDispatchMode, tensors_in
from ..translation.constants import is_usual_scale, is_usual_window, is_wide_filter, unusual
from .programs import Size

logger = logging.getLogger("pixserve")

_PLACES = {"slice": 1, "select": 1, "split": 2, "split_with_sizes": 2, "roll": 2}
"""Operators that take a place along an axis, with the index of the argument that names the axis."""
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "masked_fill": 2}
_FILLS |= {"scalar_tensor": 0, "constant_pad_nd": 2}
"""Operators that put a number into a tensor, with its index."""
_SUMS = {"sum", "bmm", "mm"}
_ACTIVATIONS = {"leaky_relu", "hardtanh", "elu", "threshold", "softshrink", "hardshrink"}
"""Older releases of torch do not tag these as pointwise."""
_NEAR, _TO_THE_END = 2, 2**30
_WIDEST_MARGIN, _FINEST_GRID = 4, 6
"""What a 9×9 kernel uses up, and the finest pooling of a PSPNet."""


class _Call(NamedTuple):
    name: str
    shape: tuple[int, ...]
    numbers: list[list[float]]
    """Those in each argument."""
    is_pointwise: bool
    literals: list[Tensor]
    """The tensors that are neither learnt nor computed."""


def keeping_baked_size(
    module: nn.Module, name: str, size: Size, traits: Traits, device: torch.device
) -> Traits:
    """`traits` are those of a module that runs at other sizes than the traced `size`."""
    larger, runs = traits.padded(size[0] + 16, size[1] + 32), []
    with suppress(Exception):
        for each in size, larger:
            runs.append(_calls(module, each, device))
    if len(runs) == 1:  # a baked mask fits the other sizes that were tried only by luck
        reason = f"it fails at {larger[1]}x{larger[0]}"
    elif not runs or len(runs[0]) != len(runs[1]):  # it is no plain trace
        return traits
    elif number := next(filter(None, _suspects(list(zip(*runs, strict=True)), size)), 0):
        reason = f"its constant {number:g} may stand for the size"
    else:
        return traits
    logger.info(
        "%s keeps its size of %dx%d, because %s. To run each photo at its own size, save it with "
        "`torch.jit.script`, or give its class and state dict.",
        *(name, size[1], size[0], reason),
    )
    return replace(traits, multiple=1, min_side=1, fixed_size=size)


def _suspects(pairs: list[tuple[_Call, _Call]], size: Size) -> Iterator[float]:
    for index, (call, other) in enumerate(pairs):
        earlier, following = pairs[index - 1][0], pairs[(index + 1) % len(pairs)][0]
        name, rank = call.name, len(call.shape)
        free = {a for a, (n, m) in enumerate(zip(call.shape, other.shape, strict=False)) if n != m}
        fixed = [
            [n for n, m in zip(ours, theirs, strict=False) if n == m]
            for ours, theirs in zip(call.numbers, other.numbers, strict=True)
        ]
        values = fixed if call.is_pointwise else fixed[_FILLS.get(name, len(fixed)) :][:1]
        # A sum over channels is divided by their number, and attention by a head's width's root.
        sides = zip(earlier.shape, pairs[index - 1][1].shape, strict=False)
        counts = [n for n, m in sides if n == m and n not in size and earlier.name in _SUMS]
        counts += [n for n in call.shape[-1:] if rank - 1 not in free and n not in size]
        for each in [torch.tensor(n) for numbers in values for n in numbers]:
            yield unusual(each, name, size, counts)
        if name == "convolution":
            yield from (each.shape[-1] for each in call.literals[:1] if is_wide_filter(each))
        else:
            yield from (unusual(each, name, size, ()) for each in call.literals if each.ndim)
        if not free:
            continue
        if name in _PLACES:
            axes = call.numbers[_PLACES[name] :][:1] or [[0]]
            if any(axis % rank in free for axis in axes[0]):
                places = (n for i, ns in enumerate(fixed) if i != _PLACES[name] for n in ns)
                yield from (n for n in places if _NEAR < abs(n) < _TO_THE_END)
        elif "adaptive" in name:
            yield from (n for n in fixed[1] if n > _FINEST_GRID)
        elif "pool" in name and fixed[1]:
            kernel, strides = ([int(n) for n in ns] for ns in [*fixed, []][1:3])
            yield 0 if is_usual_window(kernel, strides) else kernel[0]
        elif "upsample" in name:
            yield from fixed[1]
            yield from (n for ns in fixed[2:] for n in ns if n and not is_usual_scale(n))
        elif "pad" in name:
            widest = _TO_THE_END if following.name == "convolution" else _WIDEST_MARGIN
            yield from (n for n in fixed[1] if not -_NEAR <= n <= widest)


class _Recorder(LightDispatchMode):
    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._known = {each.untyped_storage().data_ptr() for each in known}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, tensors = func(*args, **(kwargs or {})), tensors_in(args)
        # A live size is a tensor of integers, and arithmetic on it is no concern. Nor is the
        # reshape that ends a product of matrices.
        is_size = tensors and not any(t.ndim or t.dtype == torch.float32 for t in tensors)
        if not is_size and func is not torch.ops.aten._unsafe_view.default:
            literals = [t for t in tensors if t.untyped_storage().data_ptr() not in self._known]
            numbers = [_numbers(each, literals) for each in args]
            name, shape = (
                func.overloadpacket.__name__.strip("_"),
                tensors[0].shape if tensors else (),
            )
            floats = [each for each in literals if each.is_floating_point()]
            is_pointwise = torch.Tag.pointwise in func.tags or name in _ACTIVATIONS
            self.calls.append(_Call(name, tuple(shape), numbers, is_pointwise, floats))
        if not func.is_view:
            self._known.update(each.untyped_storage().data_ptr() for each in tensors_in(result))
        return result


def _calls(module: nn.Module, size: Size, device: torch.device) -> list[_Call]:
    picture = torch.full((1, 3, *size), 0.5, device=device)
    recorder = _Recorder([picture, *module.parameters(), *module.buffers()])
    with torch.no_grad(), unoptimised(), recorder:
        module(picture)
    return recorder.calls


def _numbers(argument: Any, literals: list[Tensor]) -> list[float]:
    if isinstance(argument, Tensor):
        is_literal = not argument.ndim and any(argument is each for each in literals)
        return [argument.item()] if is_literal else []
    items = argument if isinstance(argument, list) else [argument]
    return [each for each in items if isinstance(each, int | float)]
