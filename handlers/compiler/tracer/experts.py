"""Follows a mixture of experts, which picks layers from a `ModuleList` by what the picture shows.

All of the experts are recorded, and the results of those that were not picked are multiplied by
zero. So one recording holds for every picture.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...translation.from_torchscript import Interpreted
from ..graph import Unsupported
from .traced import Traced, traced_in


class _Experts(nn.ModuleList):
    def __getitem__(self, index: Any) -> Any:
        is_picked = isinstance(index, Traced)
        return partial(self._run, index) if is_picked else super().__getitem__(index)

    def _run(self, index: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        inputs = traced_in(pytree.tree_leaves((args, kwargs)))
        nodes = [tensor.node for tensor in inputs]
        first, *others = results = [expert(*args, **kwargs) for expert in self]
        if any(each.stale or each.node is not n for each, n in zip(inputs, nodes, strict=True)):
            raise Unsupported("it picks one of several layers, and they overwrite their input")
        if not all(isinstance(each, Tensor) and each.shape == first.shape for each in results):
            raise Unsupported("it picks one of several layers, and their results differ in shape")
        place = index.reshape(()) % len(self)
        total: Tensor = first * (place == 0).to(first.dtype)
        for number, result in enumerate(others, 1):
            total = total + result * (place == number).to(first.dtype)
        return total


def has_experts(module: nn.Module) -> bool:
    return nn.ModuleList in map(type, module.modules())


def twin_of(module: Any, with_experts: bool, is_symbolic: bool) -> Any:
    """It has the same weights, and whatever a trace stores in it leaves the network as it was.

    `with_experts`, its lists of layers can be indexed by a traced tensor.
    """
    twins: dict[Any, Any] = {None: None}

    def made(part: Any) -> Any:
        if isinstance(part, torch.jit.ScriptModule):
            return Interpreted(part) if is_symbolic else part
        if part not in twins:
            is_a_list = with_experts and type(part) is nn.ModuleList
            twin = twins[part] = object.__new__(_Experts if is_a_list else type(part))
            for name, value in vars(part).items():
                vars(twin)[name] = value.copy() if type(value) in (dict, list) else value
            twin._modules = {name: made(child) for name, child in part._modules.items()}
        return twins[part]

    return made(module)
