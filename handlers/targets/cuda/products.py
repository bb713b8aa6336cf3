"""Writes the code of convolutions: implicit matrix products, and depthwise sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.graph import Node, Op
from ...compiler.kernel import Load
from ..interface import Values
from .loads import Channels, Stored, by_channel, padding_key, read, read_parts
from .source import LANES, Job, Source, pieces, pitch, power_of_two, stored_as
from .tilings import LEAST_DOT, Tiling

_LEAST_PART = 32


class Columns(NamedTuple):
    """The channels that a block computes: `width` from `first` on, in one of several tiles."""

    first: int
    width: int
    tiles: int = 1

    @property
    def channels(self) -> Channels:
        own = Channels(f"c{self.width}", 0, self.width * self.tiles)
        return (own._replace(name="tile_c") if self.tiles > 1 else own).shifted(self.first)


def weight_of(layer: Node, values: Values) -> Tensor:
    return layer["weight"] if layer.op is Op.CONV else values[layer.inputs[1]].T[..., None, None]


def window_of(layer: Node) -> tuple[tuple[int, ...], ...]:
    """Its taps, its stride and its dilation."""
    if layer.op is Op.CHANNEL_MIX:
        return (1, 1), (1, 1), (1, 1)
    return tuple(layer["weight"].shape[2:]), layer["stride"], layer["dilation"]


def streamed(
    source: Source, layer: Node, loads: Sequence[Load], columns: Columns, tiling: Tiling
) -> str:
    """A product whose input comes from memory. It reads a concatenation's parts where they lie."""
    (tall, wide), stride, gap = window_of(layer)
    widen, shifts = (tiling.widen, tiling.shifts) if wide > 1 else (1, False)
    rows, count, y, x = tiling.pixels // widen, columns.width, "y", "x"
    if widen > 1:
        place = source.let("place", f"start + tl.arange(0, {rows})[:, None] * {widen}")
        y = source.let("y", f"tl.minimum({place} // span, height - 1) + top")
        x = source.let("x", f"{place} % span")
    elif shifts:
        x = source.let("x", "place % span")
    counts = [count, 2 * count] if shifts else [widen * count]
    sums = [source.let("sum", f"tl.full(({rows}, {n}), 0, tl.float32)") for n in counts]
    across, first = 1 if shifts else wide + widen - 1, 0
    for parts in [loads] if _are_alike(loads) else [[load] for load in loads]:
        load = replace(parts[0], channels=sum(each.channels for each in parts))
        run, taps = pitch(load.channels), tall * across
        depth = _depth(run, taps, tiling.depth)
        depth = math.gcd(depth, *(each.channels for each in parts)) if parts[1:] else depth
        with source.loop(pieces(taps * run, depth)) as step:
            inputs, stored = f"tl.arange(0, {depth})[None, :]", None
            if run % depth:
                flat = source.let("k", f"{step} * {depth} + {inputs}")
                tap, channel = f"{flat} // {run} % {taps}", f"{flat} % {run}"
            else:
                tap, own = f"{step} // {run // depth}", f"{step} % {run // depth} * {depth}"
                channel, stored = f"{own} + {inputs}", Stored.among(source, parts, own)
            row, column = f"{y} * {stride[0]}", f"{x} * {stride[1]}"
            if taps > 1:
                tap = source.let("tap", tap)
                row += f" + {tap} // {across} * {gap[0]}"
                column += f" + {tap} % {across} * {gap[1]}"
            if widen > 1 and not load.padding:  # the last outputs of a row may lie beyond it
                column = f"tl.minimum({column}, width + {wide - 2})"
            pixels = read(
                source, load, row, column, Channels(source.let("c", channel), 0, run), stored
            )
            for index, total in enumerate(sums):
                pack = _Packing(
                    first, load.channels, depth, columns, widen, index if shifts else None
                )
                weights = _weights(source, layer, pack, step, counts[index])
                source.write(f"{total} = tl.dot({pixels}.to(tl.float16), {weights}, {total})")
        first += load.channels
    if shifts:
        return _shifted(source, sums[0], sums[1], rows, count)
    return source.let("v", f"tl.reshape({sums[0]}, ({tiling.pixels}, {count}))")


def in_registers(source: Source, layer: Node, value: str, depth: int, columns: Columns) -> str:
    """A product of one tap, whose whole input is at hand."""
    pack = _Packing(0, layer.inputs[0].channels, depth, columns)
    weights = _weights(source, layer, pack, "0", columns.width)
    return source.let("v", f"tl.dot({value}.to(tl.float16), {weights})")


