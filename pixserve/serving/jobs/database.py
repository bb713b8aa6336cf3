"""jobs.sqlite, which holds a second copy of each job's record."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ...handlers.errors import FileError

FORMAT_VERSION = 1

_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_PAGE_BYTES = 4096
_BUSY_SECONDS = 1


class Database:
    """It is opened for each change and has no write-ahead log, so the one file is always whole."""

    def __init__(self, path: Path) -> None:
        self.path, self._log = path, Path(f"{path}-wal")
        self.is_behind = False
        """Whether it needs `rewrite`."""
        self.is_damaged = self.is_new = False

    def read(self) -> dict[str, bytes]:
        """The rows that can be read."""
        rows = {}
        self.path.touch(0o600)
        if self._log.exists() and self.path.stat().st_size < _PAGE_BYTES:
            os.truncate(self.path, _PAGE_BYTES)  # or SQLite would delete the log, with its rows
        try:
            with self._connected() as database:
                self._check_version(*database.execute("PRAGMA user_version").fetchone())
                self.is_behind = database.execute("PRAGMA journal_mode").fetchone() == (b"wal",)
                self.is_new = not database.execute("PRAGMA table_info(jobs)").fetchall()
                query = "SELECT CAST(id AS TEXT), record FROM jobs WHERE id NOT NULL"
                for key, record in () if self.is_new else database.execute(query):
                    rows[key.decode("latin-1")] = record
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            self.is_damaged = True
        self.is_behind |= self.is_damaged or self.is_new
        return rows

    def put(self, key: str, record: bytes | None, flushes: bool) -> None:
        """None removes the row. A failure loses nothing, and is made good by `rewrite`."""
        try:
            with self._connected(flushes) as database, database:
                database.execute("DELETE FROM jobs WHERE id = ?", [key])
                if record:
                    database.execute("INSERT INTO jobs VALUES (?, ?)", [key, record.decode()])
        except (sqlite3.Error, OSError):
            self.is_behind = True

    def rewrite(self, rows: Mapping[str, bytes]) -> None:
        """Leaves no trace of earlier rows, in free pages or in a log. It may need another try."""
        try:
            if self.is_damaged:
                for suffix in ("-wal", "-journal", ""):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                self.is_damaged = False
            with self._connected() as database:
                with database:
                    database.execute("BEGIN")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                    database.execute("DROP TABLE IF EXISTS jobs")
                    database.execute(
                        "CREATE TABLE jobs (id TEXT PRIMARY KEY, record TEXT NOT NULL)"
                    )
                    texts = ((key, record.decode()) for key, record in rows.items())
                    database.executemany("INSERT INTO jobs VALUES (?, ?)", texts)
                # The mode changes last, since it tells the next start that all this was done.
                database.executescript(
                    "PRAGMA temp_store = MEMORY; VACUUM; PRAGMA journal_mode = DELETE"
                )
            Path(f"{self.path}-shm").unlink(missing_ok=True)
            self.is_behind = False
        except (sqlite3.Error, OSError) as error:
            self.is_damaged |= _is_damage(error)

    def set_aside(self) -> Path:
        """Keeps a damaged database for someone to salvage."""
        aside = self.path.with_suffix(".damaged")
        with suppress(OSError):
            self.path.replace(aside)
            self._log.replace(f"{aside}-wal")
        return aside

    @contextmanager
    def _connected(self, flushes: bool = True) -> Iterator[sqlite3.Connection]:
        os.close(os.open(self.path, os.O_CREAT | os.O_RDONLY, 0o600))
        with closing(sqlite3.connect(self.path, timeout=_BUSY_SECONDS)) as database:
            database.text_factory = bytes
            # With an exclusive lock, a log is read without shared memory, which needs disk space.
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON;"
                f"PRAGMA synchronous = {'FULL' if flushes else 'OFF'}"
            )
            yield database

    def _check_version(self, version: int) -> None:
        if version not in {0, FORMAT_VERSION}:
            raise FileError(
                f"The jobs in {self.path.parent} are in format {version}, and this pixserve reads "
                f"format {FORMAT_VERSION}. Upgrade pixserve, or give another `--jobs-dir`."
            )


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE or "file format" in str(error)
