"""Compiles the layers that see one pixel at a time into instructions for epilogue.h."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler.graph import Node, Op
from ...compiler.kernel import Kernel, Load
from . import methods, weights
from .launcher import Launcher
from .structs import C, pieces, reserve

Operation, Place = C.Operation, C.Place
Varying = tuple[Node, Callable[[Tensor], Tensor]]
"""A value that depends on the picture, and what brings it into the kernel's form."""


@dataclass(frozen=True)
class _Value:
    """An operand whose register, if it has one, is only numbered so far."""

    place: int
    index: int
    channels: int
    first: int = 0


@dataclass(frozen=True)
class _Pending:
    """A value with a norm or a scale and shift to come, which its reader may do on the way."""

    value: _Value
    coefficients: Node | None
    epsilon: float | None = None


@dataclass
class _Step:
    operation: int
    channels: int
    to: _Value
    operands: dict[str, _Value]
    packed: weights.Packed | None = None

    @property
    def spreads(self) -> bool:
        other = self.operands.get("b")
        return bool(other and other.place != Place.VECTOR and other.channels == 1 < self.channels)


class Epilogue:
    def __init__(self, launcher: Launcher, kernel: Kernel) -> None:
        self._launcher, self._operands, conv = launcher, kernel.operands, kernel.core
        self.loads = list(kernel.prologue)
        """The convolution's, to which those of the instructions are added."""
        self.vectors: list[Tensor | Varying] = []
        """Each has one value for each channel, padded to whole vectors."""
        self.widths: list[int] = []
        """The floats of a pixel in each register."""
        self.steps, self._values = list[_Step](), dict[Node, _Value | _Pending]()
        self._convolved, self._slope = self._register(conv.channels) if conv else None, -1
        reads = Counter(source for layer in kernel.epilogue for source in layer.maps)
        rectifies = conv and reads[conv] == 1 and methods.tiling_for(conv)
        if conv and self._convolved:
            self._values[conv] = self._convolved
        for node in kernel.epilogue:
            if node.op is Op.RECTIFY and node.inputs[0] is conv and rectifies:
                self._values[node] = self._values[node.inputs[0]]
                self._slope = self.vector(node["slope"], node.channels)
            else:
                self._values[node] = self._layer(node)
            if reads[node] > 1:
                self._value(node)
        self._result = self._value(kernel.result)

    def vector(self, given: Tensor | float | Varying, channels: int) -> int:
        pitch = self._launcher.pitch(channels)
        self.vectors.append(given if isinstance(given, tuple) else _padded(pitch, channels, given))
        return len(self.vectors) - 1

    def scale_and_shift(self, coefficients: Node | None, channels: int) -> list[int]:
        if coefficients and coefficients.op is not Op.CONSTANT:
            row = partial(_row, self._launcher.pitch(channels))
            return [self.vector((coefficients, partial(row, index)), channels) for index in (0, 1)]
        both = coefficients["value"] if coefficients else (1.0, 0.0)
        return [self.vector(each, channels) for each in both]

    def assemble(self, job: Any, most_pixels: int) -> list[Any]:
        """Gives each value its place, and the job the scratch memory for that."""
        self._end_in_the_output()
        pixels = most_pixels + 1  # a product may read one more
        last_use = {v.index: n for n, step in enumerate(self.steps) for v in _registers(step)}
        starts, free = dict[int, int](), defaultdict[int, list[int]](list)

        def release(index: int) -> None:
            del last_use[index]
            free[self.widths[index]].append(starts[index])

        def placed(value: _Value) -> Any:
            if value.place == Place.REGISTER:
                width = self.widths[value.index]
                if value.index not in starts:
                    starts[value.index] = (free[width] or [reserve(job, pixels * width)]).pop()
                return C.Operand(value.place, 0, starts[value.index] + value.first, width)
            stride = job.out_pitch if value.place == Place.OUTPUT else 0
            if value.place == Place.SOURCE:
                stride = self._launcher.pitch(self.loads[value.index].source.channels)
            return C.Operand(value.place, value.index, value.first, stride)

        if self._convolved:
            job.convolved, job.slope = placed(self._convolved), self._slope
        program, steps_at = [], reserve(job, pixels)
        for number, step in enumerate(self.steps):
            instruction = C.Instruction(step.operation, step.channels, step.spreads)
            for name, value in step.operands.items():
                setattr(instruction, name, placed(value))
            ending = {v.index for v in _registers(step) if last_use[v.index] == number}
            if _may_overwrite(step) and step.operands["a"].index in ending:
                release(step.operands["a"].index)
            instruction.to = placed(step.to)
            for index in ending & last_use.keys():
                release(index)
            if step.packed:
                instruction.matrix, instruction.c.offset = step.packed.matrix, steps_at
                job.product_blocks += pieces(step.packed.matrix.pitch, self._launcher.panel)
            program.append(instruction)
        return program

    def _end_in_the_output(self) -> None:
        result, last = self._result, self.steps[-1] if self.steps else None
        output = _Value(Place.OUTPUT, 0, result.channels)
        if not last and result == self._convolved:
            self._convolved = output
        elif last and last.to == result:
            last.to = output
        else:
            self.steps.append(_Step(Operation.COPY, result.channels, output, {"b": result}))

    def _layer(self, node: Node) -> _Value | _Pending:
        channels, source = node.channels, node.inputs[0]
        if node.op is Op.AFFINE:
            earlier = self._values.get(source)
            if isinstance(earlier, _Pending) and not earlier.coefficients:
                return replace(earlier, coefficients=node.inputs[1])
            return _Pending(self._value(source), node.inputs[1])
        if node.op is Op.RECTIFY:
            slope = self._vector(node["slope"], channels)
            if affine := self._affine_of(source):
                return self._emit(Operation.AFFINE_RECTIFY, channels, **affine, d=slope)
            return self._emit(Operation.RECTIFY, channels, a=self._value(source), b=slope)
        if node.op is Op.CHANNEL_NORM:
            return _Pending(self._value(source), None, node["epsilon"])
        if node.op is Op.CHANNELS:
            whole = self._value(source)
            return replace(whole, channels=channels, first=whole.first + node["first"])
        if node.op is Op.CONCAT:
            return self._joined([piece for part in node.inputs for piece in self._pieces(part)])
        if node.op is Op.CONV:
            return self._product(node, self._value(source))
        if node.op is Op.CHANNEL_MIX:
            return self._mix(node, self._value(source))
        return self._formula(node)

    def _formula(self, node: Node) -> _Value:
        channels, operation = node.channels, Operation[node.op.name]
        if node.op is Op.ADD and node.inputs[0].channels == node.inputs[1].channels:
            for one, other in node.inputs, node.inputs[::-1]:
                if affine := self._affine_of(one):
                    return self._emit(
                        Operation.AFFINE_ADD, channels, **affine, d=self._value(other)
                    )
        first, *second = map(self._value, node.inputs)
        if first.channels < channels:
            first = self._emit(Operation.COPY, channels, b=first)
        if "bound" in node.attributes:
            second = [self._vector(node["bound"], channels)]
        result = self._register(channels)
        operands = dict(zip("ab", [first, *second], strict=False))
        self.steps.append(_Step(operation, first.channels, result, operands))
        return result

    def _product(self, conv: Node, value: _Value) -> _Value:
        levels = weights.in_levels(self._launcher, conv["weight"])
        offsets, operands = weights.elements(conv["weight"], levels), {"a": value}
        if levels:
            operands["b"] = self._register(len(offsets))
        else:
            operands["a"] = self._in_a_register(value)
        packed = weights.pack(self._launcher, conv, None, weights.by_taps, offsets, levels)
        result = self._register(conv.shape[0])
        self.steps.append(_Step(Operation.MULTIPLY, value.channels, result, operands, packed))
        return result

    def _mix(self, node: Node, value: _Value) -> _Value:
        channels = value.channels
        matrix = self._vector((node.inputs[1], partial(weights.laid_out, self._launcher)), channels)
        result = self._emit(Operation.MULTIPLY, channels, a=self._in_a_register(value), d=matrix)
        self.steps[-1].packed = weights.without_weights(self._launcher, channels)
        return result

    def _in_a_register(self, value: _Value) -> _Value:
        is_there = value.place == Place.REGISTER
        return value if is_there else self._emit(Operation.COPY, value.channels, b=value)

    def _value(self, node: Node) -> _Value:
        value = self._values.get(node) or self._joined(self._operands[node])
        if isinstance(value, _Pending):
            channels, operands = node.shape[0], self._operands_of(value)
            if value.epsilon is None:
                value = self._emit(Operation.AFFINE, channels, **operands)
            else:
                epsilon = self._vector(value.epsilon, 1)
                value = self._emit(Operation.NORMALISE, channels, **operands, d=epsilon)
        self._values[node] = value
        return value

    def _affine_of(self, node: Node) -> dict[str, _Value] | None:
        pending = self._values.get(node)
        is_affine = isinstance(pending, _Pending) and pending.epsilon is None
        return self._operands_of(pending) if is_affine else None  # type: ignore[arg-type]

    def _operands_of(self, pending: _Pending) -> dict[str, _Value]:
        value = pending.value
        both = self.scale_and_shift(pending.coefficients, value.channels)
        scale, shift = (_Value(Place.VECTOR, index, value.channels) for index in both)
        return {"a": value, "b": scale, "c": shift}

    def _pieces(self, node: Node) -> Sequence[_Value | Load]:
        return [self._value(node)] if node in self._values else self._operands[node]

    def _source(self, load: Load) -> _Value:
        self.loads.append(load)
        return _Value(Place.SOURCE, len(self.loads) - 1, load.channels)

    def _joined(self, parts: Sequence[_Value | Load]) -> _Value:
        only, *others = parts
        if not others and isinstance(only, _Value):
            return only
        if not others and isinstance(only, Load) and only.is_as_stored:
            return self._source(only)
        # A part's last vector may overhang, into the next part's place or the slack after them.
        whole, first = self._register(sum(part.channels for part in parts)), 0
        self.widths[-1] += self._launcher.lanes if others else 0
        for part in parts:
            place = replace(whole, first=first, channels=part.channels)
            if isinstance(part, Load):
                step = _Step(Operation.LOAD, part.channels, place, {"a": self._source(part)})
            else:
                step = _Step(Operation.COPY, part.channels, place, {"b": part})
            self.steps.append(step)
            first += part.channels
        return whole

    def _emit(self, operation: int, channels: int, **operands: _Value) -> _Value:
        self.steps.append(_Step(operation, channels, self._register(channels), operands))
        return self.steps[-1].to

    def _register(self, channels: int) -> _Value:
        self.widths.append(self._launcher.pitch(channels))
        return _Value(Place.REGISTER, len(self.widths) - 1, channels)

    def _vector(self, given: Tensor | float | Varying, channels: int) -> _Value:
        return _Value(Place.VECTOR, self.vector(given, channels), channels)


def _padded(pitch: int, channels: int, values: Any) -> Tensor:
    vector = torch.zeros(pitch)
    vector[:channels] = values
    return vector


def _row(pitch: int, index: int, coefficients: Tensor) -> Tensor:
    if (channels := coefficients.shape[1]) != pitch:
        return _padded(pitch, channels, coefficients[index])
    return coefficients[index] if index else coefficients  # only its address is used


def _registers(step: _Step) -> list[_Value]:
    return [v for v in (step.to, *step.operands.values()) if v.place == Place.REGISTER]


def _may_overwrite(step: _Step) -> bool:
    """Whether its result can take the place of its first operand."""
    first = step.operands.get("a")
    return bool(first and first.place == Place.REGISTER and not (step.packed or step.spreads))
