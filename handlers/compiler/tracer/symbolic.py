"""Follows the calls in which torch would ask a symbol for its value before any rule saw them."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..symbols import SYMBOLIC, hint
from . import rules, views
from .traced import is_feature_map


class SymbolicCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args:
            leaves = pytree.tree_leaves(args[0])
            if len(leaves) == 1 and isinstance(leaves[0], SYMBOLIC):
                like = func(pytree.tree_map(hint, args[0]), *args[1:], **kwargs)
                symbol: Any = leaves[0]
                return torch.full(like.shape, symbol, dtype=like.dtype, device=like.device)
        is_pooling = func is functional.adaptive_max_pool2d and is_feature_map(args[0])
        if is_pooling and None not in pytree.tree_map(hint, pytree.tree_leaves(args[1])):
            named = {"self": views.as_image(args[0]), "output_size": args[1]}
            if not args[0].stale and (pooled := rules.adaptive_max_pool(func, named)):
                return pooled[0]
        return func(*args, **kwargs)
