"""`pixserve bench`: every runtime's time and fidelity for one model on this machine."""

from __future__ import annotations

import timeit
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from ..backends.choice import BACKENDS, open_backend
from ..backends.interface import Backend
from ..core.settings import Settings
from ..core.tensors import BYTES, Tensors, what_came
from ..errors import ModelError, summarise
from ..execute.footprint import Footprint
from ..host.machine import cpu_name
from ..images.tensors import agreement
from ..loading.network import Network
from .autotune import autotune
from .choice import Choice, list_candidates
from .fidelity import FidelityCheck, Measurement
from .timing import Timing

_MINUTES_FOR_LARGE_IMAGES = 2.5
_AS_EXPORTED = "exported"


def time_runtimes(network: Network, choice: Choice, threads: int, side: int) -> dict[str, Any]:
    """Times them afresh, at this size. `chosen` is what a server with the same settings uses."""
    settings = network.settings
    if network.backend:
        return time_backends(network.backend, settings)
    candidates, skipped = list_candidates(network, settings)
    patient = replace(
        settings, tune_seconds=settings.tune_seconds + int(60 * _MINUTES_FOR_LARGE_IMAGES)
    )
    if network.exported:
        timing = Timing(FidelityCheck(Footprint(network), threads), side, with_rounds=False)
        measurements = [timing.time(*candidate) for candidate in candidates]
    else:
        measurements = autotune(network, patient, threads, candidates, side, with_rounds=False)
    measurements.sort(key=lambda each: each.milliseconds or float("inf"))
    height, width = network.traits.fixed_size or network.traits.padded(side, side)
    return {
        "architecture": network.name,
        "size": f"{width}x{height}",
        "cpu": cpu_name(),
        "device": str(network.device),
        "threads": threads,
        "chosen": {"runtime": choice.target.name, "precision": choice.target.precision},
        "trials": [asdict(each) for each in measurements + skipped],
    }


def time_backends(backend: Backend, settings: Settings) -> dict[str, Any]:
    """On made-up inputs of the model's own shapes. Decibels are from the one in use."""
    try:
        sample, expected = backend.sample_run
    except Exception as error:
        raise ModelError(
            f"The model takes no made-up input, so it cannot be timed ({summarise(error)}). "
            "Export it with its shapes."
        ) from error
    measurements = []
    candidates: Any = [backend] if backend.kind == "torch" else BACKENDS[backend.kind]
    for candidate in candidates:
        try:
            other = backend
            if candidate.name != backend.name:
                asked = replace(settings, runtime=candidate.name)
                other = open_backend(backend.path, backend.kind, asked, backend.threads)
            if other.name != candidate.name:
                raise ModelError(other.warnings[-1])
        except ModelError as error:
            measurements.append(Measurement(candidate.name, _AS_EXPORTED, skipped=str(error)))
            continue
        runs, _ = (timer := timeit.Timer(partial(other, sample))).autorange()
        milliseconds = 1000 * min(timer.repeat(3, runs)) / runs
        measurements.append(
            Measurement(other.name, _AS_EXPORTED, milliseconds, _agreement(other(sample), expected))
        )
    measurements.sort(key=lambda each: each.milliseconds or float("inf"))
    return {
        "architecture": backend.path.name,
        "size": what_came(sample),
        "cpu": cpu_name(),
        "device": backend.device,
        "threads": backend.threads,
        "chosen": {"runtime": backend.name, "precision": _AS_EXPORTED},
        "trials": [asdict(each) for each in measurements],
    }


def _agreement(outputs: Tensors, expected: Tensors) -> float:
    scores = []
    for name, array in expected.items():
        if array.dtype != BYTES and array.size:
            ours, theirs = (torch.tensor(a.astype("float32")) for a in (outputs[name], array))
            scores.append(agreement(ours, theirs))
    return min(scores, default=0.0)
