"""Prometheus metrics, with the names and labels of TorchServe's, so one dashboard serves both."""

from __future__ import annotations

import asyncio
import re
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...handlers.errors import PixserveError, ServerError
from ..engine import Condition, Engine
from ..jobs.record import KINDS, STATUSES
from .jobs import Jobs
from .queue import Queue

_REFUSALS = (
    *("BadRequest", "Unauthorized", "NotFound", "MethodNotAllowed", "TooLarge", "InferenceError"),
    *("ModelUnavailable", "Overloaded", "WorkerDied", "OutOfMemory", "RateLimited", "Forbidden"),
    "StoreUnavailable",
)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {"PixserveReadyWorkers", "PixserveQueued", "PixserveJobs", "PixserveJobBytes"}
_GAUGES |= {"PixserveModelState", "PixserveModelVersion"}
_FAMILY = re.compile(rb"(?:# \w+ )?([\w:]*)")

Labels = tuple[tuple[str, str], ...]


class Metrics:
    """Counts what the gateway sees. As an ASGI application, it serves /metrics."""

    def __init__(
        self, queues: Mapping[str, Queue], names: Sequence[str], engine: Engine, jobs: Jobs
    ) -> None:
        self._store, self._runner = jobs.store, jobs.runner
        self._queues, self._engine, self._registry = queues, engine, CollectorRegistry()
        self._host = ("Hostname", socket.gethostname())
        self._counts: dict[tuple[str, Labels], float] = defaultdict(float)
        disable_created_metrics()
        self._seconds = Histogram(
            "PixserveRequestSeconds",
            "From a request's first byte to its reply's last",
            ["ModelName"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        # A rate needs the zero before the first event.
        for error_type in _REFUSALS:
            self.count_refusal(error_type, 0)
        for name in names:
            self._seconds.labels(name)
        self._registry.register(self)  # type: ignore[arg-type]
        engine.on_outside_call = self.count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        theirs = b""
        with suppress(ServerError):  # ours then show that there is no worker
            theirs = await asyncio.to_thread(self._engine.metrics)
        with suppress(PixserveError, TimeoutError):  # the last counts then stand
            if self._store.is_open:
                await asyncio.wait_for(self._store.refresh(), 1)
        # The library would add `_total` to a counter's name, so it is given ours as untyped.
        lines = generate_latest(self._registry).replace(b" untyped\n", b" counter\n").splitlines()
        lines += [
            line for line in theirs.splitlines() if not re.fullmatch(r"Requests\dXX", _family(line))
        ]
        if wanted := Request(scope).query_params.getlist("name[]"):
            lines = [line for line in lines if _family(line) in wanted]
        media_type = "text/plain; version=0.0.4; charset=utf-8"
        await Response(b"\n".join([*lines, b""]), media_type=media_type)(scope, receive, send)

    def count(self, model: str, account: Mapping[str, Any]) -> None:
        """Counts a request that a worker of ours answered."""
        counts, labels = self._counts, (("ModelName", model), ("Level", "Model"), self._host)
        for stage, spent in account["milliseconds"].items():
            counts["PixserveStageTime", (("Stage", stage), *labels)] += spent
        if account["error"]:
            counts["PixserveErrors", (("Type", account["error"]["type"]), *labels)] += 1
            return
        counts["PixserveImages", labels] += 1
        counts["PixserveInputPixels", labels] += account["input_pixels"]
        counts["PixserveOutputPixels", labels] += account["output_pixels"]

    def count_refusal(self, error_type: str, number: int = 1) -> None:
        """Counts a request that no worker answered."""
        self._counts["PixserveRefusals", (("Type", error_type),)] += number

    def count_status(self, status: int, token: str | None) -> None:
        name = "Requests2XX" if status < 400 else "Requests4XX" if status < 500 else "Requests5XX"
        self._counts[name, (("Level", "Host"), self._host)] += 1
        if token:
            self._counts["PixserveTokenRequests", (("Token", token), ("Status", str(status)))] += 1

    def time_request(self, model: str, seconds: float) -> None:
        self._seconds.labels(model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        samples = dict(self._counts)
        samples["PixserveJobBytes", ()] = self._store.quota.used
        for name, queue in self._queues.items():
            lanes = [self._store.tallies.get(f"{name}/{kind}", {}) for kind in KINDS]
            for status in STATUSES:
                which = ("ModelName", name), ("Status", status)
                samples["PixserveJobs", which] = sum(lane.get(status, 0) for lane in lanes)
            samples["PixserveReadyWorkers", (("ModelName", name),)] = len(queue.deployment.pids)
            waiting = queue.length + self._runner.backlog(name)
            samples["PixserveQueued", (("ModelName", name),)] = waiting
            samples |= _of_the_model(queue)
        families: dict[str, Metric] = {}
        for (name, labels), value in samples.items():
            kind = "gauge" if name in _GAUGES else "unknown"
            families.setdefault(name, Metric(name, name, kind)).add_sample(
                name, dict(labels), value
            )
        yield from families.values()


def _of_the_model(queue: Queue) -> dict[tuple[str, Labels], float]:
    deployment, model = queue.deployment, ("ModelName", queue.deployment.name)
    samples: dict[tuple[str, Labels], float] = {
        ("PixserveModelVersion", (model, ("Version", deployment.shipment.version))): 1,
        ("PixserveLoads", (model,)): queue.loads,
    }
    for each in Condition:
        samples["PixserveModelState", (model, ("State", each.value))] = each is deployment.condition
    for reason, count in queue.unloads.items():
        samples["PixserveUnloads", (model, ("Reason", reason))] = count
    return samples


def _family(line: bytes) -> str:
    return _FAMILY.match(line)[1].decode()  # type: ignore[index]
