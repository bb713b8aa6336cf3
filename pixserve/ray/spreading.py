"""What the driver does for `pixserve run`: spreads files with Ray Data, and returns results."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from ..handlers.errors import ModelUnavailable, summarise
from ..handlers.machine.cpu import usable_cores
from ..handlers.torchserve.frontend import NEIGHBOURS
from ..handlers.wire.options import Options
from .child import Parent
from .cluster import Cluster, bundled
from .shipment import Shipment

logger = logging.getLogger("pixserve")

_FILES_A_READ = 16
_WORKERS_A_READER = 8
_FILES_A_WORKER = (2, 1, 1)
"""For each pass. A dying worker takes all of its files along, so later passes give it one."""


class Spreader:
    def __init__(self, address: str | None, parent: Parent) -> None:
        self._cluster, self._parent = Cluster(address), parent
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.target_max_block_size = 1  # a block is what a worker gets, and may lose
        context.max_errored_blocks = -1

    def run(self, shipment: Shipment, sources: list[str], options: Options) -> None:
        """Sends the parent at most one event for each source: its index, outcome and result."""
        waiting = dict(enumerate(sources))
        workers, actor = self._workers(shipment, len(sources))
        # Until Ray notices that a machine is gone, it starts workers there.
        ray.data.DataContext.get_current().max_consecutive_actor_init_deaths = workers + 1
        for in_flight in _FILES_A_WORKER:
            before, failure = len(waiting), None
            pool = ray.data.ActorPoolStrategy(
                min_size=1,  # so that a lost machine leaves a pool that can go on
                max_size=min(workers, before),
                initial_size=min(workers, before),
                max_tasks_in_flight_per_actor=in_flight,
            )
            try:
                for row in self._convert(waiting, options, pool, actor):
                    outcome = json.loads(row["outcome"])
                    if "broken" in outcome:
                        raise ModelUnavailable(outcome["broken"])
                    if waiting.pop(row["index"], None):
                        self._parent.event(row["index"], outcome, row["content"])
            except RayError as error:
                failure = error
            if not waiting or (in_flight == 1 and len(waiting) == before and not failure):
                break
            logger.warning("A worker died. Running the %d files that are left.", len(waiting))
        if failure and len(waiting) == len(sources):
            raise ModelUnavailable(
                f"The workers of {shipment.name} do not start ({summarise(failure)}). "
                "Use --verbose for Ray's log."
            )

    def leave(self) -> None:
        ray.shutdown()

    def _workers(self, shipment: Shipment, files: int) -> tuple[int, dict[str, Any]]:
        """How many, by default as many as fit, and what each asks of Ray."""
        settings, gpus = shipment.settings, self._cluster.gpus_for(shipment)
        cores = ray.cluster_resources().get("CPU", 1)
        workers = settings.workers or gpus or max(1, int(cores // (settings.threads or 1)))
        workers = min(workers, files)
        if not self._cluster.is_ours:
            return workers, self._cluster.actor_options(shipment)
        shipment.variables[NEIGHBOURS] = str(workers)
        shares = {
            "num_cpus": _share(min(cores, usable_cores()), workers),
            "num_gpus": _share(gpus, workers),
        }
        return workers, self._cluster.actor_options(shipment) | shares

    def _convert(
        self, sources: dict[int, str], options: Options, pool: Any, actor: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        steps = bundled("ray.files")
        rows = [{"index": index, "source": json.dumps(path)} for index, path in sources.items()]
        # A folder is read on this machine, so the others need not see it.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        all_on_s3 = all(path.startswith("s3://") for path in sources.values())
        files = ray.data.from_items(rows, override_num_blocks=math.ceil(len(rows) / _FILES_A_READ))
        contents = files.map(
            steps.read,
            compute=ray.data.TaskPoolStrategy(math.ceil(pool.max_size / _WORKERS_A_READER)),
            num_cpus=0,
            label_selector=None if all_on_s3 else here,
            runtime_env=actor["runtime_env"],
        )
        results = contents.map(
            steps.Convert,
            compute=pool,
            fn_constructor_args=(options.format, options.quality),
            # Ray would retry for ever, on a file that kills its worker or a machine that is gone.
            max_restarts=0,
            **actor,
        )
        return iter(results.iter_rows())


def _share(units: float, workers: int) -> float:
    """Of one core or GPU, such that they all fit."""
    return math.floor(100 / math.ceil(workers / units)) / 100 if units else 0
