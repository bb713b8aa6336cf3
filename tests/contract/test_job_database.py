"""A finished job's result outlives its row. This uses only the command line and HTTP."""

import pytest
import requests

from tests.servers import serve_command
from tests.support import eventually, photo, saved

QUICK = ["--set", "runtime=torch", "--set", "precision=fp32"]


@pytest.mark.parametrize("engine", ["torchserve", "ray"])
@pytest.mark.slow
def test_a_result_is_still_served_after_the_database_was_emptied(engine, tmp_path):
    words = ["upscale-x2", *QUICK, "--engine", engine, "--jobs-dir", tmp_path / "jobs"]
    with serve_command(*words) as server:
        url, later = f"{server.url}/predictions/upscale-x2", {"Prefer": "respond-async"}
        job = requests.post(url, saved(photo()), headers=later, timeout=60).headers["Location"]
        eventually(lambda: "finished_at" in requests.get(server.url + job, timeout=60).json())
        before = requests.get(f"{server.url}{job}/result", timeout=60)
    for path in tmp_path.glob("jobs/jobs.sqlite*"):
        path.write_bytes(b"")
    with serve_command(*words) as server:
        after = requests.get(f"{server.url}{job}/result", timeout=60)
    assert (before.status_code, after.status_code) == (200, 200)
    assert after.content == before.content
