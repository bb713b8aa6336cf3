"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from ..handlers.worker.results import Result, encoded, notes_of
from .jobs import JobPlan
from .ledger import Ledger, Report


class Runnable(Protocol):
    """A pipeline, a classifier, or a script."""

    @property
    def fingerprint(self) -> str: ...
    def decode(self, path: Any, /) -> Any: ...
    def process(self, decoded: Any, /) -> Result: ...


def run_jobs(pipeline: Runnable, plan: JobPlan, progress: bool) -> Report:
    options = plan.options
    with (
        Ledger(plan, pipeline.fingerprint, progress) as ledger,
        ThreadPoolExecutor(1) as decoder,
        ThreadPoolExecutor(1) as encoder,
    ):
        decodings = (decoder.submit(pipeline.decode, job.source) for job in ledger.waiting)
        upcoming, saving = next(decodings, None), Future[None]()
        saving.set_result(None)
        for job in ledger.waiting:
            decoding, upcoming = upcoming, next(decodings, None)
            assert decoding
            try:
                result = pipeline.process(decoding.result())
            except Exception as error:
                ledger.fail(job, error)
                continue
            saving.result()  # so that a slow disk cannot pile up results in memory
            encoding = partial(encoded, result, options.format, options.quality)
            saving = encoder.submit(ledger.save, job, encoding, notes_of(result))
            del result, encoding
    return ledger.report
