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

from ..compiler.tracer.trace import why_torch_cannot_trace
from ..core.endpoint import ENDPOINTS, current_endpoint
from ..core.settings import Settings
from ..errors import FileError, ModelError
from ..execute.executable import Executable
from ..execute.executor import reference_for
from ..execute.footprint import Footprint
from ..host.files import cache_folder, report_damage, write_atomically
from ..host.machine import cpu_flags, cpu_name
from ..loading.network import Network
from ..runtimes.exported import BackendRuntime, ExportedRuntime
from ..runtimes.interface import LOSSY
from ..targets.cpu.target import CpuTarget
from ..targets.cuda.target import TritonTarget
from ..targets.interface import KernelTarget, Target, has_hardware_for
from ..targets.reference.target import TorchTarget
from .autotune import CUT_SHORT, TOO_SLOW, Candidate, autotune
from .fidelity import FidelityCheck, Measurement
from .registry import TARGETS, target_named
from .timing import CLEARLY_FASTER, Timing, timing_side

logger = logging.getLogger("pixserve")

_LOCK_TIMEOUT = 4
"""How many other workers' autotuning a worker waits for before it starts its own regardless."""
_FINEST_FIRST = ("fp32", "int16", "fp16", "bf16", LOSSY)
_OUR_KERNELS = {each.name: each.precisions[0] for each in (CpuTarget, TritonTarget)}
_LEAST_COARSE_MILLISECONDS = 2.0
"""On a CPU, a shorter run's time is too noisy to be a reason for a coarser picture."""


@dataclass(frozen=True)
class Choice:
    executable: Executable
    measurements: list[Measurement]
    cached: bool

    @property
    def target(self) -> Target:
        return self.executable.target

    def __str__(self) -> str:
        threads = self.target.threads
        text = f"runs with {self.target.label}, {threads} thread{'s' * (threads > 1)}."
        # Precisions that the hardware lacks would only be noise here.
        device = self.target.network.device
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
        if self.measurements and (reason := why_torch_cannot_trace()):
            found.append(f"This is slower than it could be, because {reason}.")
        for each in self.measurements:
            if each.precision == self.target.precision == LOSSY:
                found.append(
                    f"int8 costs quality: on photos it is {each.decibels:.1f} dB from fp32."
                )
            if each.runtime in _OUR_KERNELS and not each.installed:
                found.append(f"This is slower than it could be, because {each.skipped}.")
            elif _OUR_KERNELS.get(each.runtime) == each.precision and each.is_broken:
                found.append(
                    f"This is slower than it could be, because on torch {torch.__version__} the "
                    f"runtime {each.runtime} {each.skipped}."
                )
        return list(dict.fromkeys(found))


