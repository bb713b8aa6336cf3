"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..handlers.core.model import Options, Values
from ..handlers.images.reading import check_one_frame
from ..handlers.models.base import BatchedModel, read_params
from ..handlers.models.results import result_for_file
from ..handlers.wire.messages import file_content, notes_of
from .clips import run_clip
from .jobs import Job, JobPlan
from .ledger import Ledger, Report


def run_jobs(model: BatchedModel, plan: JobPlan, progress: bool) -> Report:
    inputs, options = read_params(model, plan.params, plan.options)
    with Ledger(plan, model.source, replace(model.settings, workers=1), progress) as ledger:
        _run_stills(model, inputs, options, plan, ledger)
        for job in (job for job in ledger.waiting if job.is_clip and not ledger.has_stopped):
            _follow(model, job, ledger)
            drive = partial(model.run_segments, inputs=inputs)
            run_clip(job, replace(options, format=job.format), model.limits, ledger, drive)
    return ledger.report


def _run_stills(
    model: BatchedModel, inputs: Values, options: Options, plan: JobPlan, ledger: Ledger
) -> None:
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
                if plan.is_format_open and not Path(str(job.source)).is_file():
                    # A pipe could not be looked at beforehand.
                    check_one_frame(decoding.result(), options.frames, "Or give it as a file.")
                result = result_for_file(
                    model, decoding.result(), inputs, options, plan.is_format_open
                )
            except (Exception, SystemExit) as error:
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
