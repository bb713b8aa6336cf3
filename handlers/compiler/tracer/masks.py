"""Keeps the masks of shifted windows small while a network is traced.

Such a network builds a table for every window, which takes 256 bytes a pixel or more, in every
second layer. Only four of the tables differ, so only those are made.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_SUBTRACTIONS = {torch.sub, Tensor.sub, Tensor.__sub__}
_LEAST_WINDOWS = 8


class Repeated(Tensor):
    """`tables[choice]` along the dimension `along`. It is spelt out only if it has to be."""

    tables: Tensor
    choice: Tensor
    along: int

    __torch_function__ = torch.nn.Parameter.__torch_function__  # switched off

    @staticmethod
    def __new__(cls: type[Repeated], tables: Tensor, choice: Tensor, along: int) -> Repeated:
        shape = [len(choice) if dim == along else side for dim, side in enumerate(tables.shape)]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=tables.dtype, device=tables.device)
        self.tables, self.choice, self.along = tables, choice, along
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, given = op.overloadpacket.__name__, (args, kwargs or {})
        tensors = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]
        first = next(tensor for tensor in tensors if isinstance(tensor, cls))
        is_alike = all(
            isinstance(tensor, cls)
            and tensor.choice is first.choice
            and tensor.shape == first.shape
            for tensor in tensors
            if tensor.ndim
        )
        is_tablewise = name in {"to", "_to_copy", "masked_fill", "masked_fill_", "unsqueeze"}
        if is_alike and (is_tablewise or torch.Tag.pointwise in op.tags):
            args, kwargs = pytree.tree_map_only(cls, lambda each: each.tables, given)
            moves = name == "unsqueeze" and args[1] % (first.ndim + 1) <= first.along
            return cls(op(*args, **kwargs), first.choice, first.along + moves)
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("it overwrites part of a mask")
        args, kwargs = pytree.tree_map_only(cls, cls.spelt_out, given)
        return op(*args, **kwargs)

    def spelt_out(self) -> Tensor:
        return self.tables.index_select(self.along, self.choice.to(self.device))


class SmallMasks(TorchFunctionMode):
    """A mask begins as the difference of each window's labels, as a row and as a column."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SUBTRACTIONS and not kwargs and [*map(type, args)] == [Tensor, Tensor]:
            row, column = args
            is_a_row = row.ndim == 3 and row.shape[1] == 1 < row.shape[2]
            if is_a_row and len(row) >= _LEAST_WINDOWS and torch.equal(column, row.mT):
                labels, choice = distinct(row)
                return Repeated(labels - labels.mT, choice, 0)
        return func(*args, **(kwargs or {}))


def distinct(tables: Tensor) -> tuple[Tensor, Tensor]:
    """The tables that differ along the first dimension, and which of them each one is."""
    seen: dict[bytes, int] = {}
    firsts = [seen.setdefault(each.tobytes(), i) for i, each in enumerate(tables.cpu().numpy())]
    chosen, choice = torch.tensor(firsts).unique(return_inverse=True)
    return tables[chosen], choice
