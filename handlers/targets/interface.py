"""What a target provides, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.graph import Node, Op
from ..compiler.kernel import Kernel
from ..compiler.symbols import Sizes
from ..compiler.values import evaluate
from ..core.smoothing import Smoothing
from ..devices.arena import Arena
from ..devices.openmp import flushing_denormals
from ..host.machine import cpu_flags
from ..images.tensors import to_tensor, write_pixels
from ..loading.network import Network

Span = tuple[int, int]
"""A first row, and the row after the last."""

_LEVELS = 32_000
_CPU_STRIP_PIXELS, _GPU_STRIP_ROWS = 2**17, 2048
"""On a CPU, a strip stays in one core's cache from one pass to the next. A GPU gets more, because
the CPU waits for it after each strip."""
_CPU_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "asimdhp"},
    "int16": {"avx2"},  # on Arm, integers are no faster than floats
}


class Unavailable(Exception):
    """This target cannot run this network here. The text says why."""


class Target(ABC):
    """A way to compute a network in one precision. Users name it in the setting `runtime`."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    emulated_on: ClassVar[tuple[str, ...]] = ()
    """Devices on which it runs only if it is named."""
    package: ClassVar[str] = "torch"
    """The distribution that it needs. Another release of it calls for a new choice."""
    least_tune_seconds: ClassVar[int] = 0
    """`runtime=auto` tries it only if `tune_seconds` allows this much."""
    takes_inputs: ClassVar[bool] = False
    """Whether it can pass a call's masks and parameters to the network."""
    is_tuned = False
    """Whether it tunes its kernels on a first picture, and keeps what it finds in the cache."""
    runs_to_settle = 0
    """After this many runs at one size it changes how it works, so checks wait until then."""

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        self.network, self.precision = network, precision
        self.threads = threads or torch.get_num_threads()

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed first, if anything."""
        return None if cls.version() else f"not installed (`pip install {cls.package}`)"

    @classmethod
    def unfit(cls, network: Network, precision: str) -> str | None:
        """Why it is not worth a try."""
        if precision in network.traits.unfit_precisions:
            return f"{network.name} does not support {precision}"
        if not has_hardware_for(precision, network.device):
            return f"this {network.device.type.upper()} has no {precision} arithmetic"
        return None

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


class Moments(ABC):
    """The statistics of a feature map's bands so far."""

    @abstractmethod
    def add(self, band: Tensor) -> None: ...

    @abstractmethod
    def result(self) -> Tensor:
        """2×C in fp64: each channel's mean and its biased variance."""


class RunningMoments(Moments):
    def __init__(self, channels: int) -> None:
        self.count, self.table = 0, np.zeros((2, channels))
        """Each channel's mean, and its sum of squared distances from that."""

    def add(self, band: Tensor) -> None:
        pixels = band.permute(0, 2, 3, 1).reshape(-1, band.shape[1]).float()
        mean, share = pixels.mean(0), len(pixels) / (self.count + len(pixels))
        gap, squares = mean.cpu().numpy() - self.table[0], (pixels - mean).square_().sum(0)
        self.table += gap * share, squares.cpu().numpy() + gap**2 * (self.count * share)
        self.count += len(pixels)

    def result(self) -> Tensor:
        return torch.from_numpy(self.table / [[1], [self.count]])


class Tally:
    """What the kernels of one run add up."""

    overflow: Tensor | None = None
    """Nonzero after NaN or infinity, for a target that does not raise NotFinite at once."""

    def moments(self, channels: int) -> Moments:
        return RunningMoments(channels)


