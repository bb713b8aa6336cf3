"""Knows which jobs an earlier run left done, writes results, and keeps the report."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from ..handlers.core.files import stamp, write_atomically
from ..handlers.errors import PixserveError
from .jobs import Job, JobPlan, Place
from .journal import Journal
from .s3 import S3Object

logger = logging.getLogger("pixserve")


@dataclass
class Report:
    """Its entries are paths, or objects on S3, whose `str` is their URI."""

    written: list[Place] = field(default_factory=list)
    skipped: list[Place] = field(default_factory=list)
    """Results that an earlier run left, from the same input, model and settings."""
    failed: dict[Place, PixserveError] = field(default_factory=dict)
    """By input."""


class Ledger:
    def __init__(self, plan: JobPlan, fingerprint: str, progress: bool) -> None:
        self.report, self.options, self._journal = Report(), plan.options, plan.journal
        self._recipes = {job: _recipe(job, (fingerprint, plan.options)) for job in plan.jobs}
        self.waiting = []
        for job in plan.jobs:
            if self._journal and self._journal.is_current(job.target, self._recipes[job]):
                self.report.skipped.append(job.target)
            else:
                self.waiting.append(job)
        self._bar = tqdm(
            total=len(plan.jobs),
            initial=len(self.report.skipped),
            unit="image",
            disable=not (progress and self._journal),
        )

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def save(self, job: Job, encode: Callable[[], bytes], notes: Mapping[str, str]) -> None:
        try:
            content = encode()
            if isinstance(job.target, S3Object):
                job.target.write(content, self.options.format, self._recipes[job])
            else:
                with write_atomically(job.target) as file:
                    file.write(content)
                if isinstance(self._journal, Journal):
                    self._journal.record(job.target, self._recipes[job])
        except Exception as error:
            self.fail(job, error)
            return
        self.report.written.append(job.target)
        for name, text in notes.items():
            if text not in {"whole", "bands", notes.get("Runtime")}:
                logger.info("%r: %s: %s", job.source.name, name, text)
        self._bar.update()

    def fail(self, job: Job, error: Exception) -> None:
        from ..handlers.core.failures import as_our_error

        failure = as_our_error(error)
        # A fresh error, since the old one's traceback holds the whole image.
        self.report.failed[job.source] = type(failure)(str(failure))
        self._bar.update()


def _recipe(job: Job, setup: object) -> str:
    version = stamp(job.source) if isinstance(job.source, Path) else job.source.etag
    return hashlib.sha256(ascii((setup, job.source.resolve(), version)).encode()).hexdigest()
