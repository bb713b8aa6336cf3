"""Finds the jobs in a folder at the start, from whatever is left of their records."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from ...handlers.blobs import sniff
from ...handlers.clips.formats import ALL_TYPES
from ...handlers.errors import FileError, ResultLost
from . import schema
from .record import RECORD, JobRecord, Stamp, parse

logger = logging.getLogger("pixserve")

DATABASE = "jobs.sqlite"
DIRECT = ".direct"
"""Ends the name of the folder of a video whose caller waits. No later start needs that."""

_FOLDER = re.compile(rf"[0-9a-f]{{32}}({re.escape(DIRECT)})?")
_OURS = re.compile(rf"request|clip|result|{RECORD}|\d+\.segment|\..*\.part")
_HEAD_BYTES, _PAGE_BYTES = 2**16, 4096
_NO_RECORD = ResultLost("The job's record was lost before it had ended. Submit it again.")
_TABLES = {0: "jobs", 1: "jobs", schema.FORMAT_VERSION: schema.jobs.name}
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


class Remains:
    """What can be read of a folder's database, whatever its format and its state."""

    def __init__(self, folder: Path) -> None:
        self.path, self.rows = folder / DATABASE, dict[str, bytes]()
        self.version, self.is_damaged = 0, False
        self.path.touch(0o600)
        if Path(f"{self.path}-wal").exists() and self.path.stat().st_size < _PAGE_BYTES:
            os.truncate(self.path, _PAGE_BYTES)  # or SQLite would delete the log, with its rows
        try:
            with closing(sqlite3.connect(self.path)) as database:
                self._read(database)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in _DAMAGE:
                raise
            self.is_damaged = True

    @property
    def is_usable(self) -> bool:
        return self.version == schema.FORMAT_VERSION and not self.is_damaged

    def discard(self) -> None:
        """Leaves no trace of its rows, which in format 1 held credentials."""
        for suffix in ("-wal", "-shm", "-journal", ""):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def set_aside(self) -> Path:
        """Keeps a damaged database for someone to salvage."""
        aside = self.path.with_suffix(".damaged")
        with suppress(OSError):
            self.path.replace(aside)
            Path(f"{self.path}-wal").replace(f"{aside}-wal")
        return aside

    def _read(self, database: sqlite3.Connection) -> None:
        database.text_factory = bytes
        # With an exclusive lock, a log is read without shared memory, which needs disk space.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        (self.version,) = database.execute("PRAGMA user_version").fetchone()
        if self.version not in _TABLES:
            raise FileError(
                f"The jobs in {self.path.parent} are in format {self.version}, and this pixserve "
                f"reads format {schema.FORMAT_VERSION}. Upgrade pixserve, or give another "
                "`--jobs-dir`."
            )
        if self.is_usable:  # or closing would give the journal's room away
            database.execute("PRAGMA journal_mode = PERSIST")
        if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
            self.version = 0
            return
        query = f"SELECT CAST(id AS TEXT), record FROM {_TABLES[self.version]} WHERE id NOT NULL"
        for key, record in database.execute(query):
            self.rows[key.decode("latin-1")] = record
        self.is_damaged = database.execute("PRAGMA integrity_check(1)").fetchone() != (b"ok",)


def recover(remains: Remains) -> dict[JobRecord, bool]:
    """Every job, and whether its own file holds all that has to outlive the database."""
    found, unlisted, orphans, rows = dict[JobRecord, bool](), 0, 0, remains.rows
    knows_all, direct = remains.version and not remains.is_damaged, set[str]()
    for path in remains.path.parent.iterdir():
        if not (_FOLDER.fullmatch(path.name) and path.is_dir()):
            continue
        sizes, key = _sizes_in(path), path.name
        in_row, in_file = parse(rows.get(key, b""), key), parse(_head(path / RECORD, -1), key)
        if in_row and remains.version < schema.FORMAT_VERSION:
            in_row = in_file or _with_files(in_row, path, sizes)
        # A row is the later of the two, unless a power cut has taken its last change.
        if job := in_file if in_file and in_file.finished else in_row or in_file:
            unlisted += not in_row
        elif not all(map(_OURS.fullmatch, sizes)):
            continue  # the user may have given a folder that holds other things too
        elif path.suffix or (knows_all and key not in rows and not {"result", RECORD} & {*sizes}):
            shutil.rmtree(path, ignore_errors=True)  # no caller was ever given its id
            direct.add(path.stem)
            continue
        else:
            job = _from_files(JobRecord("unknown", {}, id=key, owner=""), path, sizes)
            orphans += 1
        found[job] = bool(in_file and in_file.finished == job.finished)
    _report(remains, unlisted, orphans, len(rows.keys() - direct - {job.id for job in found}))
    return found


def _with_files(job: JobRecord, path: Path, sizes: Mapping[str, int]) -> JobRecord:
    """Adds what a row of format 1 does not say. It may also be older than the folder."""
    if job.finished:
        job.files = {name: Stamp(size) for name, size in sizes.items() if name == "result"}
        job.files |= {"result": Stamp(job.size)} if job.reply else {}
    elif "result" in sizes and "request" not in sizes:
        return _from_files(job, path, sizes)
    else:
        names = ["request", "clip"] if job.clip else ["request"]
        job.files = {name: Stamp(sizes.get(name, 0)) for name in names}
        job.sent = job.headers, job.fields
    return job


def _from_files(job: JobRecord, path: Path, sizes: Mapping[str, int]) -> JobRecord:
    """Ends a job as its files suggest, and keeps them all for the usual time."""
    job.files = {name: Stamp(size) for name, size in sizes.items() if name != RECORD}
    job.status, job.finished, job.size = "failed", time.time(), sum(sizes.values())
    if "request" in sizes or "result" not in sizes:  # the upload goes once the result is whole
        job.error = _NO_RECORD.as_json()
        return job
    head = _head(path / "result", _HEAD_BYTES)
    kind = ALL_TYPES.get(sniff.image_format(head) or sniff.video_format(head) or "")
    kind = kind or ("application/json" if head[:1] in {b"{", b"["} else "application/octet-stream")
    job.reply = {"status": 200, "headers": {"Content-Type": kind}}
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if (error := json.loads(head))["code"] in range(400, 600) and error["message"]:
            job.error, job.reply["status"] = error, error["code"]
            return job
    job.status, job.progress = "succeeded", 1.0
    return job


def _report(database: Remains, unlisted: int, orphans: int, gone: int) -> None:
    if unlisted or database.is_damaged:
        logger.warning(
            "%s is damaged or out of date. The rows of %d jobs are rebuilt from their folders.",
            *(database.path, unlisted),
        )
    if orphans:
        logger.warning(
            "The records of %d jobs in %s are lost. Their files are kept for `--jobs-keep-seconds` "
            "from now. Since their owners are not known, only a server without tokens gives them "
            "out.%s",
            *(orphans, database.path.parent),
            f" The damaged database is now {database.set_aside()}." if database.is_damaged else "",
        )
    if gone:
        logger.warning("%d jobs in %s have no folder, and count as deleted.", gone, database.path)


def _sizes_in(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return {file.name: file.lstat().st_size for file in path.iterdir()}
    return {"unreadable": 0}


def _head(path: Path, size: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""
