"""The store of several servers: PostgreSQL, and a folder or a bucket that they all reach.

Each try of a job works in a folder of its own on its server, and stores its result under its
lease's name. Only the try whose lease is in the row can put that name there. So a server that wakes
up after its job was taken over can overwrite nothing that will be served.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...handlers.errors import FileError, ResultLost, SettingsError, StoreUnavailable
from .database import CONNECTIONS, Database
from .local import MARKERS, explained, lock_on, salvage
from .record import ID, JobRecord
from .recovery import DATABASE
from .storage import Folder
from .store import Store

_IS_REFUSED = re.compile(
    r"authentication|password|pg_hba|does not exist|permission denied|no schema|invalid |SSL|certif"
)
"""PostgreSQL's client gives no code for a connection that fails."""


class SharedStore(Store):
    is_shared = True

    def __init__(
        self, url: str, place: Path | str, scratch: Path, most_bytes: int, keep_seconds: int
    ) -> None:
        super().__init__(most_bytes, keep_seconds, CONNECTIONS)
        self.database, self._place, self._scratch = Database.at(url), place, scratch
        self._marker = ""
        if isinstance(place, Path):
            self.storage = Folder(place)
        else:
            from .bucket import Bucket

            self.storage = Bucket(place)

    def path(self, job: JobRecord, name: str = "") -> Path:
        return self._scratch / f"{job.id}.{job.lease or 'new'}" / name

    async def remove_strays(self, suspects: Collection[str]) -> Collection[str]:
        """A server leaves such files if it dies between them and their row."""

        def listed() -> list[str]:
            self._check_storage()
            return list(filter(ID.fullmatch, self.storage.names("")))

        keys = await self.in_thread(listed)
        strays = {*keys} - await self.ask(Database.known, keys)
        for key in strays & {*suspects}:
            await self.in_thread(self.storage.remove, key)
        return strays - {*suspects}

    def _prefix(self, job: JobRecord) -> str:
        return job.id

    def _result_name(self, job: JobRecord) -> str:
        return f"result.{job.lease}"

    def _open(self) -> None:
        try:
            key, marker = self.database.open()
        except StoreUnavailable as error:
            if not _IS_REFUSED.search(said := str(error.__cause__).partition("\n")[0]):
                raise
            raise SettingsError(f"Cannot use `--jobs-database`: {said}. Correct it.") from None
        with explained(self._place):
            self._scratch.mkdir(0o700, exist_ok=True)
            if isinstance(self._place, Path) and not marker:
                self._place.mkdir(0o700, parents=True, exist_ok=True)
            self._marker = self._pair(key, marker)
            if isinstance(self._place, Path) and (self._place / DATABASE).exists():
                self._take_over(self._place)

    def _pair(self, key: str, marker: str | None) -> str:
        """A file in the storage, which the database names, shows that the two belong together."""
        if any(not name.lstrip(".").startswith(key) for name in self.storage.names(MARKERS)):
            raise FileError(
                f"The jobs in {self._place} belong to another database. Give that as "
                "`--jobs-database`, or give another `--jobs-dir`."
            )
        if not marker:
            if isinstance(self._place, Path) and (self._place / DATABASE).exists():
                with lock_on(self._place):  # a server that still uses it must not be locked out
                    pass
            (empty := self._scratch / "marker").touch()
            own = f"{key}-{secrets.token_hex(4)}"
            self.storage.put(f"{MARKERS}/{own}", empty)
            marker = self.database.choose_marker(own)
            self.storage.remove(MARKERS, {own} - {marker})
        if marker not in self.storage.names(MARKERS):
            raise FileError(
                f"The database's jobs are not in {self._place}. Give every server of a database "
                "the same `--jobs-dir`: one folder that they all mount, or one place in S3."
            )
        return f"{MARKERS}/{marker}"

    def _take_over(self, folder: Path) -> None:
        """Moves the jobs of a folder that one server had to itself into the database."""
        with lock_on(folder).acquire(timeout=-1):
            if (folder / DATABASE).exists():
                remains, jobs = salvage(folder, self.redacting)
                self.database.take_in(jobs)
                remains.discard()

    def _check_storage(self) -> None:
        try:
            self.storage.stat(self._marker)
        except OSError as error:
            raise _away(error) from None

    def _unreadable(self, name: str, error: OSError) -> ResultLost | StoreUnavailable:
        with suppress(StoreUnavailable):
            self._check_storage()
            if isinstance(error, FileNotFoundError):
                return super()._unreadable(name, error)
        return _away(error)


def _away(error: OSError) -> StoreUnavailable:
    return StoreUnavailable(
        f"The jobs' files cannot be reached: {error.strerror}. Check that the server still has "
        "its `--jobs-dir`, and try again."
    )
