"""As much of TF Serving's protobuf schema as a prediction needs, so that TensorFlow is not."""

from __future__ import annotations

from functools import cache
from typing import Any

from ...errors import UnsupportedMedia
from .datatypes import DATATYPES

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
