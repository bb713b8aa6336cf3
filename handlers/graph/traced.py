"""A tensor that holds no data and records what a network does to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..core.dispatch import LightDispatchMode
from .layout import Layout
from .nodes import FeatureMap, Opaque

Arguments = dict[str, Any]
"""An operator's arguments by their names, defaults included."""
Record = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes an operator with its arguments, and adds it to the graph."""


class Traced(Tensor):
    node: Any
    """A feature map, a summary, or a half-finished attention."""
    example: Tensor
    """Stands in for the value when a result's shape is needed. For a feature map, one pixel."""
    arrangement: Layout | None
    """How it shows its node, unless that is as a summary or as a plain 1×C×H×W image."""
    aliases: list[Traced]
    """Every tensor that shares its memory, in one list that they all hold."""
    channels_of: tuple[Traced, int] | None
    """If it is a run of another tensor's channels: that tensor, and the first of them."""
    stale: bool
    """Whether it has been changed through an alias, in a way that `node` does not show."""
    origin: Any
    """For a half-finished attention, what a graph break needs to work it out."""

    record: ClassVar[Callable[..., Any]]
    """Adds one operator to the graph. `capture` sets it, because its rules make these tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # switched off

    @staticmethod
    def __new__(
        cls: type[Traced], node: Any, example: Tensor, arrangement: Layout | None = None
    ) -> Traced:
        shape: tuple[int, ...] = example.shape
        if isinstance(node, FeatureMap):
            shape, node.fp32 = (1, *node.shape), example.dtype == torch.float32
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
    def feature_map(self) -> FeatureMap:
        if not isinstance(self.node, FeatureMap):
            raise Opaque("it turns a pooled value back into an image")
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

    def following(self, feature_map: FeatureMap) -> Traced:
        """A traced tensor for a feature map of this one's type and device."""
        same = feature_map.shape[0] == self.example.shape[1]
        pixel = self.example if same else self.example.new_ones(1, feature_map.shape[0], 1, 1)
        return Traced(feature_map, pixel)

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

    _written: frozenset[int] = frozenset()
    """The storages of the network's own that it writes to. Another run may write other values."""

    def _own_copy(self, value: Tensor) -> Tensor:
        is_written = not isinstance(value, Traced) and _storage(value) in self._written
        return value.clone() if is_written else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            if self._written:
                args, kwargs = pytree.tree_map_only(Tensor, self._own_copy, (args, kwargs))
            with self:  # a rule calls operators too
                return types[0].__torch_dispatch__(op, types, args, kwargs)
        # What a forward pass makes is an inference tensor. Any other belongs to the network.
        own = args[0] if op._schema.is_mutable and args else None
        if not isinstance(own, Tensor) or own.is_inference():
            return op(*args, **(kwargs or {}))
        before, result = own.clone(), op(*args, **(kwargs or {}))
        if not torch.equal(own, before):  # a plan refers to it, and would see another run's value
            raise Opaque("it changes a tensor of its own in every run")
        self._written |= {_storage(own)}
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_feature_map(value: object) -> bool:
    return isinstance(value, Traced) and isinstance(value.node, FeatureMap)


def require_fresh(tensors: Iterable[Traced]) -> None:
    if any(tensor.stale for tensor in tensors):
        raise Opaque("it overwrites part of a tensor")


def traced_in(values: Iterable[Any]) -> Iterator[Traced]:
    for value in values:
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Traced):
                yield each
