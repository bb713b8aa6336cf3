"""Leases, keys, tallies and rates, in each database."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from pixserve.handlers.errors import FileError, SettingsError, StoreUnavailable
from pixserve.serving.hosting import Hosting
from pixserve.serving.jobs import database as module
from pixserve.serving.jobs.database import Database
from pixserve.serving.jobs.local import LocalStore
from pixserve.serving.jobs.record import STATUSES, JobRecord
from pixserve.serving.jobs.shared import SharedStore
from pixserve.serving.server_file import read_server_file
from tests.contract.stores import database_server
from tests.support import write

LANE = "m/small"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        database = Database.in_file(tmp_path / "jobs.sqlite")
    else:
        database = Database.at(database_server().new_database())
    with closing(database):
        database.open()
        yield database


def added(database, reserved_for=None, **fields):
    job = JobRecord("m", {}, **fields)
    assert database.add(job, reserved_for)
    return job


def claim(database, server="a", lane=LANE, running=(), takes_over=True):
    return database.claim(lane, server, running, takes_over, False)


def ended(job, status="failed"):
    return replace(job, status=status, finished=time.time())


def test_servers_that_claim_at_once_get_each_job_once_and_in_turn(database):
    jobs = [added(database).id for _ in range(60)]
    with ThreadPoolExecutor(6) as threads:
        shares = threads.map(
            lambda s: [j.id for j in iter(lambda: claim(database, s), None)], "abc"
        )
    claimed = [[jobs.index(key) for key in share] for share in shares]
    assert sorted(n for share in claimed for n in share) == list(range(60))
    assert all(share == sorted(share) for share in claimed)


def test_a_segment_is_overdue_once_its_clip_has_ended_or_gone(database):
    needed, over = added(database), added(database)
    segments = [added(database, parent=key).id for key in (needed.id, over.id, "gone")]
    assert database.save(ended(over), fenced=False)
    assert {job.id for job in database.overdue(0, [])} == {*segments[1:]}


def test_a_try_whose_job_was_taken_over_can_change_nothing(database, monkeypatch):
    added(database)
    monkeypatch.setattr(module, "LEASE_SECONDS", -1)
    stale = claim(database)
    monkeypatch.undo()
    assert not claim(database, running=[stale.id]) and not claim(database, takes_over=False)
    fresh = claim(database, "b")
    assert database.renew([stale.lease, fresh.lease], "a") == {fresh.lease}
    assert not database.save(ended(stale)) and not database.save(stale, lets_go=True)
    assert not claim(database, "c")
    assert database.save(ended(fresh, "succeeded"))
    assert not database.save(fresh) and not database.save(ended(fresh, "cancelled"), fenced=False)
    assert database.find(fresh.id).status == "succeeded"


def test_a_lease_that_ran_out_can_be_renewed_until_someone_takes_it(database, monkeypatch):
    added(database)
    monkeypatch.setattr(module, "LEASE_SECONDS", -1)
    job, _ = claim(database), added(database, reserved_for="a")
    monkeypatch.undo()
    assert database.renew([job.lease], "a") == {job.lease} and not claim(database, "b")
    assert claim(database, "a")


def test_a_segment_is_left_to_the_other_servers_at_first(database):
    added(database, parent="clip", is_durable=False)
    assert not claim(database, lane="m/segment", running=["clip"])
    assert claim(database, "b", lane="m/segment")


def test_a_key_makes_one_job_for_each_token(database):
    jobs = [JobRecord("m", {}, key="k\0'", owner=owner) for owner in ["x", "y", None] * 4]
    with ThreadPoolExecutor(6) as threads:
        won = [job for job, ok in zip(jobs, threads.map(database.add, jobs, [None] * 12)) if ok]  # noqa: B905
    assert len(won) == 3
    assert {database.with_the_key_of(job).id for job in jobs} == {job.id for job in won}


def test_the_tallies_follow_any_series_of_changes(database):
    draws, jobs = Random(0), {}
    for _ in range(200):
        job = draws.choice([*jobs.values(), *[None] * 3])
        if not job:
            job = added(
                database, request_bytes=draws.choice([1, 2**20]), size=draws.randrange(2**34)
            )
            jobs[job.id] = job
        elif draws.random() < 0.2:
            assert database.remove(jobs.pop(job.id).id)
        elif not job.finished:
            job = replace(job, size=draws.randrange(2**18), status=draws.choice(STATUSES))
            jobs[job.id] = job = job if job.status in STATUSES[:2] else ended(job, job.status)
            assert database.save(job)
    due = Counter((job.lane, job.status) for job in jobs.values())
    for job in jobs.values():
        due[job.lane, "bytes"] += job.counts_for
    tallies = database.tallies()
    found = {(lane, name): tallies[lane][name] for lane in tallies for name in (*STATUSES, "bytes")}
    assert Counter(found) == due


@pytest.mark.parametrize("most", [1, 7, 60])
def test_a_rate_lets_exactly_its_number_pass_at_once(database, most):
    with ThreadPoolExecutor(6) as threads:
        waits = list(threads.map(lambda _: database.charge("t", 86400 / most, 86400), range(70)))
    assert waits.count(0) == most and max(waits) == pytest.approx(86400 / most, abs=60)


def test_servers_may_make_the_tables_at_once():
    url = database_server().new_database()
    databases = [Database.at(url) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(Database.open, databases))) == 1
    for each in databases:
        each.close()


def test_an_error_names_neither_the_password_nor_the_host():
    url = database_server().url("absent")
    with pytest.raises(StoreUnavailable, match='"absent" does not exist') as error:
        Database.at(url).open()
    assert "pass-of" not in str(error.value) and "127.0.0.1" not in str(error.value)


@pytest.mark.parametrize(
    ("folder", "url", "words"),
    [
        (None, "postgresql://u:SECRET@h/d", "Add `--jobs-dir`"),
        ("s3://bucket/jobs", None, "need a database"),
        ("gs://bucket/jobs", "postgresql://u:SECRET@h/d", "s3://BUCKET"),
        ("jobs", "mysql://u:SECRET@h/d", "must be like postgresql"),
        ("jobs", "host=h password=SECRET", "must be like postgresql"),
        ("jobs", "postgresql://u:a@SECRET@h/d", "%40"),
        ("jobs", "postgresql://u:SECRET@h:port/d", "cannot be read"),
    ],
)
def test_a_wrong_flag_is_refused_without_its_password(folder, url, words):
    with pytest.raises(SettingsError, match=words) as error:
        Database.at(Hosting().keeping_jobs(folder, 1, 1, url).jobs_database)
    assert "SECRET" not in str(error.value)


def test_a_server_file_takes_a_database_and_a_bucket(tmp_path):
    text = "jobs-database: postgres://u:SECRET@h/d\njobs_dir: s3://bucket/jobs\n"
    options = read_server_file(write(tmp_path / "server.yaml", text))
    assert options == {"jobs_database": "postgres://u:SECRET@h/d", "jobs_dir": "s3://bucket/jobs"}
    for bad in (text.replace("postgres:", "[postgres:"), text.replace("postgres:", "pg:")):
        with pytest.raises(SettingsError) as error:
            read_server_file(write(tmp_path / "server.yaml", bad))
        assert "SECRET" not in str(error.value)


def shared(url, folder):
    store = SharedStore(url, folder, folder.with_name("scratch"), 2**30, 60)
    with closing(store.database):
        asyncio.run(store.open(patiently=True))
    return store


def test_a_database_and_a_folder_serve_only_each_other(tmp_path):
    url, another = (database_server().new_database() for _ in range(2))
    shared(url, folder := tmp_path / "jobs")
    with pytest.raises(FileError, match="the same `--jobs-dir`"):
        shared(url, tmp_path / "not shared")
    with pytest.raises(FileError, match="belong to another database"):
        shared(another, folder)
    with pytest.raises(FileError, match="belong to a database"):
        asyncio.run(LocalStore(folder, 2**30, 60).open())


def test_only_files_that_twice_had_no_row_are_removed(tmp_path):
    store = shared(database_server().new_database(), folder := tmp_path / "jobs")
    kept, late, stray = added(store.database), JobRecord("m", {}), JobRecord("m", {})
    for name in (kept.id, late.id, stray.id, "notes"):
        (folder / name).mkdir()
    suspects = asyncio.run(store.remove_strays(()))
    store.database.add(late, None)
    asyncio.run(store.remove_strays(suspects))
    store.database.close()
    assert {path.name for path in folder.iterdir()} == {kept.id, late.id, "notes", "jobs.database"}


def test_a_stale_try_that_ends_before_or_after_the_new_one_leaves_no_result(tmp_path, monkeypatch):
    async def end(job, body):
        store.path(job).mkdir()
        await store.append(job, body, 0)
        return await store.finish(job, status="succeeded", files=await store.keep(job, "result"))

    async def race():
        assert not (await end(early, b"early")).finished
        await end(fresh, b"fresh")
        with await store.open_result(await end(late, b"late")) as file:
            return file.read()

    store = shared(database_server().new_database(), tmp_path / "jobs")
    job = added(store.database)
    monkeypatch.setattr(module, "LEASE_SECONDS", -1)
    early, late, fresh = (claim(store.database) for _ in range(3))
    assert asyncio.run(race()) == b"fresh" and len(store.storage.names(job.id)) == 1
    store.database.close()
