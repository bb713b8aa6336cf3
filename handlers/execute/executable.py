"""What a target prepares for a network. Timing, the fidelity check and serving all run this."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from ..compiler.graph import Node, Unsupported
from ..compiler.program import Program
from ..compiler.symbols import Sizes
from ..compiler.values import ARITHMETIC
from ..core.model import Control
from ..core.steps import Steps, finish, within
from ..core.traits import RANGES
from ..devices.graphs import Recordings, side_by_side
from ..devices.openmp import adapt_to_neighbours, flushing_denormals
from ..errors import InferenceError
from ..images.frames import bits, empty
from ..images.tensors import NotFinite, psnr, to_tensor
from ..loading.binding import RECALL, Binding
from ..runtimes.interface import LEAST_DB, Runtime
from ..samples import COFFEE, sample
from ..targets.interface import KernelTarget, Target, Unavailable
from .footprint import Footprint
from .plan import Compiled, Plan, Run
from .tiles import blended_tiles
from .trial import require_faithful_tiles, too_large_for_state

UNLIMITED = 2**50
_MOST_PLANS, _MOST_PROOFS = 8, 64
_MOST_OVERSHOOT = 0.25
"""As a share of the range. On photos, RLFN stays under 0.1."""
_MOST_REPLAYED_PIXELS = 2**20
"""With more, the GPU takes longer over a kernel than Python does to launch the next."""


class Executable:
    """With a `runtime`, that runs whatever fits in memory whole, and the kernels only the rest."""

    def __init__(
        self, footprint: Footprint, kernels: KernelTarget, runtime: Runtime | None = None
    ) -> None:
        self.footprint, self.kernels, self.runtime = footprint, kernels, runtime
        self.network = footprint.network
        self.target: Target = runtime or kernels
        self._compiled = WeakKeyDictionary[Program, Compiled]()
        self._plans = OrderedDict[Hashable, Plan]()
        self._proved, self._warm = list[Hashable](), WeakSet[Plan]()
        self._recordings = Recordings() if kernels.is_recorded and not runtime else None

    def run(
        self, pixels: Tensor, binding: Binding, control: Control, budget: int = UNLIMITED
    ) -> Steps[tuple[Tensor, dict[str, str]]]:
        """Takes and gives N×H×W×C levels on any device. The notes say how they were made."""
        (count, height, width, _), scale = pixels.shape, self.network.traits.scale
        shape = count, height * scale, width * scale, self.network.output_channels
        padded = self._padded(pixels)
        if not control.smoothing and count <= self.most_replayed(
            padded.shape[1:3], binding, budget
        ):
            control.checkpoint(0)
            output = self._replayed(padded, shape, binding, budget).to(pixels.device)
            control.checkpoint(1)
            notes = {"Fit": "whole"} | ({"Batch": str(count)} if count > 1 else {})
            return output, {"Runtime": self.kernels.label} | notes
        output = empty(shape, pixels.dtype, pixels.device)
        if count > 1:
            with self._in_torch():
                results = self._forward(padded, binding, control).split(1)
                for result, target in zip(results, output, strict=True):
                    self.kernels.write_output(result, target)
            used, notes = self.target, {"Fit": "whole", "Batch": str(count)}
        else:
            if budget != UNLIMITED:
                budget = max(budget - pixels.nbytes - output.nbytes, budget // 4)
            used, fit = yield from self._fill(output[0], padded[0], binding, control, budget)
            notes = {"Fit": fit}
        control.checkpoint(1)
        return output, {"Runtime": used.label} | notes

    def most_replayed(self, size: tuple[int, ...], binding: Binding, budget: int) -> int:
        """How many padded pictures of this size one CUDA graph may take, if any."""
        most = _MOST_REPLAYED_PIXELS // math.prod(size)
        if not (self._recordings and most) or self.footprint.inexact_because:
            return 0
        with suppress(Unavailable):
            plan = self.plan(size, binding, UNLIMITED)[0]
            return min(most, budget // 2 // plan.memory.nbytes) if plan.is_recordable else 0
        return 0

    def plan(
        self, size: tuple[int, ...], binding: Binding, budget: int, most_rows: int | None = None
    ) -> tuple[Plan, Sizes]:
        if binding.numbers and binding.key not in self._proved:
            with suppress(Exception):  # a value may suit this picture, and not the small sample
                self._prove_parameters(binding)
        try:
            program, sizes = self.footprint.compiler.program(size[0], size[1], binding)
        except Unsupported as reason:
            raise Unavailable(f"cannot follow the network, because {reason}") from reason
        self._require_shape((1, *sizes(program.graph.output.shape)), 1, size[0], size[1])
        key = program, sizes(program.geometry), budget, most_rows
        if not (plan := self._plans.pop(key, None)):
            if program not in self._compiled:
                with torch.inference_mode():
                    self._compiled[program] = Compiled(program, self.kernels)
            plan = Plan(program, self._compiled[program], self.kernels, sizes, budget, most_rows)
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            self._plans.popitem(last=False)
        return plan, sizes

    def in_bands(
        self,
        output: Tensor,
        pixels: Tensor,
        binding: Binding,
        control: Control,
        budget: int,
        most_rows: int | None = None,
    ) -> Steps[None]:
        """Runs the kernels on padded H×W×C `pixels`, and writes as much as `output` holds."""
        plan, sizes = self.plan(pixels.shape, binding, budget, most_rows)
        return self._follow(plan, self.start(plan, sizes, pixels, output, control), control, budget)

    def start(
        self, plan: Plan, sizes: Sizes, pixels: Tensor, output: Tensor, control: Control
    ) -> Run:
        shuffle = plan.program.graph.output["shuffle"]

        def write(run: Run, top: int, band: Tensor) -> None:
            self._note_overshoot(run, band)
            self.kernels.write_pixels(band, shuffle, output[top * shuffle :], run)

        read = partial(self._read, pixels)
        return Run(sizes, read, write, self.kernels.tally(), control.smoothing)

    def release_memory(self, with_plans: bool = False) -> None:
        if with_plans:
            self._plans.clear()
            self.footprint.compiler.forget()
        if self._recordings:
            self._recordings.clear()
        for target in {self.kernels, self.target}:
            target.release_memory()

    def _replayed(self, pixels: Tensor, shape: Any, binding: Binding, budget: int) -> Tensor:
        """Small pictures leave most of a GPU idle, so each gets a stream of its own."""
        assert self._recordings
        plan, sizes = self.plan(pixels.shape[1:], binding, UNLIMITED)

        def launch_all(levels: Tensor) -> tuple[Tensor, ...]:
            output, flags = levels.new_empty(shape), list[Any]()
            # A plan's first run uploads tables, which another stream would not wait for.
            for index in (side_by_side if plan in self._warm else range)(len(levels)):
                run = self.start(plan, sizes, levels[index], output[index], Control())
                for call in plan.calls():
                    call.launch(run)
                flags.append(run.tally.overflow)
            return output, torch.cat(flags)

        key = plan, shape, pixels.dtype, tuple(binding.numbers.values())
        share = 2 * len(pixels) * plan.memory.block_bytes / budget
        with torch.inference_mode(), self.kernels.computing():
            levels = pixels.to(self.network.device)
            output, overflow = self._recordings.leniently(key, launch_all, levels, share)
        self._warm.add(plan)
        _require_finite(overflow)
        return output

    def _fill(
        self, output: Tensor, pixels: Tensor, binding: Binding, control: Control, budget: int
    ) -> Steps[tuple[Target, str]]:
        footprint, traits = self.footprint, self.network.traits
        size = pixels.shape[0], pixels.shape[1]

        def fits() -> bool:
            is_its_size = traits.fixed_size in (None, size)
            return is_its_size and (
                budget == UNLIMITED or footprint.fits(size, binding, self.runtime, budget)
            )

        wants_bands = not self.runtime or control.smoothing or not fits()
        obstacle = footprint.obstacle(size, binding) if wants_bands else None
        if wants_bands and not obstacle:
            yield from self.in_bands(output, pixels, binding, control, budget)
            return self.kernels, "bands"
        if not obstacle or fits() or size == (tile := footprint.tile(size, self.runtime, budget)):
            if not self.runtime:
                yield from self.in_bands(output, pixels, binding, control, UNLIMITED)
                return self.kernels, "whole"
            with self._in_torch():
                self.kernels.write_output(self._forward(pixels[None], binding, control), output)
            return self.runtime, "whole"

        def run(part: Tensor, start: float, end: float) -> Steps[Tensor]:
            steps = self._whole(part, binding.for_tile(start), control.part(start, end))
            # The next tile may need the user's `forward`, and so what a hook has left there.
            return finish(steps) if control.holds_network else (yield from steps)

        if RECALL in binding.values and not traits.fixed_size:
            # Each tile would have its own state, and another worker might choose other tiles.
            raise too_large_for_state(size, footprint, footprint.at_once(self.runtime, budget))
        fit = f"tiles of {tile[1]}x{tile[0]}, blended and not exact, because {obstacle}"
        if not (traits.fixed_size or self.network.settings.tiles):
            room = footprint.at_once(self.runtime, budget)
            decibels = yield from require_faithful_tiles(
                pixels, tile, footprint, run, room, obstacle
            )
            fit += f"; {decibels:.0f} dB from a whole run in a trial"
        elif not traits.tiles_well:
            fit += f"; {self.network.name} is not made for tiles"

        def write(top: int, strip: Tensor) -> None:
            self.kernels.write_output(strip, output[top:])

        yield from blended_tiles(pixels, tile, self.network, run, write)
        return self.target, fit

    def _whole(self, pixels: Tensor, binding: Binding, control: Control) -> Steps[Tensor]:
        """1×C×H×W floats. It yields at least once."""
        if not self.runtime:
            return (yield from self._on_kernels(pixels, binding, control))
        with self._in_torch():
            result = self._forward(pixels[None], binding, control)
        yield
        return result

    def _on_kernels(self, pixels: Tensor, binding: Binding, control: Control) -> Steps[Tensor]:
        (plan, sizes), bands = self.plan(pixels.shape, binding, UNLIMITED), list[Tensor]()

        def keep(run: Run, top: int, band: Tensor) -> None:
            self._note_overshoot(run, band)
            bands.append(band.to(torch.float32, copy=True))

        run = Run(sizes, partial(self._read, pixels), keep, self.kernels.tally())
        yield from self._follow(plan, run, control, UNLIMITED)
        yield
        return torch.pixel_shuffle(torch.cat(bands, 2), plan.program.graph.output["shuffle"])

    def _follow(self, plan: Plan, run: Run, control: Control, budget: int) -> Steps[None]:
        run.is_tiny = plan.is_tiny

        @contextmanager
        def computing() -> Iterator[None]:
            with (
                torch.inference_mode(),
                nullcontext() if plan.is_tiny else self.kernels.computing(),
            ):
                yield
            if not plan.is_tiny:
                self.footprint.heap.keep_within(budget)
                adapt_to_neighbours()

        def steps() -> Steps[None]:
            with closing(plan.calls()) as calls:
                for launch, computed, done in calls:
                    launch(run)
                    del launch  # it holds its bands
                    # Arithmetic on a few values takes less time than a checkpoint.
                    if not isinstance(computed, Node) or computed.op not in ARITHMETIC:
                        control.checkpoint(done)
                        yield
            _require_finite(run.tally.overflow)

        return within(computing, steps())

    @contextmanager
    def _in_torch(self) -> Iterator[None]:
        with torch.inference_mode(), flushing_denormals():
            yield
        adapt_to_neighbours()

    def _forward(self, pixels: Tensor, binding: Binding, control: Control) -> Tensor:
        assert self.runtime
        control.checkpoint(0)

        def images() -> Tensor:
            first, *others = map(self._floats, pixels)
            return torch.cat([first, *others]) if others else first

        output = self.runtime.forward(images, binding, control)
        self._require_shape(output.shape, *pixels.shape[:3])
        return output

    def _require_shape(self, shape: Any, count: int, height: int, width: int) -> None:
        scale, channels = self.network.traits.scale, self.network.output_channels
        if tuple(shape) != (due := (count, channels, height * scale, width * scale)):
            raise InferenceError(
                f"{self.network.name} returned {tuple(shape)} where {due} "
                "was due. If it takes one size only, set `input_size`."
            )

    def _prove_parameters(self, binding: Binding) -> None:
        """A symbol is no `float`, so a network that looks at types might take another way."""
        network, compiler = self.network, self.footprint.compiler
        size = network.traits.fixed_size or network.traits.padded(32, 32)
        colours = np.tile(sample(COFFEE, *size), math.ceil(binding.channels / 3))
        pixels = torch.from_numpy(colours[..., : binding.channels].copy())
        with self._in_torch():
            expected = network.module(self._floats(pixels).contiguous(), binding)
        self._proved = [*self._proved[-_MOST_PROOFS:], binding.key]
        result = finish(self._on_kernels(pixels, binding, Control()))
        if psnr(result, expected, RANGES[network.traits.range]) < LEAST_DB:
            compiler.pin(binding, "it gives another picture with symbols")

    def _note_overshoot(self, run: Run, band: Tensor) -> None:
        if self.kernels.is_wary and run.tally.overflow is not None:
            low, high = RANGES[self.network.traits.range]
            margin = _MOST_OVERSHOOT * (high - low)
            run.tally.overflow.add_((band.amin() < low - margin) | (band.amax() > high + margin))

    def _read(self, pixels: Tensor, run: Run, top: int, band: Tensor) -> None:
        self.kernels.read_pixels(pixels[top : top + band.shape[2]], band, run)

    def _floats(self, pixels: Tensor) -> Tensor:
        return to_tensor(pixels, self.network.traits.range, self.network.device)

    def _padded(self, pixels: Tensor) -> Tensor:
        size = self.network.traits.padded(*pixels.shape[1:3])
        if size == pixels.shape[1:3]:
            return pixels
        mode: Any = "edge" if self.network.margin else "reflect"
        missing = (0, 0), (0, size[0] - pixels.shape[1]), (0, size[1] - pixels.shape[2]), (0, 0)
        if pixels.is_cpu:  # numpy copies whole rows, where torch would look each pixel up
            return torch.from_numpy(np.pad(pixels.numpy(), missing, mode))
        rows, columns = (
            np.pad(np.arange(pixels.shape[i]), missing[i], mode).tolist() for i in (1, 2)
        )
        return bits(pixels)[:, rows][:, :, columns].view(pixels.dtype)


def _require_finite(overflow: Tensor | None) -> None:
    """A GPU is asked only once it has finished, which the result has to wait for anyway."""
    if overflow is not None and any(overflow.tolist()):
        raise NotFinite("This image takes the network beyond what fp16 can hold.")
