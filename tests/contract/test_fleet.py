"""Two servers that share a database and a storage, and what happens when one of the four fails."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests

import pixserve
from pixserve.handlers import errors
from pixserve.serving.ports import reserve
from tests.balancer import HAPROXY, RECIPE, balancing
from tests.clips.media import shown, video
from tests.contract import released_jobs
from tests.contract.gates import archive
from tests.contract.long_work import HELD, SLOW, Holding, kill_everything, marked, paused
from tests.contract.stores import database_server, place
from tests.manual.pages import steps_of
from tests.servers import metric, running, serve_command
from tests.support import PIXSERVE, eventually, pixels_of, saved, write

SECRET, LIMITED = "0f6a2c91d47be835", "8c3e5b70a1f9d264"
TOKENS = f"backend: {SECRET}\nwebsite:\n  token: {LIMITED}\n  rate: 5/day\n"
LATER, PNG, LONG = {"Prefer": "respond-async"}, saved(marked(1)), saved(marked(HELD))
slow = pytest.mark.slow


def holding(folder):
    model = Holding(folder)
    own = model.settings | {"segment_frames": 2}
    model.archive = archive(folder / "same.mar", model.weights, own, model_file=model.code)
    return model


@contextmanager
def fleet_of_two(kind, folder):
    model, tokens = holding(folder), write(folder / "tokens.yaml", TOKENS)
    with place(kind, folder) as jobs, ExitStack() as stack, ThreadPoolExecutor() as threads:
        words = [model.archive, "--token-file", tokens, *jobs.flags]
        starts = [threads.submit(stack.enter_context, serve_command(*words)) for _ in range(2)]
        servers = [each.result() for each in starts]
        yield SimpleNamespace(servers=servers, model=model, jobs=jobs)


@pytest.fixture(scope="module", params=["postgres", pytest.param("s3", marks=slow)])
def lasting(request, tmp_path_factory):
    with fleet_of_two(request.param, tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture
def fleet(lasting):
    lasting.model.close()
    yield lasting
    lasting.model.open()


def call(server, method, path, body=None, headers=(), token=SECRET, **more):
    headers = {"Authorization": f"Bearer {token}", **dict(headers)}
    return requests.request(
        method, server.url + path, data=body, headers=headers, timeout=120, **more
    )


def submit(server, body, query=""):
    reply = call(server, "POST", f"/predictions/same{query}", body, LATER)
    assert reply.status_code == 202, reply.text
    return reply.headers["Location"]


def result(server, job):
    eventually(lambda: "finished_at" in call(server, "GET", job).json())
    return call(server, "GET", f"{job}/result")


def clip(folder, marks):
    frames = [marked(mark, 16, 16, seed) for seed, mark in enumerate(marks)]
    return frames, video(folder / "in.mkv", frames, "ffv1", pixels="bgr0").read_bytes()


def colours(reply):
    return [frame[..., :3] for frame in shown(reply.content).pixels]


def by_role(fleet):
    """The server whose worker was the last to hold a picture, and the other."""
    pid = [pid for pid, mark in fleet.model.calls() if mark == HELD][-1]
    above = {process.pid for process in psutil.Process(pid).parents()}
    return sorted(fleet.servers, key=lambda server: server.pid not in above)


def test_any_server_answers_for_any_job(fleet):
    job = submit(fleet.servers[0], LONG)
    fleet.model.held()
    _, other = by_role(fleet)
    assert call(other, "GET", job, token=LIMITED).status_code == 404
    with call(other, "GET", f"{job}/events", stream=True) as stream:
        events = (json.loads(x[6:]) for x in stream.iter_lines(1) if x.startswith(b"data: "))
        assert any(event["status"] == "running" for event in events)
        fleet.model.open()
        assert [*events][-1]["status"] == "succeeded"
    whole = result(other, job).content
    assert np.array_equal(pixels_of(whole), marked(HELD))
    assert (
        call(other, "GET", f"{job}/result", headers={"Range": "bytes=5-9"}).content == whole[5:10]
    )
    assert call(other, "DELETE", job).ok
    assert {call(server, "GET", job).status_code for server in fleet.servers} == {404}


def test_a_cancel_on_one_server_frees_the_worker_of_another(fleet):
    job = submit(fleet.servers[0], LONG)
    fleet.model.held()
    runs_it, other = by_role(fleet)
    assert call(other, "POST", f"{job}/cancel").json()["status"] == "cancelled"
    assert call(runs_it, "POST", "/predictions/same", PNG).ok
    assert call(runs_it, "GET", job).json()["status"] == "cancelled"
    assert job[6:] not in dict(fleet.jobs.files())


def test_keys_and_rates_hold_across_servers(fleet):
    def send(server, body=PNG, **more):
        return call(server, "POST", "/predictions/same", body, **more)

    keyed, before = LATER | {"Idempotency-Key": "one"}, dict(fleet.jobs.files())
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda server: send(server, headers=keyed), fleet.servers * 4)
        (job,) = {reply.headers["Location"] for reply in replies}
        rated = list(threads.map(lambda server: send(server, token=LIMITED), fleet.servers * 4))
    assert result(fleet.servers[1], job).ok
    assert dict(fleet.jobs.files()).keys() - before.keys() == {job[6:]}
    assert {send(server, LONG, headers=keyed).status_code for server in fleet.servers} == {422}
    assert sorted(reply.status_code for reply in rated) == [200] * 5 + [429] * 3


def test_the_servers_shares_add_up_to_all_waiting_work(fleet):
    jobs = [submit(fleet.servers[0], saved(marked(HELD, 320, 320))) for _ in range(8)]
    fleet.model.held(2)
    eventually(lambda: [metric(each, "PixserveQueued") for each in fleet.servers] == [3, 3])
    fleet.model.open()
    assert all(result(fleet.servers[1], job).ok for job in jobs)


@pytest.mark.parametrize("headers", [LATER, {"Content-Type": "video/webm"}], ids=["job", "direct"])
def test_a_clips_segments_spread_over_the_servers(fleet, tmp_path, headers):
    frames, content = clip(tmp_path, [1, 2, 3, 4, HELD, 5, 6, 7])
    with ThreadPoolExecutor() as threads:
        path = "/predictions/same?format=apng"
        sending = threads.submit(call, fleet.servers[0], "POST", path, content, headers)
        eventually(lambda: {HELD, 7} <= {mark for _, mark in fleet.model.calls()})
        fleet.model.open()
        reply = sending.result()
    reply = result(fleet.servers[1], reply.headers["Location"]) if headers is LATER else reply
    assert np.array_equal(colours(reply), frames)
    assert sorted(mark for _, mark in fleet.model.calls()) == [*range(1, 8), HELD]
    eventually(lambda: all(name.startswith("result") for name in fleet.jobs.names()))


@contextmanager
def unmounted(folder):
    folder.rename(aside := folder.with_name("aside"))
    folder.mkdir()
    try:
        yield
    finally:
        aside.rename(folder)  # which fails if anything was written there


@pytest.mark.parametrize("part", ["database", "files"])
def test_an_outage_costs_only_a_503(fleet, tmp_path, part):
    first, second = fleet.servers
    done, (_, content) = submit(first, PNG), clip(tmp_path, [1, 2])
    before, held = result(first, done).content, submit(first, LONG)
    fleet.model.held()
    s3, cause = fleet.jobs.s3, "database" if part == "database" else "cannot be reached"
    away = s3.stopped() if s3 else unmounted(fleet.jobs.folder)
    with database_server().away() if part == "database" else away:
        fleet.model.open()
        for reply in [
            call(second, "POST", "/predictions/same", PNG, LATER),
            call(second, "POST", "/predictions/same", content),
            call(second, "GET", f"{done}/result"),
            call(second, "DELETE", done),
        ]:
            assert (reply.status_code, reply.json()["type"]) == (503, "StoreUnavailable")
            assert cause in reply.json()["message"] and "127.0.0.1" not in reply.text
        for server in fleet.servers:
            assert call(server, "POST", "/predictions/same", PNG).ok
            assert call(server, "GET", "/ping").ok and metric(server, "PixserveReadyWorkers") == 1
    assert np.array_equal(pixels_of(result(second, held).content), marked(HELD))
    assert result(second, done).content == before
    assert [mark for _, mark in fleet.model.calls()].count(HELD) == 1


@slow
def test_a_database_that_hangs_past_the_leases_holds_up_no_plain_request_and_loses_nothing(fleet):
    job = submit(fleet.servers[0], LONG)
    fleet.model.held()
    _, other = by_role(fleet)
    with paused(database_server().pid):
        assert call(other, "POST", "/predictions/same", PNG, token=LIMITED).ok
        for _ in range(2):
            assert call(other, "GET", job).json()["type"] == "StoreUnavailable"
    time.sleep(7)
    fleet.model.open()
    assert result(other, job).ok and [mark for _, mark in fleet.model.calls()].count(HELD) == 1


@slow
@pytest.mark.parametrize("kind", ["postgres", "s3"])
def test_a_paused_server_loses_its_job_and_cannot_write_a_stale_result(tmp_path, kind):
    with fleet_of_two(kind, tmp_path) as fleet:
        job = submit(fleet.servers[0], LONG)
        fleet.model.held()
        stale, other = by_role(fleet)
        with paused(stale.pid):
            fleet.model.held(2)
            fleet.model.open()
            first, told = result(other, job), call(other, "GET", job).json()
            files = fleet.jobs.files()
        assert call(stale, "POST", "/predictions/same", PNG).ok
        time.sleep(2)
        assert call(stale, "GET", job).json() == told and fleet.jobs.files() == files
        assert result(stale, job).content == first.content


@slow
@pytest.mark.parametrize("kind", ["postgres", "s3"])
def test_a_dead_servers_clip_goes_on_from_its_segments_within_30_s(tmp_path, kind):
    frames, content = clip(tmp_path, [SLOW, 2, 3, 4, 5, 6, HELD, 8])
    with fleet_of_two(kind, tmp_path) as fleet:
        job = submit(fleet.servers[0], content, "?format=apng")
        eventually(lambda: sum(name.endswith(".segment") for name in fleet.jobs.names()) == 3)

        def cuts(server):
            family = psutil.Process(server.pid).children(recursive=True)
            return any(each.cmdline()[-1:] == ["FFmpeg"] for each in family)

        heir, owner = sorted(fleet.servers, key=cuts)
        kill_everything(owner.pid)
        died = time.monotonic()
        fleet.model.close()
        fleet.model.open()
        reply = result(heir, job)
        print(f"It was finished {(seconds := time.monotonic() - died):.1f} s after the kill.")
        assert seconds < 30 and np.array_equal(colours(reply), frames)
        assert reply.headers["X-Pixserve-Resumed"] == "after 6 frames"
        eventually(lambda: len(fleet.jobs.files()) == 1)


def test_a_folder_of_format_1_moves_into_the_database_whole(tmp_path):
    ids, model = released_jobs.unpack(tmp_path), holding(tmp_path)
    model.open()
    with (
        place("postgres", tmp_path) as jobs,
        serve_command(model.archive, *jobs.flags, "--jobs-keep-seconds", 10**9) as server,
    ):
        assert call(server, "GET", f"/jobs/{ids.pop('deleted')}").status_code == 404
        released_jobs.check({name: result(server, f"/jobs/{job}") for name, job in ids.items()})
        path, keyed = (
            "/predictions/same?token=SECRET-5&ticket=SECRET-6",
            {"Idempotency-Key": "succeeded"},
        )
        again = call(server, "POST", path, saved(marked(1, 16, 16)), LATER | keyed)
        assert again.json()["id"] == ids["succeeded"] and not [*jobs.folder.glob("jobs.sqlite*")]


@slow
def test_a_server_starts_while_the_database_is_away_but_not_with_a_wrong_password(tmp_path):
    model = holding(tmp_path)
    with place("postgres", tmp_path) as jobs, ExitStack() as stack:
        with database_server().away():
            server = stack.enter_context(serve_command(model.archive, *jobs.flags))
            assert call(server, "POST", "/predictions/same", PNG).ok
            assert call(server, "POST", "/predictions/same", PNG, LATER).status_code == 503
        assert result(server, submit(server, PNG)).ok
        wrong = jobs.options["jobs_database"].replace("pass-of", "pass-for")
        with pytest.raises(errors.SettingsError, match="password authentication failed") as error:
            pixserve.serve(model.archive, port=0, jobs_dir=jobs.folder, jobs_database=wrong)
        assert "pass-for" not in str(error.value)


@slow
@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")
def test_the_manuals_recipe(tmp_path):
    ports = dict(zip(("8080", "8081", "8082"), reserve("127.0.0.1", 0, 2), strict=True))
    steps = [re.sub("808[012]", lambda port: str(ports[port[0]]), c) for _, c in steps_of(RECIPE)]
    export, *commands, _, program = steps
    variable = {re.match(r"export (\w+)=", export)[1]: database_server().new_database()}
    (tmp_path / "photo.jpg").write_bytes(PNG)
    (address, *behind), options = ports.values(), {"cwd": tmp_path, "env": os.environ | variable}
    with ExitStack() as stack:
        for command, port in zip(commands, behind, strict=True):
            stack.enter_context(
                running([*PIXSERVE, *command.split()[1:]], tmp_path / "log", **options)
            )
            eventually(pixserve.Client(f"http://127.0.0.1:{port}").ping)
        stack.enter_context(balancing(address, behind, tmp_path))
        subprocess.run([sys.executable, "-c", program], check=True, **options)
    assert len(pixels_of((tmp_path / "out.png").read_bytes())) == 2 * len(marked(1))
