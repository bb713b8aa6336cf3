"""Tells a request's dialect, from its route and its bytes, and the reply's from Accept."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...blobs import sniff
from ...core.tensors import BYTES, TensorSpec
from ...core.values import quoted
from ...errors import BadRequest, NotAcceptable
from ..headers import ROUTE
from ..messages import Request
from ..options import accept_rank
from . import json_arrays, open_inference, plain, predict, tf_serving
from .request import TensorRequest, Writer

_ENVELOPE_KEY = re.compile(rb'"(instances|inputs|dtype)"\s*:')
_NUMBER = re.compile(rb"\"?[-+]?\.?\d[-+.\deE\"]*\s*([,;\t\r\n]|$)")


def read_tensors(request: Request, inputs: Sequence[TensorSpec] | None) -> TensorRequest | None:
    """None if it should hold a file instead. `inputs` is None for a model of pictures."""
    body, headers = request.payload, request.headers
    if not body:
        return None
    if length := headers.get(open_inference.HEADER_LENGTH.lower()):
        return open_inference.read_binary(bytes(body), length, request.model)
    if kind := sniff.image_format(bytes(body[:4096])):
        return plain.read_npy(bytes(body)) if kind == "npy" and inputs else None
    body = bytes(body)
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if body[:1] in predict.FIRST_BYTES and re.search(rb"[\0-\x08\x0e-\x1f]", body[:512]):
        if call := predict.read_binary(body, request.model):
            return call
        if inputs:
            raise BadRequest("The body is no whole PredictRequest with inputs. Serialize it again.")
    text, encoding = body, json.detect_encoding(body)
    with suppress(UnicodeError):  # a model that takes bytes may be sent any
        text = body if encoding == "utf-8" else body.decode(encoding).encode()
    start = text[:256].lstrip()
    if media_type in plain.LINES and start[:1] not in (b"{", b"["):
        json_arrays.check_size(text)
        return plain.read_lines(text, media_type)
    if start[:1] in (b"{", b"[") or (inputs and media_type == tf_serving.JSON):
        is_lines = media_type in plain.LINES
        if inputs or is_lines or headers.get(ROUTE) == "oip" or _ENVELOPE_KEY.search(text):
            return _read_json(text, media_type, request, inputs)
    elif inputs:
        takes_text = inputs[0].dtype == BYTES
        if media_type == plain.CSV or (_NUMBER.match(start) and not takes_text):
            return plain.read_csv(text, takes_text)
    return None


def choose_writer(own: Mapping[str, Writer], accept: str) -> Writer:
    writers = {**own, **{kind: write for kind, write in plain.WRITERS.items() if kind not in own}}
    # Only the weight counts: many clients list JSON beside */* out of habit.
    best = max(writers, key=lambda kind: accept_rank(accept, kind)[0])
    if accept_rank(accept, best)[0] <= 0:
        raise NotAcceptable(
            f"Accept is {quoted(accept)}, but this answer is tensors. "
            f"Accept one of {', '.join(list(writers)[:5])}."
        )
    return writers[best]


def _read_json(
    text: bytes, media_type: str, request: Request, inputs: Sequence[TensorSpec] | None
) -> TensorRequest | None:
    json_arrays.check_size(text)
    try:
        content: Any = json_arrays.parse(text)
    except BadRequest:
        if not re.search(rb"[\]}]\s*[\r\n]\s*[\[{]", text):
            raise
        return plain.read_lines(text, media_type)
    if request.headers.get(ROUTE) == "oip" or open_inference.is_call(content):
        return open_inference.read(content, request.model)
    if predict.is_json(content):
        return predict.read_json(content, request.model)
    if isinstance(content, dict) and {"instances", "inputs"} & content.keys():
        if not inputs and isinstance(content.get("inputs"), str):
            return None  # Hugging Face's way to send a photo
        tf_serving.check_signature(content.get("signature_name"))
        return tf_serving.read(content)
    if media_type in plain.LINES:
        return plain.read_lines(json.dumps(content).encode(), media_type)
    if not inputs or _holds_a_file(content, inputs):
        return None
    if isinstance(content, list):
        return TensorRequest(
            tf_serving.from_rows(content), {tf_serving.JSON: tf_serving.write_rows}, loose=True
        )
    return TensorRequest(
        tf_serving.from_columns(content), {tf_serving.JSON: tf_serving.write_columns}, loose=True
    )


def _holds_a_file(content: object, inputs: Sequence[TensorSpec]) -> bool:
    """Text for a model of numbers can only be a photo in base64."""
    if any(spec.dtype == BYTES for spec in inputs):
        return False
    values = content.values() if isinstance(content, dict) else [content]
    return any(isinstance(value, str | dict) for value in values)
