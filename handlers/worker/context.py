"""What a handler or a script is told about where it runs."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..core.settings import Settings
from ..loading.source import MANIFEST, Source

NEIGHBOURS = "PIXSERVE_NEIGHBOURS"
"""How many workers share the machine, where there is no TorchServe to count them."""


@dataclass(frozen=True)
class Setup:
    """What an adapter has found out for its worker."""

    source: Source
    settings: Settings
    workers: int = 1
    """How many share this machine."""
    reply_bytes: int | None = None
    """TorchServe's `max_response_size`, if that applies."""
    cpu_seconds: Callable[[], float] = time.process_time
    """The CPU time that the model has used, by which the watchdog sees that it is not stuck."""

    @classmethod
    def of_archive(cls, context: Any, workers: int | None = None, **others: Any) -> Setup:
        folder = Path(context.system_properties["model_dir"]).absolute()
        config = context.model_yaml_config or {}
        settings = Settings.for_worker(config)
        workers = max(workers or int(os.environ.get(NEIGHBOURS, 1)), settings.workers or 1)
        source = Source.in_archive(folder, context.manifest or {}, config)
        return cls(source, settings, workers, **others)


class RequestContext:
    """One request's headers, and those that a hook or a script has set on its reply."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers, self.reply_headers = headers, dict[str, str]()

    def get_request_property(self, name: str) -> str | None:
        return next((v for k, v in self._headers.items() if k.lower() == name.lower()), None)

    def get_request_properties(self) -> dict[str, str]:
        return dict(self._headers)


class Context:
    """The context on Ray and in Python. Users' code reads it as it would read TorchServe's."""

    setup: Setup
    metrics = None

    def __init__(
        self, name: str, folder: Path, config: Any, manifest: Any = None, **properties: Any
    ) -> None:
        self.model_name, self.model_yaml_config, self.manifest = name, config, manifest or {}
        self.system_properties = {"model_dir": str(folder), "gpu_id": None, "batch_size": 1}
        self.system_properties |= properties
        self.request_processor = [RequestContext({})]

    @classmethod
    def of_archive(cls, folder: Path, **properties: Any) -> Context:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        config = yaml.safe_load((folder / manifest["model"]["configFile"]).read_bytes())
        return cls(manifest["model"]["modelName"], folder, config, manifest, **properties)

    @classmethod
    def beside(cls, other: Any, request: RequestContext) -> Context:
        """A context like `other`, which may be TorchServe's, for one further request."""
        folder = Path(other.system_properties["model_dir"])
        context = cls(other.model_name, folder, other.model_yaml_config, other.manifest)
        context.system_properties, context.metrics = other.system_properties, other.metrics
        context.request_processor = [request]
        return context

    def get_request_header(self, index: int, name: str) -> str | None:
        return self.request_processor[index].get_request_property(name)

    def get_all_request_header(self, index: int) -> dict[str, str]:
        return self.request_processor[index].get_request_properties()

    def set_response_header(self, index: int, name: str, value: str) -> None:
        self.request_processor[index].reply_headers[name] = value

    def set_response_content_type(self, index: int, value: str) -> None:
        """Has no effect, as on TorchServe: a reply's type comes from what the script returns."""
