"""What a target provides, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.graph import Node
from ..compiler.kernel import Kernel
from ..compiler.symbols import Sizes
from ..devices.arena import Arena
from ..devices.openmp import flushing_denormals
from ..images.tensors import write_pixels
from ..loading.network import Network

Span = tuple[int, int]
"""A first row, and the row after the last."""

_LEVELS = 32_000
_CPU_STRIP_ROWS, _GPU_STRIP_ROWS = 256, 2048
"""More on a GPU, because the CPU waits for it after each strip."""


class Unavailable(Exception):
    """This target cannot run this network here. The text says why."""


class Target(ABC):
    """A way to compute a network in one precision. Users name it in the setting `runtime`."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    package: ClassVar[str] = "torch"
    """The distribution that it needs. Another release of it calls for a new choice."""
    least_tune_seconds: ClassVar[int] = 0
    """`runtime=auto` tries it only if `tune_seconds` allows this much."""
    takes_inputs: ClassVar[bool] = False
    """Whether it can pass a call's masks and parameters to the network."""

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        self.network, self.precision = network, precision
        self.threads = threads or torch.get_num_threads()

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

    @property
    def label(self) -> str:
        return f"{self.name} {self.precision} on {self.network.device}"

    def release_memory(self) -> None:
        """Gives back what an unusually large picture made it take."""
        if self.network.device.type == "cuda":  # or other workers on this GPU could not have it
            torch.cuda.empty_cache()


class Window(NamedTuple):
    """Consecutive rows of a feature map from `top` on, in one or more 1×C×h×W pieces."""

    top: int
    pieces: Sequence[Tensor]

    def joined(self) -> Tensor:
        if len(self.pieces) == 1:
            return self.pieces[0]
        rows = torch.cat([piece.permute(0, 2, 3, 1) for piece in self.pieces], 1)
        return rows.permute(0, 3, 1, 2)


class RunningMoments:
    """The statistics of a feature map's bands so far."""

    def __init__(self, channels: int) -> None:
        self.count, self.table = 0, np.zeros((2, channels))
        """Each channel's mean, and its sum of squared distances from that."""

    def add(self, band: Tensor) -> None:
        pixels = band.permute(0, 2, 3, 1).reshape(-1, band.shape[1]).float()
        mean, share = pixels.mean(0), len(pixels) / (self.count + len(pixels))
        gap, squares = mean.cpu().numpy() - self.table[0], (pixels - mean).square_().sum(0)
        self.table += gap * share, squares.cpu().numpy() + gap**2 * (self.count * share)
        self.count += len(pixels)


class Values(dict[Node, Any]):
    """One run's values. A feature map has its running moments here."""

    is_tiny = False
    """Other threads would save little on a tiny picture, and then spin while the reply is sent."""

    def __missing__(self, node: Node) -> Any:
        if not node.is_map:
            return node["value"]
        return self.setdefault(node, RunningMoments(node.channels))


Launch = Callable[[Any], object]
"""Fills one band, given the run's `Values`. It can be called again for the next picture."""


@dataclass(eq=False, repr=False)
class Stage(ABC):
    """A compiled kernel at one size."""

    kernel: Kernel
    shape: tuple[int, int, int]
    sources: Sequence[Node]
    """The maps that it reads, in the order of its windows."""
    step: int = 1
    """Rows are cheapest in multiples of this, counted from `phase`."""
    phase: int = 0
    work_bytes: int = 0
    """For each row, the size of its largest temporary."""
    inputs: Sequence[Stage] = ()
    row_bytes: int = 0
    """The plan fills in these two: the stages of its sources, and the size of one of its rows."""

    measures: ClassVar[bool] = False
    """Whether its launches add to the running moments themselves."""

    @abstractmethod
    def needs(self, top: int, bottom: int) -> list[Span]:
        """For each source, the rows that these rows depend on."""

    @abstractmethod
    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        """Prepares the call that fills `band` from `top` on. Windows may hold further rows."""


class KernelTarget(Target):
    """A target that computes a program kernel by kernel, and so can work in bands."""

    takes_inputs = True
    lanes = 1
    """A band's pixels are padded to a multiple of this many channels, and so many more follow."""

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self.arena = Arena()

    def lacks(self, kernel: Kernel) -> str | None:
        """Why it cannot compile this kernel, which torch then computes."""
        return None

    @abstractmethod
    def compile(self, kernel: Kernel) -> Callable[[Sizes], Stage]:
        """Does all that is the same for every size."""

    def replacement(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Its own version of a function that a graph break calls."""
        return function

    def computing(self) -> AbstractContextManager[object]:
        """Surrounds a series of launches."""
        return flushing_denormals()

    def pitch(self, channels: int) -> int:
        return -(-channels // self.lanes) * self.lanes

    def band_length(self, channels: int, height: int, width: int) -> int:
        return height * width * self.pitch(channels) + self.lanes

    def memory(self, length: int, dtype: torch.dtype) -> Tensor:
        if self.network.device.type == "cpu":
            return self.arena.empty([length], dtype)
        return torch.empty(length, dtype=dtype, device=self.network.device)

    def band(self, memory: Tensor, offset: int, channels: int, height: int, width: int) -> Tensor:
        """1×C×h×W, channels last."""
        pitch = self.pitch(channels)
        strides = height * width * pitch, 1, width * pitch, pitch
        return memory.as_strided((1, channels, height, width), strides, offset)

    def empty_band(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.band(self.memory(self.band_length(*shape), dtype), 0, *shape)

    def narrow(self, band: Tensor) -> tuple[Tensor, Tensor]:
        """16-bit fixed point over each channel's own span, and the scales that turn it back.

        fp16 would overflow, or lose the faint texture of a flat sky, which a norm then magnifies.
        """
        low, high = band.amin((2, 3), keepdim=True), band.amax((2, 3), keepdim=True)
        centre, step = (low + high) / 2, ((high - low) / (2 * _LEVELS)).clamp_(min=1e-35)
        levels = self.empty_band(band.shape[1:], torch.int16)
        return levels.copy_((band - centre).div_(step).round_()), torch.stack([centre, step])

    def widen(self, levels: Tensor, scales: Tensor, first_row: int) -> Tensor:
        """`levels` are the rows from `first_row` on of what `narrow` gave."""
        return self.empty_band(levels.shape[1:]).copy_(levels).mul_(scales[1]).add_(scales[0])

    def write_pixels(self, band: Tensor, shuffle: int, target: Tensor, values: Values) -> None:
        """One of its bands, pixel-shuffled, into as much of the H×W×C `target` as it covers."""
        write_strips(
            torch.pixel_shuffle(band, shuffle) if shuffle > 1 else band, self.network, target
        )

    def release_memory(self) -> None:
        self.arena.release()
        super().release_memory()


def write_strips(output: Tensor, network: Network, target: Tensor) -> None:
    rows = _CPU_STRIP_ROWS if output.is_cpu else _GPU_STRIP_ROWS
    for top in range(0, min(output.shape[2], len(target)), rows):
        strip = output[:, :, top : top + rows]
        write_pixels(strip, network.traits.range, target[top : top + strip.shape[2]])
