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

from ..atomic import write_atomically
from ..errors import FileError, ModelError
from ..loading.network import Network
from ..machine.cache import cache_folder, report_damage
from ..machine.cpu import cpu_flags, cpu_name
from ..settings import Settings
from .contest import Candidate, run_contest
from .eager import EagerRuntime
from .exported import ExportedRuntime
from .interface import LOSSY, Runtime, has_hardware_for
from .native import NativeRuntime
from .registry import RUNTIMES
from .trial import Judge, Trial

logger = logging.getLogger("pixserve")

_LOCK_PATIENCE = 4
"""How many others' contests a worker waits out before it runs its own regardless."""


@dataclass(frozen=True)
class Choice:
    runtime: Runtime
    band_runtime: Runtime
    """Runs the images that are too large to run whole."""
    trials: list[Trial]
    cached: bool

    def __str__(self) -> str:
        threads = self.runtime.threads
        text = f"runs with {self.runtime.label}, {threads} thread{'s' * (threads > 1)}."
        # Precisions that the hardware lacks would only be noise here.
        device = self.runtime.network.device
        tried = [str(trial) for trial in self.trials if has_hardware_for(trial.precision, device)]
        if len(tried) > 1:
            text += f" {'Remembered' if self.cached else 'Measured'}: {'; '.join(tried)}"
        return text

    def warnings(self) -> list[str]:
        found = []
        for trial in self.trials:
            if trial.precision == self.runtime.precision == LOSSY:
                found.append(
                    f"int8 costs quality: on photos it is {trial.decibels:.1f} dB from fp32."
                )
            if trial.runtime == NativeRuntime.name and str(trial.skipped).startswith("the kernels"):
                found.append(f"This is slower than it could be, because {trial.skipped}.")
        return found


def choose_runtime(
    network: Network, settings: Settings, threads: int, earlier: Choice | None = None
) -> Choice:
    """With `earlier`, its timings stand and only the number of threads changes."""
    if network.executor:
        only = ExportedRuntime(network, network.executor, threads)
        return Choice(only, only, [], cached=False)
    candidates, skipped = list_candidates(network, settings)
    if earlier:
        trials, skipped, cached = earlier.trials, [], True
    elif len(candidates) > 1:
        trials, cached = _measured(network, settings, threads, candidates)
    else:
        trials, cached = [Trial(*candidate) for candidate in candidates], False
    trials = sorted(trials, key=lambda trial: trial.milliseconds or float("inf")) + skipped

    reference, chosen = EagerRuntime(network, "fp32", threads), list[Runtime]()
    judge = cache(lambda: Judge(network, threads))
    for index, trial in enumerate(trials):
        if trial.skipped or (chosen and not RUNTIMES[trial.runtime].always_in_bands):
            continue
        if (trial.runtime, trial.precision) == (reference.name, reference.precision):
            chosen.append(reference)
            continue
        # Judged again here: a remembered choice is never trusted for the picture.
        verdict, runtime = judge().admit(trial.runtime, trial.precision)
        trials[index] = trial if runtime and trial.milliseconds else verdict
        chosen += [runtime] if runtime else []
    if not chosen and (settings.runtime, settings.precision) != ("auto", "auto"):
        raise ModelError(
            f"runtime={settings.runtime} with precision={settings.precision} cannot run "
            f"{network.name} on {network.device}: "
            f"{'; '.join(map(str, trials)) or 'the runtime has no such precision or device'}. "
            "Leave both at `auto` to get the fastest that can."
        )
    in_bands = next((runtime for runtime in chosen if runtime.always_in_bands), reference)
    return Choice(chosen[0] if chosen else reference, in_bands, trials, cached)


def list_candidates(network: Network, settings: Settings) -> tuple[list[Candidate], list[Trial]]:
    """Those worth running, and those ruled out beforehand."""
    candidates, skipped = [], []
    for name, runtime in RUNTIMES.items():
        if settings.runtime not in {"auto", name} or network.device.type not in runtime.devices:
            continue
        for precision in runtime.precisions:
            if settings.precision not in {precision, precision if precision == LOSSY else "auto"}:
                continue
            if missing := runtime.missing():
                reason = missing
            elif not has_hardware_for(precision, network.device):
                reason = f"this {network.device.type.upper()} has no {precision} arithmetic"
            elif settings.runtime == "auto" and settings.tune_seconds < runtime.least_tune_seconds:
                reason = f"needs `tune_seconds` of {runtime.least_tune_seconds} or more"
            else:
                candidates.append((name, precision))
                continue
            skipped.append(Trial(name, precision, skipped=reason))
    return candidates, skipped


def timing_side(network: Network) -> int:
    return 256 if network.device.type == "cpu" else 512


def _measured(
    network: Network, settings: Settings, threads: int, candidates: list[Candidate]
) -> tuple[list[Trial], bool]:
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
    if trials := _remembered(path, candidates):
        return trials, True
    with _alone(_LOCK_PATIENCE * settings.tune_seconds):
        if trials := _remembered(path, candidates):
            return trials, True
        report_damage(path)
        logger.info(
            "Timing %d ways to run %s on this machine, once.", len(candidates), network.name
        )
        trials = run_contest(network, settings, threads, candidates, timing_side(network))
        if any(trial.milliseconds for trial in trials):
            with suppress(FileError), write_atomically(path) as file:
                file.write(json.dumps([asdict(trial) for trial in trials], indent=1).encode())
    return trials, False


def _remembered(path: Path, candidates: list[Candidate]) -> list[Trial] | None:
    with suppress(OSError, ValueError, TypeError):
        trials = [Trial(**trial) for trial in json.loads(path.read_bytes())]
        usable = all(trial.skipped or isinstance(trial.milliseconds, float) for trial in trials)
        if usable and [(trial.runtime, trial.precision) for trial in trials] == candidates:
            return trials
    return None


@contextmanager
def _alone(patience: float) -> Iterator[None]:
    """One contest at a time on a machine, or workers would spoil each other's timings."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a time-out, or no place for a lock
            stack.enter_context(FileLock(cache_folder() / "contest.lock", timeout=patience))
        yield
