"""A graph in ONNX's vocabulary, and the torch module that runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import symbolic
from .operators import NUMBERS, OPERATORS
from .spatial import Untranslatable

_FP32 = torch.empty(0)


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: Sequence[str]
    """An empty name stands for an optional input that is left out."""
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """Its nodes are in an order in which they can run."""

    nodes: Sequence[Node]
    constants: Mapping[str, Tensor]
    inputs: Sequence[str]
    output: str
    folded: Sequence[Node] = ()
    """The nodes that some of its constants were worked out by."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """Further results, by the names that the file gives them."""

    def pruned(self) -> Program:
        """Without what the output does not need."""
        needed, kept = {self.output, *self.kept.values()}, list[Node]()
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return replace(self, nodes=kept[::-1], constants=constants)

    def simplified(self) -> Program:
        """Pruned, and with constants worked out."""
        pruned = self.pruned()
        constants, nodes = {name: _plain(value) for name, value in pruned.constants.items()}, []
        folded = []
        for node in pruned.nodes:
            if node.operator not in OPERATORS:
                raise Untranslatable(f"it uses the operator {node.operator}")
            if all(name in constants for name in filter(None, node.inputs)):
                results = _run(node, [constants.get(name) for name in node.inputs])
                constants.update(zip(node.outputs, map(_plain, results), strict=False))
                folded.append(node)
            else:
                nodes.append(node)
        return replace(self, nodes=nodes, constants=constants, folded=folded)


@dataclass(frozen=True)
class Run:
    """What one run of a program showed."""

    result: Tensor
    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, Tensor]
    """Of the tensors that depend on no pixel."""

    @classmethod
    def of(cls, program: Program, inputs: Mapping[str, Tensor]) -> Run:
        interpreter, values = Interpreter(program), dict(program.constants)
        shapes = {name: tuple(each.shape) for name, each in {**values, **inputs}.items()}

        def watch(name: str, value: Tensor) -> None:
            shapes[name] = tuple(value.shape)
            if name not in interpreter.data:
                values[name] = value

        return cls(interpreter(inputs, watch), shapes, values)


class Operator(nn.Module):
    """One node. As a module of its own it gives long runs a place to pause."""

    def __init__(self, node: Node, constants: Mapping[str, Tensor], sees_pixels: bool) -> None:
        super().__init__()
        self.node, self.sees_pixels, self.fixed = node, sees_pixels, dict[int, Any]()
        self.numbers = NUMBERS.get(node.operator, ())
        for index, name in enumerate(node.inputs):
            value = constants.get(name)
            if value is not None and index in self.numbers:
                self.fixed[index] = value.tolist()
            elif value is not None and sees_pixels and value.is_floating_point():
                self.register_buffer(str(index), value)  # so that it follows the device and type
            elif value is not None or not name:
                self.fixed[index] = value

    def forward(self, values: Mapping[str, Tensor], like: Tensor) -> Sequence[Tensor]:
        inputs = []
        for index, name in enumerate(self.node.inputs):
            value: Any = self.fixed.get(index, self._buffers.get(str(index), values.get(name)))
            # What was worked out from sizes alone is still on the CPU, and in fp32.
            is_data = self.sees_pixels and index not in self.numbers and isinstance(value, Tensor)
            if is_data and value.is_floating_point() and value.dtype != torch.float64:
                is_alike = (value.device, value.dtype) == (like.device, like.dtype)
                value = value if is_alike else value.to(like)
            inputs.append(value)
        return _run(self.node, inputs)


class Interpreter(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.output, self.operators = program.output, nn.ModuleList()
        self.data = data = set(program.inputs)
        for node in program.nodes:
            sees_pixels = node.operator != "Shape" and not data.isdisjoint(node.inputs)
            data.update(node.outputs if sees_pixels else ())
            self.operators.append(Operator(node, program.constants, sees_pixels))
        if program.output not in data:
            raise Untranslatable("its output does not depend on its input")
        self._last_use = {name: n for n, node in enumerate(program.nodes) for name in node.inputs}

    def forward(
        self, inputs: Mapping[str, Tensor], watch: Callable[[str, Tensor], None] | None = None
    ) -> Tensor:
        floats = (each for each in inputs.values() if each.is_floating_point())
        values, like = dict(inputs), max(floats, key=Tensor.numel, default=_FP32)
        operator: Any
        for number, operator in enumerate(self.operators):
            for name, value in zip(operator.node.outputs, operator(values, like), strict=False):
                values[name] = value
                if watch:
                    watch(name, value)
            for name in operator.node.inputs:
                if self._last_use[name] == number and name != self.output:
                    values.pop(name, None)
        return values[self.output]


def _run(node: Node, inputs: Sequence[Any]) -> Sequence[Tensor]:
    function = OPERATORS[node.operator]
    if symbolic.has_symbols(node.operator, inputs):
        result = symbolic.run(node.operator, function, inputs, node.attributes)
    else:
        result = function(*inputs, **node.attributes)
    return result if isinstance(result, Sequence) else [result]


def _plain(constant: Tensor) -> Tensor:
    """Half precision becomes fp32, and denormals, which slow a CPU down many times, become 0."""
    if constant.dtype not in {torch.float16, torch.bfloat16, torch.float32}:
        return constant
    constant = constant.float().contiguous()
    return constant.masked_fill(constant.abs() < torch.finfo().tiny, 0)
