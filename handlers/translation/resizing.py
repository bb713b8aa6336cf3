"""ONNX's Resize in torch.

Lengths and places are worked out in fp32, as ONNX Runtime does, since a last bit can decide which
pixel is the nearest. What is refused depends on the attributes alone, and so shows at any size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from ..core.tensors import Array
from .spatial import Untranslatable, numbers, on_last_two

_TORCH_CUBIC, _SMALL = -0.75, 7
_HALF = 0.5 + 1e-6
"""ONNX Runtime takes a place this close to a half for a tie."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: np.floor(x + _HALF),
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    """These two may be symbols, which `ratio` and `places` pin."""
    scale: float | None

    @property
    def ratio(self) -> np.float32:
        return np.float32(self.scale or np.float32(int(self.new)) / max(int(self.old), 1))

    @property
    def is_exact(self) -> bool:
        """Whether nothing was rounded off the new length."""
        if not self.scale or _is_plain(self.scale):
            return not self.scale or bool(self.old * self.scale == self.new)
        return math.isclose(self.ratio, self.new / self.old, rel_tol=2e-7)

    def in_small(self) -> _Axis:
        """A short axis that picks its nearest pixels alike, if it is enlarged by a power of 2."""
        factor = next((n for n in (1, 2, 4, 8) if self.new == n * self.old), None)
        is_alike = factor and self.scale in (None, factor)
        return _Axis(_SMALL, _SMALL * factor, self.scale) if factor and is_alike else self

    def places(self, coordinates: str) -> Array:
        """Where each new pixel lies among the old."""
        index = np.arange(self.new, dtype=np.float32)
        match coordinates:
            case "asymmetric":
                return index / self.ratio
            case "pytorch_asymmetric":  # ours, for a graph that stands in for its torch original
                return index * (np.float32(self.old) / self.new)
            case "pytorch_half_pixel" if self.new == 1:
                return index
            case "half_pixel" | "pytorch_half_pixel":
                return (index + 0.5) / self.ratio - 0.5
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / self.ratio
        return index * (self.old - 1) / max(self.new - 1, 1)


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    **options: Any,
) -> Tensor:
    coordinates, scales = coordinate_transformation_mode, numbers(scales)
    if options.get("antialias") or options.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Untranslatable("it uses Resize with antialiasing or an aspect ratio")
    if coordinates in {"tf_crop_and_resize", "half_pixel_symmetric"}:
        raise Untranslatable(f"it uses Resize with {coordinates} coordinates")
    axes = {}
    for index, axis in enumerate(options.get("axes", range(x.ndim))):
        old, scale = x.shape[axis], float(np.float32(scales[index])) if scales else None
        each = _Axis(old, _scaled(old, scale) if scale else numbers(sizes)[index], scale)
        if scale != 1 if scale else each.new != old:
            axes[axis % x.ndim] = each
    if all(each.old == each.new for each in axes.values()):
        return x
    if mode == "nearest":
        rounding = options.get("nearest_mode", "round_prefer_floor")
        taps = partial(_nearest, coordinates=coordinates, rounding=rounding)
    else:
        taps = partial(_weighted, coordinates=coordinates, mode=mode, **options)
    if x.ndim == 4 and (axes.keys() <= {2, 3} or axes.keys() <= {1, 2}):
        both = (1, 2) if 1 in axes else (2, 3)
        pair = [axes.get(a, _Axis(x.shape[a], x.shape[a], 1.0)) for a in both]
        if mode == "nearest":
            own = _torch_nearest(pair, taps, coordinates)
        else:
            own = _torch_weighted(pair, coordinates, mode, **options)
        if own:  # which our kernels and bands know
            return on_last_two(x, [*axes], own)
    for axis, each in axes.items():
        last = x.movedim(axis, -1)
        terms = [
            last[..., picks] if weights is None else last[..., picks] * x.new_tensor(weights)
            for picks, weights in taps(each)
        ]
        x = sum(terms[1:], terms[0]).movedim(-1, axis)
    return x


