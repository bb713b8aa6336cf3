"""A running TorchServe with its own ports and folders, which leaves nothing behind."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..archiver.model import ForeignArchive, ModelSpec, PathLike, resolve
from ..handlers.core.machine import usable_cores
from ..handlers.core.values import quoted
from ..handlers.errors import ModelUnavailable, NotFound, ServerError
from . import ports
from .hosting import Hosting, distinct_names
from .torchserve.frontend import Frontend
from .torchserve.gpus import gpus_for_frontend
from .torchserve.java import find_java
from .torchserve.properties import limits_for
from .torchserve.store import Store

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.1
_DEATHS_BEFORE_GIVING_UP = 3


class Server:
    """Ready to answer once constructed. Use it in a `with` block, or call `stop`."""

    def __init__(
        self,
        models: Sequence[ModelSpec | ForeignArchive],
        host: Hosting | str = "127.0.0.1",
        port: int = 8080,
    ) -> None:
        self._hosting = hosting = host if isinstance(host, Hosting) else Hosting(host, port)
        self.names = distinct_names(models)
        java = find_java()
        self.port, *others = ports.reserve(hosting.host, hosting.port, others=5)
        self.url, self.grpc_port = hosting.url(self.port), others[2]
        self.management_url = f"http://127.0.0.1:{others[0]}"
        self.metrics_url = f"http://127.0.0.1:{hosting.metrics_port or others[1]}"
        self._replacing = threading.Lock()

        leftovers = ExitStack()
        self._finalizer = weakref.finalize(self, leftovers.close)
        try:
            gpu_count, gpu_variables = gpus_for_frontend()
            self._store = Store(gpu_count)
            leftovers.callback(self._store.delete)
            self._served = {model.name: (model, self._store.add(model)) for model in models}
            self._configure(models, others[3:], gpu_count)
            self._frontend = Frontend(java, self._store.folder, gpu_variables)
            leftovers.callback(self._frontend.kill)
            self.output = self._frontend.output
            self._frontend.start([folder for _, folder in self._served.values()], hosting)
            self._wait_until_ready(list(self._served.values()))
        except BaseException:
            self._finalizer()
            raise

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        """The process id of TorchServe's frontend."""
        return self._frontend.process.pid

    def prediction_url(self, name: str | None = None) -> str:
        return f"{self.url}/predictions/{name or self.names[0]}"

    def worker_pids(self, name: str | None = None) -> list[int]:
        return list(self._frontend.call("pids", self._known(name or self.names[0])))

    def replace(self, name: str, model: ModelSpec | ForeignArchive | PathLike) -> None:
        """Returns once `model` answers in the old one's place. If it raises, the old one stays."""
        with self._replacing, tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
            old, spent = self._served[self._known(name)]
            if not isinstance(model, ModelSpec | ForeignArchive):
                model = resolve(model, Path(scratch))
            if (
                isinstance(model, ModelSpec)
                and isinstance(old, ModelSpec)
                and not model.settings.workers
            ):
                settings = model.settings.updated({"workers": old.settings.workers})
                model = dataclasses.replace(model, settings=settings)
            model = dataclasses.replace(model, name=name)
            folder = self._store.add(model, as_new_version=True)
            try:
                self.output.lines.clear()  # so that no earlier error is taken for this one's
                self._frontend.call("load", folder)
                self._wait_until_ready([(model, folder)])
            except BaseException:
                self._retire(folder)
                raise
            self._frontend.call("promote", folder)
            self._served[name] = model, folder
            self._retire(spent)

    def wait(self) -> None:
        """Blocks while the server runs. Raises if it ends without `stop` having been called."""
        self._frontend.process.wait()
        if self._finalizer.alive:
            raise self._frontend.ended()

    def stop(self) -> None:
        """Refuses new requests, and gives the accepted ones `drain_seconds` to finish."""
        seconds = self._hosting.drain_seconds
        try:
            with suppress(ServerError):  # it has ended already
                if late := self._frontend.call("drain", seconds, timeout=seconds + 10):
                    logger.warning("Cut off %d requests. `--drain-seconds` waits longer.", late)
        finally:
            self._finalizer()

    def _known(self, name: str) -> str:
        if name not in self.names:
            raise NotFound(
                f"There is no model {quoted(name)}. This server has {', '.join(self.names)}."
            )
        return name

    def _configure(
        self, models: Sequence[ModelSpec | ForeignArchive], spare: list[int], gpu_count: int
    ) -> None:
        workers = sum(self._store.workers_of(m) for m in models if isinstance(m, ModelSpec))
        if workers > usable_cores() and not gpu_count:
            logger.warning("%d workers will compete for %d cores.", workers, usable_cores())
        places = {
            # The plugin adds TLS itself.
            "inference_address": f"http://{self._hosting.host}:{self.port}",
            "management_address": self.management_url,
            "metrics_address": self.metrics_url,
            "grpc_inference_port": self.grpc_port,
            "grpc_management_port": spare[0],
            "initial_worker_port": spare[1],
        }
        self._store.configure({**places, "number_of_gpu": gpu_count, **limits_for(models)})

    def _wait_until_ready(self, versions: list[tuple[ModelSpec | ForeignArchive, str]]) -> None:
        states = {folder: ["Loading"] for _, folder in versions}
        while any(seen[-1] != "Healthy" for seen in states.values()):
            time.sleep(_POLL_SECONDS)
            for model, folder in versions:
                health, seen = self._frontend.call("health", folder), states[folder]
                if health["state"] == "Unhealthy":
                    raise ModelUnavailable(health["cause"])
                if health["state"] != seen[-1]:
                    seen.append(health["state"])
                # One of our own workers reports a crash of the one before it, with its place.
                allowed = _DEATHS_BEFORE_GIVING_UP if isinstance(model, ModelSpec) else 1
                if seen.count("Restarting") >= allowed:
                    time.sleep(3 * _POLL_SECONDS)  # for its last lines
                    raise ModelUnavailable(
                        f"The model {model.name} died while loading: {self.output.last_error()}. "
                        "Use --verbose for the whole log."
                    )

    def _retire(self, folder: str) -> None:
        self._frontend.call("retire", folder)
        self._store.remove(folder)
