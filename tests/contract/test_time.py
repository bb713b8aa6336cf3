"""Models that see time, over HTTP and as jobs."""

import pytest
import requests

import pixserve
from tests.clips.loops import FIRST, chain, lossless, run, seeded, worst
from tests.clips.media import shown
from tests.contract.gates import QUICK
from tests.servers import ENGINES
from tests.support import decibels, quickly, saved


@pytest.mark.parametrize("engine", ENGINES)
def test_a_served_clip_has_the_frames_of_a_local_one(engine, tmp_path):
    between = seeded(tmp_path, "Rife")[1] | {"task": "interpolate"}
    steps = chain(tmp_path, seeded(tmp_path, "Rvm")[1] | {"output": 0}, between)
    clip, local = lossless(tmp_path), quickly(steps)
    archive = pixserve.build(steps, tmp_path / "chain.mar", **QUICK, segment_frames=4)
    with pixserve.serve(archive, engine=engine, port=0, jobs_dir=tmp_path / "jobs") as server:
        client, url = pixserve.Client(server.url), f"{server.url}/predictions/chain"
        job = client.submit(clip, format="apng", fps=40)
        reply = requests.post(f"{url}?format=apng", clip.read_bytes(), timeout=120)
        assert reply.ok, reply.text
        client.result(job, tmp_path / "job.png")
        for made, options in (reply.content, {}), (tmp_path / "job.png", {"fps": 40}):
            frames = (each[..., :3] for each in shown(made).pixels)
            assert worst(frames, run(local, clip, **options)[0]) > 60
        assert reply.headers["X-Pixserve-Cuts"] == "1"
        files = {"image": saved(FIRST[0]), "img1": saved(FIRST[1])}
        still = requests.post(url, files=files, timeout=60)
        assert decibels(still.content, local(FIRST[0], img1=FIRST[1])) > 60
        refusal = requests.post(f"{url}?fps=30x", clip.read_bytes(), timeout=60)
        assert refusal.status_code == 400 and "limit of 480" in refusal.text
