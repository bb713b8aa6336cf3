"""Works through the jobs: while one runs, the next is decoded and the one before is encoded."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ..handlers.models.base import BatchedModel, read_params
from ..handlers.wire.messages import file_content, notes_of
from .jobs import JobPlan
from .ledger import Ledger, Report


def run_jobs(model: BatchedModel, plan: JobPlan, progress: bool) -> Report:
    inputs, options = read_params(model, plan.params, plan.options)
    with (
        Ledger(plan, model.fingerprint, progress) as ledger,
        ThreadPoolExecutor(1) as decoder,
        ThreadPoolExecutor(1) as encoder,
    ):
        sources = (str(job.source) for job in ledger.waiting)
        decodings = (decoder.submit(model.decode_for, source, options) for source in sources)
        upcoming, saving = next(decodings, None), Future[None]()
        saving.set_result(None)
        for job in ledger.waiting:
            decoding, upcoming = upcoming, next(decodings, None)
            assert decoding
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
    return ledger.report
