"""The default engine. TorchServe starts the workers, batches their requests and restarts them."""

from __future__ import annotations

import asyncio
import json
import logging
import shutil
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from starlette.types import ASGIApp

from ...handlers import errors
from ...handlers.wire.headers import ACCOUNT, FACTS_FILE, OF_THE_CONNECTION, cleaned
from ..engine import (
    WORKER_DIED,
    Answer,
    Deployment,
    Engine,
    Message,
    OpenChannels,
    State,
)
from ..gateway.log import log_request
from ..shipment import Shipment
from .counters import Counters
from .link import Head, Link
from .management import ManagementPort

logger = logging.getLogger("pixserve")

_DEATHS_BEFORE_GIVING_UP = 3
_STOPPED_SECONDS = 10
_MORE_TO_COME = "ts_stream_next"
_THE_GATEWAYS_OWN = {*OF_THE_CONNECTION, ACCOUNT}


class TorchServeEngine(Engine):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        open_channels: OpenChannels,
        java: Path,
        variables: Mapping[str, str],
        management_ports: tuple[int, int],
    ) -> None:
        """`management_ports` are the one that users know, and the one that TorchServe has."""
        self._management_port, inner = management_ports
        self._management = ManagementPort(inner)
        self._deployed: dict[str, _Version] = {}
        variables, self._counters = {**variables, **open_channels(None).as_variables()}, Counters()
        self._link = Link(loop, java, variables, self._hear)
        self.pid = self._link.process.pid
        threading.Thread(target=self._end_stopped_workers, daemon=True).start()

    def guard(self, token: str) -> dict[int, ASGIApp]:
        self._link.call("guard", token=token)
        self._management.token = token
        return {self._management_port: self._management}

    def deploy(self, shipment: Shipment) -> Deployment:
        version = _Version(shipment, self._link, self._counters)
        self._deployed[shipment.folder.name] = version
        self._link.output.lines.clear()  # so that no earlier error is taken for this one's
        try:
            self._link.call("load", shipment.folder.name)
        except errors.ServerError:
            self._forget(version)
            raise
        return version

    def promote(self, deployment: Deployment) -> None:
        self._link.call("promote", deployment.shipment.folder.name)

    def retire(self, deployment: Deployment) -> None:
        self._link.call("retire", deployment.shipment.folder.name)
        self._forget(deployment)

    def check(self) -> None:
        if self._link.process.poll() is not None:
            raise self._link.ended()

    def drain(self) -> None:
        self._link.call("drain")

    def is_busy(self) -> bool:
        return any(version.has_grpc_jobs for version in list(self._deployed.values()))

    def metrics(self) -> bytes:
        return self._counters.added_to(self._link.call("metrics"))

    def _forget(self, deployment: Deployment) -> None:
        del self._deployed[deployment.shipment.folder.name]
        # TorchServe leaves a link to the folder behind, each time that it is loaded.
        for link in Path("models").glob(f"*/{deployment.shipment.folder.name}"):
            shutil.rmtree(link.parent, ignore_errors=True)

    def _end_stopped_workers(self) -> None:
        """Ours have a heartbeat. Of another's handler, we can see only that it has been stopped."""
        seconds: dict[int, int] = {}
        while True:
            time.sleep(1)
            before, seconds = seconds, {}
            theirs = [v for v in list(self._deployed.values()) if not v.shipment.is_ours]
            for name, pid in [(v.name, pid) for v in theirs for pid in v.pids]:
                with suppress(psutil.Error):
                    if (worker := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                        seconds[pid] = before.get(pid, 0) + 1
                    if seconds.get(pid, 0) > _STOPPED_SECONDS:
                        logger.warning("A worker of %s was stopped, and is ended.", name)
                        worker.kill()

    def _hear(self, news: Head) -> None:
        if "grpc" in news:
            name, status = news["grpc"], news["status"]
            log_request(
                "127.0.0.1",
                "gRPC",
                f"/predictions/{name}",
                status,
                news["bytes"],
                news["milliseconds"],
            )
            for version in [each for each in self._deployed.copy().values() if each.name == name]:
                version.used_at = time.monotonic()
            if account := news["headers"].get(ACCOUNT):
                self.on_outside_call(name, json.loads(account))
        for folder, version in list(self._deployed.items()):
            if "ended" in news:
                version.lose()
            elif facts := news.get("folders", {}).get(folder):
                version.update(facts)


class _Version(Deployment):
    """A folder of the model store, which TorchServe knows as one version of its model."""

    def __init__(self, shipment: Shipment, link: Link, counters: Counters) -> None:
        super().__init__(shipment)
        self._counters = counters
        self._link, self._has_loaded, self.has_grpc_jobs = link, False, False
        self._state_of_all, self._deaths = State.Loading, 0
        self._holds_jobs, self._timeout = False, 0.0

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self.has_grpc_jobs

    @property
    def slots(self) -> int:
        # Sequences and asynchronous workers take requests in an order that only TorchServe knows.
        return super().slots + self.max_queue * self._holds_jobs

    def count_request(self, waited: float) -> None:
        self._counters.count_request(self.name, waited)

    def count_reply(self, seconds: float) -> None:
        self._counters.count_reply(self.name, seconds)

    def update(self, facts: Head) -> None:
        state_of_all = State[facts["state_of_all"]]
        self._deaths += state_of_all is State.Restarting is not self._state_of_all
        self.state, self.cause, self.pids = State[facts["state"]], facts["cause"], facts["pids"]
        self._has_loaded |= bool(self.pids)
        self.accepts, self.has_grpc_jobs = self._has_loaded and facts["has_hope"], facts["busy"]
        self.batch_size, self.max_queue = facts["batch_size"], facts["max_queue"]
        self._holds_jobs, self._timeout = facts["holds_jobs"], facts["timeout_ms"] / 1000
        self._state_of_all = state_of_all
        self.on_change()

    def lose(self) -> None:
        self.state, self.cause = State.Unhealthy, "TorchServe has ended. Start the server again."
        self.pids, self.accepts, self.has_grpc_jobs = [], False, False
        self.streams.clear()
        self.on_change()

    def has_started(self, is_replacement: bool) -> bool:
        # Java looks twice, and a failure between the two has no cause until its next news.
        if self._state_of_all is self.state is State.Unhealthy:
            raise errors.ModelUnavailable(self.cause)
        # One of our own workers reports a crash of the one before it, with its place.
        if self._deaths >= (_DEATHS_BEFORE_GIVING_UP if self.shipment.is_ours else 1):
            time.sleep(0.3)  # for its last lines
            raise errors.ModelUnavailable(
                f"The model {self.name} died while loading: {self._link.output.last_error()}. "
                f"{self._link.output.advice()}Use --verbose for the whole log."
            )
        if self._state_of_all is not State.Healthy or not self._link.output.listening:
            return False
        with suppress(FileNotFoundError):
            self.learn(json.loads((self.shipment.folder / FACTS_FILE).read_bytes()))
        return True

    async def answer(self, message: Message) -> Answer:
        frames = asyncio.Queue[tuple[Head, bytes]]()

        def receive(head: Head, body: bytes) -> None:
            frames.put_nowait((head, body))
            self.used_at = time.monotonic()
            if _has_more(head):
                self.streams.add(message.id)
            else:
                self._link.receivers.pop(message.id, None)
                self.streams.discard(message.id)

        self._link.receivers[message.id] = receive
        folder, parts = self.shipment.folder.name, [part[:2] for part in message.parts]
        call = {"id": message.id, "action": "predict", "folder": folder}
        self._link.send(
            call | {"headers": message.headers, "parts": parts}, [p.content for p in message.parts]
        )
        head, body = await self._next(frames, message)
        if "error" in head:  # another's handler raised it, with a status of its own choice
            error = {
                "code": head["status"],
                "type": "InternalServerException",
                "message": head["error"],
            }
            head, body = (
                head | {"type": "application/json", "headers": {}},
                json.dumps(error).encode(),
            )
        headers = {k: v for k, v in head["headers"].items() if k.lower() not in _THE_GATEWAYS_OWN}
        account = head["headers"].get(ACCOUNT)
        return Answer(
            head["status"] if 200 <= head["status"] < 600 else 500,
            cleaned(({"Content-Type": head["type"]} if head["type"] else {}) | headers),
            body,
            json.loads(account) if account else None,
            self._rest(frames, message) if _has_more(head) else None,
        )

    async def _rest(
        self, frames: asyncio.Queue[tuple[Head, bytes]], message: Message
    ) -> AsyncIterator[bytes]:
        while True:
            head, body = await self._next(frames, message)
            if "error" in head:
                raise errors.InferenceError(f"The model's handler failed: {head['error']}.")
            yield body
            if not _has_more(head):
                return

    async def _next(
        self, frames: asyncio.Queue[tuple[Head, bytes]], message: Message
    ) -> tuple[Head, bytes]:
        """Waits for the next part of a reply, and raises if TorchServe has failed the request."""
        seconds = message.arrived + self._timeout - time.monotonic() if self._timeout else None
        try:
            head, body = await asyncio.wait_for(frames.get(), seconds)
        except TimeoutError:  # TorchServe drops such a request without a word
            self.streams.discard(message.id)
            self._link.receivers.pop(message.id, None)
            raise errors.Overloaded(
                "The request outlasted the archive's clientTimeoutInMills."
            ) from None
        if error := _meaning_of(head):
            raise error
        return head, body


def _has_more(head: Head) -> bool:
    return bool(head.get("headers", {}).get(_MORE_TO_COME) == "true")


def _meaning_of(head: Head) -> errors.PixserveError | None:
    """TorchServe's own errors differ only in their text, which often misleads."""
    text = head.get("error")
    if "full" in head:
        return errors.Overloaded("The model has no room for this request. Try again shortly.")
    if text in {"Worker died.", "Worker scaled down."}:
        return errors.WorkerDied(WORKER_DIED)
    if text and head["status"] in {413, 507}:
        return errors.OutOfMemory(f"The worker ran out of memory ({text}). Send less at once.")
    if text == "Prediction failed":
        return errors.InferenceError(
            "The model's handler raised an error. `--verbose` logs its traceback."
        )
    return None
