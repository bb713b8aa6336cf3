"""Finds a network's scaling in its first steps, where these turn one known scaling into another.

A graph that begins with `x / 255` takes 0..255, and one that begins with `(x - mean) / std` for
ImageNet's numbers takes 0..1.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from ..backends.interface import Backend
from ..core.tensors import Array, Tensors
from ..devices.dispatch import LightDispatchMode
from ..loading.translated import READERS
from ..translation.program import Node, Program
from .scaling import COMMON, KNOWN, Scaling

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}
_MOVES = {
    *("identity", "cast", "slice", "split", "gather", "transpose", "reshape", "squeeze"),
    *("unsqueeze", "resize", "select", "permute", "view", "to", "contiguous", "clone", "flip"),
    *("lift_fresh", "detach", "to_copy", "alias", "chunk", "unbind", "narrow"),
}
"""Operators that keep the values, by ONNX's names and by torch's."""
_SLACK = 0.005
_TORCH_STEPS = 64


def scaling_in_graph(backend: Backend, feeds: Tensors) -> Scaling | None:
    """`feeds` has one photo, which a torch module is run on."""
    with suppress(Exception):  # a graph that cannot be read shows nothing
        if backend.kind == "torch":
            with _Recorder(next(iter(feeds.values())).shape) as recorder:
                backend(feeds)
            program = Program(recorder.nodes, recorder.constants, recorder.photo, "")
        else:
            program = READERS[backend.kind](backend.path, list(feeds), backend.outputs[0].name)
        found = set(_sources(program))
        return found.pop() if len(found) == 1 else None
    return None


def _sources(program: Program) -> Iterator[Scaling]:
    """Follows black and white, in each common scaling, down every branch from the input."""
    constants, targets = dict(program.constants), np.array([each.ends for each in KNOWN])
    ends = {program.inputs[0]: np.array([each.ends for each in COMMON])}
    for node in program.nodes:
        name = node.operator.lower()
        if name == "constant" and "value" in node.attributes:
            constants[node.outputs[0]] = node.attributes["value"]
        elif name in _MOVES and node.inputs[0] in constants and name != "gather":
            constants[node.outputs[0]] = constants[node.inputs[0]]
        elif name in _MOVES and node.inputs[0] in ends:
            ends |= dict.fromkeys(node.outputs, ends[node.inputs[0]])
        elif name in _ARITHMETIC and sum(each in ends for each in node.inputs) == 1:
            operands = [ends.get(each, _numbers(constants.get(each))) for each in node.inputs]
            if any(each is None for each in operands):
                continue
            with np.errstate(all="ignore"):
                result = _ARITHMETIC[name](*operands)
                errors = np.abs(result[:, None] - targets).max(2) / np.ptp(targets, axis=1)
            # One channel will do, since a slice or a flip has left unknown which is which.
            fits = (errors < _SLACK).any(2) & ~np.eye(len(COMMON), len(KNOWN), dtype=bool)
            yield from (each for each, row in zip(COMMON, fits, strict=True) if row.any())
            if not fits.any():
                ends[node.outputs[0]] = result


def _numbers(constant: Any) -> Array | None:
    if isinstance(constant, Tensor):
        return np.array(constant.flatten().tolist()) if constant.numel() in (1, 3) else None
    return np.array(constant) if isinstance(constant, int | float) else None


class _Recorder(LightDispatchMode):
    """Writes down the first operators that a torch module runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.photo: list[str] = []
        self.nodes: list[Node] = []
        self.constants: dict[str, Any] = {}
        self._shape = shape
        self._made: dict[int, tuple[str, Tensor]] = {}
        """What comes from the photo. Each tensor is held, so that its id stays its own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.photo and args and getattr(args[0], "shape", None) == self._shape:
            self.photo, self._made = ["photo"], {id(args[0]): ("photo", args[0])}
        name = func.overloadpacket.__name__.strip("_")
        is_wanted = name in _MOVES or (name in _ARITHMETIC and not kwargs)
        if not any(id(each) in self._made for each in args) or len(self.nodes) >= _TORCH_STEPS:
            return result
        inputs = [self._name(each) for each in args[:2]]
        for each in result if isinstance(result, list | tuple) else [result]:
            if is_wanted:
                self._made[id(each)] = (output := f"step {len(self.nodes)}"), each
                self.nodes.append(Node(name, inputs, [output]))
            else:
                self._made.pop(id(each), None)  # it may have been changed in place
        return result

    def _name(self, value: Any) -> str:
        if id(value) in self._made:
            return self._made[id(value)][0]
        name = f"constant {len(self.constants)}"
        self.constants[name] = None if getattr(value, "numel", lambda: 1)() > 3 else value
        return name
