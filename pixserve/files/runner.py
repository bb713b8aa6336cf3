"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..handlers.core.model import Control, Options, Values
from ..handlers.images.reading import check_one_frame
from ..handlers.models.base import BatchedModel, read_params
from ..handlers.models.files import call_for, result_of
from ..handlers.wire.messages import file_content, notes_of
from .clips import run_clip
from .jobs import Job, JobPlan
from .ledger import Ledger, Report


def run_jobs(model: BatchedModel, plan: JobPlan, progress: bool) -> Report:
    inputs, options = read_params(model, plan.params, plan.options)
    with Ledger(plan, model.source, replace(model.settings, workers=1), progress) as ledger:
        _run_stills(model, inputs, options, plan, ledger)
        for job in (job for job in ledger.waiting if job.is_clip and not ledger.has_stopped):
            drive = partial(model.run_segments, inputs=inputs, control=_following(job, ledger))
            run_clip(job, replace(options, format=job.format), model.limits, ledger, drive)
    return ledger.report


def _run_stills(
    model: BatchedModel, inputs: Values, options: Options, plan: JobPlan, ledger: Ledger
) -> None:
    jobs = [job for job in ledger.waiting if not job.is_clip]
    with ThreadPoolExecutor(1) as decoder, ThreadPoolExecutor(1) as encoder:
        decodings = (
            decoder.submit(call_for, model, str(job.source), inputs, options) for job in jobs
        )
        upcoming, saving = next(decodings, None), Future[None]()
        saving.set_result(None)
        for job in jobs:
            decoding, upcoming = upcoming, next(decodings, None)
            assert decoding
            try:
                call = decoding.result()
                if plan.is_format_open and not Path(str(job.source)).is_file():
                    # A pipe could not be looked at beforehand.
                    photo = next(iter(call.inputs.values()))
                    check_one_frame(photo, options.frames, "Or give it as a file.")
                outcome = model.outcome(call, _following(job, ledger))
                result = result_of(model, outcome, options, plan.is_format_open)
            except (Exception, SystemExit) as error:
                ledger.fail(job, error)
                continue
            saving.result()  # so that a slow disk cannot pile up results in memory
            if ledger.has_stopped:
                break
            encoding = partial(file_content, result, options)
            saving = encoder.submit(ledger.save, job, encoding, notes_of(result))
            del call, outcome, result, encoding


def _following(job: Job, ledger: Ledger) -> Control:
    control = Control()
    control.on_progress = lambda: ledger.advance(job, control.done)
    return control
