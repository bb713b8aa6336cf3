"""Convolutions whose weights differ from pixel to pixel, as in KBNet.

A network spells one as an unfold and a small matrix product for each pixel. The two become one
node, which reads the neighbours where they lie.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ..graph import Op
from ..layers import pair
from ..layout import CHANNELS, Factor, Factors, Layout, merged
from .traced import Arguments, Traced, is_feature_map


def unfold(op: Any, a: Arguments) -> Tensor | None:
    """Only one that has a window for each pixel."""
    image, kernel = a["self"], pair(a["kernel_size"])
    is_centred = kernel == tuple(2 * gap + 1 for gap in pair(a["padding"]))
    if not is_centred or {*pair(a["stride"]), *pair(a["dilation"])} != {1}:
        return None
    shape = image.feature_map.with_channels(image.shape[1] * kernel[0] * kernel[1])
    unfolded: Tensor = image.then(Op.UNFOLD, shape=shape, kernel=kernel)
    return unfolded.flatten(2)


def product(weights: Traced, patches: Traced) -> Traced | None:
    """Each pixel's matrices times its own neighbours, one matrix for each group of channels."""
    node = patches.node
    are_maps = is_feature_map(patches) and is_feature_map(weights)
    if not (are_maps and node.op is Op.UNFOLD and node.fp32 and weights.ndim > 2):
        return None
    (source,), (outputs, length) = node.inputs, weights.shape[-2:]
    taps, groups = node["kernel"][0] * node["kernel"][1], node.shape[0] // length
    matrices, vectors = (_without_matrices(each) for each in (weights, patches))
    if not matrices or matrices != vectors or patches.shape[-2:] != (length, 1) or length % taps:
        return None
    by_tap = np.arange(groups * outputs * length).reshape(groups, outputs, -1, taps)
    order = tuple(by_tap.transpose(3, 1, 0, 2).ravel().tolist())
    kernels, shape = (
        weights.node.then(Op.REORDER, order=order),
        node.with_channels(groups * outputs),
    )
    result = source.then(
        Op.DYNAMIC_CONV, kernels, shape=shape, kernel=node["kernel"], groups=groups
    )
    dims = (*(_scaled(dim, length) for dim in weights.placing.dims[:-1]), ())
    return weights.following(result).arranged(replace(matrices, dims=dims))


def _without_matrices(tensor: Traced) -> Layout | None:
    """The layout of its other dimensions, if the last two are a run of a pixel's channels."""
    layout, size = tensor.placing, tensor.shape[-2] * tensor.shape[-1]
    if layout.factors([-2, -1]) != merged([Factor(CHANNELS, size, 1)]):
        return None
    return replace(layout, dims=tuple(_scaled(dim, size) for dim in layout.dims[:-2]))


def _scaled(factors: Factors, divisor: int) -> Factors:
    """The same factors, where each run of `divisor` channels has become one."""
    return tuple(
        factor._replace(stride=factor.stride // divisor) if factor.axis == CHANNELS else factor
        for factor in factors
    )
