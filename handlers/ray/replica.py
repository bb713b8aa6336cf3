"""The Ray Serve deployment of one model."""

from __future__ import annotations

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica as serve_replica

from ..core.settings import GPU_BATCH, Settings
from ..errors import ModelUnavailable, ServerError
from .archive import ArchiveWorker, Message

FAILURE_MARK = "pixserve-failure="
_LOAD_ATTEMPTS = 3  # the one after a crash says where it was


class Replica:
    def __init__(self, batch_size: int, batch_delay_ms: int) -> None:
        if ray.util.get_node_ip_address().startswith("127."):
            _listen_on_loopback()
        rank: Any = serve.get_replica_context().rank  # a plain number in older releases
        # The model keeps to one thread, as its GPU and thread pools expect, and the event loop
        # stays free for Ray's health checks.
        self._thread = ThreadPoolExecutor(1)
        loading = self._thread.submit(ArchiveWorker, getattr(rank, "rank", rank) or 0, batch_size)
        try:
            self._worker = loading.result()
        except ModelUnavailable as failure:
            self.give_up(failure)
        self._batched = batch_size > 1
        self._together.set_max_batch_size(batch_size)  # type: ignore[attr-defined]
        self._together.set_batch_wait_timeout_s(batch_delay_ms / 1000)  # type: ignore[attr-defined]

    def give_up(self, failure: ModelUnavailable) -> None:
        """Serve passes on only the text of a constructor's error, so the cause is marked in it."""
        raise RuntimeError(FAILURE_MARK + json.dumps(str(failure))) from None

    async def said(self) -> list[tuple[int, str]]:
        return self._worker.said

    async def facts(self) -> dict[str, Any]:
        return self._worker.handler.facts()

    async def answer(self, fields: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        fields = {name: bytes(content) for name, content in fields.items()}  # or a shared buffer
        if self._batched:
            return await self._together((fields, headers))  # type: ignore[arg-type,return-value]
        return (await self._run([(fields, headers)]))[0]

    @serve.batch
    async def _together(self, messages: list[Message]) -> list[dict[str, Any]]:
        return await self._run(messages)

    async def _run(self, messages: list[Message]) -> list[dict[str, Any]]:
        return await asyncio.wrap_future(self._thread.submit(self._worker.answer, messages))


def _listen_on_loopback() -> None:
    """Once constructed, a replica opens a gRPC port on every interface, with no setting for it."""
    bind = getattr(serve_replica, "add_port_to_grpc_server", None)
    if bind is None:
        raise ServerError(
            f"Ray {ray.__version__} opens a replica's port in a way that pixserve cannot keep on "
            "loopback. Install the release of Ray that docs/reference/ray.md names."
        )
    vars(serve_replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")


def batch_size_for(settings: Settings, on_gpu: bool) -> int:
    return settings.batch_size or (GPU_BATCH if on_gpu else 1)


def application(
    replica: type[Replica], settings: Settings, on_gpu: bool, least: int, most: int, **actor: Any
) -> Any:
    """`actor` is what each replica asks of Ray."""
    batch_size = batch_size_for(settings, on_gpu)
    options: dict[str, Any] = {"num_replicas": least}
    if most > least:
        scaling = {
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": batch_size,
            "look_back_period_s": 15,
            "upscale_delay_s": 3,
            "downscale_delay_s": 120,
        }
        options = {"autoscaling_config": scaling}
    deployment = serve.deployment(
        ray_actor_options=actor,
        # The rest wait in Ray's queue, where they outlive a replica and go to the first free one.
        max_ongoing_requests=batch_size,
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=_LOAD_ATTEMPTS,
        health_check_period_s=1,
        # Our watchdog is sooner, and can tell a long job from a stuck one.
        health_check_timeout_s=2 * settings.stall_seconds + 30,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.stall_seconds,
        logging_config={"enable_access_log": False},
        **options,
    )(replica)
    return deployment.bind(batch_size, settings.batch_delay_ms)
