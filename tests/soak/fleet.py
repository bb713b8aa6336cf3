"""Jobs on three servers behind HAProxy, while servers die or freeze and the database crashes."""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg

import pixserve
from pixserve.handlers.host import telemetry
from pixserve.serving.ports import reserve
from tests.balancer import HAPROXY, balancing
from tests.contract.long_work import kill_everything, paused
from tests.contract.stores import place
from tests.postgres import postgres
from tests.soak.jobs import SETTINGS, is_right, make, outcome_of
from tests.support import PIXSERVE, eventually

KINDS = {"photo": 1840, "large photo": 60, "animation": 30, "video": 20, "damaged": 50}
CLIENTS = 8
PAUSE_SECONDS = 25
"""Longer than a lease, so that the server wakes up to jobs that are no longer its own."""


def main():
    parser = argparse.ArgumentParser("scripts/soak fleet", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1, help="of the usual number of jobs")
    parser.add_argument("--faults", type=int, default=12)
    parser.add_argument("--s3", action="store_true", help="keep the files in MinIO")
    given = parser.parse_args()
    if not HAPROXY:
        return "Install HAProxy first."
    telemetry.switch_off()
    counts = Counter({kind: max(1, round(count * given.share)) for kind, count in KINDS.items()})
    draws, kinds = random.Random(given.seed), list(counts.elements())
    draws.shuffle(kinds)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = [make(kind, number, folder) for number, kind in enumerate(kinds)]
        database = stack.enter_context(postgres(flushes=True))
        url = database.new_database()
        storage = stack.enter_context(place("s3" if given.s3 else "sqlite", folder))
        words = ["serve", f"--jobs-database={url}", f"--jobs-dir={storage.options['jobs_dir']}"]
        words += [f"--set={key}={value}" for key, value in SETTINGS.items()]
        address, *ports = reserve("127.0.0.1", 0, 3)

        def start(port):
            quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
            servers[port] = subprocess.Popen([*PIXSERVE, *words, f"--port={port}"], **quiet)
            eventually(pixserve.Client(f"http://127.0.0.1:{port}").ping, 300)

        def ids(rows):
            with psycopg.connect(url) as connection:
                found = connection.execute(f"SELECT id FROM pixserve_jobs WHERE {rows}")
                return {key for (key,) in found}

        def submit(path):
            time.sleep(draws.uniform(0, 0.3))
            return client.submit(path, idempotency_key=path.name)

        servers, submitted, unfinished = {}, {}, []
        stack.callback(lambda: [each.terminate() or each.wait() for each in servers.values()])
        for port in ports:
            start(port)
        stack.enter_context(balancing(address, ports, folder))
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        client = pixserve.Client(f"http://127.0.0.1:{address}", retry_seconds=300)
        started, rounds = time.monotonic(), itertools.cycle(["kill", "pause", "database"])
        for number, fault in zip(range(given.faults), rounds, strict=False):
            submitted |= {
                path: threads.submit(submit, path) for path in files[number :: given.faults]
            }
            time.sleep(draws.uniform(1, 4))
            unfinished.append(f"{fault} {len(ids('parent IS NULL AND finished IS NULL'))}")
            server = servers[port := draws.choice(ports)]
            if fault == "kill":
                kill_everything(server.pid)
                server.wait()
                start(port)
            else:
                with paused(server.pid) if fault == "pause" else database.away():
                    time.sleep(PAUSE_SECONDS if fault == "pause" else draws.uniform(1, 8))
        outcomes = list(threads.map(lambda path: outcome_of(client, submitted[path]), files))
        seconds, stored = time.monotonic() - started, ids("parent IS NULL")
        results = Counter(key for key, name in storage.files() if name.startswith("result"))
        twice, segments = sum(results[key] > 1 for key in stored), ids("parent IS NOT NULL")
        model = pixserve.load(**SETTINGS)
        cases = zip(kinds, files, outcomes, strict=True)
        wrong = [
            (kind, made) for kind, path, made in cases if not is_right(kind, path, made, model)
        ]
    print(
        f"{len(files)} jobs in {seconds:.0f} s. Unfinished at each fault: {', '.join(unfinished)}"
    )
    print(f"Lost or wrong: {len(wrong)}. In the database: {len(stored)}. With two results: {twice}")
    print(f"Left to expire: {len(segments)} segments, {len({*results} - stored - segments)} strays")
    for kind, outcome in wrong[:20]:
        print(kind, repr(outcome)[:200])
    return bool(wrong) or len(stored) != len(files) or twice > 0


if __name__ == "__main__":
    sys.exit(main())
