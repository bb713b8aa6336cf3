"""The ASGI application. It judges each request from its head, before any of its body is kept."""

from __future__ import annotations

import asyncio
import hmac
import re
import time
from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...handlers import errors
from ...handlers.core.machine import host_memory
from ...handlers.core.values import key_name
from ...handlers.wire.forms import Part, parts_of
from ...handlers.wire.headers import ROUTE
from ...handlers.wire.options import OPTION_NAMES
from ..engine import Answer, Deployment, Engine, Message
from . import pages
from .metrics import Metrics
from .queue import Queue
from .routes import Route, find_route
from .visit import Visit

_MOST_BODY_BYTES = 512 * 2**20
_STRAY_PERCENT = re.compile(rb"%(?![0-9A-Fa-f]{2})")


class Gateway:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deployments: Sequence[Deployment],
        token: str | None,
        engine: Engine,
    ) -> None:
        self.queues: dict[str, Queue] = {}
        self.metrics = Metrics(self.queues, [each.name for each in deployments], engine)
        for each in sorted(deployments, key=lambda deployment: deployment.name):
            self.queues[each.name] = Queue(loop, each, self.metrics.count)
        self.stopping = False
        self.accepted: dict[Visit, int] = {}
        """The requests for a model that are not yet answered, with their bodies' sizes."""
        self._token, self._budget = token, min(_MOST_BODY_BYTES, host_memory() // 16)
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit(scope, receive, send)
        try:
            try:
                answer = await self._respond(visit)
            except ClientDisconnect:
                visit.log()
                return
            except errors.PixserveError as error:
                answer = self._refuse(error)
            self.metrics.count_status(answer.status)
            await visit.reply(answer, closing=self.stopping)
        finally:
            self._held -= self.accepted.pop(visit, 0)
            if visit.model:
                self.metrics.time_request(visit.model, time.monotonic() - visit.arrived)
        await visit.end()

    def cut_off(self) -> int:
        """Answers every accepted request that has no reply yet with a 503, and counts them."""
        error = errors.ModelUnavailable(
            "The server stopped before it could answer. Send the request again, or raise "
            "`--drain-seconds`."
        )
        return sum(visit.interrupt(error) for visit in self.accepted)

    def _refuse(self, error: errors.PixserveError) -> Answer:
        self.metrics.count_refusal(type(error).__name__)
        return pages.refusal(error)

    async def _respond(self, visit: Visit) -> Answer:
        if _STRAY_PERCENT.search(visit.scope["raw_path"] + b"?" + visit.scope["query_string"]):
            raise errors.BadRequest("The URL has a stray %. Write it as %25.")
        route, named = find_route(visit.scope["path"])
        if not (route and route.is_open):
            self._check_token(visit.headers.get("authorization", ""))
        if not route:
            raise errors.NotFound(
                "There is no such route. Send images to /predictions/NAME; /openapi.json lists the "
                "rest."
            )
        if visit.method not in route.methods:
            allowed = ", ".join(route.methods)
            answer = self._refuse(errors.MethodNotAllowed(f"This route takes only {allowed}."))
            answer.headers["Allow"] = allowed
            return answer
        if route.action == "predict":
            with visit.interruptible():
                return await self._predict(visit, route, named)
        return self._page(route.action, named.get("name"))

    def _check_token(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        if self._token and scheme.lower() != "bearer":
            raise errors.Unauthorized(
                "This server needs its token. Send `Authorization: Bearer TOKEN`."
            )
        if self._token and not hmac.compare_digest(token.strip().encode(), self._token.encode()):
            raise errors.Unauthorized(
                "The token is wrong. Send the one that the server was started with."
            )

    def _page(self, action: str, name: str | None) -> Answer:
        if action in pages.FIXED:
            return pages.as_json(pages.FIXED[action])
        if action in pages.WHEN_HEALTHY:
            queues = [self._queue(name)] if name else self.queues.values()
            deployments = (queue.deployment for queue in queues)
            return pages.health(deployments, self.stopping, pages.WHEN_HEALTHY[action])
        if action == "models":
            return pages.as_json({"models": [{"name": name} for name in self.queues]})
        if action == "redirect":
            return Answer(302, {"Location": "ui/"})
        return pages.openapi() if action == "openapi" else pages.playground(name or "index.html")

    def _queue(self, name: str | None) -> Queue:
        if not name and len(self.queues) > 1:
            names = ", ".join(self.queues)
            raise errors.BadRequest(f"Name one model with ?model_name=NAME: {names}.")
        if name and name not in self.queues:
            names = ", ".join(self.queues)
            raise errors.NotFound(f"There is no such model. This server has {names}.")
        return self.queues[name or next(iter(self.queues))]

    async def _predict(self, visit: Visit, route: Route, named: dict[str, str]) -> Answer:
        queue = self._queue(named.get("name") or dict(visit.query).get("model_name"))
        shipment = queue.deployment.shipment
        if named.get("version", shipment.versions[0]) not in shipment.versions:
            raise errors.NotFound(
                f"The model {shipment.name} has only the version {shipment.versions[0]}. "
                f"Send images to /predictions/{shipment.name}."
            )
        if self.stopping:
            raise errors.ModelUnavailable(pages.STOPPING)
        limit = shipment.settings.max_request_bytes
        self._reserve(visit, int(visit.headers.get("content-length", 0)), limit)
        queue.check_room()
        visit.model = shipment.name
        body = await visit.body(lambda size: self._reserve(visit, size, limit))
        message = self._message(visit, body, route, named.get("tail", ""), shipment.is_ours)
        del body  # a form's parts are copies
        return await visit.unless_the_client_leaves(queue.submit(message))

    def _reserve(self, visit: Visit, size: int, limit: int) -> None:
        """Accepts a request with a body of this size, or lets an accepted one grow to it."""
        if size > limit:
            raise errors.TooLarge(
                f"The request is over this server's limit of {limit:,} bytes. Send the image as "
                "JPEG, or raise the setting `max_bytes`."
            )
        before = self.accepted.get(visit, 0)
        others = self._held - before
        if size > before and others and others + size > self._budget:
            raise errors.Overloaded(
                "The server is overloaded: the requests that it has accepted fill the "
                f"{self._budget >> 20} MiB set aside for them. Try again shortly."
            )
        self.accepted[visit] = max(size, before)
        self._held = others + self.accepted[visit]

    def _message(
        self, visit: Visit, body: bytes, route: Route, tail: str, is_ours: bool
    ) -> Message:
        """Builds what a worker gets, which is what TorchServe's own port would have given it."""
        kind = visit.headers.get("content-type", "")
        changed: dict[str, str | None] = {ROUTE: route.dialect, "url_path": tail}
        if route.explains or "explain" not in visit.headers:
            changed["explain"] = str(route.explains)
        if self._token:
            changed["authorization"] = None
        if kind.lower().startswith("application/x-www-form-urlencoded"):
            changed["content-type"] = kind = "application/octet-stream"  # curl's label for any file
        parts = parts_of(body, kind)
        for key, value in visit.query:
            if is_ours and key_name(key) in OPTION_NAMES:
                changed[f"x-pixserve-{key_name(key).replace('_', '-')}"] = value
            elif not is_ours and route.query_is_fields:
                parts.insert(0, Part(key, "", value.encode()))
        # Handlers look headers up by their exact spelling, so the client's is kept.
        spelling = visit.scope["spelling"]
        merged = {**visit.headers, **changed}.items()
        headers = {spelling.get(k, k) if k != ROUTE else k: v for k, v in merged if v is not None}
        return Message(visit.id, parts, headers, visit.arrived)
