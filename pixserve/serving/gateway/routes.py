"""Which paths exist. TorchServe's plugin has the same."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...handlers.core.values import quoted
from ...handlers.errors import MethodNotAllowed, NotFound

_READ, _SEND = ("GET", "HEAD"), ("POST", "PUT")
_NAME = r"(?P<name>[^/:]+)"
_VERSIONED = rf"models/{_NAME}(?:/versions/[^/:]+)?"


@dataclass(frozen=True)
class Route:
    pattern: str
    methods: tuple[str, ...]
    action: str
    dialect: str | None = None
    """The header Pixserve-Route, for the model."""
    is_open: bool = False


_ROUTES = (
    Route(r"/ping", (*_READ, "POST"), "ping", is_open=True),
    Route(r"/v2/health/ready", _READ, "ping", is_open=True),
    Route(r"/v2/health/live", _READ, "live", is_open=True),
    Route(r"/|/ui", _READ, "redirect", is_open=True),
    Route(r"/ui/models", _READ, "models"),
    Route(r"/ui/(?P<name>.*)", _READ, "playground", is_open=True),
    Route(r"/openapi\.json", _READ, "openapi", is_open=True),
    Route(r"/v2", _READ, "server"),
    Route(rf"/v2/{_VERSIONED}/ready", _READ, "ready"),
    Route(rf"/v1/{_VERSIONED}", _READ, "status"),
    Route(rf"/predictions/{_NAME}/?", _SEND, "predict"),
    Route(r"/invocations", _SEND, "predict"),
    Route(rf"/models/{_NAME}/invoke", _SEND, "predict"),
    Route(rf"/v1/{_VERSIONED}:predict", _SEND, "predict", "tf"),
    Route(rf"/v2/{_VERSIONED}/infer", _SEND, "predict", "oip"),
    Route(rf"/v1/{_VERSIONED}/metadata", _READ, "predict", "tf-metadata"),
    Route(rf"/v2/{_VERSIONED}", _READ, "predict", "oip-metadata"),
)


def find_route(method: str, path: str) -> tuple[Route, str | None]:
    """The route, and the model or file that the path names."""
    for route in _ROUTES:
        if match := re.fullmatch(route.pattern, path):
            if method not in route.methods:
                raise MethodNotAllowed(
                    f"{quoted(path)} does not take {method}. Use {' or '.join(route.methods)}."
                )
            return route, match.groupdict().get("name")
    raise NotFound(
        f"There is no route {quoted(path)}. Send images to /predictions/NAME; /openapi.json "
        "lists the rest."
    )
