"""Finds the one image in a request, however it was wrapped."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import unquote_to_bytes

from ..blobs import sniff
from ..core.tensors import Array
from ..core.values import quoted
from ..errors import BadRequest
from .options import Names

Blob = bytes | bytearray

MOST_IMAGES = 64
"""In one tensor."""

_JSON_REPLY = {"content_type", "width", "height"}
"""Our own JSON reply may be sent on as a request, and these keys of it are no mistake."""
_DEEPEST = 4
_MOST_FIELDS = 100
_LARGEST_JSON_STRUCTURE = 100_000
_HOW = (
    "Send the image as the body (`curl -T photo.jpg URL`), as a form field, or as base64 in JSON."
)
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_FORM_FIELD = re.compile(rb"[\w.\[\]%-]{1,64}=[^=\s]")


def unwrap(
    fields: Mapping[str, object], inputs: Collection[str] = ()
) -> tuple[Blob, dict[str, object]]:
    """The image's bytes, and the other fields that came beside it.

    `fields` is a form's fields, or `{"body": ...}` with bytes, text or parsed JSON. `inputs` are
    the names of the model's further inputs, which may be images too.
    """
    fields = _with_the_body_opened(fields)
    parts = {name: fields[name] for name in Names(inputs).sort(fields)[1]}

    blobs = []
    for key, value in parts.items():
        for name, blob in _blobs(value, key, _DEEPEST - 1):
            blobs.append((key, name, blob))
            if len(blobs) > _MOST_FIELDS:
                raise BadRequest(f"The request has over {_MOST_FIELDS} fields. {_HOW}")
    images = [found for found in blobs if sniff.image_format(bytes(found[2][:4096]))]
    images = images or [found for found in blobs if sniff.video_format(bytes(found[2][:4096]))]
    if len(images) > 1:
        names = ", ".join(quoted(name) for _, name, _ in images[:3])
        fix = f"Beside the photo, the model takes {', '.join(inputs)}" if inputs else None
        raise BadRequest(
            f"The request holds {len(images)} images ({names}). {fix or 'Send one a request'}."
        )
    if images:
        return images[0][2], _beside(fields, images[0][0])
    if any(not name.isprintable() or "\ufffd" in name for name in parts):
        raise BadRequest(
            "The body was labelled as a form, so the server took it apart. That is what curl's "
            "--data-binary does: add `-H 'Content-Type: image/jpeg'`, or use `curl -T photo.jpg`."
        )
    key, _, largest = max(blobs, key=lambda found: len(found[2]), default=("", "", b""))
    if not largest:
        raise BadRequest(f"The request holds no image. {_HOW}")
    if re.fullmatch(rb"(\w+://|[@~./]|\w:\\)[ -~]*|[ -~]+\.[A-Za-z]{3,4}", largest[:2000].strip()):
        raise BadRequest(
            f"The request holds a URL or a file's name, which the server never opens. {_HOW}"
        )
    return largest, _beside(fields, key)  # the decoder says what it really is


def without_an_image(fields: Mapping[str, object]) -> dict[str, object]:
    """The fields of a request to a model that takes no photo. Its body may be empty."""
    fields = _with_the_body_opened(fields)
    if isinstance(body := fields.get("body") or b"", str):
        body = body.encode("utf-8", "replace")
    if not isinstance(body, bytes | bytearray) or body.strip():
        raise BadRequest(
            "The model draws from a seed, and takes no file. Send no body, as in `curl -X POST "
            "'URL?seed=7'`, or a JSON object such as {\"seed\": 7}."
        )
    return _beside(fields, "body")


def _with_the_body_opened(fields: Mapping[str, object]) -> Mapping[str, object]:
    if "body" not in fields:
        return fields
    body = _opened(fields["body"])
    others = {name: value for name, value in fields.items() if name != "body"}
    return {**others, **body} if isinstance(body, Mapping) else {**others, "body": body}


def _beside(fields: Mapping[str, object], image_key: str) -> dict[str, object]:
    skipped = {image_key, *(_JSON_REPLY if fields.keys() >= _JSON_REPLY else ())}
    others = {key: value for key, value in fields.items() if key not in skipped}
    if isinstance(nested := others.get("parameters"), Mapping):  # as Hugging Face's clients send
        del others["parameters"]
        return {**nested, **others}
    return others


def files_in(tensor: Array) -> list[bytes]:
    """The image files in a tensor of bytes, each of which may be base64 or a data URL."""
    if not 1 <= tensor.size <= MOST_IMAGES:
        raise BadRequest(f"The request holds {tensor.size:,} images. Send 1 to {MOST_IMAGES}.")
    return [bytes(unwrap({"image": item})[0]) for item in tensor.flat]


def _opened(body: object) -> object:
    """Parses a body that is JSON or a form, whatever its content type said."""
    raw = body.encode("utf-8", "replace") if isinstance(body, str) else body
    if not isinstance(raw, bytes | bytearray) or sniff.media_format(bytes(raw[:4096])):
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
        yield name, decoded(value.encode("utf-8", "replace"))
    elif isinstance(value, bytes | bytearray):
        yield name, value if sniff.media_format(bytes(value[:4096])) else decoded(value)
    elif depth and isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _blobs(inner, str(key), depth - 1)
    elif depth and isinstance(value, list):
        for inner in value:
            yield from _blobs(inner, name, depth - 1)


def decoded(text: Blob) -> Blob:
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
            content = base64.b64decode(attempt + b"=" * (-len(attempt) % 4), validate=True)
        except binascii.Error:
            continue
        if url or sniff.media_format(content[:4096]):
            return content
    if url:
        raise BadRequest("The data URL is not valid base64. Encode the whole file again.")
    return text
