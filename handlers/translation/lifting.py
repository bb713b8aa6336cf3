"""Frees a graph from the one image size that it was exported for.

An export turns sizes into constants. One run at that size shows what most of them stood for. Any
that stay in doubt are left as they are, so the graph fails at other sizes and keeps its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .program import Interpreter, Node, Program

Shape = tuple[int, ...]


def lifted(program: Program, example: Mapping[str, Tensor]) -> Program:
    shapes = {name: tuple(tensor.shape) for name, tensor in example.items()}
    Interpreter(program)(example, lambda name, value: shapes.update({name: tuple(value.shape)}))
    lifter = _Lifter(program, shapes)
    for node in program.nodes:
        lifter.add(node)
    return replace(program, nodes=lifter.nodes, constants=lifter.constants)


class _Lifter:
    def __init__(self, program: Program, shapes: Mapping[str, Shape]) -> None:
        self._shapes, self._earlier = shapes, list(program.inputs)
        self.nodes, self.constants = list[Node](), dict(program.constants)
        self._ending_in_constants: set[str] = set()

    def add(self, node: Node) -> None:
        baked = [index for index, name in enumerate(node.inputs) if name in self.constants]
        self._before = self._shapes.get(node.inputs[0], ())
        self._after = self._shapes[node.outputs[0]]
        if node.operator == "Concat" and len(node.inputs) - 1 in baked:
            self._ending_in_constants.add(node.outputs[0])
        if node.operator == "Resize" and self._is_baked(*node.inputs[3:]):
            node = self._resize(node)
        elif node.operator == "Reshape" and baked == [1]:
            node = self._reshape(node)
        elif node.operator == "Slice" and self._after == self._before and len(self._after) > 2:
            steps = [self.constants.get(name) for name in node.inputs[4:] if name]
            if all(step is not None and (step == 1).all() for step in steps):
                node = Node("Identity", node.inputs[:1], node.outputs)  # a crop to the input's size
        elif node.operator in {"AveragePool", "MaxPool"} and self._after[2:] == (1, 1):
            is_global = tuple(node.attributes["kernel_shape"]) == self._before[2:]
            node = Node(f"Global{node.operator}", node.inputs, node.outputs) if is_global else node
        self.nodes.append(node)
        self._earlier += [name for name in node.outputs if name in self._shapes]

    def _is_baked(self, sizes: str = "") -> bool:
        """torch's exports take the batch and channels from the input, and bake in the rest."""
        constant = self.constants.get(sizes)
        return sizes in self._ending_in_constants if constant is None else constant.numel() > 0

    def _resize(self, node: Node) -> Node:
        """By a whole factor, or else to the size of an earlier feature map."""
        pairs = list(zip(self._before, self._after, strict=True))
        options = {name: value for name, value in node.attributes.items() if name != "axes"}
        changed = [axis for axis, (old, new) in enumerate(pairs) if old != new]
        if all(pairs[axis][0] > 1 and max(pairs[axis]) % min(pairs[axis]) == 0 for axis in changed):
            # As sizes, since a third is not exact as a float.
            old, new = (self._constant(side) for side in (self._before, self._after))
            sides = self._emit(
                "Div", self._emit("Mul", self._emit("Shape", node.inputs[0]), new), old
            )
            return Node("Resize", [node.inputs[0], "", "", sides], node.outputs, options)
        for name in reversed(self._earlier):
            shape = self._shapes[name]
            if len(shape) == len(pairs) and all(shape[a] == self._after[a] for a in changed):
                sides = self._emit("Gather", self._emit("Shape", name), self._constant(changed))
                inputs = [node.inputs[0], "", "", sides]
                return Node("Resize", inputs, node.outputs, options | {"axes": changed})
        return node

    def _reshape(self, node: Node) -> Node:
        """Back to an earlier tensor's shape, or else with each side a product of its input's."""
        if not math.prod(self._before):
            return node
        groups = list(_groups(self._before, self._after))
        splits = [new for _, new in groups if sum(self._after[axis] > 1 for axis in new) > 1]
        twins = [name for name in self._earlier if self._shapes[name] == self._after]
        if splits and twins:
            return replace(node, inputs=[node.inputs[0], self._emit("Shape", twins[-1])])
        shape, sides = self._emit("Shape", node.inputs[0]), []
        for old, new in groups:
            for axis in new:
                if new in splits or self._after[axis] == 1:
                    sides.append(self._constant([self._after[axis]]))
                else:
                    sides.append(
                        self._emit("ReduceProd", self._emit("Gather", shape, self._constant(old)))
                    )
        self.nodes.append(
            Node("Concat", sides, [joined := f"#lifted{len(self.nodes)}"], {"axis": 0})
        )
        return replace(node, inputs=[node.inputs[0], joined]) if sides else node

    def _emit(self, operator: str, *inputs: str) -> str:
        self.nodes.append(Node(operator, inputs, [f"#lifted{len(self.nodes)}"]))
        return self.nodes[-1].outputs[0]

    def _constant(self, value: object) -> str:
        self.constants[name := f"#baked{len(self.constants)}"] = torch.tensor(
            value, dtype=torch.long
        )
        return name


def _groups(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold as many elements before a reshape as after it."""
    old, new, i, j = list[int](), list[int](), 0, 0
    while i < len(before) or j < len(after):
        if j == len(after) or (i < len(before) and math.prod(before[:i]) <= math.prod(after[:j])):
            old, i = [*old, i], i + 1
        else:
            new, j = [*new, j], j + 1
        if old and new and math.prod(before[:i]) == math.prod(after[:j]):
            yield old, new
            old, new = [], []
    yield old, new
