"""Writes one Triton function for a kernel, from its result back to its loads.

A block holds a tile of pixels by channels. Each layer is asked for the channels that its reader
needs, so a slice or a concatenation costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch

from ...compiler.graph import Node, Op
from ...compiler.kernel import Load
from ...compiler.symbols import Sizes
from ...compiler.weights import WeightCache
from ..geometry import pooling_extents
from . import products
from .anatomy import Anatomy, is_depthwise
from .loads import affine, by_channel, by_pixel, fetch, joined, read, read_parts, rectified
from .products import Columns
from .source import LANES, Job, Source, all_of, masked_load, pieces, pitch, power_of_two
from .tally import add_to_moments, note_overflow
from .tilings import LEAST_DOT, Tiling

_EXP = "tl.exp(tl.minimum({0}, 20.0))"
_FORMULAS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.MINIMUM: "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    Op.MAXIMUM: "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    Op.SIGMOID: "1 / (1 + tl.exp(-{0}))",
    Op.SILU: "{0} / (1 + tl.exp(-{0}))",
    Op.MISH: f"{{0}} * (1 - 2 / ({_EXP} * ({_EXP} + 2) + 2))",
    Op.TANH: "1 - 2 / (1 + tl.exp(2 * {0}))",
    Op.GELU: "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    Op.ERF: "tl.erf({0})",
    Op.EXP: "tl.exp({0})",
    Op.SQRT: "tl.sqrt({0})",
    Op.RECIPROCAL: "1 / {0}",
    Op.ABS: "tl.abs({0})",
}
CORES = {Op.ERF, Op.RESIZE, Op.SHUFFLE, Op.UNSHUFFLE, Op.REORDER, Op.MAX_POOL}
"""Those that it can write, besides convolutions."""


class Fused(Source):
    def __init__(
        self, anatomy: Anatomy, tiling: Tiling, weights: WeightCache, dtype: torch.dtype
    ) -> None:
        super().__init__("fused", weights, tiling.warps, tiling.stages)
        self._anatomy, self._kernel, self._tiling = anatomy, anatomy.kernel, tiling
        self._known = dict[tuple[Node, Columns], str]()
        result = self._kernel.result
        self._columns = Columns(0, tiling.channels, pieces(result.channels, tiling.channels))
        self._locate()
        self._store(self._value(result, self._columns), dtype)

    def blocks(self, job: Job) -> int:
        (height, width, _), tiling = job.band.shape, self._tiling
        return pieces(height * tiling.span(width), tiling.step) * self._columns.tiles

    def _locate(self) -> None:
        """Places beyond the band repeat its last row or column, so their loads need no mask."""
        tiling, (_, count, tiles) = self._tiling, self._columns
        self.number("top", lambda job: job.top)
        self.number("height", lambda job: job.band.shape[0])
        self.number("width", lambda job: job.band.shape[1])
        self.number("span", lambda job: tiling.span(job.band.shape[1]))
        self.write(f"""
            tile = tl.program_id(0) % {tiles}
            start = tl.program_id(0) // {tiles} * {tiling.step}
            place = start + tl.arange(0, {tiling.pixels})[:, None]
            is_own = (place // span < height) & (place % span < width)
            y = tl.minimum(place // span, height - 1) + top
            x = tl.minimum(place % span, width - 1)
        """)
        if tiling.shifts:
            self.write(f"is_own &= place - start < {tiling.step}")
        nodes = self._anatomy.nested + self._anatomy.reducers
        wholes = [each.inputs[0] for each in nodes]
        for each in sorted(
            {count, self._whole(1).width, *(self._whole(n.channels).width for n in wholes)}
        ):
            self.write(f"c{each} = tl.arange(0, {each})[None, :]")
        if tiles > 1:
            self.write(f"tile_c = tile * {count} + c{count}")

    def _store(self, value: str, dtype: torch.dtype) -> None:
        result, channels = self._kernel.result, self._columns.channels
        band = self.tensor("band", dtype, lambda job: job.band)
        is_measured = Op.MOMENTS in self._kernel.reductions
        if is_real := all_of("is_own" * is_measured, channels.below(result.channels)):
            value = f"tl.where({is_real}, {value}, 0.0)"
        shape = self._tiling.pixels, self._columns.width
        self.write(f"""
            result = tl.broadcast_to({value}, {shape}).to(BAND.dtype.element_ty)
            pixel = ((y - top) * width + x).to(tl.int64) * {pitch(result.channels)}
            is_stored = {all_of("is_own", channels.below(pitch(result.channels)))}
            tl.store({band} + pixel + {channels.name}, result, mask=is_stored)
        """)
        checked, block = "result", f"start // {self._tiling.step}"
        if is_measured:
            checked = add_to_moments(self, result, "result", channels, block)
        note_overflow(self, checked)

    def _value(self, node: Node, columns: Columns) -> str:
        """In fp32. Columns beyond the node's channels hold anything."""
        if (node, columns) not in self._known:
            if loads := self._kernel.operands.get(node):
                value = read_parts(self, loads, "y", "x", columns.channels)
            else:
                value = _LAYERS.get(node.op, Fused._formula)(self, node, columns)
            self._known[node, columns] = value
        return self._known[node, columns]

    def _whole(self, channels: int) -> Columns:
        return Columns(
            0, power_of_two(max(channels, LEAST_DOT if self._anatomy.products else LANES))
        )

    def _padded(self, node: Node) -> str:
        """All of its channels, and then zeros."""
        columns = self._whole(node.channels)
        value, mask = self._value(node, columns), columns.channels.below(node.channels)
        return self.let("v", f"tl.where({mask}, {value}, 0.0)") if mask else value

    def _mean(self, value: str, count: int) -> str:
        return self.let("v", f"tl.sum({value}, 1, keep_dims=True) * {1 / count!r}")

    def _formula(self, node: Node, columns: Columns) -> str:
        def operand(each: Node) -> str:
            if each is self._kernel.core or node is not self._kernel.core:
                is_spread = each.channels < node.channels
                return (
                    self._mean(self._padded(each), 1) if is_spread else self._value(each, columns)
                )
            return read_parts(self, self._kernel.prologue, "y", "x", columns.channels)

        bound = [f"float('{node['bound']}')"] if "bound" in node.attributes else []
        return self.let("v", _FORMULAS[node.op].format(*map(operand, node.maps), *bound))

    def _affine(self, node: Node, columns: Columns) -> str:
        return affine(self, self._value(node.inputs[0], columns), node.inputs[1], columns.channels)

    def _rectify(self, node: Node, columns: Columns) -> str:
        value = self._value(node.inputs[0], columns)
        return rectified(self, value, node["slope"], columns.channels)

    def _channels(self, node: Node, columns: Columns) -> str:
        return self._value(node.inputs[0], columns._replace(first=columns.first + node["first"]))

    def _concat(self, node: Node, columns: Columns) -> str:
        result, starts = None, accumulate([0, *(each.channels for each in node.inputs)])
        for part, start in zip(node.inputs, starts, strict=False):
            if (own := columns._replace(first=columns.first - start)).channels.touches(
                part.channels
            ):
                result = self.let("v", joined(result, self._value(part, own), own.channels))
        assert result
        return result

    def _reduce(self, node: Node, columns: Columns) -> str:
        value = self._padded(node.inputs[0])
        value = value if node.op is Op.MEAN else f"{value} * {value}"
        return self._mean(value, node.inputs[0].channels)

    def _channel_norm(self, node: Node, columns: Columns) -> str:
        (given,), count = node.inputs, node.channels
        mean = self._mean(value := self._padded(given), count)
        is_real = f"{self._whole(count).channels.name} < {count}"
        gap = self.let("v", f"tl.where({is_real}, {value} - {mean}, 0.0)")
        deviation = f"tl.rsqrt({self._mean(f'{gap} * {gap}', count)} + {node['epsilon']!r})"
        return self.let("v", f"({self._value(given, columns)} - {mean}) * {deviation}")

    def _convolution(self, node: Node, columns: Columns) -> str:
        loads, given = self._anatomy.loads_of(node), node.inputs[0]
        if is_depthwise(node):
            value = products.depthwise(self, node, loads, columns, self._tiling.pixels)
        elif loads:
            value = products.streamed(self, node, loads, columns, self._tiling)
        else:
            depth = self._whole(given.channels).width
            value = products.in_registers(self, node, self._padded(given), depth, columns)
        if (bias := node.attributes.get("bias")) is None:
            return value
        shift = by_channel(self.constant("bias", bias), node.channels, columns.channels)
        return self.let("v", f"{value} + {shift}")

    def _resize(self, node: Node, columns: Columns) -> str:
        load = Load(node.inputs[0], node.channels, resize=node)
        return read(self, load, "y", "x", columns.channels)

    def _gather(self, node: Node, columns: Columns) -> str:
        y, x, c, mask = "y", "x", columns.channels.name, columns.channels.below(node.channels)
        if node.op is Op.REORDER:
            order = self.table("order", torch.int32, lambda _: node["order"], node)
            c = masked_load(f"{order} + {c}", mask)
        elif (n := node["factor"]) and node.op is Op.SHUFFLE:
            y, x, c = f"y // {n}", f"x // {n}", f"{c} * {n * n} + y % {n} * {n} + x % {n}"
        else:
            y, x, c = f"y * {n} + {c} // {n} % {n}", f"x * {n} + {c} % {n}", f"{c} // {n * n}"
        return f"{fetch(self, self._kernel.prologue[0], y, x, c, mask)}.to(tl.float32)"

    def _max_pool(self, node: Node, columns: Columns) -> str:
        """A window that is cut short repeats its last row or column."""
        ends, counts = [], list[int | str]()
        for axis, index in enumerate("yx"):
            extents: Callable[[Sizes], object] = partial(pooling_extents, node, axis)
            table = self.table("extents", torch.int32, extents, axis)
            ends.append([self.let(index, by_pixel(f"{table} + {i}", index, 2)) for i in (0, 1)])
            longest = f"tl.max({ends[axis][1]} - {ends[axis][0]})"
            counts.append(
                node["kernel"][axis] if "kernel" in node.attributes else self.let("n", longest)
            )
        shape = self._tiling.pixels, columns.width
        best = self.let("v", f"tl.full({shape}, float('-inf'), tl.float32)")
        with self.loop(counts[0]) as down, self.loop(counts[1], unrolled=True) as across:
            y, x = (
                f"tl.minimum({first} + {step}, {end} - 1)"
                for (first, end), step in zip(ends, (down, across), strict=True)
            )
            value = read_parts(self, self._kernel.prologue, y, x, columns.channels)
            self.write(f"{best} = tl.maximum({best}, {value})")
        return best


_LAYERS: dict[Op, Callable[[Fused, Node, Columns], str]] = {
    Op.AFFINE: Fused._affine,
    Op.RECTIFY: Fused._rectify,
    Op.CHANNELS: Fused._channels,
    Op.CONCAT: Fused._concat,
    Op.CHANNEL_NORM: Fused._channel_norm,
    Op.RESIZE: Fused._resize,
    Op.MAX_POOL: Fused._max_pool,
    **dict.fromkeys([Op.MEAN, Op.MEAN_SQUARE], Fused._reduce),
    **dict.fromkeys([Op.CONV, Op.CHANNEL_MIX], Fused._convolution),
    **dict.fromkeys([Op.SHUFFLE, Op.UNSHUFFLE, Op.REORDER], Fused._gather),
}
