"""Starts a Ray of our own or joins a cluster, and gets archives to its workers."""

from __future__ import annotations

import os
import re
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray._private import parameter
from ray._private.node import Node
from ray._private.runtime_env import packaging

from ... import handlers
from ...archiver.layout import BUNDLE
from ...archiver.packing import pack
from ...handlers.core.values import quoted
from ...handlers.errors import ModelError, ServerError, SettingsError, summarise
from ...handlers.host.machine import GPU_NEIGHBOURS
from ..child import RAY_HINT
from ..shipment import Shipment

_PIN_SECONDS = 600
_RAYS_FOLDER = "r"  # short, because the paths of sockets lie inside it
_LEAN: dict[str, Any] = {
    "no_monitor": True,
    "include_log_monitor": False,
    "dashboard_agent_listen_port": 0,  # the default is a fixed one
}


class Cluster:
    def __init__(self, address: str | None) -> None:
        self.is_ours = address is None
        self.packages: set[str] = set()
        """Those that workers may still have to fetch."""
        if address is None:
            _start_local(Path.cwd())
        else:
            _join(address)
            threading.Thread(target=self._keep_packages, daemon=True).start()

    def close_folders(self) -> None:
        """Each new worker opens Ray's folders to all. Ours, around them, is never open."""
        for folder, _, _ in os.walk(_RAYS_FOLDER) if self.is_ours else ():
            with suppress(OSError):
                Path(folder).chmod(0o700)

    def gpus_for(self, shipment: Shipment) -> int:
        device, count = shipment.settings.device, int(ray.cluster_resources().get("GPU", 0))
        return 0 if device in {"cpu", "mps"} else count

    def actor_options(self, shipment: Shipment) -> dict[str, Any]:
        """What a worker that runs this model asks of Ray."""
        environment: dict[str, Any] = {"env_vars": dict(shipment.variables)}
        if self.is_ours:
            # Reserving nothing leaves room for a replacement beside the model that it replaces.
            return {"num_cpus": 0, "runtime_env": environment}
        environment["env_vars"][GPU_NEIGHBOURS] = "1"
        environment["working_dir"] = self._upload(shipment)
        if shipment.requirements:
            environment["pip"] = str(shipment.requirements)
        return {
            "num_cpus": shipment.settings.threads,
            "num_gpus": min(1, self.gpus_for(shipment)),
            "runtime_env": environment,
        }

    def _upload(self, shipment: Shipment) -> str:
        """Ray's public interface uploads only once, on connecting, and models come later too."""
        pack(shipment.folder, package := shipment.folder.with_suffix(".mar"))
        if (size := package.stat().st_size) >= packaging.GCS_STORAGE_MAX_SIZE:
            raise ModelError(
                f"{shipment.name} has {size / 2**20:,.0f} MiB, and Ray ships at most "
                f"{packaging.GCS_STORAGE_MAX_SIZE // 2**20} MiB to a cluster. Use smaller weights."
            )
        uri = f"gcs://_ray_pkg_{secrets.token_hex(8)}.zip"
        packaging.pin_runtime_env_uri(uri, expiration_s=_PIN_SECONDS)
        packaging.upload_package_to_gcs(uri, package.read_bytes())
        package.unlink()
        self.packages.add(uri)
        return uri

    def _keep_packages(self) -> None:
        """Ray drops a package with its last worker, whose successor would need it."""
        while True:
            time.sleep(_PIN_SECONDS / 4)
            for uri in list(self.packages):
                packaging.pin_runtime_env_uri(uri, expiration_s=_PIN_SECONDS)


def _start_local(folder: Path) -> None:
    # Even with no dashboard and no usage statistics, the API server asks the clouds' metadata
    # addresses where it runs. Nothing here needs it, and `ray.init` cannot leave it out.
    # This process exists only to drive this Ray, so the two changes are never undone.
    if not (hasattr(Node, "start_api_server") and hasattr(parameter, "RayParams")):
        raise ServerError(
            f"pixserve cannot keep Ray {ray.__version__} from asking outside addresses. {RAY_HINT}"
        )
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    vars(parameter)["RayParams"] = partial(parameter.RayParams, **_LEAN)
    ray.init(
        "local",
        resources={"TPU": 0},  # detecting them also asks a metadata address
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(folder / _RAYS_FOLDER),
    )


def _join(address: str) -> None:
    place = re.fullmatch(r"\[?([^/\[\]]+)\]?:(\d{1,5})", address)
    if address != "auto" and not place:
        raise SettingsError(
            f"The address is {quoted(address)}, but must be the head node's HOST:PORT, or `auto`. "
            "Run pixserve on one of the cluster's machines."
        )
    try:
        if place:  # Ray itself would keep trying for many minutes
            socket.create_connection((place[1], int(place[2])), timeout=30).close()
        ray.init(address, log_to_driver=False)
    except Exception as error:
        raise ServerError(
            f"Cannot join the Ray cluster at {address}: {summarise(error)}. Check `ray status`, "
            "and run pixserve on one of the cluster's machines, with its Ray and Python."
        ) from None


def bundled(name: str) -> ModuleType:
    """A module of `handlers`, under the name that workers find it by in an archive."""
    if BUNDLE not in sys.modules:
        spec = util.spec_from_file_location(BUNDLE, handlers.__file__)
        assert spec
        sys.modules[BUNDLE] = util.module_from_spec(spec)
    return import_module(f"{BUNDLE}.{name}")
