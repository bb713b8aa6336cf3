"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from ..handlers.answering import as_our_error
from ..handlers.atomic import write_atomically
from ..handlers.encode import encode
from ..handlers.errors import PixserveError
from ..handlers.picture import Picture
from .jobs import Job, JobPlan
from .journal import stamp

logger = logging.getLogger("pixserve")


class Runnable(Protocol):
    """A pipeline, or a script."""

    @property
    def fingerprint(self) -> str: ...
    def decode(self, path: Path, /) -> Any: ...
    def process(self, decoded: Any, /) -> Picture: ...


@dataclass
class Report:
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Results that an earlier run left, from the same input, model and settings."""
    failed: dict[Path, PixserveError] = field(default_factory=dict)
    """By input."""


def run_jobs(pipeline: Runnable, plan: JobPlan, progress: bool) -> Report:
    report, journal, options = Report(), plan.journal, plan.options
    setup = (pipeline.fingerprint, options)
    recipes = {
        job: hashlib.sha256(
            ascii((setup, job.source.resolve(), stamp(job.source))).encode()
        ).hexdigest()
        for job in plan.jobs
    }
    waiting = []
    for job in plan.jobs:
        if journal and journal.is_current(job.target, recipes[job]):
            report.skipped.append(job.target)
        else:
            waiting.append(job)
    bar = tqdm(
        total=len(plan.jobs),
        initial=len(report.skipped),
        unit="image",
        disable=not (progress and journal),
    )

    def save(job: Job, picture: Picture) -> None:
        try:
            content = encode(picture, options.format, options.quality)
            with write_atomically(job.target) as file:
                file.write(content)
        except Exception as error:
            fail(job, error)
            return
        if journal:
            journal.record(job.target, recipes[job])
        report.written.append(job.target)
        for note in _worth_saying(picture):
            logger.info("%r: %s", job.source.name, note)
        bar.update()

    def fail(job: Job, error: Exception) -> None:
        failure = as_our_error(error)
        # A fresh error, since the old one's traceback holds the whole image.
        report.failed[job.source] = type(failure)(str(failure))
        bar.update()

    with bar, ThreadPoolExecutor(1) as decoder, ThreadPoolExecutor(1) as encoder:
        decodings = (decoder.submit(pipeline.decode, job.source) for job in waiting)
        upcoming, saving = next(decodings, None), Future[None]()
        saving.set_result(None)
        for job in waiting:
            decoding, upcoming = upcoming, next(decodings, None)
            assert decoding
            try:
                result = pipeline.process(decoding.result())
            except Exception as error:
                fail(job, error)
                continue
            saving.result()  # so that a slow disk cannot pile up results in memory
            saving = encoder.submit(save, job, result)
            del result
    return report


def _worth_saying(picture: Picture) -> list[str]:
    routine = {"whole", "bands", picture.notes.get("Runtime")}
    return [f"{name}: {text}" for name, text in picture.notes.items() if text not in routine]
