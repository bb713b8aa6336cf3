"""Measures one runtime: how close it stays to fp32 on real photos, and how fast it is."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..core.traits import RANGES
from ..errors import summarise
from ..images.tensors import psnr, to_tensor
from ..loading.network import Network
from ..samples import COFFEE, PORTRAIT, sample
from .eager import EagerRuntime
from .interface import LOSSY, Runtime, Unavailable
from .registry import RUNTIMES

LEAST_DB = 45.0
_LEAST_LOSSY_DB = 20.0
_TIMED_RUNS = 3
_HOPELESS = 1.7
"""A candidate this many times slower than the best so far is not timed again."""


@dataclass(frozen=True)
class Measurement:
    runtime: str
    precision: str
    milliseconds: float | None = None
    decibels: float | None = None
    skipped: str | None = None
    """Why it may not be used."""
    installed: bool = True

    def __str__(self) -> str:
        timing = f"{self.milliseconds:.1f} ms, " if self.milliseconds else ""
        outcome = self.skipped or f"{timing}{self.decibels or 0:.0f} dB"
        return f"{self.runtime} {self.precision}: {outcome}"


class FidelityCheck:
    def __init__(self, network: Network, threads: int) -> None:
        self._network, self._threads = network, threads
        self._best = float("inf")
        # An even and an odd size, neither square, so that a baked-in size or parity shows.
        self._photos = [self._image(PORTRAIT, 144, 160), self._image(COFFEE, 111, 93)]
        reference = EagerRuntime(network, "fp32", threads)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._expected = [reference(photo) for photo in self._photos]

    def admit(self, name: str, precision: str) -> tuple[Measurement, Runtime | None]:
        """Builds a runtime, and returns it if it is faithful."""
        try:
            runtime = RUNTIMES[name](self._network, precision, self._threads)
            bounds = RANGES[self._network.traits.range]
            for photo in self._photos * runtime.runs_to_settle:
                runtime(photo.flip(2))
            decibels = min(
                psnr(runtime(photo.clone()), expected, bounds)
                for photo, expected in zip(self._photos, self._expected, strict=True)
            )
        except Exception as error:
            reason = str(error) if isinstance(error, Unavailable) else f"fails: {summarise(error)}"
            return Measurement(name, precision, skipped=reason), None
        least = _LEAST_LOSSY_DB if precision == LOSSY else LEAST_DB
        if decibels < least and not runtime.is_reference:
            reason = f"drifts to {decibels:.1f} dB from fp32, under the {least:.0f} dB required"
            return Measurement(name, precision, decibels=decibels, skipped=reason), None
        return Measurement(name, precision, decibels=decibels), runtime

    def time(self, name: str, precision: str, side: int) -> Measurement:
        measurement, runtime = self.admit(name, precision)
        if runtime is None:
            return measurement
        image, seconds = self._image(PORTRAIT, side, side), []
        try:
            for run in range(1 + runtime.runs_to_settle + _TIMED_RUNS):
                started = time.perf_counter()
                runtime(image.clone())[0, 0, 0, 0].item()  # reading a value waits for a GPU
                seconds.append(time.perf_counter() - started)
                if run > runtime.runs_to_settle and min(seconds) > _HOPELESS * self._best:
                    break
        except Exception as error:
            return Measurement(name, precision, skipped=f"fails: {summarise(error)}")
        self._best = min(self._best, *seconds)
        return Measurement(name, precision, 1000 * min(seconds), measurement.decibels)

    def _image(self, photo: Path, height: int, width: int) -> Tensor:
        traits = self._network.traits
        size = traits.fixed_size or traits.padded(height, width)
        return to_tensor(sample(photo, *size), traits.range, self._network.device)
