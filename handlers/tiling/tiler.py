"""Runs a picture of any size through a network: whole, in exact bands, or in blended tiles."""

from __future__ import annotations

import bisect
import logging
import math
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.device import CPU
from ..core.failures import is_out_of_memory
from ..core.memory import HeapLimit, release_freed_memory
from ..core.model import Control
from ..core.openmp import adapt_to_neighbours, flushing_denormals
from ..core.steps import Steps, within
from ..core.traits import RANGES
from ..errors import Cancelled, InferenceError, OutOfMemory, TooLarge, summarise
from ..graph.bands import BandRun, Plan, plan_bands
from ..graph.capture import capture
from ..graph.geometry import before_final_shuffle
from ..graph.nodes import Graph, Opaque
from ..graph.packer import Packer
from ..images.frames import bits, empty
from ..images.tensors import psnr, to_tensor, write_pixels
from ..loading.network import Network
from ..runtimes.cuda_operators import operators_for
from ..runtimes.eager import EagerRuntime
from ..runtimes.interface import Runtime
from ..samples import COFFEE, PORTRAIT, sample
from .exactness import require_bands, why_not_exact
from .layers import Layers
from .tiles import LIVE_TENSORS, Footprint, blended_tiles
from .trial import LEAST_TILED_DB, decibels_of_tiles

logger = logging.getLogger("pixserve")

_RETRIES = 5
_SMALLEST_TILE = 32
_ESTIMATE_MARGIN, _ROUNDING_MARGIN = 2, 0.95
_LARGEST_GPU_TENSOR_BYTES = 4 * 2**31 - 1
_RELEASE_ABOVE_PIXELS = 2_200_000
Pixels = Any
"""H×W×C levels: an array on the host, and a tensor on any other device."""
Strips = Iterable[tuple[int, Tensor] | None]


