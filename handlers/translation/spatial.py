"""ONNX's convolutions, poolings, pads and shuffles, in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Pair = Sequence[int]

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


class Untranslatable(Exception):
    """The file has something that torch is not taught here. The text says what."""


def numbers(value: Any) -> list[Any]:
    """An input or attribute as a list, which is empty if it was left out."""
    value = value.tolist() if isinstance(value, Tensor) else value
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _sides(
    x: Tensor, kernel: Pair, strides: Pair, dilations: Pair, pads: Pair, auto_pad: str
) -> list[int]:
    """The padding on the left, right, top and bottom."""
    if x.ndim != 4:
        raise Untranslatable("it has a convolution or pooling that is not over two dimensions")
    if not auto_pad.startswith("SAME"):
        return [pads[1], pads[3], pads[0], pads[2]]
    sides = []
    for axis in (1, 0):
        reach, size = (kernel[axis] - 1) * dilations[axis] + 1, x.shape[2 + axis]
        total = max(0, (-(-size // strides[axis]) - 1) * strides[axis] + reach - size)
        halves = [total // 2, total - total // 2]
        sides += halves if auto_pad == "SAME_UPPER" else halves[::-1]
    return sides


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Pair = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Pair = (),
) -> Tensor:
    left, right, top, bottom = sides = _sides(
        x, weight.shape[2:], strides, dilations, pads, auto_pad
    )
    if (left, top) != (right, bottom):
        x, left, top = functional.pad(x, sides), 0, 0
    return torch.conv2d(x, weight, bias, strides, (top, left), dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Pair = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    output_padding: Pair = (0, 0),
    group: int = 1,
    kernel_shape: Pair = (),
) -> Tensor:
    # What SAME crops does not depend on the size, and is what it pads one whole stride with.
    stride = torch.empty(1, 1, *strides, device="meta")
    left, right, top, bottom = _sides(stride, weight.shape[2:], strides, dilations, pads, auto_pad)
    if (left, top) == (right, bottom):
        return torch.conv_transpose2d(
            x, weight, bias, strides, (top, left), output_padding, group, dilations
        )
    whole = torch.conv_transpose2d(x, weight, bias, strides, 0, output_padding, group, dilations)
    return functional.pad(whole, [-left, -right, -top, -bottom])


def _pool(
    x: Tensor,
    averages: bool,
    kernel_shape: Pair,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Pair = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    adaptive: bool = False,
) -> Tensor:
    if averages and max(dilations) > 1:
        raise Untranslatable("it uses AveragePool with dilations")
    # For these, ONNX Runtime pads otherwise than ONNX says, at some sizes.
    skips = any(stride > side + 1 for stride, side in zip(strides, kernel_shape, strict=True))
    if auto_pad.startswith("SAME") and (skips or max(dilations) > 1):
        raise Untranslatable("it uses a pooling with SAME padding that leaves pixels out")
    left, right, top, bottom = sides = _sides(x, kernel_shape, strides, dilations, pads, auto_pad)
    window: tuple[Any, Any] = kernel_shape, strides
    if (left, top) == (right, bottom) and 2 * max(sides) <= min(kernel_shape):
        if averages:
            flags = bool(ceil_mode), bool(count_include_pad)
            return functional.avg_pool2d(x, *window, (top, left), *flags)
        return functional.max_pool2d(x, *window, (top, left), list(dilations), bool(ceil_mode))
    beyond = [0, 0, 0, 0]
    for axis, before, after in [(1, left, right), (0, top, bottom)] * ceil_mode:
        # A last window may reach past the padding, if it starts inside the picture.
        end, reach = before + x.shape[2 + axis], (kernel_shape[axis] - 1) * dilations[axis] + 1
        more = -(end + after - reach) % strides[axis]
        beyond[3 - 2 * axis] = more if after + more < reach else 0
    padding = [side + more for side, more in zip(sides, beyond, strict=True)]
    if not averages:
        padded = functional.pad(x, padding, value=-math.inf)
        return functional.max_pool2d(padded, *window, 0, list(dilations))
    mean = functional.avg_pool2d(functional.pad(x, padding), *window)
    if count_include_pad and not any(beyond):
        return mean
    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    counted = functional.pad(functional.pad(ones, sides, value=count_include_pad), beyond)
    return mean / functional.avg_pool2d(counted, *window)


def on_last_two(x: Tensor, axes: Sequence[int], change: Callable[[Tensor], Tensor]) -> Tensor:
    """Files from TensorFlow keep the channels last, and torch wants the height and width there."""
    if x.ndim == 4 and set(axes) <= {2, 3}:
        return change(x)
    if x.ndim == 4 and set(axes) <= {1, 2}:
        return change(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    raise Untranslatable("it resizes or mirrors more than an image's height and width")


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    pads, axes = numbers(pads), [axis % x.ndim for axis in numbers(axes)] or range(x.ndim)
    sides = {axis: pads[i :: len(axes)] for i, axis in enumerate(axes) if any(pads[i :: len(axes)])}
    if not sides:
        return x
    if mode == "constant":
        flat = [
            n for axis in range(x.ndim - 1, min(sides) - 1, -1) for n in sides.get(axis, (0, 0))
        ]
        return functional.pad(x, flat, value=sum(numbers(value)))
    across, down = (sides.get(axis - (1 in sides), (0, 0)) for axis in (3, 2))
    return on_last_two(x, [*sides], lambda x: functional.pad(x, [*across, *down], _PAD_MODES[mode]))


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR" and x.shape[1] > blocksize**2:
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    packed = torch.pixel_unshuffle(x, blocksize)
    return packed.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    """Opset 20 has renamed `bilinear` and `bicubic`."""
    if x.ndim != 4:
        raise Untranslatable("it uses GridSample on more than two dimensions")
    mode = mode if mode == "nearest" else f"bi{mode.removeprefix('bi')}"
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, **options: _pool(x, False, **options),
    "AveragePool": lambda x, **options: _pool(x, True, **options),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "Pad": _pad,
    "GridSample": _grid_sample,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
