"""`pixserve bench`: every runtime's time and fidelity for one model on this machine."""

from __future__ import annotations

import timeit
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from .handlers.backends.choice import BACKENDS, open_backend
from .handlers.backends.interface import Backend
from .handlers.core.machine import cpu_name
from .handlers.core.settings import Settings
from .handlers.core.tensors import BYTES, Tensors, what_came
from .handlers.errors import ModelError, summarise
from .handlers.images.tensors import psnr
from .handlers.models.pipeline import Pipeline
from .handlers.models.tensors import TensorModel
from .handlers.runtimes.autotune import autotune
from .handlers.runtimes.choice import list_candidates
from .handlers.runtimes.fidelity import Measurement

_MINUTES_FOR_LARGE_IMAGES = 2.5
_AS_EXPORTED = "exported"


def measure(pipeline: Pipeline | TensorModel, side: int) -> dict[str, Any]:
    """Times afresh, at this size. `chosen` is what a server with the same settings uses."""
    if isinstance(pipeline, TensorModel):
        return _time_backends(pipeline.backend, pipeline.settings)
    if pipeline.network.backend:
        return _time_backends(pipeline.network.backend, pipeline.settings)
    network, settings = pipeline.network, pipeline.settings
    candidates, skipped = list_candidates(network, settings)
    patient = replace(
        settings, tune_seconds=settings.tune_seconds + int(60 * _MINUTES_FOR_LARGE_IMAGES)
    )
    measurements = autotune(network, patient, pipeline.threads, candidates, side)
    measurements.sort(key=lambda each: each.milliseconds or float("inf"))
    height, width = network.traits.fixed_size or network.traits.padded(side, side)
    return {
        "architecture": network.name,
        "size": f"{width}x{height}",
        "cpu": cpu_name(),
        "device": str(network.device),
        "threads": pipeline.threads,
        "chosen": {
            "runtime": pipeline.choice.runtime.name,
            "precision": pipeline.choice.runtime.precision,
        },
        "trials": [asdict(each) for each in measurements + skipped],
    }


def _time_backends(backend: Backend, settings: Settings) -> dict[str, Any]:
    """On made-up inputs of the model's own shapes. Decibels are from the one in use."""
    try:
        sample, expected = backend.sample_run
    except Exception as error:
        raise ModelError(
            f"The model takes no made-up input, so it cannot be timed ({summarise(error)}). "
            "Export it with its shapes."
        ) from error
    measurements = []
    candidates = [type(backend)] if backend.name == "torch" else BACKENDS[backend.kind]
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
            peak = float(theirs.abs().max()) or 1
            scores.append(psnr(ours, theirs, (-peak, peak)))
    return min(scores, default=0.0)


def as_table(report: dict[str, Any]) -> str:
    lines = [
        "{architecture} at {size} on {device}, {threads} threads of {cpu}".format(**report),
        f"{'runtime':<12} {'precision':<9} {'ms':>9} {'slower':>7} {'dB':>5}",
    ]
    best = report["trials"][0]["milliseconds"]
    for each in report["trials"]:
        outcome = f"skipped: {each['skipped']}"
        if spent := each["milliseconds"]:
            outcome = f"{spent:9.1f} {spent / best:6.2f}x {each['decibels']:5.1f}"
        chosen = report["chosen"].items() <= each.items()
        names = f"{each['runtime']:<12} {each['precision']:<9}"
        lines.append(f"{names} {outcome}{'  chosen' * chosen}")
    return "\n".join(lines)
