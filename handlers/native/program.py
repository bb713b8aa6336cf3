"""Compiles layers that see one pixel at a time into instructions for program.h."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph.filters import Conv
from ..graph.nodes import Constant, FeatureMap, Summary, derived
from ..graph.pixelwise import (
    Affine,
    ChannelMix,
    ChannelNorm,
    Channels,
    Concat,
    Formula,
    Rectifier,
    composed,
)
from . import methods, weights
from .engine import Engine
from .job import Instruction, Job, Operand, Operation, Place, pieces
from .reading import Reading


def can_compile(node: FeatureMap) -> bool:
    if isinstance(node, Conv):
        return methods.is_supported(node) and methods.is_per_pixel(node)
    if isinstance(node, Formula):
        return node.operator.upper() in Operation.__members__
    return isinstance(node, Affine | Rectifier | ChannelNorm | ChannelMix | Concat | Channels)


@dataclass(frozen=True)
class _Value:
    """An operand whose register, if it has one, is only numbered so far."""

    place: Place
    index: int
    channels: int
    first: int = 0


@dataclass(frozen=True)
class _Pending:
    """A value with a norm or a scale and shift to come, which its reader may do on the way."""

    value: _Value
    coefficients: Summary
    epsilon: float | None = None


@dataclass
class _Step:
    operation: Operation
    channels: int
    to: _Value
    operands: dict[str, _Value]
    packed: weights.Packed | None = None

    @property
    def spreads(self) -> bool:
        other = self.operands.get("b")
        return bool(other and other.place != Place.VECTOR and other.channels == 1 < self.channels)


@dataclass
class Program:
    engine: Engine
    read: Callable[[FeatureMap], list[Reading]]
    readings: list[Reading]
    """The convolution's, to which those of the program are added."""
    vectors: list[Summary] = field(default_factory=list)
    """Each gives one value for each channel, padded to whole vectors."""
    steps: list[_Step] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    """The floats of a pixel in each register."""
    _values: dict[FeatureMap, _Value | _Pending] = field(default_factory=dict)
    _convolved: _Value | None = None
    _slope: int = -1

    def compile(self, conv: Conv | None, layers: list[FeatureMap], result: FeatureMap) -> None:
        """Each of the `layers` comes after those that it reads."""
        reads = Counter(source for layer in layers for source in layer.inputs)
        rectifies = conv and reads[conv] == 1 and methods.tiling_for(conv)
        for node in [conv, *layers] if conv else layers:
            if node is conv:
                self._values[node] = self._convolved = self._register(node.shape[0])
            elif isinstance(node, Rectifier) and node.inputs[0] is conv and rectifies:
                self._values[node] = self._values[conv]
                self._slope = self.vector(Constant(node.slope), node.shape[0])
            else:
                self._values[node] = self._layer(node)
            if reads[node] > 1:
                self._value(node)
        self._result = self._value(result)

    def vector(self, summary: Summary, channels: int, part: int | None = None) -> int:
        pitch = self.engine.kernels.pitch(channels)

        def padded(value: Any) -> Tensor:
            given = value if part is None else value[part]
            if isinstance(given, Tensor) and given.shape == (pitch,) and given.is_contiguous():
                return given
            vector = torch.zeros(pitch)
            vector[:channels] = given
            return vector

        self.vectors.append(derived(padded, summary))
        return len(self.vectors) - 1

    def assemble(self, job: Job) -> list[Instruction]:
        """Gives each value its place, and the job the scratch memory for that."""
        self._end_in_the_output(job)
        pixels = job.batch_rows * job.batch_columns + 1  # a product may read one more
        last_use = {v.index: n for n, step in enumerate(self.steps) for v in _registers(step)}
        starts, free = dict[int, int](), defaultdict[int, list[int]](list)

        def release(index: int) -> None:
            del last_use[index]
            free[self.widths[index]].append(starts[index])

        def placed(value: _Value) -> Operand:
            if value.place == Place.REGISTER:
                width = self.widths[value.index]
                if value.index not in starts:
                    starts[value.index] = (free[width] or [job.reserve(pixels * width)]).pop()
                return Operand(value.place, 0, starts[value.index] + value.first, width)
            stride = job.out_pitch if value.place == Place.OUTPUT else 0
            if value.place == Place.SOURCE:
                stride = self.engine.kernels.pitch(self.readings[value.index].stored.shape[0])
            return Operand(value.place, value.index, value.first, stride)

        if self._convolved:
            job.convolved, job.slope = placed(self._convolved), self._slope
        program, steps_at = [], job.reserve(pixels)
        for number, step in enumerate(self.steps):
            instruction = Instruction(step.operation, step.channels, step.spreads)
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
                job.product_blocks += pieces(step.packed.matrix.pitch, self.engine.kernels.panel)
            program.append(instruction)
        return program

    def _end_in_the_output(self, job: Job) -> None:
        result, last = self._result, self.steps[-1] if self.steps else None
        output = _Value(Place.OUTPUT, 0, result.channels)
        if not last and result == self._convolved:
            self._convolved = output
        elif last and last.to == result:
            last.to = output
        else:
            self.steps.append(_Step(Operation.COPY, result.channels, output, {"b": result}))

    def _layer(self, node: FeatureMap) -> _Value | _Pending:
        channels, source = node.shape[0], node.inputs[0]
        if isinstance(node, Affine):
            earlier = self._values.get(source)
            if isinstance(earlier, _Pending):
                both = composed(earlier.coefficients, node.summaries[0])
                return replace(earlier, coefficients=both)
            return _Pending(self._value(source), node.summaries[0])
        if isinstance(node, Rectifier):
            slope = self._vector(Constant(node.slope), channels)
            if affine := self._affine_of(source):
                return self._emit(Operation.AFFINE_RECTIFY, channels, **affine, d=slope)
            return self._emit(Operation.RECTIFY, channels, a=self._value(source), b=slope)
        if isinstance(node, ChannelNorm):
            return _Pending(self._value(source), Constant((1.0, 0.0)), node.epsilon)
        if isinstance(node, Channels):
            whole = self._value(source)
            return replace(whole, channels=channels, first=whole.first + node.first)
        if isinstance(node, Concat):
            return self._joined([piece for part in node.inputs for piece in self._pieces(part)])
        if isinstance(node, Conv):
            return self._product(node, self._value(source))
        if isinstance(node, ChannelMix):
            return self._mix(node, self._value(source))
        assert isinstance(node, Formula)
        return self._formula(node)

    def _formula(self, node: Formula) -> _Value:
        channels, operation = node.shape[0], Operation[node.operator.upper()]
        if operation == Operation.ADD and node.inputs[0].shape == node.inputs[1].shape:
            for one, other in node.inputs, node.inputs[::-1]:
                if affine := self._affine_of(one):
                    return self._emit(
                        Operation.AFFINE_ADD, channels, **affine, d=self._value(other)
                    )
        first, *second = map(self._value, node.inputs)
        if first.channels < channels:
            first = self._emit(Operation.COPY, channels, b=first)
        if node.bound is not None:
            second = [self._vector(Constant(node.bound), channels)]
        result = self._register(channels)
        operands = dict(zip("ab", [first, *second], strict=False))
        self.steps.append(_Step(operation, first.channels, result, operands))
        return result

    def _product(self, conv: Conv, value: _Value) -> _Value:
        levels = weights.in_levels(self.engine, conv.weight)
        offsets, operands = weights.elements(conv.weight, levels), {"a": value}
        if levels:
            operands["b"] = self._register(len(offsets))
        else:
            operands["a"] = self._in_a_register(value)
        packed = weights.pack(self.engine, conv, None, weights.by_taps, offsets, levels)
        result = self._register(conv.shape[0])
        self.steps.append(_Step(Operation.MULTIPLY, value.channels, result, operands, packed))
        return result

    def _mix(self, node: ChannelMix, value: _Value) -> _Value:
        channels = value.channels
        self.vectors.append(derived(partial(weights.laid_out, self.engine), node.summaries[0]))
        matrix = _Value(Place.VECTOR, len(self.vectors) - 1, channels)
        result = self._emit(Operation.MULTIPLY, channels, a=self._in_a_register(value), d=matrix)
        self.steps[-1].packed = weights.without_weights(self.engine, channels)
        return result

    def _in_a_register(self, value: _Value) -> _Value:
        is_there = value.place == Place.REGISTER
        return value if is_there else self._emit(Operation.COPY, value.channels, b=value)

    def _value(self, node: FeatureMap) -> _Value:
        value = self._values.get(node) or self._joined(self.read(node))
        if isinstance(value, _Pending):
            channels, operands = node.shape[0], self._operands_of(value)
            if value.epsilon is None:
                value = self._emit(Operation.AFFINE, channels, **operands)
            else:
                epsilon = self._vector(Constant(value.epsilon), 1)
                value = self._emit(Operation.NORMALISE, channels, **operands, d=epsilon)
        self._values[node] = value
        return value

    def _affine_of(self, node: FeatureMap) -> dict[str, _Value] | None:
        pending = self._values.get(node)
        is_affine = isinstance(pending, _Pending) and pending.epsilon is None
        return self._operands_of(pending) if is_affine else None  # type: ignore[arg-type]

    def _operands_of(self, pending: _Pending) -> dict[str, _Value]:
        value = pending.value
        scale, shift = (self._vector(pending.coefficients, value.channels, n) for n in (0, 1))
        return {"a": value, "b": scale, "c": shift}

    def _pieces(self, node: FeatureMap) -> Sequence[_Value | Reading]:
        return [self._value(node)] if node in self._values else self.read(node)

    def _source(self, reading: Reading) -> _Value:
        self.readings.append(reading)
        return _Value(Place.SOURCE, len(self.readings) - 1, reading.channels)

    def _joined(self, parts: Sequence[_Value | Reading]) -> _Value:
        only, *others = parts
        if not others and isinstance(only, _Value):
            return only
        if not others and isinstance(only, Reading) and only.is_as_stored and not only.is_padded:
            return self._source(only)
        # A part's last vector may overhang, into the next part's place or the slack after them.
        whole, first = self._register(sum(part.channels for part in parts)), 0
        self.widths[-1] += self.engine.kernels.lanes if others else 0
        for part in parts:
            place = replace(whole, first=first, channels=part.channels)
            if isinstance(part, Reading):
                step = _Step(Operation.LOAD, part.channels, place, {"a": self._source(part)})
            else:
                step = _Step(Operation.COPY, part.channels, place, {"b": part})
            self.steps.append(step)
            first += part.channels
        return whole

    def _emit(self, operation: Operation, channels: int, **operands: _Value) -> _Value:
        self.steps.append(_Step(operation, channels, self._register(channels), operands))
        return self.steps[-1].to

    def _register(self, channels: int) -> _Value:
        self.widths.append(self.engine.kernels.pitch(channels))
        return _Value(Place.REGISTER, len(self.widths) - 1, channels)

    def _vector(self, summary: Summary, channels: int, part: int | None = None) -> _Value:
        return _Value(Place.VECTOR, self.vector(summary, channels, part), channels)


def _registers(step: _Step) -> list[_Value]:
    return [v for v in (step.to, *step.operands.values()) if v.place == Place.REGISTER]


def _may_overwrite(step: _Step) -> bool:
    """Whether its result can take the place of its first operand."""
    first = step.operands.get("a")
    return bool(first and first.place == Place.REGISTER and not (step.packed or step.spreads))