def depthwise(
    source: Source, layer: Node, loads: Sequence[Load], columns: Columns, pixels: int
) -> str:
    (tall, wide), stride, gap = window_of(layer)
    weights = source.constant("weights", layer["weight"], form=_by_tap, kind="by tap")
    total = source.let("sum", f"tl.full(({pixels}, {columns.width}), 0, tl.float32)")
    with source.loop(tall, unrolled=tall <= 3) as down, source.loop(wide, True) as across:
        y, x = f"y * {stride[0]} + {down} * {gap[0]}", f"x * {stride[1]} + {across} * {gap[1]}"
        own = f"{weights} + ({down} * {wide} + {across}) * {layer.channels}"
        value = read_parts(source, loads, y, x, columns.channels)
        source.write(f"{total} += {value} * {by_channel(own, layer.channels, columns.channels)}")
    return total


def _depth(run: int, taps: int, usual: int) -> int:
    """Steps that stay within one tap need less arithmetic for their addresses."""
    if (whole := run & -run) >= usual // 2:
        return min(usual, whole)
    depth = min(usual, power_of_two(max(run * taps, LEAST_DOT)))
    is_wasteful = depth > LEAST_DOT and -run * taps % depth >= max(depth // 2, run * taps // 8)
    return depth // 2 if is_wasteful else depth


def _are_alike(loads: Sequence[Load]) -> bool:
    """Whether one loop can take them in turn, so that its pipeline need not drain in between."""
    paddings = set(map(padding_key, loads))
    return len(paddings) == len({stored_as(each.source) for each in loads}) == 1 and all(
        each.channels % _LEAST_PART == each.first % LANES == 0
        and replace(each, padding=()).is_as_stored
        for each in loads
    )


def _shifted(source: Source, first: str, others: str, rows: int, count: int) -> str:
    both = source.let("v", f"tl.split(tl.reshape({others}.to(tl.float16), ({rows}, {count}, 2)))")
    for step in 1, 2:
        below = f"tl.minimum(tl.arange(0, {rows}) + {step}, {rows - 1})[:, None]"
        index = f"tl.broadcast_to({below}, ({rows}, {count}))"
        first = source.let("v", f"{first} + tl.gather({both}[{step - 1}], {index}, 0)")
    return first


class _Packing(NamedTuple):
    """Which part of a layer's weights a product takes, and in what order."""

    first: int
    inputs: int
    depth: int
    columns: Columns
    widen: int = 1
    side: int | None = None
    """For shifted tiles: 0 for the kernel's first column, and 1 for the other two."""

    def matrix(self, weight: Tensor) -> Tensor:
        """A matrix, by tap and input, and by tile, neighbour and output. Zeros fill it up."""
        (start, count, tiles), inputs = self.columns, self.inputs
        weight = functional.pad(
            weight[max(start, 0) :, self.first : self.first + inputs][: count * tiles],
            (0, 0, 0, 0, 0, pitch(inputs) - inputs, max(-start, 0), count * tiles),
        )
        weight = weight[: count * tiles].unflatten(0, (tiles, count))
        if self.side is None:
            steps = range(self.widen)
            weight = torch.stack([functional.pad(weight, (n, steps[-1] - n)) for n in steps], 1)
        else:  # the second and third columns take turns, as a thread holds them
            weight = (weight[..., 1:] if self.side else weight[..., :1]).movedim(-1, 2)[..., None]
        matrix = weight.flatten(0, 2).permute(2, 3, 1, 0).flatten(0, 2)
        return functional.pad(matrix, (0, 0, 0, -len(matrix) % self.depth))


def _weights(source: Source, layer: Node, pack: _Packing, step: str, count: int) -> str:
    def of_this_run(job: Job) -> Tensor:
        return pack.matrix(weight_of(layer, job.values)).half().contiguous()

    if layer.op is Op.CONV:
        matrix = source.constant("weights", layer["weight"], torch.float16, pack.matrix, pack)
    else:
        matrix = source.tensor("weights", torch.float16, of_this_run, (layer, pack))
    tiles, depth = pack.columns.tiles, pack.depth
    columns = f"tl.arange(0, {count})[None, :]" + f" + tile * {count}" * (tiles > 1)
    rows = f"({step} * {depth} + tl.arange(0, {depth})[:, None]) * {count * tiles}"
    return source.let("w", f"tl.load({matrix} + {rows} + {columns})")


def _by_tap(weight: Tensor) -> Tensor:
    return weight.flatten(1).T
