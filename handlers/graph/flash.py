"""Finds attention that is spelt out inside a graph break, so that its scores are never stored.

They can be hundreds of times as large as a feature map. torch's fused attention takes them in
blocks, and the separate steps are dropped unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .nodes import Eager, Summary
from .traced import Traced

_PRODUCTS = {"matmul", "bmm"}


@dataclass(frozen=True)
class _Scores:
    queries: Summary
    transposed_keys: Summary
    scale: float = 1.0
    bias: Tensor | None = None
    has_softmax: bool = False


class FlashAttention:
    def __init__(self) -> None:
        self._scores: dict[Summary, _Scores] = {}

    def follow(self, name: str, args: Sequence[Any], node: Eager) -> Eager:
        """Gets each operator of a break with its node, and returns that node or a quicker one."""
        if len(args) < 2 or not isinstance(args[0], Traced) or args[0].dtype != torch.float32:
            return node
        first, second = args[:2]
        scores = self._scores.get(first.node)
        if name in _PRODUCTS and _are_batches_of_matrices(first, second):
            if scores and scores.has_softmax:
                sources = [scores.queries, scores.transposed_keys, second.node]
                return Eager(partial(_attend, scores.scale, scores.bias), summaries=sources)
            if second.shape[-1] > 2 * first.shape[-1]:  # otherwise the scores are small anyway
                self._scores[node] = _Scores(first.node, second.node)
        elif scores and name == "dropout" and not args[2]:  # outside training it does nothing
            self._scores[node] = scores
        elif scores and not scores.has_softmax and (later := _after(scores, name, args)):
            self._scores[node] = later
        return node


def _are_batches_of_matrices(first: Traced, second: Any) -> bool:
    is_alike = isinstance(second, Traced) and first.shape[:-2] == second.shape[:-2]
    return is_alike and first.ndim in {3, 4}


def _after(scores: _Scores, name: str, args: Sequence[Any]) -> _Scores | None:
    first, second, *others = args
    if any(others):
        return None
    if name in {"softmax", "_softmax"} and second in {-1, first.ndim - 1}:
        return replace(scores, has_softmax=True)
    if scores.bias is not None:
        return None
    if name in {"mul", "div"} and isinstance(second, int | float) and second > 0:
        return replace(scores, scale=scores.scale * (second if name == "mul" else 1 / second))
    is_constant = isinstance(second, Tensor) and not isinstance(second, Traced)
    if name == "add" and is_constant and second.dtype == first.dtype:
        keeps_shape = torch.broadcast_shapes(first.shape, second.shape) == first.shape
        return replace(scores, bias=second) if keeps_shape else None
    return None


def _attend(
    scale: float, bias: Tensor | None, queries: Tensor, transposed_keys: Tensor, values: Tensor
) -> Tensor:
    # torch fuses only four dimensions, and only heads that are all equally deep.
    depth = max(queries.shape[-1], values.shape[-1])

    def padded(tokens: Tensor) -> Tensor:
        tokens = functional.pad(tokens, (0, depth - tokens.shape[-1])).contiguous()
        return tokens if tokens.ndim == 4 else tokens[None]

    mask = None if bias is None else bias[(None,) * (4 - bias.ndim)]
    mixed = functional.scaled_dot_product_attention(
        padded(queries), padded(transposed_keys.mT), padded(values), mask, scale=scale
    )
    return mixed[..., : values.shape[-1]].reshape(*queries.shape[:-1], -1)
