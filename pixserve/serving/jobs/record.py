"""A job, and the JSON in which it is stored."""

from __future__ import annotations

import json
import math
import re
import secrets
import time
import zlib
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

UNFINISHED = ("queued", "running")
STATUSES = (*UNFINISHED, "succeeded", "failed", "cancelled")
KINDS = ("small", "large", "clip")
"""Of the jobs that callers send."""
ID = re.compile(r"[0-9a-f]{32}")
RECORD = "job.json"
RECORD_VERSION = 1
LEAST_BYTES = 2**16
"""What a job counts for at least."""

_NONE, _NUMBER = type(None), (int, float)
_STORED: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["model", "id", "digest", "status"], str),
    **dict.fromkeys(["request_bytes", "size", "worker_deaths", "starts"], int),
    **dict.fromkeys(["progress", "created"], _NUMBER),
    **dict.fromkeys(["started", "finished"], (*_NUMBER, _NONE)),
    **dict.fromkeys(["key", "owner", "parent", "waits_for"], (str, _NONE)),
    **dict.fromkeys(["clip", "reply", "error"], (dict, _NONE)),
    **{"headers": dict, "fields": list, "is_durable": bool, "files": dict, "withheld": list},
}
_SMALL_BYTES = 2**18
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
    """False for a video whose caller waits on the connection. It ends with its server."""
    owner: str | None = None
    """The name of the token that made it, if the server needed one. Empty if that is not known."""
    files: dict[str, Stamp] = field(default_factory=dict)
    """Its upload, and later its result."""
    withheld: list[str] = field(default_factory=list)
    """The names of the credentials that it came with, and that the model's code may read."""
    parent: str | None = None
    """For a segment that is offered to other servers: the id of its clip."""
    waits_for: str | None = None
    """Why it cannot write."""

    # The rest is not in the record.
    lease: str | None = None
    """Names the one try that may change the job."""
    counted: int = 0
    """The bytes that its row counts for."""
    sent: tuple[dict[str, str], Fields] | None = None
    """Its headers and fields as they came."""
    waited: float = 0.0
    segments_left: int = 0
    """Of a clip that runs here: those that more workers could begin at once."""

    @property
    def lane(self) -> str:
        """Each kind of job for each model has its own turns, so none waits for a longer kind."""
        by_size = "large" if self.request_bytes > _SMALL_BYTES else "small"
        return f"{self.model}/{'segment' if self.parent else 'clip' if self.clip else by_size}"

    @property
    def counts_for(self) -> int:
        return max(self.size, LEAST_BYTES)

    @property
    def result(self) -> str:
        """The name of that file. In a shared store, each try has its own."""
        return next(name for name in self.files if name.startswith("result"))

    def as_json(self) -> str:
        stored = {name: getattr(self, name) for name in _STORED}
        return json.dumps({"version": RECORD_VERSION} | stored)


def load(text: str | bytes, lease: str | None = None) -> JobRecord:
    stored = json.loads(text)
    is_known = stored.pop("version", RECORD_VERSION) == RECORD_VERSION
    if not (is_known and all(isinstance(v, _STORED[name]) for name, v in stored.items())):
        raise ValueError("this is no job's record")
    job = JobRecord(**stored, lease=lease)
    job.fields = [(name, value) for name, value in job.fields]
    job.files = {name: Stamp(*stamp) for name, stamp in job.files.items()}
    job.counted = job.counts_for
    return job


def parse(text: bytes, key: str) -> JobRecord | None:
    """None unless it is a sound record of the job with this id."""
    try:
        job = load(text)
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


def checksum(file: IO[bytes]) -> int:
    crc32 = 0
    while piece := file.read(2**20):
        crc32 = zlib.crc32(piece, crc32)
    return crc32
