"""What our handlers share: a load that cannot hang a server, and replies that cannot kill it."""

from __future__ import annotations

import functools
import json
import sys
import time
from abc import abstractmethod
from typing import Any

import torch
from ts.context import RequestProcessor

from ..core import telemetry
from ..core.endpoint import current_endpoint
from ..core.settings import Settings
from ..errors import ModelError, ModelUnavailable
from ..wire.messages import Reply, Request
from ..worker import log
from ..worker.answering import RAISE_REPLY_LIMIT
from ..worker.watchdog import Watchdog
from . import frontend, health, replies

# BaseHandler's module imports ONNX Runtime, and makes fp32 less exact on newer GPUs.
telemetry.switch_off()
_precision = torch.get_float32_matmul_precision()
# It also registers OpenVINO with torch.compile, which takes seconds and we do not use.
_unwanted = sys.modules.setdefault("openvino.torch", None) is None  # type: ignore[arg-type]
from ts.torch_handler.base_handler import BaseHandler  # noqa: E402

if _unwanted:
    del sys.modules["openvino.torch"]
torch.set_float32_matmul_precision(_precision)


class GuardedHandler(BaseHandler):
    failure: ModelUnavailable | None = None
    guarding = True
    """Off while `initialize` runs, and without a server: then errors are simply raised."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "initialize" in vars(cls):
            cls.initialize = _guarded(vars(cls)["initialize"])  # type: ignore[method-assign]

    def initialize(self, context: Any) -> None:
        self.context, self.manifest = context, context.manifest or {}
        self.settings = Settings.for_worker(context.model_yaml_config or {})
        self.workers = max(frontend.worker_count(), self.settings.workers or 1)
        self.endpoint = current_endpoint()
        self.reply_limit = min(frontend.reply_limit(), self.settings.max_reply_bytes)
        self.reply_remedy = RAISE_REPLY_LIMIT
        if self.endpoint:
            self.reply_limit = min(self.reply_limit, self.endpoint.reply_bytes)
            self.reply_remedy = self.endpoint.remedy
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[Any]:
        self.context = context
        if self.failure:
            return health.refuse(data, context, self.failure)
        # The management API asks with a header, which a client's photo might carry too.
        if len(data) == 1 and self._is_describe() and not data[0].get("body"):
            return [self.describe_handle()]
        started = time.monotonic()
        requests = [Request(fields, _headers(context, i)) for i, fields in enumerate(data)]
        with Watchdog(self.settings.stall_seconds) as watchdog:
            answers = self.respond(requests, watchdog)
        context.metrics.add_time("HandlerTime", round(1000 * (time.monotonic() - started), 2))
        bodies = replies.deliver(context, requests, answers)
        if len(data) == 1 and answers[0].error and _came_by_grpc(requests[0]):
            # gRPC drops one item's status. Failing the whole batch, of one, keeps it.
            from ts.utils.util import PredictionException

            raise PredictionException(ascii(str(answers[0].error))[1:-1], answers[0].status)
        return bodies

    def describe_handle(self) -> str:
        return json.dumps(self.describe())

    @staticmethod
    def blank_request() -> Any:
        return RequestProcessor({})

    @abstractmethod
    def warm_up(self) -> None:
        """Raises if the model cannot answer."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abstractmethod
    def respond(self, requests: list[Request], watchdog: Watchdog) -> list[Reply]:
        """One reply for each request. Never raises."""


def _guarded(initialize: Any) -> Any:
    """Makes the outermost `initialize` end with a warm-up, and turn any failure into 503s."""

    @functools.wraps(initialize)
    def guarded(self: GuardedHandler, context: Any) -> None:
        if not self.guarding:
            initialize(self, context)
            return
        log.start()
        self.guarding = False
        try:
            timeout = Settings.for_worker(context.model_yaml_config or {}).load_seconds
            with health.LoadRecord(context).loading(timeout):
                initialize(self, context)
                if not getattr(self, "initialized", False):
                    raise ModelError("Its `initialize` must call `super().initialize(context)`.")
                self.warm_up()
        except (Exception, SystemExit) as error:
            self.failure = health.record_failure(context, error)
        finally:
            self.guarding = True

    return guarded


def _came_by_grpc(request: Request) -> bool:
    return not request.headers and bool(request.fields) and "body" not in request.fields


def _headers(context: Any, index: int) -> dict[str, str]:
    # TorchServe mixes each form field's own headers in, as dicts.
    headers = context.get_all_request_header(index).items()
    return {name.lower(): value for name, value in headers if isinstance(value, str)}
