"""The ASGI application. It judges each request from its head, before any of its body is kept."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import urlencode

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...handlers import errors
from ...handlers.blobs import sniff
from ...handlers.core.failures import own_fault
from ...handlers.core.limits import Limits
from ...handlers.core.traits import Traits
from ...handlers.host.machine import host_memory
from ...handlers.images import decode
from ...handlers.wire.forms import Part, parts_of
from ...handlers.wire.headers import (
    ONLY_FROM_THE_GATEWAY,
    QUERY,
    REQUEST_ID,
    ROUTE,
    TICKET,
    header_in,
)
from ..engine import Answer, Deployment, Engine, Message
from ..hosting import Hosting
from ..jobs import intake
from ..jobs.record import JobRecord
from ..jobs.store import Store
from . import openapi, pages
from .access import Access, Cors, is_preflight
from .budget import Budget, Outbox
from .jobs import Jobs, asks_for_a_job
from .metrics import Metrics
from .queue import Queue
from .routes import Route, find_route
from .tracing import Tracer
from .visit import PIECE_BYTES, Visit

logger = logging.getLogger("pixserve")

_MOST_BODY_BYTES = 512 * 2**20
_SCREENED_FROM_BYTES = 16 * 2**20
_POLLED = {"ping", "signatures", "job"}
_STRAY_PERCENT = re.compile(rb"%(?![0-9A-Fa-f]{2})")


class Gateway:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deployments: Sequence[Deployment],
        hosting: Hosting,
        engine: Engine,
        store: Store,
    ) -> None:
        self.queues: dict[str, Queue] = {}
        self.jobs, self.stopping = Jobs(store, self.queues), False
        self.metrics = Metrics(self.queues, [each.name for each in deployments], engine, self.jobs)
        for each in sorted(deployments, key=lambda deployment: deployment.name):
            self.queues[each.name] = Queue(loop, each, self.metrics.count)
        self.accepted: set[Visit] = set()
        """The requests for a model whose clients do not yet have their whole reply."""
        self.access, self._cors = Access(hosting.tokens), Cors(hosting.cors_origins)
        self.tracer, self._turns = Tracer.if_asked_for(), asyncio.Lock()
        self._screener = ThreadPoolExecutor(1)  # each further thread would slow the event loop
        share = min(_MOST_BODY_BYTES, host_memory() // 16)
        self._uploads, self._replies = Budget(share), Budget(share, evicts=False)
        self._spool = Budget(4 * share)  # no more, because a temp folder may itself be in memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit(scope, receive, send, self._turns)
        visit.reply_headers |= self._cors.headers_for(visit.headers.get("origin"))
        with ExitStack() as cleanup:
            cleanup.callback(self._forget, visit)
            try:
                answer = await self._answer(visit, cleanup)
                self.metrics.count_status(answer.status, visit.caller)
                await visit.reply(answer, closing=self.stopping)
            except ClientDisconnect:
                visit.log()
                return
        del answer  # it may be large, and an unwanted body may be long in coming
        await visit.end()

    def cut_off(self) -> int:
        """Answers every accepted request that has no reply yet with a 503, and counts them."""
        error = errors.ModelUnavailable(
            "The server stopped before it could answer. Send the request again, or raise "
            "`--drain-seconds`."
        )
        return sum(visit.interrupt(error) for visit in self.accepted)

    async def _answer(self, visit: Visit, cleanup: ExitStack) -> Answer:
        try:
            answer = await self._respond(visit, cleanup)
            if not answer.is_paced and (answer.rest or len(answer.body) > PIECE_BYTES):
                outbox = Outbox(visit, self._replies, self._spool)
                cleanup.callback(outbox.close)
                await outbox.take(answer)
            return answer
        except errors.PixserveError as error:
            return self._refuse(error.with_traceback(None))  # which would keep the body
        except ClientDisconnect:
            raise
        except Exception as error:
            logger.debug("The traceback of a failed request:", exc_info=True)
            return self._refuse(own_fault(error))
        finally:
            self._uploads.release(visit)

    def _forget(self, visit: Visit) -> None:
        self.accepted.discard(visit)
        if visit.model:
            self.metrics.time_request(visit.model, time.monotonic() - visit.arrived)
        if self.tracer and visit.is_for_a_model:
            self.tracer.record(visit)

    def _refuse(self, error: errors.PixserveError) -> Answer:
        self.metrics.count_refusal(type(error).__name__)
        return pages.refusal(error)

    async def _respond(self, visit: Visit, cleanup: ExitStack) -> Answer:
        if _STRAY_PERCENT.search(visit.scope["raw_path"] + b"?" + visit.scope["query_string"]):
            raise errors.BadRequest("The URL has a stray %. Write it as %25.")
        if is_preflight(visit.method, visit.headers):  # a browser sends no token with it
            return self._cors.preflight(visit.headers)
        route, named = find_route(visit.scope["path"])
        visit.is_for_a_model = bool(route and route.runs_the_model)
        if route and self.tracer:
            visit.route = route.template(named)
        is_polled = route and route.action in _POLLED and visit.method != "DELETE"
        visit.is_a_poll = bool(is_polled and "x-poll" in visit.headers)
        if not (route and route.is_open):
            visit.token = self.access.identify(visit.headers.get("authorization", ""))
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
                return await self._predict(visit, route, named, cleanup)
        if route.action.startswith("job"):
            return await self.jobs.respond(visit, route.action, named["name"], cleanup)
        if route.action == "openapi":
            return pages.as_json(openapi.describe(self._described_to(visit)))
        return self._page(visit, route.action, named)

    def _described_to(self, visit: Visit) -> list[Deployment]:
        """The page is open to all, but the models' names are not."""
        with suppress(errors.Unauthorized):
            self.access.identify(visit.headers.get("authorization", ""))
            return [queue.deployment for queue in self.queues.values()]
        return []

    def _page(self, visit: Visit, action: str, named: dict[str, str]) -> Answer:
        name = named.get("name")
        if action in pages.FIXED:
            return pages.as_json(pages.FIXED[action])
        if action in pages.WHEN_HEALTHY:
            queues = [self._queue(name, named.get("version"))] if name else self.queues.values()
            deployments = [queue.deployment for queue in queues]
            listed = self._described_to(visit) if action == "ping" else ()
            return pages.health(deployments, self.stopping, pages.WHEN_HEALTHY[action], listed)
        if action == "models":
            return pages.as_json({"models": [{"name": name} for name in self.queues]})
        if action == "signatures":
            return pages.signatures(queue.deployment for queue in self.queues.values())
        if action == "redirect":
            return Answer(302, {"Location": "ui/"})
        return pages.playground(name or "index.html")

    def _queue(self, name: str | None, version: str | None) -> Queue:
        if not name and len(self.queues) > 1:
            names = ", ".join(self.queues)
            raise errors.BadRequest(f"Name one model with ?model_name=NAME: {names}.")
        if name and name not in self.queues:
            names = ", ".join(self.queues)
            raise errors.NotFound(f"There is no such model. This server has {names}.")
        queue = self.queues[name or next(iter(self.queues))]
        name, versions = queue.deployment.name, queue.deployment.shipment.versions
        # TF Serving and Open Inference count versions in whole numbers, and to ovmsclient 0 is any.
        if version and version not in {*versions, versions[0].removesuffix(".0"), "0"}:
            raise errors.NotFound(
                f"The model {name} has only the version {versions[0]}. "
                f"Send images to /predictions/{name}."
            )
        return queue

    async def _predict(
        self, visit: Visit, route: Route, named: dict[str, str], cleanup: ExitStack
    ) -> Answer:
        name = named.get("name") or dict(visit.query).get("model_name")
        queue = self._queue(name, named.get("version"))
        shipment = queue.deployment.shipment
        if self.stopping:
            raise errors.ModelUnavailable(pages.STOPPING)
        if route.runs_the_model:
            await self.access.charge_everywhere(visit.token, self.jobs.store)
        headers = self._headers(visit, route, named.get("tail", ""), shipment.is_ours)
        kind = header_in(headers, "content-type")
        fields = visit.query[::-1] if route.query_is_fields and not shipment.is_ours else []
        takes_videos = queue.deployment.takes_clips and not route.dialect
        if visit.method in {"POST", "PUT"} and asks_for_a_job(visit):
            if not queue.deployment.has_been_ready:  # what the model takes is not known yet
                raise errors.ModelUnavailable(queue.deployment.cause)
            self.accepted.add(visit)
            return await self.jobs.submit(visit, JobRecord(shipment.name, headers, fields))
        reserve = partial(self._reserve, visit, shipment.settings.max_request_bytes, takes_videos)
        if not (says_video := takes_videos and kind.lower().startswith("video/")):
            reserve(0)
        queue.check_room()
        visit.model = shipment.name
        self.accepted.add(visit)
        if says_video:
            return await self.jobs.run_now(
                visit, JobRecord(shipment.name, headers), visit.pieces(), cleanup
            )
        bodies = [await visit.body(reserve)]
        parts = [Part(name, "", text.encode()) for name, text in fields] + parts_of(bodies[0], kind)
        if takes_videos and any(sniff.video_format(part.content) for part in parts):
            del parts
            job, pieces = JobRecord(shipment.name, headers), self._handed_over(visit, bodies)
            return await self.jobs.run_now(visit, job, pieces, cleanup)
        del bodies  # a form's parts are copies
        ticket = {TICKET: visit.id} if shipment.is_ours else {}
        message = Message(visit.id, parts, headers | ticket, visit.arrived)
        if shipment.decodes_pictures and message.size > _SCREENED_FROM_BYTES:
            await self._screen(message, Limits(shipment.settings, Traits("0..1")))
        return await visit.unless_the_client_leaves(queue.submit(message))

    async def _handed_over(self, visit: Visit, bodies: list[bytes]) -> AsyncIterator[bytes]:
        """Once the body is on disk, it no longer takes memory."""
        yield bodies.pop()
        self._uploads.release(visit)

    async def _screen(self, message: Message, limits: Limits) -> None:
        """A worker would refuse the same files, but only after a wait and a long transfer."""
        largest = max((part.content for part in message.parts), key=len)
        await asyncio.get_running_loop().run_in_executor(
            self._screener, decode.screen, largest, limits.admit_bytes
        )

    def _reserve(self, visit: Visit, limit: int, takes_videos: bool, arrived: int) -> None:
        """Raises unless there is room for the body. Only the bytes that have arrived take any."""
        stated = int(visit.headers.get("content-length", 0))
        if max(arrived, stated) > limit:
            raise intake.too_large(limit, takes_videos)
        if not self._uploads.hold(visit, arrived, stated):
            raise errors.Overloaded(
                "The server is overloaded: the requests that it has accepted fill the "
                f"{self._uploads.size >> 20} MiB set aside for them. Try again shortly."
            )

    def _headers(self, visit: Visit, route: Route, tail: str, is_ours: bool) -> dict[str, str]:
        """Those that a worker gets, which are what TorchServe's own port would have given it."""
        kind = visit.headers.get("content-type", "")
        changed: dict[str, str | None] = dict.fromkeys(ONLY_FROM_THE_GATEWAY)
        changed |= {ROUTE: route.dialect, "url_path": tail, REQUEST_ID: visit.request_id}
        if route.explains or "explain" not in visit.headers:
            changed["explain"] = str(route.explains)
        if self.access.needs_token:
            changed["authorization"] = None
        if kind.lower().startswith("application/x-www-form-urlencoded"):
            changed["content-type"] = "application/octet-stream"  # curl's label for any file
        if is_ours and visit.query:
            changed[QUERY] = urlencode(visit.query)
        # Handlers look headers up by their exact spelling, so the client's is kept.
        spelling = visit.scope["spelling"]
        merged = {**visit.headers, **changed}.items()
        return {spelling.get(k, k) if k != ROUTE else k: v for k, v in merged if v is not None}
