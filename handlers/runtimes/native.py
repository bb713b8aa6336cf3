"""Our own kernels: convolutions and attention, with the layers round them fused in."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..core.steps import finish
from ..graph.bands import BandRun, Plan, plan_bands
from ..graph.capture import capture, why_torch_cannot_capture
from ..graph.geometry import before_final_shuffle
from ..graph.nodes import Graph, Opaque
from ..loading.network import Network
from ..native.compiler import source_checksum
from ..native.engine import Engine
from ..native.fusion import fuse
from ..native.library import Kernels, NotBuilt, load_library
from ..native.replay import Replay, replay_of
from .interface import Runtime, Unavailable

_UNLIMITED = 2**50


class NativeRuntime(Runtime):
    name = "native"
    precisions = ("fp32", "int16")
    always_in_bands = follows_inputs = True
    memory_factor = 0.4  # padded and resized feature maps never exist

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        kernels = Kernels(load_library(), self.threads)
        self.packer = self._engine = Engine(kernels, uses_levels=precision == "int16")
        self._plan = lru_cache(4)(self._plan_for)
        self._specialised = WeakKeyDictionary[Plan, Replay | None]()

    @classmethod
    def version(cls) -> str | None:
        return f"{super().version()}, kernels {source_checksum()}"

    @classmethod
    def missing(cls) -> str | None:
        try:
            load_library()
        except NotBuilt as reason:
            return str(reason)
        return why_torch_cannot_capture()

    def __call__(self, images: Tensor) -> Tensor:
        with torch.inference_mode():
            results = [self._run(image) for image in images.split(1)]
            return torch.cat(results) if len(results) > 1 else results[0]

    @property
    def label(self) -> str:
        return f"{super().label} ({self._engine.kernels.instruction_set})"

    def rewrite(self, graph: Graph) -> Graph:
        return fuse(graph, self._engine)

    def replay(self, plan: Plan) -> Replay | None:
        return replay_of(plan, self._engine)

    @torch.inference_mode()
    def specialise(self, images: Tensor) -> None:
        """A request is replayed, and so its timing must be too."""
        if (plan := self._plan_of(images)[0]) not in self._specialised:
            self._specialised[plan] = self.replay(plan)

    def _run(self, image: Tensor) -> Tensor:
        (plan, shuffle), bands = self._plan_of(image), list[Tensor]()

        def read(top: int, bottom: int) -> Tensor:
            return image[:, :, top:bottom]

        if replay := self._specialised.get(plan):
            finish(replay.run(read, lambda _, band: bands.append(band.clone()), self.on_progress))
        else:
            bands += (band for _, band in BandRun(plan, read, self._engine, self.on_progress))
        packed = torch.cat(bands, 2)
        return functional.pixel_shuffle(packed, shuffle) if shuffle > 1 else packed

    def _plan_of(self, images: Tensor) -> tuple[Plan, int]:
        return self._plan(*images.shape[1:], self.network.slot.binding.key)

    def _plan_for(
        self, channels: int, height: int, width: int, inputs: Hashable
    ) -> tuple[Plan, int]:
        try:
            module, device = self.network.module, self.network.device
            graph = capture(module, height, width, device, channels, with_breaks=True)
        except Opaque as reason:
            raise Unavailable(f"cannot follow the network, because {reason}") from reason
        graph, shuffle = before_final_shuffle(self.rewrite(graph))
        return plan_bands(graph, _UNLIMITED), shuffle
