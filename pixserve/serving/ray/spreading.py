"""What the driver does for `pixserve run`: spreads files with Ray Data, and returns results."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from ...handlers import errors
from ...handlers.core.model import Options
from ...handlers.errors import ModelUnavailable, summarise
from ...handlers.host.machine import GPU_NEIGHBOURS, usable_cores
from ...handlers.worker.context import NEIGHBOURS
from ..child import Parent
from ..shipment import Shipment
from .cluster import Cluster, bundled

logger = logging.getLogger("pixserve")

_FILES_A_READ = 16
_WORKERS_A_READER = 8
_TRIES = 3


class Spreader:
    def __init__(self, parent: Parent, address: str | None) -> None:
        self._cluster, self._parent = Cluster(address), parent
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.target_max_block_size = 1  # a block is what a worker gets, and may lose
        context.max_errored_blocks = -1

    def run(
        self,
        shipment: Shipment,
        sources: list[str],
        options: Options,
        params: dict[str, object],
        is_format_open: bool,
    ) -> None:
        """Sends the parent at most one event for each source: its index, outcome and result."""
        self._waiting, self._arguments = (
            dict(enumerate(sources)),
            (options.format, options.quality, params, is_format_open),
        )
        self._most, self._actor = self._workers(shipment, len(sources))
        # Until Ray notices that a machine is gone, it starts workers there.
        ray.data.DataContext.get_current().max_consecutive_actor_init_deaths = self._most + 1
        before, failure = 0, self._pass(list(self._waiting))
        while 0 < len(self._waiting) != before:
            before = len(self._waiting)
            logger.warning("A worker died. Running the %d files that are left.", before)
            failure = self._pass(list(reversed(self._waiting)))
        if failure and len(self._waiting) == len(sources):
            raise ModelUnavailable(
                f"The workers of {shipment.name} do not start ({summarise(failure)}). "
                "Use --verbose for Ray's log."
            )
        # A file that kills its worker takes the next few along, unless it is alone.
        for index in list(self._waiting) if len(self._waiting) > 1 else ():
            self._pass([index])

    def start_renderers(
        self, shipment: Shipment, options: Options, params: dict[str, object]
    ) -> tuple[int, Options]:
        """Prepares workers for the segments of clips. Returns their number, and the options."""
        workers, actor = self._workers(shipment, sys.maxsize)
        kind = ray.remote(bundled("ray.files").Convert).options(**actor)
        self._new_renderer = partial(kind.remote, options.format, options.quality, params)
        self._idle = deque(self._new_renderer() for _ in range(workers))
        return workers, Options(**self._ask("parsed_options")[0]["options"])

    def render(self, segment: bytes) -> bytes:
        """Call it from as many threads as there are workers."""
        return self._ask("render", segment)[1]

    def _ask(self, method: str, *arguments: Any) -> tuple[dict[str, Any], bytes]:
        for _ in range(_TRIES):
            worker = self._idle.popleft()
            try:
                row = ray.get(getattr(worker, method).remote(*arguments))
            except RayError as error:
                logger.warning("A worker died (%s), and is replaced.", summarise(error))
                worker = self._new_renderer()
                continue
            finally:
                self._idle.append(worker)
            outcome = json.loads(row["outcome"])
            if failure := outcome.get("broken") or outcome.get("error"):
                raise getattr(errors, failure["type"], errors.InferenceError)(failure["message"])
            return outcome, row["content"]
        raise errors.WorkerDied(
            f"Its worker died {_TRIES} times in a row. Usually memory ran out: run it again with "
            "`max_side`, or use --verbose for Ray's log."
        )

    def _pass(self, indices: list[int]) -> RayError | None:
        """Returns what cut it short, if anything."""
        try:
            for row in self._convert({index: self._waiting[index] for index in indices}):
                outcome = json.loads(row["outcome"])
                if broken := outcome.get("broken"):
                    raise getattr(errors, broken["type"])(broken["message"])
                if self._waiting.pop(row["index"], None):
                    self._parent.event(row["index"], outcome, row["content"])
        except RayError as error:
            return error
        return None

    def leave(self) -> None:
        if not self._cluster.is_ours:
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
        shipment.variables[GPU_NEIGHBOURS] = str(math.ceil(workers / (gpus or 1)))
        shares = {
            "num_cpus": _share(min(cores, usable_cores()), workers),
            "num_gpus": _share(gpus, workers),
        }
        return workers, self._cluster.actor_options(shipment) | shares

    def _convert(self, sources: dict[int, str]) -> Iterator[dict[str, Any]]:
        steps, workers = bundled("ray.files"), min(self._most, len(sources))
        rows = [{"index": index, "source": json.dumps(path)} for index, path in sources.items()]
        # A folder is read on this machine, so the others need not see it.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        all_on_s3 = all(path.startswith("s3://") for path in sources.values())
        files = ray.data.from_items(rows, override_num_blocks=math.ceil(len(rows) / _FILES_A_READ))
        contents = files.map(
            steps.read,
            compute=ray.data.TaskPoolStrategy(math.ceil(workers / _WORKERS_A_READER)),
            num_cpus=0,
            label_selector=None if all_on_s3 else here,
            runtime_env=self._actor["runtime_env"],
        )
        results = contents.map(
            steps.Convert,
            # With room to shrink, so that a lost machine leaves a pool that can go on.
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            fn_constructor_args=self._arguments,
            # Ray would retry for ever, on a file that kills its worker or a machine that is gone.
            max_restarts=0,
            **self._actor,
        )
        return iter(results.iter_rows())


def _share(units: float, workers: int) -> float:
    """Of one core or GPU, such that they all fit."""
    return math.floor(100 / math.ceil(workers / units)) / 100 if units else 0
