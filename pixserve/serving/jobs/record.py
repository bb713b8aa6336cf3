"""A job, and the two forms in which it is stored: a file in its folder, and a row."""

from __future__ import annotations

import json
import math
import secrets
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

UNFINISHED = ("queued", "running")
STATUSES = (*UNFINISHED, "succeeded", "failed", "cancelled")
RECORD = "job.json"
FILE_VERSION = 1

_NONE, _NUMBER = type(None), (int, float)
_IN_A_ROW: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["model", "id", "digest", "status"], str),
    **dict.fromkeys(["request_bytes", "size", "worker_deaths", "starts"], int),
    **dict.fromkeys(["progress", "created"], _NUMBER),
    **dict.fromkeys(["started", "finished"], (*_NUMBER, _NONE)),
    **dict.fromkeys(["key", "owner"], (str, _NONE)),
    **dict.fromkeys(["clip", "reply", "error"], (dict, _NONE)),
    **{"headers": dict, "fields": list, "is_durable": bool},
}
_IN_A_FILE = _IN_A_ROW | {"files": dict, "withheld": list}
_LATEST_TIME = 2**36

Fields = list[tuple[str, str]]


class Stamp(NamedTuple):
    """What a file was when it was whole."""

    size: int
    modified: int = 0
    crc32: int | None = None


@dataclass(eq=False)
class JobRecord:
    model: str
    headers: dict[str, str]
    """Those that may be stored, once the job has been redacted."""
    fields: Fields = field(default_factory=list)
    """Those that its query adds to a form, for a handler that is not ours."""
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    key: str | None = None
    """Its idempotency key, with which `digest` stands for the whole request."""
    digest: str = ""
    clip: dict[str, Any] | None = None
    """For a clip: its `options`, and `notes` for the reply."""
    status: str = "queued"
    progress: float = 0.0
    request_bytes: int = 0
    size: int = 0
    """Of all its files, and of those that it is about to write."""
    created: float = field(default_factory=time.time)
    started: float | None = None
    finished: float | None = None
    worker_deaths: int = 0
    """Since it last made lasting progress, as is `starts`."""
    starts: int = 0
    reply: dict[str, Any] | None = None
    """The `status` and the `headers` that go with its result."""
    error: dict[str, Any] | None = None
    is_durable: bool = True
    """False for a video whose caller waits on the connection. It gets no record."""
    owner: str | None = None
    """The name of the token that made it, if the server needed one. Empty if that is not known."""
    files: dict[str, Stamp] = field(default_factory=dict)
    """Its upload, and later its result."""
    withheld: list[str] = field(default_factory=list)
    """The names of the credentials that it came with, and that the model's code may read."""

    # The rest is never stored.
    sent: tuple[dict[str, str], Fields] | None = None
    """Its headers and fields as they came."""
    waits_for: str | None = None
    """Why it has no room to write."""
    waited: float = 0.0

    def as_row(self) -> bytes:
        return json.dumps({name: getattr(self, name) for name in _IN_A_ROW}).encode()

    def as_file(self) -> bytes:
        stored = {name: getattr(self, name) for name in _IN_A_FILE}
        return json.dumps({"version": FILE_VERSION} | stored).encode()


def parse(text: bytes, key: str) -> JobRecord | None:
    """Reads either form. None unless it is a sound record of the job with this id."""
    try:
        stored = json.loads(text)
        is_known = stored.pop("version", FILE_VERSION) == FILE_VERSION
        if not (is_known and all(isinstance(v, _IN_A_FILE[name]) for name, v in stored.items())):
            return None
        job = JobRecord(**stored)
        job.fields = [(name, value) for name, value in job.fields]
        job.files = {name: Stamp(*stamp) for name, stamp in job.files.items()}
        return job if job.id == key and _is_sound(job) else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _is_sound(job: JobRecord) -> bool:
    reply, error = job.reply or {"status": 200, "headers": {}}, job.error or {"code": 500}
    pairs = [*job.headers.items(), *job.fields, *reply["headers"].items()]
    return (
        job.status in STATUSES
        and (job.status in UNFINISHED) == (not job.finished)
        and (job.status != "succeeded" or bool(job.reply))
        and job.is_durable
        and math.isfinite(job.progress)
        and all(0 <= (t or 0) < _LATEST_TIME for t in (job.created, job.started, job.finished))
        and all(isinstance(text, str) for pair in pairs for text in pair)
        and reply["status"] in range(200, 600)
        and isinstance(error["code"], int)
        and (not job.clip or {"options", "notes"} <= job.clip.keys())
    )


def stamp_of(path: Path) -> Stamp:
    status, crc32 = path.stat(), 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            crc32 = zlib.crc32(piece, crc32)
    return Stamp(status.st_size, status.st_mtime_ns, crc32)
