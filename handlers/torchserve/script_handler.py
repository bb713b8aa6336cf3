"""The TorchServe handler for `--script`."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path
from typing import Any

import torch

from ..core.failures import as_our_error
from ..core.machine import threads_per_worker
from ..errors import BadRequest, NotFound, TooLarge
from ..loading.source import Source
from ..models.script import Script
from ..samples import PORTRAIT
from ..wire.compression import inflated
from ..wire.dialects.detect import ROUTE
from ..wire.messages import Reply, Request, error_reply
from ..worker.watchdog import Watchdog
from .guarded import GuardedHandler

logger = logging.getLogger("pixserve")


class ScriptHandler(GuardedHandler):
    def initialize(self, context: Any) -> None:
        super().initialize(context)
        folder = Path(context.system_properties["model_dir"]).absolute()
        self._source = source = Source.in_archive(folder, self.manifest, context.model_yaml_config)
        assert source.script
        torch.set_num_threads(self.settings.threads or threads_per_worker(self.workers))
        gpu_id = context.system_properties.get("gpu_id")
        if gpu_id is not None and torch.cuda.is_available():
            torch.cuda.set_device(gpu_id)  # what a script's plain "cuda" then means
        os.chdir(source.script.parent)  # scripts open their extra files by relative name
        self.script = Script(source.script, source.weights, context)
        self._warnings: list[str] = []

    def warm_up(self) -> None:
        own = self._source.warm_up
        self.context.request_processor = [self.blank_request()]
        if refusal := self.script.warm_up(own or PORTRAIT, is_its_own=bool(own)):
            self._warnings.append(
                f"The script loaded, but has answered no request: it refused a sample image "
                f"({refusal}). Give a request that it takes with `--warm-up FILE`."
            )
            logger.warning("%s", self._warnings[0])

    def describe(self) -> dict[str, Any]:
        return {
            "script": self._source.script and self._source.script.name,
            "warnings": self._warnings,
        }

    def respond(self, requests: list[Request], watchdog: Watchdog) -> list[Reply]:
        processors, replies = self.context.request_processor, []
        try:
            for request, processor in zip(requests, processors, strict=True):
                # Hooks read the context's first request, so each is made the first in turn.
                self.context.request_processor = [processor]
                started = time.perf_counter()
                with watchdog.while_computing():
                    replies.append(self._reply_to(request))
                replies[-1].usage.milliseconds["script"] = 1000 * (time.perf_counter() - started)
        finally:
            self.context.request_processor = processors
        return replies

    def _reply_to(self, request: Request) -> Reply:
        try:
            payload = _payload(inflated(request, self.settings.max_bytes))
            if len(payload) > self.settings.max_bytes:
                raise TooLarge(
                    f"The request has {len(payload):,} bytes, over the limit of "
                    f"{self.settings.max_bytes:,}. Send less, or raise the setting `max_bytes`."
                )
            reply = self.script.respond(payload, dict(request.headers))
            if len(reply.body) > self.reply_limit:
                raise TooLarge(
                    f"The reply has {len(reply.body):,} bytes, over this server's limit of "
                    f"{self.reply_limit:,}. Return less, or {self.reply_remedy}."
                )
        except (Exception, SystemExit) as error:
            reply = error_reply(as_our_error(error))
            return reply.for_tensor_clients() if ROUTE in request.headers else reply
        return reply


def _payload(request: Request) -> bytes:
    if request.headers.get(ROUTE, "").endswith("-metadata"):
        raise NotFound("A script declares no inputs or outputs. Send it the payload that it reads.")
    if "body" not in request.fields and len(request.fields.keys() - {"model_name"}) != 1:
        raise BadRequest("A script takes one payload. Send it as the body, or as one form field.")
    return bytes(request.payload)
