"""The Ray engine. Each model is a Ray Serve application, whose replicas Ray restarts and scales."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client

from ...handlers.errors import ServerError, summarise
from ...handlers.host.machine import ALL_WORKERS, usable_cores
from ...handlers.ray.archive import SEE_EVERY_GPU
from ...handlers.worker.context import NEIGHBOURS
from ..engine import Deployment, Engine, OpenChannels
from ..shipment import Shipment
from .application import Application
from .cluster import Cluster

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.5
_LOST_SECONDS = 120
"""Serve's controller restarts by itself, and requests go on meanwhile."""


class RayEngine(Engine):
    def __init__(
        self,
        _: object,
        open_channels: OpenChannels,
        address: str | None,
        max_workers: int | None,
        shipments: list[Shipment],
    ) -> None:
        self._cluster, self._max_workers, self.pid = Cluster(address), max_workers or 0, os.getpid()
        is_local = self.is_local = self._cluster.is_ours
        self._invitation = open_channels(None if is_local else ray.util.get_node_ip_address())
        self._deployed: dict[Deployment, Application] = {}
        self._lock = threading.Lock()
        """Held while asking Ray, so that no answer predates a deployment."""
        self._lost: str | None = None
        self._resident = sum(self._most(s) for s in shipments if not s.settings.idle_seconds)
        if self._cluster.is_ours:
            serve.start(proxy_location="Disabled")
            most = max(map(self._most, shipments))
            if most > usable_cores() and not any(map(self._cluster.gpus_for, shipments)):
                logger.warning("%d workers will compete for %d cores.", most, usable_cores())
        threading.Thread(target=self._follow, daemon=True).start()

    def deploy(self, shipment: Shipment) -> Deployment:
        invitation = replace(self._invitation, folder=shipment.folder.name)
        shipment.variables.update(invitation.as_variables())
        if self._cluster.is_ours:
            loaded = {each.name: each.shipment for each in self._deployed.copy()}
            loaded[shipment.name] = shipment
            on_demand = sum(self._most(s) for s in loaded.values() if s.settings.idle_seconds)
            counts = {NEIGHBOURS: self._most(shipment), ALL_WORKERS: self._resident + on_demand}
            shipment.variables.update({k: str(v) for k, v in counts.items()} | SEE_EVERY_GPU)
        with self._lock:
            application = Application(
                self._cluster, shipment, self._least(shipment), self._max_workers
            )
            self._deployed[application] = application
        return application

    def retire(self, deployment: Deployment) -> None:
        with self._lock:
            application = self._deployed.pop(deployment)
        with suppress(TimeoutError):  # Serve goes on deleting it
            application.delete()

    def check(self) -> None:
        if self._lost:
            raise ServerError(f"Lost the Ray cluster: {self._lost}. Check `ray status`.")

    def leave(self) -> None:
        """Takes our applications off a cluster that stays."""
        with self._lock:
            if self._deployed and not self._cluster.is_ours:
                _controller().delete_apps([each.key for each in self._deployed.values()])

    def _least(self, shipment: Shipment) -> int:
        one_a_gpu = self._cluster.gpus_for(shipment) if self._cluster.is_ours else 0
        return shipment.settings.workers or min(one_a_gpu, self._max_workers or one_a_gpu) or 1

    def _most(self, shipment: Shipment) -> int:
        return max(self._least(shipment), self._max_workers)

    def _follow(self) -> None:
        heard, cause = time.monotonic(), ""
        while time.monotonic() - heard < _LOST_SECONDS:
            time.sleep(_POLL_SECONDS)
            try:
                self.refresh()
                heard = time.monotonic()
            except Exception as error:
                cause = summarise(error)
        self._lost = cause

    def refresh(self) -> None:
        with self._lock:
            details = _controller().get_serve_details()["applications"] if self._deployed else {}
            for application in self._deployed.values():
                application.update(details.get(application.key))


def _controller() -> Any:
    """`serve.status` leaves out process ids, and `serve.delete` takes one application at a time."""
    return _get_global_client()
