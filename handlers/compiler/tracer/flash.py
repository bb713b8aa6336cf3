"""Finds attention that is spelt out inside a graph break, so that its scores are never stored.

They can be hundreds of times as large as a feature map. Fused attention takes them in blocks,
and the separate steps are dropped unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..attention import attend
from ..graph import Node
from ..values import TorchCall
from .traced import Traced

_PRODUCTS = {"matmul", "bmm"}


@dataclass(frozen=True)
class _Scores:
    queries: Node
    transposed_keys: Node
    scale: float = 1.0
    bias: Tensor | None = None
    has_softmax: bool = False


class FlashAttention:
    def __init__(self) -> None:
        self._scores: dict[Node, _Scores] = {}

    def follow(self, name: str, args: Sequence[Any], node: Node) -> Node:
        """Gets each operator of a break with its node, and returns that node or a quicker one."""
        if len(args) < 2 or not isinstance(args[0], Traced) or args[0].dtype != torch.float32:
            return node
        first, second = args[:2]
        scores = self._scores.get(first.node)
        if name in _PRODUCTS and _are_batches_of_matrices(first, second):
            if scores and scores.has_softmax:
                tokens = scores.queries, scores.transposed_keys, second.node
                call, inputs = TorchCall.of(attend, *tokens, scores.scale, scores.bias)
                return replace(node.having(call=call), inputs=inputs)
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
        return replace(scores, bias=second[(None,) * (4 - second.ndim)]) if keeps_shape else None
    return None
