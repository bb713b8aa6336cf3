"""Builds the text of a Triton function, and knows where each of its arguments comes from."""

from __future__ import annotations

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...compiler.graph import Node, Op, in_order
from ...compiler.symbols import Sizes
from ...compiler.weights import WeightCache
from ...devices.gpu import Function
from ..interface import Values

LANES = 8
"""Channels are padded with zeros to a multiple of this, so that every load can take 16 bytes."""
_PRODUCTS, _TORCHS = {Op.CONV, Op.CHANNEL_MIX, Op.ATTENTION}, {Op.PER_PIXEL, Op.RESUME}
_POINTERS = {
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.int32: "*i32",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@dataclass(slots=True)
class Job:
    """One band to fill."""

    sizes: Sizes
    windows: Mapping[Node, tuple[int, Tensor]]
    """For each map that is read, its first row here, and h×W×pitch values from that row on."""
    top: int
    band: Tensor
    """h×W×pitch."""
    values: Values
    tables: dict[Hashable, Tensor]
    """Those that depend on the size, which all of its bands share."""


Getter = Callable[[Any], Any]


class Source(ABC):
    def __init__(self, name: str, weights: WeightCache, warps: int = 4, stages: int = 1) -> None:
        self._name, self.weights, self._options = name, weights, (warps, stages)
        self._lines, self._indent, self._serial = list[str](), 1, 0
        self._names, self._types = dict[Hashable, str](), list[str]()
        self.getters = list[Getter]()
        """Each makes one argument from a job."""

    @abstractmethod
    def blocks(self, job: Any) -> int: ...

    @property
    def function(self) -> Function:
        head = f"def {self._name}({', '.join(self._names.values())}):"
        text = "\n".join([head, *self._lines, ""])
        return Function(self._name, text, tuple(self._types), *self._options)

    def write(self, text: str) -> None:
        lines = textwrap.dedent(text).strip().split("\n") if "\n" in text else [text]
        self._lines += ["    " * self._indent + line for line in lines]

    def let(self, name: str, expression: str) -> str:
        self.write(f"{(name := self._unique(name))} = {expression}")
        return name

    @contextmanager
    def loop(self, count: int | str, unrolled: bool = False) -> Iterator[str]:
        index, is_static = self._unique("i"), unrolled and isinstance(count, int)
        self.write(f"for {index} in {'tl.static_range' if is_static else 'range'}({count}):")
        self._indent += 1
        yield index
        self._indent -= 1

    def number(self, name: str, get: Getter, key: Hashable = None, kind: str = "i32") -> str:
        return self._argument(name, key, kind, get)

    def tensor(self, name: str, dtype: torch.dtype, get: Getter, key: Hashable = None) -> str:
        """Unless it holds a picture's levels, it must start at a multiple of 16 bytes."""
        return self._argument(name.upper(), key, _POINTERS[dtype], get)

    def constant(
        self,
        name: str,
        tensor: Tensor,
        dtype: torch.dtype = torch.float32,
        form: Callable[[Tensor], Tensor] = Tensor.detach,
        kind: Hashable = None,
    ) -> str:
        """It goes to the device at its first launch. `kind` must say all that `form` does."""
        weights = self.weights

        def made() -> list[Tensor]:
            shaped = form(tensor)
            return [torch.empty(shaped.shape, dtype=dtype, device=weights.device).copy_(shaped)]

        once = cache(lambda: weights.get(tensor, (dtype, kind), made)[0])
        return self.tensor(name, dtype, lambda _: once(), (id(tensor), kind))

    def table(self, name: str, dtype: torch.dtype, make: Getter, key: Hashable) -> str:
        """`make` gives an array for the job's sizes."""
        device = self.weights.device

        def get(job: Job) -> Tensor:
            if (name, key) not in job.tables:
                made = torch.tensor(make(job.sizes), dtype=dtype, device="cpu").contiguous()
                job.tables[name, key] = made.to(device, non_blocking=True)
            return job.tables[name, key]

        return self.tensor(name, dtype, get, key)

    def _argument(self, name: str, key: Hashable, kind: str, get: Getter) -> str:
        """Without a key it has just this name, so that a template can use it."""
        if (name, key) not in self._names:
            self._names[name, key] = name if key is None else self._unique(name)
            self._types.append(kind)
            self.getters.append(get)
        return self._names[name, key]

    def _unique(self, name: str) -> str:
        self._serial += 1
        return f"{name}_{self._serial}"


def stored_as(node: Node) -> torch.dtype:
    """What torch has computed stays in fp32 until a product reads it.

    It may hold coordinates, which fp16 would spoil only on pictures larger than any check's. Sums
    over a whole row would overflow.
    """
    if not node.fp32 or node.op is Op.ROW_PRODUCTS:
        return node.dtype
    behind = in_order(node, lambda each: each.is_map and each.op not in _PRODUCTS)
    is_torchs = node.op not in _PRODUCTS and any(each.op in _TORCHS for each in behind)
    return torch.float32 if is_torchs else torch.float16


def all_of(*conditions: str | None) -> str | None:
    return " & ".join(f"({each})" for each in conditions if each) or None


def masked_load(address: str, mask: str | None) -> str:
    return f"tl.load({address}, mask={mask}, other=0)" if mask else f"tl.load({address})"


def pitch(channels: int) -> int:
    return pieces(channels, LANES) * LANES


def pieces(length: int, piece: int) -> int:
    return -(-length // piece)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
