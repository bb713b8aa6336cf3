"""Where and how a server listens, whichever engine runs it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Hosting:
    host: str = "127.0.0.1"
    port: int = 8080
    token: str | None = None
    """What `Authorization: Bearer` must carry, on every route but health and the playground's."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    drain_seconds: int = 25
    """How long a stop waits for accepted requests. SageMaker kills a container after 30 s."""
