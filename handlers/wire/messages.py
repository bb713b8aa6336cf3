"""A request and a reply, free of any server's types."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from ..core.model import Options, Signature, Ticket, Usage
from ..errors import OWN_CODE, PixserveError, SettingsError
from ..images.encode import MEDIA_TYPES, Encoding, encode_as
from ..images.picture import Picture
from .headers import cleaned

SHORT_BYTES = 2**22
"""Long work pauses for no request that is larger."""


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, object]
    """A form's fields, or `{"body": ...}`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """With lower-case names."""
    model: str = "model"
    ticket: Ticket | None = None
    """Set only if it came through the gateway."""
    id: str = ""
    context: Any = None
    """What hooks and scripts read its headers from, as TorchServe's `RequestProcessor`."""

    @property
    def size(self) -> int:
        return sum(len(part) for part in self.fields.values() if isinstance(part, Sized))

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
class Reply:
    body: bytes
    content_type: str
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    error: PixserveError | None = None
    usage: Usage = field(default_factory=Usage)

    def note(self, notes: Mapping[str, str]) -> Reply:
        for name, text in notes.items():
            self.headers[re.sub(r"[_.]", "-", f"X-Pixserve-{name}")] = str(text)[:1000]
        return self

    def http_headers(self) -> dict[str, str]:
        return cleaned({**self.headers, "Content-Type": self.content_type[:1000]})

    def account(self) -> dict[str, Any]:
        """Its usage and its error in plain types, for the gateway's log and metrics."""
        return {**vars(self.usage), "error": self.error and self.error.as_json()}


def image_reply(
    picture: Picture | Encoding,
    options: Options,
    threads: int,
    pause: Callable[[], None] = lambda: None,
) -> Reply:
    body, notes = encode_as(picture, options, threads, pause)
    if options.format != "json":
        return Reply(body, MEDIA_TYPES[options.format]).note(notes)
    envelope = {
        "content_type": MEDIA_TYPES["png"],
        "width": picture.width,
        "height": picture.height,
        "image": base64.b64encode(body).decode(),
    }
    return Reply(json.dumps(envelope).encode(), "application/json").note(notes)


def json_reply(content: object) -> Reply:
    return Reply(json.dumps(content, separators=(",", ":")).encode(), "application/json")


def error_reply(error: PixserveError) -> Reply:
    body = json.dumps(error.as_json()).encode()
    return Reply(body, "application/json", error.status, error=error)


def file_content(result: Picture | Encoding | bytes | dict[str, Any], options: Options) -> bytes:
    """What `pixserve run` writes for one result: an image file or, from a classifier, JSON."""
    if isinstance(result, Picture | Encoding):
        return encode_as(result, options)[0]
    return result if isinstance(result, bytes) else json.dumps(result).encode() + b"\n"


def notes_of(result: Picture | Encoding | bytes | dict[str, Any]) -> Mapping[str, str]:
    return result.notes if isinstance(result, Picture | Encoding) else {}


def check_file_format(format: str, signature: Signature) -> None:
    if not signature.gives_tensors and format == "json":
        raise SettingsError("This model makes pictures, not JSON. Write png, jpeg, webp or npy.")
    if signature.gives_tensors and format != "json":
        raise SettingsError(
            f"This model makes no pictures. Write a .json, or add `--format json`. {OWN_CODE}"
        )
