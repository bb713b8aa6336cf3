"""Holds a dry run's times and sizes against the target's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .contents import Contents
from .dry_run import DryRun
from .findings import Finding, counted
from .probes import OTHER_SIZE, SIDE
from .targets import Target

_SERVER_MB = 400


def beyond_limits(run: DryRun, target: Target, contents: Contents, file: str) -> Iterator[Finding]:
    for loaded in run.all("loaded"):
        fix = "Do the slow work before packing, or raise startupTimeout in model-config.yaml."
        where = loaded["place"] or (file, None)
        yield from _too_slow("Loading", loaded["seconds"], target.load_seconds, where, fix)
    answers = run.all("answer")
    if answers:
        slowest = max(answers, key=lambda answer: answer["seconds"])
        fix = "Use a faster machine, smaller images, or an asynchronous endpoint."
        where = slowest["place"] or (file, None)
        yield from _too_slow("A request", slowest["seconds"], target.request_seconds, where, fix)
        largest = max(answers, key=lambda answer: answer["bytes"])
        # `pixserve serve` raises TorchServe's limit, and our handler keeps within the real one.
        if largest["bytes"] > target.reply_bytes and (target.on_sagemaker or not contents.ours):
            cause = (
                f"The reply to {largest['probe']} is {largest['bytes']:,} bytes, "
                f"and {target.name} allows {target.reply_bytes:,}."
            )
            other = (
                "use an asynchronous endpoint" if target.on_sagemaker else "raise max_response_size"
            )
            fix = f"Reply with a JPEG or a smaller picture, or {other}."
            file, line = largest["place"] or (file, None)
            yield Finding("error", "reply-size", file, line, cause, fix)
    for done in run.all("done") if run.all("loaded") else ():
        each, memory = done["peak_mb"], target.memory_mb
        needed = target.workers * each + _SERVER_MB
        if memory and needed > memory:
            cause = (
                f"{counted(target.workers, 'worker')} of {each:,} MB and the server need "
                f"{needed:,} MB, and the machine has {memory:,} MB."
            )
            fitting = (memory - _SERVER_MB) // each
            fewer = f"at most {counted(fitting, 'worker')}, or " if fitting > 0 else ""
            yield Finding("error", "memory", file, None, cause, f"Use {fewer}a larger machine.")


def measurements(run: DryRun, target: Target) -> Iterator[str]:
    for loaded, done in zip(run.all("loaded"), run.all("done"), strict=False):
        yield f"Loaded in {loaded['seconds']:.1f} s. A worker peaked at {done['peak_mb']:,} MB."
    second = {answer["probe"]: answer for answer in run.all("answer") if answer["other_size"]}
    for answer in run.all("answer"):
        if answer["other_size"]:
            continue
        size = answer["bytes"]
        note = f"Answered {answer['probe']} in {answer['seconds']:.2f} s with {size:,} bytes."
        growth = second.get(answer["probe"], answer)["bytes"] / max(size, 1)
        if target.on_sagemaker and abs(growth - math.prod(OTHER_SIZE) / SIDE**2) < 0.05:
            side = round(SIDE * math.sqrt(target.reply_bytes / size), -1)
            note += f" Such replies reach the size limit at a photo of about {side:.0f}×{side:.0f}."
        yield note


def _too_slow(
    what: str, seconds: float, limit: float, place: tuple[str, int | None], fix: str
) -> Iterator[Finding]:
    if seconds > limit / 2:
        cause = f"{what} took {seconds:.1f} s here, and the limit is {limit:g} s."
        yield Finding("error" if seconds > limit else "warning", "time", *place, cause, fix)
