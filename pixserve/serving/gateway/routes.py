"""Which paths exist, which methods they take, and which need the token."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

_READ, _SEND = ("GET", "HEAD"), ("POST", "PUT")
_PATTERNS = {
    "NAME": "(?P<name>[^/:]+)",
    "ID": "(?P<name>(?!predict$)[^/]+)",  # a model may be called "jobs"
    "FILE": "(?P<name>.*)",
    "VERSION": "(?P<version>[^/]+)",
    "NUMBER": "(?P<version>[^/:]+)",
    "REST": "(?P<tail>.+)",
    "[": "(?:",
    "]": ")?",
    ".": r"\.",
}
_V1, _V2 = (f"/{api}/models/NAME[/versions/NUMBER]" for api in ("v1", "v2"))


@dataclass(frozen=True)
class Route:
    path: str
    """Words in capitals stand for any text, and what is in brackets may be left out."""
    methods: tuple[str, ...]
    summary: str
    """For the manual."""
    action: str = "predict"
    is_open: bool = False
    """Whether it needs no token."""
    dialect: str | None = None
    """The family of routes, which tells the worker how to read the body."""
    explains: bool = False
    query_is_fields: bool = False
    """Whether TorchServe gives this route's query to a handler as further form fields."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        path = self.path.removesuffix("/")
        return re.compile(re.sub(r"[A-Z]+|[][.]", lambda part: _PATTERNS[part[0]], path))

    def template(self, named: Collection[str]) -> str:
        """Such as `/predictions/{name}`, for a path that has these parts."""
        words = {"NUMBER": "version", "REST": "tail"}
        path = re.sub(
            r"[A-Z]+", lambda word: f"{{{words.get(word[0], word[0].lower())}}}", self.path
        )
        while optional := re.search(r"\[([^][{]*\{(\w+)\}[^][]*)\]", path):
            path = path.replace(optional[0], optional[1] * (optional[2] in named))
        return path

    @property
    def runs_the_model(self) -> bool:
        return self.action == "predict" and self.methods == _SEND


_EXPLAINS = "Asks an archive's own handler for an explanation, as TorchServe does."
ROUTES = (
    Route("/predictions/NAME[/VERSION[/REST]]", _SEND, "Runs the model with this name."),
    Route(
        "/invocations",
        _SEND,
        "Runs the server's only model. If it has several, add `?model_name=NAME`.",
        query_is_fields=True,
    ),
    Route(
        "/models/NAME/invoke",
        _SEND,
        "Runs a model, as SageMaker's multi-model endpoints do.",
        query_is_fields=True,
    ),
    Route(
        "/ping",
        (*_READ, "POST"),
        "Answers 200 once every model can answer, and otherwise 503 with the cause.",
        "ping",
        is_open=True,
    ),
    Route("/v2/health/ready", _READ, "Answers as `/ping` does.", "ready", is_open=True),
    Route("/v2/health/live", _READ, "Answers 200 while the server runs.", "live", is_open=True),
    Route("/", _READ, "Redirects to the playground.", "redirect", is_open=True),
    Route("/ui/models", _READ, "Lists the models' names.", "models"),
    Route("/ui/signatures", _READ, "Lists what each model takes and gives.", "signatures"),
    Route("/ui[/FILE]", _READ, "Serves the playground.", "playground", is_open=True),
    Route("/openapi.json", _READ, "Describes the API in OpenAPI 3.1.", "openapi", is_open=True),
    Route(f"{_V1}:predict", _SEND, "Runs a model for a client of TF Serving.", dialect="tf"),
    Route(
        f"{_V1}/metadata",
        _READ,
        "Describes a model's inputs and outputs, as TF Serving does.",
        dialect="tf-metadata",
    ),
    Route(_V1, _READ, "Gives a model's state, as TF Serving does.", "status"),
    Route("/v2", _READ, "Describes the server to a client of Open Inference.", "server"),
    Route(f"{_V2}/infer", _SEND, "Runs a model for a client of Open Inference.", dialect="oip"),
    Route(f"{_V2}/ready", _READ, "Says whether this model can answer.", "ready"),
    Route(
        _V2,
        _READ,
        "Describes a model's inputs and outputs, as Open Inference does.",
        dialect="oip-metadata",
    ),
    Route("/jobs/ID/result", _READ, "Gives a job's result.", "job-result"),
    Route("/jobs/ID/events", _READ, "Streams a job's state as server-sent events.", "job-events"),
    Route("/jobs/ID/cancel", ("POST",), "Cancels a job unless it has ended.", "job-cancel"),
    Route("/jobs/ID", (*_READ, "DELETE"), "Gives a job's state, or cancels or removes it.", "job"),
    # TorchServe's own, which archives with a handler of their own may rely on.
    Route("/explanations/NAME[/VERSION[/REST]]", _SEND, _EXPLAINS, explains=True),
    Route(f"{_V1}:explain", _SEND, _EXPLAINS, explains=True),
    Route(f"{_V2}/explain", _SEND, _EXPLAINS, explains=True),
    Route(
        "/NAME[/VERSION]/predict",
        _SEND,
        "Runs a model, as older releases of TorchServe do.",
        query_is_fields=True,
    ),
    Route("/api-description", _READ, "Gives the same as `/openapi.json`.", "openapi"),
)


def find_route(path: str) -> tuple[Route | None, dict[str, str]]:
    """Returns the route and the parts that the path names. A final slash changes nothing."""
    for route in ROUTES:
        if match := route.pattern.fullmatch(path.removesuffix("/")):
            return route, {key: text for key, text in match.groupdict().items() if text}
    return None, {}
