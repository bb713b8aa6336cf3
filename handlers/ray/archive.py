"""Puts the `Worker` of the archive that this file lies in inside a Ray actor.

Only built-in types go in and out, because the other side knows this package by another name.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import psutil

from ..core.model import Ticket
from ..core.settings import Settings
from ..errors import ModelUnavailable
from ..host.machine import usable_cores
from ..wire.headers import TICKET, header_in
from ..wire.messages import Reply
from ..worker import log
from ..worker.context import NEIGHBOURS, Context, RequestContext, Setup
from ..worker.startup import start_handler

ARCHIVE = Path(__file__).absolute().parents[2]

SEE_EVERY_GPU = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""For workers that share out a machine's GPUs by their rank, instead of reserving one."""


class ArchiveWorker:
    def __init__(self, rank: int = 0, batch_size: int = 1) -> None:
        """Raises `ModelUnavailable` with the cause if the model does not load."""
        cpu_seconds = _without_rays_threads()
        context = Context.of_archive(
            ARCHIVE, gpu_id=_gpu_for(rank), batch_size=batch_size, server_name="Ray"
        )
        if threads := Settings.for_worker(context.model_yaml_config).threads:
            os.environ.setdefault(NEIGHBOURS, str(max(1, usable_cores() // threads)))
        context.setup = Setup.of_archive(context, cpu_seconds=cpu_seconds)
        log.start()
        with _overhearing() as self.said:
            started = start_handler(context, _plain_handler)
        if isinstance(started, ModelUnavailable):
            raise started
        self.handler = started

    def submit(self, fields: dict[str, Any], headers: dict[str, str]) -> Future[Reply]:
        """For a request that comes through Ray. Any thread may call it."""
        key = header_in(headers, TICKET)
        request = RequestContext(headers).request(fields, key, Ticket(key) if key else None)
        return self.handler.worker.submit(request)


@contextmanager
def _overhearing() -> Iterator[list[tuple[int, str]]]:
    """Yields a list, which at the end gets each line that was logged, with its level."""
    logger, said = logging.getLogger("pixserve"), list[tuple[int, str]]()
    logger.addHandler(kept := BufferingHandler(2**20))
    try:
        yield said
    finally:
        logger.removeHandler(kept)
    said += [(r.levelno, r.getMessage()) for r in kept.buffer if r.levelno >= logging.INFO]


def _plain_handler() -> Any:
    from ..worker.handler import Handler

    return Handler


def _gpu_for(rank: int) -> int | None:
    """Chooses among those that Ray left visible: one on a cluster, else all of the machine's."""
    import torch

    count = torch.cuda.device_count()
    return rank % count if count else None


def _without_rays_threads() -> Callable[[], float]:
    """Returns a CPU clock that leaves out today's other threads, which are busy enough to fool
    the watchdog. It leaves out none where psutil has no real thread ids."""
    ids, own = {thread.id for thread in psutil.Process().threads()}, threading.get_native_id()
    rays = ids - {own} if own in ids else set()

    def cpu_seconds() -> float:
        threads = (each for each in psutil.Process().threads() if each.id in rays)
        return time.process_time() - sum(each.user_time + each.system_time for each in threads)

    return cpu_seconds