class Tiler:
    def __init__(self, network: Network, runtime: Runtime, band_runtime: Runtime) -> None:
        self.network, self.runtime, self.band_runtime = network, runtime, band_runtime
        self.inexact_because = why_not_exact(network)
        """Why images too large for memory get tiles, or None if they get exact bands."""
        self._reference = EagerRuntime(network, "fp32", threads=None)
        self._heap, self._layers = HeapLimit(), Layers()
        self._live_bytes = lru_cache(16)(self._measure)
        self._unused: dict[tuple[int, int, Hashable], Graph] = {}
        """The graph that was captured last. Planning uses a graph up, so it serves one plan."""
        self._plan = lru_cache(16)(self._plan_bands)
        self._replay = lru_cache(4)(lambda runtime, plan: runtime.replay(plan))

    def run(
        self, levels: Tensor, control: Control, budget: int
    ) -> Steps[tuple[Tensor, dict[str, str]]]:
        """Returns 1×H×W×C levels on the device of `levels`, with notes on how they were made.

        `levels` has the channels that the binding in the network's slot says.
        """
        scale, (height, width) = self.network.traits.scale, levels.shape[1:3]
        shape = (1, height * scale, width * scale, self.network.output_channels)
        result = empty(shape, levels.dtype, levels.device)
        pixels, output = _rows_of(levels), _rows_of(result)
        budget = max(budget - pixels.nbytes - output.nbytes, budget // 4)
        padded, runtimes = self.padded(pixels), (self.runtime, self.band_runtime)
        if self._inputs and not self.runtime.follows_inputs:
            runtimes = (self.band_runtime, self.band_runtime)
        try:
            for _ in range(_RETRIES):
                try:
                    steps = self._fill_by_replay(output, padded, control, budget, runtimes[0])
                    if not (notes := (yield from within(torch.inference_mode, steps))):
                        steps = self._fill(output, padded, control, budget, *runtimes)
                        steps = within(torch.inference_mode, within(flushing_denormals, steps))
                        notes = yield from steps
                    assert notes
                    return result, notes
                except (Cancelled, TooLarge):
                    raise
                except Exception as error:
                    if is_out_of_memory(error):
                        budget = min(budget, self.whole_bytes(padded, runtimes[0])) // 2
                        logger.warning("Out of memory; retrying within %d MB.", budget >> 20)
                    elif isinstance(error, OutOfMemory) or all(r.is_reference for r in runtimes):
                        raise
                    else:
                        logger.warning("Retrying in torch fp32 after %s", summarise(error))
                        runtimes = (self._reference, self._reference)
                # Here the failed attempt's tensors are no longer held by its traceback.
                self.runtime.release_memory()
        finally:
            self._heap.keep_within(budget)
            if height * width > _RELEASE_ABOVE_PIXELS:
                self.runtime.release_memory()
                self.band_runtime.release_memory()
                if self._inputs:  # a graph may hold a parameter spread over the whole picture
                    self._plan.cache_clear()
                    self._replay.cache_clear()
                release_freed_memory()
        raise OutOfMemory(
            f"A {width}x{height} image does not fit in the memory of {self.network.device}, even "
            "in small parts. Free memory there, use fewer workers, or set `max_side`."
        )

    @property
    def _inputs(self) -> Hashable:
        """Tells graphs of one size apart, since a call's further inputs become part of them."""
        return self.network.slot.binding.key

    def _fill_by_replay(
        self, output: Pixels, pixels: Pixels, control: Control, budget: int, runtime: Runtime
    ) -> Steps[dict[str, str] | None]:
        """Returns None if the runtime cannot replay this picture."""
        height, width = pixels.shape[:2]
        if not runtime.always_in_bands or output.shape[2] != 3 or self._obstacle(height, width):
            return None
        plan, shuffle = self._plan(runtime, height, width, self._inputs, budget)
        is_smoothed = control.smoothing and plan.schedule.graph.reductions
        if is_smoothed or not (replay := self._replay(runtime, plan)):
            return None
        read, value_range = partial(self._rows, pixels), self.network.traits.range
        yield from replay(read, shuffle, value_range, output, control.checkpoint)
        return {"Runtime": runtime.label, "Fit": "bands"}

    def _fill(
        self,
        output: Pixels,
        pixels: Pixels,
        control: Control,
        budget: int,
        runtime: Runtime,
        band_runtime: Runtime,
    ) -> Steps[dict[str, str] | None]:
        traits, size = self.network.traits, (pixels.shape[0], pixels.shape[1])
        at_once = self.at_once(budget)
        fits = traits.fixed_size in (None, size) and self._fits(pixels, runtime, at_once)
        strips: Strips
        shuffle = 1
        wants_bands = runtime.always_in_bands or not fits or control.smoothing
        obstacle = self._obstacle(*size) if wants_bands else None
        if wants_bands and not obstacle:
            runtime, fit = band_runtime, "bands"
            plan, shuffle = self._plan(runtime, *size, self._inputs, budget)

            def after_each_band(done: float) -> None:
                self._heap.keep_within(budget)
                control.checkpoint(done)

            read = partial(self._rows, pixels)
            strips = BandRun(plan, read, runtime.packer, after_each_band, control.smoothing).steps()
        elif fits or size == (tile := self._tile(size, at_once)):
            fit, strips = "whole", [(0, self.forward(runtime, control, pixels))]
        else:
            fit = f"tiles of {tile[1]}x{tile[0]}, blended and not exact, because {obstacle}"
            if not (traits.fixed_size or self.network.settings.tiles):
                fit += self._try_tiles(pixels, tile, runtime, control, at_once, str(obstacle))
            elif not traits.tiles_well:
                fit += f"; {self.network.name} is not made for tiles"

            def run(part: Pixels, start: float, end: float) -> Tensor:
                return self.forward(runtime, control.part(start, end), part)

            strips = blended_tiles(
                pixels,
                tile,
                traits.scale,
                run,
                output.shape[2],
                traits.multiple,
                self.network.margin,
            )
        packer = runtime.packer if output.shape[2] == 3 else Packer()  # the kernels write only RGB

        def write() -> Steps[None]:
            for finished in strips:
                if finished:
                    top, strip = finished
                    packer.write_pixels(strip, shuffle, traits.range, output[top * shuffle :])
                    adapt_to_neighbours()
                elif fit == "bands" or not control.holds_network:
                    yield

        operators = partial(operators_for, self.network.device)
        yield from within(operators, write()) if fit == "bands" else write()
        control.checkpoint(1)
        return {"Runtime": runtime.label, "Fit": fit}

    def _try_tiles(
        self,
        pixels: Pixels,
        tile: tuple[int, int],
        runtime: Runtime,
        control: Control,
        budget: int,
        obstacle: str,
    ) -> str:
        """Raises TooLarge if they would change the picture. Else it returns the end of a note."""
        traits, (height, width) = self.network.traits, pixels.shape[:2]
        run = partial(self.forward, runtime, control.part(0, 0))
        decibels = decibels_of_tiles(
            pixels.cpu().numpy() if isinstance(pixels, Tensor) else pixels, tile, traits, run
        )
        if decibels >= LEAST_TILED_DB:
            return f"; {decibels:.0f} dB from a whole run in a trial"
        longer = max(height, width)

        def bytes_at(side: int) -> int:
            size = traits.padded(*(math.ceil(each * side / longer) for each in (height, width)))
            return self._footprint.bytes_for(math.prod(size))

        side = max(1, bisect.bisect(range(1, longer), _ROUNDING_MARGIN * budget, key=bytes_at))
        raise TooLarge(
            f"A {width}x{height} picture does not fit in memory whole, and tiles would change it: "
            f"in a trial they were {decibels:.0f} dB from a whole run, and {LEAST_TILED_DB:.0f} "
            f"are needed. {self.network.name} cannot run in exact bands, because {obstacle}. Send "
            "it with `",
            f"`, raise the setting `memory_mb` by {(bytes_at(longer) - budget >> 20) + 1:,}, or "
            "accept the tiles with the setting `tiles=true`.",
        ).fits_at(side, longer)

    def _fits(self, pixels: Pixels, runtime: Runtime, budget: int) -> bool:
        """On a GPU an estimate comes first, since capturing a graph takes longer than the run."""
        if self.network.device != CPU and not self.network.traits.fixed_size:
            estimate = self._footprint.bytes_for(pixels.shape[0] * pixels.shape[1])
            if _ESTIMATE_MARGIN * estimate <= budget:
                return True
        return self.whole_bytes(pixels, runtime) <= budget

    def at_once(self, budget: int) -> int:
        """What one whole run may take. Some GPU operators refuse a tensor of 2³¹ elements."""
        peak_in_tensors = LIVE_TENSORS if self.inexact_because else self.runtime.memory_factor
        most = int(peak_in_tensors * _LARGEST_GPU_TENSOR_BYTES)
        return budget if self.network.device == CPU else min(budget, most)

    def forward(self, runtime: Runtime, control: Control, *batch: Pixels) -> Tensor:
        """Padded pictures of one size, run whole."""
        images = [self._tensor(pixels) for pixels in batch]
        control.checkpoint(0)
        layers = self._layers.checked(control) if runtime.has_layers else nullcontext()
        paused, runtime.on_progress = runtime.on_progress, control.checkpoint
        try:
            with control.abortable(runtime.abort), layers:
                output = runtime(torch.cat(images) if len(images) > 1 else images[0])
        finally:
            runtime.on_progress = paused
        height, width = (side * self.network.traits.scale for side in batch[0].shape[:2])
        if output.shape != (due := (len(batch), self.network.output_channels, height, width)):
            raise InferenceError(
                f"{self.network.name} returned {tuple(output.shape)} where {due} "
                "was due. If it takes one size only, set `input_size`."
            )
        return output

    def _tensor(self, pixels: Pixels) -> Tensor:
        return to_tensor(pixels, self.network.traits.range, self.network.device)

    def _rows(self, pixels: Pixels, top: int, bottom: int) -> Tensor:
        return self._tensor(pixels[top:bottom])

    def padded(self, pixels: Pixels) -> Pixels:
        height, width = self.network.traits.padded(*pixels.shape[:2])
        missing = ((0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0))
        if not np.any(missing):
            return pixels
        mode: Any = "edge" if self.network.margin else "reflect"
        if not isinstance(pixels, Tensor):
            return np.pad(pixels, missing, mode)
        rows, columns = (
            np.pad(np.arange(pixels.shape[i]), missing[i], mode).tolist() for i in (0, 1)
        )
        return bits(pixels)[rows][:, columns].view(pixels.dtype)

    def _obstacle(self, height: int, width: int) -> str | None:
        """Why a picture of this size cannot run in bands."""
        found = self._live_bytes(height, width, self._inputs)
        return found if isinstance(found, str) else None

    def _measure(self, height: int, width: int, inputs: Hashable) -> int | str:
        """The peak of the graph's feature maps at this size, or why there is no graph."""
        if self.network.traits.fixed_size not in (None, (height, width)):
            return "the model takes one size only"
        if self.inexact_because:
            return self.inexact_because
        try:
            require_bands(graph := self._capture(height, width))
        except Opaque as reason:
            return str(reason)
        scale = self.network.traits.scale
        if graph.output.shape != (self.network.output_channels, height * scale, width * scale):
            return "its output has an unexpected size"
        self._unused = {(height, width, inputs): graph}
        return graph.live_bytes()

    def _plan_bands(
        self, runtime: Runtime, height: int, width: int, inputs: Hashable, budget: int
    ) -> tuple[Plan, int]:
        """A final pixel shuffle is left out, to be done on integers: its factor comes second."""
        graph = self._unused.pop((height, width, inputs), None) or self._capture(height, width)
        graph, shuffle = before_final_shuffle(runtime.rewrite(graph))
        return plan_bands(graph, budget, self.network.device == CPU), shuffle

    def _capture(self, height: int, width: int) -> Graph:
        network = self.network
        return capture(network.module, height, width, network.device, network.slot.binding.channels)

    def whole_bytes(self, pixels: Pixels, runtime: Runtime) -> int:
        if self.network.traits.fixed_size:
            return 0
        if isinstance(live := self._live_bytes(*pixels.shape[:2], self._inputs), int):
            return int(live * runtime.memory_factor)
        return self._footprint.bytes_for(pixels.shape[0] * pixels.shape[1])

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.network)

    def _tile(self, size: tuple[int, int], budget: int) -> tuple[int, int]:
        traits = self.network.traits
        if traits.fixed_size:
            return traits.fixed_size
        side = math.isqrt(self._footprint.pixels_within(budget * 3 // 4))
        side = max(side // traits.multiple * traits.multiple, _SMALLEST_TILE)
        height, width = traits.padded(side, side)
        return min(height, size[0]), min(width, size[1])


def _rows_of(levels: Tensor) -> Pixels:
    return levels.numpy()[0] if levels.is_cpu else levels[0]


_UNMIXED_DB = 50.0


class Batcher:
    def __init__(self, tiler: Tiler) -> None:
        self._tiler = tiler

    def most_together(self, pixels: Pixels, budget: int) -> int:
        """How many pictures of this size one run may take."""
        tiler = self._tiler
        if tiler.runtime.always_in_bands or tiler.network.traits.fixed_size:
            return 1
        if not self._keeps_pictures_apart:
            return 1
        return max(
            1, tiler.at_once(budget) // tiler.whole_bytes(tiler.padded(pixels), tiler.runtime)
        )

    def run(self, batch: Tensor, control: Control) -> tuple[Tensor, dict[str, str]]:
        tiler, traits = self._tiler, self._tiler.network.traits
        height, width = (side * traits.scale for side in batch.shape[1:3])
        shape = (len(batch), height, width, tiler.network.output_channels)
        outputs = empty(shape, batch.dtype, batch.device)
        with torch.inference_mode(), flushing_denormals():
            results = tiler.forward(tiler.runtime, control, *map(tiler.padded, batch))
            for result, output in zip(results.split(1), outputs, strict=True):
                write_pixels(result, traits.range, output)
        control.checkpoint(1)
        return outputs, {"Runtime": tiler.runtime.label, "Fit": "whole", "Batch": str(len(batch))}

    @cached_property
    def _keeps_pictures_apart(self) -> bool:
        """A network that takes a mean over everything would mix callers' photos."""
        tiler, traits = self._tiler, self._tiler.network.traits
        size = traits.padded(48, 64)
        photos = sample(PORTRAIT, *size) // 2 + 127, sample(COFFEE, *size) // 3
        try:
            together = tiler.forward(tiler.runtime, Control(), *photos)
            apart = torch.cat([tiler.forward(tiler.runtime, Control(), photo) for photo in photos])
        except Exception:
            return False
        return psnr(together, apart, RANGES[traits.range]) >= _UNMIXED_DB
