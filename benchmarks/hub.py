"""Requests a second of Hub models, against their own pipelines behind LitServe.

scripts/bench hub [OWNER/REPO ...]

Both sides run in a venv with timm and torchvision. Each has one worker on all cores, which is
pixserve's default, and also a worker for each core. LitServe's better figure counts.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks import harness
from pixserve.archiver import remote
from pixserve.handlers.host import machine
from tests.hub import published

SIZES = (640, 480), (4032, 3024)
CLIENTS = 4
CORES = len(os.sched_getaffinity(0))


def compare(repo):
    task, folder = published.MODELS[repo][0], remote.fetch(f"hf://{repo}")
    requests = CLIENTS * (1 if task == "object-detection" else 6)

    def peer(workers, port):
        return ["-m", "benchmarks.hub_peer", task, folder, workers, port]

    with ExitStack() as servers:
        urls = {}
        for workers in {1, CORES}:
            flags = [f"--workers={workers}"]
            ours = harness.served(folder, "torchserve", runtime="auto", flags=flags)
            urls["ours", workers] = servers.enter_context(ours).url
            theirs = harness.litserve(partial(peer, workers))
            urls["theirs", workers] = servers.enter_context(theirs).url
        for size in SIZES:
            form = {"image": ("photo.jpg", harness.photo_file(*size, "JPEG"))}
            sides = {
                name: partial(harness.turn, url, CLIENTS, requests, fields=form)
                for name, url in urls.items()
            }
            harness.interleaved(sides, 1)
            spent = harness.interleaved(sides, 5)
            theirs = min(spent["theirs", 1], spent["theirs", CORES])
            leads = (f"{theirs / spent['ours', workers]:.2f}×" for workers in (1, CORES))
            rates = " | ".join([f"{CLIENTS / theirs:.1f}", *leads])
            print(f"| {repo} | {size[0]}×{size[1]} | {rates} |", flush=True)


def main():
    if "PIXSERVE_IN_HUB_VENV" not in os.environ:
        environment = os.environ | published.ENVIRONMENT | {"PIXSERVE_IN_HUB_VENV": "1"}
        command = [published.python(), "-m", "benchmarks.hub", *sys.argv[1:]]
        sys.exit(subprocess.call(command, cwd=harness.ROOT, env=environment))
    print(f"{CORES} cores of {machine.cpu_name()}, {CLIENTS} clients")
    print("| Model | JPEG | LitServe | One worker | One for each core |\n|---|---|---|---|---|")
    for repo in sys.argv[1:] or published.MODELS:
        compare(repo)


if __name__ == "__main__":
    main()
