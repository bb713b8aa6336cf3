"""Jobs lose nothing and leak nothing, whatever happens to their disk or to FFmpeg's process."""

import base64
import io
import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import pixserve
from pixserve.handlers import errors
from pixserve.serving.ports import reserve
from tests.clips.media import played, shown, video
from tests.contract import released_jobs
from tests.contract.gates import archive
from tests.contract.long_work import HELD, Holding, kill_everything, marked
from tests.contract.small_disk import NotPermitted, SmallDisk
from tests.servers import ENGINES, is_alive, ping, serve_command
from tests.support import PIXSERVE, eventually, files_below, noise, pixels_of, saved, write

FOREVER = 10**9
SECRETS = {
    "Cookie": "session=SECRET",
    "Authorization": "Basic SECRET",
    "Proxy-Authorization": "Basic SECRET",
    "X-Api-Key": "SECRET",
    "X-Tenant": "SECRET",
    "Referer": "https://example.org/?invite=SECRET",
    "X-Amzn-SageMaker-Custom-Attributes": "user=SECRET,output_height=8",
}
SCRIPT = """
    import pathlib, time

    def model_fn(folder):
        return None

    def transform_fn(model, body, content_type, accept, context):
        while not pathlib.Path(body.decode()).exists():
            time.sleep(0.02)
        has_key = context.get_request_header(0, "X-Shop-Key") is not None
        return f"{context.get_request_header(0, 'X-Style')} {has_key}", "text/plain"
"""


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def model(tmp_path):
    model = Holding(tmp_path)
    own = model.settings | {"segment_frames": 2}
    model.archive = archive(tmp_path / "same.mar", model.weights, own, model_file=model.code)
    return model


def submit(server, body, path="same", headers=()):
    headers = {"Prefer": "respond-async", **dict(headers)}
    reply = requests.post(f"{server.url}/predictions/{path}", body, headers=headers, timeout=60)
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def ask(server, job, method="GET"):
    return requests.request(method, f"{server.url}/jobs/{job}", timeout=60)


def result(server, job):
    eventually(lambda: "finished_at" in ask(server, job).json())
    return ask(server, f"{job}/result")


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in files_below(folder))


def rows_without_a_log(folder):
    copy = shutil.copy(folder / "jobs.sqlite", folder.parent / "copy.sqlite")
    with closing(sqlite3.connect(copy)) as database:
        return {key for (key,) in database.execute("SELECT id FROM pixserve_jobs")}


def held_clip(folder, side=16):
    frames = [
        marked(HELD if number == 4 else number + 1, side, side, number) for number in range(8)
    ]
    return frames, video(folder / "in.mkv", frames, "ffv1", pixels="bgr0", sound="aac").read_bytes()


def colours(reply):
    return [frame[..., :3] for frame in shown(reply.content).pixels]


def test_a_folder_of_format_1_opens_whole_and_loses_its_credentials(model, engine, tmp_path):
    ids, folder = released_jobs.unpack(tmp_path), tmp_path / "jobs"
    assert b"SECRET" in all_bytes(folder)
    model.open()
    with pixserve.serve(
        model.archive, engine=engine, port=0, jobs_dir=folder, jobs_keep_seconds=FOREVER
    ) as server:
        assert ask(server, ids.pop("deleted")).status_code == 404
        released_jobs.check({name: result(server, job) for name, job in ids.items()})
        path, key = "same?token=SECRET-5&ticket=SECRET-6", {"Idempotency-Key": "succeeded"}
        assert submit(server, saved(marked(1, 16, 16)), path, key) == ids["succeeded"]
        assert b"SECRET" not in all_bytes(folder)
    assert rows_without_a_log(folder) == set(ids.values())


