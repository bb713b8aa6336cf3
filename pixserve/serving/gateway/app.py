"""The HTTP interface, in front of Ray Serve's handles.

Serve's own proxy has one port and one certificate for a whole cluster, and its own error bodies.
"""

from __future__ import annotations

import hmac
import json
import time
from contextlib import suppress
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ... import plugin
from ...handlers import errors
from ...handlers.core.values import quoted
from ..ray.application import Application
from .log import log_request
from .metrics import Metrics
from .routes import Route, find_route

_CLIENT_LEFT = 499
_FILES = Path(plugin.__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_ERROR_HEADERS: dict[type[errors.PixserveError], dict[str, str]] = {
    errors.Unauthorized: {"WWW-Authenticate": "Bearer"},
    errors.Overloaded: {"Retry-After": "1"},
    errors.WorkerDied: {"Retry-After": "1"},
}
_FIXED_ANSWERS = {
    "live": {"live": True},
    "server": {"name": "pixserve", "version": "2", "extensions": ["binary_tensor_data"]},
}
_STOPPING = "The server is stopping. Send the request to another, or wait for it to restart."


class Gateway:
    def __init__(self, models: dict[str, Application], token: str | None) -> None:
        self.models, self._token = models, token
        self.metrics = Metrics(models)
        self.stopping = False
        self.accepted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, started = Request(scope, receive), time.perf_counter()
        self.accepted += 1
        try:
            response = await self._respond(request)
            log_request(
                request.client.host if request.client else "-",
                *(request.method, scope["path"], response.status_code, len(response.body)),
                1000 * (time.perf_counter() - started),
                *_error_in(response),
            )
            await response(scope, receive, send)
        finally:
            self.accepted -= 1

    def swap(self, new: Application) -> Application:
        old, self.models[new.name] = self.models[new.name], new
        return old

    async def _respond(self, request: Request) -> Response:
        try:
            route, named = find_route(request.method, request.scope["path"])
            if not route.is_open:
                self._admit(request.headers.get("authorization", ""))
            if route.action != "predict":
                return self._answer_here(route.action, named or "")
            name = self._model(named or request.query_params.get("model_name")).name
            return await self._predict(request, route, name)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except errors.PixserveError as error:
            self.metrics.count_refusal(type(error).__name__)
            body = error.as_json()
            if request.scope["path"].startswith(("/v1/", "/v2")):
                body["error"] = str(error)  # where those protocols' clients look
            return JSONResponse(body, error.status, _ERROR_HEADERS.get(type(error)))

    def _admit(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        if self._token and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(token.strip().encode(), self._token.encode())
        ):
            raise errors.Unauthorized(
                "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            )

    def _model(self, name: str | None) -> Application:
        names = ", ".join(self.models)
        if name is None and len(self.models) > 1:
            raise errors.BadRequest(f"This server has {names}. Name one with `?model_name=`.")
        if name is not None and name not in self.models:
            raise errors.NotFound(f"There is no model {quoted(name)}. This server has {names}.")
        return self.models[name or next(iter(self.models))]

    def _answer_here(self, action: str, name: str) -> Response:
        if action in _FIXED_ANSWERS:
            return JSONResponse(_FIXED_ANSWERS[action])
        if action == "redirect":
            return Response(status_code=302, headers={"Location": "ui/"})
        if action == "playground":
            return _playground_file(name or "index.html")
        if action == "openapi":
            return Response((_FILES / "openapi.json").read_bytes(), media_type="application/json")
        if action == "models":
            return JSONResponse({"models": [{"name": name} for name in self.models]})
        for model in self.models.values() if action == "ping" else [self._model(name)]:
            if self.stopping or not model.pids:
                return self._unhealthy(model)
        if action == "status":
            fine = {"error_code": "OK", "error_message": ""}
            version = {"version": "1", "state": "AVAILABLE", "status": fine}
            return JSONResponse({"model_version_status": [version]})
        return JSONResponse({"status": "Healthy"})

    def _unhealthy(self, model: Application) -> Response:
        status, cause = (
            "Restarting",
            f"The model {model.name} lost its worker. Ray is replacing it.",
        )
        if self.stopping or model.failure:
            status, cause = (
                ("Unhealthy", model.failure) if model.failure else ("Stopping", _STOPPING)
            )
        return JSONResponse(errors.ModelUnavailable(cause).as_json() | {"status": status}, 503)

    async def _predict(self, request: Request, route: Route, name: str) -> Response:
        if self.stopping:
            raise errors.ModelUnavailable(_STOPPING)
        body = await _read(request, self.models[name].settings.max_request_bytes)
        ours = {"authorization", "pixserve-route"}
        headers = {key: value for key, value in request.headers.items() if key not in ours}
        if route.dialect:
            headers["pixserve-route"] = route.dialect
        started = time.perf_counter()
        reply = await self.models[name].answer(body, headers)  # it may have been replaced by now
        self.metrics.count(name, reply, time.perf_counter() - started)
        return Response(reply["body"], reply["status"], reply["headers"])


def _error_in(response: Response) -> tuple[str, str]:
    if response.status_code >= 400:
        with suppress(ValueError, KeyError, TypeError):
            error = json.loads(bytes(response.body))
            return error["type"], error["message"]
    return "", ""


async def _read(request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                break
            chunks.append(chunk)
        else:
            return b"".join(chunks)
    raise errors.TooLarge(
        f"The request is over this server's limit of {limit:,} bytes. Send the image as JPEG, or "
        "raise the setting `max_bytes`."
    )


def _playground_file(name: str) -> Response:
    for path in (_FILES / "ui").iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            return Response(path.read_bytes(), 200, _PAGE_HEADERS, _MEDIA_TYPES[path.suffix])
    raise errors.NotFound(f"The playground has no file {quoted(name)}. Open /ui/.")
