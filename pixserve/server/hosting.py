"""Where and how a server listens, whichever engine runs it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..archiver.model import ForeignArchive, Model, PathLike
from ..handlers.errors import SettingsError
from .ports import ipv4_address, reserve
from .tls import checked_pem_files

TOKEN_VARIABLE = "PIXSERVE_TOKEN"


@dataclass(frozen=True)
class Hosting:
    host: str = "127.0.0.1"
    port: int = 8080
    token: str | None = field(default=None, repr=False)
    """What `Authorization: Bearer` must carry, on every route but health and the playground's."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    drain_seconds: int = 25
    """How long a stop waits for accepted requests. SageMaker kills a container after 30 s."""
    metrics_port: int = 0
    """On loopback. 0 is any free one."""

    def url(self, port: int) -> str:
        """Where this machine reaches the server, given the port that it took."""
        host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
        return f"{'https' if self.tls_cert else 'http'}://{host}:{port}"


def checked_hosting(
    host: str,
    port: int,
    no_auth: bool,
    token: str | None,
    tls_cert: PathLike | None,
    tls_key: PathLike | None,
    drain_seconds: int,
    metrics_port: int = 0,
) -> Hosting:
    address = ipv4_address(host)
    if no_auth and token is not None:
        raise SettingsError("`--no-auth` serves without a token. Leave out one of the two.")
    if token is None and not no_auth:
        token = os.environ.get(TOKEN_VARIABLE) or None
    if token is None and not no_auth and not address.is_loopback:
        raise SettingsError(
            f"On {host}, anyone who can reach this machine could use the server. Give it a token, "
            f"in {TOKEN_VARIABLE} or with `--token-file`; `openssl rand -hex 32` makes one. "
            "If your network or a proxy in front keeps strangers out, add `--no-auth`."
        )
    if token is not None and not re.fullmatch(r"[!-~]{1,1000}", token := token.strip()):
        raise SettingsError(
            "The token cannot be sent in a header. Use 1 to 1,000 ASCII letters, digits and "
            "signs, with no spaces; `openssl rand -hex 32` makes one."
        )
    if drain_seconds < 0:
        raise SettingsError(f"`--drain-seconds` is {drain_seconds}, but must be 0 or more.")
    if metrics_port:
        if metrics_port == port:
            raise SettingsError("`--metrics-port` and `--port` are the same. Change one.")
        reserve("127.0.0.1", metrics_port, others=0, flag="--metrics-port")
    cert, key = checked_pem_files(tls_cert, tls_key)
    return Hosting(str(address), port, token, cert, key, drain_seconds, metrics_port)


def distinct_names(models: Sequence[Model | ForeignArchive]) -> list[str]:
    names = [model.name for model in models]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(f"Two models have the same name, {twice}. Write one as NAME=PATH.")
    return names
