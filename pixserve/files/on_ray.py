"""`pixserve run --engine ray`. Workers compute, and only this process writes, so each file once."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..archiver.layout import BUNDLE, CONFIG
from ..archiver.model import ModelSpec
from ..archiver.model_files import files_in
from ..handlers import errors
from ..handlers.core.limits import Limits
from ..handlers.core.settings import Settings
from ..handlers.core.traits import Traits
from ..handlers.loading.source import MANIFEST
from ..serving.process import Driver
from ..serving.shipment import Shipment, prepare
from .jobs import Job, JobPlan
from .ledger import Ledger, Report

_WRITERS = 8
_ONLY_SPEED = (
    *("runtime", "device", "threads", "tune_seconds", "memory_mb", "workers", "batch_size"),
    *("batch_delay_ms", "max_queue", "stall_seconds", "max_bytes", "max_pixels"),
    *("max_output_pixels", "max_reply_bytes"),
)


def run_on_ray(model: ModelSpec, plan: JobPlan, address: str | None, progress: bool) -> Report:
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        shipment = prepare(model, Path(scratch), for_cluster=address is not None)
        with Ledger(plan, _fingerprint(shipment, model), progress) as ledger:
            if jobs := [job for job in ledger.waiting if _admitted(job, model, ledger)]:
                _spread(shipment, jobs, ledger, address)
    return ledger.report


def _spread(shipment: Shipment, jobs: list[Job], ledger: Ledger, address: str | None) -> None:
    unanswered, room = dict(enumerate(jobs)), threading.Semaphore(_WRITERS)

    def take(index: int, outcome: dict[str, Any], content: bytes) -> None:
        job = unanswered.pop(index)
        if error := outcome.get("error"):
            ledger.fail(
                job, getattr(errors, error["type"], errors.InferenceError)(error["message"])
            )
            return
        room.acquire()  # so that a slow disk cannot pile up results in memory
        saving = writers.submit(ledger.save, job, lambda: content, outcome["notes"])
        saving.add_done_callback(lambda _: room.release())

    with ThreadPoolExecutor(_WRITERS) as writers:
        driver = Driver("pixserve.serving.ray.spreading:Spreader", address, take)
        try:
            sources = [str(job.source.resolve()) for job in jobs]
            driver.call("run", shipment, sources, ledger.options)
        finally:
            driver.close()
    for job in unanswered.values():
        cause = "Its worker died on every try. Run it again, with `max_side` if it is large."
        ledger.fail(job, errors.WorkerDied(cause))


def _admitted(job: Job, model: ModelSpec, ledger: Ledger) -> bool:
    """Refuses a file that is too large before it is read and sent anywhere."""
    if not model.source.script:
        try:
            Limits(model.settings, Traits("0..1")).admit_bytes(job.size)
        except errors.TooLarge as error:
            ledger.fail(job, error)
            return False
    return True


def _fingerprint(shipment: Shipment, model: ModelSpec) -> str:
    """From the model's files, since this machine may be unable to load it."""
    neutral = {name: getattr(Settings, name) for name in _ONLY_SPEED}
    classes = [code and code.name for code in (model.source.model_file, model.source.handler)]
    digest = hashlib.sha256(repr((replace(model.settings, **neutral), classes)).encode())
    for path in files_in(shipment.folder):
        name = path.relative_to(shipment.folder)
        if name.parts[0] != BUNDLE and name.as_posix() not in {CONFIG, MANIFEST}:
            digest.update(ascii(name).encode())
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest()
