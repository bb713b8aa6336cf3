"""An archive's model, loaded by the handler that TorchServe would use.

Only builtins go in and out: the other side knows this package by another name.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.endpoint import current_endpoint
from ..core.machine import usable_cores
from ..core.settings import Settings
from ..errors import ModelUnavailable, PixserveError
from ..torchserve import entry
from ..torchserve.frontend import NEIGHBOURS
from ..wire.forms import fields_of
from ..worker import log
from ..worker.results import Result
from .context import Context, RequestProcessor, import_handlers
from .watchdog import RayWatchdog, other_threads

if TYPE_CHECKING:
    from ..wire.messages import Reply

ARCHIVE = Path(__file__).absolute().parents[2]
"""In the copy of this package that an archive holds."""

Call = tuple[bytes, dict[str, str]]
"""A body, and headers with lower-case names."""

SEE_EVERY_GPU = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""For workers that share out a machine's GPUs by their rank, instead of reserving one."""

_RAISE_REPLY_LIMIT = "raise the setting `max_reply_bytes`"


class Worker:
    def __init__(self, rank: int = 0, batch_size: int = 1) -> None:
        """Raises ModelUnavailable with the cause."""
        self._rays_threads = other_threads()
        import_handlers()
        self._context = Context(ARCHIVE, _gpu_for(rank), batch_size)
        self._settings = settings = Settings.for_worker(self._context.model_yaml_config)
        if settings.threads:
            neighbours = max(1, usable_cores() // settings.threads)
            os.environ.setdefault(NEIGHBOURS, str(neighbours))
        os.environ["TS_MAX_RESPONSE_SIZE"] = str(settings.max_reply_bytes)
        with _logged() as records:
            entry.handle(None, self._context)
        self._handler = entry._loaded
        if isinstance(self._handler, ModelUnavailable):
            raise self._handler
        if not current_endpoint():
            self._handler.reply_remedy = _RAISE_REPLY_LIMIT
        self.said = [(r.levelno, r.getMessage()) for r in records if r.levelno >= logging.INFO]
        """What loading logged, such as the runtime that won."""

    def answer(self, calls: Sequence[Call]) -> list[dict[str, Any]]:
        from ..wire.messages import Request, error_reply

        replies: dict[int, Reply] = {}
        requests = {}
        for index, (body, headers) in enumerate(calls):
            try:
                requests[index] = Request(fields_of(body, headers.get("content-type", "")), headers)
            except PixserveError as error:
                replies[index] = error_reply(error)
        if requests:
            self._context.request_processor = [
                RequestProcessor(request.headers) for request in requests.values()
            ]
            with RayWatchdog(self._settings.stall_seconds, self._rays_threads) as watchdog:
                answers = self._handler.respond(list(requests.values()), watchdog)
            replies.update(zip(requests, answers, strict=True))
        return [_plain(replies[index]) for index in range(len(calls))]

    def result(self, content: bytes) -> Result:
        """The result for one image file, as `pixserve run` makes it."""
        self._context.request_processor = [RequestProcessor({})]
        with RayWatchdog(self._settings.stall_seconds, self._rays_threads) as watchdog:
            if script := getattr(self._handler, "script", None):
                with watchdog.while_computing():
                    return script.picture(content)
            model = self._handler.served
            model.watch(watchdog.progress, watchdog.while_computing)
            return model.process(model.decode(content))

    @property
    def makes_pictures(self) -> bool:
        return self._handler.describe().get("task", "pictures") == "pictures"


def _gpu_for(rank: int) -> int | None:
    """Of those that Ray left visible: one on a cluster, else all of the machine's."""
    import torch

    count = torch.cuda.device_count()
    return rank % count if count else None


@contextmanager
def _logged() -> Iterator[list[logging.LogRecord]]:
    log.start()
    logger, handler = logging.getLogger("pixserve"), BufferingHandler(2**20)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _plain(reply: Reply) -> dict[str, Any]:
    headers = {**reply.headers, "Content-Type": reply.content_type}
    return {
        "status": reply.status,
        "headers": {
            re.sub(r"[^A-Za-z0-9-]", "-", name): re.sub(r"[^ -~]", "?", str(text))[:1000].strip()
            for name, text in headers.items()
        },
        "body": bytes(reply.body),
        "error": reply.error and reply.error.as_json(),
        **asdict(reply.usage),
    }
