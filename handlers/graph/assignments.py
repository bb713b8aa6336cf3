"""Follows the ways of writing into a tensor that only Python can see, with graph breaks.

A network may make a tensor itself and then change it in place with the image. It may assign to a
part of a tensor that torch has worked out. Or it may write `a[mask] = f(b[mask])`, as conversions
between colour spaces usually do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .breaks import Breaks, hollow, is_eager
from .nodes import Branches, Constant, Eager, Graph, Opaque, Summary
from .traced import Traced, require_fresh, traced_in


class Assignments(TorchFunctionMode):
    def __init__(self, breaks: Breaks) -> None:
        super().__init__()
        self._breaks = breaks
        self._stand_ins: dict[int, tuple[Tensor, Traced]] = {}
        """Each is kept beside its tensor, so that no other can get that one's id."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._stand_ins:
            args, kwargs = pytree.tree_map_only(Tensor, self._current, (args, kwargs))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__getitem__" and _is_a_mask(args[1]):
            picked = self.picked(func, *args)
            picked.is_plain = _covers(args[1], args[0])
            return picked
        if name == "__setitem__" and _is_a_mask(args[1]):
            return self._assign_under(self._followed(args[0]), *args[1:])
        if name == "__setitem__" and is_eager(args[0]):
            return self._assign(*args)
        if _Picked in types:
            return self.picked(func, *args, **kwargs)
        if _is_in_place(name) and args and type(args[0]) is Tensor and [*traced_in(args[1:])]:
            args = (self._followed(args[0]), *args[1:])
        return func(*args, **kwargs)

    def picked(self, function: Callable[..., Any], *operands: Any, **options: Any) -> _Picked:
        """The result of a function whose operands or result have a size that the picture sets."""
        is_nested = any(isinstance(each, list | tuple) for each in operands)
        has_tensors = any(isinstance(each, Tensor | _Picked) for each in options.values())
        if is_nested or has_tensors or _is_in_place(function.__name__):
            raise Opaque(f"it uses {function.__name__} on pixels that a mask picked")
        require_fresh(traced_in(operands))
        summaries = list(map(self._summary, operands))
        return _Picked(Eager(lambda *given: function(*given, **options), summaries=summaries), self)

    def _assign_under(self, target: Traced, mask: Traced, values: Any) -> None:
        node = self.picked(_written, target, mask, values).node
        if isinstance(values, _Picked) and values.is_plain and _covers(mask, target):
            source, picking = values.node.summaries
            if picking is node.summaries[1]:  # `a[mask] = b[mask]`, for which nothing need move
                node = Eager(torch.where, summaries=[picking, source, node.summaries[0]])
        target.overwrite(hollow(node, target, target.device))

    def _assign(self, target: Traced, index: Any, value: Any) -> None:
        operands, structure = pytree.tree_flatten((target, index, value))
        require_fresh(traced_in(operands))
        node = _Assigned(structure.unflatten, summaries=list(map(self._summary, operands)))
        target.overwrite(hollow(node, target, target.device))

    def _summary(self, operand: Any) -> Summary:
        if isinstance(operand, Traced):
            operand = self._breaks.whole(operand)
        return operand.node if isinstance(operand, Traced | _Picked) else Constant(operand)

    def _followed(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced):
            return tensor
        stand_in = hollow(Eager(tensor.clone().detach), tensor, tensor.device)
        self._stand_ins[id(tensor)] = tensor, stand_in
        return stand_in

    def _current(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), (tensor, tensor))[1]


class _Assigned(Eager):
    """A tensor after an assignment to a part of it."""

    def __init__(self, arranged: Callable[..., Any], summaries: list[Summary]) -> None:
        super().__init__(self._write, summaries=summaries)
        self._arranged, self.copies = arranged, True

    def _write(self, *operands: Any) -> Tensor:
        target, index, value = self._arranged(operands)
        target = target.clone() if self.copies else target
        target[index] = value
        return target


def spare_copies(graph: Graph) -> Graph:
    """Or a network that fills a picture patch by patch would copy all of it for each patch."""
    for node in graph.nodes:
        if isinstance(node, _Assigned) and isinstance(earlier := node.summaries[0], _Assigned):
            node.copies = graph.readers[earlier] > 1
    return graph


class _Picked:
    """The values that a mask picks, or something worked out from them.

    How many they are depends on the picture. So this is no tensor, whose size Python could read:
    it can only take part in arithmetic, and be written back under a mask.
    """

    def __init__(self, node: Eager, owner: Assignments) -> None:
        self.node, self.owner = node, owner
        self.is_plain = False
        """Whether they are just what a mask picked from an fp32 tensor of its own shape."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Makes torch's functions accept it. `Assignments` then answers for them."""
        return NotImplemented

    def __bool__(self) -> bool:
        raise Branches

    def __eq__(self, other: object) -> bool:
        raise Opaque("it compares pixels that a mask picked")

    def __getattr__(self, name: str) -> Any:
        raise Opaque(f"it uses {name} on pixels that a mask picked")


def _operator(name: str) -> Callable[..., _Picked]:
    return lambda self, *other: self.owner.picked(getattr(Tensor, name), self, *other)


for _name in "add", "sub", "mul", "truediv", "mod", "pow":
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(_Picked, _method, _operator(_method))


def _written(target: Tensor, mask: Tensor, values: Any) -> Tensor:
    target = target.clone()
    target[mask] = values
    return target


def _is_a_mask(index: Any) -> bool:
    return isinstance(index, Traced) and index.dtype == torch.bool


def _covers(mask: Tensor, tensor: Tensor) -> bool:
    return mask.shape == tensor.shape and tensor.dtype == torch.float32


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
