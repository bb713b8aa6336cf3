"""Where jobs are kept: a folder for each, which says all that is known of it.

    ID/job.json      its record
    ID/request       the body as it came or, beside a clip, the other fields
    ID/clip          an animation or a video
    ID/*.segment     its finished segments
    ID/result        the body of the reply
    jobs.sqlite      a copy of each record. Either of the two rebuilds the other
    jobs.lock        keeps a second server out

Files reach the disk before the record that speaks of them, and an upload goes only once the job's
end is recorded. A record that finds the disk full is written later.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import filelock

from ...handlers.errors import FileError, StoreFull, TooLarge
from ...handlers.host.files import write_atomically
from .database import Database
from .failures import cannot_write, lost
from .record import RECORD, UNFINISHED, JobRecord, Stamp, stamp_of
from .recovery import CANCELLED, DIRECT, recover
from .redaction import redact

T = TypeVar("T")

QUOTA_IS_FULL = "The server's jobs fill `--jobs-max-mb`. DELETE those whose results you have."

_LEAST_BYTES = 2**16
"""What a job counts for at least."""
_MOST_JOBS = 100_000
"""Their records are in memory too."""
_LOCK_SECONDS = 10


class Store:
    """It lives on the gateway's event loop. One further thread writes all records, in order."""

    def __init__(self, folder: Path, most_bytes: int, keep_seconds: int) -> None:
        self.folder, self.most_bytes, self.keep_seconds = folder, most_bytes, keep_seconds
        self.direct_folder = folder
        """For videos whose callers wait."""
        self.jobs: dict[str, JobRecord] = {}
        """Oldest first."""
        self._by_key: dict[tuple[str | None, str | None], JobRecord] = {}
        self.used = 0
        self._overdrawn: JobRecord | None = None
        """The one job that may take the total past `most_bytes`."""
        self._unsaved: dict[JobRecord, None] = {}
        self._thread, self._saving = ThreadPoolExecutor(1), asyncio.Lock()
        self._lock = filelock.FileLock(folder / "jobs.lock", _LOCK_SECONDS)
        self._database = Database(folder / "jobs.sqlite")

    async def open(self, redacting: Callable[[JobRecord], None]) -> None:
        for job, is_saved in (await self._in_thread(self._open, redacting)).items():
            job.status = "queued" if job.status in UNFINISHED else job.status
            self.used += self.counts_for(job)
            self.enlist(job)
            if not is_saved:
                self._unsaved[job] = None

    def path(self, job: JobRecord, name: str = "") -> Path:
        folder = self.folder / job.id if job.is_durable else self.direct_folder / (job.id + DIRECT)
        return folder / name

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

    @property
    def waits_for_room(self) -> bool:
        """Whether the quota is overdrawn, and results that will go have a part in that."""
        return self.used > self.most_bytes and any(job.finished for job in self.jobs.values())

    async def reserve(self, job: JobRecord, least: int, most: int, is_whole: bool) -> int:
        """Counts bytes that a running job is about to write, and returns how many it may.

        Waiting uploads may fill the quota. So that they cannot block each other, one job at a time
        may overdraw it. No job grows past the whole quota, except by a reply in one piece.
        """
        own = least if is_whole else self.most_bytes - job.size
        if least > own:
            raise TooLarge(
                f"The job needs more than the {self.most_bytes >> 20:,} MiB that the server keeps "
                "for all jobs. Ask for a smaller `max_side`, send a shorter clip, or raise "
                "`--jobs-max-mb`."
            )
        free = max(0, self.most_bytes - self.used) + self.counts_for(job) - job.size
        if least > free:
            if self._overdrawn is not job and (self._overdrawn or self.waits_for_room):
                raise StoreFull(QUOTA_IS_FULL)
            self._overdrawn, free = job, own
        size = min(max(least, most), free, own)
        self.resize(job, job.size + size)
        return size

    def counts_for(self, job: JobRecord) -> int:
        return max(job.size, _LEAST_BYTES)

    def begin(self) -> None:
        """Counts a new job from its first byte on. `enlist` or `remove` must follow."""
        self.used += _LEAST_BYTES

    def resize(self, job: JobRecord, size: int) -> None:
        self.used += max(size, _LEAST_BYTES) - self.counts_for(job)
        job.size = size

    async def recount(self, job: JobRecord) -> None:
        """Removes what an earlier try left unfinished. Nothing may be writing the job's files."""
        self.resize(job, await self._in_thread(self._tidy, job))

    def enlist(self, job: JobRecord) -> None:
        self.jobs[job.id] = job
        if job.key:
            self._by_key[job.owner, job.key] = job

    def with_the_key_of(self, job: JobRecord) -> JobRecord | None:
        """Each token has idempotency keys of its own."""
        return self._by_key.get((job.owner, job.key))

    async def commit(self, job: JobRecord) -> None:
        """Returns once a new job and its files would outlive a power cut."""
        if job.is_durable:
            job.files = await self.seal(job, "request", *["clip"] * bool(job.clip))
            async with self._saving:
                await self._in_thread(self._write, replace(job), True)

    async def save(self, job: JobRecord) -> None:
        """If that cannot be done now, `catch_up` does it."""
        async with self._saving:
            await self._save(job, replace(job))

    async def catch_up(self) -> None:
        for job in list(self._unsaved):
            await self.save(job)
        if self._database.is_behind:
            async with self._saving:
                await self._in_thread(self._rewrite, list(self.jobs.values()))

    async def finish(self, job: JobRecord, **changes: Any) -> None:
        """Stores a job's end if it can, and then shows it. Of its files, only the result stays."""
        async with self._saving:
            ended = replace(job, files=changes.pop("files", {}), finished=time.time(), **changes)
            ended.size = sum(stamp.size for stamp in ended.files.values())
            redact(ended, None)
            if not await self._save(job, ended) and ended.status == "cancelled":
                await self._in_thread(self._mark_cancelled, ended)
            self.resize(job, ended.size)
            vars(job).update(vars(ended))
            self._overdrawn = None if self._overdrawn is job else self._overdrawn

    async def remove(self, job: JobRecord) -> None:
        """It needs no room on the disk."""
        self.used -= self.counts_for(job)
        if self.with_the_key_of(job) is job:
            del self._by_key[job.owner, job.key]
        was_listed = bool(self.jobs.pop(job.id, None) and job.is_durable)
        try:
            async with self._saving:
                await self._in_thread(self._erase, job, was_listed)
        except StoreFull:
            self.used += self.counts_for(job)
            self.enlist(job)
            raise

    async def append(self, job: JobRecord, piece: bytes | memoryview, start: int) -> None:
        """Writes a piece of the result, wholly or not at all."""

        def write() -> None:
            with self.writing():
                self.path(job).mkdir(0o700, exist_ok=True)
                with self.path(job, "result").open("ab", buffering=0) as file:
                    try:
                        rest = memoryview(piece)
                        while rest:
                            rest = rest[file.write(rest) :]
                    except OSError:
                        file.truncate(start)
                        raise

        writing = asyncio.ensure_future(asyncio.to_thread(write))
        try:
            await asyncio.shield(writing)
        finally:
            await asyncio.wait([writing])  # or a cancelled job's file could come back

    async def seal(self, job: JobRecord, *names: str) -> dict[str, Stamp]:
        """Flushes these files, and returns what tells later whether they are still whole."""

        def seal(path: Path) -> Stamp:
            with self.writing():
                if not job.is_durable:
                    return Stamp(path.stat().st_size)
                _flush(path)
                return stamp_of(path)

        return {name: await asyncio.to_thread(seal, self.path(job, name)) for name in names}

    async def check(self, job: JobRecord) -> None:
        """Raises if a file has changed. It is read only if it was written or copied since."""
        for name, due in (files := job.files).items():
            try:
                status = (path := self.path(job, name)).stat()
                found = Stamp(status.st_size, status.st_mtime_ns, due.crc32)
                if found != due and found.size == due.size and due.crc32 is not None:
                    found = await asyncio.to_thread(stamp_of, path)
            except OSError as error:
                raise lost(name, f"cannot be read ({error.strerror})") from None
            if found.size != due.size:
                raise lost(name, f"has {found.size:,} bytes instead of {due.size:,}")
            if found.crc32 != due.crc32:
                raise lost(name, "has been changed")
            files[name] = found

    def expiry(self, job: JobRecord) -> float | None:
        return job.finished and job.finished + self.keep_seconds

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FileError) as error:
            raise cannot_write(error) from None

    async def _in_thread(self, action: Callable[..., T], *arguments: Any) -> T:
        """A change that has been asked for is made, even if its caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(action, *arguments)))

    async def _save(self, job: JobRecord, state: JobRecord) -> bool:
        try:
            if job.id in self.jobs:
                await self._in_thread(self._write, state)
        except StoreFull:
            self._unsaved[job] = None
            return False
        self._unsaved.pop(job, None)
        return True

    def _write(self, job: JobRecord, is_new: bool = False) -> None:
        if job.is_durable:
            with self.writing():
                with write_atomically(self.path(job, RECORD)) as file:
                    file.write(job.as_file())
                _flush(self.path(job), *[self.folder] * is_new)
            # Some other job's row may be its only record, and must outlive a power cut.
            self._database.put(job.id, job.as_row(), flushes=bool(self._unsaved))
        if job.finished:
            self._tidy(job)

    def _mark_cancelled(self, job: JobRecord) -> None:
        """A rename needs no room."""
        with suppress(OSError):
            os.truncate(self.path(job, "request").rename(self.path(job, CANCELLED)), 0)
            _flush(self.path(job))
            self._tidy(replace(job, files={CANCELLED: Stamp(0)}))

    def _erase(self, job: JobRecord, was_listed: bool) -> None:
        if not was_listed:
            return shutil.rmtree(self.path(job), ignore_errors=True)
        with self.writing(), suppress(FileNotFoundError):
            shutil.rmtree(self.path(job))
            _flush(self.folder)
        return self._database.put(job.id, None, flushes=bool(self._unsaved))

    def _rewrite(self, jobs: list[JobRecord]) -> None:
        self._database.rewrite({job.id: job.as_row() for job in jobs if job.is_durable})

    def _open(self, redacting: Callable[[JobRecord], None]) -> dict[JobRecord, bool]:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            rows = self._database.read()
            jobs = recover(self.folder, self._database, rows)
        except filelock.Timeout:
            cause = "another server uses it"
        except (OSError, sqlite3.Error) as error:
            cause = str(getattr(error, "strerror", None) or error)
        else:
            for job, is_saved in jobs.items():
                redacting(job)
                if job.finished and is_saved:
                    self._tidy(job)
            self._database.is_behind |= rows != {job.id: job.as_row() for job in jobs}
            if self._database.is_behind:
                self._rewrite(list(jobs))
            return jobs
        raise FileError(f"Cannot keep jobs in {self.folder}: {cause}. Give another `--jobs-dir`.")

    def _tidy(self, job: JobRecord) -> int:
        """Removes the files that it has no more use for. Returns the size of the others."""
        size = 0
        with suppress(OSError):
            for path in list(self.path(job).iterdir()):
                is_input = path.name in {"request", "clip"} or path.suffix == ".segment"
                if path.name in job.files or (is_input and not job.finished):
                    size += path.stat().st_size
                elif path.name != RECORD:
                    path.unlink()
        return size


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
