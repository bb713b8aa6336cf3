"""Checks how close a runtime stays to the CPU's fp32, on real photos and on hard patterns."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..core.device import CPU
from ..core.openmp import flushing_denormals
from ..core.traits import RANGES
from ..errors import ModelError, summarise
from ..images.tensors import IDENTICAL_DB, psnr, to_tensor
from ..loading.network import Network
from ..samples import COFFEE, PORTRAIT, sample
from .eager import EagerRuntime
from .interface import LEAST_DB, LOSSY, Runtime, Unavailable
from .patterns import patterns
from .registry import runtime_named

_LEAST_LOSSY_DB = 20.0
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
    image: Tensor
    expected: Tensor
    """What the reference makes of it."""
    seconds_a_pixel: float
    """What that took."""
    side: int
    """Of a square with as many pixels as it has before padding."""
    name: str


class FidelityCheck:
    def __init__(self, network: Network, threads: int) -> None:
        self.network, self._threads = network, threads
        twin = None if network.device == CPU else network.on_cpu()
        self._reference = EagerRuntime(twin or network, "fp32", threads)
        self.odd = self._expecting(self.image(COFFEE, *_ODD), _ODD)
        is_slow = self.odd.seconds_a_pixel * math.prod(_EVEN) > _MOST_SECONDS_A_PHOTO
        size = _SMALL_AND_EVEN if is_slow else _EVEN
        self.even = self._expecting(self.image(PORTRAIT, *size), size)
        self.admitted: dict[tuple[str, str], tuple[Measurement, Runtime]] = {}
        """Runtimes that have passed on every picture, and are kept so as not to be built again."""

    def admit(self, name: str, precision: str) -> tuple[Measurement, Runtime | None]:
        """Builds a runtime, and returns it if it is faithful."""
        if (name, precision) in self.admitted:
            return self.admitted[name, precision]
        try:
            runtime = self.build(name, precision)
            decibels = min(self.require_faithful(runtime, photo) for photo in (self.odd, self.even))
            decibels = min(decibels, self.require_faithful_on_patterns(runtime))
        except Exception as error:
            return Measurement.of_failure(name, precision, error), None
        return Measurement(name, precision, decibels=decibels), runtime

    @flushing_denormals()
    def build(self, name: str, precision: str) -> Runtime:
        return runtime_named(name)(self.network, precision, self._threads)

    @flushing_denormals()
    def require_faithful(self, runtime: Runtime, photo: Photo) -> float:
        """Returns its decibels from fp32, or raises Drifts."""
        for _ in range(runtime.runs_to_settle):
            runtime(photo.image.flip(2))
        is_same = runtime.starts_as_reference and self._reference.network is self.network
        decibels = IDENTICAL_DB if is_same else self._decibels(runtime, photo)
        least = _LEAST_LOSSY_DB if runtime.precision == LOSSY else LEAST_DB
        # Only on a second try, so that noise which the first has frozen into a plan fails.
        if decibels < least:
            with _fixed_noise():
                decibels = self._decibels(runtime, photo)
        if decibels < least and not runtime.is_reference:
            raise Drifts(decibels, least, photo.name)
        return decibels

    def require_faithful_on_patterns(self, runtime: Runtime) -> float:
        """Only 16 bits need this. The loss of int8 is the user's choice."""
        if runtime.precision in {"fp32", LOSSY}:
            return IDENTICAL_DB
        checked = (self.require_faithful(runtime, each) for each in self._patterns)
        return min(checked, default=IDENTICAL_DB)

    def require_agreement_with_the_cpu(self) -> None:
        """Raises if plain torch on this device gives another picture, as a faulty driver may."""

        def worst(runtime: Runtime, photos: Sequence[Photo] = (self.odd, self.even)) -> float:
            return min((self._decibels(runtime, photo) for photo in photos), default=IDENTICAL_DB)

        decibels = worst(own := EagerRuntime(self.network, "fp32", self._threads))
        # A network that adds noise does not even agree with itself.
        if decibels < LEAST_DB <= worst(self._reference):
            raise ModelError(f"its result there is only {decibels:.0f} dB from the CPU's")
        if self.network.device.type == "cuda" and worst(own, self._patterns) < LEAST_DB <= decibels:
            torch.backends.cudnn.allow_tf32 = False  # TF32 keeps no more bits than fp16

    @cached_property
    def _patterns(self) -> list[Photo]:
        """At the odd photo's size, for which every runtime has a plan already."""
        network, (height, width) = self.network, self.odd.image.shape[2:]
        found = (
            self._expecting(to_tensor(pixels, network.traits.range, network.device), _ODD, name)
            for name, pixels in patterns(height, width)
        )
        return [each for each in found if each.expected.isfinite().all()]

    def image(self, photo: Path, height: int, width: int) -> Tensor:
        """A sample as the network takes it, at this size or the nearest that it allows."""
        traits = self.network.traits
        size = traits.fixed_size or traits.padded(height, width)
        return to_tensor(sample(photo, *size), traits.range, self.network.device)

    def _decibels(self, runtime: Runtime, photo: Photo) -> float:
        result = runtime(photo.image.to(runtime.network.device, copy=True))
        return psnr(result, photo.expected, RANGES[self.network.traits.range])

    @flushing_denormals()
    def _expecting(self, image: Tensor, size: tuple[int, int], name: str = "a photo") -> Photo:
        started = time.perf_counter()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), _fixed_noise():
            expected = self._reference(image.to(self._reference.network.device)).cpu()
        pace = (time.perf_counter() - started) / image[0, 0].numel()
        return Photo(image, expected, pace, round(math.sqrt(math.prod(size))), name)


@contextmanager
def _fixed_noise() -> Iterator[None]:
    """A network that adds noise, as StyleGAN does, draws the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
