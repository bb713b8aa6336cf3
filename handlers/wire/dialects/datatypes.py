"""What each dialect calls NumPy's types."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Datatype(NamedTuple):
    open_inference: str
    tensorflow: str
    number: int
    """In TensorFlow's enum."""
    field: str
    """Of TensorProto, for its values."""


DATATYPES: dict[np.dtype[Any], Datatype] = {
    np.dtype("float32"): Datatype("FP32", "DT_FLOAT", 1, "float_val"),
    np.dtype("float64"): Datatype("FP64", "DT_DOUBLE", 2, "double_val"),
    np.dtype("int32"): Datatype("INT32", "DT_INT32", 3, "int_val"),
    np.dtype("uint8"): Datatype("UINT8", "DT_UINT8", 4, "int_val"),
    np.dtype("int16"): Datatype("INT16", "DT_INT16", 5, "int_val"),
    np.dtype("int8"): Datatype("INT8", "DT_INT8", 6, "int_val"),
    np.dtype("object"): Datatype("BYTES", "DT_STRING", 7, "string_val"),
    np.dtype("int64"): Datatype("INT64", "DT_INT64", 9, "int64_val"),
    np.dtype("bool"): Datatype("BOOL", "DT_BOOL", 10, "bool_val"),
    np.dtype("uint16"): Datatype("UINT16", "DT_UINT16", 17, "int_val"),
    np.dtype("float16"): Datatype("FP16", "DT_HALF", 19, "half_val"),
    np.dtype("uint32"): Datatype("UINT32", "DT_UINT32", 22, "uint32_val"),
    np.dtype("uint64"): Datatype("UINT64", "DT_UINT64", 23, "uint64_val"),
}
BY_OPEN_INFERENCE_NAME = {names.open_inference: dtype for dtype, names in DATATYPES.items()}
BY_TENSORFLOW_NUMBER = {names.number: dtype for dtype, names in DATATYPES.items()}
