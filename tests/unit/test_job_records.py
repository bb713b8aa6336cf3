"""The store opens whatever is left of its records, and a child's errors name their source."""

import asyncio
import json
import os
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixserve.handlers import errors
from pixserve.handlers.core.model import Field, Kind, Signature
from pixserve.handlers.wire.inputs import describe_inputs
from pixserve.serving.jobs.local import LocalStore
from pixserve.serving.jobs.record import STATUSES
from pixserve.serving.process import Child
from tests.support import ROOT, write


def released(folder):
    with tarfile.open(ROOT / "tests/compat/v2/jobs.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "jobs", json.loads((folder / "ids.json").read_bytes())


def opened(folder):
    store = LocalStore(folder, 2**30, 10**9)
    asyncio.run(store.open())
    keys = store.database.known([path.name for path in folder.iterdir()])
    jobs = {key: store.database.find(key) for key in keys}
    tallies = store.database.tallies().values()
    assert sum(each[status] for each in tallies for status in STATUSES) == len(jobs)
    store.database.close()
    store._alone.release(force=True)
    return jobs


def files_in(folder):
    paths = (path for path in folder.glob("*/*") if path.name != "job.json")
    return {path: path.read_bytes() for path in paths}


def change_rows(folder, statement, *values):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database, database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        statement = statement.replace(" jobs", " pixserve_jobs" if version > 1 else " jobs")
        return database.execute(statement, values).fetchall()


DAMAGE = {
    "emptied": lambda folder: os.truncate(folder / "jobs.sqlite", 0),
    "removed": lambda folder: (folder / "jobs.sqlite").unlink(),
    "junk": lambda folder: (folder / "jobs.sqlite").write_bytes(b"junk" * 5000),
    "cut": lambda folder: os.truncate(folder / "jobs.sqlite", 5000),
    "no rows": lambda folder: change_rows(folder, "DELETE FROM jobs"),
    "no table": lambda folder: change_rows(folder, "DROP TABLE jobs"),
    "bad rows": lambda folder: change_rows(folder, "UPDATE jobs SET record = x'7bff'"),
    "bad files": lambda folder: [path.write_text("{") for path in folder.glob("*/job.json")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_either_copy_of_a_record_rebuilds_the_other(tmp_path, damage):
    folder, _ = released(tmp_path)
    records = {key: job.as_json().encode() for key, job in opened(folder).items()}
    files = files_in(folder)
    DAMAGE[damage](folder)
    assert {key: job.as_json().encode() for key, job in opened(folder).items()} == records
    assert dict(change_rows(folder, "SELECT id, CAST(record AS BLOB) FROM jobs")) == records
    assert files_in(folder) == files and len(records) == 5


@pytest.mark.parametrize("damage", ["emptied", "removed", "junk"])
def test_rows_are_read_from_a_log_that_has_lost_its_database(tmp_path, damage):
    folder, ids = released(tmp_path)
    DAMAGE[damage](folder)
    jobs = opened(folder)
    assert (jobs[ids["succeeded"]].key, jobs[ids["clip"]].status) == ("succeeded", "queued")


@pytest.mark.parametrize("damage", ["emptied", "junk", "bad rows"])
def test_no_file_goes_because_no_record_names_it(tmp_path, damage, caplog):
    folder, ids = released(tmp_path)
    files = files_in(folder)
    if damage != "bad rows":
        (folder / "jobs.sqlite-wal").unlink()
    DAMAGE[damage](folder)
    for _ in range(2):
        jobs = opened(folder)
        found = jobs[ids["succeeded"]]
        assert (found.status, found.reply["headers"]) == (
            "succeeded",
            {"Content-Type": "image/png"},
        )
        assert found.owner == "", "no token may see it"
        assert jobs[ids["failed"]].reply["status"] == 415
        assert jobs[ids["clip"]].error["type"] == "ResultLost" and files_in(folder) == files
    assert caplog.text.count("The records of 5 jobs") == 1


def test_credentials_leave_the_free_pages_of_a_database_without_rows(tmp_path):
    folder, _ = released(tmp_path)
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
        database.executescript("PRAGMA secure_delete = OFF; DELETE FROM jobs")
    for path in folder.glob("*/"):
        shutil.rmtree(path)
    assert b"SECRET" in (folder / "jobs.sqlite").read_bytes() and not opened(folder)
    assert not any(b"SECRET" in path.read_bytes() for path in folder.iterdir())


_VALUES = st.sampled_from([None, True, -1, 1e300, float("nan"), "x", [], [1], {}, {"a": 1}])


@given(st.sampled_from(["succeeded", "failed", "clip"]), st.data())
def test_one_bad_row_spoils_no_other_job_and_no_result(name, data):
    with tempfile.TemporaryDirectory() as scratch:
        folder, ids = released(Path(scratch))
        results = {path: body for path, body in files_in(folder).items() if path.name == "result"}
        ((text,),) = change_rows(folder, "SELECT record FROM jobs WHERE id = ?", ids[name])
        record = json.loads(text)
        record[data.draw(st.sampled_from([*record, "new"]))] = data.draw(_VALUES)
        change_rows(
            folder, "UPDATE jobs SET record = ? WHERE id = ?", json.dumps(record), ids[name]
        )
        jobs = opened(folder)
        assert len(jobs) == 5 and jobs[ids["queued"]].key == "queued"
        assert results.items() <= files_in(folder).items()


@pytest.mark.parametrize("name", [None, "FFmpeg"])
def test_a_fault_of_ours_in_a_child_blames_no_one_else(name):
    with closing(Child(False, None, name=name)) as child:
        with pytest.raises(
            errors.ServerError, match=r"pixserve itself failed.*AttributeError"
        ) as fault:
            child.create("pixserve.serving.jobs.store:Store.expiry", None)
        child.process.kill()
        with pytest.raises(errors.ServerError, match=r"^pixserve's .* ended with") as death:
            child.call("anything")
    assert "TorchServe" not in f"{fault.value} {death.value}"


def test_a_child_that_hangs_without_being_stopped_is_given_up(tmp_path, monkeypatch):
    from pixserve.serving.jobs.cutter_process import CutterProcess

    async def call(name):
        cutter = CutterProcess(stall_seconds=1)
        try:
            with pytest.raises(errors.ServerError, match="made no progress"):
                await cutter.call("", f"stuck:{name}")
        finally:
            await cutter.close()

    async def both():
        await asyncio.gather(call("sleeps"), call("spins"))

    code = "import time\ndef sleeps(_): time.sleep(999)\ndef spins(_):\n    while True: pass"
    monkeypatch.syspath_prepend(write(tmp_path / "stuck.py", code).parent)
    monkeypatch.chdir(tmp_path)
    asyncio.run(both())


def test_an_inputs_description_keeps_the_case_of_its_example():
    fields = (Field("image", Kind.PICTURE), Field("Style", Kind.PICTURE))
    text = describe_inputs(Signature(fields, fields[:1]))["Style"]["description"]
    assert text == "A picture, as in `-F Style=@picture.png`"
