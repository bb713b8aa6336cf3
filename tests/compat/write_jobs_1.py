"""Wrote jobs-1.tar.xz, a jobs folder as commit b6dcd03 leaves it, and is kept to show how.

Copy this file into a clone of that commit, and run `python -m tests.compat.write_jobs_1` there.
"""

import io
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import requests

import pixserve
from tests.clips.media import video
from tests.contract.gates import archive
from tests.contract.long_work import HELD, Holding, marked
from tests.support import ROOT, eventually, saved

SECRETS = {
    "Cookie": "session=SECRET-1",
    "Authorization": "Basic SECRET-2",
    "Proxy-Authorization": "Basic SECRET-3",
    "X-Tenant": "SECRET-4",
}


def write(folder):
    model, ids = Holding(folder), {}
    own = model.settings | {"segment_frames": 2}
    packed = archive(folder / "same.mar", model.weights, own, model_file=model.code)
    frames = [marked(HELD if number == 4 else number + 1, 16, 16, number) for number in range(6)]
    clip = video(folder / "in.mkv", frames, "ffv1", pixels="bgr0").read_bytes()
    with pixserve.serve(packed, port=0, jobs_dir=folder / "jobs") as server:

        def submit(name, body, query="", ends=True):
            headers = SECRETS | {"Prefer": "respond-async", "Idempotency-Key": name}
            url = f"{server.prediction_url()}?token=SECRET-5&ticket=SECRET-6{query}"
            ids[name] = requests.post(url, body, headers=headers).json()["id"]
            job = f"{server.url}/jobs/{ids[name]}"
            eventually(lambda: not ends or "finished_at" in requests.get(job).json())
            return job

        submit("succeeded", saved(marked(1, 16, 16)))
        submit("failed", b"no image")
        requests.delete(submit("deleted", saved(marked(2, 16, 16))))
        submit("clip", clip, "&format=apng", ends=False)
        model.held()
        large = saved(np.zeros((1100, 1100, 3), np.uint8))
        requests.delete(submit("cancelled", large, ends=False))
        submit("queued", large, "&output_width=20", ends=False)
    return ids


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
    assert commit.startswith("b6dcd03")
    with (
        tempfile.TemporaryDirectory() as name,
        tarfile.open(ROOT / "tests/compat/jobs-1.tar.xz", "w:xz") as tar,
    ):
        ids = json.dumps(write(Path(name))).encode()
        tar.add(Path(name, "jobs"), "jobs")
        (entry := tarfile.TarInfo("ids.json")).size = len(ids)
        tar.addfile(entry, io.BytesIO(ids))
