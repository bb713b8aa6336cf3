"""A request and a reply, free of any server's types."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import PixserveError
from ..images.encode import MEDIA_TYPES, encode
from ..images.picture import Picture
from .options import Options


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, object]
    """A form's fields, or `{"body": ...}`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """With lower-case names."""
    model: str = "model"

    @property
    def payload(self) -> bytes | bytearray:
        """The body, or a form's only field. Empty for a form of several."""
        parts = [value for name, value in self.fields.items() if name != "model_name"]
        body = self.fields.get("body", parts[0] if len(parts) == 1 else b"")
        if isinstance(body, bytes | bytearray):
            return body
        # Unless told not to, TorchServe has parsed text and JSON already.
        was_json = self.headers.get("content-type", "").startswith("application/json")
        return (body if isinstance(body, str) and not was_json else json.dumps(body)).encode(
            "utf-8", "replace"
        )


@dataclass
class Usage:
    """What answering one request took."""

    milliseconds: dict[str, float] = field(default_factory=dict)
    input_pixels: int = 0
    output_pixels: int = 0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            spent = 1000 * (time.perf_counter() - started)
            self.milliseconds[stage] = self.milliseconds.get(stage, 0) + spent


@dataclass
class Reply:
    body: bytes
    content_type: str
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    error: PixserveError | None = None
    usage: Usage = field(default_factory=Usage)

    def having_used(self, usage: Usage) -> Reply:
        timings = (f"{stage};dur={spent:.1f}" for stage, spent in usage.milliseconds.items())
        self.headers["Server-Timing"], self.usage = ", ".join(timings), usage
        return self

    def for_tensor_clients(self) -> Reply:
        """Those of TF Serving and Open Inference look for an error's message under `error`."""
        if self.error:
            self.body = json.dumps(self.error.as_json() | {"error": str(self.error)}).encode()
        return self


def note_headers(picture: Picture) -> dict[str, str]:
    return {f"X-Pixserve-{name}": text for name, text in picture.notes.items()}


def image_reply(picture: Picture, options: Options, threads: int) -> Reply:
    headers = note_headers(picture)
    if options.format != "json":
        body = encode(picture, options.format, options.quality, threads)
        return Reply(body, MEDIA_TYPES[options.format], headers=headers)
    envelope = {
        "content_type": MEDIA_TYPES["png"],
        "width": picture.width,
        "height": picture.height,
        "image": base64.b64encode(encode(picture, "png", None, threads)).decode(),
    }
    return Reply(json.dumps(envelope).encode(), "application/json", headers=headers)


def json_reply(content: object) -> Reply:
    return Reply(json.dumps(content, separators=(",", ":")).encode(), "application/json")


def error_reply(error: PixserveError) -> Reply:
    body = json.dumps(error.as_json()).encode()
    return Reply(body, "application/json", error.status, error=error)
