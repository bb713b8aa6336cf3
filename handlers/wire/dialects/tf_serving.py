"""TF Serving's REST API: `instances` by row, and `inputs` by column."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ...core.model import Kind, Signature
from ...core.tensors import UNNAMED, Tensors, TensorSpec
from ...core.values import quoted
from ...errors import BadRequest, NotAcceptable
from ..messages import Reply, json_reply
from . import json_arrays
from .datatypes import DATATYPES
from .request import TensorRequest, check_count

JSON = "application/json"
_SIGNATURE = "serving_default"


def read(content: dict[str, Any]) -> TensorRequest:
    if "instances" in content and "inputs" in content:
        raise BadRequest("The request has both `instances` and `inputs`. Send one.")
    if "inputs" in content:
        return TensorRequest(from_columns(content["inputs"]), {JSON: write_columns}, content)
    return TensorRequest(from_rows(content["instances"]), {JSON: write_rows}, content)


def check_signature(name: object) -> None:
    if name not in (None, "", _SIGNATURE):
        raise BadRequest(f"Only the signature {_SIGNATURE} is served, not {quoted(name)}. Omit it.")


def from_columns(columns: object) -> Tensors:
    if not isinstance(columns, dict) or json_arrays.is_b64(columns):
        columns = {UNNAMED: columns}
    check_count(len(columns))
    return {name: json_arrays.to_array(value, name) for name, value in columns.items()}


def from_rows(rows: object) -> Tensors:
    if not isinstance(rows, list) or not rows:
        raise BadRequest(f"The instances are {quoted(rows)}. Send a list of one or more.")
    if not isinstance(rows[0], dict) or json_arrays.is_b64(rows[0]):
        return from_columns(rows)
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        raise BadRequest("The instances name different inputs. Give each the same keys.")
    return from_columns({name: [row[name] for row in rows] for name in rows[0]})


def to_rows(outputs: Tensors) -> list[Any]:
    if len({array.shape[:1] for array in outputs.values()} - {()}) != 1 or not all(
        array.ndim for array in outputs.values()
    ):
        raise NotAcceptable("The model's outputs do not come in rows. Ask with `inputs` in JSON.")
    columns = {name: json_arrays.from_array(array, name) for name, array in outputs.items()}
    if len(columns) == 1:
        return list(*columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def answer(outputs: Tensors, signature: Signature) -> dict[str, list[Any]]:
    """The JSON for one photo."""
    for field in signature.outputs:
        if field.kind is Kind.OBJECTS:
            return {"objects": json.loads(outputs[field.name][0])}
        if field.kind is Kind.EMBEDDING:
            return {"embedding": json_arrays.from_array(outputs[field.name].ravel(), field.name)}
    return {"predictions": _predictions(outputs, signature)}


def _predictions(outputs: Tensors, signature: Signature) -> list[Any]:
    """A photo's best classes if the model has labels, else its one row."""
    if not signature.gives(Kind.CLASSES):
        return to_rows(outputs)
    best = zip(*(array[0].tolist() for array in signature.ranked(outputs).values()), strict=True)
    return [{"label": label.decode(), "index": i, "score": score} for label, i, score in best]


def write_rows(outputs: Tensors) -> Reply:
    return json_reply({"predictions": to_rows(outputs)})


def write_columns(outputs: Tensors) -> Reply:
    columns = {name: json_arrays.from_array(array, name) for name, array in outputs.items()}
    return json_reply({"outputs": next(iter(columns.values())) if len(columns) == 1 else columns})


def metadata(model: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Reply:
    def entry(spec: TensorSpec) -> dict[str, Any]:
        sides = [{"size": str(-1 if side is None else side)} for side in spec.shape or ()]
        shape = {"dim": sides, "unknown_rank": spec.shape is None}
        # TF Serving spells these with underscores, and OpenVINO Model Server in camel case.
        both = {"tensor_shape": shape, "tensorShape": shape}
        return {"name": spec.name, "dtype": DATATYPES[spec.dtype].tensorflow, **both}

    sides = {"inputs": inputs, "outputs": outputs}
    signature = {_SIGNATURE: {k: {p.name: entry(p) for p in specs} for k, specs in sides.items()}}
    spec = {"name": model, "version": "1"}
    definitions = {"signature_def": signature, "signatureDef": signature}
    return json_reply(
        {"model_spec": spec, "modelSpec": spec, "metadata": {"signature_def": definitions}}
    )
