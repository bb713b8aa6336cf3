"""One version of one model, as a Ray Serve application that only our gateway calls."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import shutil
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from ...handlers.errors import InferenceError, ModelUnavailable, Overloaded, WorkerDied, summarise
from ..shipment import Shipment
from .cluster import Cluster, bundled

logger = logging.getLogger("pixserve")


class Application:
    def __init__(self, cluster: Cluster, shipment: Shipment, least: int, most: int) -> None:
        self.name, self.settings, self.least = shipment.name, shipment.settings, least
        self.key = f"pixserve-{shipment.name}-{secrets.token_hex(4)}"
        self.pids: list[int] = []
        self.failure: str | None = None
        """Why it has no replica, once waiting for one is pointless."""
        self.message = ""
        self.calls = 0
        self._given_up: str | None = None
        self._cluster, self._shipment, self._most = cluster, shipment, most
        self._package: str | None = None

    def deploy(self) -> None:
        """Returns at once. `update` then follows the replicas."""
        module, actor = bundled("ray.replica"), self._cluster.actor_options(self._shipment)
        self._package = actor["runtime_env"].get("working_dir")
        on_gpu = self._cluster.gpus_for(self._shipment) > 0
        self._batch_size: int = module.batch_size_for(self.settings, on_gpu)
        # Serve polls the replicas for each request that waits in it, which costs a quarter of a
        # core. So it gets only as many as the most replicas can take: enough to scale up to them.
        self._room = asyncio.Semaphore(max(self.least, self._most) * self._batch_size)
        # `answer` bounds the queue. Serve would count requests on their way to a free replica too.
        unbounded = replace(self.settings, max_queue=-1)
        bound = module.application(
            module.Replica, unbounded, on_gpu, self.least, self._most, **actor
        )
        target = serve.RunTarget(bound, self.key, route_prefix=None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def update(self, details: dict[str, Any] | None) -> None:
        """`details` is what Serve's controller says of this application."""
        if details is None:
            self.pids, self.failure = [], self._cannot_serve("It was deleted from the cluster.")
            return
        deployment: dict[str, Any] = next(iter(details["deployments"].values()), {})
        self.pids = [r["pid"] for r in deployment.get("replicas", ()) if r["state"] == "RUNNING"]
        self.message = deployment.get("message") or details["message"]
        if len(self.pids) >= self.least:
            self.failure = None
        elif cause := re.search(
            r"ModelUnavailable: (The model \S+ cannot serve\..*)", self.message
        ):
            self.failure = cause[1]
        elif details["status"] == "DEPLOY_FAILED" and "ActorDiedError" in self.message:
            self.failure = self._cannot_serve(
                "Its worker kept dying while loading. Check the memory, and use --verbose."
            )
        elif details["status"] == "DEPLOY_FAILED":
            self.failure = self._cannot_serve(f"Ray says: {self.last_words()}")

    def last_words(self) -> str:
        return "".join(self.message.strip().splitlines()[-1:])[-500:] or "nothing."

    def repeat_log(self) -> None:
        for level, text in self._handle.said.remote().result():
            logger.log(level, "%s", text)

    async def answer(self, body: bytes, headers: dict[str, str]) -> dict[str, Any]:
        if self.queued >= self.settings.max_queue:
            raise Overloaded(
                f"{self.settings.max_queue} requests are already waiting for {self.name}. Try "
                "again shortly, or raise `--workers` or the setting `max_queue`."
            )
        self.calls += 1
        call = asyncio.ensure_future(self._call(body, headers))
        try:
            while not call.done():
                if cause := self._given_up or (not self.pids and self.failure):
                    raise ModelUnavailable(cause)
                await asyncio.wait([call], timeout=0.5)
            return call.result()
        finally:
            call.cancel()
            self.calls -= 1

    @property
    def queued(self) -> int:
        return max(0, self.calls - len(self.pids) * self._batch_size)

    def give_up(self, cause: str) -> None:
        """Answers every open call with this."""
        self._given_up = cause

    def delete(self) -> None:
        serve.delete(self.key)
        self._cluster.packages.discard(self._package or "")
        shutil.rmtree(self._shipment.folder, ignore_errors=True)

    async def _call(self, body: bytes, headers: dict[str, str]) -> dict[str, Any]:
        try:
            async with self._room:
                return await self._handle.answer.remote(body, headers)
        except RayActorError:
            raise WorkerDied(
                f"The worker of {self.name} died during this request, and is being replaced. Try "
                "again. If this input does it every time, send a smaller one."
            ) from None
        except RayServeException as error:
            raise ModelUnavailable(self._cannot_serve(f"{summarise(error)}.")) from None
        except RayError as error:
            logger.debug("%s", error)
            raise InferenceError(
                f"Ray lost this request ({type(error).__name__}). Try again."
            ) from None

    def _cannot_serve(self, cause: str) -> str:
        return f"The model {self.name} cannot serve. {cause}"