@pytest.mark.slow
def test_a_record_holds_what_the_job_needs_and_outlives_its_database(
    model, engine, tmp_path, monkeypatch
):
    script = archive(tmp_path / "shop.mar", script=write(tmp_path / "shop.py", SCRIPT))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (port,), gate = reserve("127.0.0.1", 0, 0), tmp_path / "gate"
    folder, pictures = tmp_path / f"pixserve/jobs/{port}", [noise(30, 30, n) for n in range(5)]
    with pixserve.serve([model.archive, script], engine=engine, port=port) as server:
        done = [submit(server, saved(each), headers={"Cookie": "SECRET"}) for each in pictures]
        assert all(result(server, job).ok for job in done)
        styled, keyed = SECRETS | {"X-Style": "ink"}, {"X-Style": "oil", "X-Shop-Key": "SECRET"}
        assert result(server, submit(server, str(tmp_path), "shop", keyed)).text == "oil True"
        scripted = [submit(server, str(gate), "shop", headers) for headers in (styled, keyed)]
        path = "same?access_token=SECRET&ticket=SECRET&output_width=12"
        held, spoilt = (submit(server, saved(marked(HELD)), path, SECRETS) for _ in range(2))
        assert b"SECRET" not in all_bytes(folder)
    assert rows_without_a_log(folder) > {*done, *scripted, held, spoilt}

    (folder / "jobs.sqlite").write_bytes(b"junk" * 5000)
    whole, cut, missing, changed, emptied = done
    original = (folder / cut / "result").read_bytes()
    os.truncate(folder / cut / "result", len(original) // 2)
    os.truncate(folder / spoilt / "request", 100)
    (folder / missing / "result").unlink()
    (folder / changed / "result").write_bytes(bytes((folder / changed / "result").stat().st_size))
    model.open()
    gate.touch()
    with pixserve.serve([model.archive, script], engine=engine, port=port) as server:
        assert ping(server).ok and result(server, submit(server, saved(pictures[0]))).ok
        assert np.array_equal(pixels_of(result(server, whole).content), pictures[0])
        resized = result(server, held)
        assert pixels_of(resized.content).shape == (8, 12, 3)
        assert resized.headers["X-Pixserve-Ignored"].startswith("access_token, ticket")
        assert result(server, scripted[0]).text == "ink False"
        assert "X-Shop-Key" in result(server, scripted[1]).json()["message"]
        os.truncate(folder / emptied / "result", 0)
        for job in (cut, missing, changed, emptied, spoilt, scripted[1]):
            reply = result(server, job)
            assert (reply.status_code, reply.json()["type"]) == (410, "ResultLost")
            assert ask(server, job).json()["status"] == "failed"
        with pytest.raises(errors.PixserveError, match="bytes instead of"):
            pixserve.Client(server.url).result(cut)
        (folder / cut / "result").write_bytes(original)
        assert result(server, cut).content == original


@pytest.mark.slow
def test_a_video_needs_no_jobs_folder_but_an_unusable_one_stops_the_start(
    model, engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := write(tmp_path / "state", "not a folder")))
    (port,), (frames, clip) = reserve("127.0.0.1", 0, 0), held_clip(tmp_path)
    model.open()
    with pixserve.serve(model.archive, engine=engine, port=port) as server:
        assert len(played(requests.post(server.prediction_url(), clip).content).pixels) == len(
            frames
        )
    state.unlink()
    (state / f"pixserve/jobs/{port}/jobs.sqlite").mkdir(parents=True)
    with pytest.raises(errors.FileError, match="Cannot keep jobs"):
        pixserve.serve(model.archive, engine=engine, port=port)


@pytest.fixture
def disk(tmp_path):
    try:
        with closing(SmallDisk(tmp_path / "disk", 8)) as disk:
            yield disk
    except NotPermitted as reason:
        pytest.skip(str(reason))


