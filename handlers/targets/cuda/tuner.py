"""Chooses each kernel's way by timing it on this GPU, drops those that fail, and remembers."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...compiler.kernel import Kernel
from ...core.failures import is_out_of_memory
from ...devices.gpu import Gpu
from ...errors import FileError, summarise
from ...host.files import cache_folder, write_atomically
from .source import Job
from .ways import Way

logger = logging.getLogger("pixserve")

_LEAST_DB = 40.0
"""Of one layer's signal over its error. Rounding leaves about 65, and a fault under 20."""


class Tuner:
    def __init__(self, gpu: Gpu, version: str | None) -> None:
        self._gpu, self.is_timing, self._said = gpu, False, set[str]()
        name = hashlib.sha256(f"{gpu.name} {version} {torch.__version__}".encode()).hexdigest()
        self._path = cache_folder() / "choices" / f"kernels-{name}.json"
        self._known = self._read()
        """For each kernel, the milliseconds of each way, or why it was dropped."""

    def prepare(self, ways: Sequence[Way]) -> None:
        """Starts to compile all that will be tried, so that the cores share that work."""
        for way in ways if self._is_to_time(ways) else self._ranked(ways)[:1]:
            for function in way.functions:
                self._gpu.prepare(function)

    def choose(self, kernel: Kernel, ways: Sequence[Way], job: Job, in_torch: Way) -> Way:
        if self._is_to_time(ways) and (
            found := self._timed(ways, job, in_torch, kernel.result.channels)
        ):
            self._known = self._read() | self._known | {_key(ways): found}
            with suppress(FileError), write_atomically(self._path) as file:
                file.write(json.dumps(self._known).encode())
        for label, why in self._known.get(_key(ways), {}).items():
            if isinstance(why, str):
                self._say(kernel, label, why)
        for way in self._ranked(ways):
            if not (failure := _failure(partial(self._load, way))):
                return way
            self._say(kernel, way.label, failure)
        return in_torch

    def _is_to_time(self, ways: Sequence[Way]) -> bool:
        return self.is_timing and _key(ways) not in self._known

    def _ranked(self, ways: Sequence[Way]) -> list[Way]:
        known = self._known.get(_key(ways), {})
        sound = [way for way in ways if not isinstance(known.get(way.label), str)]
        return sorted(sound, key=lambda way: float(known.get(way.label, math.inf)) * way.handicap)

    def _timed(
        self, ways: Sequence[Way], job: Job, in_torch: Way, channels: int
    ) -> dict[str, float | str]:
        in_torch(job)
        if not (expected := job.band.clone()).isfinite().all():
            return {}
        found = dict[str, float | str]()

        def measure(way: Way) -> None:
            job.band.fill_(math.nan)[..., channels:].zero_()
            way(job)
            if (decibels := _decibels(job.band, expected)) >= _LEAST_DB:
                found[way.label] = self._gpu.milliseconds(partial(way, job))
            else:
                found[way.label] = f"drifts to {decibels:.0f} dB from torch"

        for way in ways:
            if why := _failure(partial(measure, way)):
                found[way.label] = why
        return found

    def _load(self, way: Way) -> None:
        for function in way.functions:
            self._gpu.load(function)

    def _say(self, kernel: Kernel, label: str, why: str) -> None:
        line = f"The GPU kernel for `{kernel}` does not use {label}, which {why}."
        if line not in self._said:
            self._said.add(line)
            logger.info("%s", line)

    def _read(self) -> dict[str, dict[str, float | str]]:
        with suppress(OSError, ValueError, AttributeError):
            known = json.loads(self._path.read_bytes())
            if all(isinstance(v, float | str) for each in known.values() for v in each.values()):
                return known
        return {}


def _key(ways: Sequence[Way]) -> str:
    return f"{ways[0].key} {', '.join(way.label for way in ways)}"


def _failure(action: Callable[[], object]) -> str | None:
    try:
        action()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"fails: {summarise(error)}"
    return None


def _decibels(result: Tensor, expected: Tensor) -> float:
    signal, error = (
        float(torch.linalg.vector_norm(each, dtype=torch.float32))
        for each in (expected, result - expected)
    )
    if not math.isfinite(error):
        return 0.0
    return 20 * math.log10((signal or 1e-6) / error) if error else math.inf
