"""What a predictor talks to, here or on AWS, and the errors that come back from it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from ..handlers.core.failures import ERRORS_BY_NAME
from ..handlers.errors import BadRequest, InferenceError, ModelUnavailable, PixserveError, TooLarge
from .hosting import LARGEST_BODY

_KIND_NAMES = {"realtime": "a real-time", "serverless": "a serverless", "async": "an async"}
_LONGEST_QUOTE = 1000


class NoAnswer(ModelUnavailable):
    """SageMaker gave up waiting for the model."""


@dataclass(frozen=True)
class Invocation:
    body: bytes
    content_type: str
    accept: str
    attributes: str
    target_model: str | None


class Endpoint(Protocol):
    name: str

    @property
    def kind(self) -> str: ...
    def invoke(self, invocation: Invocation) -> bytes: ...
    def delete(self) -> None: ...


def admit_body(size: int, kind: str) -> None:
    if size > LARGEST_BODY[kind]:
        larger = "" if kind == "async" else ", or deploy with `--async`, which takes more"
        raise TooLarge(
            f"The request has {size:,} bytes, and {_KIND_NAMES[kind]} endpoint takes "
            f"{LARGEST_BODY[kind]:,}, so it was not sent. Pass `max_side` to shrink the image "
            f"first, or pass a JPEG file's path or bytes{larger}."
        )


def error_from(status: int | None, text: str) -> PixserveError:
    """The error that the model raised. SageMaker may have wrapped its JSON in a sentence."""
    for start in re.finditer(r'\{\s*"code"', text):
        with suppress(ValueError, KeyError, TypeError):
            reply = json.JSONDecoder().raw_decode(text, start.start())[0]
            return ERRORS_BY_NAME[reply["type"]](reply["message"])
    said = text.strip()[:_LONGEST_QUOTE]
    if status is None and (stated := re.search(r"error \((\d+)\)", text)):
        status = int(stated[1])
    if not status:
        return NoAnswer(
            f"The model did not answer: {said} Pass a smaller `max_side`, or deploy with "
            "`--async`. If it never answers, `pixserve logs` finds the cause."
        )
    kind = BadRequest if status < 500 else InferenceError if status == 500 else ModelUnavailable
    return kind(f"The endpoint answered {status}: {said}")
