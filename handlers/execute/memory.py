"""Chooses the size of the bands, and gives each its place in one block of memory."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import cache

from ..host.machine import usable_cores
from ..targets.interface import KernelTarget, Stage
from .schedule import Schedule, is_input

_CPU_BAND_BYTES = 16 * 2**20
"""Large enough to hide Python and keep all cores busy, small enough to stay near the cache."""
_BYTES_A_CORE = 4 * 2**20
_GPU_BAND_BYTES = 4 * 2**30
"""Well under 2³¹ elements, which some operators refuse."""
_SMALLEST_BAND_BYTES = 2**16
_ALIGNMENT = 4096


@dataclass(frozen=True)
class MemoryPlan:
    schedule: Schedule
    offsets: list[int]
    """In bytes, for each band in turn. A step's reads of the picture come before its own band."""
    block_bytes: int
    stored: frozenset[Stage] = frozenset()
    """Those whose bands are not in the block, because they may go to 16 bits or to disk."""
    stored_bytes: int = 0
    """The memory that they may take."""
    narrowed: frozenset[Stage] = frozenset()

    @property
    def nbytes(self) -> int:
        return self.block_bytes + self.schedule.workspace_bytes


def plan_memory(
    stages: list[Stage], target: KernelTarget, budget: int, most_rows: int | None = None
) -> MemoryPlan:
    """On a GPU, the largest bands that fit are the fastest."""
    on_cpu = target.network.device.type == "cpu"
    best = _cpu_band_bytes() if on_cpu else _GPU_BAND_BYTES
    band_bytes = usual = min(budget // 24, best)
    if on_cpu and any(stage.kernel.reductions for stage in stages):
        band_bytes = min(budget // 24, 2 * best)  # a norm's input leaves the cache anyway
    while True:
        schedule = Schedule(stages, band_bytes, most_rows)
        if (plan := _placed(schedule, target)).nbytes <= budget:
            return plan
        if sum((waiting := schedule.waiting_bytes()).values()) > budget // 2:
            schedule.held.update(waiting)
        plan, peaks = _placed(schedule, target, frozenset(schedule.held)), schedule.held_peaks()
        room = max(budget - plan.nbytes, 0)
        is_small = band_bytes <= usual and plan.nbytes <= budget // 3
        if max(peaks.values(), default=1) <= room or is_small or band_bytes <= _SMALLEST_BAND_BYTES:
            narrowed = frozenset(stage for stage, peak in peaks.items() if peak > room)
            return replace(plan, stored_bytes=room, narrowed=narrowed)
        band_bytes = usual if band_bytes > usual else band_bytes // 2


@cache
def _cpu_band_bytes() -> int:
    """By cores, not threads: a norm's sums follow the bands, and must not change with threads."""
    return max(_CPU_BAND_BYTES, usable_cores() * _BYTES_A_CORE)


def _placed(
    schedule: Schedule, target: KernelTarget, stored: frozenset[Stage] = frozenset()
) -> MemoryPlan:
    """Each band gets the first gap that it fits, for as long as it is needed."""
    taken, offsets, ends = list[tuple[int, int]](), list[int](), [0]
    alive = defaultdict[Stage, deque[tuple[int, tuple[int, int]]]](deque)

    def take(stage: Stage, rows: int) -> tuple[int, int]:
        start, size = 0, rows * stage.row_bytes + target.lanes * stage.kernel.result.dtype.itemsize
        for first, end in taken:
            if first - start >= size:
                break
            start = end
        bisect.insort(taken, place := (start, start - -size // _ALIGNMENT * _ALIGNMENT))
        offsets.append(start)
        ends[0] = max(ends[0], place[1])
        return place

    for stage, top, bottom, spans, frees in schedule.steps:
        reads = zip(stage.inputs, spans, strict=True)
        passing = [take(source, end - first) for source, (first, end) in reads if is_input(source)]
        if stage not in stored:
            alive[stage].append((bottom, take(stage, bottom - top)))
        for finished, row in frees:
            while alive[finished] and alive[finished][0][0] <= row:
                passing.append(alive[finished].popleft()[1])
        for place in passing:
            taken.remove(place)
    return MemoryPlan(schedule, offsets, ends[0], stored)
