"""Reads what a model takes beside the photo: parameters, masks, further pictures and tensors."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..blobs import sniff
from ..core.limits import Limits
from ..core.model import Field, Kind, Options, Signature, Values
from ..core.settings import Settings
from ..core.tensors import BYTES, UNNAMED, Array
from ..core.traits import Traits
from ..core.values import nearest, quoted
from ..errors import BadRequest, FileError, InferenceError, PixserveError
from ..images.decode import SUFFIXES
from ..images.encode import encode
from ..images.picture import Picture
from ..images.reading import read_file, read_picture
from ..samples import COFFEE, PORTRAIT
from .body import decoded, unwrap
from .dialects import json_arrays, plain
from .options import BACKGROUND, Names, with_background

_PICTURES = (Kind.PICTURE, Kind.MASK)
SCENE = Field(BACKGROUND, Kind.PICTURE, required=False)
"""Any model's call may bring it, unless the model has an input of that name."""


def read_inputs(signature: Signature, given: Mapping[str, object], limits: Limits) -> Values:
    """From a request, in which text is never a path."""
    further = {SCENE.name: SCENE} | signature.further
    sent = {name: value for name, value in given.items() if not _is_blank(value)}
    for name, value in sent.items():
        is_array = isinstance(value, np.ndarray) and value.dtype != BYTES
        if further[name].kind in _PICTURES and not is_array:
            with _naming(further[name]):
                value = value.ravel().tolist() if isinstance(value, np.ndarray) else value
                sent[name] = unwrap({"file": value})[0]
        elif further[name].kind is Kind.TENSOR and isinstance(value, str):
            sent[name] = value.encode("utf-8", "replace")
    return _read_all(signature, sent, limits)


def read_keywords(
    signature: Signature, keywords: Mapping[str, object], limits: Limits
) -> tuple[Values, Options]:
    """From Python or `pixserve run`, where a picture may also be a path or a PIL image."""
    names = Names(signature.further)
    known, unknown = names.sort(keywords)
    if unknown:
        suggestion = nearest(unknown[0], names.all)
        if unknown[0] in {each.name for each in fields(Settings)}:
            suggestion = "It is a setting, which is given when the model is loaded."
        raise BadRequest(f"There is no input or option {quoted(unknown[0])}. {suggestion}")
    inputs = {k: v for k, v in known.items() if k in signature.further and v is not None}
    given = {k: v for k, v in known.items() if k not in signature.further}
    if isinstance(path := given.get(BACKGROUND), str) and path.lower().endswith(tuple(SUFFIXES)):
        given[BACKGROUND] = Path(path)
    options, scene = with_background(given)
    return _read_all(signature, inputs | scene, limits), options


def _read_all(signature: Signature, given: Mapping[str, object], limits: Limits) -> Values:
    for name, field in signature.further.items():
        if field.required and name not in given:
            raise BadRequest(f"The model also needs {name}, which is {_expected(field)}.")
    further = signature.further
    return {name: read_input(further.get(name, SCENE), v, limits) for name, v in given.items()}


def read_input(field: Field, value: Any, limits: Limits) -> Any:
    if field.is_one_hot and _is_a_vector(value):
        field = replace(field, kind=Kind.TENSOR, parameter=None)
    if field.parameter:
        is_one = isinstance(value, np.ndarray | np.generic) and value.size == 1
        value = value.item() if is_one else value
        try:
            return field.parameter.parse(value)
        except ValueError:
            shown = value
            if isinstance(value, bytes | bytearray) and sniff.image_format(bytes(value[:4096])):
                shown = "an image"
            raise BadRequest(
                f"The input {field.name} is {quoted(shown)}, but must be {_expected(field)}."
            ) from None
    with _naming(field):
        if field.kind is Kind.TENSOR:
            return _tensor(value, field.name, limits)
        # It is never enlarged by the model, so only the limits on an input apply.
        picture = read_picture(value, replace(limits, traits=Traits("0..1"), pace=None))
    if picture.frames > 1:
        raise BadRequest(
            f"The input {field.name} has {picture.frames:,} frames or pages, but must be one still "
            "picture. Send one of them."
        )
    if field.fill == "transparent" and picture.alpha is None:
        raise BadRequest(f"The input {field.name} is opaque, but must be {_expected(field)}.")
    return picture


