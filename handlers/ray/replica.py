"""The Ray Serve deployment of one model."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica as serve_replica

from ..core.settings import GPU_BATCH, Settings
from ..errors import ModelUnavailable, ServerError
from ..scheduling.scheduler import DEPTH, Scheduler
from ..worker.channel import Channel
from .archive import ArchiveWorker

FAILURE_MARK = "pixserve-failure="
_LOAD_ATTEMPTS = 3  # the one after a crash says where it was


class Replica:
    _channel: Channel | None = None

    def __init__(self, batch_size: int, batch_delay_ms: int) -> None:
        if ray.util.get_node_ip_address().startswith("127."):
            _listen_on_loopback()
        # The model keeps to one thread, as its GPU and thread pools expect, and the event loop
        # stays free for Ray's health checks.
        thread, rank = ThreadPoolExecutor(1), serve.get_replica_context().rank.rank
        try:
            self._worker = thread.submit(ArchiveWorker, rank, batch_size).result()
        except ModelUnavailable as failure:
            self.give_up(failure)
            return
        handler = self._worker.handler
        handler.worker.batch(batch_size, batch_delay_ms)
        if channel := handler.join_gateway():
            logging.getLogger("pixserve").addHandler(channel)
        self._channel = channel
        thread.submit(_compute, handler.worker.scheduler)

    async def __del__(self) -> None:
        """Serve waits for this, and knows nothing of the requests that came over the channel."""
        if self._channel:
            await asyncio.to_thread(self._channel.leave)

    def give_up(self, failure: ModelUnavailable) -> None:
        """Serve passes on only the text of a constructor's error, so the cause is marked in it."""
        raise RuntimeError(FAILURE_MARK + json.dumps(str(failure))) from None

    async def said(self) -> list[tuple[int, str]]:
        return self._worker.said

    async def facts(self) -> dict[str, Any]:
        return self._worker.handler.facts()

    async def answer(self, fields: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        fields = {name: bytes(content) for name, content in fields.items()}  # or a shared buffer
        reply = await asyncio.wrap_future(self._worker.submit(fields, headers))
        facts = {"status": reply.status, "headers": reply.http_headers(), "body": bytes(reply.body)}
        return facts | reply.account()


def _compute(scheduler: Scheduler) -> None:
    """If this thread ends, so must the replica, or it would look healthy and answer nothing."""
    try:
        scheduler.run_until(Future())
    finally:
        traceback.print_exc()
        os._exit(1)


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
    replica: type[Replica], settings: Settings, on_gpu: bool, replicas: int, **actor: Any
) -> Any:
    """`actor` is what each replica asks of Ray."""
    batch_size = batch_size_for(settings, on_gpu)
    deployment = serve.deployment(
        ray_actor_options=actor,
        # The rest wait in Ray's queue, where they outlive a replica and go to the first free one.
        max_ongoing_requests=DEPTH * batch_size,
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=_LOAD_ATTEMPTS,
        health_check_period_s=1,
        # Our watchdog is sooner, and can tell a long job from a stuck one.
        health_check_timeout_s=2 * settings.stall_seconds + 30,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.stall_seconds,
        logging_config={"enable_access_log": False},
        num_replicas=replicas,
    )(replica)
    return deployment.bind(batch_size, settings.batch_delay_ms)
