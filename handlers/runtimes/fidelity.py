"""Measures one runtime: how close it stays to the CPU's fp32 on real photos, and how fast it is."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..core.device import CPU
from ..core.openmp import flushing_denormals
from ..core.traits import RANGES
from ..errors import ModelError, summarise
from ..images.tensors import psnr, to_tensor
from ..loading.network import Network
from ..samples import COFFEE, PORTRAIT, sample
from .eager import EagerRuntime
from .interface import LEAST_DB, LOSSY, Runtime, Unavailable
from .registry import runtime_named

CLEARLY_FASTER = 1.1
"""By how much a coarser precision must win, so that timing noise changes no one's picture."""
_LEAST_LOSSY_DB = 20.0
# An even and an odd size, neither square, so that a baked-in size or parity shows.
_ODD, _EVEN, _SMALL_AND_EVEN = (75, 61), (144, 160), (72, 80)
_EVEN_SIDE = round(math.sqrt(math.prod(_EVEN)))
"""Timing at this side uses the even photo, for which every runtime has already planned."""
_SECONDS_A_RUN = 0.4
"""The pictures are as large as eager torch can run in about this time, within limits."""
_LEAST_TURNS, _MOST_TURNS, _SECONDS_OF_TURNS = 3, 7, 0.15
_STEADY = 1.2
"""Turns whose ratios differ by more than this factor were disturbed, and so more follow."""
_HOPELESS = 1.7
"""A candidate this many times slower than the best so far is not timed again."""
_QUALIFYING = 1.3
"""One that is this many times slower on the small photo does not go on to the large one."""
_WORTH_A_HEAT = 2.5
"""How many times more pixels the large one must have for that to save time."""
_SECONDS_A_HEAT = 0.008
"""A run that is any shorter shows what a call costs more than what the network does."""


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

    def __str__(self) -> str:
        timing = f"{self.milliseconds:.1f} ms, " if self.milliseconds else ""
        outcome = self.skipped or f"{timing}{self.decibels or 0:.0f} dB"
        return f"{self.runtime} {self.precision}: {outcome}"


