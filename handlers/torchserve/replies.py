"""Hands replies and their metrics to TorchServe, in the forms that cannot kill a worker."""

from __future__ import annotations

import json
import logging
from http import HTTPStatus
from typing import Any

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.metrics.dimension import Dimension

from ..wire.headers import ACCOUNT
from ..wire.messages import Reply, Request
from . import frontend

logger = logging.getLogger("pixserve")

_SEND_APART_BYTES = 2**20


def deliver(context: Any, requests: list[Request], replies: list[Reply]) -> list[bytes]:
    """TorchServe reads the batch's statuses and headers from the context."""
    context.request_processor = [request.context for request in requests]
    context.request_ids, bodies = {index: each.id for index, each in enumerate(requests)}, []
    for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        context.set_response_status(reply.status, HTTPStatus(reply.status).phrase, index)
        headers = reply.http_headers()
        context.set_response_content_type(index, headers.pop("Content-Type"))
        if frontend.has_our_launcher():
            headers[ACCOUNT] = json.dumps(reply.account())  # the gateway logs and counts it
        else:
            _count(context, index, reply)
            _log(reply)
        for name, value in headers.items():
            context.set_response_header(index, name, value)
        # The frontend takes quadratic time over a batch of large replies. gRPC, which sends no
        # Host header, cannot take a reply in two parts.
        if len(replies) > 1 and len(reply.body) > _SEND_APART_BYTES and "host" in request.headers:
            only = {index: context.request_ids[index]}
            send_intermediate_predict_response({index: reply.body}, only, "OK", 200, context)
            bodies.append(b"")
        else:
            bodies.append(reply.body)
    return bodies


def _count(context: Any, index: int, reply: Reply) -> None:
    """Counters only: TorchServe makes one of any metric that its metrics.yaml does not list."""
    usage = reply.usage

    def add(name: str, value: float, unit: str = "count", **labels: str) -> None:
        dimensions = [Dimension(*label) for label in labels.items()]
        context.metrics.add_metric(f"Pixserve{name}", value, unit, index, dimensions)

    for stage, spent in usage.milliseconds.items():
        add("StageTime", round(spent, 3), "ms", Stage=stage)
    if reply.error:
        add("Errors", 1, Type=type(reply.error).__name__)
        return
    add("Images", 1)
    add("InputPixels", usage.input_pixels)
    add("OutputPixels", usage.output_pixels)


def _log(reply: Reply) -> None:
    if reply.error:
        logger.info("%d %s", reply.status, reply.error)
        return
    usage = reply.usage
    size = f"{usage.input_pixels / 1e6:.2f} MP to " if usage.input_pixels else ""
    logger.info("200 %s%s in %.0f ms", size, reply.content_type, sum(usage.milliseconds.values()))
