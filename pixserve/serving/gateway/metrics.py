"""Prometheus metrics, under the names that TorchServe gives ours, so one dashboard serves both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, start_http_server

from ...handlers import errors
from ..ray.application import Application

_REFUSALS = (errors.Overloaded, errors.WorkerDied, errors.ModelUnavailable, errors.Unauthorized)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, models: Mapping[str, Application]) -> None:
        self._models, self._registry = models, CollectorRegistry()
        self._counts: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for error in _REFUSALS:  # a rate needs the zero before the first event
            self._add("Refusals", 0, Type=error.__name__)
        self._seconds = Histogram(
            "PixserveRequestSeconds",
            "Waiting for a worker, and its work",
            ["ModelName"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._registry.register(self)  # type: ignore[arg-type]

    def listen(self, port: int) -> int:
        """On loopback. Returns the port, which for 0 is a free one."""
        return start_http_server(port, "127.0.0.1", self._registry)[0].server_port

    def count(self, model: str, reply: Mapping[str, Any], seconds: float) -> None:
        add = partial(self._add, ModelName=model)
        self._seconds.labels(model).observe(seconds)
        for stage, spent in reply["milliseconds"].items():
            add("StageTime", spent, Stage=stage)
        if reply["error"]:
            add("Errors", 1, Type=reply["error"]["type"])
            return
        add("Images", 1)
        add("InputPixels", reply["input_pixels"])
        add("OutputPixels", reply["output_pixels"])

    def count_refusal(self, error_type: str) -> None:
        """For a request that no worker answered."""
        self._add("Refusals", 1, Type=error_type)

    def collect(self) -> Iterator[Metric]:
        samples = dict(self._counts)
        for name, model in list(self._models.items()):
            samples["ReadyWorkers", (("ModelName", name),)] = len(model.pids)
            samples["Queued", (("ModelName", name),)] = model.queued
        families: dict[str, Metric] = {}
        for (name, labels), value in samples.items():
            # Untyped, since the library would add `_total` to a counter's name.
            family = families.setdefault(name, Metric(f"Pixserve{name}", name, "unknown"))
            family.add_sample(family.name, dict(labels), value)
        yield from families.values()

    def _add(self, name: str, value: float, **labels: str) -> None:
        self._counts[name, tuple(labels.items())] += value
