"""Compiles a network, and keeps each result for all the sizes and parameters that it holds for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..host.memory import seldom_collecting
from ..loading.binding import Binding
from .fusion import fuse
from .graph import Branches, Graph, Node, Op, Unsupported, live_bytes
from .kernel import Kernel
from .passes import optimise
from .symbols import SYMBOLIC, Sizes, Symbols
from .tracer.experts import has_experts, twin_of
from .tracer.trace import trace
from .weights import WeightCache

SIDES = frozenset({"H", "W"})
SPANS_THE_IMAGE = "its attention reaches across the whole image"
_NEEDS_NUMBERS = "it needs the very number, as for a loop or a table"
_MOST_PROGRAMS = 16


@dataclass(eq=False)
class Program:
    """A network's kernels, for every size and parameter that passes the guards of its symbols."""

    key: Hashable
    """That of the binding that it was traced for."""
    fixed: Mapping[str, Any]
    """The arguments that were no symbols."""
    symbols: Symbols
    graph: Graph
    kernels: list[Kernel]

    @cached_property
    def breaks(self) -> Counter[str]:
        """Why operators run in torch on whole tensors, with how many do for each reason."""
        whys = [node["why"] for node in self.graph.nodes if node.op is Op.BREAK]
        return Counter(filter(None, whys)) or Counter(
            ["it rearranges the image's pixels"] * bool(whys)
        )

    @cached_property
    def why_not_in_bands(self) -> str | None:
        """The kernels can run any program, but not all within a few rows."""
        attention = (node for node in self.graph.nodes if node.op is Op.ATTENTION)
        if not self.breaks and any(
            n["groups"].grid(n.shape[1])[0] == n.shape[1] for n in attention
        ):
            return SPANS_THE_IMAGE
        return next(iter(self.breaks), None)

    @cached_property
    def geometry(self) -> tuple[Any, ...]:
        """The symbols that place pixels. Two runs that agree on these can share a plan."""
        maps = (node for node in self.graph.nodes if node.is_map)
        found = (
            each for node in maps for each in _numbers((node.shape, *node.attributes.values()))
        )
        return tuple({each.node: each for each in found}.values())

    def live_bytes(self, sizes: Sizes) -> int:
        def size_of(node: Node) -> int:
            channels, height, width = sizes(node.shape)
            return int(4 * channels * height * width)

        return live_bytes(self.graph, size_of)


class Compiler:
    """The sides and the numbers among the parameters stay symbols wherever the network allows."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device, self._weights = module, device, WeightCache(device)
        self._programs: list[Program] = []
        """The one that was used last comes first."""
        self.pinned: dict[str, str] = {}
        """The arguments for which each new value needs a trace, with the reason."""
        self._failure: tuple[object, str] | None = None

    def program(
        self, height: int, width: int, binding: Binding, with_breaks: bool = True
    ) -> tuple[Program, Sizes]:
        """Raises Unsupported. A graph break makes torch import much, so it is not always wanted."""
        arguments = {"H": height, "W": width} | {_name(k): v for k, v in binding.numbers.items()}
        if self._failure and self._failure[0] == (binding.key, arguments, with_breaks):
            raise Unsupported(self._failure[1])
        for program in self._programs:
            is_for_these = program.key == binding.key and program.fixed.items() <= arguments.items()
            if is_for_these and (sizes := program.symbols.bind(arguments)):
                break
        else:
            try:
                with seldom_collecting():
                    program = self._compile(arguments, binding, with_breaks)
            except Unsupported as error:
                self._failure = (binding.key, arguments, with_breaks), str(error)
                raise
            sizes = Sizes([symbol.hint for symbol in program.symbols.all])
        if self._programs[:1] != [program]:
            others = (each for each in self._programs if each is not program)
            self._programs = [program, *others][:_MOST_PROGRAMS]
        return program, sizes

    def pin(self, binding: Binding, why: str) -> None:
        self.pinned |= dict.fromkeys(map(_name, binding.numbers), why)
        self._programs = [each for each in self._programs if each.key != binding.key]

    def forget(self) -> None:
        """Drops the programs that may hold constants as large as a picture."""
        self._programs = [each for each in self._programs if not SIDES & each.fixed.keys()]

    @torch.inference_mode()
    def _compile(
        self, arguments: Mapping[str, Any], binding: Binding, with_breaks: bool
    ) -> Program:
        """Each try that fails pins more arguments. They stay pinned if that helps."""
        pinned = dict(self.pinned)
        while True:
            fixed = {name: value for name, value in arguments.items() if name in pinned}
            symbols, free = Symbols(), arguments.keys() - fixed.keys()
            given = {name: symbols.argument(name, arguments[name]) for name in sorted(free)} | fixed
            values = {**binding.values, **{name: given[_name(name)] for name in binding.numbers}}
            shape = binding.channels, given["H"], given["W"]
            try:
                graph = self._trace(shape, replace(binding, values=values), bool(free), with_breaks)
                graph = optimise(graph, self._weights)
                program = Program(binding.key, fixed, symbols, graph, fuse(graph))
                why, names = _NEEDS_NUMBERS, symbols.pinned or _unused(program, free - SIDES)
            except Exception as error:
                if not free:
                    raise
                why, names = str(error), symbols.pinned or free
                why = _NEEDS_NUMBERS if symbols.pinned else why
            if not names:
                self.pinned = pinned
                return program
            pinned |= dict.fromkeys(names - SIDES or SIDES, why)  # the parameters give way first

    def _trace(
        self, shape: tuple[int, int, int], binding: Binding, is_symbolic: bool, with_breaks: bool
    ) -> Graph:
        def traced(with_experts: bool) -> Graph:
            needs_twin = is_symbolic or with_experts
            module = (
                twin_of(self._module, with_experts, is_symbolic) if needs_twin else self._module
            )

            def forward(image: Tensor) -> Tensor:
                return module(image, binding)

            return trace(forward, shape, self._device, is_symbolic, with_breaks)

        try:
            return traced(with_experts=False)
        except Branches:
            if not has_experts(self._module):
                raise
        return traced(with_experts=True)


def _name(parameter: str) -> str:
    """A parameter may be called H too."""
    return f"${parameter}"


def _numbers(values: tuple[Any, ...]) -> list[Any]:
    flat = (each for value in values for each in (value if isinstance(value, tuple) else (value,)))
    return [each for each in flat if isinstance(each, SYMBOLIC)]


def _unused(program: Program, names: set[str]) -> set[str]:
    """A network may have passed over such a parameter only because a symbol is no `float`."""
    symbols = [program.symbols.all[index] for index in program.symbols.guards]
    symbols += [node["value"].node for node in program.graph.nodes if node.op is Op.NUMBER]
    symbols += [each.node for each in program.geometry]
    return names.difference(*(symbol.names for symbol in symbols))
