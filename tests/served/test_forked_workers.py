"""Workers that are forked from one process share torch's memory, and nothing else."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import pixserve
from pixserve.handlers.host.machine import usable_cores
from tests.contract.gates import archive
from tests.servers import is_alive, post, worker_processes
from tests.support import eventually, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

SCRIPT = """
    import ctypes, json, os, random, subprocess, sys
    import numpy, torch, yaml
    import pixserve

    drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]

    def load_model(path):
        return torch.get_num_threads()

    def predict(threads, payload):
        asked = json.loads(payload)
        if "secret" in asked:
            torch.secret = os.environ["SECRET"] = asked["secret"]
        if "crash" in asked:
            ctypes.string_at(0)
        facts = {"pid": os.getpid(), "drawn": drawn, "threads": threads, "yaml": yaml.__version__}
        facts["folder"] = os.environ.get("PIXSERVE_OWN_ARCHIVE")
        if "child" in asked:
            facts["child"] = subprocess.Popen(["sleep", "600"]).pid
        if "nested" in asked:
            facts["scale"] = pixserve.load("upscale-x2", runtime="torch").describe()["scale"]
        facts["secrets"] = [getattr(torch, "secret", None), os.environ.get("SECRET")]
        return json.dumps(facts)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forked")
    script = write(folder / "code/facts.py", SCRIPT)
    models = [archive(folder / f"{name}.mar", settings={}, script=script) for name in "ab"]
    with pixserve.serve(models, port=0) as running:
        yield running


def ask(server, name, **asked):
    return post(server, name, json.dumps(asked)).json()


def restarted(server, name):
    old = ask(server, name)["pid"]
    assert ask(server, name, crash=True)["type"] == "WorkerDied"
    facts = ask(server, name)
    assert facts["pid"] != old
    return facts


def is_forked(server, facts):
    return psutil.Process(facts["pid"]).ppid() != server.pid


def test_workers_share_memory_but_not_their_random_numbers_and_each_has_every_core(server):
    a, b = ask(server, "a"), ask(server, "b")
    memory = psutil.Process(a["pid"]).memory_full_info()
    assert memory.uss < memory.rss / 3
    assert len({*a["drawn"], *b["drawn"]}) == 6
    assert a["threads"] == b["threads"] == usable_cores()
    assert a["pid"] in [each.pid for each in psutil.Process(server.pid).children(recursive=True)]


def test_a_script_finds_the_models_in_its_own_archive(server):
    assert ask(server, "a", nested=True)["scale"] == 2


def test_neither_a_callers_data_nor_a_crash_reaches_another_worker(server):
    other = ask(server, "b")["pid"]
    assert ask(server, "a", secret="mine")["secrets"] == ["mine", "mine"]
    assert ask(server, "b")["secrets"] == [None, None]
    facts = restarted(server, "a")
    assert facts["secrets"] == [None, None] and is_forked(server, facts)
    assert ask(server, "b")["pid"] == other


def test_a_frozen_worker_and_its_children_end_when_java_ends_its_stub(server):
    facts = ask(server, "a", child=True)
    doomed = [psutil.Process(facts[key]) for key in ("pid", "child")]
    (stub,) = [each for each in worker_processes(server.pid) if each.cwd() == facts["folder"]]
    doomed[0].suspend()
    stub.kill()
    eventually(lambda: not any(map(is_alive, doomed)))
    eventually(lambda: server.worker_pids("a") not in ([], [facts["pid"]]))


@pytest.mark.slow
def test_a_model_with_its_own_release_of_a_shared_package_gets_it(server):
    folder = ask(server, "b")["folder"]  # where its requirements are linked
    own = shutil.copytree(yaml.__path__[0], Path(folder, "yaml"))
    with (own / "__init__.py").open("a") as file:
        file.write("\n__version__ = 'own'\n")
    facts = restarted(server, "b")
    assert facts["yaml"] == "own" and not is_forked(server, facts)
    assert restarted(server, "a")["yaml"] == yaml.__version__


def test_the_workers_outlive_the_fork_server_and_can_still_be_restarted(server):
    pid = ask(server, "a")["pid"]
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    assert ask(server, "a")["pid"] == pid
    assert not is_forked(server, restarted(server, "a"))


def test_preloading_starts_neither_cuda_nor_openmp_and_a_started_one_is_noticed():
    program = """if True:
        import os, torch
        from pixserve.serving.torchserve.fork_server import is_safe_to_fork, preload
        for name in "is_available", "device_count", "init", "_lazy_init":
            setattr(torch.cuda, name, lambda *_: os._exit(3))
        preload("pixserve.handlers")
        assert is_safe_to_fork()
        torch.set_num_threads(2)
        torch.ones(2**22).exp()
        assert not is_safe_to_fork()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