class FidelityCheck:
    def __init__(self, network: Network, threads: int, with_heats: bool = True) -> None:
        """Without heats, even a candidate that cannot win is timed on the large picture."""
        self._network, self._threads = network, threads
        self._has_heats = with_heats and network.device == CPU  # a GPU idles on a small photo
        self._best: tuple[Runtime, float] | None = None
        twin = None if network.device == CPU else network.on_cpu()
        self._reference = EagerRuntime(twin or network, "fp32", threads)
        self._photos, self._expected = list[Tensor](), list[Tensor]()
        self._pace = self._add_photo(COFFEE, _ODD)
        """The reference's seconds a pixel."""
        is_slow = self._pace * math.prod(_EVEN) > 3 * _SECONDS_A_RUN
        self._pace = self._add_photo(PORTRAIT, _SMALL_AND_EVEN if is_slow else _EVEN)
        self.admitted: dict[tuple[str, str], tuple[Measurement, Runtime | None]] = {}

    @property
    def timing_side(self) -> int:
        if self._network.device.type != "cpu":
            return 512
        side = min(max(round(math.sqrt(_SECONDS_A_RUN / self._pace) / 32) * 32, 64), 256)
        return _EVEN_SIDE if _EVEN_SIDE < side < 256 else side

    @flushing_denormals()
    def admit(self, name: str, precision: str) -> tuple[Measurement, Runtime | None]:
        """Builds a runtime, and returns it if it is faithful."""
        if (name, precision) in self.admitted:
            return self.admitted[name, precision]
        least = _LEAST_LOSSY_DB if precision == LOSSY else LEAST_DB
        try:
            runtime = runtime_named(name)(self._network, precision, self._threads)
            for photo in self._photos * runtime.runs_to_settle:
                runtime(photo.flip(2))
            is_same = runtime.starts_as_reference and self._reference.network is self._network
            decibels = self._decibels(self._expected if is_same else self._results(runtime))
            # Only on a second try, so that noise which the first has frozen into a plan fails.
            if decibels < least:
                decibels = self._decibels(self._results(runtime, has_fixed_noise=True))
        except Exception as error:
            return _failure(name, precision, error), None
        if decibels < least and not runtime.is_reference:
            reason = f"drifts to {decibels:.1f} dB from fp32, under the {least:.0f} dB required"
            return Measurement(name, precision, decibels=decibels, skipped=reason), None
        return Measurement(name, precision, decibels=decibels), runtime

    def require_agreement_with_the_cpu(self) -> None:
        """Raises if plain torch on this device gives another picture, as a faulty driver may."""
        decibels = self._decibels(self._results(EagerRuntime(self._network, "fp32", self._threads)))
        # A network that adds noise does not even agree with itself.
        if decibels < LEAST_DB <= self._decibels(self._results(self._reference)):
            raise ModelError(f"its result there is only {decibels:.0f} dB from the CPU's")

    def _results(self, runtime: Runtime, has_fixed_noise: bool = False) -> list[Tensor]:
        photos = (photo.to(runtime.network.device, copy=True) for photo in self._photos)
        return [_with_fixed_noise(runtime, p) if has_fixed_noise else runtime(p) for p in photos]

    def _decibels(self, results: list[Tensor]) -> float:
        bounds, pairs = (
            RANGES[self._network.traits.range],
            zip(results, self._expected, strict=True),
        )
        return min(psnr(result.cpu(), expected, bounds) for result, expected in pairs)

    @flushing_denormals()
    def time(self, name: str, precision: str, side: int, keep: bool = False) -> Measurement:
        """With `keep`, the runtime stays in `admitted`."""
        measurement, runtime = verdict = self.admit(name, precision)
        if keep:
            self.admitted[name, precision] = verdict
        if runtime is None:
            return measurement
        is_the_photo = self._has_heats and side == _EVEN_SIDE
        image = self._image(PORTRAIT, *(_EVEN if is_the_photo else (side, side)))
        try:
            seconds = self._lost_heat(runtime, image) or self._final(runtime, image)
        except Exception as error:
            return _failure(name, precision, error)
        if not self._best or seconds < self._best[1]:
            self._best = runtime, seconds
        decibels = min(measurement.decibels or math.inf, runtime.changed_decibels)
        return Measurement(name, precision, 1000 * seconds, decibels, side=side)

    def _lost_heat(self, runtime: Runtime, image: Tensor) -> float | None:
        """Estimates its seconds on `image` if it is far behind on a smaller photo. Else None."""
        if not (self._has_heats and self._best):
            return None
        best, record = self._best
        least_values = image.numel() * _SECONDS_A_HEAT / record
        photo = next((p for p in self._photos if p.numel() >= least_values), self._photos[-1])
        if image.numel() < _WORTH_A_HEAT * photo.numel():
            return None
        for each in best, runtime:
            each.specialise(photo)
        lags = list[float]()
        for turn in range(1, _LEAST_TURNS + 1):
            rival = _seconds(best, photo)
            lags.append(_seconds(runtime, photo) / rival)
            if min(lags) < 1 or (turn > 1 and min(lags) > _HOPELESS):
                break
        lag = statistics.median(lags)
        return record * lag if min(lags) >= 1 and lag > _QUALIFYING else None

    def _final(self, runtime: Runtime, image: Tensor) -> float:
        """It takes turns with the best so far, so that a busy moment slows both alike.

        The median of the turns' ratios counts, since one side alone may catch a quiet moment.
        """
        runtime.specialise(image)
        first = min(_seconds(runtime, image) for _ in range(1 + runtime.runs_to_settle))
        if not self._best:
            return min(first, *(_seconds(runtime, image) for _ in range(_LEAST_TURNS - 1)))
        (best, record), lags = self._best, list[float]()
        for turn in range(1, _MOST_TURNS + 1):
            rival, own = _seconds(best, image), _seconds(runtime, image)
            lags.append(own / rival)
            is_steady = max(lags) < _STEADY * min(lags) and turn * own > _SECONDS_OF_TURNS
            is_clear = min(lags) > CLEARLY_FASTER or max(lags) < 1 / CLEARLY_FASTER
            is_decided = turn >= _LEAST_TURNS and (is_steady or is_clear)
            if is_decided or min(first / record, *lags) > _HOPELESS:
                break
        return record * statistics.median(lags)

    @flushing_denormals()
    def _add_photo(self, path: Path, size: tuple[int, int]) -> float:
        self._photos.append(photo := self._image(path, *size))
        started = time.perf_counter()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            own = photo.to(self._reference.network.device)
            self._expected.append(_with_fixed_noise(self._reference, own).cpu())
        return (time.perf_counter() - started) / photo[0, 0].numel()

    def _image(self, photo: Path, height: int, width: int) -> Tensor:
        traits = self._network.traits
        size = traits.fixed_size or traits.padded(height, width)
        return to_tensor(sample(photo, *size), traits.range, self._network.device)


def _with_fixed_noise(runtime: Runtime, image: Tensor) -> Tensor:
    """A network that adds noise, as StyleGAN does, draws the same at each such call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return runtime(image)


def _seconds(runtime: Runtime, image: Tensor) -> float:
    started = time.perf_counter()
    runtime(image.clone())[0, 0, 0, 0].item()  # reading a value waits for a GPU
    return time.perf_counter() - started


def _failure(name: str, precision: str, error: Exception) -> Measurement:
    reason = str(error) if isinstance(error, Unavailable) else f"fails: {summarise(error)}"
    return Measurement(name, precision, skipped=reason)
