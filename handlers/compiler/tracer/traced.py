"""A tensor that holds no data and records what a network does to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...devices.dispatch import LightDispatchMode
from ..graph import Node, Op, Unsupported
from ..layout import Layout
from ..symbols import SYMBOLIC

Arguments = dict[str, Any]
"""An operator's arguments by their names, defaults included."""
Rule = Callable[[Any, Arguments], Any]
"""Records an operator. It returns None for a form that it leaves to other rules."""
Record = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes an operator with its arguments, and adds it to the graph."""


class Traced(Tensor):
    node: Any
    """A node, or a half-finished attention."""
    example: Tensor
    """Stands in for the value when a result's shape is needed. For a feature map, one pixel."""
    arrangement: Layout | None
    """How it shows its node, unless that is as a value or as a plain 1×C×H×W image."""
    aliases: list[Traced]
    """Every tensor that shares its memory, in one list that they all hold."""
    channels_of: tuple[Traced, int] | None
    """If it is a run of another tensor's channels: that tensor, and the first of them."""
    stale: bool
    """Whether it has been changed through an alias, in a way that `node` does not show."""
    origin: Any
    """For a half-finished attention, what a graph break needs to work it out."""

    record: ClassVar[Callable[..., Any]]
    """Adds one operator to the graph. `trace` sets it, because its rules make these tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # switched off

    @staticmethod
    def __new__(
        cls: type[Traced], node: Any, example: Tensor, arrangement: Layout | None = None
    ) -> Traced:
        shape: tuple[int, ...] = example.shape
        if isinstance(node, Node) and node.is_map:
            shape = (1, *node.shape)
            if arrangement and arrangement == Layout.plain(node.shape):
                arrangement = None
        shape = arrangement.shape if arrangement else shape
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=example.dtype, device=example.device)
        self.node, self.example, self.arrangement = node, example, arrangement
        self.aliases, self.channels_of, self.stale = [], None, False
        self.origin = None
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.record(op, args, kwargs or {})

    @property
    def feature_map(self) -> Node:
        if not is_feature_map(self):
            raise Unsupported("it turns a pooled value back into an image")
        return self.node

    @property
    def placing(self) -> Layout:
        return self.arrangement or Layout.plain(self.feature_map.shape)

    def plain(self) -> Traced:
        """Its feature map as 1×C×H×W."""
        return Traced(self.feature_map, self.example)

    def now(self) -> Traced:
        """A twin that an operator in place does not change."""
        twin = Traced(self.node, self.example, self.arrangement)
        twin.origin = self.origin
        return twin

    def arranged(self, layout: Layout) -> Traced:
        return Traced(self.node, self.example, layout)

    def following(self, feature_map: Node) -> Traced:
        """A traced tensor for a feature map of this one's type and device."""
        same = feature_map.shape[0] == self.example.shape[1]
        pixel = self.example if same else self.example.new_ones(1, feature_map.shape[0], 1, 1)
        return Traced(feature_map, pixel)

    def then(self, op: Op, *others: Node, **attributes: Any) -> Traced:
        return self.following(self.feature_map.then(op, *others, **attributes))

    def add_view(self, view: Traced) -> None:
        self.aliases += [view] if self.aliases else [self, view]
        view.aliases = self.aliases

    def overwrite(self, value: Traced) -> None:
        changed: list[tuple[Traced, Any]] = [(self, value)]
        if self.channels_of:
            whole, first = self.channels_of
            parts = [whole[:, :first], value, whole[:, first + self.shape[1] :]]
            changed.append((whole, torch.cat([part for part in parts if part.shape[1]], 1)))
        for alias in self.aliases:
            alias.stale = True
        for tensor, new in changed:
            tensor.node, tensor.example, tensor.arrangement = new.node, new.example, new.arrangement
            tensor.stale, tensor.origin = False, new.origin

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Traced{tuple(self.shape)}"


class Recording(LightDispatchMode):
    """Hands operators to `Traced` before torch does, which would first import DTensor.

    That takes most of a second, and tens of megabytes in every worker.
    """

    def __init__(self, is_symbolic: bool) -> None:
        super().__init__()
        self._is_symbolic, self._written = is_symbolic, set[int]()
        """The network's own storages that it writes to. Another run may write other values."""

    def _own_copy(self, value: Tensor) -> Tensor:
        is_written = not isinstance(value, Traced) and _storage(value) in self._written
        return value.clone() if is_written else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            if self._written:
                args, kwargs = mapped(self._own_copy, args, kwargs or {}, Tensor)
            with self:  # a rule calls operators too
                return types[0].__torch_dispatch__(op, types, args, kwargs)
        if self._is_symbolic and any(isinstance(each, SYMBOLIC) for each in flat(args, kwargs)):
            with self:
                return Traced.record(op, args, kwargs or {})
        # What a forward pass makes is an inference tensor. Any other belongs to the network.
        own = args[0] if op._schema.is_mutable and args else None
        if not isinstance(own, Tensor) or own.is_inference():
            return op(*args, **(kwargs or {}))
        before, result = own.clone(), op(*args, **(kwargs or {}))
        if not torch.equal(own, before):  # a plan refers to it, and would see another run's value
            raise Unsupported("it changes a tensor of its own in every run")
        self._written |= {_storage(own)}
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_feature_map(value: object) -> bool:
    return isinstance(value, Traced) and isinstance(value.node, Node) and value.node.is_map


def is_value(value: object) -> bool:
    return isinstance(value, Traced) and isinstance(value.node, Node) and not value.node.is_map


def require_fresh(tensors: Iterable[Traced]) -> None:
    if any(tensor.stale for tensor in tensors):
        raise Unsupported("it overwrites part of a tensor")


def flat(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> Iterator[Any]:
    for value in (*args, *(kwargs or {}).values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def traced_in(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> list[Traced]:
    return [each for each in flat(args, kwargs) if isinstance(each, Traced)]


def mapped(
    function: Callable[[Any], Any],
    args: Iterable[Any],
    kwargs: Mapping[str, Any],
    kinds: Any = Traced,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An operator's arguments, with `function` applied to those of these kinds."""

    def each(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [each(part) for part in value]
        return function(value) if isinstance(value, kinds) else value

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def slice_bounds(a: Arguments) -> tuple[int, int]:
    """Where a slice starts and ends. `slice.indices` would pin a symbolic length."""
    length = a["self"].shape[a["dim"]]

    def placed(index: int | None, default: int) -> int:
        index = default if index is None else index + length if index < 0 else index
        if isinstance(index, torch.SymInt) and index is not length:  # as where a padding is cut off
            return torch.sym_min(index, length) if index > 0 else 0
        return 0 if index <= 0 else length if index >= length else index

    return placed(a["start"], 0), placed(a["end"], length)


def all_equal(items: Sequence[Any]) -> bool:
    """Symbolic sizes cannot go into a set."""
    return all(item == items[0] for item in items[1:])
