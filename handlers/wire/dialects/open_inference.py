"""The Open Inference (KServe v2) infer call, with Triton's binary tensor extension."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...core.tensors import BYTES, Array, Tensors, TensorSpec, bytes_array, cast
from ...core.values import quoted
from ...errors import BadRequest
from ..messages import Reply, json_reply
from . import json_arrays
from .datatypes import BY_OPEN_INFERENCE_NAME, DATATYPES
from .request import (
    MOST_WRITTEN_VALUES,
    TensorRequest,
    check_count,
    checked_shape,
    chosen,
    from_buffer,
    shaped,
)

HEADER_LENGTH = "Inference-Header-Content-Length"
_FORM = 'Send {"inputs": [{"name": …, "shape": […], "datatype": …, "data": […]}]}.'


def is_call(content: object) -> bool:
    inputs = content.get("inputs") if isinstance(content, dict) else None
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    return isinstance(first, dict) and not json_arrays.is_b64(first)


def read_binary(body: bytes, length: str, model: str) -> TensorRequest:
    if not (length.isascii() and length.isdecimal() and len(length) < 12) or int(length) > len(
        body
    ):
        raise BadRequest(
            f"{HEADER_LENGTH} is {quoted(length)}, and the body has {len(body):,} bytes. "
            "Give the length of the JSON that opens it."
        )
    json_arrays.check_size(head := body[: int(length)])
    return read(json_arrays.parse(head), model, body[int(length) :])


def read(content: Any, model: str, binary: bytes = b"") -> TensorRequest:
    if not isinstance(content, dict) or not content.get("inputs"):
        raise BadRequest(f"The request has no inputs. {_FORM}")
    tensors, rest = {}, io.BytesIO(binary)
    for name, entry in _named(content["inputs"], "input").items():
        datatype = entry.get("datatype")
        if (dtype := BY_OPEN_INFERENCE_NAME.get(str(datatype))) is None:
            raise BadRequest(
                f"The datatype of {quoted(name)} is {quoted(datatype)}. "
                f"Choose from {', '.join(BY_OPEN_INFERENCE_NAME)}."
            )
        shape = checked_shape(entry.get("shape"), name)
        size = _parameters(entry).get("binary_data_size")
        if type(size) is int and 0 <= size <= len(binary):
            part = rest.read(size)
            array = (
                _strings(part, name) if dtype == BYTES else from_buffer(part, dtype, shape, name)
            )
        elif "data" in entry:
            array = json_arrays.to_array(entry["data"], name)
            if array.ndim > 1 and array.shape != shape:
                raise BadRequest(
                    f"{quoted(name)} has the shape {list(shape)}, but its data is nested as "
                    f"{list(array.shape)}. Make them agree, or send it flat."
                )
            array = cast(array, TensorSpec(name, dtype, shape))
        else:
            raise BadRequest(f"{quoted(name)} has no data, or less than it says. {_FORM}")
        tensors[name] = shaped(array, shape, name)
    if rest.read(1):
        raise BadRequest("The body has bytes after its last tensor. Check each binary_data_size.")
    as_binary = bool(_parameters(content).get("binary_data_output"))
    wanted = {
        name: bool(_parameters(entry).get("binary_data", as_binary))
        for name, entry in _named(content.get("outputs") or [], "output").items()
    }
    head = {"model_name": model} | (
        {"id": content["id"]} if isinstance(content.get("id"), str) else {}
    )
    write = partial(_write, head, wanted, as_binary)
    writers = {"application/json": write, "application/octet-stream": write}
    return TensorRequest(tensors, writers, _parameters(content))


def metadata(model: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Reply:
    def entry(spec: TensorSpec) -> dict[str, Any]:
        sides = (None,) if spec.shape is None else spec.shape
        shape = [-1 if side is None else side for side in sides]
        return {"name": spec.name, "datatype": DATATYPES[spec.dtype].open_inference, "shape": shape}

    specs = {"inputs": list(map(entry, inputs)), "outputs": list(map(entry, outputs))}
    return json_reply({"name": model, "versions": ["1"], "platform": "pixserve", **specs})


def _named(entries: object, kind: str) -> dict[str, dict[str, Any]]:
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
    ):
        raise BadRequest(f"Each {kind} must be an object with a name. {_FORM}")
    check_count(len(entries))
    if len(named := {entry["name"]: entry for entry in entries}) < len(entries):
        raise BadRequest(f"Two {kind}s have the same name. Give each once.")
    return named


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    found = entry.get("parameters")
    return found if isinstance(found, dict) else {}


def _strings(content: bytes, name: str) -> Array:
    """Each comes after its length, in four bytes."""
    items, at = list[bytes](), 0
    while at < len(content) and len(items) < MOST_WRITTEN_VALUES:
        start = at + 4
        at = start + int.from_bytes(content[at:start], "little")
        items.append(content[start:at])
    if at != len(content):
        raise BadRequest(f"The lengths in {quoted(name)} do not add up to its size. Correct them.")
    return bytes_array(items)


def _write(
    head: dict[str, Any], wanted: dict[str, bool], as_binary: bool, outputs: Tensors
) -> Reply:
    entries, parts = [], []
    for name, array in chosen(outputs, list(wanted)).items():
        datatype = DATATYPES[array.dtype].open_inference
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if wanted.get(name, as_binary):
            if array.dtype == BYTES:
                parts.append(b"".join(len(i).to_bytes(4, "little") + i for i in array.flat))
            else:
                parts.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": len(parts[-1])}
        elif array.dtype != BYTES:
            entry["data"] = array.ravel().tolist()
        elif None in (texts := [json_arrays.as_text(item) for item in array.flat]):
            entry["data"] = [base64.b64encode(item).decode() for item in array.flat]
            entry["parameters"] = {"content_type": "base64"}
        else:
            entry["data"] = texts
        entries.append(entry)
    reply = json_reply(head | {"outputs": entries})
    if not parts:
        return reply
    headers = {HEADER_LENGTH: str(len(reply.body))}
    return Reply(b"".join([reply.body, *parts]), "application/octet-stream", headers=headers)
