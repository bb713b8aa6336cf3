"""Writes the code that reads a map through a kernel's loads, at any pixels and channels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler.graph import Node, Op
from ...compiler.kernel import Load
from ...compiler.symbols import Sizes
from ..geometry import resize_taps, resizing
from .source import LANES, Source, all_of, masked_load, pitch, stored_as

_TAPS = {"bilinear": 2, "bicubic": 4}


class Channels(NamedTuple):
    """An expression for each column's channel, which lies from `first` to before `end`."""

    name: str
    first: int
    end: int

    def shifted(self, step: int) -> Channels:
        index = f"({self.name} + {step})" if step else self.name
        return Channels(index, self.first + step, self.end + step)

    def below(self, count: int) -> str | None:
        """The mask of those that exist. None if all do."""
        masks = f"{self.name} >= 0" * (self.first < 0), f"{self.name} < {count}"
        return all_of(*masks[: 1 + (self.end > count)])

    def touches(self, count: int) -> bool:
        return self.first < count and self.end > 0


class Stored(NamedTuple):
    """Expressions for where a load's values lie."""

    rows: str
    top: str
    width: str
    pitch: str
    first: str

    @classmethod
    def of(cls, source: Source, load: Load) -> Stored:
        node = load.source
        return cls(
            source.tensor("map", stored_as(node), lambda job: job.windows[node][1], node),
            source.number("top", lambda job: job.windows[node][0], node),
            source.number("width", lambda job: job.windows[node][1].shape[1], node),
            str(pitch(node.channels)),
            str(load.first),
        )

    @classmethod
    def among(cls, source: Source, loads: Sequence[Load], channel: str) -> Stored:
        """That of the part which holds this one channel of a concatenation."""
        chosen, start = cls.of(source, loads[0]), loads[0].channels
        for load in loads[1:]:
            own = cls.of(source, load)._replace(first=str(load.first - start))
            pairs = zip(cls._fields, chosen, own, strict=True)
            chosen = cls(
                *(source.let(n, f"tl.where({channel} < {start}, {a}, {b})") for n, a, b in pairs)
            )
            start += load.channels
        return chosen


def read_parts(source: Source, loads: Sequence[Load], y: str, x: str, channels: Channels) -> str:
    """Loads that lie side by side, in fp32. Columns beyond their channels hold anything."""
    result = None
    for load, start in zip(
        loads, accumulate([0, *(each.channels for each in loads)]), strict=False
    ):
        if (own := channels.shifted(-start)).touches(load.channels):
            part = f"{read(source, load, y, x, own)}.to(tl.float32)"
            result = source.let("v", joined(result, part, own))
    assert result
    return result


def joined(before: str | None, part: str, channels: Channels) -> str:
    return f"tl.where({channels.name} >= 0, {part}, {before})" if before else part


def read(
    source: Source, load: Load, y: str, x: str, channels: Channels, stored: Stored | None = None
) -> str:
    """`y` and `x` count in the padded and resized map. What is only copied keeps its type."""
    (y, in_rows), (x, in_columns) = _unpadded(source, load, 0, y), _unpadded(source, load, 1, x)
    inside = all_of(in_rows, in_columns)
    # A mask that cuts through 16 bytes would have each value fetched alone.
    is_aligned = load.first % LANES == 0 and (load.spread == 1 or _spread_run(load) % LANES == 0)
    mask = all_of(inside, channels.below(pitch(load.channels) if is_aligned else load.channels))
    mask = mask and source.let("mask", mask)

    def prepared(row: str, column: str) -> str:
        value = fetch(source, load, row, column, channels.name, mask, stored)
        value = source.let("v", f"{value}.to(tl.float32)") if load.is_prepared else value
        if load.coefficients is not None:
            value = affine(source, value, load.coefficients, channels)
        return value if load.slope is None else rectified(source, value, load.slope, channels)

    if load.resize:
        taps = product(*(_taps(source, load.resize, *each) for each in enumerate((y, x))))
        terms = [f"{prepared(row, column)} * ({u} * {v})" for (row, u), (column, v) in taps]
        return source.let("v", " + ".join(terms))
    if load.is_prepared and inside:
        return source.let("v", f"tl.where({inside}, {prepared(y, x)}, 0.0)")
    return prepared(y, x)


