"""What a run's kernels add up on the GPU, so that the host never waits for a norm or a check."""

from __future__ import annotations

import torch
from torch import Tensor

from ...compiler.graph import Node, Op
from ...compiler.weights import WeightCache
from ..interface import Moments, Tally, Values
from .loads import Channels
from .source import Source, power_of_two

_SUMS = 1024
"""A map's blocks spread their sums over about this many places, or they would queue for them."""
_ZEROED_AT_ONCE = 128 * _SUMS


class Sums(Moments):
    """By slot, each channel's sum and its sum of squares.

    Blocks add fp32 sums into fp64, which is all but exact, so their order does not show.
    """

    def __init__(self, table: Tensor, count: int = 0) -> None:
        self.table, self.count = table, count

    def add(self, band: Tensor) -> None:
        variance, mean = torch.var_mean(band.float(), (0, 2, 3), correction=0)
        count = band.shape[2] * band.shape[3]
        self.table[0] += _raw(mean.double(), variance.double()) * count
        self.count += count

    def result(self) -> Tensor:
        mean, square = self.table.sum(0) / self.count
        return torch.stack([mean, (square - mean * mean).clamp_(min=0)])


class GpuTally(Tally):
    def __init__(self, device: torch.device) -> None:
        self.overflow = torch.zeros(1, dtype=torch.int32, device=device)
        self._device, self._zeros, self._used = device, self.overflow, 1

    def moments(self, channels: int) -> Sums:
        slots = _slots(channels)
        if self._used + (length := 2 * slots * channels) > self._zeros.numel():
            longer = max(length, _ZEROED_AT_ONCE)
            self._zeros = torch.zeros(longer, dtype=torch.float64, device=self._device)
            self._used = 0
        table = self._zeros.as_strided(
            (slots, 2, channels), (2 * channels, channels, 1), self._used
        )
        self._used += length
        return Sums(table)


def note_overflow(source: Source, values: str) -> None:
    """Every stored map is checked, since a later sigmoid would turn an overflow into a colour."""
    flag = source.tensor("overflow", torch.int32, lambda job: job.values.tally.overflow)
    source.write(f"if tl.sum({values} * 0) != 0: tl.store({flag}, 1)")


def add_to_moments(source: Source, node: Node, stored: str, channels: Channels, block: str) -> str:
    """Returns the sums of squares.

    They are those of the rounded values, or a norm would magnify a flat picture's rounding.
    """
    table = source.tensor("sums", torch.float64, lambda job: job.values[node].table)
    count, mask = node.channels, channels.below(node.channels)
    slot = source.let(
        "slot", f"{table} + {block} % {_slots(count)} * {2 * count} + {channels.name}"
    )
    value = source.let("v", f"{stored}.to(tl.float32)")
    for offset, term in (0, value), (count, f"{value} * {value}"):
        total = source.let("sum", f"tl.sum({term}, 0, keep_dims=True)")
        wide = f"{total}.to(tl.float64)"
        source.write(f"tl.atomic_add({slot} + {offset}, {wide}, mask={mask}, sem='relaxed')")
    return total


class Norm(Source):
    """From sums to a norm's coefficients, with a block for each group."""

    def __init__(self, node: Node, weights: WeightCache) -> None:
        super().__init__("norm", weights)
        self._node, (self._groups, size), count = node, node["gains"].shape, node.shape[1]
        self.tensor("sums", torch.float64, lambda job: job[0].table)
        self.number("slots", lambda job: job[0].table.shape[0])
        self.number("count", lambda job: job[0].count * size, kind="i64")
        self.tensor("result", torch.float32, lambda job: job[1])
        self._learnt = torch.stack([torch.tensor(node[key]) for key in ("gains", "offsets")])
        learnt = self.constant("learnt", self._learnt)
        self.write(f"""
            own = tl.arange(0, {power_of_two(size)})
            c, slot = tl.program_id(0) * {size} + own, tl.arange(0, {_slots(count)})[:, None]
            sums, is_real = SUMS + slot * {2 * count} + c[None, :], own < {size}
            mask = (slot < slots) & is_real[None, :]
            mean = tl.sum(tl.load(sums, mask=mask, other=0)) / count
            variance = tl.sum(tl.load(sums + {count}, mask=mask, other=0)) / count - mean * mean
            scale = tl.load({learnt} + c, mask=is_real)
            scale /= tl.sqrt(tl.maximum(variance.to(tl.float32), 0.0) + {node["epsilon"]!r})
            shift = tl.load({learnt} + {count} + c, mask=is_real) - mean.to(tl.float32) * scale
            tl.store(RESULT + c, scale, mask=is_real)
            tl.store(RESULT + {count} + c, shift, mask=is_real)
        """)

    def blocks(self, job: object) -> int:
        return int(self._groups)

    def job(self, values: Values) -> tuple[Sums, Tensor]:
        node, (moments,) = self._node, self._node.inputs
        values[node] = torch.empty(node.shape, dtype=torch.float32, device=self.weights.device)
        if moments.op is Op.MOMENTS and not values.smoothing:
            return values[moments.inputs[0]], values[node]
        return Sums(_raw(*values[moments])[None], 1), values[node]


def _raw(mean: Tensor, variance: Tensor) -> Tensor:
    return torch.stack([mean, variance + mean * mean])


def _slots(channels: int) -> int:
    return max(_SUMS // power_of_two(channels), 1)
