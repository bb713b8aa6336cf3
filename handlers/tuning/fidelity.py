"""Checks how close an executable stays to the CPU's fp32, on real photos and on hard patterns."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from ..compiler.program import SPANS_THE_IMAGE
from ..core.model import Control
from ..core.steps import finish
from ..devices.device import CPU
from ..devices.openmp import flushing_denormals
from ..errors import ModelError, summarise
from ..execute.executable import Executable
from ..execute.executor import reference_for
from ..execute.footprint import Footprint
from ..images.frames import bits, joined
from ..images.picture import Pixels
from ..images.tensors import IDENTICAL_DB, NotFinite, psnr
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from ..runtimes.interface import LEAST_DB, LOSSY, Runtime
from ..samples import COFFEE, PORTRAIT, sample
from ..targets.interface import KernelTarget, Unavailable
from ..targets.reference.target import TorchTarget
from .patterns import patterns
from .registry import TARGETS, target_named

_LEAST_LOSSY_DB, _EXACT_DB = 20.0, 55.0
GPU_SIDE = 512
"""A GPU is timed on a picture of this side, since it idles on a small one."""
_TALL, _FAINT = 512, 0.25
# An odd and an even size, neither square, so that a baked-in size or parity shows.
_ODD, _EVEN, _SMALL_AND_EVEN = (75, 61), (144, 160), (72, 80)
_MOST_SECONDS_A_PHOTO = 0.6
"""A network that would take eager torch longer on the even photo gets a smaller one."""


@dataclass(frozen=True)
class Measurement:
    runtime: str
    precision: str
    milliseconds: float | None = None
    decibels: float | None = None
    skipped: str | None = None
    """Why it may not be used."""
    installed: bool = True
    side: int | None = None
    """Of a square with as many pixels as the picture that its time is for."""

    @classmethod
    def of_failure(cls, name: str, precision: str, error: Exception) -> Measurement:
        reason = str(error) if isinstance(error, Unavailable) else f"fails: {summarise(error)}"
        decibels = error.decibels if isinstance(error, Drifts) else None
        return cls(name, precision, decibels=decibels, skipped=reason)

    @property
    def is_broken(self) -> bool:
        """Whether it failed in a way that nobody foresaw."""
        return (self.skipped or "").startswith(("fails", "crashes"))

    def __str__(self) -> str:
        timing = f"{self.milliseconds:.1f} ms, " if self.milliseconds else ""
        outcome = self.skipped or f"{timing}{self.decibels or 0:.0f} dB"
        return f"{self.runtime} {self.precision}: {outcome}"


class Drifts(Unavailable):
    def __init__(self, decibels: float, least: float, picture: str) -> None:
        super().__init__(
            f"drifts to {decibels:.1f} dB from fp32 on {picture}, under the {least:.0f} dB required"
        )
        self.decibels = decibels


@dataclass(frozen=True)
class Photo:
    pixels: Tensor
    """1×H×W×3 in 16 bits, so that rounding hides no error."""
    expected: Tensor | None
    """What the reference makes of it, unless that has NaN."""
    seconds_a_pixel: float
    """What that took."""
    side: int
    """Of a square with as many pixels as it has before padding."""
    name: str


class FidelityCheck:
    def __init__(self, footprint: Footprint, threads: int) -> None:
        self.network, self._footprint, self._threads = footprint.network, footprint, threads
        twin = None if self.network.device == CPU else self.network.on_cpu()
        self._reference = reference_for(Footprint(twin) if twin else footprint, threads)
        try:
            self.odd = self._expecting(self.photo(COFFEE, *_ODD), _ODD)
        except RuntimeError as error:
            raise ModelError(
                f"{self.network.name} fails on a sample photo ({summarise(error)}). "
                "Check that the weights are those of a whole model."
            ) from error
        self.admitted: dict[tuple[str, str], tuple[Measurement, Executable]] = {}
        """Those that have passed on every picture, and are kept so as not to be built again."""

    @cached_property
    def even(self) -> Photo:
        is_slow = self.odd.seconds_a_pixel * math.prod(_EVEN) > _MOST_SECONDS_A_PHOTO
        named = TARGETS.get(self.network.settings.runtime)
        is_emulated = named and self.network.device.type in named.emulated_on
        size = _SMALL_AND_EVEN if is_slow or is_emulated else _EVEN
        return self._expecting(self.photo(PORTRAIT, *size), size)

    def admit(self, name: str, precision: str) -> tuple[Measurement, Executable | None]:
        """Builds an executable, and returns it if it is faithful."""
        if (name, precision) in self.admitted:
            return self.admitted[name, precision]
        try:
            built = self.build(name, precision)
            decibels = min(self.require_faithful(built, photo) for photo in (self.odd, self.even))
            decibels = min(decibels, self.require_faithful_on_patterns(built))
        except Exception as error:
            return Measurement.of_failure(name, precision, error), None
        return Measurement(name, precision, decibels=decibels), built

    @flushing_denormals()
    def build(self, name: str, precision: str) -> Executable:
        target = target_named(name)(self.network, precision, self._threads)
        if isinstance(target, KernelTarget):
            built = Executable(self._footprint, target)
            if target.is_tuned:
                with target.tuning():
                    result_of(built, torch.tensor(self.photo(PORTRAIT, GPU_SIDE, GPU_SIDE)[None]))
            return built
        assert isinstance(target, Runtime)
        return Executable(self._footprint, TorchTarget(self.network, "fp32", self._threads), target)

    def require_faithful(self, executable: Executable, photo: Photo) -> float:
        """Returns its decibels from fp32, or raises Drifts."""
        runtime = executable.runtime
        for _ in range(executable.target.runs_to_settle):
            result_of(executable, photo.pixels.view(torch.int16).flip(1).view(torch.uint16))
        if runtime and runtime.starts_as_reference and self._reference.network is self.network:
            return IDENTICAL_DB
        least = _LEAST_LOSSY_DB if executable.target.precision == LOSSY else LEAST_DB
        # Only on a second try, so that noise which the first has frozen into a plan fails.
        if (decibels := _decibels(executable, photo)) < least:
            with _fixed_noise():
                decibels = _decibels(executable, photo)
        if decibels < least and not (runtime and runtime.is_reference):
            raise Drifts(decibels, least, photo.name)
        return decibels

    def require_faithful_on_patterns(self, executable: Executable) -> float:
        """Only 16 bits need this. The loss of int8 is the user's choice."""
        if executable.target.precision in {"fp32", LOSSY}:
            return IDENTICAL_DB
        try:
            checked = (self.require_faithful(executable, each) for each in self._patterns)
            return min(checked, default=IDENTICAL_DB)
        except Drifts:
            if executable.runtime or executable.kernels.tally().overflow is None:
                raise
        # A picture that it flags is run again in fp32, so it need only be right on the others.
        executable.kernels.is_wary = True
        executable.release_memory()
        fainter = self._expected_patterns(_FAINT)
        kept = (p for p in self._patterns + fainter if result_of(executable, p.pixels) is not None)
        return min(self.require_faithful(executable, each) for each in (self.odd, *kept))

    def require_agreement_with_the_cpu(self) -> None:
        """Raises if plain torch on this device gives another picture, as a faulty driver may."""

        def worst(which: Executable, photos: Sequence[Photo] = (self.odd, self.even)) -> float:
            return min((_decibels(which, photo) for photo in photos), default=IDENTICAL_DB)

        decibels = worst(own := reference_for(self._footprint, self._threads))
        # A network that adds noise does not even agree with itself.
        if decibels < LEAST_DB <= worst(self._reference):
            raise ModelError(f"its result there is only {decibels:.0f} dB from the CPU's")
        if self.network.device.type == "cuda" and worst(own, self._patterns) < LEAST_DB <= decibels:
            torch.backends.cudnn.allow_tf32 = False  # TF32 keeps no more bits than fp16

    def why_not_exact(self, executable: Executable) -> str | None:
        """Proves that its bands give the picture of a whole run."""
        footprint, photo, kernels = executable.footprint, self.odd, executable.kernels
        (height, width), (pixels, binding) = (
            photo.pixels.shape[1:3],
            _moving(self.network, photo.pixels),
        )
        obstacle = partial(footprint.obstacle, binding=binding, with_breaks=not executable.runtime)
        # A window spans the image too, where the picture has shrunk to one.
        if (why := obstacle((height, width))) == SPANS_THE_IMAGE:
            why = obstacle(self.network.traits.padded(_TALL, width))
        if why or photo.expected is None:
            return why or "its result for a photo has NaN"
        output, rows = torch.empty_like(photo.expected), height // 3
        try:
            finish(executable.in_bands(output[0], pixels[0], binding, Control(), 2**30, rows))
        except Exception as error:
            return f"its graph could not be run in bands ({summarise(error, 120)})"
        is_fp32 = kernels.precision == "fp32" and self.network.device == CPU
        if _psnr(output, photo.expected) < (_EXACT_DB if is_fp32 else LEAST_DB):
            return "its bands differ from a whole run, as when it adds noise"
        return None

    def photo(self, path: Path, height: int, width: int) -> Pixels:
        """A sample at this size, or at the nearest that the network allows."""
        traits = self.network.traits
        return sample(path, *(traits.fixed_size or traits.padded(height, width)))

    @cached_property
    def _patterns(self) -> list[Photo]:
        """At the odd photo's size, for which every executable has a plan already."""
        return self._expected_patterns()

    def _expected_patterns(self, contrast: float = 1) -> list[Photo]:
        found = (
            self._expecting((128 + (pixels - 128.0) * contrast).astype("uint8"), _ODD, name)
            for name, pixels in patterns(*self.odd.pixels.shape[1:3])
        )
        return [each for each in found if each.expected is not None]

    def _expecting(self, photo: Pixels, size: tuple[int, int], name: str = "a photo") -> Photo:
        pixels, started = torch.from_numpy(photo[None].astype("uint16") * 257), time.perf_counter()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), _fixed_noise():
            expected = result_of(self._reference, pixels)
        pace = (time.perf_counter() - started) / photo[..., 0].size
        return Photo(pixels, expected, pace, round(math.sqrt(math.prod(size))), name)


def result_of(executable: Executable, pixels: Tensor) -> Tensor | None:
    """None if it has NaN."""
    with suppress(NotFinite):
        return finish(executable.run(*_moving(executable.network, pixels), Control()))[0]
    return None


def _moving(network: Network, pixels: Tensor) -> tuple[Tensor, Binding]:
    """A network that sees several frames gets a pan, since it would do little with a still."""
    frames = network.wiring.frames if network.wiring else ()
    if not (planes := tuple(each for each in network.further if each.name in frames)):
        return pixels, UNBOUND
    others = (bits(pixels).roll(n + 1, 2).view(pixels.dtype) for n in range(len(planes)))
    return joined(pixels, *others), Binding(planes=planes)


def _decibels(executable: Executable, photo: Photo) -> float:
    return _psnr(result_of(executable, photo.pixels), photo.expected)


def _psnr(first: Tensor | None, second: Tensor | None) -> float:
    return (
        0.0 if first is None or second is None else psnr(first.float(), second.float(), (0, 65535))
    )


@contextmanager
def _fixed_noise() -> Iterator[None]:
    """A network that adds noise, as StyleGAN does, draws the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
