"""Makes openapi.json from the routes, the options and each model's signature."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...handlers.core.model import Kind
from ..engine import Deployment
from . import schemas
from .routes import ROUTES, Route
from .schemas import GIVES, OPTION_SCHEMAS, TAKES, TEXT, Content, Schema

_HEADERS = {
    "Prefer": "`respond-async` makes the request a job.",
    "Idempotency-Key": "Makes a repeated submission the same job.",
}
_NOTES = {
    "X-Pixserve-Runtime": {"description": "What ran the network.", "schema": TEXT},
    "X-Pixserve-Model-Version": {"description": "The version that answered.", "schema": TEXT},
    "Server-Timing": {"description": "The milliseconds of each stage.", "schema": TEXT},
}
_ERROR = "4xx is the caller's fault, and 5xx the server's. A 429 or a 503 may be tried again."


def describe(deployments: Iterable[Deployment] = (), has_gateway: bool = True) -> dict[str, Any]:
    """Without the gateway, it is what the plugin serves under plain TorchServe."""
    paths = {
        path: dict(_operations(route, path, has_gateway))
        for route in ROUTES
        if has_gateway or not route.needs_gateway
        for path in route.templates[: None if has_gateway else 1]
    }
    for deployment in deployments:
        paths[f"/predictions/{deployment.name}"] = dict(_operations_of(deployment))
    token = {"type": "http", "scheme": "bearer", "description": "Needed if the server has tokens."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "pixserve", "version": "1"},
        "servers": [{"url": "."}],
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": token},
            "parameters": _shared_parameters(),
            "requestBodies": {name: _body(content) for name, content in TAKES.items()},
            "responses": {
                "Answer": _reply("The result.", GIVES["Answer"]) | {"headers": _NOTES},
                "Error": _reply(_ERROR, GIVES["Error"]),
                "Job": _reply("The job. Location holds its URL.", GIVES["Job"]),
            },
            "schemas": schemas.NAMED,
        },
    }


def _operations(route: Route, path: str, has_gateway: bool) -> Iterator[tuple[str, Schema]]:
    named = re.findall(r"{(\w+)}", path)
    parameters = [_parameter(name, "path", TEXT, True) for name in named]
    parameters += [_parameter(name, "header", TEXT) for name in route.headers]
    parameters += [_parameter(name, "query", TEXT) for name in route.query]
    replies = {
        str(status): _reply(text, GIVES[route.gives] if status == 206 else {})
        for status, text in route.replies.items()
    }
    if route.gives == "Answer":
        replies["200"] = _shared("responses", "Answer")
    elif route.gives:
        replies["200"] = _reply("Success.", GIVES[route.gives])
    operation: Schema = {"summary": route.summary, "parameters": parameters}
    operation["responses"] = replies | {"default": _shared("responses", "Error")}
    if route.takes:
        operation["requestBody"] = _shared("requestBodies", route.takes)
    if route.takes == "Any":
        in_query = OPTION_SCHEMAS if has_gateway or route.query_is_fields else ()
        parameters += [_shared("parameters", n) for n in [*in_query, *map(_header, OPTION_SCHEMAS)]]
    if route.takes and has_gateway:
        parameters += [_shared("parameters", name) for name in _HEADERS]
        operation["responses"]["202"] = _shared("responses", "Job")
    if route.is_open:
        operation["security"] = []
    for index, method in enumerate(m for m in route.methods if m != "HEAD"):
        name = method.lower() + route.name[0].upper() + route.name[1:] if index else route.name
        name += f"By{named[-1].title()}" if path != route.templates[0] else ""
        yield method.lower(), {"operationId": name} | operation


def _operations_of(model: Deployment) -> Iterator[tuple[str, Schema]]:
    """POST is described with the form, and PUT with the bare file.

    Either takes both. But a client's type for a file is `unknown`, and beside that it could not
    check a form's fields.
    """
    inputs, facts = model.further_inputs, model.interface
    draws = facts.get("task") == "generate"
    options: Mapping[str, Schema] = {"frames": OPTION_SCHEMAS["frames"]}
    post, put, gives = TAKES["Payload"], TAKES["Payload"], GIVES["Payload"]
    if model.gives == Kind.PICTURE.value:
        options, gives = OPTION_SCHEMAS, schemas.FILES_OUT | GIVES["Picture"]
        post, put = schemas.forms(inputs, options, draws), schemas.FILES_IN
    elif (named := str(model.gives).title()) in schemas.NAMED and "tensors_in" not in facts:
        post, put, gives = schemas.forms({}, options), schemas.FILES_IN, GIVES[named]
    elif "tensors_in" in facts:
        options, post, put = {}, schemas.tensors_in(facts["tensors_in"]), TAKES["Any"]
        typed = schemas.tensors_out(facts["tensors_out"]) if "tensors_out" in facts else {}
        gives = GIVES["Answer"] | typed
    else:
        options = {}
    scalars = {k: v for k, v in inputs.items() if v["x-kind"] == Kind.PARAMETER.value}
    needed = {name for name, schema in inputs.items() if schema["x-required"]}
    in_query = {k: v for k, v in options.items() if k not in inputs} | scalars
    for method, takes in {"post": post, "put": put}.items():
        if method == "put" and (draws or needed - scalars.keys()):
            continue  # it needs no file, or a second one
        query = [
            _parameter(name, "query", schema, method == "put" and name in needed)
            for name, schema in in_query.items()
        ]
        replies = {"200": _reply("The result.", gives) | {"headers": _NOTES}}
        replies |= {"202": _shared("responses", "Job"), "default": _shared("responses", "Error")}
        yield (
            method,
            {
                "operationId": f"{'predict' if method == 'post' else 'put'}-{model.name}",
                "summary": f"Runs {model.name}.",
                "parameters": query + [_shared("parameters", name) for name in _HEADERS],
                "requestBody": _body(takes),
                "responses": replies,
            },
        )


def _shared_parameters() -> dict[str, Schema]:
    every = [_parameter(name, "query", schema) for name, schema in OPTION_SCHEMAS.items()]
    every += [_parameter(_header(k), "header", schema) for k, schema in OPTION_SCHEMAS.items()]
    every += [_parameter(k, "header", TEXT | {"description": v}) for k, v in _HEADERS.items()]
    return {each["name"]: each for each in every}


def _header(option: str) -> str:
    return f"X-Pixserve-{option.replace('_', '-').title()}"


def _parameter(name: str, place: str, schema: Schema, required: bool = False) -> Schema:
    schema = dict(schema)
    said = {"description": schema.pop("description")} if "description" in schema else {}
    return {"name": name, "in": place, "required": required, **said, "schema": schema}


def _shared(section: str, name: str) -> Schema:
    return {"$ref": f"#/components/{section}/{name}"}


def _body(content: Content) -> Schema:
    return {"required": True} | _content(content)


def _reply(description: str, content: Content) -> Schema:
    return {"description": description} | _content(content)


def _content(content: Content) -> Schema:
    described = {kind: {"schema": schema} for kind, schema in content.items()}
    return {"content": described} if content else {}
