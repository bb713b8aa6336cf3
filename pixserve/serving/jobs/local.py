"""The store of one server: a folder, in which the jobs also run.

jobs.sqlite      the rows
jobs.lock        keeps a second server out
ID/job.json      a copy of the row of a job that is new or has ended. Either rebuilds the other
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ...handlers.errors import FileError, StoreFull, StoreUnavailable
from ...handlers.host.files import write_atomically
from .database import Database
from .record import RECORD, JobRecord
from .recovery import DATABASE, DIRECT, Remains, recover
from .storage import Folder, flush
from .store import Redacting, Store

MARKERS = "jobs.database"
"""The folder that says which database a shared storage belongs to."""

_LOCK_SECONDS = 10


class LocalStore(Store):
    is_shared = False

    def __init__(self, folder: Path, most_bytes: int, keep_seconds: int) -> None:
        super().__init__(most_bytes, keep_seconds, connections=1)
        self.folder, self.storage, self._alone = folder, Folder(folder), lock_on(folder)

    def path(self, job: JobRecord, name: str = "") -> Path:
        return self.folder / self._prefix(job) / name

    def _prefix(self, job: JobRecord) -> str:
        return job.id + DIRECT * (not job.is_durable)

    def _result_name(self, job: JobRecord) -> str:
        return "result"

    def _open(self) -> None:
        with explained(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._alone.acquire()
            if (self.folder / MARKERS).exists():
                raise FileError(
                    f"The jobs in {self.folder} belong to a database. Give its `--jobs-database`, "
                    "or another `--jobs-dir`."
                )
            remains, jobs = salvage(self.folder, self.redacting)
            if not remains.is_usable:
                remains.discard()
                remains.rows = {}
            self.database = database = Database.in_file(remains.path)
            database.open()
            same = {job.id for job in jobs if remains.rows.get(job.id) == job.as_json().encode()}
            database.take_in([j for j in jobs if j.id not in same], [*remains.rows.keys() - same])
            database.start_alone()
        with suppress(StoreFull):
            database.keep_room()
        self.sent |= {job.id: job.sent for job in jobs if job.sent}

    def _recorded(self, job: JobRecord) -> None:
        if job.is_durable:
            try:
                _copy(job, self.folder)
                self.database.keep_room()
            except (OSError, FileError, StoreFull, StoreUnavailable):
                with self.writing():
                    flush(self.folder / DATABASE)


def lock_on(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / "jobs.lock", _LOCK_SECONDS, thread_local=False)


def salvage(folder: Path, redacting: Redacting) -> tuple[Remains, list[JobRecord]]:
    """Every job of a locked folder. If its database cannot go on, each is now in its own file."""
    jobs = recover(remains := Remains(folder))
    for job, is_copied in jobs.items():
        job.status, job.waits_for = job.status if job.finished else "queued", None
        redacting(job)
        try:
            if not is_copied:
                _copy(job, folder)
            if job.finished and not (is_copied and remains.is_usable):
                for path in (folder / job.id).iterdir():
                    if path.name not in {*job.files, RECORD}:
                        path.unlink()
        except (OSError, FileError):
            if not remains.is_usable:
                raise
    return remains, list(jobs)


@contextmanager
def explained(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        raise FileError(
            f"Cannot keep jobs in {folder}: another server uses it. Give another `--jobs-dir`, or "
            "give both servers one `--jobs-database`."
        ) from None
    except (OSError, sqlite3.Error, StoreFull) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise FileError(
            f"Cannot keep jobs in {folder}: {cause}. Give another `--jobs-dir`."
        ) from None


def _copy(job: JobRecord, folder: Path) -> None:
    with write_atomically(folder / job.id / RECORD) as file:
        file.write(job.as_json().encode())
    flush(folder / job.id)
