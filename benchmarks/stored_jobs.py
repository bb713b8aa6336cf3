"""Submitting and polling a job with 100,000 stored ones, against an empty store.

scripts/bench stored_jobs [COUNT]
"""

import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import urllib3

from benchmarks.harness import interleaved, photo_file, seconds
from pixserve.handlers.host.machine import cpu_name, usable_cores
from pixserve.serving.jobs.database import Database
from pixserve.serving.jobs.record import RECORD, JobRecord, Stamp
from tests.contract.stores import place
from tests.servers import serve_command

_REQUESTS = 40


def fill(jobs, count):
    """Finished jobs, with their files."""
    ended = {
        "status": "succeeded",
        "finished": time.time(),
        "reply": {"status": 200, "headers": {}},
    }
    records = [
        JobRecord("upscale-x2", {}, key=str(number), files={"result": Stamp(0)}, **ended)
        for number in range(count)
    ]
    for job in records:
        (jobs.folder / job.id).mkdir(parents=True)
        (jobs.folder / job.id / "result").touch()
        (jobs.folder / job.id / RECORD).write_text(job.as_json())
    if url := jobs.options.get("jobs_database"):
        (database := Database.at(url)).open()
        database.take_in(records)


def main():
    count, body, pool = (
        int(sys.argv[1:][0]) if sys.argv[1:] else 100_000,
        photo_file(32, 32),
        urllib3.PoolManager(),
    )

    def submit(server):
        headers = {"Prefer": "respond-async", "Idempotency-Key": os.urandom(8).hex()}
        reply = pool.request("POST", f"{server.url}/invocations", body, headers=headers)
        server.job = server.url + reply.headers["Location"]

    def poll(server):
        assert pool.request("GET", server.job).status == 200

    def each(action, server):
        return seconds(lambda: [action(server) for _ in range(_REQUESTS)]) / _REQUESTS

    print(f"{usable_cores()} cores of {cpu_name()}; {count:,} stored jobs")
    for kind in "sqlite", "postgres":
        with ExitStack() as stack:
            servers = {}
            for stored in 0, count:
                folder = Path(stack.enter_context(TemporaryDirectory()))
                fill(jobs := stack.enter_context(place(kind, folder)), stored)
                began, log = time.perf_counter(), f"--log-file={folder}/log"
                servers[stored] = stack.enter_context(serve_command(*jobs.flags, log))
                print(f"{kind}: starts in {time.perf_counter() - began:.1f} s with {stored:,}")
            for action in submit, poll:
                spent = interleaved({n: partial(each, action, s) for n, s in servers.items()}, 7)
                times = " and ".join(f"{1000 * time:.2f} ms" for time in spent.values())
                print(f"{kind}: {action.__name__} {times}, {spent[count] / spent[0]:.2f}×")


if __name__ == "__main__":
    main()
