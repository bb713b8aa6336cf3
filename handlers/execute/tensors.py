"""Runs a network that maps one image to tensors of any shape, such as a classifier, on kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache

import torch
from torch import Tensor, nn

from ..compiler.program import SIDES, Compiler
from ..compiler.symbols import Sizes
from ..devices.openmp import adapt_to_neighbours
from ..loading.binding import UNBOUND
from ..targets.interface import KernelTarget
from .executable import UNLIMITED
from .plan import Compiled, Plan, Run

_MOST_PLANS = 4


class Packed(nn.Module):
    """A program gives one picture, so all outputs become the channels of one pixel."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.shapes = inner, dict[str, torch.Size]()

    def forward(self, image: Tensor) -> Tensor:
        outputs = self.inner(image)
        self.shapes.update({name: each.shape for name, each in outputs.items()})
        return torch.cat([each.reshape(1, -1, 1, 1) for each in outputs.values()], 1)


class TensorExecutable:
    """The target's network is a `Packed` one."""

    def __init__(self, target: KernelTarget, packed: Packed) -> None:
        self.target, self._packed = target, packed
        self._compiler = Compiler(target.network.module, target.network.device)
        self._compiler.pinned = dict.fromkeys(SIDES, "its outputs' shapes follow from them")
        self._plan = lru_cache(_MOST_PLANS)(self._planned)
        self._planning = threading.Lock()

    @torch.inference_mode()
    def __call__(self, image: Tensor, checkpoint: Callable[[], None]) -> dict[str, Tensor]:
        """Takes 1×3×H×W floats. Raises Unsupported. Several threads may call it at once."""
        with self._planning:
            (plan, sizes, shapes), bands = self._plan(*image.shape[2:]), list[Tensor]()
        run = Run(
            sizes,
            lambda _, top, band: band.copy_(image[:, :, top : top + band.shape[2]]),
            lambda _, top, band: bands.append(band.clone()),
            self.target.tally(),
        )
        with self.target.computing(), closing(plan.calls()) as calls:
            for call in calls:
                call.launch(run)
                checkpoint()
        adapt_to_neighbours()
        parts = bands[0].flatten().split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def _planned(self, height: int, width: int) -> tuple[Plan, Sizes, dict[str, torch.Size]]:
        program, sizes = self._compiler.program(height, width, UNBOUND)
        self._compiler.forget()
        compiled, at_once = Compiled(program, self.target), 2 * self.target.threads
        plan = Plan(program, compiled, self.target, sizes, UNLIMITED, most_at_once=at_once)
        return plan, sizes, dict(self._packed.shapes)
