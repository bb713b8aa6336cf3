"""What fusion returns. A kernel says what to compute, and nothing of how or where."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from .graph import Node, Op, in_order
from .layers import is_per_pixel


@dataclass(frozen=True)
class Load:
    """A run of a stored map's channels, and what is done to it on the way in, in this order."""

    source: Node
    channels: int
    spread: int = 1
    """The factor of a pixel shuffle."""
    first: int = 0
    coefficients: Node | None = None
    slope: float | Tensor | None = None
    resize: Node | None = None
    padding: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each is a mode with its left, right, top and bottom. Constant padding is zeros."""

    @property
    def is_moved(self) -> bool:
        return bool(self.resize or self.padding)

    @property
    def is_prepared(self) -> bool:
        return self.coefficients is not None or self.slope is not None

    @property
    def is_as_stored(self) -> bool:
        """Whether its pixels can be used where they lie."""
        return not (self.is_moved or self.is_prepared) and self.spread == 1


@dataclass(frozen=True, eq=False)
class Kernel:
    """One trip through memory: it loads stored maps, and stores `result`."""

    result: Node
    prologue: tuple[Load, ...] = ()
    """For a convolution, the parts of its input side by side. Otherwise one for each input."""
    core: Node | None = None
    """The one layer that sees more than one pixel, or that fusion does not know."""
    epilogue: tuple[Node, ...] = ()
    """Layers that see one pixel at a time, each after those that it reads."""
    operands: Mapping[Node, tuple[Load, ...]] = field(default_factory=dict)
    """The parts of each further map that the epilogue reads."""
    reductions: frozenset[Op] = frozenset()
    """MOMENTS if its result's statistics are needed, and WHOLE if a graph break reads it."""

    @property
    def loads(self) -> list[Load]:
        return [*self.prologue, *(load for parts in self.operands.values() for load in parts)]

    @cached_property
    def sources(self) -> list[Node]:
        return list(dict.fromkeys(load.source for load in self.loads))

    @cached_property
    def nodes(self) -> list[Node]:
        """All that it computes, with the layers that its loads stand for."""
        sources = set(self.sources)
        return list(in_order(self.result, lambda node: node.is_map and node not in sources))

    @cached_property
    def values(self) -> list[Node]:
        """Those that it reads."""
        own = [value for node in self.nodes for value in node.values]
        return list(
            dict.fromkeys(own + [load.coefficients for load in self.loads if load.coefficients])
        )

    @property
    def convolutions(self) -> list[Node]:
        return [node for node in self.nodes if node.op is Op.CONV]

    def __str__(self) -> str:
        """As in `affine rectify pad › conv 3x3 › add › moments`."""
        later = {self.core, *self.epilogue}
        parts = (
            dict.fromkeys(_name(node) for node in self.nodes if node not in later),
            map(_name, filter(None, [self.core])),
            map(_name, self.epilogue),
            sorted(self.reductions),
        )
        return " › ".join(filter(None, map(", ".join, parts)))


def _name(node: Node) -> str:
    if node.op is Op.CONV:
        kind = "depthwise" if node["groups"] > 1 else "conv"
        return (
            "linear" if is_per_pixel(node) else "{} {}x{}".format(kind, *node["weight"].shape[2:])
        )
    return str(node["call"].name if "call" in node.attributes else node.op)
