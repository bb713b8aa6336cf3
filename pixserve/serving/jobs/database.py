"""The jobs' rows, in SQLite or in PostgreSQL. Every method blocks.

Once it is open, each change is one statement that commits by itself and says what it expects to
find. So a server that is paused holds no lock, and a change that arrives late or twice does no
harm. Leases follow the database's clock.
"""

from __future__ import annotations

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection, Engine, Executable, exc, select
from sqlalchemy.dialects import postgresql, sqlite

from ...handlers.errors import SettingsError, StoreUnavailable, install_hint
from . import schema
from .failures import cannot_write
from .record import JobRecord, load
from .schema import FORMAT_VERSION, about, jobs, rates, servers, tallies

LEASE_SECONDS = 15
CONNECTIONS = 6

_RENEWED_EVERY_SECONDS = 3
_OFFERED_SECONDS = 2
"""How long a segment is left to other servers, before the one that cut it runs it."""
_BATCH = 500
_NOW = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
    "postgresql": "date_part('epoch', now())",
}
_CONNECTING = {"connect_timeout": "5", "tcp_user_timeout": "10000", "application_name": "pixserve"}
_SPARE_BYTES = 2**18

_job, _is_unfinished = jobs.c, jobs.c.finished.is_(None)


class Database:
    def __init__(self, engine: Engine) -> None:
        self._engine, dialect = engine, engine.dialect.name
        self._is_sqlite = dialect == "sqlite"
        self._insert: Any = sqlite.insert if self._is_sqlite else postgresql.insert
        self._now = sql.literal_column(_NOW[dialect], sql.Double)

    @classmethod
    def in_file(cls, path: Path) -> Database:
        def connect() -> sqlite3.Connection:
            path.touch(0o600)
            connection = sqlite3.connect(path, check_same_thread=False)
            # The journal keeps its room on the disk. Each job's own file outlives a power cut.
            connection.executescript(
                "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON"
            )
            return connection

        pool = {"poolclass": sql.QueuePool, "pool_size": 1, "max_overflow": 0}
        return cls(_engine("sqlite://", creator=connect, **pool))

    @classmethod
    def at(cls, url: str) -> Database:
        try:
            parsed = sql.make_url(url).set(drivername="postgresql+psycopg")
            parsed = parsed.set(query={**_CONNECTING, **parsed.query})
            return cls(_engine(parsed, pool_size=CONNECTIONS, pool_pre_ping=True))
        except ImportError:
            hint = install_hint("postgres", "'psycopg[binary]'")
            raise SettingsError(f"`--jobs-database` needs psycopg. {hint}") from None
        except (ValueError, exc.ArgumentError):
            raise SettingsError(
                "`--jobs-database` cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/NAME."
            ) from None

    def open(self) -> tuple[str, str | None]:
        """Makes the tables if there are none. Returns the database's id and its marker."""
        with self._connected(in_one_go=True) as connection:
            if not self._is_sqlite:  # servers may start at once
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 10000")
                connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('pixserve'))")
            if not sql.inspect(connection).has_table(about.name):
                schema.create(connection)
                connection.execute(
                    about.insert().values(version=FORMAT_VERSION, id=secrets.token_hex(8))
                )
                if self._is_sqlite:
                    connection.exec_driver_sql("CREATE TABLE spare (room BLOB)")
                    connection.exec_driver_sql(f"PRAGMA user_version = {FORMAT_VERSION}")
            version, key, marker = connection.execute(select(about)).one()
        if version != FORMAT_VERSION:
            raise SettingsError(
                f"The jobs in the database are in format {version}, and this pixserve reads format "
                f"{FORMAT_VERSION}. Upgrade pixserve, or give another `--jobs-database`."
            )
        return key, marker

    def close(self) -> None:
        self._engine.dispose()

    def choose_marker(self, marker: str) -> str:
        """The first server to ask decides."""
        self._change(about.update().where(about.c.marker.is_(None)).values(marker=marker))
        return self._rows(select(about.c.marker))[0][0]

    def take_in(self, found: Sequence[JobRecord], in_place_of: Sequence[str] = ()) -> None:
        """Adds the jobs of a folder, apart from those that it has."""
        for start in range(0, max(len(found), len(in_place_of)), _BATCH):
            with self._connected(in_one_go=True) as connection:
                if unwanted := in_place_of[start : start + _BATCH]:
                    connection.execute(jobs.delete().where(_job.id.in_(unwanted)))
                if rows := [
                    _row(job) | {"lease_until": 0} for job in found[start : start + _BATCH]
                ]:
                    connection.execute(self._insert(jobs).on_conflict_do_nothing(), rows)

    def start_alone(self) -> None:
        """For a server that has the database to itself, so that no lease can be alive."""
        with self._connected(in_one_go=True) as connection:
            connection.execute(jobs.update().where(_is_unfinished).values(lease=None))
            schema.recount(connection)

    def keep_room(self) -> None:
        """Leaves SQLite free pages and a long journal, with which rows change on a full disk."""
        with self._connected() as connection:
            if connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < 16:
                connection.exec_driver_sql(f"INSERT INTO spare VALUES (zeroblob({_SPARE_BYTES}))")
                connection.exec_driver_sql("DELETE FROM spare")

    def find(self, key: str) -> JobRecord | None:
        return next(iter(self._jobs(_job.id == key)), None)

    def with_the_key_of(self, job: JobRecord) -> JobRecord | None:
        return next(iter(self._jobs(_job.key == _key(job))), None) if job.key else None

    def segments_of(self, job: JobRecord) -> list[JobRecord]:
        return self._jobs(_job.parent == job.id)

    def overdue(self, before: float, stranded_lanes: Collection[str]) -> list[JobRecord]:
        """Some that ended or were stranded before this time, and segments that no clip needs."""
        ended = [_job.finished < before]
        stranded = [_is_unfinished, _job.lane.in_(stranded_lanes), _job.created < before]
        clip = jobs.alias().c
        is_needed = sql.exists().where(clip.id == _job.parent, clip.finished.is_(None))
        orphaned = [_job.parent.is_not(None), ~is_needed]
        kinds = ended, stranded, orphaned
        return [job for kind in kinds for job in self._jobs(*kind, most=_BATCH)]

    def known(self, keys: Sequence[str], unfinished_only: bool = False) -> set[str]:
        query = select(_job.id).where(*[_is_unfinished] * unfinished_only)
        batches = (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH))
        return {key for each in batches for (key,) in self._rows(query.where(_job.id.in_(each)))}

    def tallies(self) -> dict[str, dict[str, int]]:
        """For each lane, the number of jobs with each status, and their `bytes`."""
        return {row.lane: row._asdict() for row in self._rows(select(tallies))}

    def add(self, job: JobRecord, reserved_for: str | None) -> bool:
        """False if another job has its idempotency key."""
        until = self._now + LEASE_SECONDS * bool(reserved_for)
        added = self._insert(jobs).values(**_row(job), lease=reserved_for, lease_until=until)
        return self._change(added.on_conflict_do_nothing())

    def claim(
        self, lane: str, server: str, running: Collection[str], takes_over: bool, is_leaving: bool
    ) -> JobRecord | None:
        """Gives the lane's oldest free job a new lease, which ends any earlier one.

        A server that is leaving takes only the videos whose callers wait for it.
        """
        lease, now = secrets.token_hex(8), self._now
        is_free = [_job.lease.is_(None), _job.lease == server]
        is_free += [_job.lease_until < now] * takes_over
        is_not_offered = [
            _job.parent.is_(None),
            _job.parent.not_in(running),
            _job.lease_until < now - _OFFERED_SECONDS,
        ]
        oldest = (
            select(_job.id)
            .where(_job.lane == lane, _is_unfinished, _job.id.not_in(running))
            .where(sql.or_(*is_free), sql.or_(*is_not_offered))
            .where(*[~_job.is_durable, _job.lease == server] * is_leaving)
            .order_by(_job.created)
            .limit(1)
            .with_for_update(skip_locked=True)
            .correlate(None)
        )
        claim = jobs.update().where(_job.id == oldest.scalar_subquery())
        if not self._change(claim.values(lease=lease, lease_until=now + LEASE_SECONDS)):
            return None
        return next(iter(self._jobs(_job.lease == lease)), None)

    def renew(self, leases: Collection[str], server: str) -> set[str]:
        """Extends these and the server's reservations. Returns those of them that still hold."""
        until = self._now + LEASE_SECONDS
        is_due = _is_unfinished, _job.lease_until < until - _RENEWED_EVERY_SECONDS
        ours = jobs.update().where(_job.lease.in_([*leases, server]), *is_due)
        self._change(ours.values(lease_until=until))
        held = select(_job.lease).where(_job.lease.in_(leases), _is_unfinished)
        return {lease for (lease,) in self._rows(held)}

    def save(self, job: JobRecord, fenced: bool = True, lets_go: bool = False) -> bool:
        """False if the job has ended or, with `fenced`, if its lease is no longer this one."""
        row = {k: v for k, v in _row(job).items() if k in {"record", "status", "bytes", "finished"}}
        row |= {"lease": None} if lets_go else {}
        change = jobs.update().where(_job.id == job.id, _is_unfinished)
        return self._change(change.where(*[_job.lease == job.lease] * fenced).values(row))

    def remove(self, key: str) -> bool:
        return self._change(jobs.delete().where(_job.id == key))

    def announce(self, server: str, workers: dict[str, int] | None) -> list[dict[str, int]]:
        """Says how many workers a server has for each model. Returns what the others say."""
        now = self._now
        own = {"workers": workers or {}, "until": now + LEASE_SECONDS * (workers is not None)}
        said = self._insert(servers).values(id=server, **own)
        self._change(said.on_conflict_do_update(index_elements=["id"], set_=own))
        self._change(servers.delete().where(servers.c.until < now))
        others = select(servers.c.workers).where(servers.c.id != server)
        return [each for (each,) in self._rows(others)]

    def charge(self, name: str, interval: float, period: float) -> float:
        """Counts a request against a rate. Returns the seconds to wait, or 0 if it may pass."""
        now, before = self._now, rates.c.paid_until
        after = sql.case((before > now, before), else_=now) + interval
        first = self._insert(rates).values(name=name, paid_until=now + interval)
        fits = after - now < period + interval / 100  # the sum of the intervals is rounded
        if self._change(
            first.on_conflict_do_update(
                index_elements=["name"], set_={"paid_until": after}, where=fits
            )
        ):
            return 0
        wait = self._rows(select(after - now - period).where(rates.c.name == name))[0][0]
        return max(wait, 0.001)

    def _jobs(self, *conditions: Any, most: int | None = None) -> list[JobRecord]:
        query = select(_job.record, _job.lease).where(*conditions).limit(most)
        return [load(record, lease) for record, lease in self._rows(query)]

    def _rows(self, query: Executable) -> Sequence[Any]:
        with self._connected() as connection:
            return connection.execute(query).all()

    def _change(self, statement: Executable) -> bool:
        with self._connected() as connection:
            return connection.execute(statement).rowcount > 0

    @contextmanager
    def _connected(self, in_one_go: bool = False) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                if in_one_go:
                    connection.exec_driver_sql("BEGIN")
                yield connection
                if in_one_go:
                    connection.exec_driver_sql("COMMIT")
        except exc.DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
                raise cannot_write(OSError(0, "No space left on device")) from None
            # Any caller may see this, so the part that names the host is left out.
            cause = " ".join(str(error.orig).partition("\n")[0].rpartition("failed: ")[2].split())
            raise StoreUnavailable(
                f"The jobs' database cannot be used: {cause.rstrip('.')}. Try again shortly."
            ) from error.orig


def _engine(url: str | sql.URL, **options: Any) -> Engine:
    rowcounts = {"preserve_rowcount": True}  # of an INSERT too
    return sql.create_engine(
        url, isolation_level="AUTOCOMMIT", execution_options=rowcounts, **options
    )


def _row(job: JobRecord) -> dict[str, Any]:
    names = ("id", "lane", "status", "parent", "is_durable", "created", "finished")
    found = {name: getattr(job, name) for name in names}
    return found | {"record": job.as_json(), "bytes": job.counts_for, "key": _key(job)}


def _key(job: JobRecord) -> str | None:
    """Each token has idempotency keys of its own."""
    return job.key and hashlib.sha256(json.dumps([job.owner, job.key]).encode()).hexdigest()
