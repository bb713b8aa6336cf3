"""Where jobs are kept: a row for each in a database, and its files in a storage.

    ID/request       the body as it came or, beside a clip, the other fields
    ID/clip          an animation or a video
    ID/*.segment     its finished segments
    ID/result*       the body of the reply

Files are stored before the row that speaks of them, and an upload goes only once the job's end is
recorded. local.py and shared.py say where the two are.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, TypeVar
from weakref import WeakValueDictionary

from ...handlers.errors import FileError, ResultLost, SettingsError, StoreFull, StoreUnavailable
from .database import Database
from .failures import cannot_write, lost
from .quota import Quota
from .record import RECORD, JobRecord, Stamp, checksum
from .redaction import redact
from .storage import Storage

T = TypeVar("T")
Redacting = Callable[[JobRecord], None]

logger = logging.getLogger("pixserve")

OUT_OF_ORDER = StoreFull, StoreUnavailable
"""These pass, so a job waits for them to."""

_ANSWER_SECONDS = 8
_FILE_THREADS = 16
_SILENT = partial(
    StoreUnavailable,
    f"The jobs' store has not answered for {_ANSWER_SECONDS} s. Try again shortly.",
)


class Store(ABC):
    """It lives on the gateway's event loop, and has threads for all that blocks."""

    is_shared: bool
    database: Database
    storage: Storage

    def __init__(self, most_bytes: int, keep_seconds: int, connections: int) -> None:
        self.quota, self.keep_seconds = Quota(most_bytes), keep_seconds
        self.server, self.is_open = secrets.token_hex(8), False
        self.tallies: dict[str, dict[str, int]] = {}
        self.others: list[dict[str, int]] = []
        """How many workers each other server has for each of its models."""
        self.sent: dict[str, Any] = {}
        """What jobs came with, beyond their records."""
        self.answers_since: float | None = None
        """None while the database is away."""
        self.redacting: Redacting = lambda job: redact(job, None)
        self._asking = ThreadPoolExecutor(connections)
        self._moving = ThreadPoolExecutor(_FILE_THREADS)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._outage = ""
        self._opening: asyncio.Future[None] | None = None
        self._checksum = lru_cache(4096)(self._read_checksum)

    @abstractmethod
    def path(self, job: JobRecord, name: str = "") -> Path:
        """Where this try of the job works, on this machine."""

    @abstractmethod
    def _open(self) -> None:
        """Sets `database` and `storage`."""

    @abstractmethod
    def _prefix(self, job: JobRecord) -> str:
        """What the keys of its files begin with."""

    @abstractmethod
    def _result_name(self, job: JobRecord) -> str:
        """No other try may write a file of that name."""

    def _recorded(self, job: JobRecord) -> None:  # noqa: B027
        """Follows the row of a job that is new or has ended."""

    def _check_storage(self) -> None:  # noqa: B027
        """Raises `StoreUnavailable` if the storage is away, so that no file counts as lost."""

    async def open(self, patiently: bool = False) -> None:
        if self.is_open:
            return
        if not self._opening or (self._opening.done() and self._opening.exception()):
            self._opening = asyncio.ensure_future(self.in_thread(self._open))
        seconds = None if patiently or not self.is_shared else _ANSWER_SECONDS
        if (await asyncio.wait([opening := self._opening], timeout=seconds))[1]:
            raise _SILENT()
        try:
            opening.result()
        except (FileError, SettingsError) as error:
            if seconds:  # the server has started without it, so this too may yet be put right
                raise StoreUnavailable(str(error)) from None
            raise
        self.is_open = True

    async def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        """Runs a method of `Database`. After `StoreUnavailable`, it may or may not have run."""
        try:
            await self.open()
            asked = self._asking.submit(question, self.database, *arguments)
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answer = await asyncio.wrap_future(asked)
            except TimeoutError:
                raise _SILENT() from None
        except StoreUnavailable as error:
            if self._outage != str(error):
                logger.warning("%s", error)
            self.answers_since, self._outage = None, str(error)
            raise
        if self._outage:
            logger.info("The jobs' store is back.")
            self._outage = ""
        self.answers_since = self.answers_since or time.monotonic()
        return answer

    async def in_thread(self, action: Callable[..., T], *arguments: Any) -> T:
        """A caller that is cancelled waits for it, or a removed job's file could come back."""
        running = asyncio.wrap_future(self._moving.submit(action, *arguments))
        try:
            return await asyncio.shield(running)
        finally:
            if not running.done():
                await asyncio.wait([running])
                running.exception()

    async def refresh(self) -> None:
        self.tallies = await self.ask(Database.tallies)
        self.quota.learn(self.tallies)

    async def find(self, key: str) -> JobRecord | None:
        """It waits for a change that this server has begun, so an end comes with its files."""
        async with self._lock(key):
            return await self.ask(Database.find, key)

    async def with_the_key_of(self, job: JobRecord) -> JobRecord | None:
        earlier = await self.ask(Database.with_the_key_of, job) if job.key else None
        return await self.find(earlier.id) if earlier else None

    async def add(self, job: JobRecord) -> bool:
        """Returns once a new job would outlive a power cut, or False if another has its key."""
        # What is only in this server's memory can be had nowhere else.
        is_reserved = bool(job.withheld) or not (job.is_durable or job.parent)
        try:
            job.files = await self.keep(job, "request", *["clip"] * bool(job.clip))
        except StoreFull:
            await self.tidy(job, None)
            raise
        async with self._lock(job.id):
            if is_reserved or not self.is_shared:
                self.sent[job.id] = job.sent
            try:
                is_added = await self.ask(Database.add, job, self.server if is_reserved else None)
            except StoreFull:
                await self.tidy(job, None)
                raise
            if is_added:
                self.quota.wrote(job, job.counts_for)
                await self.in_thread(self._recorded, job)
            else:
                await self.tidy(job, None)
        return is_added

    async def save(self, job: JobRecord, lets_go: bool = False, for_good: bool = False) -> bool:
        """False if the job has ended, or if another try has it."""
        async with self._lock(job.id):
            if is_ours := await self.ask(Database.save, state := replace(job), True, lets_go):
                self.quota.wrote(job, state.counts_for)
            if is_ours and for_good:
                await self.in_thread(self._recorded, state)
        return is_ours

    async def finish(self, job: JobRecord, fenced: bool = True, **changes: Any) -> JobRecord | None:
        """Records a job's end, unless it has one or, with `fenced`, another try has the job.

        Returns the job as it then is. Of an ended job's files, only the result stays.
        """
        ended = replace(replace(job, files={}, waits_for=None, finished=time.time()), **changes)
        ended.size = sum(stamp.size for stamp in ended.files.values())
        redact(ended, None)
        async with self._lock(job.id):
            if await self.ask(Database.save, ended, fenced):
                job.size = ended.size
                self.quota.wrote(job, ended.counts_for)
                now: JobRecord | None = ended
            else:  # or an earlier call got through, and its answer did not
                now = await self.ask(Database.find, job.id)
            if now and now.finished:
                await self.in_thread(self._recorded, now)
            await self.tidy(job, now)
        return now

    async def tidy(self, job: JobRecord, now: JobRecord | None) -> None:
        """Removes the files that a job has no use for, given what its row `now` says."""

        def tidy() -> None:
            if not now:
                self.storage.remove(prefix)
            elif now.finished:
                self.storage.remove(prefix, {*self.storage.names(prefix)} - {*now.files, RECORD})

        prefix = self._prefix(job)
        if not now or now.finished:
            self.sent.pop(job.id, None)
            with suppress(OSError, StoreUnavailable):  # the rest goes when the job does
                await self.in_thread(tidy)

    async def remove(self, job: JobRecord) -> None:
        """For a job that has ended. It needs no room on the disk."""

        def erase() -> None:
            self._check_storage()
            with self.writing():
                self.storage.remove(self._prefix(job))

        async with self._lock(job.id):
            await self.in_thread(erase)
            if await self.ask(Database.remove, job.id):
                self.quota.wrote(job, 0)

    async def leave(self, job: JobRecord) -> None:
        """Ends this server's work on a job's files."""
        self.quota.forget(job)
        if self.is_shared:
            await self.abandon(job)

    async def abandon(self, job: JobRecord) -> None:
        """Removes an upload that did not become a job."""
        self.quota.forget(job)
        await self.in_thread(shutil.rmtree, self.path(job), True)

    async def fetch(self, job: JobRecord) -> None:
        """Readies a try's folder with the job's upload and segments, and checks the upload."""

        def fetch() -> None:
            prefix = self._prefix(job)
            names = self.storage.names(prefix) if job.clip else []
            for name in [*job.files, *(name for name in names if name.endswith(".segment"))]:
                with self._reading(name), closing(self.storage.open(f"{prefix}/{name}")) as file:
                    with self.writing():
                        self.path(job).mkdir(0o700, exist_ok=True)
                        copy = self.path(job, name).open("wb")
                    with self.writing(), copy:
                        shutil.copyfileobj(file, copy, 2**20)

        await self.check(job)
        if self.is_shared:
            await self.in_thread(fetch)

    async def recount(self, job: JobRecord) -> None:
        """Removes what an earlier try left unfinished. Nothing may be writing the job's files."""

        def recount() -> int:
            size = 0
            with suppress(OSError):
                for path in list(self.path(job).iterdir()):
                    if path.name in job.files or path.suffix == ".segment":
                        size += path.stat().st_size
                    elif path.name != RECORD:
                        path.unlink()
            return size

        job.size = await self.in_thread(recount)

    async def append(self, job: JobRecord, piece: bytes | memoryview, start: int) -> None:
        """Writes a piece of the result, wholly or not at all."""

        def write() -> None:
            with self.writing(), self.path(job, "result").open("ab", buffering=0) as file:
                try:
                    rest = memoryview(piece)
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    file.truncate(start)
                    raise

        await self.in_thread(write)

    async def keep(self, job: JobRecord, *names: str) -> dict[str, Stamp]:
        """Stores these files of a try. Returns what tells later whether they are still whole."""

        def keep(name: str) -> tuple[str, Stamp]:
            source = self.path(job, name)
            name = self._result_name(job) if name == "result" else name
            with self.writing(), source.open("rb") as file:
                self._check_storage()  # a folder that is not mounted would take the file
                self.storage.put(key := f"{self._prefix(job)}/{name}", source)
                stored = self.storage.stat(key)
                self._check_storage()
                return name, Stamp(source.stat().st_size, stored.modified, checksum(file))

        return dict([await self.in_thread(keep, name) for name in names])

    async def check(self, job: JobRecord) -> None:
        """Raises if a file has changed. It is read only if it was written or copied since."""

        def check() -> None:
            for name, due in job.files.items():
                with self._reading(name):
                    found = self.storage.stat(key := f"{self._prefix(job)}/{name}")
                    if found.size != due.size:
                        raise lost(name, f"has {found.size:,} bytes instead of {due.size:,}")
                    is_doubtful = found.modified != due.modified and due.crc32 is not None
                    if is_doubtful and self._checksum(key, found) != due.crc32:
                        raise lost(name, "has been changed")

        await self.in_thread(check)

    async def open_result(self, job: JobRecord, start: int = 0) -> IO[bytes]:
        def open_it() -> IO[bytes]:
            with self._reading(job.result):
                return self.storage.open(f"{self._prefix(job)}/{job.result}", start)

        return await self.in_thread(open_it)

    async def remove_strays(self, suspects: Collection[str]) -> Collection[str]:
        """Removes those of these ids that still have files and no row. Returns the next ones."""
        return ()

    def expiry(self, job: JobRecord) -> float | None:
        return job.finished and job.finished + self.keep_seconds

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FileError) as error:
            self._check_storage()
            raise cannot_write(error) from None

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unreadable(name, error) from None

    def _unreadable(self, name: str, error: OSError) -> ResultLost | StoreUnavailable:
        return lost(name, f"cannot be read ({error.strerror})")

    def _read_checksum(self, key: str, _: Stamp) -> int:
        with closing(self.storage.open(key)) as file:
            return checksum(file)

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())
