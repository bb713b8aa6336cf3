"""Serves pictures with the chosen executable, and falls back when it fails or memory runs out."""

from __future__ import annotations

import logging
from functools import cached_property

import torch
from torch import Tensor, nn

from ..core.failures import is_out_of_memory
from ..core.model import Control
from ..core.steps import Steps, finish
from ..errors import Cancelled, OutOfMemory, TooLarge, summarise
from ..host.memory import release_freed_memory
from ..images.tensors import psnr
from ..loading.binding import UNBOUND, Binding
from ..runtimes.eager import EagerRuntime
from ..samples import COFFEE, PORTRAIT, sample
from ..targets.reference.target import TorchTarget
from .executable import Executable
from .footprint import Footprint

logger = logging.getLogger("pixserve")

_RETRIES = 5
_RELEASE_ABOVE_PIXELS = 2_200_000
_MOST_KEPT_BYTES = 512 * 2**20
"""A light network takes longer to fault its memory in again than to run."""
_UNMIXED_DB = 50.0


def reference_for(footprint: Footprint, threads: int | None = None) -> Executable:
    """Plain torch in fp32."""
    made = footprint.network, "fp32", threads
    return Executable(footprint, TorchTarget(*made), EagerRuntime(*made))


class Executor:
    def __init__(self, chosen: Executable) -> None:
        self._use(chosen)
        self.network = chosen.network
        # A handler's own code can reach the network, and set an attribute of it.
        self._state = _state_of(self.network.module) if self.network.source.handler else None

    def run(
        self, pixels: Tensor, binding: Binding, control: Control, budget: int
    ) -> Steps[tuple[Tensor, dict[str, str]]]:
        """As `Executable.run`."""
        self._follow_changes()
        (_, height, width, _), footprint = pixels.shape, self.chosen.footprint
        can_take_it = self.chosen.target.takes_inputs or not binding.key
        executable = self.chosen if can_take_it else self._for_inputs
        try:
            for _ in range(_RETRIES):
                try:
                    return (yield from executable.run(pixels, binding, control, budget))
                except (Cancelled, TooLarge):
                    raise
                except Exception as error:
                    if len(pixels) > 1 or isinstance(error, OutOfMemory):
                        raise
                    if is_out_of_memory(error):
                        size = self.network.traits.padded(height, width)
                        whole = footprint.whole_bytes(size, binding, executable.runtime)
                        budget = min(budget, whole) // 2
                        logger.warning("Out of memory; retrying within %d MB.", budget >> 20)
                    elif _is_plain_torch(executable):
                        raise
                    else:
                        logger.warning("Retrying in torch fp32: %s", summarise(error))
                        executable = self._reference
                # Here the failed attempt's tensors are no longer held by its traceback.
                executable.release_memory()
        finally:
            footprint.heap.keep_within(budget)
            is_cheap = self.network.device.type == "cpu" and not binding.key
            if height * width > _RELEASE_ABOVE_PIXELS and not (
                is_cheap and footprint.heap.growth < _MOST_KEPT_BYTES
            ):
                # A graph may hold a parameter that is spread over the whole picture.
                executable.release_memory(with_plans=bool(binding.key))
                release_freed_memory()
        raise OutOfMemory(
            f"A {width}x{height} image does not fit in the memory of {self.network.device}, even "
            "in small parts. Free memory there, use fewer workers, or set `max_side`."
        )

    def most_together(self, height: int, width: int, budget: int) -> int:
        """How many pictures of this size one run may take."""
        footprint, runtime, traits = self.chosen.footprint, self.chosen.runtime, self.network.traits
        size = traits.padded(height, width)
        if not runtime:
            return max(1, self.chosen.most_replayed(size, UNBOUND, budget))
        if traits.fixed_size or not self._keeps_pictures_apart:
            return 1
        each = footprint.whole_bytes(size, UNBOUND, runtime)
        return max(1, footprint.at_once(runtime, budget) // each)

    def _use(self, chosen: Executable) -> None:
        self.chosen = chosen
        self._for_inputs = self._reference = reference_for(chosen.footprint)
        if not isinstance(chosen.kernels, TorchTarget):
            self._for_inputs = Executable(chosen.footprint, chosen.kernels)
        chosen.footprint.heap  # noqa: B018 - it notes what the idle worker takes

    def _follow_changes(self) -> None:
        """Traces, exports and copies in 16 bits would not show them."""
        if self._state is None or self._state == (state := _state_of(self.network.module)):
            return
        self._state, old, footprint = state, self.chosen, Footprint(self.network)
        footprint.inexact_because = old.footprint.inexact_because
        if not self.network.backend:
            runtime = old.runtime and self._reference.runtime
            self._use(Executable(footprint, old.kernels, runtime))

    @cached_property
    def _keeps_pictures_apart(self) -> bool:
        """A network that takes a mean over everything would mix callers' photos."""
        size = self.network.traits.padded(48, 64)
        photos = sample(PORTRAIT, *size) // 2 + 127, sample(COFFEE, *size) // 3
        pixels = torch.stack(list(map(torch.from_numpy, photos))).float().mul(257).to(torch.uint16)

        def run(batch: Tensor) -> Tensor:
            return finish(self.chosen.run(batch, UNBOUND, Control()))[0].float() / 65535

        try:
            return psnr(run(pixels), torch.cat(list(map(run, pixels.split(1))))) >= _UNMIXED_DB
        except Exception:
            return False


def _is_plain_torch(executable: Executable) -> bool:
    runtime = executable.runtime
    return bool(runtime and runtime.is_reference) and isinstance(executable.kernels, TorchTarget)


def _state_of(network: nn.Module) -> list[object]:
    """Its plain attributes, and which tensors it has."""

    def mark(value: object) -> object:
        if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter):
            return value.data_ptr(), 0 if value.is_inference() else value._version
        if isinstance(value, list | tuple | dict):
            return [mark(each) for each in (value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float | str | None) else id(value)

    # TorchScript keeps its weights outside Python.
    return [mark(vars(module)) for module in network.modules()] + [mark([*network.parameters()])]