@pytest.mark.slow
def test_jobs_wait_through_a_full_disk_and_deleting_lasts(model, engine, disk, tmp_path):
    def serving():
        jobs = ["--jobs-dir", disk.folder / "jobs", "--engine", engine]
        return serve_command(model.archive, *jobs, program=[*disk.prefix, *PIXSERVE])

    def waits(job):
        now = ask(server, job).json()
        assert "finished_at" not in now, now
        return "No space left" in now.get("waiting_because", "")

    (frames, clip), large = held_clip(tmp_path, 100), noise(400, 400)
    with serving() as server:
        assert result(server, deleted := submit(server, saved(noise(60, 60)))).ok
        moving = submit(server, clip, "same?format=apng")
        model.held()
        still, cancelled = submit(server, saved(large)), submit(server, saved(marked(HELD)))
        disk.fill()
        assert ask(server, cancelled, "DELETE").json()["status"] == "cancelled"
        disk.fill()
        assert ask(server, deleted, "DELETE").ok
        assert not (disk.outside / "jobs" / deleted).exists()
        disk.fill()
        with pytest.raises(errors.StoreFull, match="No space left"):
            pixserve.Client(server.url).submit(large)
        model.open()
        eventually(lambda: waits(moving) and waits(still))
        kill_everything(server.pid)
    disk.fill()
    with serving() as server:
        assert ask(server, deleted).status_code == 404
        assert ask(server, cancelled).json()["status"] == "cancelled"
        eventually(lambda: waits(moving) and waits(still))
        disk.free(200_000)  # for the last segments, but not for the result
        eventually(lambda: len(list(disk.outside.glob(f"jobs/{moving}/*.segment"))) == 4)
        disk.free()
        assert np.array_equal(pixels_of(result(server, still).content), large)
        assert np.array_equal(colours(made := result(server, moving)), frames)
        assert "X-Pixserve-Resumed" in made.headers


@pytest.fixture(scope="module")
def small(engine, tmp_path_factory):
    model = Holding(folder := tmp_path_factory.mktemp("small"))
    own = model.settings | {"segment_frames": 2}
    packed = archive(folder / "same.mar", model.weights, own, model_file=model.code)
    with pixserve.serve(
        packed, engine=engine, port=0, jobs_dir=folder / "jobs", jobs_max_mb=1
    ) as server:
        server.model, server.jobs = model, folder / "jobs"
        yield server


@pytest.mark.slow
def test_the_quota_bounds_what_a_running_clip_writes(small):
    """Its first frames are plain, so only the running count can show that it will not fit."""
    pictures = [np.full((24, 24, 3), n, np.uint8) for n in range(6)]
    first, *rest = map(Image.fromarray, pictures + [noise(24, 24, n) for n in range(30)])
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=rest)
    small.model.open()
    job, sizes = submit(small, gif.getvalue(), "same?format=apng&output_width=240"), []

    def has_ended():
        with suppress(FileNotFoundError):
            sizes.append(sum(path.stat().st_size for path in (small.jobs / job).iterdir()))
        return "finished_at" in ask(small, job).json()

    eventually(has_ended)
    error = result(small, job).json()
    assert error["code"] == 413 and "--jobs-max-mb" in error["message"] and max(sizes) <= 2**20
    wrapped = json.dumps({"file": base64.b64encode(gif.getvalue()).decode()})
    assert (
        result(small, submit(small, wrapped, "same?format=apng&output_width=240")).status_code
        == 413
    )
    fitting = submit(small, gif.getvalue(), "same?format=apng&output_width=48")
    assert len(colours(result(small, fitting))) == 36


def freeze_the_cutter(server):
    server.model.held()
    family = psutil.Process(server._child.process.pid).children()
    (cutter,) = [each for each in family if each.cmdline()[-1:] == ["FFmpeg"]]
    cutter.suspend()
    return cutter


@pytest.mark.slow
def test_a_frozen_cutter_hangs_neither_a_cancel_nor_a_video_nor_the_stop(small, tmp_path):
    """It ends the server, so it comes last."""
    frames, clip = held_clip(tmp_path)
    small.model.close()
    job = submit(small, clip)
    cutter = freeze_the_cutter(small)
    assert ask(small, job, "DELETE").json()["status"] == "cancelled" and not is_alive(cutter)
    small.model.close()
    with ThreadPoolExecutor() as threads:
        direct = threads.submit(requests.post, small.prediction_url(), clip, timeout=120)
        cutter = freeze_the_cutter(small)
        small.model.open()
        assert len(played(direct.result().content).pixels) == len(frames)
    assert not is_alive(cutter)
    small.model.close()
    submit(small, clip)
    cutter = freeze_the_cutter(small)
    small.stop()
    assert not is_alive(cutter)
