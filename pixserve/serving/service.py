"""What runs in a server's child process: the gateway, with an engine behind it."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..handlers.errors import ServerError, StoreUnavailable
from ..handlers.host.memory import reuse_some_freed_memory
from .deploying import Deployer
from .engine import Engine, Standby
from .gateway.app import Gateway
from .gateway.channels import Channels
from .gateway.listener import Listener
from .hosting import Hosting
from .jobs.local import LocalStore
from .jobs.shared import SharedStore
from .jobs.store import Store
from .on_demand import OnDemand
from .shipment import Shipment
from .tokens import Token

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.05


class Service:
    def __init__(self, _: object, engine: str, *options: Any) -> None:
        """`engine` is the dotted name of a class, so that only the one in use is imported."""
        reuse_some_freed_memory()
        self._listener, self._is_listening = Listener(), threading.Event()
        loop = self._listener.loop
        self._channels = Channels(loop)
        self._engine: Engine = resolve_name(engine)(loop, self._channels.open, *options)
        self._deployer = Deployer(self._engine, self._listener)

    def start(self, shipments: Sequence[Shipment], hosting: Hosting) -> tuple[int, int, int]:
        """Returns its port, its metrics' port and the engine's process id, once all is ready."""
        tokens = hosting.tokens
        for port, app in (self._engine.guard(tokens[0].secret) if tokens else {}).items():
            self._listener.serve(app, "127.0.0.1", port)
        resident = [self._deployer.deploy(s) for s in shipments if not s.settings.idle_seconds]
        on_demand = [Standby(s) for s in shipments if s.settings.idle_seconds]
        deployments = resident + on_demand
        store = _store_for(hosting)
        self._gateway = Gateway(self._listener.loop, deployments, hosting, self._engine, store)
        self._deployer.queues, self._channels.on_open = self._gateway.queues, self._deployer.attach
        self._on_demand = OnDemand(self._deployer)
        self._open_jobs(hosting)
        ports = self._listener.listen(self._gateway, hosting)
        self._is_listening.set()
        self._deployer.wait_for(resident)
        for each in on_demand:  # one at a time, since they need not fit in memory together
            self._on_demand.check(each.shipment)
        self._listener.between_requests(self._gateway.jobs.runner.start)
        return *ports, self._engine.pid

    def renew_tokens(self, tokens: Sequence[Token], first: Token | None) -> None:
        """`first` opens the engine's own ports."""
        self._is_listening.wait()
        self._gateway.access.tokens = tokens
        self._engine.guard(first.secret if first else secrets.token_hex(32))

    def renew_certificate(self) -> None:
        self._is_listening.wait()
        self._listener.renew_certificate()

    def worker_pids(self, name: str) -> list[int]:
        self._engine.refresh()
        return self._gateway.queues[name].deployment.pids

    def task(self, name: str) -> str:
        return str(self._gateway.queues[name].deployment.interface.get("task", ""))

    def replace(self, name: str, shipment: Shipment | None, force: bool) -> Shipment:
        """Without `shipment`, it goes back to the version before. Returns the one that serves."""
        shipment = shipment or self._deployer.previous(name)
        with self._on_demand.replacing(shipment):
            self._deployer.replace(shipment, force)
        return shipment

    def wait(self) -> None:
        while True:
            self._engine.check()
            time.sleep(5 * _POLL_SECONDS)

    def drain(self, seconds: int) -> int:
        """Refuses new requests and waits for accepted ones. Returns how many it had to cut off."""
        self._gateway.stopping = True
        self._listener.wait_for(self._gateway.jobs.runner.stop())
        with suppress(ServerError):  # the engine has ended already
            self._engine.drain()
        self._wait_until_quiet(seconds)
        late = self._listener.between_requests(self._gateway.cut_off)
        self._wait_until_quiet(2 if late else 0)
        return late

    def leave(self) -> None:
        if hasattr(self, "_gateway"):  # or its jobs would be blamed for the end of their workers
            self._listener.wait_for(self._gateway.jobs.runner.stop())
            if self._gateway.tracer:
                self._gateway.tracer.close()
        self._engine.leave()

    def _open_jobs(self, hosting: Hosting) -> None:
        """A server that may never get a job writes no folder for them, and starts without one."""
        try:
            if hosting.jobs_dir or os.path.isdir(hosting.default_jobs_dir or ""):  # noqa: PTH112
                self._listener.wait_for(self._gateway.jobs.store.open(patiently=True))
        except StoreUnavailable as error:
            if not hosting.jobs_database:
                raise
            logger.warning("Until the store is there, jobs and videos get this 503: %s", error)

    def _wait_until_quiet(self, seconds: int) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (self._listener.is_busy() or self._engine.is_busy()):
            time.sleep(_POLL_SECONDS / 5)


def _store_for(hosting: Hosting) -> Store:
    limits, temporary = (
        (hosting.jobs_max_mb * 2**20, hosting.jobs_keep_seconds),
        Path.cwd() / "jobs",
    )
    if hosting.jobs_database and hosting.jobs_dir:
        return SharedStore(hosting.jobs_database, hosting.jobs_dir, temporary, *limits)
    return LocalStore(Path(hosting.jobs_dir or hosting.default_jobs_dir or temporary), *limits)
