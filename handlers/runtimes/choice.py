"""Chooses the fastest faithful runtime for a network on this machine, and remembers it."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from ..core.files import cache_folder, report_damage, write_atomically
from ..core.machine import cpu_flags, cpu_name
from ..core.settings import Settings
from ..errors import FileError, ModelError
from ..loading.network import Network
from .autotune import Candidate, autotune
from .backends import ExportedRuntime
from .eager import EagerRuntime
from .fidelity import FidelityCheck, Measurement
from .interface import LOSSY, Runtime, has_hardware_for
from .native import NativeRuntime
from .registry import RUNTIMES

logger = logging.getLogger("pixserve")

_LOCK_TIMEOUT = 4
"""How many other workers' autotuning a worker waits for before it starts its own regardless."""


@dataclass(frozen=True)
class Choice:
    runtime: Runtime
    band_runtime: Runtime
    """Runs the images that are too large to run whole."""
    measurements: list[Measurement]
    cached: bool

    def __str__(self) -> str:
        threads = self.runtime.threads
        text = f"runs with {self.runtime.label}, {threads} thread{'s' * (threads > 1)}."
        # Precisions that the hardware lacks would only be noise here.
        device = self.runtime.network.device
        tried = [
            str(each) for each in self.measurements if has_hardware_for(each.precision, device)
        ]
        if len(tried) > 1:
            text += f" {'Remembered' if self.cached else 'Measured'}: {'; '.join(tried)}"
        return text

    def warnings(self) -> list[str]:
        found = []
        for each in self.measurements:
            if each.precision == self.runtime.precision == LOSSY:
                found.append(
                    f"int8 costs quality: on photos it is {each.decibels:.1f} dB from fp32."
                )
            if each.runtime == NativeRuntime.name and not each.installed:
                found.append(f"This is slower than it could be, because {each.skipped}.")
        return found


def choose_runtime(
    network: Network, settings: Settings, threads: int, earlier: Choice | None = None
) -> Choice:
    """With `earlier`, its timings stand and only the number of threads changes."""
    if network.backend:
        only = ExportedRuntime(network, network.backend, threads)
        return Choice(only, only, [], cached=False)
    candidates, skipped = list_candidates(network, settings)
    if earlier:
        measurements, skipped, cached = earlier.measurements, [], True
    elif len(candidates) > 1:
        measurements, cached = _measured(network, settings, threads, candidates)
    else:
        measurements, cached = [Measurement(*candidate) for candidate in candidates], False
    measurements = (
        sorted(measurements, key=lambda each: each.milliseconds or float("inf")) + skipped
    )

    reference, chosen = EagerRuntime(network, "fp32", threads), list[Runtime]()
    fidelity = cache(lambda: FidelityCheck(network, threads))
    for index, each in enumerate(measurements):
        if each.skipped or (chosen and not RUNTIMES[each.runtime].always_in_bands):
            continue
        if (each.runtime, each.precision) == (reference.name, reference.precision):
            chosen.append(reference)
            continue
        # Only the timings are cached. The output is compared with fp32 at every start.
        verdict, runtime = fidelity().admit(each.runtime, each.precision)
        measurements[index] = each if runtime and each.milliseconds else verdict
        chosen += [runtime] if runtime else []
    # With no time to measure anything, the reference serves, unless the settings rule it out.
    if not chosen and (settings.runtime != "auto" or settings.precision not in {"auto", "fp32"}):
        reasons = "; ".join(map(str, measurements))
        raise ModelError(
            f"runtime={settings.runtime} with precision={settings.precision} cannot run "
            f"{network.name} on {network.device}: "
            f"{reasons or 'the runtime has no such precision or device'}. "
            "Leave both at `auto` to get the fastest that can."
        )
    in_bands = next((runtime for runtime in chosen if runtime.always_in_bands), reference)
    return Choice(chosen[0] if chosen else reference, in_bands, measurements, cached)


def list_candidates(
    network: Network, settings: Settings
) -> tuple[list[Candidate], list[Measurement]]:
    """Those worth running, and those ruled out beforehand."""
    candidates, skipped = [], []
    needed = [each.name for each in network.further if each.field.required]
    for name, runtime in RUNTIMES.items():
        if settings.runtime not in {"auto", name} or network.device.type not in runtime.devices:
            continue
        for precision in runtime.precisions:
            if settings.precision not in {precision, precision if precision == LOSSY else "auto"}:
                continue
            if missing := runtime.missing():
                reason = missing
            elif needed and not runtime.follows_inputs:
                reason = f"cannot pass {needed[0]} to the network"
            elif precision in network.traits.unfit_precisions:
                reason = f"{network.name} does not support {precision}"
            elif not has_hardware_for(precision, network.device):
                reason = f"this {network.device.type.upper()} has no {precision} arithmetic"
            elif settings.runtime == "auto" and settings.tune_seconds < runtime.least_tune_seconds:
                reason = f"needs `tune_seconds` of {runtime.least_tune_seconds} or more"
            else:
                candidates.append((name, precision))
                continue
            skipped.append(Measurement(name, precision, skipped=reason, installed=not missing))
    return candidates, skipped


def timing_side(network: Network) -> int:
    return 256 if network.device.type == "cpu" else 512


def _measured(
    network: Network, settings: Settings, threads: int, candidates: list[Candidate]
) -> tuple[list[Measurement], bool]:
    device = network.device
    facts = [
        network.fingerprint,
        [cpu_name(), sorted(cpu_flags()), threads],
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        [[*candidate, RUNTIMES[candidate[0]].version()] for candidate in candidates],
        settings.tune_seconds,
    ]
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    path = cache_folder() / "choices" / f"{key}.json"
    if measurements := _remembered(path, candidates):
        return measurements, True
    with _alone(_LOCK_TIMEOUT * settings.tune_seconds):
        if measurements := _remembered(path, candidates):
            return measurements, True
        report_damage(path)
        logger.info(
            "Timing %d ways to run %s on this machine, once.", len(candidates), network.name
        )
        measurements = autotune(network, settings, threads, candidates, timing_side(network))
        if any(each.milliseconds for each in measurements):
            with suppress(FileError), write_atomically(path) as file:
                file.write(json.dumps([asdict(each) for each in measurements], indent=1).encode())
    return measurements, False


def _remembered(path: Path, candidates: list[Candidate]) -> list[Measurement] | None:
    with suppress(OSError, ValueError, TypeError):
        measurements = [Measurement(**each) for each in json.loads(path.read_bytes())]
        usable = all(each.skipped or isinstance(each.milliseconds, float) for each in measurements)
        if usable and [(each.runtime, each.precision) for each in measurements] == candidates:
            return measurements
    return None


@contextmanager
def _alone(timeout: float) -> Iterator[None]:
    """Lets one worker autotune at a time, because several would spoil each other's timings."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a time-out, or no place for a lock
            stack.enter_context(FileLock(cache_folder() / "autotune.lock", timeout=timeout))
        yield