def _is_plain(scale: float) -> bool:
    """Whether fp32 multiplies a length by it without rounding."""
    return scale.is_integer() or math.frexp(scale)[0] == 0.5


def _scaled(length: int, scale: float) -> int:
    if not _is_plain(scale):
        return int(np.float32(scale) * int(length))
    return length * int(scale) if scale >= 1 else length // int(1 / scale)


def upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    """Resize before opset 11."""
    return resize(x, None, scales, None, mode, "asymmetric", nearest_mode="")


Taps = list[tuple[Array, Array | None]]
"""For each term of a sum, the old pixel that each new one takes, and its weight."""


def _nearest(axis: _Axis, coordinates: str, rounding: str) -> Taps:
    rounding = rounding or ("ceil" if axis.ratio < 1 else "floor")  # before opset 11
    picks = _ROUNDINGS[rounding](axis.places(coordinates).astype(np.float64))
    return [(picks.clip(0, axis.old - 1).astype(np.int64), None)]


def _weighted(
    axis: _Axis,
    coordinates: str,
    mode: str,
    cubic_coeff_a: float = _TORCH_CUBIC,
    exclude_outside: int = 0,
    **_: Any,
) -> Taps:
    places, a = axis.places(coordinates), cubic_coeff_a
    picks = np.floor(places) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
    far = np.abs(picks - places)
    weights = 1 - far
    if mode == "cubic":
        near = ((a + 2) * far - (a + 3)) * far**2 + 1
        weights = np.where(far <= 1, near, a * (((far - 5) * far + 8) * far - 4))
        weights *= ((picks >= 0) & (picks < axis.old)) | (not exclude_outside)
    inside = picks.clip(0, axis.old - 1).astype(np.int64)
    return list(zip(inside, weights / weights.sum(0), strict=True))


def _torch_nearest(
    pair: list[_Axis], taps: Callable[[_Axis], Taps], coordinates: str
) -> Callable[[Tensor], Tensor] | None:
    tried = pair if coordinates == "align_corners" else [each.in_small() for each in pair]
    picks = [taps(each)[0][0] for each in tried]
    for mode, offset in ("nearest", 0), ("nearest-exact", 0.5):
        own = (
            (np.arange(each.new, dtype=np.float32) + offset)
            * (np.float32(each.old) / each.new)
            // 1
            for each in tried
        )
        if all(map(np.array_equal, picks, own)):
            return partial(functional.interpolate, size=[each.new for each in pair], mode=mode)
    return None


def _torch_weighted(
    pair: list[_Axis],
    coordinates: str,
    mode: str,
    cubic_coeff_a: float = _TORCH_CUBIC,
    exclude_outside: int = 0,
    **_: Any,
) -> Callable[[Tensor], Tensor] | None:
    if mode == "cubic" and (cubic_coeff_a != _TORCH_CUBIC or exclude_outside):
        return None
    size, is_exact = [each.new for each in pair], all(each.is_exact for each in pair)
    interpolate = partial(functional.interpolate, mode=f"bi{mode}")
    if coordinates == "align_corners":
        return partial(interpolate, size=size, align_corners=True)
    if coordinates == "half_pixel" or (
        coordinates == "pytorch_half_pixel" and size[0] > 1 < size[1]
    ):
        if is_exact:
            return partial(interpolate, size=size)
        # torch copies a side that keeps its length, and rounds a length down in fp64.
        if all(each.new != each.old or each.is_exact for each in pair):
            factors = [max(float(each.ratio), (each.new + 1e-9) / each.old) for each in pair]
            return partial(interpolate, scale_factor=factors)
    if (coordinates, mode) == ("asymmetric", "linear") and is_exact:
        # TensorFlow 1's way. With one more pixel on each side, the corners line up.
        longer = partial(interpolate, size=[side + 1 for side in size], align_corners=True)
        return lambda x: longer(functional.pad(x, (0, 1, 0, 1), "replicate"))[:, :, :-1, :-1]
    return None
