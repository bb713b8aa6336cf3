"""OpenTelemetry spans for a request's stages. They are off unless the standard variables ask."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from ...handlers.errors import install_hint, summarise
from .visit import Visit

logger = logging.getLogger("pixserve")

_ADDRESSES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PACKAGES = "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"


class Tracer:
    def __init__(self, exporters: list[str]) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "pixserve"})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        for name in exporters:
            found = entry_points(group="opentelemetry_traces_exporter", name=name)
            if not found:
                raise LookupError(f"there is no exporter {name}")
            self._provider.add_span_processor(BatchSpanProcessor(found[name].load()()))
        self._tracer = self._provider.get_tracer("pixserve")
        self._api, self._parent_in = trace, propagate.extract

    @classmethod
    def if_asked_for(cls) -> Tracer | None:
        """A cluster may set the variables for all of its pods, so a failure only warns."""
        try:
            return cls(exporters) if (exporters := _exporters(os.environ)) else None
        except Exception as error:
            hint = install_hint("otel", _PACKAGES)
            logger.warning("Tracing is asked for, but is off: %s. %s", summarise(error), hint)
            return None

    def record(self, visit: Visit) -> None:
        """All spans are made at the end, so a request's own path has no tracing in it."""
        api, now = self._api, time.monotonic()
        offset = time.time_ns() - int(now * 1e9)

        def start(name: str, moment: float, parent: Any, **options: Any) -> Any:
            return self._tracer.start_span(name, parent, start_time=at(moment), **options)

        def at(moment: float) -> int:
            return offset + int(moment * 1e9)

        facts = {
            "http.request.method": visit.method,
            "http.response.status_code": visit.status,
            "http.route": visit.route,
            "url.path": visit.scope["path"],
            "url.scheme": visit.scope["scheme"],
            "pixserve.request_id": visit.request_id,
            "pixserve.model": visit.model,
            "pixserve.token": visit.caller,
            "error.type": visit.error_type,
        }
        options = {"kind": api.SpanKind.SERVER, "attributes": {k: v for k, v in facts.items() if v}}
        whole = start(
            f"{visit.method} {visit.route}",
            visit.arrived,
            self._parent_in(visit.headers),
            **options,
        )
        if visit.status >= 500:
            whole.set_status(api.StatusCode.ERROR)
        for name, first, last in _stages(visit, now):
            start(name, first, api.set_span_in_context(whole)).end(at(last))
        whole.end(at(now))

    def close(self) -> None:
        """Sends the spans that still wait."""
        self._provider.shutdown()


def _stages(visit: Visit, now: float) -> list[tuple[str, float, float]]:
    """A worker reports only how long each of its stages took, so they are laid end to end."""
    answered = visit.answered or now
    received = min(visit.received or answered, answered)
    stages, end = [("reply", answered, now)], answered
    for name, milliseconds in reversed(visit.milliseconds.items()):
        stages.append((name, start := max(end - milliseconds / 1000, received), end))
        end = start
    waited = [("queue", received, end)] if visit.model else []
    return [("upload", visit.arrived, received), *waited, *reversed(stages)]


def _exporters(variables: Mapping[str, str]) -> list[str]:
    """Their entry points. The SDK's own default would send to localhost without being asked."""
    if variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    named = variables.get("OTEL_TRACES_EXPORTER") or "otlp" * any(map(variables.get, _ADDRESSES))
    protocol = variables.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variables.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL", ""
    )
    otlp = "otlp_proto_grpc" if protocol.strip() == "grpc" else "otlp_proto_http"
    names = named.lower().replace(",", " ").split()
    return [otlp if name == "otlp" else name for name in names if name != "none"]
