"""One version of one model, as a Ray Serve application that only our gateway calls."""

from __future__ import annotations

import json
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pickle import PickleBuffer
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException, ReplicaUnavailableError

from ...handlers.errors import InferenceError, ModelUnavailable, WorkerDied, summarise
from ...handlers.wire.forms import fields_of
from ..engine import LARGE_BYTES, WORKER_DIED, Answer, Deployment, Message, State
from ..shipment import Shipment
from .cluster import Cluster, bundled
from .scaling import Scaler

logger = logging.getLogger("pixserve")


class Application(Deployment):
    def __init__(self, cluster: Cluster, shipment: Shipment, least: int, most: int) -> None:
        """Starts from `least` replicas, and returns at once. `update` then follows them."""
        super().__init__(shipment)
        self.key = f"pixserve-{shipment.name}-{secrets.token_hex(4)}"
        self._cluster, self._least, self._most = cluster, least, max(least, most)
        self._deployed_at, self._said_it_waits = time.monotonic(), False
        self._message = ""
        self._failure: str | None = None
        """Why it lacks replicas, once waiting for them is pointless."""
        self._module, actor = bundled("ray.replica"), cluster.actor_options(shipment)
        self._package = actor["runtime_env"].get("working_dir")
        on_gpu = cluster.gpus_for(shipment) > 0
        self.batch_size = self._module.batch_size_for(shipment.settings, on_gpu)
        # The gateway bounds the queue. Serve would count requests on their way to a replica too.
        unbounded = replace(shipment.settings, max_queue=-1)
        bound = self._module.application(self._module.Replica, unbounded, on_gpu, least, **actor)
        target = serve.RunTarget(bound, self.key, route_prefix=None, external_scaler_enabled=True)
        self._scaler = Scaler(self._least, self._most)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)
        self._answering: Any = self._handle.answer

    @property
    def slots(self) -> int:
        """Jobs are started for as many replicas as there may be, or none would be added."""
        return self._most * self.batch_size

    def update(self, details: dict[str, Any] | None) -> None:
        """`details` is what Serve's controller says of this application."""
        deployment: dict[str, Any] = (
            next(iter(details["deployments"].values()), {}) if details else {}
        )
        pids = [r["pid"] for r in deployment.get("replicas", ()) if r["state"] == "RUNNING"]
        if pids != self.pids:
            self._cluster.close_folders()
        self.pids = pids
        self._message = deployment.get("message") or (details or {}).get("message", "")
        if len(self.pids) >= self._least:
            self._failure = None
        else:
            self._failure = self._why_it_failed(details) or self._failure
        if self.pids:
            self.state, self.accepts = State.Healthy, True
        elif self._failure:
            self.state, self.cause, self.accepts = State.Unhealthy, self._failure, False
        elif self.accepts:
            self.state = State.Restarting
            self.cause = f"The model {self.name} lost its worker. Ray is replacing it."
        self.on_change()
        wanted = self._scaler.replicas_for(self.demand / self.batch_size, time.monotonic())
        if self.has_been_ready and deployment.get("target_num_replicas", wanted) != wanted:
            client: Any = _get_global_client()
            target = DeploymentID(deployment["name"], self.key)
            client._controller.update_deployment_replicas.remote(target, wanted)

    def has_started(self, is_replacement: bool) -> bool:
        settings = self.shipment.settings
        if self._failure:
            raise ModelUnavailable(self._failure)
        # On a full cluster, a replacement's other replicas have room only once the old ones go.
        if len(self.pids) >= (1 if is_replacement and not self._cluster.is_ours else self._least):
            for level, text in self._handle.said.remote().result():
                logger.log(level, "%s", text)
            self.learn(self._handle.facts.remote().result())
            return True
        if time.monotonic() - self._deployed_at > settings.load_seconds + settings.stall_seconds:
            raise ModelUnavailable(
                f"The model {self.name} has {len(self.pids)} of its {self._least} workers, "
                f"and no more are starting. Ray says: {self._last_words()}"
            )
        if "to be scheduled" in self._message and not self._said_it_waits:
            self._said_it_waits = True
            logger.warning("%s is waiting for room: %s", self.name, self._last_words())
        return False

    async def answer(self, message: Message) -> Answer:
        """Only for replicas that cannot reach the gateway."""
        # Ray copies plain bytes while it holds the interpreter's lock, which delays every client.
        fields = {
            name: PickleBuffer(content) if len(content) > LARGE_BYTES else content
            for name, content in fields_of(message.parts).items()
        }
        try:
            reply = await self._run_once(fields, message.headers)
        except RayActorError:
            raise WorkerDied(WORKER_DIED) from None
        except RayServeException as error:
            raise ModelUnavailable(self._cannot_serve(f"{summarise(error)}.")) from None
        except RayError as error:
            logger.debug("%s", error)
            raise InferenceError(
                f"Ray lost this request ({type(error).__name__}). Try again."
            ) from None
        return Answer(reply.pop("status"), reply.pop("headers"), reply.pop("body"), reply)

    async def _run_once(self, fields: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        """`remote` would resend a request whose replica died before saying that it had taken it.

        One that kills its worker at once could then kill every replacement too.
        """
        while True:
            with suppress(ReplicaUnavailableError):  # it went before the request was sent
                async with self._answering.choose_replica() as replica:
                    return await self._answering.dispatch(replica, fields, headers)

    def delete(self) -> None:
        self._handle.shutdown()
        serve.delete(self.key)
        self._cluster.packages.discard(self._package or "")

    def _why_it_failed(self, details: dict[str, Any] | None) -> str | None:
        if details is None:
            return self._cannot_serve("It was deleted from the cluster.")
        _, marked, cause = self._message.rpartition(self._module.FAILURE_MARK)
        if marked:
            return str(json.JSONDecoder().raw_decode(cause)[0])
        if details["status"] != "DEPLOY_FAILED":
            return None
        if "ActorDiedError" in self._message:
            return self._cannot_serve(
                "Its worker kept dying while loading. Check the memory, and use --verbose."
            )
        return self._cannot_serve(f"Ray says: {self._last_words()}")

    def _last_words(self) -> str:
        return "".join(self._message.strip().splitlines()[-1:])[-500:] or "nothing."

    def _cannot_serve(self, cause: str) -> str:
        return f"The model {self.name} cannot serve. {cause}"
