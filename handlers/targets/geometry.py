"""Where padded, resized and pooled pixels come from. It follows the whole image, never a band."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..compiler.graph import Node
from ..compiler.symbols import Sizes
from .interface import Span

Indices = NDArray[np.int64]
NEAREST = {
    "nearest": torch.ops.aten.upsample_nearest2d.default,
    "nearest-exact": torch.ops.aten._upsample_nearest_exact2d.default,
}


class Taps(NamedTuple):
    """Along one axis, output i is the sum over t of weights[i, t] × input[indices[i, t]]."""

    indices: Indices
    weights: NDArray[np.float32]


def clipped(top: int, bottom: int, height: int) -> Span:
    """The part of a span that lies inside a feature map, or else the nearest row."""
    top = min(max(top, 0), height - 1)
    return top, min(max(bottom, top + 1), height)


def span_of(indices: Indices) -> Span:
    return int(indices.min()), int(indices.max()) + 1


def padded_indices(length: int, before: int, after: int, mode: str) -> Indices:
    """Where each position of a padded axis comes from; -1 for constant padding."""
    index = np.arange(-before, length + after)
    if mode == "reflect":
        return length - 1 - np.abs(length - 1 - np.abs(index))
    if mode == "replicate":
        return np.minimum(np.maximum(index, 0), length - 1)
    return np.where((index >= 0) & (index < length), index, -1)


def resizing(node: Node, axis: int, sizes: Sizes) -> tuple[Hashable, ...]:
    """The arguments of `resize_taps` for a RESIZE, down (0) or across (1)."""
    keys = ("patch", "gaps") if "patch" in node.attributes else ("factors",)
    details = (node[key][axis] for key in keys)
    lengths = node.inputs[0].shape[1 + axis], node.shape[1 + axis]
    return sizes((node["mode"], *lengths, node.attributes.get("align_corners"), *details))


@lru_cache(64)
def resize_taps(mode: str, length: int, new_length: int, aligned: bool, *details: Any) -> Taps:
    """Follows torch's fp32 arithmetic, so that bands land on the same positions as whole images."""
    weights = np.ones((new_length, 1), np.float32)
    if mode in {"spaced", "closed"}:
        (side, gap), position = details, np.arange(new_length)[:, None]
        if mode == "closed":
            return Taps(position + position // side * gap, weights)
        number, place = np.divmod(position, side + gap)
        return Taps(number * side + np.minimum(place, side - 1), weights * (place < side))
    (factor,) = details
    if mode in NEAREST:
        ramp = torch.arange(length, dtype=torch.float32, device="cpu").view(1, 1, -1, 1)
        picked = NEAREST[mode](ramp, [new_length, 1], factor, None)
        return Taps(picked.view(-1, 1).long().numpy(), weights)
    places = np.arange(new_length, dtype=np.float32)
    source: Any
    if aligned:
        source = places * (np.float32(length - 1) / np.float32(max(new_length - 1, 1)))
    else:
        ratio = np.float32(1 / factor) if factor else np.float32(length) / np.float32(new_length)
        source = (places + np.float32(0.5)) * ratio - np.float32(0.5)
    if mode == "bilinear" and length == new_length:
        source = places
    offsets = np.array([0, 1] if mode == "bilinear" else [-1, 0, 1, 2])
    indices = np.floor(source).astype(np.int64)[:, None] + offsets
    distance = np.abs(indices - source[:, None])
    shares = 1 - distance if mode == "bilinear" else _cubic(distance)
    return Taps(indices.clip(0, length - 1), shares.astype(np.float32))


def pooling_extents(node: Node, axis: int, sizes: Sizes) -> Indices:
    """For each window of a MAX_POOL along an axis, where it starts and where it ends."""
    length, count = sizes((node.inputs[0].shape[1 + axis], node.shape[1 + axis]))
    if "kernel" not in node.attributes:
        edges = np.arange(count + 1) * length
        return np.stack([edges[:-1] // count, -(-edges[1:] // count)], 1)
    firsts = np.arange(count) * node["stride"][axis] - node["padding"][axis]
    return np.stack([firsts, firsts + node["kernel"][axis]], 1).clip(0, length)


def _cubic(x: NDArray[np.float64], a: float = -0.75) -> NDArray[np.float64]:
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((x - 5) * x + 8) * x * a - 4 * a)
