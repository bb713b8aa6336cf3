"""The routes. The gateway, openapi.json and the manual's table all follow this one list."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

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
    name: str
    """Its operation's id in OpenAPI, after which a generated client names its method."""
    path: str
    """Words in capitals stand for any text, and what is in brackets may be left out."""
    summary: str
    action: str = "predict"
    gives: str = ""
    """Its reply's body, as a key of `schemas.GIVES`."""
    methods: tuple[str, ...] = _READ
    takes: str = ""
    """Its request's body, as a key of `schemas.TAKES`."""
    query: tuple[str, ...] = ()
    headers: tuple[str, ...] = ()
    """Those that it reads, as `query` has the keys. The options go without saying."""
    replies: Mapping[int, str] = field(default_factory=dict)
    """When it has a status other than 200 or an error's."""
    needs_gateway: bool = False
    """Whether plain TorchServe lacks it, even with the plugin."""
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
    def templates(self) -> list[str]:
        """Its shortest form, and then any that names a version or a file."""
        return list(dict.fromkeys([self.template(()), self.template({"version", "file"})]))

    @property
    def runs_the_model(self) -> bool:
        return self.action == "predict" and self.methods == _SEND


_run = partial(Route, methods=_SEND, gives="Answer", takes="Any")
_ours = partial(Route, needs_gateway=True)
_page = partial(Route, is_open=True)
_explain = partial(_run, gives="Payload", takes="Payload", explains=True)
_EXPLAINS = "Asks an archive's own handler for an explanation, as TorchServe does."
# fmt: off
ROUTES = (
    _run("predict", "/predictions/NAME[/VERSION[/REST]]", "Runs the model with this name."),
    _run("invoke", "/invocations",
         "Runs the server's only model. If it has several, add `?model_name=NAME`.",
         query=("model_name",), query_is_fields=True),
    _run("invokeNamed", "/models/NAME/invoke",
         "Runs a model, as SageMaker's multi-model endpoints do.", query_is_fields=True),
    _page("ping", "/ping",
          "Answers 200 once every model can answer, and otherwise 503 with the cause.",
          "ping", "Health", methods=(*_READ, "POST")),
    _ours("ready", "/v2/health/ready", "Answers as `/ping` does.", "ready", "Health", is_open=True),
    _ours("live", "/v2/health/live", "Answers 200 while the server runs.",
          "live", "Liveness", is_open=True),
    _ours("home", "/", "Redirects to the playground.",
          "redirect", replies={302: "Always."}, is_open=True),
    Route("models", "/ui/models", "Lists the models' names.", "models", "Models"),
    _ours("signatures", "/ui/signatures", "Lists each model's state, and what it takes and gives.",
          "signatures", "Signatures"),
    _run("preview", "/ui/preview/NAME", "Gives a photo as this model decodes it, as a PNG.",
         dialect="preview", needs_gateway=True),
    _page("playground", "/ui[/FILE]", "Serves the playground.", "playground", "Page"),
    _page("description", "/openapi.json", "Describes the API in OpenAPI 3.1.",
          "openapi", "Description"),
    _run("tfPredict", f"{_V1}:predict", "Runs a model for a client of TF Serving.", dialect="tf"),
    _ours("tfMetadata", f"{_V1}/metadata",
          "Describes a model's inputs and outputs, as TF Serving does.",
          gives="TfMetadata", dialect="tf-metadata"),
    _ours("tfStatus", _V1, "Gives a model's state, as TF Serving does.", "status", "TfStatus"),
    _ours("serverMetadata", "/v2", "Describes the server to a client of Open Inference.",
          "server", "ServerMetadata"),
    _run("infer", f"{_V2}/infer", "Runs a model for a client of Open Inference.",
         gives="InferResponse", takes="Infer", dialect="oip"),
    _ours("modelReady", f"{_V2}/ready", "Says whether this model can answer.", "ready", "Health"),
    _ours("modelMetadata", _V2, "Describes a model's inputs and outputs, as Open Inference does.",
          gives="ModelMetadata", dialect="oip-metadata"),
    _ours("jobResult", "/jobs/ID/result", "Gives a job's result.", "job-result", "Answer",
          headers=("Range", "If-Range", "If-Match", "If-None-Match"),
          replies={206: "`Range` asks for a part.", 304: "`If-None-Match` names the ETag."}),
    _ours("jobEvents", "/jobs/ID/events", "Streams a job's state as server-sent events.",
          "job-events", "Events", headers=("Last-Event-ID",),
          replies={204: "`Last-Event-ID` names the job's last event."}),
    _ours("cancelJob", "/jobs/ID/cancel", "Cancels a job unless it has ended.",
          "job-cancel", "Job", methods=("POST",)),
    _ours("job", "/jobs/ID", "Gives a job's state, or cancels or removes it.",
          "job", "Job", methods=(*_READ, "DELETE")),
    # TorchServe's own, which archives with a handler of their own may rely on.
    _explain("explain", "/explanations/NAME[/VERSION[/REST]]", _EXPLAINS),
    _explain("tfExplain", f"{_V1}:explain", _EXPLAINS),
    _explain("inferExplain", f"{_V2}/explain", _EXPLAINS),
    _run("predictOld", "/NAME[/VERSION]/predict",
         "Runs a model, as older releases of TorchServe do.", query_is_fields=True),
    _ours("apiDescription", "/api-description", "Gives the same as `/openapi.json`.",
          "openapi", "Description"),
)
# fmt: on


def find_route(path: str) -> tuple[Route | None, dict[str, str]]:
    """Returns the route and the parts that the path names. A final slash changes nothing."""
    for route in ROUTES:
        if match := route.pattern.fullmatch(path.removesuffix("/")):
            return route, {key: text for key, text in match.groupdict().items() if text}
    return None, {}
