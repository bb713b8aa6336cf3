"""TensorProto and PredictRequest, serialized or as JSON."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from ...core.tensors import BYTES, UNNAMED, Array, Tensors, TensorSpec, bytes_array, cast
from ...core.values import quoted
from ...errors import BadRequest, TooLarge, UnsupportedMedia, summarise
from ..messages import Reply, json_reply
from .datatypes import BY_TENSORFLOW_NUMBER, DATATYPES
from .request import (
    MOST_WRITTEN_VALUES,
    TensorRequest,
    check_count,
    checked_shape,
    chosen,
    from_buffer,
    shaped,
)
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


def read_json(content: dict[str, Any], model: str) -> TensorRequest:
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


def read_binary(body: bytes, model: str) -> TensorRequest | None:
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


def _call(request: Any, model: str, media_types: tuple[str, ...]) -> TensorRequest:
    check_signature(request.model_spec.signature_name)
    check_count(max(len(request.inputs), len(request.output_filter)))
    # One value may stand for a whole tensor, so a small request could fill the memory.
    most_filled = MOST_WRITTEN_VALUES // max(1, len(request.inputs))
    tensors = {
        name: _array(request.inputs[name], name, most_filled) for name in sorted(request.inputs)
    }
    write = partial(_write, model, list(request.output_filter))
    return TensorRequest(tensors, {kind: partial(write, kind) for kind in media_types})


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
        values = cast(np.fromiter(given, np.int32), TensorSpec(name, dtype, shape))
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


# Name, number and type. A star marks a repeated field.
_MESSAGES = {
    "Dim": "size 1 int64, name 2 string",
    "Shape": "dim 2 *Dim, unknown_rank 3 bool",
    "TensorProto": "dtype 1 DataType, tensor_shape 2 Shape, version_number 3 int32, "
    "tensor_content 4 bytes, float_val 5 *float, double_val 6 *double, int_val 7 *int32, "
    "string_val 8 *bytes, int64_val 10 *int64, bool_val 11 *bool, half_val 13 *int32, "
    "uint32_val 16 *uint32, uint64_val 17 *uint64",
    "ModelSpec": "name 1 string, signature_name 3 string",
    "PredictRequest": "model_spec 1 ModelSpec, inputs 2 map, output_filter 3 *string",
    "PredictResponse": "outputs 1 map, model_spec 2 ModelSpec",
}


@cache
def message_class(name: str) -> Any:
    try:
        from google.protobuf import message_factory
    except ImportError:
        raise UnsupportedMedia(
            "This server cannot read TensorProto. Run `pip install protobuf` there, or send JSON "
            "with `instances`."
        ) from None
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tf.{name}"))


@cache
def _pool() -> Any:
    """One of our own, so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="predict.proto", package="tf", syntax="proto3")
    enum = file.enum_type.add(name="DataType")
    enum.value.add(name="DT_INVALID", number=0)
    for datatype in DATATYPES.values():
        enum.value.add(name=datatype.tensorflow, number=datatype.number)
    for name, fields in _MESSAGES.items():
        _fill(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _fill(message: Any, fields: str) -> None:
    for name, number, kind in map(str.split, fields.split(",")):
        if kind == "map":
            entry = message.nested_type.add(
                name=f"{name.title()}Entry", options={"map_entry": True}
            )
            _fill(entry, "key 1 string, value 2 TensorProto")
            kind = f"*{message.name}.{entry.name}"
        field = message.field.add(name=name, number=int(number))
        field.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
        kind = kind.lstrip("*")
        if kind.islower():
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE
            field.type_name = f".tf.{kind}"
