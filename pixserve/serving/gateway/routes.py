"""Which paths exist, which methods they take, and which need the token."""

from __future__ import annotations

import re
from dataclasses import dataclass

_READ, _SEND = ("GET", "HEAD"), ("POST", "PUT")
_NAME = r"(?P<name>[^/:]+)"
_V1, _V2 = (rf"/{api}/models/{_NAME}(?:/versions/(?P<version>[^/:]+))?" for api in ("v1", "v2"))
_TAIL = r"(?:/(?P<version>[^/]+)(?:/(?P<tail>.+))?)?"


@dataclass(frozen=True)
class Route:
    pattern: str
    methods: tuple[str, ...]
    action: str = "predict"
    is_open: bool = False
    """Whether it needs no token."""
    dialect: str | None = None
    """The family of routes, which tells the worker how to read the body."""
    explains: bool = False
    query_is_fields: bool = False
    """Whether TorchServe gives this route's query to a handler as further form fields."""

    @property
    def runs_the_model(self) -> bool:
        return self.action == "predict" and self.methods == _SEND


_ROUTES = (
    Route(rf"/predictions/{_NAME}{_TAIL}", _SEND),
    Route(r"/invocations", _SEND, query_is_fields=True),
    Route(rf"/models/{_NAME}/invoke", _SEND, query_is_fields=True),
    Route(r"/ping", (*_READ, "POST"), "ping", is_open=True),
    Route(r"/v2/health/ready", _READ, "ready", is_open=True),
    Route(r"/v2/health/live", _READ, "live", is_open=True),
    Route(r"", _READ, "redirect", is_open=True),
    Route(r"/ui/models", _READ, "models"),
    Route(r"/ui/signatures", _READ, "signatures"),
    Route(r"/ui(?:/(?P<name>.*))?", _READ, "playground", is_open=True),
    Route(r"/openapi\.json", _READ, "openapi", is_open=True),
    Route(rf"{_V1}:predict", _SEND, dialect="tf"),
    Route(rf"{_V1}/metadata", _READ, dialect="tf-metadata"),
    Route(_V1, _READ, "status"),
    Route(r"/v2", _READ, "server"),
    Route(rf"{_V2}/infer", _SEND, dialect="oip"),
    Route(rf"{_V2}/ready", _READ, "ready"),
    Route(_V2, _READ, dialect="oip-metadata"),
    Route(rf"/jobs/{_NAME}/result", _READ, "job-result"),
    Route(rf"/jobs/{_NAME}/events", _READ, "job-events"),
    Route(r"/jobs/(?!predict$)(?P<name>[^/]+)", (*_READ, "DELETE"), "job"),
    # TorchServe's own, which archives with a handler of their own may rely on.
    Route(rf"/explanations/{_NAME}{_TAIL}", _SEND, explains=True),
    Route(rf"{_V1}:explain", _SEND, explains=True),
    Route(rf"{_V2}/explain", _SEND, explains=True),
    Route(rf"/{_NAME}(?:/(?P<version>[^/]+))?/predict", _SEND, query_is_fields=True),
    Route(r"/api-description", _READ, "openapi"),
)


def find_route(path: str) -> tuple[Route | None, dict[str, str]]:
    """Returns the route and the parts that the path names. A final slash changes nothing."""
    for route in _ROUTES:
        if match := re.fullmatch(route.pattern, path.removesuffix("/")):
            return route, {key: text for key, text in match.groupdict().items() if text}
    return None, {}
