"""Which kind of SageMaker endpoint this process serves, if any, and that kind's limits."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..errors import SettingsError
from .values import quoted

VARIABLE = "PIXSERVE_ENDPOINT"

# A notebook has SAGEMAKER_ variables too, but none of these.
SET_WHEN_SERVING = (
    "SAGEMAKER_BASE_DIR",
    "SAGEMAKER_BIND_TO_PORT",
    "SAGEMAKER_MULTI_MODEL",
    "SAGEMAKER_PROGRAM",
    "SAGEMAKER_SERVING_MODULE",
)
_USE_ASYNC = f"use an asynchronous endpoint, with {VARIABLE}=async in its environment"


@dataclass(frozen=True)
class EndpointLimits:
    reply_bytes: int
    seconds: int
    remedy: str
    """What lifts these limits, as the end of a sentence."""


ENDPOINTS = {
    "realtime": EndpointLimits(6_291_456, 60, _USE_ASYNC),
    "serverless": EndpointLimits(4_194_304, 60, _USE_ASYNC),
    "async": EndpointLimits(
        2**30, 3600, "raise the container's TS_MAX_RESPONSE_SIZE, or use a GPU"
    ),
}


def current_endpoint() -> EndpointLimits | None:
    kind = os.environ.get(VARIABLE, "").strip().lower()
    if not kind and os.environ.get("SAGEMAKER_BATCH") == "true":
        kind = "async"
    if not kind and is_serving_on_sagemaker():
        kind = "realtime"
    if kind and kind not in ENDPOINTS:
        raise SettingsError(f"{VARIABLE} is {quoted(kind)}. Use one of {', '.join(ENDPOINTS)}.")
    return ENDPOINTS.get(kind)


def is_serving_on_sagemaker() -> bool:
    return any(os.environ.get(name) for name in (VARIABLE, *SET_WHEN_SERVING))


def is_multi_model() -> bool:
    return os.environ.get("SAGEMAKER_MULTI_MODEL") == "true"
