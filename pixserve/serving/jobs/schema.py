"""The tables, which are the same in SQLite and in PostgreSQL."""

from __future__ import annotations

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

from .record import STATUSES

FORMAT_VERSION = 2

tables = MetaData()


def _index(name: str, *columns: str, where: str) -> Index:
    only = text(where)
    return Index(f"pixserve_jobs_{name}", *columns, sqlite_where=only, postgresql_where=only)


jobs = Table(
    "pixserve_jobs",
    tables,
    Column("id", Text, primary_key=True),
    Column("record", Text, nullable=False),
    # These repeat parts of the record, so that they can be searched and counted.
    Column("lane", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("key", Text, unique=True),
    Column("parent", Text),
    Column("is_durable", Boolean, nullable=False),
    Column("created", Double, nullable=False),
    Column("finished", Double),
    # The try that runs the job, or the server that it is reserved for.
    Column("lease", Text),
    Column("lease_until", Double, nullable=False),
    _index("in_turn", "lane", "created", where="finished IS NULL"),
    _index("by_end", "finished", where="finished IS NOT NULL"),
    _index("by_lease", "lease", where="lease IS NOT NULL"),
    _index("by_parent", "parent", where="parent IS NOT NULL"),
)
# Triggers keep these sums. A job never changes its lane, so a change locks one row of each table.
tallies = Table(
    "pixserve_tallies",
    tables,
    Column("lane", Text, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in (*STATUSES, "bytes")),
)
servers = Table(
    "pixserve_servers",
    tables,
    Column("id", Text, primary_key=True),
    Column("workers", JSON, nullable=False),
    Column("until", Double, nullable=False),
)
rates = Table(
    "pixserve_rates",
    tables,
    Column("name", Text, primary_key=True),
    Column("paid_until", Double, nullable=False),
)
about = Table(
    "pixserve_about",
    tables,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("marker", Text),
)

_SUMS = {name: f"CAST({{row}}.status = '{name}' AS INTEGER)" for name in STATUSES}
_SUMS["bytes"] = "{row}.bytes"
_INTO = f"INSERT INTO {tallies.name} (lane, {', '.join(_SUMS)})"


def create(connection: Connection) -> None:
    tables.create_all(connection)
    added = ", ".join(f"{name} = {tallies.name}.{name} + excluded.{name}" for name in _SUMS)
    for event, signs in {
        "INSERT": {"NEW": "+"},
        "DELETE": {"OLD": "-"},
        "UPDATE OF status, bytes": {"NEW": "+", "OLD": "-"},
    }.items():
        changes = (
            " ".join(f"{sign} {each.format(row=row)}" for row, sign in signs.items())
            for each in _SUMS.values()
        )
        body = (
            f"{_INTO} VALUES ({next(iter(signs))}.lane, {', '.join(changes)}) "
            f"ON CONFLICT (lane) DO UPDATE SET {added};"
        )
        name, action = f"pixserve_tally_{event[:6].lower()}", f"BEGIN {body} END"
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(
                f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
                f"AS $$ BEGIN {body} RETURN NULL; END $$"
            )
            action = f"EXECUTE FUNCTION {name}()"
        connection.exec_driver_sql(
            f"CREATE TRIGGER {name} AFTER {event} ON {jobs.name} FOR EACH ROW {action}"
        )


def recount(connection: Connection) -> None:
    sums = ", ".join(f"SUM({each.format(row=jobs.name)})" for each in _SUMS.values())
    connection.execute(tallies.delete())
    connection.exec_driver_sql(f"{_INTO} SELECT lane, {sums} FROM {jobs.name} GROUP BY lane")
