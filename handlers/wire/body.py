"""Finds the one image in a request, however it was wrapped."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote_to_bytes

from ..core import sniff
from ..core.tensors import Array
from ..core.values import key_name, quoted
from ..errors import BadRequest
from .options import OPTION_NAMES

Blob = bytes | bytearray

MOST_IMAGES = 64
"""In one tensor."""

_DEEPEST = 4
_MOST_FIELDS = 100
_LARGEST_JSON_STRUCTURE = 100_000
_HOW = (
    "Send the image as the body (`curl -T photo.jpg URL`), as a form field, or as base64 in JSON."
)
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_FORM_FIELD = re.compile(rb"[\w.\[\]%-]{1,64}=[^=\s]")


def unwrap(fields: Mapping[str, object]) -> tuple[Blob, dict[str, object]]:
    """The image's bytes, and the options that came beside it.

    `fields` is a form's fields, or `{"body": ...}` with bytes, text or parsed JSON.
    """
    if "body" in fields:
        body = _opened(fields["body"])
        others = {name: value for name, value in fields.items() if name != "body"}
        fields = {**others, **body} if isinstance(body, Mapping) else {**others, "body": body}
    options = {key_name(k): v for k, v in fields.items() if key_name(k) in OPTION_NAMES}
    ignored = {*OPTION_NAMES, "model_name"}
    parts = {name: value for name, value in fields.items() if key_name(name) not in ignored}

    blobs = []
    for name, blob in _blobs(parts, "body", _DEEPEST):
        blobs.append((name, blob))
        if len(blobs) > _MOST_FIELDS:
            raise BadRequest(f"The request has over {_MOST_FIELDS} fields. {_HOW}")
    images = [(name, blob) for name, blob in blobs if sniff.image_format(bytes(blob[:4096]))]
    if len(images) > 1:
        names = ", ".join(quoted(name) for name, _ in images[:3])
        raise BadRequest(f"The request holds {len(images)} images ({names}). Send one a request.")
    if images:
        return images[0][1], options
    if any(not name.isprintable() or "\ufffd" in name for name in parts):
        raise BadRequest(
            "The body was labelled as a form, so the server took it apart. That is what curl's "
            "--data-binary does: add `-H 'Content-Type: image/jpeg'`, or use `curl -T photo.jpg`."
        )
    largest = max((blob for _, blob in blobs), key=len, default=b"")
    if not largest:
        raise BadRequest(f"The request holds no image. {_HOW}")
    if re.fullmatch(rb"(\w+://|[@~./]|\w:\\)[ -~]*|[ -~]+\.[A-Za-z]{3,4}", largest[:2000].strip()):
        raise BadRequest(
            f"The request holds a URL or a file's name, which the server never opens. {_HOW}"
        )
    return largest, options  # the decoder says what it really is


def files_in(tensor: Array) -> list[bytes]:
    """The image files in a tensor of bytes, each of which may be base64 or a data URL."""
    if not 1 <= tensor.size <= MOST_IMAGES:
        raise BadRequest(f"The request holds {tensor.size:,} images. Send 1 to {MOST_IMAGES}.")
    return [bytes(unwrap({"image": item})[0]) for item in tensor.flat]


def _opened(body: object) -> object:
    """Parses a body that is JSON or a form, whatever its content type said."""
    raw = body.encode("utf-8", "replace") if isinstance(body, str) else body
    if not isinstance(raw, bytes | bytearray) or sniff.image_format(bytes(raw[:4096])):
        return body
    if raw[:200].decode(json.detect_encoding(raw), "replace").lstrip().startswith(("{", "[", '"')):
        if sum(map(raw.count, (b",", b"[", b"{"))) > _LARGEST_JSON_STRUCTURE:
            raise BadRequest(f"The JSON has over {_LARGEST_JSON_STRUCTURE:,} values. {_HOW}")
        try:
            return json.loads(raw, strict=False)
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise BadRequest(f"The body is not valid JSON: {reason}. {_HOW}") from None
    if _FORM_FIELD.match(raw):
        pairs = (pair.partition(b"=") for pair in bytes(raw).split(b"&", _MOST_FIELDS))
        return {name.decode("latin-1"): unquote_to_bytes(value) for name, _, value in pairs}
    return body


def _blobs(value: object, name: str, depth: int) -> Iterator[tuple[str, Blob]]:
    if isinstance(value, str):
        yield name, _decoded(value.encode("utf-8", "replace"))
    elif isinstance(value, bytes | bytearray):
        yield name, value if sniff.image_format(bytes(value[:4096])) else _decoded(value)
    elif depth and isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _blobs(inner, str(key), depth - 1)
    elif depth and isinstance(value, list):
        for inner in value:
            yield from _blobs(inner, name, depth - 1)


def _decoded(text: Blob) -> Blob:
    """What base64 or a data URL stands for. Anything else comes back as it is."""
    text = text.removeprefix(b"\xef\xbb\xbf")
    url = _DATA_URL.match(text)
    if url and not url[1]:
        return unquote_to_bytes(bytes(text[url.end() :]))
    # A form decoder turns "+" into a space, and encoders wrap lines or drop the padding.
    digits = bytes(text[url.end() if url else 0 :]).strip(b"\r\n\t")
    digits = digits.translate(bytes.maketrans(b"-_ ", b"+/+"), b"\r\n\t").rstrip(b"=")
    for attempt in (digits, bytes(text[url.end() if url else 0 :]).translate(None, b" \r\n\t=")):
        try:
            decoded = base64.b64decode(attempt + b"=" * (-len(attempt) % 4), validate=True)
        except binascii.Error:
            continue
        if url or sniff.image_format(decoded[:4096]):
            return decoded
    if url:
        raise BadRequest("The data URL is not valid base64. Encode the whole file again.")
    return text
