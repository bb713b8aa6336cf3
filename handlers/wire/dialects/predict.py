"""TensorProto and PredictRequest, serialized or as JSON."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...errors import BadRequest, TooLarge, summarise
from ...tensors.conform import cast
from ...tensors.port import BYTES, UNNAMED, Array, Port, Tensors, bytes_array
from ...values import quoted
from ..messages import Reply, json_reply
from .call import MOST_WRITTEN_VALUES, Call, check_count, checked_shape, chosen, from_buffer, shaped
from .datatypes import BY_TENSORFLOW_NUMBER, DATATYPES
from .predict_schema import message_class
from .tf_serving import JSON, check_signature

BINARY = ("application/octet-stream", "application/x-protobuf", "application/protobuf")
FIRST_BYTES = (b"\x08", b"\x0a", b"\x12")
"""The tags of a TensorProto's dtype, and of a PredictRequest's model_spec and inputs."""
LARGEST_BODY = 2**25
"""Two bytes of protobuf can become an object of fifty, so this bounds the parser's memory."""


def is_json(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    inputs = content.get("inputs")
    tensors = inputs.values() if isinstance(inputs, dict) else [content]
    return any(isinstance(tensor, dict) and "dtype" in tensor for tensor in tensors)


def read_json(content: dict[str, Any], model: str) -> Call:
    request = message_class("PredictRequest")()
    from google.protobuf import json_format

    try:
        target = request if "inputs" in content else request.inputs[UNNAMED]
        json_format.ParseDict(content, target, ignore_unknown_fields=True)
    except Exception as error:  # it lets built-in errors through as well as its own
        raise BadRequest(
            f"The JSON is no valid TensorProto ({summarise(error, 150)}). Make it with "
            "`json_format.MessageToJson`."
        ) from None
    return _call(request, model, (JSON, *BINARY))


def read_binary(body: bytes, model: str) -> Call | None:
    """None if it is not protobuf."""
    request = message_class("PredictRequest")()
    from google.protobuf.message import DecodeError

    if len(body) > LARGEST_BODY:
        raise TooLarge(f"The protobuf has over {LARGEST_BODY:,} bytes. Send npy, or fewer values.")
    try:
        (request.inputs[UNNAMED] if body[0] == 8 else request).ParseFromString(body)
    except DecodeError:
        return None
    return _call(request, model, (*BINARY, JSON)) if request.inputs else None


def _call(request: Any, model: str, media_types: tuple[str, ...]) -> Call:
    check_signature(request.model_spec.signature_name)
    check_count(max(len(request.inputs), len(request.output_filter)))
    # One value may stand for a whole tensor, so a small request could fill the memory.
    most_filled = MOST_WRITTEN_VALUES // max(1, len(request.inputs))
    tensors = {
        name: _array(request.inputs[name], name, most_filled) for name in sorted(request.inputs)
    }
    write = partial(_write, model, list(request.output_filter))
    return Call(tensors, {kind: partial(write, kind) for kind in media_types})


def _array(tensor: Any, name: str, most_filled: int) -> Array:
    name = name or "tensor"
    if (dtype := BY_TENSORFLOW_NUMBER.get(tensor.dtype)) is None:
        known = ", ".join(datatype.tensorflow for datatype in DATATYPES.values())
        raise BadRequest(f"The dtype of {quoted(name)} is missing or unknown. Choose from {known}.")
    shape = checked_shape([side.size for side in tensor.tensor_shape.dim[:100]], name)
    if tensor.tensor_content and dtype != BYTES:
        return from_buffer(tensor.tensor_content, dtype, shape, name)
    given = getattr(tensor, DATATYPES[dtype].field)
    if len(given) > MOST_WRITTEN_VALUES:
        raise TooLarge(
            f"{quoted(name)} lists over {MOST_WRITTEN_VALUES:,} values. Use tensor_content."
        )
    if dtype == BYTES:
        return shaped(bytes_array(given), shape, name)
    if dtype == np.float16:  # their bits
        values = np.fromiter(given, np.int64).astype(np.uint16).view(dtype)
    elif DATATYPES[dtype].field == "int_val":
        values = cast(np.fromiter(given, np.int32), Port(name, dtype, shape))
    else:
        values = np.fromiter(given, dtype)
    if len(values) == 1 and np.prod(shape) <= most_filled:
        return np.full(shape, values[0])
    return shaped(values, shape, name)


def _write(model: str, wanted: list[str], media_type: str, outputs: Tensors) -> Reply:
    from google.protobuf import json_format

    response = message_class("PredictResponse")(model_spec={"name": model})
    for name, array in chosen(outputs, wanted).items():
        tensor, datatype = response.outputs[name], DATATYPES[array.dtype]
        tensor.dtype = datatype.number
        for side in array.shape:
            tensor.tensor_shape.dim.add(size=side)
        values = array.ravel().view(np.uint16) if array.dtype == np.float16 else array.ravel()
        getattr(tensor, datatype.field).extend(values.tolist())
    if media_type == JSON:
        return json_reply(json_format.MessageToDict(response))
    return Reply(response.SerializeToString(), media_type)
