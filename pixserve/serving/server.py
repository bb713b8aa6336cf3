"""The caller's handle on a running server, which has its own ports and leaves nothing behind."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..archiver.finding import ForeignArchive, ModelSpec
from ..archiver.model import PathLike, resolve
from ..handlers.core.values import quoted
from ..handlers.errors import NotFound, ServerError
from . import ports
from .hosting import Hosting, distinct_names
from .process import Child
from .renewal import Renewal
from .shipment import RayStore
from .torchserve.store import TorchServeStore

logger = logging.getLogger("pixserve")

_CARRIED_OVER = ("workers", "idle_seconds")
"""A replacement that does not give these settings gets the old model's."""


class Server:
    """Ready to answer once constructed. Use it in a `with` block, or call `stop`.

    The gateway and the engine run in a child process, so the caller's own work never slows them.
    """

    pid: int
    """The process that the workers descend from: TorchServe's frontend, or Ray's driver."""
    management_url: str
    """On TorchServe only, as is `grpc_port`."""
    grpc_port: int

    def __init__(
        self,
        models: Sequence[ModelSpec | ForeignArchive],
        host: Hosting | str = "127.0.0.1",
        port: int = 8080,
        *,
        engine: str = "torchserve",
        address: str | None = None,
        max_workers: int | None = None,
    ) -> None:
        hosting = host if isinstance(host, Hosting) else Hosting(host, port)
        self.names = distinct_names(models)
        self._replacing, self._drain_seconds = threading.Lock(), hosting.drain_seconds
        self._stopping = False
        port, *spare = ports.reserve(hosting.host, hosting.port, others=5)
        self._child = Child(on_ray=engine == "ray", address=address)
        self._renewal = Renewal(hosting, self._child)
        try:
            self._store: RayStore | TorchServeStore
            if engine == "ray":
                self._store = RayStore(self._child.folder, address, max_workers)
            else:
                self._store = TorchServeStore(self._child.folder, spare, bool(hosting.tokens))
                self.management_url, self.grpc_port = self._store.management_url, spare[1]
            shipments = [self._store.add(model) for model in models]
            self._settings = {s.name: s.settings for s in shipments}
            self._child.create(f"{__package__}.service:Service", *self._store.engine(shipments))
            # A port that was merely free may be taken while Ray starts, so there it is chosen late.
            hosting = hosting if engine == "ray" else dataclasses.replace(hosting, port=port)
            self._renewal.start()  # loading may take minutes, and the port is open meanwhile
            self.port, metrics_port, self.pid = self._child.call("start", shipments, hosting)
        except BaseException:
            self._renewal.stop()
            self._child.close()
            raise
        self.url, self.metrics_url = hosting.url(self.port), hosting.metrics_url(metrics_port)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def prediction_url(self, name: str | None = None) -> str:
        return f"{self.url}/predictions/{name or self.names[0]}"

    def draws(self, name: str) -> bool:
        """Whether the model takes a seed, and no photo."""
        return self._child.call("task", self._known(name)) == "generate"

    def worker_pids(self, name: str | None = None) -> list[int]:
        """The process ids of a model's ready workers. On a cluster, each is on its own machine."""
        return self._child.call("worker_pids", self._known(name or self.names[0]))

    def replace(
        self, name: str, model: ModelSpec | ForeignArchive | PathLike, *, force: bool = False
    ) -> None:
        """Returns once `model` answers in the old one's place. If it raises, the old one stays.

        Without `force`, it refuses a model that would break the old one's callers.
        """
        with self._replacing, tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
            old = self._settings[self._known(name)]
            if not isinstance(model, ModelSpec | ForeignArchive):
                model = resolve(model, Path(scratch))
            if isinstance(model, ModelSpec):
                kept = {k: getattr(model.settings, k) or getattr(old, k) for k in _CARRIED_OVER}
                model = dataclasses.replace(model, settings=model.settings.updated(kept))
            shipment = self._store.add(dataclasses.replace(model, name=name))
            self._settings[name] = self._child.call("replace", name, shipment, force).settings

    def rollback(self, name: str, *, force: bool = False) -> None:
        """As `replace`, with the version that the last `replace` or `rollback` took away."""
        with self._replacing:
            shipment = self._child.call("replace", self._known(name), None, force)
            self._settings[name] = shipment.settings

    def wait(self) -> None:
        """Blocks while the server runs. Raises if it ends without `stop` having been called."""
        try:
            self._child.call("wait")
        except ServerError:
            if not self._stopping:
                raise

    def stop(self) -> None:
        """Refuses new requests, and gives the accepted ones `drain_seconds` to finish."""
        self._stopping, seconds = True, self._drain_seconds
        self._renewal.stop()
        try:
            with suppress(ServerError):  # it has ended already
                if late := self._child.call("drain", seconds, timeout=seconds + 10):
                    logger.warning("Cut off %d requests. `--drain-seconds` waits longer.", late)
        finally:
            self._child.close()

    def _known(self, name: str) -> str:
        if name not in self.names:
            raise NotFound(
                f"There is no model {quoted(name)}. This server has {', '.join(self.names)}."
            )
        return name