class Values(dict[Node, Any]):
    """One run's values. A feature map has its running moments here."""

    sizes: Sizes
    is_tiny = False
    """Other threads would save little on a tiny picture, and then spin while the reply is sent."""

    def __init__(self, tally: Tally | None = None, smoothing: Smoothing | None = None) -> None:
        self.tally, self.smoothing = tally or Tally(), smoothing

    def __missing__(self, node: Node) -> Any:
        if node.is_map:
            return self.setdefault(node, self.tally.moments(node.channels))
        if node.op is Op.NUMBER:
            return self.sizes(node["value"])
        if node.op is not Op.MOMENTS:
            return node["value"]
        both = self[node.inputs[0]].result()
        if self.smoothing:
            both = both.new_tensor(self.smoothing.blend(both.cpu().numpy()))
        return self.setdefault(node, both)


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

    measures = False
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
    is_recorded = False
    """Whether CUDA graphs should replay its launches."""
    is_wary = False
    """Whether a result that overshoots its range counts as an overflow. Where 16 bits go wrong on
    an unusual picture, the network is magnifying some detail, and so it does overshoot."""

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self.arena = Arena()

    def lacks(self, kernel: Kernel) -> str | None:
        """Why it cannot compile this kernel, which torch then computes."""
        return None

    def barriers(self, kernel: Kernel) -> set[Node]:
        """The maps inside this kernel that it would rather store, which divides the kernel."""
        return set()

    def can_record(self, kernel: Kernel) -> bool:
        return False

    @abstractmethod
    def compile(self, kernel: Kernel) -> Callable[[Sizes], Stage]:
        """Does all that is the same for every size."""

    def replacement(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Its own version of a function that a graph break calls."""
        return function

    def evaluation(self, node: Node) -> Launch:
        """Works a value out from its inputs."""
        own = node
        if node.op is Op.BREAK:
            call = node["call"]
            own = node.having(call=replace(call, function=self.replacement(call.function)))

        def launch(values: Values) -> None:
            values[node] = evaluate(own, [values[each] for each in node.inputs])

        return launch

    def tally(self) -> Tally:
        return Tally()

    def tuning(self) -> AbstractContextManager[object]:
        return nullcontext()

    def computing(self) -> AbstractContextManager[object]:
        """Surrounds a series of launches."""
        return flushing_denormals()

    def dtype_of(self, node: Node) -> torch.dtype:
        """How it stores a map."""
        return node.dtype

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

    def copy(self, band: Tensor, rows: Tensor) -> Tensor:
        """Fills one of its bands from any tensor."""
        return band.copy_(rows)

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
        return self.copy(self.empty_band(levels.shape[1:]), levels).mul_(scales[1]).add_(scales[0])

    def read_pixels(self, pixels: Tensor, band: Tensor, values: Values) -> None:
        """From h×W×C levels on any device."""
        band.copy_(to_tensor(pixels, self.network.traits.range, self.network.device))

    def write_pixels(self, band: Tensor, shuffle: int, target: Tensor, values: Values) -> None:
        """One of its bands, pixel-shuffled, into as much of the H×W×C `target` as it covers."""
        write_strips(
            torch.pixel_shuffle(band, shuffle) if shuffle > 1 else band, self.network, target
        )

    def write_output(self, output: Tensor, target: Tensor) -> None:
        """What a runtime has made, in any layout, into as much of `target` as it covers."""
        write_strips(output, self.network, target)

    def release_memory(self) -> None:
        self.arena.release()
        super().release_memory()


def write_strips(output: Tensor, network: Network, target: Tensor) -> None:
    rows = max(1, _CPU_STRIP_PIXELS // output.shape[3]) if output.is_cpu else _GPU_STRIP_ROWS
    for top in range(0, min(output.shape[2], len(target)), rows):
        strip = output[:, :, top : top + rows]
        write_pixels(strip, network.traits.range, target[top : top + strip.shape[2]])


def has_hardware_for(precision: str, device: torch.device) -> bool:
    """Emulated half precision is many times slower than fp32."""
    if precision in {"fp32", "int8"}:
        return True
    if device.type == "cpu":
        return bool(_CPU_FLAGS[precision] & cpu_flags())
    if precision == "bf16":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "fp16"
