"""`pixserve bench`: every runtime's time and fidelity for one model on this machine."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from .handlers.machine.cpu import cpu_name
from .handlers.pipeline import Pipeline
from .handlers.runtimes.choice import list_candidates
from .handlers.runtimes.contest import run_contest

_MINUTES_FOR_LARGE_IMAGES = 2.5


def measure(pipeline: Pipeline, side: int) -> dict[str, Any]:
    """Times afresh, at this size. `chosen` is what a server with the same settings uses."""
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
