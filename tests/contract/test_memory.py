"""Which models give way when memory is short. Only the hardware's count of it is faked."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import pixserve
from pixserve.handlers.host.machine import host_memory
from tests.contract.gates import Gate, gated
from tests.servers import metric, post
from tests.support import eventually, write

SLOW = pytest.mark.slow
LOAD = (
    "[pathlib.Path({folder!r}, f'holds-{{os.getpid()}}').touch(),"
    " setattr(os, 'weights', b'1' * 200 * 2**20)]"
)
# Each worker takes 200 MiB of what the file `room` holds.
FREE = """
    import os, pathlib
    def free_mebibytes():
        folder = pathlib.Path({folder!r})
        pids = [path.name[6:] for path in folder.glob("holds-*")]
        return int((folder / "room").read_text()) - 200 * sum(
            os.path.exists(f"/proc/{{pid}}") for pid in pids
        )
"""
HOST = """
    import psutil
    real = psutil.virtual_memory
    psutil.virtual_memory = lambda: real()._replace(available={reserve} + 2**20 * free_mebibytes())
"""
# A replica also holds whatever of torch no other process has mapped, which varies.
OWN = """
    full = psutil.Process.memory_full_info
    psutil.Process.memory_full_info = lambda self: full(self)._replace(uss=200 * 2**20)
"""
GPU = """
    import sys
    print(0 if "--query-gpu=index" in sys.argv else f"0, 5, {9000 - free_mebibytes()}, 10000")
"""


@pytest.fixture(
    scope="module",
    params=[
        "torchserve host",
        pytest.param("torchserve gpu", marks=SLOW),
        pytest.param("ray host", marks=SLOW),
    ],
)
def server(request, tmp_path_factory):
    engine, place = request.param.split()
    folder = tmp_path_factory.mktemp("memory")
    free, load = FREE.format(folder=str(folder)), LOAD.format(folder=str(folder))
    with pytest.MonkeyPatch.context() as patch:
        if place == "host":
            reserve, own = min(host_memory() // 10, 2**31), OWN * (engine == "ray")
            write(folder / "site/sitecustomize.py", free + HOST.format(reserve=reserve) + own)
            patch.setenv("PYTHONPATH", str(folder / "site"), os.pathsep)
        else:
            write(folder / "bin/nvidia-smi", f"    #!{sys.executable}{free}{GPU}").chmod(0o755)
            patch.setenv("PATH", str(folder / "bin"), os.pathsep)
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

        def fit(count):
            write(folder / "next", str(200 * count + 150 if count else -10_000))
            (folder / "next").replace(folder / "room")

        fit(2)
        models = [gated(folder / f"{n}.mar", load, idle_seconds=3600, device="cpu") for n in "abc"]
        with pixserve.serve(models, engine=engine, port=0) as running:
            running.fit = fit
            yield running


def loaded(server):
    models = requests.get(f"{server.url}/ui/signatures", timeout=60).json()["models"]
    return "".join(model["name"] for model in models if model["state"] == "ready")


def test_the_least_recently_used_model_makes_room(server):
    for name, expected in ("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"):
        assert post(server, name, "{}").ok
        assert loaded(server) == expected
    assert metric(server, "PixserveUnloads", Reason="memory") == 2


def test_unused_models_give_way_to_another_program_and_running_work_does_not(server, tmp_path):
    with ThreadPoolExecutor(1) as client, Gate(tmp_path) as gate:
        held = client.submit(post, server, "b", gate.request)
        pid = gate.entered()
        assert post(server, "c", "{}").ok
        server.fit(0)
        eventually(lambda: loaded(server) == "b")
    assert held.result().json()["pid"] == pid
    eventually(lambda: not loaded(server))
    assert post(server, "a", "{}").ok  # there is nothing left to unload, so it is tried


@SLOW
def test_busy_models_take_turns_at_the_memory_and_lose_no_request(server):
    def keep_asking(name):
        sent = 0
        while len(answered) < 3 or not sent:
            sent += 1
            assert post(server, name, json.dumps({"echo": sent})).json()["echo"] == sent
            answered.add(name)
            assert len(loaded(server)) <= 1

    server.fit(0)
    eventually(lambda: not loaded(server))
    server.fit(1)
    answered = set()
    with ThreadPoolExecutor(9) as clients:
        list(clients.map(keep_asking, "abc" * 3))
