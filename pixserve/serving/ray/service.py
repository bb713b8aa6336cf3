"""What the driver does for a `RayServer`: deploys its models, and follows their health."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from ...handlers.core.machine import usable_cores
from ...handlers.errors import ModelUnavailable, ServerError, summarise
from ...handlers.ray.worker import SEE_EVERY_GPU
from ...handlers.torchserve.frontend import NEIGHBOURS
from ..gateway.app import Gateway
from ..gateway.listener import Listener
from ..hosting import Hosting
from ..shipment import Shipment
from .application import Application
from .cluster import Cluster

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.5
_LOST_SECONDS = 120
"""Serve's controller restarts by itself, and requests go on meanwhile."""


class Service:
    def __init__(self, address: str | None, _: object) -> None:
        self._cluster = Cluster(address)
        self._deployed: set[Application] = set()
        self._lock = threading.Lock()
        """Held while asking Ray, so that no answer predates a deployment."""
        self._ended, self._cause = threading.Event(), ""
        if self._cluster.is_ours:
            serve.start(proxy_location="Disabled")

    def start(
        self, shipments: Sequence[Shipment], hosting: Hosting, max_workers: int | None
    ) -> tuple[int, int]:
        self._max_workers = max_workers or 0
        self._neighbours = sum(max(self._least(s), self._max_workers) for s in shipments)
        on_cpu = not any(map(self._cluster.gpus_for, shipments))
        if self._cluster.is_ours and on_cpu and self._neighbours > usable_cores():
            logger.warning(
                "%d workers will compete for %d cores.", self._neighbours, usable_cores()
            )
        applications = [self._deploy(shipment) for shipment in shipments]
        threading.Thread(target=self._follow, daemon=True).start()
        self._wait_for(applications, every_replica=True)
        self._gateway = Gateway({each.name: each for each in applications}, hosting.token)
        self._listener = Listener(self._gateway, hosting)
        return self._listener.port, self._gateway.metrics.listen(hosting.metrics_port)

    def worker_pids(self, name: str) -> list[int]:
        self._update()
        return self._gateway.models[name].pids

    def replace(self, shipment: Shipment) -> None:
        workers = shipment.settings.workers or self._gateway.models[shipment.name].least
        new = self._deploy(replace(shipment, settings=replace(shipment.settings, workers=workers)))
        try:
            # On a full cluster, the rest have room only once the old ones have gone.
            self._wait_for([new], every_replica=self._cluster.is_ours)
        except ModelUnavailable:
            threading.Thread(target=self._retire, args=[new], daemon=True).start()
            raise
        old = self._listener.between_requests(lambda: self._gateway.swap(new))
        logger.info("Replaced %s.", new.name)
        threading.Thread(target=self._retire, args=[old], daemon=True).start()

    def wait(self) -> None:
        self._ended.wait()
        raise ServerError(f"Lost the Ray cluster: {self._cause}. Check `ray status`.")

    def drain(self) -> None:
        self._listener.drain()

    def leave(self) -> None:
        """Takes our applications off a cluster that stays."""
        with self._lock:
            if self._deployed:
                _controller().delete_apps([each.key for each in self._deployed])

    def _least(self, shipment: Shipment) -> int:
        one_a_gpu = self._cluster.gpus_for(shipment) if self._cluster.is_ours else 0
        return shipment.settings.workers or min(one_a_gpu, self._max_workers or one_a_gpu) or 1

    def _deploy(self, shipment: Shipment) -> Application:
        if self._cluster.is_ours:
            shipment.variables.update({NEIGHBOURS: str(self._neighbours), **SEE_EVERY_GPU})
        least = self._least(shipment)
        application = Application(self._cluster, shipment, least, self._max_workers)
        with self._lock:
            self._deployed.add(application)
            application.deploy()
        return application

    def _wait_for(self, applications: list[Application], every_replica: bool) -> None:
        started, waiting, told = time.monotonic(), list(applications), set()
        while waiting:
            time.sleep(_POLL_SECONDS / 5)
            if self._ended.is_set():
                self.wait()
            for each in list(waiting):
                settings = each.settings
                if each.failure:
                    raise ModelUnavailable(each.failure)
                if len(each.pids) >= (each.least if every_replica else 1):
                    each.repeat_log()
                    waiting.remove(each)
                elif time.monotonic() - started > settings.load_seconds + settings.stall_seconds:
                    raise ModelUnavailable(
                        f"The model {each.name} has {len(each.pids)} of its {each.least} workers, "
                        f"and no more are starting. Ray says: {each.last_words()}"
                    )
                elif "to be scheduled" in each.message and each not in told:
                    told.add(each)
                    logger.warning("%s is waiting for room: %s", each.name, each.last_words())

    def _retire(self, application: Application) -> None:
        while application.calls:
            time.sleep(_POLL_SECONDS / 5)
        with suppress(TimeoutError):  # Serve goes on deleting it
            application.delete()
        with self._lock:
            self._deployed.discard(application)

    def _follow(self) -> None:
        heard = time.monotonic()
        while time.monotonic() - heard < _LOST_SECONDS:
            time.sleep(_POLL_SECONDS)
            try:
                self._update()
                heard = time.monotonic()
            except Exception as error:
                self._cause = summarise(error)
        self._ended.set()

    def _update(self) -> None:
        with self._lock:
            details = _controller().get_serve_details()["applications"]
            for application in self._deployed:
                application.update(details.get(application.key))


def _controller() -> Any:
    """`serve.status` leaves out process ids, and `serve.delete` takes one application at a time."""
    return _get_global_client()
