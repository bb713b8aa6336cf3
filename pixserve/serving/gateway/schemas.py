"""The bodies of requests and replies, as OpenAPI describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...handlers.core.model import Kind
from ...handlers.core.options import FORMATS, OPTIONS
from ...handlers.wire.dialects.datatypes import BY_OPEN_INFERENCE_NAME
from ..engine import Condition
from ..jobs.record import STATUSES

Schema = dict[str, Any]
Content = dict[str, Schema]
"""A schema for each media type."""

JSON, FORM, BINARY = "application/json", "multipart/form-data", "application/octet-stream"
TEXT, WHOLE, NUMBER, TRUTH = ({"type": t} for t in ("string", "integer", "number", "boolean"))
# Generators of clients take a type at its word. An upload has none, so that a Blob fits. A
# download has one, because `unknown` would swallow the JSON replies in the union beside it.
UPLOAD = {"format": "binary"}
DOWNLOAD = TEXT | UPLOAD
OPTION_SCHEMAS = {name: o.schema | {"description": o.meaning} for name, o in OPTIONS.items()}

_MAPPING = {"type": "object", "additionalProperties": True}
_TIME = TEXT | {"format": "date-time"}
_BASE64 = TEXT | {"contentEncoding": "base64"}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def record(required: Mapping[str, Schema], /, **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": {**required, **optional}}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _saying(description: str, schema: Schema = TEXT) -> Schema:
    return schema | {"description": description}


_CONDITION = {"enum": [each.value for each in Condition]}
_UNREADY = _saying(
    "From /ping: the models that are not ready.",
    {"type": "object", "additionalProperties": _CONDITION},
)
_MODEL: Schema = {
    "name": TEXT,
    "version": TEXT,
    "state": _CONDITION,
    "gives": {"enum": [*(kind.value for kind in Kind), None]},
    "inputs": {"type": "object", "additionalProperties": _MAPPING},
    "interpolates": _saying("Whether it takes the option fps.", TRUTH),
}
_OF_SOME_MODELS = {
    "cause": _saying("Why it is broken."),
    "task": _saying("The model's setting, if it is needed to read a result."),
    "labels": _saying("The name of each class, as far as they are known.", _list(TEXT)),
    "palette": _saying("The colour of each class in a map, as #rrggbb.", _list(TEXT)),
}
_BOX = _saying("Left, top, right and bottom, in the upright photo's pixels.", _list(NUMBER))
_TENSOR: Schema = {
    "name": TEXT,
    "datatype": {"enum": list(BY_OPEN_INFERENCE_NAME)},
    "shape": _list(WHOLE),
}
_TENSORS = _list(ref("Tensor"))
NAMED: dict[str, Schema] = {
    "Error": record(
        {"code": WHOLE, "type": TEXT, "message": _saying("The cause and the fix.")},
        request_id=_saying("As in the header X-Request-Id and in the log."),
        error=_saying("The message again, on /v1 and /v2."),
        status=_saying("From a health check: the worst state among the models."),
        ready=TRUTH,
        models=_UNREADY,
    ),
    "Job": record(
        {
            "id": TEXT,
            "model": TEXT,
            "status": {"enum": list(STATUSES)},
            "progress": NUMBER | {"minimum": 0, "maximum": 1},
            "created_at": _TIME,
        },
        **dict.fromkeys(["started_at", "finished_at", "expires_at"], _TIME),
        result=_saying("The URL of its result."),
        error=ref("Error"),
        waiting_because=_saying("What keeps it from running."),
    ),
    "Picture": record({"image": _BASE64, "content_type": TEXT, "width": WHOLE, "height": WHOLE}),
    "Classes": record(
        {"predictions": _list(record({"label": TEXT, "index": WHOLE, "score": NUMBER}))}
    ),
    "Objects": record({"objects": _list(record({"label": TEXT, "score": NUMBER, "box": _BOX}))}),
    "Embedding": record({"embedding": _list(NUMBER)}),
    "Rows": record({"predictions": _list({})}),
    "Columns": record({"outputs": {}}),
    "Tensor": record(_TENSOR, data=_list({}), parameters=_MAPPING),
    "InferRequest": record(
        {"inputs": _TENSORS},
        id=TEXT,
        outputs=_list(record({"name": TEXT}, parameters=_MAPPING)),
        parameters=_MAPPING,
    ),
    "InferResponse": record({"model_name": TEXT, "outputs": _TENSORS}, id=TEXT, model_version=TEXT),
    "ModelMetadata": record(
        {"name": TEXT, "inputs": _TENSORS, "outputs": _TENSORS}, versions=_list(TEXT), platform=TEXT
    ),
    "ServerMetadata": record({"name": TEXT}, version=TEXT, extensions=_list(TEXT)),
    "TfMetadata": record({"model_spec": _MAPPING, "metadata": _MAPPING}, modelSpec=_MAPPING),
    "TfStatus": record(
        {"model_version_status": _list(record({"version": TEXT, "state": TEXT}, status=_MAPPING))}
    ),
    "Health": record({"status": {"const": "Healthy"}}, ready=TRUTH, models=_UNREADY),
    "Liveness": record({"live": TRUTH}),
    "Models": record({"models": _list(record({"name": TEXT}))}),
    "Signatures": record({"models": _list(record(_MODEL, **_OF_SOME_MODELS))}),
    "Description": _MAPPING,
}


def forms(
    inputs: Mapping[str, Schema], options: Mapping[str, Schema], draws: bool = False
) -> Content:
    """A photo with further inputs and options, as a form and as JSON. An input hides an option."""

    def form(file: Schema, tensor: Schema) -> Schema:
        fields = dict(options)
        if "background" in fields:
            fields["background"] = _saying(OPTIONS["background"].meaning, _either(TEXT, file))
        for name, schema in inputs.items():
            facts = {key: fact for key, fact in schema.items() if key not in {"type", "format"}}
            carriers = {Kind.PARAMETER.value: schema, Kind.TENSOR.value: tensor}
            fields[name] = facts | carriers.get(schema["x-kind"], file)
        photo = next(name for name in ("image", "photo", "_") if name not in fields)
        required = {name: fields.pop(name) for name in inputs if inputs[name]["x-required"]}
        return record(required if draws else {photo: file, **required}, **fields)

    return {FORM: form(UPLOAD, UPLOAD), JSON: form(_BASE64, _list({}))}


def tensors_in(specs: Mapping[str, Any]) -> Content:
    """TF Serving's two forms for these inputs, as `Deployment.interface` has them."""
    rows, columns = _by_name(specs, skipped_axes=1), _by_name(specs, skipped_axes=0)
    return {JSON: _either(record({"instances": _list(rows)}), record({"inputs": columns}))}


