"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from ..handlers.core.model import Options, Values
from ..handlers.models.base import BatchedModel, read_params
from ..handlers.wire.messages import file_content, notes_of
from .clips import run_clip
from .jobs import Job, JobPlan
from .ledger import Ledger, Report


def run_jobs(model: BatchedModel, plan: JobPlan, progress: bool) -> Report:
    inputs, options = read_params(model, plan.params, plan.options)
    with Ledger(plan, model.fingerprint, progress) as ledger:
        _run_stills(model, inputs, options, ledger)
        for job in (job for job in ledger.waiting if job.is_clip and not ledger.has_stopped):
            _follow(model, job, ledger)
            drive = partial(model.run_segments, inputs=inputs)
            run_clip(job, replace(options, format=job.format), model.limits, ledger, drive)
    return ledger.report


def _run_stills(model: BatchedModel, inputs: Values, options: Options, ledger: Ledger) -> None:
    jobs = [job for job in ledger.waiting if not job.is_clip]
    with ThreadPoolExecutor(1) as decoder, ThreadPoolExecutor(1) as encoder:
        decodings = (decoder.submit(model.decode_for, str(job.source), options) for job in jobs)
        upcoming, saving = next(decodings, None), Future[None]()
        saving.set_result(None)
        for job in jobs:
            decoding, upcoming = upcoming, next(decodings, None)
            assert decoding
            _follow(model, job, ledger)
            try:
                result = model.process(decoding.result(), inputs, options)
            except Exception as error:
                ledger.fail(job, error)
                continue
            saving.result()  # so that a slow disk cannot pile up results in memory
            if ledger.has_stopped:
                break
            encoding = partial(file_content, result, options)
            saving = encoder.submit(ledger.save, job, encoding, notes_of(result))
            del result, encoding


def _follow(model: BatchedModel, job: Job, ledger: Ledger) -> None:
    model.control.on_progress = lambda: ledger.advance(job, model.control.done)
