"""`pixserve.serve`."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .archiver.catalogue import DEFAULT_MODEL
from .archiver.model import PathLike, resolve
from .handlers.errors import SettingsError
from .handlers.values import quoted
from .keywords import listed, sorted_out
from .server.hosting import Hosting, checked_hosting, distinct_names
from .server.launcher import Server

if TYPE_CHECKING:
    from .ray.server import RayServer

Models = PathLike | Sequence[PathLike] | Mapping[str, PathLike]


def serve(
    models: Models = DEFAULT_MODEL,
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    no_auth: bool = False,
    token: str | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    drain_seconds: int = Hosting.drain_seconds,
    metrics_port: int = 0,
    engine: str = "torchserve",
    address: str | None = None,
    max_workers: int | None = None,
    **options: Any,
) -> Server | RayServer:
    """Starts a server in the background, and returns once every model has answered an image.

    To name several models, give a mapping from names, or write each as "NAME=PATH".
    """
    hosting = checked_hosting(
        host, port, no_auth, token, tls_cert, tls_key, drain_seconds, metrics_port
    )
    if engine not in {"torchserve", "ray"}:
        raise SettingsError(f"The engine is {quoted(engine)}, but must be torchserve or ray.")
    if engine != "ray" and (address is not None or max_workers is not None):
        raise SettingsError("`--address` and `--max-workers` are for Ray. Add `--engine ray`.")
    named = _named(models, options.pop("name", None))
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = [resolve(m, Path(scratch), name=name, **sorted_out(options)) for name, m in named]
        distinct_names(found)
        if engine == "ray":
            from .ray.server import RayServer

            return RayServer(found, hosting, address=address, max_workers=max_workers)
        return Server(found, hosting)


def _named(models: Models, name: str | None) -> list[tuple[str | None, PathLike]]:
    given = list(models.items()) if isinstance(models, Mapping) else map(_split, listed(models))
    named = list(given) or [(None, DEFAULT_MODEL)]
    if name is None:
        return named
    if len(named) > 1 or named[0][0]:
        raise SettingsError("`--name` names one model. Write each of several as NAME=PATH.")
    return [(name, named[0][1])]


def _split(model: PathLike) -> tuple[str | None, PathLike]:
    """Checkpoints are often called epoch=3.ckpt, so a file that exists wins."""
    match = re.fullmatch(r"([\w.-]+)=(.+)", model) if isinstance(model, str) else None
    return (match[1], match[2]) if match and not Path(model).exists() else (None, model)