def choose_runtime(
    network: Network, settings: Settings, threads: int, earlier: Choice | None = None
) -> Choice:
    """With `earlier`, its timings stand and only the number of threads changes."""
    footprint = Footprint(network)
    if network.backend:
        only = ExportedRuntime(network, network.backend, threads)
        kernels = TorchTarget(network, "fp32", threads)
        return Choice(Executable(footprint, kernels, only), [], cached=False)
    candidates, skipped = list_candidates(network, settings)
    fidelity = cache(lambda: FidelityCheck(footprint, threads))
    if earlier:
        measurements, skipped, cached = earlier.measurements, [], True
    # A serverless endpoint keeps no cache, and a caller waits for each of its starts. There the
    # first candidate that is faithful serves, and they come in the order that is usually best.
    elif len(candidates) > 1 and current_endpoint() is not ENDPOINTS["serverless"]:
        measurements, cached = _measured(network, settings, threads, candidates, fidelity)
    else:
        measurements, cached = [Measurement(*candidate) for candidate in candidates], False
    measurements = _ranked(measurements, on_cpu=network.device.type == "cpu") + skipped

    reference, chosen = reference_for(footprint, threads), list[Executable]()
    is_named = settings.runtime != "auto" or settings.precision not in {"auto", "fp32"}
    for index, each in enumerate(measurements):
        # An untimed candidate may hang, but it is tried if it is named or if it is our own.
        may_go_untimed = not chosen and (is_named or each.runtime in _OUR_KERNELS)
        if each.skipped and not (may_go_untimed and each.skipped in {CUT_SHORT, TOO_SLOW}):
            continue
        if chosen and not issubclass(target_named(each.runtime), KernelTarget):
            continue
        if (each.runtime, each.precision) == (reference.target.name, reference.target.precision):
            chosen.append(reference)
            continue
        # Only the timings are cached. The output is compared with fp32 at every start.
        verdict, admitted = fidelity().admit(each.runtime, each.precision)
        measurements[index] = each if admitted and each.milliseconds else verdict
        chosen += [admitted] if admitted else []
        if admitted and not admitted.runtime:
            break
    if not chosen and is_named:
        reasons = "; ".join(map(str, measurements))
        raise ModelError(
            f"runtime={settings.runtime} with precision={settings.precision} cannot run "
            f"{network.name} on {network.device}: "
            f"{reasons or 'the runtime has no such precision or device'}. "
            "Leave both at `auto` to get the fastest that can."
        )
    best, *others = chosen or [reference]
    if others:  # a runtime has won, and our kernels take what is too large for it
        best = Executable(footprint, others[0].kernels, best.runtime)
    if earlier:
        footprint.inexact_because = earlier.executable.footprint.inexact_because
    elif not footprint.inexact_because:
        footprint.inexact_because = fidelity().why_not_exact(best)
    return Choice(best, measurements, cached)


def list_candidates(
    network: Network, settings: Settings
) -> tuple[list[Candidate], list[Measurement]]:
    """Those worth running, and those ruled out beforehand."""
    candidates, skipped = [], []
    needed = [each.name for each in network.further if each.field.required]
    for name, precision in _offered(network, settings):
        runtime = target_named(name)
        runs_the_file = bool(network.exported) and issubclass(runtime, BackendRuntime)
        if missing := runtime.missing():
            reason = missing
        elif runs_the_file and network.is_lifted:
            reason = "takes only the size that the file was exported for"
        elif unfit := _unfit_for_time(network, settings, runtime, precision, runs_the_file):
            reason = unfit
        elif needed and not (runtime.takes_inputs or runs_the_file):
            reason = f"cannot pass {needed[0].lstrip('#')} to the network"
        elif unfit := runtime.unfit(network, precision):
            reason = unfit
        elif settings.runtime == "auto" and settings.tune_seconds < runtime.least_tune_seconds:
            reason = f"needs `tune_seconds` of {runtime.least_tune_seconds} or more"
        else:
            candidates.append((name, precision))
            continue
        skipped.append(Measurement(name, precision, skipped=reason, installed=not missing))
    return candidates, skipped


def _unfit_for_time(
    network: Network, settings: Settings, runtime: type[Target], precision: str, runs_the_file: bool
) -> str | None:
    """What would go wrong here shows on no small sample."""
    if not network.wiring:
        return None
    if network.is_recurrent and not (runtime.name == "torch" or runs_the_file):
        return "cannot carry state from frame to frame"
    is_unasked = precision not in {"fp32", settings.precision} and settings.runtime != "triton"
    if is_unasked and network.is_recurrent:
        return "might let errors grow from frame to frame"
    if is_unasked and network.warps:
        return "has too few bits for a large frame's coordinates"
    is_pinned = network.wiring.reach.interpolates and network.warps
    if is_pinned and issubclass(runtime, KernelTarget) and settings.runtime == "auto":
        return "would trace the network anew for each time between two frames"
    return None


def _offered(network: Network, settings: Settings) -> Iterator[Candidate]:
    """Every pair that the settings allow on this device."""
    own = network.exported and network.exported.backend.name
    for name, runtime in {**TARGETS, **({own: target_named(own)} if own else {})}.items():
        devices = runtime.devices + runtime.emulated_on * (name == settings.runtime)
        is_here = network.device.type in devices or name == own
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
        [[*candidate, target_named(candidate[0]).version()] for candidate in candidates],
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
            timing = Timing(fidelity(), side, keeps=True)
            fresh = [timing.time(*candidate) for candidate in waiting]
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
