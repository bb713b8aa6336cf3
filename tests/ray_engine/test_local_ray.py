"""What only the Ray engine does, on a Ray of its own. tests/contract has the rest."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import encode_multipart_formdata

import pixserve
from pixserve.handlers import errors
from pixserve.handlers.wire.forms import fields_of, parts_of
from pixserve.serving.ports import reserve
from tests.contract.gates import QUICK, Gate, archive, gated
from tests.ray_engine.nodes import outside_addresses
from tests.servers import is_alive, post, serve_command
from tests.support import decibels, eventually, noise, pixels_of, quickly, saved, write

INVERTING = """
    from PIL import ImageOps
    from pixserve.handlers import ImageHandler

    class Inverting(ImageHandler):
        def postprocess(self, picture):
            return ImageOps.invert(picture.to_pil())
"""
SPY = """
    import os, sys

    def note(event, arguments):
        if event in {"socket.connect", "socket.sendto", "socket.getaddrinfo"}:
            place = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
            if isinstance(place, tuple) or event == "socket.getaddrinfo":
                with open(os.environ["CONTACTS"], "a") as file:
                    print(place[0] if isinstance(place, tuple) else place, file=file)

    sys.addaudithook(note)
    open(os.environ["CONTACTS"], "a").close()
"""


@pytest.mark.slow
def test_a_handler_in_batches_on_loopback_alone_and_gone_with_its_killed_launcher(tmp_path):
    handler = write(tmp_path / "inverting.py", INVERTING)
    model = archive(tmp_path / "m.mar", settings=QUICK | {"batch_size": 4}, handler=handler)
    spy = {
        "PYTHONPATH": str(write(tmp_path / "spy/sitecustomize.py", SPY).parent),
        "CONTACTS": str(tmp_path / "contacts"),
    }
    with serve_command(model, "--engine", "ray", env=os.environ | spy) as server:
        pictures, local = [noise(24, 32, seed) for seed in range(6)], quickly()
        with ThreadPoolExecutor(7) as clients:
            bodies = [*map(saved, pictures), b"no image"]
            *replies, bad = clients.map(lambda body: post(server, "m", body), bodies)
        assert 400 <= bad.status_code < 500
        for picture, reply in zip(pictures, replies, strict=True):
            assert decibels(reply.content, 255 - pixels_of(local(picture))) >= 50

        assert outside_addresses(server.pid) == set()
        family = psutil.Process(server.pid).children(recursive=True)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
        folder = Path(family[0].cwd())
        assert folder.name.startswith("pixserve-")
        server.kill()
        eventually(lambda: not any(map(is_alive, family)) and not folder.exists(), 300)
    assert set((tmp_path / "contacts").read_text().split()) <= {"127.0.0.1", "localhost", "::1"}


@pytest.mark.slow
def test_a_stalled_worker_is_replaced_while_another_server_runs_beside_it(tmp_path):
    model = gated(tmp_path / "m.mar", stall_seconds=8)
    with pixserve.serve(model, engine="ray", port=0) as first:
        with pixserve.serve(model, engine="ray", port=0) as second, Gate(tmp_path) as gate:
            with ThreadPoolExecutor(5) as clients:
                stuck = clients.submit(post, second, "m", gate.request)
                stalled = gate.entered()
                waiting = [clients.submit(post, second, "m", "{}") for _ in range(4)]
            assert stuck.result().json()["type"] == "WorkerDied"
            assert stalled not in {call.result().json()["pid"] for call in waiting}
        assert post(first, "m", "{}").json()["pid"] in first.worker_pids("m")


@pytest.mark.slow
def test_waiting_requests_add_replicas_up_to_the_limit(tmp_path):
    model = gated(tmp_path / "m.mar")
    with pixserve.serve(model, engine="ray", port=0, max_workers=2) as server:
        assert len(server.worker_pids("m")) == 1
        with ThreadPoolExecutor(5) as clients, Gate(tmp_path) as gate:
            calls = [clients.submit(post, server, "m", gate.request) for _ in range(5)]
            eventually(lambda: len(gate.pids()) == 2, 280)
        assert {call.result().json()["pid"] for call in calls} == set(server.worker_pids("m"))
        assert len(server.worker_pids("m")) == 2


@pytest.mark.slow
def test_a_stop_answers_what_it_cannot_wait_for(tmp_path):
    server = pixserve.serve(gated(tmp_path / "m.mar"), engine="ray", port=0, drain_seconds=0)
    with ThreadPoolExecutor(2) as threads, server, Gate(tmp_path) as gate:
        held, waiting = threads.submit(post, server, "m", gate.request), threads.submit(server.wait)
        gate.entered()
        server.stop()
        assert held.result().json()["type"] == "ModelUnavailable"
        assert waiting.result() is None


@pytest.mark.slow
def test_a_crash_while_loading_is_placed(tmp_path):
    model = gated(tmp_path / "m.mar", load="__import__('ctypes').string_at(0)")
    with pytest.raises(errors.ModelUnavailable, match=r"crashed while loading in gated\.py line"):
        pixserve.serve(model, engine="ray", port=0)


@pytest.mark.slow
def test_the_death_of_ray_ends_the_wait_and_leaves_nothing(tmp_path):
    with pixserve.serve(gated(tmp_path / "m.mar"), engine="ray", port=0) as server:
        family = psutil.Process(server.pid).children(recursive=True)
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(errors.ServerError, match="Ray ended with"):
            server.wait()
    eventually(lambda: not any(map(is_alive, family)), 300)


def test_mistakes_are_named():
    closed = f"127.0.0.1:{reserve('127.0.0.1', 0, 0)[0]}"
    for options, said in [
        ({"workers": 3, "max_workers": 2}, "--max-workers"),
        ({"address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
        ({"address": closed}, f"Cannot join the Ray cluster at {closed}"),
    ]:
        with pytest.raises(errors.PixserveError, match=said):
            pixserve.serve(engine="ray", port=0, **options)


@given(st.dictionaries(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.binary(), min_size=1))
def test_a_form_keeps_every_byte(fields):
    fields = {name: b"\r\n--\n" + content + b"\r" for name, content in fields.items()}
    body, content_type = encode_multipart_formdata(fields)
    assert fields_of(parts_of(body, content_type)) == fields
    with pytest.raises(errors.BadRequest, match="cut off"):
        parts_of(body[:-10], content_type)


@pytest.mark.parametrize(
    ("module", "missing", "patch"),
    [
        ("handlers.ray.replica", "serve_replica.add_port_to_grpc_server", "_listen_on_loopback()"),
        ("serving.ray.cluster", "Node.start_api_server", "_start_local(None)"),
    ],
)
def test_a_patch_that_no_longer_applies_to_ray_fails_loudly(module, missing, patch):
    # Without `ray.init`, nothing can start even if the check is wrong.
    program = f"import pixserve.{module} as m; del m.{missing}, m.ray.init; m.{patch}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ServerError" in done.stderr and "pixserve cannot keep" in done.stderr
