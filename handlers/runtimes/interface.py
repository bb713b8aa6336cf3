"""What every runtime provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import ClassVar

import torch
from torch import Tensor

from ..core.machine import cpu_flags
from ..graph.bands import Plan
from ..graph.nodes import Graph
from ..graph.packer import Packer
from ..loading.network import Network
from ..native.replay import Replay

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_DB = 45.0
"""How close to fp32 a faster runtime must stay."""
LOSSY = "int8"
"""Used only when asked for, and held to no 45 dB."""
_CPU_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "asimdhp"},
    "int16": {"avx2"},  # on Arm, integers are no faster than floats
}


class Unavailable(Exception):
    """This runtime cannot run this network here. The text says why."""


class Runtime(ABC):
    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    package: ClassVar[str] = "torch"
    """The distribution that it needs. Another release of it calls for a new choice."""
    least_tune_seconds: ClassVar[int] = 0
    """`runtime=auto` tries it only if `tune_seconds` allows this much."""
    memory_factor: ClassVar[float] = 2.0
    """The peak of a whole-image run, in multiples of the graph's live feature maps."""
    always_in_bands: ClassVar[bool] = False
    follows_inputs: ClassVar[bool] = False
    """Whether it runs the network anew for each call, and so sees that call's further inputs."""
    has_layers: ClassVar[bool] = False
    """Whether it calls the network's modules one by one, so that checkpoints fit between them."""
    runs_to_settle: ClassVar[int] = 0
    """After this many runs at one size it changes how it works, so checks wait until then."""

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        self.network, self.precision = network, precision
        self.threads = threads or torch.get_num_threads()
        self.packer = Packer()
        self.on_progress: Callable[[float], None] = lambda _: None
        """A runtime that has steps calls this with the share of a run that is done."""

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed first, if anything."""
        return None if cls.version() else f"not installed (`pip install {cls.package}`)"

    @classmethod
    def version(cls) -> str | None:
        for name in (cls.package, f"{cls.package}-gpu"):
            with suppress(metadata.PackageNotFoundError):
                return metadata.version(name)
        return None

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor:
        """N×3×H×W fp32 on the network's device and in its range. May change `images`."""

    @property
    def label(self) -> str:
        return f"{self.name} {self.precision} on {self.network.device}"

    @property
    def is_reference(self) -> bool:
        """Whether this is the runtime that the fidelity check compares all others with."""
        return (self.name, self.precision) == ("torch", "fp32")

    @property
    def starts_as_reference(self) -> bool:
        """Also true of one that runs as the reference at first, and checks what it changes to."""
        return self.is_reference

    @property
    def changed_decibels(self) -> float:
        """How far from fp32 such a runtime has found itself since it changed, at the worst."""
        return math.inf

    def rewrite(self, graph: Graph) -> Graph:
        """The graph with this runtime's own kernels in it, for running in bands."""
        return graph

    def replay(self, plan: Plan) -> Replay | None:
        """A quicker way to follow the plan of a rewritten graph, if there is one."""
        return None

    def specialise(self, images: Tensor) -> None:  # noqa: B027
        """Does now whatever it would do once pictures of this size had kept coming."""

    def abort(self) -> None:  # noqa: B027
        """Makes the current run fail soon, if it can. Another thread calls this."""

    def release_memory(self) -> None:
        """Gives back what an unusually large image made it take."""
        self.packer.arena.release()
        if self.network.device.type == "cuda":  # or other workers on this GPU could not have it
            torch.cuda.empty_cache()


def has_hardware_for(precision: str, device: torch.device) -> bool:
    """Emulated half precision is many times slower than fp32."""
    if precision in {"fp32", "int8"}:
        return True
    if device.type == "cpu":
        return bool(_CPU_FLAGS[precision] & cpu_flags())
    if precision == "bf16":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "fp16"
