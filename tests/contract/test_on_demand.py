"""Models that are loaded at their first request and unloaded again, and their versions."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

import pixserve
from pixserve.handlers import errors
from tests.contract.gates import QUICK, Gate, archive, gated
from tests.servers import ENGINES, is_alive, metric, ping, post
from tests.support import command, eventually, photo, pixels_of, saved, write

VERSION = "X-Pixserve-Model-Version"
PNG = saved(photo(8, 12))


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def running(engine, tmp_path_factory):
    """`lazy` answers with what the file `note` held at its load, and breaks without that file."""
    folder = tmp_path_factory.mktemp(engine)
    note = write(folder / "note", "first")
    models = [
        gated(folder / "lazy.mar", f"open({str(note)!r}).read()", idle_seconds=1),
        archive(folder / "up.mar", settings=QUICK | {"idle_seconds": 1}),
    ]
    with pixserve.serve(models, engine=engine, port=0) as server:
        server.note = note
        yield server


@pytest.fixture
def server(running):
    eventually(lambda: {model["state"] for model in described(running).values()} == {"not loaded"})
    return running


def described(server):
    models = requests.get(f"{server.url}/ui/signatures", timeout=60).json()["models"]
    return {model["name"]: model for model in models}


def states_of(server, name):
    """What /ui/signatures, /ping and the metrics say."""
    known = "ready", "not loaded", "loading", "broken"
    counted = [s for s in known if metric(server, "PixserveModelState", ModelName=name, State=s)]
    pinged = ping(server).json().get("models", {}).get(name, "ready")
    return {described(server)[name]["state"], pinged, *counted}


def ask(server, body="{}", **options):
    return post(server, "lazy", body, **options)


def test_a_model_that_is_not_loaded_is_healthy_and_described(server):
    assert ping(server).status_code == 200 and states_of(server, "up") == {"not loaded"}
    assert described(server)["up"]["gives"] == "picture" and server.worker_pids("up") == []
    assert requests.get(f"{server.url}/v2/models/up/ready", timeout=60).json()["ready"]
    assert metric(server, "PixserveLoads", ModelName="up") == 0


def test_requests_wait_for_one_load_and_the_worker_ends_when_idle(server):
    loads = metric(server, "PixserveLoads", ModelName="lazy")
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda n: ask(server, json.dumps({"echo": n})).json(), range(6)))
    assert [reply["echo"] for reply in replies] == list(range(6))
    (pid,) = {reply["pid"] for reply in replies}
    worker = psutil.Process(pid)
    assert states_of(server, "up") == {"not loaded"}
    eventually(lambda: not is_alive(worker))
    assert states_of(server, "lazy") == {"not loaded"}
    assert metric(server, "PixserveLoads", ModelName="lazy") == loads + 1
    eventually(lambda: metric(server, "PixserveUnloads", Reason="idle"))
    assert pixels_of(post(server, "up", PNG).content).shape == (16, 24, 3)


def test_a_job_waits_for_a_load_and_its_running_work_outlasts_idle_seconds(server, tmp_path):
    server.note.unlink()
    os.mkfifo(server.note)  # the load lasts until this is written
    with Gate(tmp_path) as gate:
        job = ask(server, gate.request, headers={"Prefer": "respond-async"}).json()
        eventually(lambda: states_of(server, "lazy") == {"loading"})
        assert ping(server).status_code == 200
        server.note.write_text("piped")
        server.note.unlink()
        write(server.note, "first")
        worker = psutil.Process(gate.entered())
        with pytest.raises(psutil.TimeoutExpired):
            worker.wait(2)
        assert states_of(server, "lazy") == {"ready"}
    url = f"{server.url}/jobs/{job['id']}/result"
    reply = eventually(lambda: requests.get(url, timeout=60))
    assert reply.json()["pid"] == worker.pid and reply.json()["model"] == "piped"
    assert reply.headers[VERSION] == described(server)["lazy"]["version"]


def test_a_model_that_no_longer_loads_is_broken_until_it_does(server):
    server.note.unlink()
    reply = ask(server)
    assert reply.status_code == 503 and "FileNotFoundError" in reply.json()["message"]
    assert states_of(server, "lazy") == {"broken"}
    assert described(server)["lazy"]["cause"] == reply.json()["message"]
    assert (ping(server).status_code, ping(server).json()["status"]) == (503, "Unhealthy")
    assert post(server, "up", PNG).status_code == 200
    write(server.note, "first")
    eventually(lambda: ping(server).ok)  # with no request
    assert ask(server).json()["model"] == "first"


def test_each_reply_names_its_version_and_a_replacement_can_be_undone(server, tmp_path):
    def serving():
        reply = ask(server)
        assert metric(server, "PixserveModelVersion", Version=reply.headers[VERSION]) == 1
        return reply.json()["model"], reply.headers[VERSION]

    with pytest.raises(errors.SettingsError, match="no earlier version"):
        server.rollback("lazy")
    first = "first", described(server)["lazy"]["version"]
    assert re.fullmatch("[0-9a-f]{12}", first[1])
    server.replace("lazy", gated(tmp_path / "second.mar", "'second'"))
    second = serving()
    assert second[0] == "second" and second[1] != first[1]
    with pytest.raises(errors.ModelUnavailable):
        server.replace("lazy", gated(tmp_path / "broken.mar", "1 / 0"))
    eventually(lambda: states_of(server, "lazy") == {"not loaded"})
    for expected in first, second:
        server.rollback("lazy")
        assert serving() == expected


@pytest.mark.slow
def test_a_model_that_cannot_load_is_found_at_the_start(engine, tmp_path):
    broken = gated(tmp_path / "broken.mar", load="open('vocabulary.txt')", idle_seconds=60)
    with pytest.raises(errors.ModelUnavailable, match=r"broken cannot serve.*vocabulary\.txt"):
        pixserve.serve(broken, engine=engine, port=0)


def test_a_rollback_takes_no_flags_for_a_model():
    refused = command("replace", "--rollback", "--set", "max_side=8")
    assert refused.returncode == 1 and "Leave out" in refused.stderr
