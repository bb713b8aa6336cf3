"""Follows the ways of writing into a tensor that only Python can see, with graph breaks.

A network may make a tensor itself and then change it in place with the image. It may assign to a
part of a tensor that torch has worked out. Or it may write `a[mask] = f(b[mask])`, as conversions
between colour spaces usually do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..graph import Branches, Node, Op, Unsupported
from ..values import TorchCall
from .breaks import Breaks, hollow, in_torch, is_eager
from .traced import Traced, require_fresh, traced_in

_MASKED, _ASSIGNED = "it picks pixels with a mask", "it overwrites part of a tensor"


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
        if _is_in_place(name) and args and type(args[0]) is Tensor and traced_in(args[1:]):
            args = (self._followed(args[0]), *args[1:])
        return func(*args, **kwargs)

    def picked(self, function: Callable[..., Any], *operands: Any, **options: Any) -> _Picked:
        """The result of a function whose operands or result have a size that the picture sets."""
        is_nested = any(isinstance(each, list | tuple) for each in operands)
        has_tensors = any(isinstance(each, Tensor | _Picked) for each in options.values())
        if is_nested or has_tensors or _is_in_place(function.__name__):
            raise Unsupported(f"it uses {function.__name__} on pixels that a mask picked")
        require_fresh(traced_in(operands))
        call, inputs = TorchCall.of(function, *map(self._node, operands), **options)
        return _Picked(Node(Op.BREAK, inputs, (), attributes={"call": call, "why": _MASKED}), self)

    def _assign_under(self, target: Traced, mask: Traced, values: Any) -> None:
        node = self.picked(assigned, target, mask, values).node
        is_plain = isinstance(values, _Picked) and values.is_plain and _covers(mask, target)
        if is_plain and values.node.inputs[-1] is node.inputs[1]:
            # This is `a[mask] = b[mask]`, for which nothing need move.
            source, picking = values.node["call"].filled(values.node.inputs)
            node = in_torch(
                (), node.dtype, torch.where, picking, source, node.inputs[0], why=_MASKED
            )
        node = replace(node, shape=tuple(target.shape), dtype=target.dtype)
        target.overwrite(hollow(node, target.device))

    def _assign(self, target: Traced, index: Any, value: Any) -> None:
        require_fresh(traced_in(pytree.tree_leaves((target, index, value))))
        operands = pytree.tree_map(self._node, (target, index, value))
        node = in_torch(target.shape, target.dtype, assigned, *operands, why=_ASSIGNED)
        target.overwrite(hollow(node, target.device))

    def _node(self, operand: Any) -> Any:
        operand = self._breaks.whole(operand) if isinstance(operand, Traced) else operand
        return operand.node if isinstance(operand, Traced | _Picked) else operand

    def _followed(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced):
            return tensor
        node = in_torch(tensor.shape, tensor.dtype, Tensor.detach, tensor.clone(), why=_ASSIGNED)
        self._stand_ins[id(tensor)] = tensor, hollow(node, tensor.device)
        return self._current(tensor)  # type: ignore[return-value]

    def _current(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), (tensor, tensor))[1]


def assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    return assigned_in_place(target.clone(), index, value)


def assigned_in_place(target: Tensor, index: Any, value: Any) -> Tensor:
    target[index] = value
    return target


class _Picked:
    """The values that a mask picks, or something worked out from them.

    How many they are depends on the picture. So this is no tensor, whose size Python could read:
    it can only take part in arithmetic, and be written back under a mask.
    """

    def __init__(self, node: Node, owner: Assignments) -> None:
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
        raise Unsupported("it compares pixels that a mask picked")

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"it uses {name} on pixels that a mask picked")


def _operator(name: str) -> Callable[..., _Picked]:
    return lambda self, *other: self.owner.picked(getattr(Tensor, name), self, *other)


for _name in "add", "sub", "mul", "truediv", "mod", "pow":
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(_Picked, _method, _operator(_method))


def _is_a_mask(index: Any) -> bool:
    return isinstance(index, Traced) and index.dtype == torch.bool


def _covers(mask: Tensor, tensor: Tensor) -> bool:
    return mask.shape == tensor.shape and tensor.dtype == torch.float32


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
