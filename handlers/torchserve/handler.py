"""`ImageHandler`, which puts a `Worker` behind TorchServe's handler interface."""

from __future__ import annotations

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from ts.context import RequestProcessor
from ts.utils.util import PredictionException

from ..core.model import Ticket
from ..errors import FileError, ModelUnavailable
from ..host import telemetry
from ..host.files import write_atomically
from ..wire.headers import FACTS_FILE, TICKET
from ..wire.messages import Request, error_reply
from ..worker.context import Context, Setup
from ..worker.handler import Handler
from . import frontend, health, idling, replies
from .backlog import Backlog

# BaseHandler's module imports ONNX Runtime, and makes fp32 less exact on newer GPUs.
telemetry.switch_off()
_precision = torch.get_float32_matmul_precision()
# It also registers OpenVINO with torch.compile, which takes seconds and we do not use.
_unwanted = sys.modules.setdefault("openvino.torch", None) is None  # type: ignore[arg-type]
from ts.torch_handler.base_handler import BaseHandler  # noqa: E402

if _unwanted:
    del sys.modules["openvino.torch"]
torch.set_float32_matmul_precision(_precision)

_RECOUNT_SECONDS = 5.0


class ImageHandler(Handler, BaseHandler):
    """Serves a model. Subclass it and override `preprocess`, `inference` or `postprocess`."""

    _counted_at = 0.0
    _backlog: Backlog | None = None

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[Any]:
        if self.failure:
            return health.refuse(data, context, self.failure)
        # The management API asks with a header, which a client's photo might carry too.
        if len(data) == 1 and self._is_describe() and not data[0].get("body"):
            return [self.describe_handle()]
        started = time.monotonic()
        requests = [_request(context, index, fields) for index, fields in enumerate(data)]
        if late := self._backlog and self._backlog.take(len(requests)):
            answers = [error_reply(late) for _ in requests]
        else:
            answers = self.worker.answer(requests)
        context.metrics.add_time("HandlerTime", round(1000 * (time.monotonic() - started), 2))
        bodies = replies.deliver(context, requests, answers)
        if len(data) == 1 and answers[0].error and _came_by_grpc(requests[0]):
            # gRPC drops one item's status. Failing the whole batch, of one, keeps it.
            text = ascii(str(answers[0].error))[1:-1]
            if frontend.has_our_launcher():  # JobQueue.java takes it off again
                text += f"\0{json.dumps(answers[0].account())}"
            raise PredictionException(text, answers[0].status)
        return bodies

    def warm_up(self) -> None:
        super().warm_up()
        health.warn_of_missing_plugin()
        if self.endpoint and frontend.is_present() and not frontend.has_our_launcher():
            self._backlog = Backlog(self.context.model_name, self.endpoint.seconds)
        if frontend.has_our_launcher():
            folder = Path(self.context.system_properties["model_dir"])
            with suppress(FileError), write_atomically(folder / FACTS_FILE) as file:
                file.write(json.dumps(self.facts()).encode())

    def serve_gateway(self) -> None:
        """A `handle` of the user's must see every request, so those stay on TorchServe's path."""
        if frontend.has_our_launcher():
            is_ours = getattr(self.handle, "__func__", None) is ImageHandler.handle
            if self.join_gateway(takes_requests=is_ours) and is_ours:
                idling.compute_between_commands(self.worker.scheduler)

    def find_setup(self, context: Any) -> Setup:
        if isinstance(context, Context):  # a user's subclass, on Ray or in Python
            return context.setup
        self._counted_at = time.monotonic()
        context.request_processor = [RequestProcessor({})]  # for a script's warm-up
        workers, most = frontend.count_workers(), frontend.reply_limit()
        return Setup.of_archive(context, workers, reply_bytes=most)

    def will_be_restarted(self, context: Any) -> bool:
        return super().will_be_restarted(context) or frontend.is_present()

    def report_failure(self, failure: ModelUnavailable) -> None:
        health.report(failure)

    def between_runs(self) -> None:
        """Workers come and go through the management API, and each then takes its new share."""
        if self._counted_at and time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = time.monotonic()
            # A neighbour that is only being restarted is missing from one count, not from two.
            workers = frontend.count_workers()
            self.served.share_machine(max(workers, self.workers))
            self.workers = workers


def _came_by_grpc(request: Request) -> bool:
    return not request.headers and bool(request.fields) and "body" not in request.fields


def _request(context: Any, index: int, fields: dict[str, Any]) -> Request:
    # TorchServe mixes each form field's own headers in, as dicts.
    given = context.get_all_request_header(index).items()
    headers = {name.lower(): value for name, value in given if isinstance(value, str)}
    key = headers.get(TICKET) if frontend.has_our_launcher() else None  # or a client wrote it
    ticket, processor = Ticket(key) if key else None, context.request_processor[index]
    return Request(fields, headers, ticket=ticket, id=context.request_ids[index], context=processor)
