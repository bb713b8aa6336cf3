"""A program at one size, as a list of calls. This is the only way in which kernels run.

Each kernel pushes Python out of the CPU's caches, so preparing the next call would take up to a
tenth of a run. A plan therefore keeps its calls, and repeats them as a CUDA graph does.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.fusion import fuse
from ..compiler.graph import Node, Op, in_order
from ..compiler.kernel import Kernel
from ..compiler.program import Program
from ..compiler.symbols import Sizes
from ..core.smoothing import Smoothing
from ..targets.interface import KernelTarget, Launch, Span, Stage, Tally, Values, Window
from ..targets.reference.target import TorchStage
from .memory import plan_memory
from .schedule import is_input
from .store import Allowance, RowStore

_MOST_KEPT_STEPS = 2048
_TINY_PIXELS, _TINY_PRODUCTS = 64 * 64, 2**27


class Run(Values):
    """All that belongs to one picture. A plan holds none of it, so runs can take turns."""

    def __init__(
        self,
        sizes: Sizes,
        read: Callable[[Run, int, Tensor], object],
        write: Callable[[Run, int, Tensor], object],
        tally: Tally,
        smoothing: Smoothing | None = None,
    ) -> None:
        """`read` fills a band with the picture's rows from a first one on. `write` gets each band
        of the output with its first row, and must copy what it keeps."""
        super().__init__(tally, smoothing)
        self.sizes, self.read, self.write = sizes, read, write


class Call(NamedTuple):
    launch: Launch
    owner: Kernel | Node
    done: float
    """The share of the run that is done after it."""


class Compiled:
    """What a target makes of a program, for all sizes. What it lacks is left to torch."""

    def __init__(self, program: Program, target: KernelTarget) -> None:
        kernels, barriers = program.kernels, set[Node]()
        while more := set().union(*map(target.barriers, kernels)) - barriers:
            kernels = fuse(program.graph, barriers := barriers | more)
        self.kernels = {kernel: _compiled(kernel, target) for kernel in kernels}
        self.dtypes = {kernel.result: target.dtype_of(kernel.result) for kernel in kernels}
        self.values = {n: target.evaluation(n) for n in program.graph.nodes if _is_worked_out(n)}
        self.is_recordable = not program.breaks and all(map(target.can_record, kernels))


class Plan:
    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        target: KernelTarget,
        sizes: Sizes,
        budget: int,
        most_rows: int | None = None,
        most_at_once: int = 1,
    ) -> None:
        self.program, self._compiled, self._target = program, compiled, target
        stages = {kernel.result: at(sizes) for kernel, at in compiled.kernels.items()}
        for node, stage in stages.items():
            stage.inputs = [stages[source] for source in stage.sources]
            pixel_bytes = compiled.dtypes[node].itemsize * target.pitch(stage.shape[0])
            stage.row_bytes = pixel_bytes * stage.shape[2]
        self.memory = plan_memory(list(stages.values()), target, budget, most_rows)
        self.is_tiny = target.network.device.type == "cpu" and _is_tiny(stages, sizes)
        self.is_recordable = compiled.is_recordable and not self.memory.stored
        self._kept: dict[int, list[Call]] = {}
        """The calls, by the address of the block that they were prepared for."""
        self._most_kept = most_at_once

    def calls(self) -> Generator[Call]:
        """Each must be launched before the next is asked for."""
        memory = self.memory
        block = self._target.memory(max(memory.block_bytes, 8), torch.uint8)
        if not block.is_cpu or memory.stored or len(memory.schedule.steps) > _MOST_KEPT_STEPS:
            yield from self._prepared(block)
            return
        if not (kept := self._kept.get(block.data_ptr())):  # rare: the arena gives its first gap
            # The calls must not keep the block from going back to the arena.
            unowned = (ctypes.c_uint8 * block.numel()).from_address(block.data_ptr())
            kept = list(self._prepared(torch.frombuffer(unowned, dtype=torch.uint8)))
            self._kept = dict([*self._kept.items(), (block.data_ptr(), kept)][-self._most_kept :])
        yield from kept

    def _prepared(self, block: Tensor) -> Iterator[Call]:
        memory, target, (output,) = self.memory, self._target, self.program.graph.output.inputs
        steps, offsets, typed = memory.schedule.steps, iter(memory.offsets), cache(block.view)
        allowance, stores = Allowance(memory.stored_bytes), dict[Stage, RowStore]()
        values = _ValueCalls(self.program, self._compiled)

        def band_of(stage: Stage, rows: int) -> Tensor:
            shape = stage.shape[0], rows, stage.shape[2]
            dtype = self._compiled.dtypes[stage.kernel.result]
            if stage in memory.stored:
                return target.empty_band(shape, dtype)
            return target.band(typed(dtype), next(offsets) // dtype.itemsize, *shape)

        with closing(allowance):
            for number, (stage, top, bottom, spans, frees) in enumerate(steps):
                kernel, done, windows = stage.kernel, number / len(steps), []
                if top == 0:
                    spills = allowance if stage in memory.stored else None
                    stores[stage] = RowStore(target, spills, stage in memory.narrowed)
                    yield from values.before(kernel, done)
                for source, (first, end) in zip(stage.inputs, spans, strict=True):
                    if is_input(source):
                        windows.append(Window(first, [band := band_of(source, end - first)]))
                        yield Call(source.launch([], first, band), source.kernel, done)
                    else:
                        windows.append(stores[source].window(first, end))
                band, done = band_of(stage, bottom - top), (number + 1) / len(steps)
                yield Call(stage.launch(windows, top, band), kernel, done)
                if Op.MOMENTS in kernel.reductions and not stage.measures:
                    yield Call(partial(_measure, kernel.result, band), kernel, done)
                for whole in values.wholes_of(kernel):
                    yield Call(partial(_collect, whole, stage.shape, top, band), whole, done)
                if kernel.result is output:
                    yield Call(partial(_write, top, band), self.program.graph.output, done)
                if bottom == stage.shape[1]:
                    yield from values.after(kernel, done)
                stores[stage].append(top, band)
                del band, windows
                for finished, row in frees:
                    stores[finished].free_above(row)


class _ValueCalls:
    """Works each value out when it is first needed, and drops a large one after its last use."""

    def __init__(self, program: Program, compiled: Compiled) -> None:
        self._program, self._compiled, self._known = program, compiled, set[Node]()
        self._unread = Counter[Node]()
        if program.breaks:
            self._unread.update(each for kernel in compiled.kernels for each in kernel.values)
            self._unread.update(each for node in compiled.values for each in node.values)

    def wholes_of(self, kernel: Kernel) -> list[Node]:
        if Op.WHOLE not in kernel.reductions:
            return []
        return [node for node in self._program.graph.readers[kernel.result] if node.op is Op.WHOLE]

    def before(self, kernel: Kernel, done: float) -> Iterator[Call]:
        for value in filter(self._is_unknown, kernel.values):
            for node in list(in_order(value, self._is_unknown)):
                self._known.add(node)
                yield Call(self._compiled.values[node], node, done)
                yield from self._dropped(node.values, done)

    def after(self, kernel: Kernel, done: float) -> Iterator[Call]:
        return self._dropped(kernel.values, done)

    def _is_unknown(self, node: Node) -> bool:
        return node in self._compiled.values and node not in self._known

    def _dropped(self, read: list[Node], done: float) -> Iterator[Call]:
        for node in read if self._unread else ():
            self._unread[node] -= 1
            if not self._unread[node] and node.op is not Op.CONSTANT:
                yield Call(partial(_drop, node), node, done)


class _Picture(Stage):
    def needs(self, top: int, bottom: int) -> list[Span]:
        return []

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        return lambda run: run.read(run, top, band)


def _compiled(kernel: Kernel, target: KernelTarget) -> Callable[[Sizes], Stage]:
    if kernel.result.op is Op.INPUT:
        return lambda sizes: _Picture(kernel, sizes(kernel.result.shape), [])
    if target.lacks(kernel):
        return partial(TorchStage, kernel, copy=target.copy)
    return target.compile(kernel)


def _is_worked_out(node: Node) -> bool:
    """The other values are collected from bands, or looked up when they are read."""
    return not node.is_map and node.op not in {Op.CONSTANT, Op.NUMBER, Op.MOMENTS, Op.WHOLE}


def _measure(node: Node, band: Tensor, run: Run) -> None:
    run[node].add(band)


def _collect(whole: Node, shape: tuple[int, int, int], top: int, band: Tensor, run: Run) -> None:
    if top == 0:
        rows = band.new_empty(1, *shape[1:], shape[0], dtype=whole.inputs[0].dtype)
        run[whole] = rows.permute(0, 3, 1, 2)
    run[whole][:, :, top : top + band.shape[2]] = band


def _write(top: int, band: Tensor, run: Run) -> None:
    run.write(run, top, band)


def _drop(node: Node, run: Run) -> None:
    run.pop(node, None)


def _is_tiny(stages: dict[Node, Stage], sizes: Sizes) -> bool:
    def products(conv: Node) -> Any:
        return conv["weight"].numel() * sizes(conv.shape[1]) * sizes(conv.shape[2])

    pictures = (stage.shape for stage in stages.values() if is_input(stage))
    if any(height * width > _TINY_PIXELS for _, height, width in pictures):
        return False
    convolutions = (conv for stage in stages.values() for conv in stage.kernel.convolutions)
    return bool(sum(map(products, convolutions)) <= _TINY_PRODUCTS)
