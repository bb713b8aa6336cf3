"""`pixserve.serve`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .archiver.catalogue import DEFAULT_MODEL
from .archiver.model import PathLike, resolve
from .handlers.errors import SettingsError
from .keywords import listed, sorted_out
from .server.launcher import Server
from .server.ports import ipv4_address

if TYPE_CHECKING:
    pass


def serve(
    models: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    no_auth: bool = False,
    **options: Any,
) -> Server:
    """Starts TorchServe in the background, and returns once every model has answered an image."""
    address, models = ipv4_address(host), listed(models) or [DEFAULT_MODEL]
    if not address.is_loopback and not no_auth:
        raise SettingsError(
            f"On {host}, anyone who can reach this machine could use the server. "
            "If your network or a proxy in front keeps them out, add `--no-auth`."
        )
    if len(models) > 1 and options.get("name"):
        raise SettingsError("`--name` names one model. Several take their files' names.")
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = [resolve(model, Path(scratch), **sorted_out(options)) for model in models]
        return Server(found, str(address), port)
