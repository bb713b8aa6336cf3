"""Prepares TorchServe's folder: its configuration, and a subfolder for each version of a model."""

from __future__ import annotations

import itertools
import json
import logging
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...archiver.finding import ForeignArchive, ModelSpec
from ...archiver.layout import lay_out
from ...archiver.requirements import install_missing
from ...archiver.stock_handlers import missing_packages
from ...handlers.core.settings import Settings
from ...handlers.host.machine import usable_cores
from ...handlers.loading.source import MANIFEST
from ..process import needing_room
from ..shipment import Shipment, as_served, decodes_pictures, version_of
from .gpus import gpus_for_frontend
from .home import prepare_forking
from .java import find_java
from .properties import limits_for, properties_text
from .worker_stub import MAY_FORK

logger = logging.getLogger("pixserve")


class TorchServeStore:
    def __init__(self, folder: Path, ports: Sequence[int], has_token: bool) -> None:
        """`ports` are free: for management, gRPC, gRPC management and the workers.

        The fifth is TorchServe's own management port, when a token guards the first.
        """
        self._folder, self._ports, self._java = folder, ports, find_java()
        self._gpu_count, self._gpu_variables = gpus_for_frontend()
        self._numbers, self._names = itertools.count(1), set[str]()
        self.management_url = f"http://127.0.0.1:{ports[0]}"
        self._inner_management = ports[4] if has_token else ports[0]

    def add(self, model: ModelSpec | ForeignArchive) -> Shipment:
        """Lays a model out in the store. If its name is taken, it becomes a further version."""
        number = next(self._numbers)
        target = self._folder / "store" / f"{number}.d"  # no suffix that TorchServe unpacks
        try:
            with needing_room():
                if isinstance(model, ForeignArchive):
                    shutil.copytree(model.folder, target)
                settings = self._lay_out(model, target) if isinstance(model, ModelSpec) else None
                version = version_of(target, settings)
                if settings:
                    (target / MAY_FORK).touch()
                manifest = json.loads((target / MANIFEST).read_bytes())
                versions = [str(manifest["model"].get("modelVersion") or "1.0")]
                manifest["model"]["modelName"] = model.name
                if model.name in self._names:
                    versions.append(f"r{number}")
                    manifest["model"]["modelVersion"] = versions[-1]
                (target / MANIFEST).write_text(json.dumps(manifest))
                _add_packages(model, target, str(manifest["model"].get("handler")))
        except BaseException:
            shutil.rmtree(target, ignore_errors=True)
            raise
        self._names.add(model.name)
        return Shipment(
            model.name,
            target,
            settings or Settings(),
            versions=tuple(versions),
            is_ours=bool(settings),
            decodes_pictures=decodes_pictures(model),
            version=version,
        )

    def engine(self, shipments: Sequence[Shipment]) -> tuple[Any, ...]:
        """Writes TorchServe's configuration, and returns the engine's class and arguments."""
        workers = max(shipment.settings.workers or 0 for shipment in shipments)
        if workers > usable_cores() and not self._gpu_count:
            logger.warning("%d workers will compete for %d cores.", workers, usable_cores())
        changes = {
            "inference_address": "http://127.0.0.1:1",  # never opened, but it must be distinct
            "management_address": f"http://127.0.0.1:{self._inner_management}",
            "enable_metrics_api": "false",  # the gateway serves TorchServe's metrics with its own
            "grpc_inference_port": self._ports[1],
            "grpc_management_port": self._ports[2],
            "initial_worker_port": self._ports[3],
            "number_of_gpu": self._gpu_count,
        }
        with needing_room():
            text = properties_text(changes | limits_for(shipments))
            (self._folder / "config.properties").write_text(text)
            # One worker that stays has nobody to share with.
            are_on_demand = any(shipment.settings.idle_seconds for shipment in shipments)
            are_several = sum(shipment.settings.workers or 0 for shipment in shipments) > 1
            if sys.platform == "linux" and (are_on_demand or are_several):
                prepare_forking(self._folder)
        management = self._ports[0], self._inner_management
        return f"{__package__}.engine:TorchServeEngine", self._java, self._gpu_variables, management

    def _lay_out(self, model: ModelSpec, target: Path) -> Settings:
        settings = model.settings.for_gpus(self._gpu_count)
        lay_out(replace(model, settings=settings), target)
        return as_served(settings)


def _add_packages(model: ModelSpec | ForeignArchive, target: Path, handler: str) -> None:
    """The folder is on its own workers' path, so each model and version gets its own packages."""

    def add(requirements: Path) -> None:
        packages = install_missing(requirements)
        for package in packages.iterdir() if packages else ():
            with suppress(FileExistsError):
                (target / package.name).symlink_to(package)

    if model.requirements:
        add(model.requirements)
    if isinstance(model, ForeignArchive) and (lines := missing_packages(target, handler)):
        (listing := target / "needed-by-torchserves-handler.txt").write_text("\n".join(lines))
        add(listing)