def fetch(
    source: Source,
    load: Load,
    y: str,
    x: str,
    channel: str,
    mask: str | None,
    stored: Stored | None = None,
) -> str:
    """As the values are stored. Offsets have 64 bits, since a band may pass 2³¹ elements."""
    (rows, top, width, run, first), spread = stored or Stored.of(source, load), load.spread
    if spread > 1:
        channel = (
            f"(({y}) % {spread} * {spread} + ({x}) % {spread}) * {_spread_run(load)} + {channel}"
        )
        y, x = f"({y}) // {spread}", f"({x}) // {spread}"
    pixel = f"(({y} - {top}) * {width} + {x}).to(tl.int64) * {run}"
    return source.let("v", masked_load(f"{rows} + {pixel} + ({channel} + {first})", mask))


def affine(source: Source, value: str, coefficients: Node, channels: Channels) -> str:
    count = coefficients.shape[1]
    if coefficients.op is Op.CONSTANT:
        both = source.constant("affine", coefficients["value"])
    else:
        both = source.tensor(
            "affine", torch.float32, lambda job: job.values[coefficients], coefficients
        )
    scale, shift = (by_channel(f"{both} + {row}", count, channels) for row in (0, count))
    return source.let("v", f"{value} * {scale} + {shift}")


def rectified(source: Source, value: str, slope: float | Tensor, channels: Channels) -> str:
    factor: Any = slope
    if isinstance(slope, Tensor):
        slopes = source.constant("slope", slope)
        is_shared = slope.numel() == 1
        factor = f"tl.load({slopes})" if is_shared else by_channel(slopes, len(slope), channels)
    return source.let("v", f"tl.where({value} < 0, {value} * {factor}, {value})")


def by_channel(vector: str, count: int, channels: Channels) -> str:
    return masked_load(f"{vector} + {channels.name}", channels.below(count))


def by_pixel(table: str, index: str, stride: int) -> str:
    """As a column it would be fetched again for each of a thread's channels."""
    return f"tl.load({table} + tl.reshape({index}, ({index}.shape[0],)) * {stride})[:, None]"


def padding_key(load: Load) -> tuple[tuple[str, int], ...]:
    """The sides may be symbols, which cannot be compared."""
    return tuple((mode, id(sides)) for mode, sides in load.padding)


def _spread_run(load: Load) -> int:
    return int(load.source.channels // load.spread**2)


def _unpadded(source: Source, load: Load, axis: int, index: str) -> tuple[str, str | None]:
    """Where a position comes from, and the mask of those that are not zeros."""
    inside = None
    for count in reversed(range(len(load.padding))):
        before, length = _padding(source, load, axis, count)
        index, mode = source.let("yx"[axis], f"{index} - {before}"), load.padding[count][0]
        if mode == "constant":
            inside = all_of(inside, f"{index} >= 0", f"{index} < {length}")
            continue
        if mode == "reflect":
            # With `tl.abs`, Triton would forget which neighbours share a pixel.
            index = source.let("yx"[axis], f"tl.maximum({index}, -{index})")
            index = f"tl.minimum({index}, 2 * {length} - 2 - {index})"
        else:
            index = f"tl.minimum({index}, {length} - 1)"
        index = source.let("yx"[axis], f"tl.maximum({index}, 0)")
    return index, inside


def _padding(source: Source, load: Load, axis: int, count: int) -> tuple[str, str]:
    """For the padding after `count` others: how much of it comes first, and the length within."""
    *inner, (before, _) = (sides[2 - 2 * axis :][:2] for _, sides in load.padding[: count + 1])
    length, spread = (load.resize or load.source).shape[1 + axis], 1 if load.resize else load.spread
    sides = tuple(side for pair in inner for side in pair)
    key = load.resize or load.source, spread, padding_key(load), axis, count
    return (
        source.number("before", lambda job: job.sizes(before), key),
        source.number(
            "length", lambda job: job.sizes(length) * spread + sum(job.sizes(sides)), key
        ),
    )


def _taps(source: Source, resize: Node, axis: int, index: str) -> list[tuple[str, str]]:
    """The positions that this one is blended from, with their weights."""

    def made(sizes: Sizes) -> Any:
        return np.concatenate(resize_taps(*resizing(resize, axis, sizes)), 1)

    count = _TAPS.get(resize["mode"], 1)
    table = source.table("taps", torch.float32, made, (resize, axis))
    length = source.number("length", lambda job: job.sizes(resize.shape[1 + axis]), (resize, axis))
    index = source.let("yx"[axis], f"tl.maximum(tl.minimum({index}, {length} - 1), 0)")
    found = [by_pixel(f"{table} + {tap}", index, 2 * count) for tap in range(2 * count)]
    return [
        (source.let("yx"[axis], f"{place}.to(tl.int32)"), source.let("share", share))
        for place, share in zip(found[:count], found[count:], strict=True)
    ]
