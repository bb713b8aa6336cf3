"""ONNX's operators over an image's height and width, in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Pair = Sequence[int]

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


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
) -> Tensor:
    left, right, top, bottom = sides = _sides(x, kernel_shape, strides, dilations, pads, auto_pad)
    is_even = (left, top) == (right, bottom) and 2 * max(sides) <= min(kernel_shape)
    window: tuple[Any, Any, Any] = kernel_shape, strides, (top, left) if is_even else 0
    if not averages:
        padded = x if is_even else functional.pad(x, sides, value=-math.inf)
        return functional.max_pool2d(padded, *window, list(dilations), bool(ceil_mode))
    if is_even:
        return functional.avg_pool2d(x, *window, bool(ceil_mode), bool(count_include_pad))

    def mean(values: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(values, sides), *window, bool(ceil_mode))

    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    return mean(x) if count_include_pad else mean(x) / mean(ones)


def _on_last_two(x: Tensor, axes: Sequence[int], change: Callable[[Tensor], Tensor]) -> Tensor:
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
    return _on_last_two(
        x, [*sides], lambda x: functional.pad(x, [*across, *down], _PAD_MODES[mode])
    )


def _resize(
    x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **options: Any
) -> Tensor:
    if options.get("antialias") or options.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Untranslatable("it uses Resize with antialiasing or an aspect ratio")
    axes = [axis % x.ndim for axis in options.get("axes", range(x.ndim))]
    ratios = dict(zip(axes, numbers(scales), strict=False))
    wanted = dict(zip(axes, numbers(sizes), strict=False))
    wanted = wanted or {axis: math.floor(x.shape[axis] * ratio) for axis, ratio in ratios.items()}
    changed = [axis for axis, side in wanted.items() if side != x.shape[axis]]
    both = (1, 2) if 1 in changed else (2, 3)
    size = [wanted.get(axis, x.shape[axis]) for axis in both]
    factors = [ratios.get(axis, 1.0) for axis in both] if ratios else None
    if not changed:
        return x
    return _on_last_two(x, changed, lambda image: _interpolate(image, size, factors, **options))


def _interpolate(
    x: Tensor,
    size: list[int],
    factors: list[float] | None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    **_: Any,
) -> Tensor:
    places, old = coordinate_transformation_mode.removeprefix("pytorch_"), x.shape[2:]
    ratios = factors or [size[i] / old[i] for i in (0, 1)]
    if mode == "nearest":
        picks = [_nearest(old[i], size[i], ratios[i], places, nearest_mode) for i in (0, 1)]
        for name, offset in ("nearest", 0), ("nearest-exact", 0.5):
            own = (((np.arange(size[i]) + offset) * old[i] // size[i]) for i in (0, 1))
            if all(map(np.array_equal, picks, own)):
                return functional.interpolate(x, size, mode=name)
        return x[:, :, picks[0]][:, :, :, picks[1]]
    name = f"bi{mode}" if cubic_coeff_a == -0.75 or mode == "linear" else ""
    if name and places == "align_corners":
        return functional.interpolate(x, size, mode=name, align_corners=True)
    if name and places == "half_pixel":
        return functional.interpolate(x, None if factors else size, factors, name)
    if (
        name == "bilinear"
        and places == "asymmetric"
        and ratios == [size[i] / old[i] for i in (0, 1)]
    ):
        # TensorFlow 1's way. With one more pixel on each side, the corners line up.
        longer = functional.pad(x, (0, 1, 0, 1), "replicate")
        resized = functional.interpolate(
            longer, [n + 1 for n in size], mode=name, align_corners=True
        )
        return resized[:, :, :-1, :-1]
    raise Untranslatable(f"it uses Resize in the mode {mode} with {places} coordinates")


def _nearest(old: int, new: int, ratio: float, places: str, rounding: str) -> Any:
    index = np.arange(new)
    positions = {
        "asymmetric": index / ratio,
        "half_pixel": (index + 0.5) / ratio - 0.5,
        "tf_half_pixel_for_nn": (index + 0.5) / ratio,
        "align_corners": index * (old - 1) / max(new - 1, 1),
    }
    if places not in positions:
        raise Untranslatable(f"it uses Resize with {places} coordinates")
    return _ROUNDINGS[rounding](positions[places].round(6)).clip(0, old - 1).astype(np.int64)


def _upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    places = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, scales, mode=mode, **places)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR" and x.shape[1] > blocksize**2:
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    packed = torch.pixel_unshuffle(x, blocksize)
    return packed.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, **options: _pool(x, False, **options),
    "AveragePool": lambda x, **options: _pool(x, True, **options),
    "GlobalMaxPool": lambda x: x.amax((2, 3), keepdim=True),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _upsample,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
