"""A real cluster of two nodes, whose workers can import neither pixserve nor TorchServe."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import pixserve
from pixserve.files.journal import NAME
from pixserve.serving.ports import reserve
from tests.clips.media import levels_apart, shown, video
from tests.contract.gates import Gate, archive, gated
from tests.contract.long_work import HELD, Holding, marked
from tests.ray_engine.nodes import kill_family, outside_addresses, ray_nodes
from tests.servers import ping, post
from tests.support import UPSCALER, eventually, noise, pixels_of, saved, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

NEIGHBOUR = """
import sys
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Hello:
    def __init__(self):  # or its replica would listen on every interface
        from ray.serve._private import replica
        replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")

    def __call__(self):
        return "hello"

serve.start(proxy_location="HeadOnly", http_options={"port": int(sys.argv[1])})
serve.run(Hello.bind())
"""
LIST = "import ray; ray.init(); from ray import serve; print(*serve.status().applications)"
MIRROR = """
    import io, os, pathlib, time
    from PIL import Image, ImageOps

    GATE = pathlib.Path({gate!r})

    def load_model(path): return None

    def predict(model, payload):
        image = Image.open(io.BytesIO(payload))
        if 20 <= image.width < 100:  # not the first files, nor the warm-up
            (GATE / f"entered-{{os.getpid()}}").touch()
            while not (GATE / "open").exists():
                time.sleep(0.02)
        return ImageOps.mirror(image)
"""


@pytest.fixture
def cluster(monkeypatch):
    with ray_nodes() as nodes:
        nodes.head, nodes.second = nodes.add(cores=1), nodes.add(cores=1)
        for key, value in nodes.variables.items():
            monkeypatch.setenv(key, value)
        yield nodes


def pids_on(node):
    return {process.pid for process in node.children(recursive=True)}


def test_serving_goes_on_when_a_node_is_killed(cluster, tmp_path):
    port = reserve("127.0.0.1", 0, 0)[0]
    cluster.run("-c", NEIGHBOUR, port)
    options = {"engine": "ray", "address": cluster.address, "port": 0, "workers": 2}
    with pixserve.serve(gated(tmp_path / "m.mar"), **options) as server:
        (doomed,) = pids_on(cluster.second) & set(server.worker_pids("m"))
        assert outside_addresses(server.pid) | outside_addresses(cluster.second.pid) == set()
        with ThreadPoolExecutor(6) as clients, Gate(tmp_path) as gate:
            held = [clients.submit(post, server, "m", gate.request) for _ in range(2)]
            eventually(lambda: len(gate.pids()) == 2, 300)
            queued = [clients.submit(post, server, "m", json.dumps({"echo": n})) for n in range(4)]
            kill_family(cluster.second.pid)
        assert {call.result().json().get("type") for call in held} == {None, "WorkerDied"}
        assert [call.result().json()["echo"] for call in queued] == [0, 1, 2, 3]
        assert all(post(server, "m", "{}").json()["pid"] != doomed for _ in range(20))
        assert ping(server).status_code == 200

        # A new machine gets the model, and leaves room for one replica of its replacement.
        third = cluster.add(cores=2)
        eventually(lambda: pids_on(third) & set(server.worker_pids("m")), 300)
        server.replace("m", gated(tmp_path / "next.mar", "'second'"))
        assert post(server, "m", "{}").json()["model"] == "second"
        eventually(lambda: len(server.worker_pids("m")) == 2, 300)
    assert cluster.run("-c", LIST).splitlines()[-1] == "default"
    assert requests.get(f"http://127.0.0.1:{port}/", timeout=60).text == "hello"


def test_a_clip_spreads_over_the_nodes_and_its_work_is_steered_there(cluster, tmp_path):
    model = Holding(tmp_path)
    own = model.settings | {"segment_frames": 3, "workers": 2}
    packed = archive(tmp_path / "m.mar", model.weights, own, model_file=model.code)
    frames = [marked(HELD if number % 3 == 1 else 1, seed=number) for number in range(12)]
    clip = video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0")
    with pixserve.serve(packed, engine="ray", address=cluster.address, port=0) as server:
        model.close()
        client = pixserve.Client(server.url)
        job = client.submit(clip, format="apng")
        model.held(2)
        assert {pid for pid, _ in model.calls()} & pids_on(cluster.second)
        assert eventually(lambda: client.job(job).progress > 0.16)
        model.open()
        made = [each[..., :3] for each in shown(client.result(job)).pixels]
    assert levels_apart(made, frames) == 0


def test_a_folder_is_finished_when_a_node_is_killed(cluster, tmp_path):
    source, out, widths = tmp_path / "in", tmp_path / "out", range(10, 70)
    source.mkdir()
    for width in widths:
        (source / f"{width}.png").write_bytes(saved(noise(8, width, width)))
    with ThreadPoolExecutor(1) as thread, Gate(tmp_path) as gate:
        script = MIRROR.format(gate=json.loads(gate.request)["gate"])
        options = {"engine": "ray", "address": cluster.address}
        options["script"] = write(tmp_path / "mirror.py", script)
        running = thread.submit(pixserve.run, UPSCALER, source, out, **options)
        eventually(lambda: running.done() or pids_on(cluster.second) & set(gate.pids()), 600)
        assert not running.done(), running.result()
        kill_family(cluster.second.pid)
    report, expected = running.result(), [out / f"{width}.png" for width in widths]
    assert (sorted(report.written), report.failed) == (expected, {})
    assert sorted(out.iterdir()) == [out / NAME, *expected]
    assert len((out / NAME).read_text().strip().splitlines()) == len(widths)
    for width, path in zip(widths, expected, strict=True):
        assert (pixels_of(path) == noise(8, width, width)[:, ::-1]).all()
