"""`pixserve bench`: every runtime's time and fidelity for one model on this machine."""

from __future__ import annotations

import timeit
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from .handlers.errors import ModelError, summarise
from .handlers.executors.choice import EXECUTORS, open_executor
from .handlers.executors.interface import Executor
from .handlers.machine.cpu import cpu_name
from .handlers.pipeline import Pipeline
from .handlers.quality import psnr
from .handlers.runtimes.choice import list_candidates
from .handlers.runtimes.contest import run_contest
from .handlers.runtimes.trial import Trial
from .handlers.settings import Settings
from .handlers.tensors.conform import what_came
from .handlers.tensors.model import TensorModel
from .handlers.tensors.port import BYTES, Tensors

_MINUTES_FOR_LARGE_IMAGES = 2.5
_AS_EXPORTED = "exported"


def measure(pipeline: Pipeline | TensorModel, side: int) -> dict[str, Any]:
    """Times afresh, at this size. `chosen` is what a server with the same settings uses."""
    if isinstance(pipeline, TensorModel):
        return _time_executors(pipeline.executor, pipeline.settings)
    if pipeline.network.executor:
        return _time_executors(pipeline.network.executor, pipeline.settings)
    network, settings = pipeline.network, pipeline.settings
    candidates, skipped = list_candidates(network, settings)
    patient = replace(
        settings, tune_seconds=settings.tune_seconds + int(60 * _MINUTES_FOR_LARGE_IMAGES)
    )
    trials = run_contest(network, patient, pipeline.threads, candidates, side)
    trials.sort(key=lambda trial: trial.milliseconds or float("inf"))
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
        "trials": [asdict(trial) for trial in trials + skipped],
    }


def _time_executors(executor: Executor, settings: Settings) -> dict[str, Any]:
    """On made-up inputs of the model's own shapes. Decibels are from the one in use."""
    try:
        sample, expected = executor.trial
    except Exception as error:
        raise ModelError(
            f"The model takes no made-up input, so it cannot be timed ({summarise(error)}). "
            "Export it with its shapes."
        ) from error
    trials = []
    candidates = [type(executor)] if executor.name == "torch" else EXECUTORS[executor.kind]
    for candidate in candidates:
        try:
            other = executor
            if candidate.name != executor.name:
                asked = replace(settings, runtime=candidate.name)
                other = open_executor(executor.path, executor.kind, asked, executor.threads)
            if other.name != candidate.name:
                raise ModelError(other.warnings[-1])
        except ModelError as error:
            trials.append(Trial(candidate.name, _AS_EXPORTED, skipped=str(error)))
            continue
        runs, _ = (timer := timeit.Timer(partial(other, sample))).autorange()
        milliseconds = 1000 * min(timer.repeat(3, runs)) / runs
        trials.append(
            Trial(other.name, _AS_EXPORTED, milliseconds, _agreement(other(sample), expected))
        )
    trials.sort(key=lambda trial: trial.milliseconds or float("inf"))
    return {
        "architecture": executor.path.name,
        "size": what_came(sample),
        "cpu": cpu_name(),
        "device": executor.device,
        "threads": executor.threads,
        "chosen": {"runtime": executor.name, "precision": _AS_EXPORTED},
        "trials": [asdict(trial) for trial in trials],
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
    for trial in report["trials"]:
        outcome = f"skipped: {trial['skipped']}"
        if spent := trial["milliseconds"]:
            outcome = f"{spent:9.1f} {spent / best:6.2f}x {trial['decibels']:5.1f}"
        chosen = report["chosen"].items() <= trial.items()
        lines.append(
            f"{trial['runtime']:<12} {trial['precision']:<9} {outcome}{'  chosen' * chosen}"
        )
    return "\n".join(lines)
