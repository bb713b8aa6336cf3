"""Chooses the fastest faithful runtime for a network on this machine, and remembers it."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from ..core.endpoint import ENDPOINTS, current_endpoint
from ..core.files import cache_folder, report_damage, write_atomically
from ..core.machine import cpu_flags, cpu_name
from ..core.settings import Settings
from ..errors import FileError, ModelError
from ..graph.capture import why_torch_cannot_capture
from ..loading.network import Network
from .autotune import CUT_SHORT, TOO_SLOW, Candidate, autotune
from .backends import BackendRuntime, ExportedRuntime
from .eager import EagerRuntime
from .fidelity import FidelityCheck, Measurement
from .interface import LOSSY, Runtime, has_hardware_for
from .native import NativeRuntime
from .race import CLEARLY_FASTER, Race, timing_side
from .registry import RUNTIMES, runtime_named

logger = logging.getLogger("pixserve")

_LOCK_TIMEOUT = 4
"""How many other workers' autotuning a worker waits for before it starts its own regardless."""
_FINEST_FIRST = ("fp32", "int16", "fp16", "bf16", LOSSY)
_LEAST_COARSE_MILLISECONDS = 2.0
"""On a CPU, a shorter run's time is too noisy to be a reason for a coarser picture."""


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
            str(each)
            for each in self.measurements
            if has_hardware_for(each.precision, device) and (each.decibels or each.skipped)
        ]
        if len(tried) > 1:
            text += f" {'Remembered' if self.cached else 'Measured'}: {'; '.join(tried)}"
        return text

    def warnings(self) -> list[str]:
        found = []
        if self.measurements and (reason := why_torch_cannot_capture()):
            found.append(f"This is slower than it could be, because {reason}.")
        for each in self.measurements:
            if each.precision == self.runtime.precision == LOSSY:
                found.append(
                    f"int8 costs quality: on photos it is {each.decibels:.1f} dB from fp32."
                )
            if each.runtime == NativeRuntime.name and not each.installed:
                found.append(f"This is slower than it could be, because {each.skipped}.")
            elif (each.runtime, each.precision) == (NativeRuntime.name, "fp32") and each.is_broken:
                found.append(
                    f"This is slower than it could be, because on torch {torch.__version__} the "
                    f"runtime native {each.skipped}."
                )
        return list(dict.fromkeys(found))


def choose_runtime(
    network: Network, settings: Settings, threads: int, earlier: Choice | None = None
) -> Choice:
    """With `earlier`, its timings stand and only the number of threads changes."""
    if network.backend:
        only = ExportedRuntime(network, network.backend, threads)
        return Choice(only, only, [], cached=False)
    candidates, skipped = list_candidates(network, settings)
    fidelity = cache(lambda: FidelityCheck(network, threads))
    if earlier:
        measurements, skipped, cached = earlier.measurements, [], True
    # A serverless endpoint keeps no cache, and a caller waits for each of its starts. There the
    # first candidate that is faithful serves, and they come in the order that is usually best.
    elif len(candidates) > 1 and current_endpoint() is not ENDPOINTS["serverless"]:
        measurements, cached = _measured(network, settings, threads, candidates, fidelity)
    else:
        measurements, cached = [Measurement(*candidate) for candidate in candidates], False
    measurements = _ranked(measurements, on_cpu=network.device.type == "cpu") + skipped

    reference, chosen = EagerRuntime(network, "fp32", threads), list[Runtime]()
    is_named = settings.runtime != "auto" or settings.precision not in {"auto", "fp32"}
    for index, each in enumerate(measurements):
        # An untimed candidate may hang, but it is tried if it is named or if it is our own.
        may_go_untimed = not chosen and (is_named or each.runtime == NativeRuntime.name)
        if each.skipped and not (may_go_untimed and each.skipped in {CUT_SHORT, TOO_SLOW}):
            continue
        if chosen and not runtime_named(each.runtime).always_in_bands:
            continue
        if (each.runtime, each.precision) == (reference.name, reference.precision):
            chosen.append(reference)
            continue
        # Only the timings are cached. The output is compared with fp32 at every start.
        verdict, runtime = fidelity().admit(each.runtime, each.precision)
        measurements[index] = each if runtime and each.milliseconds else verdict
        chosen += [runtime] if runtime else []
        if runtime and runtime.always_in_bands:
            break
    if not chosen and is_named:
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
    for name, precision in _offered(network, settings):
        runtime = runtime_named(name)
        runs_the_file = bool(network.exported) and issubclass(runtime, BackendRuntime)
        if missing := runtime.missing():
            reason = missing
        elif runs_the_file and network.is_lifted:
            reason = "takes only the size that the file was exported for"
        elif needed and not (runtime.follows_inputs or runs_the_file):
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


