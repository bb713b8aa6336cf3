"""The messages between the gateway and a worker, which has one connection to it.

The worker opens the connection, writes the secret and then `Hello`. From then on either side writes
when it has something to say, and neither waits for an answer. The two ends are
handlers/worker/channel.py and pixserve/serving/gateway/channels.py.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast, get_args

from ..blobs import framing
from ..blobs.framing import Head

VARIABLE = "PIXSERVE_CHANNEL"
"""Holds an `Invitation`, as JSON."""


@dataclass(frozen=True)
class Invitation:
    address: str | tuple[str, int]
    secret: str
    folder: str | None = None
    """Names the worker's version of its model, unless the name of its own folder does."""

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(vars(self))}


@dataclass(frozen=True)
class Hello:
    folder: str
    pid: int
    depth: int
    """How many batches it can hold at once. With 0, its requests must come through the engine."""


@dataclass(frozen=True)
class Computing:
    """Sent before the model turns to these requests, so that a crash can be laid at their door."""

    ids: list[str]


@dataclass(frozen=True)
class Progress:
    """Sent ten times a second, with the share that is done of each request that it holds."""

    done: dict[str, float]


@dataclass(frozen=True)
class Answered:
    id: str
    status: int
    headers: dict[str, str]
    account: dict[str, Any]
    blocks: Sequence[bytes | memoryview] = field(repr=False)
    """The body."""


@dataclass(frozen=True)
class Returned:
    """The request was recalled, or is not short. The gateway keeps it."""

    id: str


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Leaving:
    """It takes no more requests. The gateway hangs up once it has answered those that it holds."""


@dataclass(frozen=True)
class Submit:
    id: str
    headers: dict[str, str]
    only_if_short: bool
    fields: list[str]
    blocks: list[bytes] = field(repr=False)
    """The content of each field."""


@dataclass(frozen=True)
class Cancel:
    id: str


@dataclass(frozen=True)
class Recall:
    """Asks for a request back, unless the model has begun it."""

    id: str


FromWorker = Hello | Computing | Progress | Answered | Returned | Logged | Leaving
FromGateway = Submit | Cancel | Recall

_KINDS = {kind.__name__: kind for kind in get_args(FromWorker | FromGateway)}


def pack(message: FromWorker | FromGateway) -> list[bytes]:
    """Returns the pieces to write. A body is one of them, and is not copied."""
    head: Head = vars(message) | {"kind": type(message).__name__}
    blocks = head.pop("blocks", ())
    return framing.pieces(head, blocks)


def unpack(head: Head, blocks: Sequence[bytes | memoryview]) -> FromWorker | FromGateway:
    kind = _KINDS[head.pop("kind")]
    extra = {"blocks": blocks} if "blocks" in kind.__dataclass_fields__ else {}
    return cast(FromWorker | FromGateway, kind(**head, **extra))