def tensors_out(specs: Mapping[str, Any]) -> Content:
    rows, columns = _by_name(specs, skipped_axes=1), _by_name(specs, skipped_axes=0)
    return {JSON: _either(record({"predictions": _list(rows)}), record({"outputs": columns}))}


def _by_name(specs: Mapping[str, Any], skipped_axes: int) -> Schema:
    """A single tensor goes without its name."""
    tensors = {}
    for name, spec in specs.items():
        value = {"bool": TRUTH, "object": _either(TEXT, record({"b64": _BASE64}))}
        schema = value.get(spec["dtype"], NUMBER if "float" in spec["dtype"] else WHOLE)
        for _ in (spec["shape"] or ())[skipped_axes:]:
            schema = _list(schema)
        tensors[name] = {} if spec["shape"] is None else schema
    return next(iter(tensors.values())) if len(tensors) == 1 else record(tensors)


FILES_IN: Content = dict.fromkeys(["image/*", "video/*", FORMATS["npy"], BINARY], UPLOAD)
FILES_OUT: Content = dict.fromkeys(FORMATS.values(), DOWNLOAD)
_TABLES = dict.fromkeys(["application/jsonlines", "text/csv"], TEXT)
_ANY_FORM = forms({}, OPTION_SCHEMAS)
_ANY_JSON = _either(
    _ANY_FORM[JSON],
    _saying("TF Serving, by row.", record({"instances": _list({})})),
    _saying("TF Serving by column, a PredictRequest, or Open Inference.", record({"inputs": {}})),
    _saying("A TensorProto.", record({"dtype": TEXT}, tensorShape=_MAPPING)),
    _list({}),
)
_ANSWERS = _either(*map(ref, ["Picture", "Classes", "Objects", "Embedding", "Rows", "Columns"]))

TAKES: dict[str, Content] = {
    "Any": FILES_IN | _ANY_FORM | _TABLES | {JSON: _ANY_JSON},
    "Infer": {JSON: ref("InferRequest")},
    "Payload": {"*/*": {}},
}
GIVES: dict[str, Content] = {
    **{name: {JSON: ref(name)} for name in NAMED},
    "Answer": FILES_OUT | _TABLES | {BINARY: DOWNLOAD, JSON: _ANSWERS},
    "InferResponse": {JSON: ref("InferResponse"), BINARY: DOWNLOAD},
    "Payload": TAKES["Payload"],
    "Events": {"text/event-stream": TEXT},
    "Page": dict.fromkeys(["text/html", "text/javascript", "text/css"], TEXT),
}
