"""`pixserve run --engine ray`. Workers compute, and only this process writes, so each file once."""

from __future__ import annotations

import tempfile
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..archiver.finding import ModelSpec
from ..handlers import errors
from ..handlers.clips.conversion import Conversion
from ..handlers.core.limits import Limits
from ..handlers.core.traits import Traits
from ..serving.process import Child
from ..serving.shipment import Shipment, prepare
from .clips import run_clip
from .ledger import Ledger, Report
from .places import size_of
from .plan import RunItem, RunPlan

_WRITERS = 8
_SPREADER = "pixserve.serving.ray.spreading:Spreader"


def run_on_ray(model: ModelSpec, plan: RunPlan, address: str | None, progress: bool) -> Report:
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        shipment = prepare(model, Path(scratch), for_cluster=address is not None)
        with Ledger(plan, model.source, shipment.settings, progress, _WRITERS) as ledger:
            stills = (item for item in ledger.waiting if not item.is_clip)
            if items := [item for item in stills if _admitted(item, model, ledger)]:
                _spread(shipment, items, ledger, address, plan)
            if clips := [
                item for item in ledger.waiting if item.is_clip and not ledger.has_stopped
            ]:
                _spread_segments(shipment, clips, ledger, address, plan)
    return ledger.report


def _spread_segments(
    shipment: Shipment, items: list[RunItem], ledger: Ledger, address: str | None, plan: RunPlan
) -> None:
    """This process cuts and joins each clip, and the workers get only its segments."""
    limits = Limits(shipment.settings, Traits("0..1"))

    def drive(item: RunItem, conversion: Conversion) -> None:
        has_failed = threading.Event()

        def work() -> None:
            while not has_failed.is_set() and (segment := conversion.take()):
                conversion.keep(driver.call("render", segment.content))
                ledger.advance(item, conversion.done)

        while conversion.done < 1:
            running = [threads.submit(work) for _ in range(workers)]
            wait(running, return_when=FIRST_EXCEPTION)
            has_failed.set()
            wait(running)
            for each in running:
                each.result()
            has_failed.clear()

    driver = Child(on_ray=True, address=address)
    try:
        driver.create(_SPREADER, address)
        workers, options = driver.call("start_renderers", shipment, plan.options, dict(plan.params))
        threads = ThreadPoolExecutor(workers)
        for item in (item for item in items if not ledger.has_stopped):
            run_clip(
                item, replace(options, format=item.format), limits, ledger, partial(drive, item)
            )
        threads.shutdown()
    finally:
        driver.close()


def _spread(
    shipment: Shipment, items: list[RunItem], ledger: Ledger, address: str | None, plan: RunPlan
) -> None:
    unanswered = dict(enumerate(items))

    def take(index: int, outcome: dict[str, Any], content: bytes) -> None:
        if ledger.has_stopped:
            driver.hang_up()
            return
        item = unanswered.pop(index)
        if error := outcome.get("error"):
            ledger.fail(
                item, getattr(errors, error["type"], errors.InferenceError)(error["message"])
            )
        else:
            ledger.save(item, content, outcome["notes"])

    driver = Child(on_ray=True, address=address, on_event=take)
    try:
        driver.create(_SPREADER, address)
        places = (item.source for item in items)
        sources = [str(each.absolute() if isinstance(each, Path) else each) for each in places]
        driver.call("run", shipment, sources, plan.options, dict(plan.params), plan.is_format_open)
    except errors.ServerError:
        if not ledger.has_stopped:
            raise
    finally:
        driver.close()
    for item in () if ledger.has_stopped else unanswered.values():
        cause = "Its worker died on every try. Run it again, with `max_side` if it is large."
        ledger.fail(item, errors.WorkerDied(cause))


def _admitted(item: RunItem, model: ModelSpec, ledger: Ledger) -> bool:
    """Refuses a file that is too large before it is read and sent anywhere."""
    try:
        if not model.source.script:
            Limits(model.settings, Traits("0..1")).admit_bytes(size_of(item.source))
    except errors.TooLarge as error:
        ledger.fail(item, error)
        return False
    return True
