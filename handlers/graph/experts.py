"""Follows a mixture of experts, which picks layers from a `ModuleList` by what the picture shows.

All of the experts are recorded, and the results of those that were not picked are multiplied by
zero. So one recording holds for every picture.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .nodes import Opaque
from .traced import Traced, traced_in


class _Experts(nn.ModuleList):
    def __getitem__(self, index: Any) -> Any:
        is_picked = isinstance(index, Traced)
        return partial(self._run, index) if is_picked else super().__getitem__(index)

    def _run(self, index: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        inputs = list(traced_in(pytree.tree_leaves((args, kwargs))))
        nodes = [tensor.node for tensor in inputs]
        first, *others = results = [expert(*args, **kwargs) for expert in self]
        if any(each.stale or each.node is not n for each, n in zip(inputs, nodes, strict=True)):
            raise Opaque("it picks one of several layers, and they overwrite their input")
        if not all(isinstance(each, Tensor) and each.shape == first.shape for each in results):
            raise Opaque("it picks one of several layers, and their results differ in shape")
        place = index.reshape(()) % len(self)
        total: Tensor = first * (place == 0).to(first.dtype)
        for number, result in enumerate(others, 1):
            total = total + result * (place == number).to(first.dtype)
        return total


def with_experts(module: Any) -> Any:
    """A twin with the same weights, whose lists of layers can be indexed by a traced tensor."""
    if not isinstance(module, nn.Module) or nn.ModuleList not in map(type, module.modules()):
        return module
    twin = copy.copy(module)
    twin._modules = {name: with_experts(child) for name, child in module._modules.items()}
    if type(twin) is nn.ModuleList:
        twin.__class__ = _Experts
    return twin
