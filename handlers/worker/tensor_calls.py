"""Answers a request to a model that makes no pictures."""

from __future__ import annotations

import numpy as np

from ..core import sniff
from ..core.tensors import BYTES, Array, by_spec
from ..errors import BadRequest
from ..models.tensors import TensorModel
from ..wire.body import files_in, unwrap
from ..wire.dialects.detect import choose_writer
from ..wire.dialects.request import TensorRequest
from ..wire.dialects.tf_serving import JSON
from ..wire.messages import Reply, Request, Usage, json_reply


def answer(model: TensorModel, request: Request, call: TensorRequest | None, usage: Usage) -> Reply:
    """Without a call, the request should hold one photo."""
    own = call.writers if call else {JSON: lambda outputs: json_reply(model.predictions(outputs))}
    write = choose_writer(own, request.headers.get("accept", ""))
    with usage.timing("inference"):
        if not call:
            outputs = model.run_photo(_file_in(request, model))
        elif (files := _photos_in(call, model)) is None:
            outputs = model.run(call.tensors, call.loose)
        else:
            parts = [model.run_photo(file) for file in files_in(files)]
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            outputs = model.ranking(outputs) if model.ranking else outputs
    with usage.timing("encode"):
        reply = write(outputs)
    reply.headers["X-Pixserve-Runtime"] = model.backend.label
    return reply


def _photos_in(call: TensorRequest, model: TensorModel) -> Array | None:
    """Bytes for an input of pixels are image files, as in OpenVINO Model Server."""
    if not model.image:
        return None
    array = by_spec(call.tensors, model.backend.inputs)[model.image.spec.name]
    return array if array.dtype == BYTES else None


def _file_in(request: Request, model: TensorModel) -> bytes | bytearray:
    if model.image:
        return unwrap(request.fields)[0]
    if model.takes_files and request.payload:
        return request.payload
    raise BadRequest(
        f"The model expected {' and '.join(map(str, model.backend.inputs))}, but the body is "
        f"{sniff.describe(bytes(request.payload[:4096]))}. Send JSON with `instances`, CSV or npy."
    )
