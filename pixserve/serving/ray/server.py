"""A server whose models are Ray Serve applications, and which leaves nothing behind."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...archiver.model import ForeignArchive, ModelSpec, PathLike, resolve
from ...handlers.core.values import quoted
from ...handlers.errors import NotFound, ServerError, SettingsError
from .. import ports
from ..hosting import Hosting, distinct_names
from ..process import Driver
from ..shipment import Shipment, prepare


class RayServer:
    """Ready to answer once constructed. Use it in a `with` block, or call `stop`."""

    def __init__(
        self,
        models: Sequence[ModelSpec | ForeignArchive],
        hosting: Hosting,
        *,
        address: str | None = None,
        max_workers: int | None = None,
    ) -> None:
        self.names = distinct_names(models)
        self._on_cluster, self._max_workers = address is not None, max_workers
        ports.reserve(hosting.host, hosting.port, others=0)  # before Ray's slow start
        self._stopping = False
        self._driver = Driver(f"{__package__}.service:Service", address)
        try:
            shipments = [self._prepare(model) for model in models]
            self.port, metrics_port = self._driver.call("start", shipments, hosting, max_workers)
        except BaseException:
            self._driver.close()
            raise
        self.url, self.metrics_url = hosting.url(self.port), f"http://127.0.0.1:{metrics_port}"

    def __enter__(self) -> RayServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        """The id of the process that listens. A local Ray's processes descend from it."""
        return self._driver.process.pid

    def prediction_url(self, name: str | None = None) -> str:
        return f"{self.url}/predictions/{name or self.names[0]}"

    def worker_pids(self, name: str | None = None) -> list[int]:
        """Of the running replicas, each on its own machine."""
        return self._driver.call("worker_pids", self._known(name or self.names[0]))

    def replace(self, name: str, model: ModelSpec | ForeignArchive | PathLike) -> None:
        """Fails no request. If the new model cannot serve, this raises and the old one stays."""
        self._known(name)
        with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
            found = (
                model
                if isinstance(model, ModelSpec | ForeignArchive)
                else resolve(model, Path(scratch))
            )
            shipment = self._prepare(replace(found, name=name))
        self._driver.call("replace", shipment)

    def wait(self) -> None:
        """Blocks while the server runs. Raises if it ends without `stop` having been called."""
        try:
            self._driver.call("wait")
        except ServerError:
            if not self._stopping:
                raise

    def stop(self) -> None:
        """Finishes accepted requests first."""
        self._stopping = True
        try:
            with suppress(ServerError):
                self._driver.call("drain")
        finally:
            self._driver.close()

    def _prepare(self, model: ModelSpec | ForeignArchive) -> Shipment:
        shipment = prepare(model, self._driver.folder, self._on_cluster)
        least = shipment.settings.workers or 1
        if self._max_workers is not None and self._max_workers < least:
            raise SettingsError(
                f"`--max-workers` is {self._max_workers}, below the {least} that {model.name} "
                "starts with. Raise it, or lower `--workers`."
            )
        return shipment

    def _known(self, name: str) -> str:
        if name not in self.names:
            raise NotFound(
                f"There is no model {quoted(name)}. Name one of {', '.join(self.names)}."
            )
        return name
