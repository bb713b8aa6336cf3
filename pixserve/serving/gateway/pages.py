"""The replies that the gateway makes itself: errors, health, signatures and the playground."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ... import plugin
from ...handlers.errors import ModelUnavailable, NotFound, PixserveError, RateLimited, Unauthorized
from ...handlers.images.palette import CLASS_COLOURS
from ..engine import Answer, Condition, Deployment, State

STOPPING = "The server is stopping. Send the request to another."

_FILES = Path(plugin.__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'"
_AVAILABLE = {
    "version": "1",
    "state": "AVAILABLE",
    "status": {"error_code": "OK", "error_message": ""},
}
FIXED = {
    "live": {"live": True},
    "server": {"name": "pixserve", "version": "2", "extensions": ["binary_tensor_data"]},
}
WHEN_HEALTHY: dict[str, dict[str, object]] = {
    "ping": {"status": "Healthy"},
    "ready": {"ready": True, "status": "Healthy"},
    "status": {"model_version_status": [_AVAILABLE]},
}


def page(body: bytes, media_type: str, status: int = 200) -> Answer:
    headers = {"Content-Type": media_type, "X-Content-Type-Options": "nosniff"}
    return Answer(status, headers | {"Cache-Control": "no-cache"}, body)


def as_json(content: object, status: int = 200) -> Answer:
    return page(json.dumps(content, separators=(",", ":")).encode(), "application/json", status)


def refusal(error: PixserveError) -> Answer:
    answer = as_json(error.as_json(), error.status)
    if isinstance(error, Unauthorized):
        answer.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, RateLimited):
        answer.headers["Retry-After"] = str(error.retry_seconds)
    return answer


def health(
    deployments: Collection[Deployment],
    stopping: bool,
    when_healthy: Mapping[str, object],
    named: Iterable[Deployment] = (),
) -> Answer:
    """Gives the worst state among `deployments`, and lists those of `named` that are not ready."""
    unready = {d.name: d.condition for d in named if d.condition is not Condition.READY}
    listed = {"models": unready} if unready else {}
    state, cause = (
        (State.Stopping, STOPPING) if stopping else max((d.state, d.cause) for d in deployments)
    )
    if state is State.Healthy:
        return as_json({**when_healthy, **listed})
    facts = {"status": state.name} | ({"ready": False} if "ready" in when_healthy else {})
    return as_json(ModelUnavailable(cause).as_json() | facts | listed, 503)


def signatures(deployments: Iterable[Deployment]) -> Answer:
    """What the playground builds its form from."""
    models = [
        {"name": d.name, "gives": d.gives, "inputs": d.further_inputs}
        | {"version": d.shipment.version, "state": d.condition}
        | ({"cause": d.cause} if d.condition is Condition.BROKEN else {})
        | {"interpolates": d.interface.get("interpolates", False)}
        | _of_its_task(d)
        for d in deployments
    ]
    return as_json({"models": models})


def _of_its_task(model: Deployment) -> dict[str, object]:
    facts = {key: model.interface[key] for key in ("task", "labels") if "task" in model.interface}
    if facts.get("task") == "classes":
        facts["palette"] = [f"#{colour.tobytes().hex()}" for colour in CLASS_COLOURS]
    return facts


def playground(name: str) -> Answer:
    for path in (_FILES / "ui").iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            answer = page(path.read_bytes(), f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8")
            answer.headers["Content-Security-Policy"] = _POLICY
            return answer
    raise NotFound("The playground has no such file. It is at /ui.")
