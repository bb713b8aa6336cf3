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

from ..core.model import Ticket
from ..core.settings import Settings
from ..loading.source import MANIFEST, Source
from ..wire.messages import Request

NEIGHBOURS = "PIXSERVE_NEIGHBOURS"
"""How many of the model's workers share the machine, where there is no TorchServe to count them."""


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
        self._headers, self._reply_headers = headers, dict[str, str]()

    def request(self, fields: Mapping[str, object], id: str, ticket: Ticket | None) -> Request:
        lowered = {name.lower(): value for name, value in self._headers.items()}
        return Request(fields, lowered, ticket=ticket, id=id, context=self)

    def get_request_property(self, name: str) -> str | None:
        return next((v for k, v in self._headers.items() if k.lower() == name.lower()), None)

    def get_request_properties(self) -> dict[str, str]:
        return dict(self._headers)

    def add_response_property(self, name: str, value: str) -> None:
        self._reply_headers[name] = value

    def get_response_headers(self) -> dict[str, str]:
        return self._reply_headers

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        """Has no effect: a reply's status comes from what the hook or the script raises."""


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

    def get_request_header(self, index: int, name: str) -> str | None:
        return self.request_processor[index].get_request_property(name)

    def get_all_request_header(self, index: int) -> dict[str, str]:
        return self.request_processor[index].get_request_properties()

    def set_response_header(self, index: int, name: str, value: str) -> None:
        self.request_processor[index].add_response_property(name, value)

    def set_response_content_type(self, index: int, value: str) -> None:
        """Has no effect, as on TorchServe: a reply's type comes from what the script returns."""
