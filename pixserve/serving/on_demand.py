"""Loads the models that have `idle_seconds` when a request comes, and unloads them again."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..handlers.errors import ServerError, summarise
from .deploying import Deployer
from .engine import Deployment, Standby, State
from .headroom import Memory
from .shipment import Shipment

logger = logging.getLogger("pixserve")

_LOOK_SECONDS = 0.25
_TURN_SECONDS = 10
"""How long a busy model keeps its memory from another, so that they do not swap at each request."""
_PAUSE_SECONDS = 1
"""A model that has had no request for this long gives way when something else takes the memory."""
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 300


class OnDemand:
    def __init__(self, deployer: Deployer) -> None:
        self._deployer, self._queues, self._headroom = deployer, deployer.queues, deployer.headroom
        self._loaded_at = defaultdict[str, float](float)
        self._retries: dict[str, tuple[float, float]] = {}
        """For each broken model, when it is tried again and how long it has waited for that."""
        self._line: list[Shipment] = []
        """Those that are loading or wait for memory, in their order of coming."""
        self._unloading = set[str]()
        self._asked, self._is_watching = threading.Event(), False

    def check(self, shipment: Shipment) -> None:
        """Loads it once, to learn what it takes and gives. Raises if it cannot serve."""
        with self._deployer.locks[shipment.name], self._room_for(shipment):
            self._deployer.load(new := self._deployer.deploy(shipment))
            self._deployer.swap(self._standby(new))
        self._watch()

    @contextmanager
    def replacing(self, new: Shipment) -> Iterator[None]:
        """The old version answers meanwhile, however long the new one takes to load."""
        with self._deployer.locks[new.name]:
            if isinstance(old := self._queues[new.name].deployment, Standby):
                self._load(old)
            with self._room_for(old.shipment):  # which is the best guess at what the new one takes
                yield
        if new.settings.idle_seconds:
            self._watch()

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            for watch in self._watch_demand, self._watch_memory:
                threading.Thread(target=watch, daemon=True).start()

    def _watch_demand(self) -> None:
        def do(name: str) -> None:
            try:
                with suppress(ServerError):  # the engine has ended, and the server follows
                    if chore := self._due(name):
                        chore()
            finally:
                self._deployer.locks[name].release()

        while True:
            self._asked.wait(_LOOK_SECONDS)
            self._asked.clear()
            for name in self._queues:
                if self._due(name) and self._deployer.locks[name].acquire(blocking=False):
                    threading.Thread(target=do, args=[name], daemon=True).start()

    def _watch_memory(self) -> None:
        """Work, or another program, may take it at any time."""
        with suppress(ServerError):
            while True:
                time.sleep(_PAUSE_SECONDS)
                if self._loaded() and not (self._line or self._unloading):
                    self._evict_one(Memory() - self._headroom.spare(), _PAUSE_SECONDS)

    def _due(self, name: str) -> Callable[[], object] | None:
        deployment, now = self._queues[name].deployment, time.monotonic()
        seconds = deployment.shipment.settings.idle_seconds
        if not (seconds and deployment.has_been_ready):
            return None
        if isinstance(deployment, Standby):
            is_wanted = deployment.demand if deployment.accepts else now > self._retries[name][0]
            return partial(self._load, deployment) if is_wanted else None
        if deployment.state is State.Unhealthy:
            return partial(self._give_up, deployment, deployment.cause)
        if _unused_for(deployment) > seconds:
            return partial(self._unload, deployment, "idle", seconds)
        return None

    def _load(self, standby: Standby) -> None:
        name, began = standby.name, time.monotonic()
        standby.is_loading, new = True, None
        try:
            with self._room_for(standby.shipment):
                self._deployer.load(new := self._deployer.deploy(standby.shipment))
                self._loaded_at[name] = time.monotonic()
        except Exception as error:
            logger.warning("%s", summarise(error))
            # Any other cause may quote the engine's log, which has other models' lines too.
            own = new.cause if new and new.state is State.Unhealthy else None
            self._give_up(standby, own or f"The model {name} did not load. The log says why.")
            return
        self._retries.pop(name, None)
        self._queues[name].loads += 1
        logger.info("Loaded %s in %.1f s.", name, time.monotonic() - began)

    def _give_up(self, deployment: Deployment, cause: str) -> None:
        """No request comes to a server whose /ping fails, so the next try cannot wait for one."""
        _, waited = self._retries.get(deployment.name, (0, 0))
        wait = min(max(2 * waited, _FIRST_RETRY_SECONDS), _LAST_RETRY_SECONDS)
        self._retries[deployment.name] = time.monotonic() + wait, wait
        self._deployer.swap(self._standby(deployment, cause))

    def _unload(self, deployment: Deployment, reason: str, unused_for: float) -> None:
        def is_unused() -> bool:
            return queue.deployment is deployment and _unused_for(deployment) >= unused_for

        queue = self._queues[deployment.name]
        self._unloading.add(deployment.name)
        try:
            if self._deployer.swap(self._standby(deployment), only_if=is_unused):
                queue.unloads[reason] += 1
                why = "it was idle" if reason == "idle" else "memory is short"
                logger.info("Unloaded %s, because %s.", deployment.name, why)
        finally:
            self._unloading.discard(deployment.name)

    def _standby(self, deployment: Deployment, failure: str | None = None) -> Standby:
        standby = Standby.after(deployment, failure)
        standby.on_demand = self._asked.set
        return standby

    @contextmanager
    def _room_for(self, shipment: Shipment) -> Iterator[None]:
        """If unloading every other model is not enough, the load is tried regardless."""
        self._line.append(shipment)
        try:
            while True:
                line, own = self._line.copy(), self._need(shipment)
                need = sum(map(self._need, line[: line.index(shipment)]), own)
                lacking = need - self._headroom.spare(is_fresh=bool(own.gpu))
                is_first = line[0] is shipment
                is_hopeless = is_first and not (self._holding(lacking) or self._unloading)
                if is_hopeless or not own.overlaps(lacking):
                    break
                if self._unloading or not (is_first and self._evict_one(lacking, unused_for=0)):
                    time.sleep(_LOOK_SECONDS)
            yield
        finally:
            self._line.remove(shipment)

    def _evict_one(self, lacking: Memory, unused_for: float) -> bool:
        """Unloads the least recently used model that may go, and returns whether there was one."""
        for each in sorted(self._holding(lacking), key=_unused_for, reverse=True):
            lock, age = (
                self._deployer.locks[each.name],
                time.monotonic() - self._loaded_at[each.name],
            )
            may_go = _unused_for(each) >= unused_for and (age > _TURN_SECONDS or not each.is_busy)
            if may_go and lock.acquire(blocking=False):
                try:
                    self._unload(each, "memory", unused_for)
                finally:
                    lock.release()
                self._headroom.spare(is_fresh=True)
                return True
        return False

    def _holding(self, lacking: Memory) -> list[Deployment]:
        """The models whose unloading would help."""
        in_line = {shipment.name for shipment in self._line.copy()}
        others = (each for each in self._loaded() if each.name not in in_line)
        return [each for each in others if self._need(each.shipment).overlaps(lacking)]

    def _loaded(self) -> list[Deployment]:
        current = (queue.deployment for queue in self._queues.values())
        running = (each for each in current if not isinstance(each, Standby))
        return [each for each in running if each.shipment.settings.idle_seconds]

    def _need(self, shipment: Shipment) -> Memory:
        return self._deployer.needs.get(shipment.folder, Memory())


def _unused_for(deployment: Deployment) -> float:
    return 0 if deployment.is_busy else time.monotonic() - deployment.used_at
