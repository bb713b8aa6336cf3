"""The TorchServe handler."""

from __future__ import annotations

import functools
import json
import time
from pathlib import Path
from typing import Any

from PIL import Image

from .. import settings as stored
from .. import telemetry
from ..answering import answer
from ..errors import ModelError, ModelUnavailable
from ..loading.source import Source
from ..picture import Picture
from ..pipeline import Pipeline
from ..samples import PORTRAIT
from ..wire.messages import Request
from . import frontend, health, replies, worker_log
from .watchdog import Watchdog

telemetry.switch_off()  # BaseHandler's module imports ONNX Runtime and OpenVINO
from ts.torch_handler.base_handler import BaseHandler  # noqa: E402

_RECOUNT_SECONDS = 5.0


class ImageHandler(BaseHandler):
    """Photo in, PNG out. To customise it, subclass it and override one of the three hooks.

    A hook is called once for each image, with a `Picture`, and returns a `Picture` or a PIL
    image. If it raises, that request alone fails; raise `BadRequest` to blame the caller.
    To load more at start-up, extend `initialize`.
    """

    pipeline: Pipeline
    failure: ModelUnavailable | None = None
    _initializing = False

    def preprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the upright sRGB picture that was sent."""
        return self.pipeline.preprocess(picture)

    def inference(self, picture: Picture) -> Picture | Image.Image:
        """Runs the network, at any size."""
        return self.pipeline.inference(picture)

    def postprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the network's result, before it is encoded."""
        return self.pipeline.postprocess(picture)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "initialize" in vars(cls):
            cls.initialize = _guarded(vars(cls)["initialize"])  # type: ignore[method-assign]

    def initialize(self, context: Any) -> None:
        self.context, self.manifest = context, context.manifest
        config, properties = context.model_yaml_config or {}, context.system_properties
        settings = stored.Settings.from_stored(config.get(stored.SECTION))
        if config.get("deviceType") == "cpu" and settings.device == "auto":
            settings = settings.updated({"device": "cpu"})
        # Without a server, `pixserve.load` brings the pipeline.
        if not hasattr(self, "pipeline"):
            source = Source.in_archive(Path(properties["model_dir"]), self.manifest or {}, config)
            self._workers = max(frontend.worker_count(), settings.workers or 1)
            self.pipeline = Pipeline(source, settings, properties.get("gpu_id"), self._workers)
        self.pipeline.hooks = self
        self.pipeline.custom_inference = type(self).inference is not ImageHandler.inference
        self.model, self.device = self.pipeline.network.module, self.pipeline.network.device
        self._reply_limit = min(frontend.reply_limit(), settings.max_reply_bytes)
        self._counted_at = time.monotonic()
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
        self._follow_scaling()
        with Watchdog(self.pipeline.settings.stall_seconds) as watchdog:
            self.pipeline.fitter.on_progress = watchdog.progress
            answers = answer(self.pipeline, requests, self._reply_limit)
        context.metrics.add_time("HandlerTime", round(1000 * (time.monotonic() - started), 2))
        return replies.deliver(context, requests, answers)

    def describe_handle(self) -> str:
        return json.dumps(self.pipeline.describe())

    def _warm_up(self) -> None:
        limits = self.pipeline.settings
        self.pipeline.settings = stored.Settings()  # tight limits must not refuse our own sample
        try:
            reply = answer(self.pipeline, [Request({"body": PORTRAIT.read_bytes()})], 2**31)[0]
        finally:
            self.pipeline.settings = limits
        # A hook that turns the sample away with a 4xx is working as it was written to.
        if reply.status >= 500:
            raise ModelError(f"It failed on the warm-up image. {reply.error}")

    def _follow_scaling(self) -> None:
        """Workers come and go through the management API, and each then takes its new share."""
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = time.monotonic()
            # A neighbour that is only being restarted is missing from one count, not from two.
            workers = frontend.worker_count()
            self.pipeline.share_machine(max(workers, self._workers))
            self._workers = workers


def _guarded(initialize: Any) -> Any:
    """Makes the outermost `initialize` end with a warm-up, and turn any failure into 503s."""

    @functools.wraps(initialize)
    def guarded(self: ImageHandler, context: Any) -> None:
        if self._initializing or hasattr(self, "pipeline"):
            initialize(self, context)
            return
        worker_log.start()
        self._initializing = True
        try:
            section = (context.model_yaml_config or {}).get(stored.SECTION)
            settings = stored.Settings.from_stored(section)
            with health.LoadRecord(context).loading(settings.load_seconds):
                initialize(self, context)
                if not getattr(self, "initialized", False):
                    raise ModelError("Its `initialize` must call `super().initialize(context)`.")
                self._warm_up()
        except (Exception, SystemExit) as error:
            self.failure = health.record_failure(context, error)
        finally:
            self._initializing = False

    return guarded


ImageHandler.initialize = _guarded(ImageHandler.initialize)  # type: ignore[method-assign]


def _headers(context: Any, index: int) -> dict[str, str]:
    # TorchServe mixes each form field's own headers in, as dicts.
    headers = context.get_all_request_header(index).items()
    return {name.lower(): value for name, value in headers if isinstance(value, str)}
