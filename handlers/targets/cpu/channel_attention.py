"""The values of channel attention, in as few calls as can be.

Each follows a kernel that has pushed Python out of the caches, which makes every call slow.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ...compiler.graph import Node, Op
from ...compiler.values import pixel_linear
from ..interface import Launch, Values


def quicker(node: Node, usual: Launch) -> Launch:
    """A launch that gives the same value as `usual`."""
    if node.op is Op.REDUCE and node["name"] == "mean" and node.fp32:
        moments, shape = node.inputs[0], node["like"].shape
        if moments.op is Op.MOMENTS and shape.numel() == moments.shape[1]:
            return _means(node, moments.inputs[0], tuple(shape), usual)
    if node.op is Op.COEFFICIENTS and node["name"] == "mul" and node.inputs[0].fp32:
        return _scales(node, node.inputs[0], node.shape)
    if node.op is Op.TORCH and node["call"].function is pixel_linear and node.fp32:
        _, weight, bias = node["call"].leaves
        if node.shape[0] == 1 and node["call"].places == (0,):
            return _product(node, weight, bias)
    return usual


def _means(node: Node, feature_map: Node, shape: tuple[int, ...], usual: Launch) -> Launch:
    def launch(values: Values) -> None:
        if values.smoothing:
            usual(values)
        else:
            values[node] = torch.from_numpy(
                values[feature_map].table[0].astype("f4").reshape(shape)
            )

    return launch


def _product(node: Node, weight: Tensor, bias: Tensor | None) -> Launch:
    (pixel,), matrix = node.inputs, weight.detach().numpy()
    offsets = np.float32(0) if bias is None else bias.detach().numpy()

    def launch(values: Values) -> None:
        # torch takes twice as long, and `matrix @` would start threads of its own.
        sums = np.einsum("ij,j", matrix, values[pixel].numpy().ravel()) + offsets
        values[node] = torch.from_numpy(sums.reshape(1, -1, 1, 1))

    return launch


def _scales(node: Node, operand: Node, shape: tuple[int, ...]) -> Launch:
    def launch(values: Values) -> None:
        rows = np.zeros(shape, "f4")
        rows[0] = values[operand].numpy().ravel()
        values[node] = torch.from_numpy(rows)

    return launch
