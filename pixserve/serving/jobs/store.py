"""Where jobs are kept: a row for each in SQLite, and a folder for each with its files.

    jobs.sqlite      the table `jobs`, with each job's record as JSON; `user_version` is the format
    jobs.lock        keeps a second server out
    ID/request       the body as it came or, beside a clip, the other fields
    ID/clip          an animation or a video
    ID/*.segment     its finished segments
    ID/result        the body of the reply

Files reach the disk before the row that speaks of them, and go after it. A folder without a row is
therefore rubbish, and is removed at the next start.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import filelock

from ...handlers.errors import FileError, StoreFull, TooLarge

T = TypeVar("T")

FORMAT_VERSION = 1
UNFINISHED = ("queued", "running")
STATUSES = (*UNFINISHED, "succeeded", "failed", "cancelled")
ID_PATTERN = "[0-9a-f]{32}"

_LEAST_BYTES = 2**16
"""What a job counts for at least."""
_MOST_JOBS = 100_000
"""Their records are in memory too."""
_LOCK_SECONDS = 10


@dataclass(eq=False)
class Job:
    model: str
    headers: dict[str, str]
    """As the worker gets them."""
    fields: list[tuple[str, str]] = field(default_factory=list)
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
    """Of all its files."""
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
    """False for a video whose caller waits on the connection. It gets no row."""
    owner: str | None = None
    """The name of the token that made it, if the server needed one."""


class Store:
    """It lives on the gateway's event loop. One further thread does all that SQLite does."""

    def __init__(self, folder: Path, most_bytes: int, keep_seconds: int) -> None:
        self.folder, self.most_bytes, self.keep_seconds = folder, most_bytes, keep_seconds
        self.jobs: dict[str, Job] = {}
        """Oldest first."""
        self._by_key: dict[tuple[str | None, str | None], Job] = {}
        self.used = 0
        self._thread = ThreadPoolExecutor(1)
        self._lock = filelock.FileLock(folder / "jobs.lock", _LOCK_SECONDS)
        self._database: sqlite3.Connection | None = None

    async def open(self) -> None:
        for job in await self._in_thread(self._open):
            job.status = "queued" if job.status in UNFINISHED else job.status
            self.used += self.counts_for(job)
            self.enlist(job)

    def path(self, job: Job, name: str = "") -> Path:
        return self.folder / job.id / name

    def check_room(self, size: int, counted: int = 0) -> None:
        """For a request of `size` bytes, of which `counted` are in `used` already."""
        if size > self.most_bytes:
            raise TooLarge(
                f"The request has {size:,} bytes, and the server keeps {self.most_bytes:,} of jobs "
                "in all. Split it, or raise `--jobs-max-mb`."
            )
        if len(self.jobs) >= _MOST_JOBS:
            raise StoreFull(
                f"The server keeps {_MOST_JOBS:,} jobs, and has no room for more. DELETE the jobs "
                "whose results you have, or lower `--jobs-keep-seconds`."
            )
        if self.used - counted + max(size, _LEAST_BYTES) > self.most_bytes:
            raise StoreFull(
                f"The server's jobs take {self.used >> 20:,} of their {self.most_bytes >> 20:,} "
                "MiB. DELETE the jobs whose results you have, wait for them to expire, or raise "
                "`--jobs-max-mb`."
            )

    def counts_for(self, job: Job) -> int:
        return max(job.size, _LEAST_BYTES)

    def begin(self) -> None:
        """Counts a new job from its first byte on. `enlist` or `remove` must follow."""
        self.used += _LEAST_BYTES

    def resize(self, job: Job, size: int) -> None:
        self.used += max(size, _LEAST_BYTES) - self.counts_for(job)
        job.size = size

    def enlist(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.key:
            self._by_key[job.owner, job.key] = job

    def with_the_key_of(self, job: Job) -> Job | None:
        """Each token has idempotency keys of its own."""
        return self._by_key.get((job.owner, job.key))

    async def commit(self, job: Job) -> None:
        """Returns once a new job and its files would outlive a power cut."""
        if job.is_durable:
            await asyncio.to_thread(self._flush, job)
            await self.save(job)

    async def save(self, job: Job) -> None:
        if job.is_durable and job.id in self.jobs:
            change = "INSERT OR REPLACE INTO jobs VALUES (?, ?)"
            await self._in_thread(self._execute, change, job.id, json.dumps(vars(job)))

    async def finish(self, job: Job, **changes: Any) -> None:
        """Stores a job's end, and only then shows it. Of its files, only the result stays."""
        changes["finished"] = time.time()
        size = await asyncio.to_thread(self._flush, job, "result") if "reply" in changes else 0
        await self.save(replace(job, size=size, **changes))
        self.resize(job, size)
        vars(job).update(changes)
        await asyncio.to_thread(self._tidy, job)

    async def remove(self, job: Job) -> None:
        self.used -= self.counts_for(job)
        if self.with_the_key_of(job) is job:
            del self._by_key[job.owner, job.key]
        if self.jobs.pop(job.id, None) and job.is_durable:
            await self._in_thread(self._execute, "DELETE FROM jobs WHERE id = ?", job.id)
        await asyncio.to_thread(shutil.rmtree, self.path(job), ignore_errors=True)

    def expiry(self, job: Job) -> float | None:
        return job.finished and job.finished + self.keep_seconds

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreFull(
                f"The server cannot write its jobs: {getattr(error, 'strerror', None) or error}. "
                "Make room on its disk, or give it another `--jobs-dir`."
            ) from None

    async def _in_thread(self, action: Callable[..., T], *arguments: Any) -> T:
        """A change that has been asked for is made, even if its caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(action, *arguments)))

    def _execute(self, statement: str, *values: object) -> None:
        assert self._database
        with self.writing(), self._database:
            self._database.execute(statement, values)

    def _open(self) -> list[Job]:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            return self._read(self.folder / "jobs.sqlite")
        except filelock.Timeout:
            cause = "another server uses it"
        except (OSError, sqlite3.Error) as error:
            cause = str(getattr(error, "strerror", None) or error)
        raise FileError(f"Cannot keep jobs in {self.folder}: {cause}. Give another `--jobs-dir`.")

    def _read(self, path: Path) -> list[Job]:
        is_new = not path.exists()
        path.touch(0o600)
        database = sqlite3.connect(path)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version not in {0, FORMAT_VERSION}:
            raise FileError(
                f"The jobs in {self.folder} are in format {version}, and this pixserve reads "
                f"format {FORMAT_VERSION}. Upgrade pixserve, or give another `--jobs-dir`."
            )
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, record TEXT NOT NULL);"
            f"PRAGMA user_version = {FORMAT_VERSION};"
        )
        rows = database.execute("SELECT id, record FROM jobs")
        jobs = {key: Job(**json.loads(record)) for key, record in rows}
        for folder in () if is_new else self.folder.iterdir():
            if (job := jobs.get(folder.name)) and job.finished:
                self._tidy(job)
            elif not job and _is_a_jobs_folder(folder):
                shutil.rmtree(folder, ignore_errors=True)
        self._database = database
        return sorted(jobs.values(), key=lambda job: job.created)

    def _flush(self, job: Job, pattern: str = "*") -> int:
        """Returns the size of these files."""
        files = list(self.path(job).glob(pattern))
        with self.writing():
            for path in [*files, self.path(job), self.folder] if job.is_durable and files else ():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            return sum(path.stat().st_size for path in files)

    def _tidy(self, job: Job) -> None:
        with suppress(OSError):
            for path in self.path(job).iterdir():
                if path.name != "result" or not job.reply:
                    path.unlink()


def _is_a_jobs_folder(folder: Path) -> bool:
    """The user may have given a folder that holds other things too."""
    ours = re.compile(r"request|clip|result|\d+\.segment|\..*\.part")
    is_named_so = re.fullmatch(ID_PATTERN, folder.name) and folder.is_dir()
    return bool(is_named_so) and all(ours.fullmatch(path.name) for path in folder.iterdir())