def _offered(network: Network, settings: Settings) -> Iterator[Candidate]:
    """Every pair that the settings allow on this device."""
    own = network.exported and network.exported.backend.name
    for name, runtime in {**RUNTIMES, **({own: runtime_named(own)} if own else {})}.items():
        is_here = network.device.type in runtime.devices or name == own
        if not is_here or settings.runtime not in {"auto", name}:
            continue
        for precision in runtime.precisions:
            # A file that one engine has opened gains from another only through 16-bit hardware.
            is_needless = own and issubclass(runtime, BackendRuntime) and name != own
            if (is_needless and precision == "fp32") or (own and precision == LOSSY):
                continue
            if settings.precision in {precision, precision if precision == LOSSY else "auto"}:
                yield name, precision


def _ranked(measurements: list[Measurement], on_cpu: bool = True) -> list[Measurement]:
    """The fastest first, except that a coarser precision must be clearly faster than a finer."""
    scores, best, handicap = dict[Measurement, float](), math.inf, 1.0
    for precision in _FINEST_FIRST:
        least = _LEAST_COARSE_MILLISECONDS if on_cpu and precision not in {"fp32", "int16"} else 0
        for each in measurements:
            if each.precision == precision and each.milliseconds:
                scores[each] = max(each.milliseconds, least) * handicap
        if (record := min(scores.values(), default=math.inf)) < best:
            best, handicap = record, handicap * CLEARLY_FASTER
    return sorted(measurements, key=lambda each: scores.get(each, math.inf))


def _measured(
    network: Network,
    settings: Settings,
    threads: int,
    candidates: list[Candidate],
    fidelity: Callable[[], FidelityCheck],
) -> tuple[list[Measurement], bool]:
    """Also returns whether all were remembered. What ran out of time is timed at the next start."""
    device = network.device
    facts = [
        network.fingerprint,
        [cpu_name(), sorted(cpu_flags()), threads],
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        [[*candidate, runtime_named(candidate[0]).version()] for candidate in candidates],
        settings.tune_seconds,
    ]
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    path = cache_folder() / "choices" / f"{key}.json"
    if len(known := _remembered(path, candidates)) == len(candidates):
        return list(known.values()), True
    with _alone(_LOCK_TIMEOUT * settings.tune_seconds):
        known = _remembered(path, candidates)
        if not (waiting := [candidate for candidate in candidates if candidate not in known]):
            return list(known.values()), True
        if not known:
            report_damage(path)
        logger.info("Timing %d ways to run %s on this machine, once.", len(waiting), network.name)
        sides = (each.side for each in known.values() if each.side)
        side = next(sides, None) or timing_side(fidelity())
        if network.exported:  # its engine is open already, and a child would take longer to start
            race = Race(fidelity(), side, keeps=True)
            fresh = [race.time(*candidate) for candidate in waiting]
        else:
            fresh = autotune(network, settings, threads, waiting, side)
        measurements = [*known.values(), *fresh]
        if any(each.milliseconds for each in measurements):
            final = [asdict(each) for each in measurements if each.skipped != CUT_SHORT]
            with suppress(FileError), write_atomically(path) as file:
                file.write(json.dumps(final, indent=1).encode())
    return measurements, False


def _remembered(path: Path, candidates: list[Candidate]) -> dict[Candidate, Measurement]:
    with suppress(OSError, ValueError, TypeError):
        measurements = [Measurement(**each) for each in json.loads(path.read_bytes())]
        known = {(each.runtime, each.precision): each for each in measurements}
        usable = all(each.skipped or isinstance(each.milliseconds, float) for each in measurements)
        if usable and known.keys() <= set(candidates):
            return known
    return {}


@contextmanager
def _alone(timeout: float) -> Iterator[None]:
    """Lets one worker autotune at a time, because several would spoil each other's timings."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a time-out, or no place for a lock
            stack.enter_context(FileLock(cache_folder() / "autotune.lock", timeout=timeout))
        yield
