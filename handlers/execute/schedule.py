"""The order in which a program's bands are computed and freed.

Rows are made top to bottom, on demand, and dropped as soon as nothing below needs them. A norm
needs statistics of its whole input, so it ends a pass: that input is finished and held, and the
next pass consumes it. A network without norms is one pass and holds only a few rows a layer.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from typing import NamedTuple

from ..compiler.graph import Op
from ..targets.interface import Span, Stage

_WORKSPACE_BANDS = 6
"""Temporaries alive while one band is computed, in multiples of the largest of them."""
_WAITING_BANDS = 2
"""A feature map that keeps more of its bands at once is waiting for a slower path."""


class Step(NamedTuple):
    stage: Stage
    top: int
    bottom: int
    spans: list[Span]
    """The rows that it reads of each of the stage's inputs."""
    frees: list[tuple[Stage, int]]
    """Stages whose rows above the given one are not needed after this step."""


def is_input(stage: Stage) -> bool:
    """The picture's rows are converted anew for each reader, since bytes are cheaper to keep."""
    return stage.kernel.result.op is Op.INPUT


class Schedule:
    def __init__(self, stages: list[Stage], band_bytes: int, most_rows: int | None = None) -> None:
        """The last of the `stages` gives the output."""
        self.steps: list[Step] = []
        self.held: set[Stage] = set()
        """Those that may go to 16 bits or to disk. At first these are the ones that outlive the
        pass that makes them, and so are stored whole."""
        self.workspace_bytes, self._rows = 0, dict[Stage, int]()
        self._stages = [
            s for s in stages if s.kernel.reductions or s is stages[-1] or not is_input(s)
        ]
        for stage in self._stages:
            height, sizes = (
                stage.shape[1],
                (each.row_bytes * each.shape[1] for each in stage.inputs),
            )
            row_bytes = max(stage.row_bytes, stage.work_bytes, max(sizes, default=0) // height) + 1
            rows = min(band_bytes // row_bytes, most_rows or band_bytes, height + 2 * stage.step)
            self._rows[stage] = rows = max(1, rows // stage.step) * stage.step
            workspace = _WORKSPACE_BANDS * row_bytes * min(rows, height)
            self.workspace_bytes = max(self.workspace_bytes, workspace)
        if all(rows >= stage.shape[1] for stage, rows in self._rows.items()):
            self._one_band_each()
        else:
            self._in_bands()

    def held_peaks(self) -> dict[Stage, int]:
        """For each held stage, the most that all held ones take in fp32 during its life."""
        bands: dict[Stage, deque[Span]] = defaultdict(deque)
        alive, used, peaks = set[Stage](), 0, dict.fromkeys(self.held, 0)
        for stage, top, bottom, _, frees in self.steps:
            if stage in self.held:
                bands[stage].append((top, bottom))
                used += (bottom - top) * stage.row_bytes
                alive.add(stage)
                peaks.update({each: max(peaks[each], used) for each in alive})
            for finished, row in frees:
                while bands[finished] and bands[finished][0][1] <= row:
                    first, end = bands[finished].popleft()
                    used -= (end - first) * finished.row_bytes
                if row == finished.shape[1]:
                    alive.discard(finished)
        return peaks

    def waiting_bytes(self) -> dict[Stage, int]:
        """The most that each stage takes whose rows wait long, as a skip connection's do.

        Smaller bands do not shorten that wait.
        """
        first, waiting = dict.fromkeys(self._stages, 0), dict[Stage, int]()
        for stage, _, bottom, _, frees in self.steps:
            rows = bottom - first[stage]
            if rows > _WAITING_BANDS * self._rows[stage] and stage not in self.held:
                waiting[stage] = max(waiting.get(stage, 0), rows * stage.row_bytes)
            first.update(frees)
        return waiting

    def _one_band_each(self) -> None:
        """For a small picture, which the search below would cost as much as a layer does."""
        last_reader = {source: stage for stage in self._stages for source in stage.inputs}
        for stage in self._stages:
            done = [
                each for each in stage.inputs if last_reader[each] is stage and not is_input(each)
            ]
            done += [stage] * (stage not in last_reader or is_input(stage))
            spans = [(0, source.shape[1]) for source in stage.inputs]
            self.steps.append(
                Step(stage, 0, stage.shape[1], spans, [(s, s.shape[1]) for s in done])
            )

    def _in_bands(self) -> None:
        self._done, self._pass_of = dict.fromkeys(self._stages, 0), dict[Stage, Stage]()
        self._needed: dict[Stage, dict[Stage, int]] = defaultdict(dict)
        """For each stage, the first row that each of its readers still needs."""
        for stage in self._stages:
            for source in _stored(stage):
                self._needed[source][stage] = 0
        self._depth = {stage: index for index, stage in enumerate(self._stages)}
        self._ahead = self._running_ahead()
        for stage in self._stages:
            if stage.kernel.reductions or stage is self._stages[-1]:
                self._finish(stage)

    def _running_ahead(self) -> dict[Stage, int]:
        """The rows to make at once where small layers feed far larger ones, as in an upscaler."""
        shares: dict[Stage, float] = {}
        for stage in self._stages:
            above = (shares[source] for source in _stored(stage))
            shares[stage] = min([self._rows[stage] / stage.shape[1], 1, *above])
        return {
            stage: math.ceil(shares[stage] * stage.shape[1] / stage.step) * stage.step
            for stage, readers in self._needed.items()
            if (stage.kernel.core or stage.kernel.convolutions)
            and all(shares[stage] >= 2 * shares[reader] for reader in readers)
        }

    def _finish(self, goal: Stage) -> None:
        wanted = [(goal, goal.shape[1])]
        while wanted:
            stage, until = wanted[-1]
            if (top := self._done[stage]) >= until:
                wanted.pop()
                continue
            step = stage.step
            start = top - (top - stage.phase) % step
            # The odd rows come first. Left to the end, they would pull a few rows through every
            # layer above, once for each layer.
            rows = (-((start - until) // step) * step - 1) % self._rows[stage] + 1
            if stage in self._ahead:
                rows = min(self._rows[stage], self._ahead[stage])
            spans = stage.needs(top, bottom := min(start + rows, stage.shape[1]))
            lacking = [
                (source, end)
                for source, (_, end) in zip(stage.inputs, spans, strict=True)
                if not is_input(source) and self._done[source] < end
            ]
            if lacking:
                # The deepest first, since it pulls the others further than this step would.
                wanted.append(max(lacking, key=lambda entry: self._depth[entry[0]]))
                continue
            self._pass_of.setdefault(stage, goal)
            self.held.update(each for each in _stored(stage) if self._pass_of[each] is not goal)
            self._done[stage] = bottom
            self.steps.append(Step(stage, top, bottom, spans, self._frees(stage, bottom)))

    def _frees(self, reader: Stage, bottom: int) -> list[tuple[Stage, int]]:
        first = {source: source.shape[1] for source in _stored(reader)}
        if bottom < reader.shape[1]:
            rest = zip(reader.inputs, reader.needs(bottom, reader.shape[1]), strict=True)
            for source, (top, _) in (pair for pair in rest if pair[0] in first):
                first[source] = min(first[source], top)
        for source, row in first.items():
            self._needed[source][reader] = row
        return [(s, min(self._needed[s].values(), default=s.shape[1])) for s in (reader, *first)]


def _stored(stage: Stage) -> list[Stage]:
    return [source for source in stage.inputs if not is_input(source)]
