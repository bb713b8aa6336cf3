"""Starts a model's workers, gives them its queue, and ends those that had the queue before."""

from __future__ import annotations

import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from ..handlers.errors import ModelError, PixserveError, SettingsError
from .compatibility import breaking_changes
from .engine import Deployment, Engine, Standby
from .gateway.channels import Channel
from .gateway.listener import Listener
from .gateway.queue import Queue
from .headroom import Headroom, Memory
from .shipment import Shipment

_POLL_SECONDS = 0.02
_ENDING_SECONDS = 5


class Deployer:
    """Its methods block, and are called from any thread but the gateway's."""

    queues: Mapping[str, Queue]

    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._engine, self._listener = engine, listener
        self._by_folder: dict[str, Deployment] = {}
        self._previous: dict[str, Shipment] = {}
        self.locks = defaultdict[str, threading.Lock](threading.Lock)
        """A model's is held while it is loaded, unloaded or replaced."""
        self.headroom = Headroom(engine.is_local)
        self.needs: dict[Path, Memory] = {}
        """What each version that has `idle_seconds` took at its first load, by its folder."""
        self._measures = WeakKeyDictionary[Deployment, Callable[[list[int]], Memory]]()

    def deploy(self, shipment: Shipment) -> Deployment:
        is_unknown = shipment.settings.idle_seconds and shipment.folder not in self.needs
        measure = self.headroom.measure_from_now() if is_unknown else None
        self._by_folder[shipment.folder.name] = deployment = self._engine.deploy(shipment)
        if measure:
            self._measures[deployment] = measure
        return deployment

    def attach(self, channel: Channel) -> bool:
        """Runs on the gateway's thread, and returns whether the worker is wanted."""
        if deployment := self._by_folder.get(channel.hello.folder):
            self.queues[deployment.name].attach(channel, deployment)
        return bool(deployment)

    def wait_for(self, deployments: Sequence[Deployment], is_replacement: bool = False) -> None:
        while starting := [each for each in deployments if not each.has_been_ready]:
            for each in starting:
                each.has_been_ready = each.has_started(is_replacement)
            self._engine.check()
            time.sleep(0 if all(each.has_been_ready for each in starting) else _POLL_SECONDS)

    def load(self, new: Deployment, force: bool = True, is_replacement: bool = False) -> None:
        """Returns once `new` answers for its model. If it raises, `new` has been ended instead."""
        try:
            self.wait_for([new], is_replacement)
            current = self.queues[new.name].deployment
            if not force and (breaks := list(breaking_changes(current.interface, new.interface))):
                raise ModelError(
                    f"The new model would break the callers of {new.name}: {'; '.join(breaks)}. "
                    "Serve it under another name, or add `--force` (in Python, `force=True`)."
                )
        except BaseException:
            self._retire(new)
            raise
        if measure := self._measures.pop(new, None):
            self.needs[new.shipment.folder] = measure(new.pids)
        self._engine.promote(new)
        self.swap(new)

    def swap(self, new: Deployment, only_if: Callable[[], bool] = lambda: True) -> bool:
        """The old workers end once they have answered what they hold, so no request is lost."""
        queue = self.queues[new.name]
        old = self._listener.between_requests(lambda: queue.swap(new) if only_if() else None)
        if old and not isinstance(old, Standby):
            while self._listener.between_requests(lambda: queue.holds_requests(old)):
                time.sleep(_POLL_SECONDS)
            self._retire(old)
        return bool(old)

    def previous(self, name: str) -> Shipment:
        if name not in self._previous:
            raise SettingsError(
                f"The model {name} has not been replaced since the server started, so there is no "
                "earlier version to go back to. Give the MODEL to serve."
            )
        return self._previous[name]

    def replace(self, shipment: Shipment, force: bool) -> None:
        """Keeps the files of the version that it replaces, and of no older one."""
        name, outdated = shipment.name, self._previous.get(shipment.name)
        current = self.queues[name].deployment.shipment
        try:
            self.load(self.deploy(shipment), force, is_replacement=True)
        except PixserveError:
            if shipment is not outdated:
                shutil.rmtree(shipment.folder, ignore_errors=True)
            raise
        self._previous[name] = current
        if outdated and outdated is not shipment:
            shutil.rmtree(outdated.folder, ignore_errors=True)

    def _retire(self, deployment: Deployment) -> None:
        pids = deployment.pids if self._engine.is_local else []
        self._engine.retire(deployment)
        # Their memory is free only once they are gone, which the engine does not wait for.
        deadline = time.monotonic() + _ENDING_SECONDS
        while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        del self._by_folder[deployment.shipment.folder.name]
        # Its next workers would otherwise take the deaths of these for their own.
        for record in deployment.shipment.folder.glob(".pixserve-*"):
            record.unlink(missing_ok=True)