def describe_inputs(signature: Signature) -> dict[str, dict[str, Any]]:
    """A JSON Schema for each further input, with our own facts under keys that start with `x-`."""
    described = {}
    for name, field in signature.further.items():
        schema: dict[str, Any] = {"type": "string", "format": "binary"}
        if field.parameter:
            schema = field.parameter.schema()
        elif field.kind is Kind.TENSOR:
            schema = {"type": "array", "x-shape": field.spec and field.spec.shape}
        facts = {"x-kind": field.kind.value, "x-required": field.required}
        facts |= {"x-fill": field.fill} if field.kind is Kind.MASK else {}
        facts |= {"x-for-stills": True} if field.is_for_stills else {}
        text = _expected(field)
        described[name] = schema | facts | {"description": text[0].upper() + text[1:]}
    return described


def sample_request(described: Mapping[str, Mapping[str, Any]], draws: bool = False) -> bytes:
    """A body that a model with these inputs must answer. It is a PNG if that is enough."""
    body: dict[str, object] = {}
    for name, schema in described.items():
        if not schema["x-required"]:
            continue
        if schema["x-kind"] == Kind.PARAMETER.value:
            body[name] = schema["examples"][0]
        elif schema["x-kind"] == Kind.TENSOR.value:
            body[name] = np.zeros([side or 1 for side in schema["x-shape"] or ()], int).tolist()
        else:
            file = _sample_mask() if schema["x-kind"] == Kind.MASK.value else COFFEE.read_bytes()
            body[name] = base64.b64encode(file).decode()
    if draws:
        return json.dumps(body).encode()
    if not body:
        return PORTRAIT.read_bytes()
    return json.dumps({"_": base64.b64encode(PORTRAIT.read_bytes()).decode()} | body).encode()


def _sample_mask() -> bytes:
    """It marks a part of the photo in every convention."""
    levels = np.pad(np.full((8, 8), 255, np.uint8), 12)
    return encode(Picture(np.dstack([levels] * 3), levels), "png")


def _expected(field: Field) -> str:
    if field.parameter:
        example = json.dumps(field.parameter.example).strip('"')
        return f"{field.parameter.expected}, as in {field.name}={example}"
    if field.kind is Kind.TENSOR:
        spec = f" ({field.spec})" if field.spec else ""
        return f"a tensor{spec} in npy or as a JSON list, as in `-F {field.name}=@values.npy`"
    what = "a picture"
    if field.kind is Kind.MASK:
        what += f" that is {field.fill} where it marks the photo"
    return f"{what}, as in `-F {field.name}=@{field.kind.value}.png`"


@contextmanager
def _naming(field: Field) -> Iterator[None]:
    try:
        yield
    except PixserveError as error:
        kind = BadRequest if isinstance(error, InferenceError) else type(error)
        expected = "" if kind is FileError else f" must be {_expected(field)}"
        raise kind(f"The input {field.name}{expected or ' is unreadable'}. {error}") from None


def _tensor(value: Any, name: str, limits: Limits) -> Array:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".npy")):
        value = read_file(value, limits)
    if isinstance(value, str | bytes | bytearray):
        content = bytes(decoded(value.encode() if isinstance(value, str) else value))
        if sniff.image_format(content[:4096]) == "npy" and (found := plain.read_npy(content)):
            return found.tensors[UNNAMED]
        json_arrays.check_size(content)
        value = json_arrays.parse(content)
    return value if isinstance(value, np.ndarray) else json_arrays.to_array(value, name)


def _is_a_vector(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray):
        start = value[:8].encode("utf-8", "replace") if isinstance(value, str) else value[:8]
        return start.lstrip().startswith((b"[", b"\x93NUMPY"))
    return value.size > 1 if isinstance(value, np.ndarray) else isinstance(value, list | tuple)


def _is_blank(value: object) -> bool:
    """As an empty box of a form is."""
    return value is None or (isinstance(value, str | bytes | bytearray) and not value)
