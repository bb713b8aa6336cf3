"""The application that AWS's Ray Serve image starts. Its adapter posts /invocations to `/`."""

from __future__ import annotations

import logging
from typing import Any

import ray
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..core.settings import Settings
from ..errors import BadRequest, ModelUnavailable
from ..wire.forms import fields_of, parts_of
from ..worker.context import NEIGHBOURS, Context
from .archive import ARCHIVE, SEE_EVERY_GPU
from .replica import Replica, application

logger = logging.getLogger("pixserve")

_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"


class ImageReplica(Replica):
    _failure: ModelUnavailable | None = None

    def give_up(self, failure: ModelUnavailable) -> None:
        """The image's /ping is 200 either way. Staying up at least tells callers the cause."""
        logger.error("%s", failure)
        self._failure = failure

    async def __call__(self, request: Request) -> Response:
        if self._failure:
            return JSONResponse(self._failure.as_json(), self._failure.status)
        headers = {name: request.headers.get(name, "") for name in ("content-type", "accept")}
        # Older adapters drop custom attributes, so options may come as parameters of Accept.
        headers[_ATTRIBUTES] = request.headers.get(_ATTRIBUTES) or headers["accept"]
        try:
            fields = fields_of(parts_of(await request.body(), headers["content-type"]))
        except BadRequest as refusal:
            return JSONResponse(refusal.as_json(), refusal.status)
        reply = await self.answer(fields, headers)
        error, spent = reply["error"], sum(reply["milliseconds"].values())
        logger.info("%d %s", reply["status"], error["message"] if error else f"in {spent:.0f} ms")
        return Response(reply["body"], reply["status"], reply["headers"])


def build(arguments: dict[str, Any]) -> Any:
    settings = Settings.for_worker(Context.of_archive(ARCHIVE).model_yaml_config)
    gpus = int(ray.cluster_resources().get("GPU", 0)) if settings.device != "cpu" else 0
    workers = settings.workers or gpus or 1
    variables = {NEIGHBOURS: str(workers), **SEE_EVERY_GPU}
    actor = {"num_cpus": 0, "runtime_env": {"env_vars": variables}}
    return application(ImageReplica, settings, bool(gpus), workers, **actor)
