"""Archives under `torchserve --start`, with none of our launcher."""

import os
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from PIL import ImageFilter

import pixserve
from pixserve.handlers.errors import ModelUnavailable
from tests import fake_gpu
from tests.clips.media import panning, played, video
from tests.servers import BIN, metric, ping, plain_torchserve, post, workers
from tests.support import (
    ROOT,
    UPSCALER,
    command,
    decibels,
    eventually,
    noise,
    photo,
    pixels_of,
    quickly,
    saved,
    write,
)

SHARPEN = ROOT / "examples/sharpen_handler.py"
OPTIONAL = ("pixserve", "onnxruntime", "onnx", "isal", "safetensors", "tqdm", "openvino", "nvgpu")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "up.mar"
    return pixserve.build("upscale-x2", path, name="up", handler=SHARPEN, precision="fp32")


def sharpened():
    return quickly()(photo()).filter(ImageFilter.SHARPEN)


def archive_plainly(store, name, handler, *more):
    subprocess.run(
        [
            *(BIN / "torch-model-archiver", "--model-name", name, "--version", "1.0"),
            *("--serialized-file", UPSCALER, "--handler", handler, "--export-path", store, *more),
        ],
        env=os.environ | {"TMPDIR": str(store)},
        check=True,
    )
    return store / f"{name}.mar"


def test_an_archive_needs_neither_pixserve_nor_our_config(archive, tmp_path):
    bare = {"PYTHONPATH": str(fake_gpu.without(tmp_path, *OPTIONAL))}
    config = "disable_token_authorization=true"
    with plain_torchserve(archive.parent, config=config, environment=bare) as server:
        assert decibels(post(server, "up", saved(photo())).content, sharpened()) > 60
        worker = workers(server, "up")[0]["pid"]
        too_big = post(server, "up", saved(noise(900, 900)))
        assert too_big.status_code == 413 and "6,553,500" in too_big.json()["message"]
        clip = video(tmp_path / "in.mp4", panning(70), sound="aac")
        forged = {"pixserve-ticket": "1", "pixserve-segment": "body"}
        made = played(post(server, "up", clip.read_bytes(), headers=forged).content)
        assert (len(made.pixels), made.first.width, made.sound) == (70, 128, played(clip).sound)
        assert workers(server, "up")[0]["pid"] == worker


@pytest.mark.slow
def test_metrics_flow_without_nvgpu_before_and_after_a_worker_dies(archive, tmp_path):
    fake_gpu.without(fake_gpu.nvidia_smi(tmp_path), "nvgpu", "pynvml")
    environment = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    config = (ROOT / "config.properties").read_text() + "metric_time_interval=1\n"
    with plain_torchserve(archive.parent, config=config, environment=environment) as server:
        loading = ping(server)
        assert loading.status_code == 503 and "warm-up" in loading.json()["message"]
        eventually(lambda: ping(server).ok)
        assert "Number of GPUs: 1" in server.log.read_text()
        eventually(lambda: (metric(server, "MemoryUsed", Level="Workers") or 0) > 100)
        assert metric(server, "GPUUtilization", DeviceId="0") == 37
        assert metric(server, "CPUUtilization") is not None and metric(server, "DiskUsage") > 0

        victim = workers(server, "up")[0]["pid"]
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: workers(server, "up")[0]["pid"] != victim and ping(server).ok)
        # Figures that are new, so that they cannot be left over from before.
        smi = tmp_path / "nvidia-smi"
        smi.write_text(smi.read_text().replace("0, 37,", "0, 73,"))
        eventually(lambda: metric(server, "GPUUtilization", DeviceId="0") == 73)
        available = metric(server, "MemoryAvailable")
        eventually(lambda: metric(server, "MemoryAvailable") != available)
        eventually(lambda: workers(server, "up")[0]["memoryUsage"] > 10**8)
        assert post(server, "up", saved(photo())).ok
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(("fault", "hint"), [("weights", "cut off"), ("Pillow", "PIL")])
def test_a_broken_model_refuses_every_request_with_the_cause(archive, tmp_path, fault, hint):
    with zipfile.ZipFile(archive) as good, zipfile.ZipFile(tmp_path / "up.mar", "w") as bad:
        for name in good.namelist():
            cut = fault == "weights" and name.endswith(".pt")
            bad.writestr(name, good.read(name)[: 999 if cut else None])
    hidden = {"PYTHONPATH": str(fake_gpu.without(tmp_path, "PIL"))} if fault == "Pillow" else None
    with plain_torchserve(tmp_path, environment=hidden) as server:
        for reply in (post(server, "up", b"x"), post(server, "up", saved(photo())), ping(server)):
            assert reply.status_code == 503 and hint in reply.json()["message"]


@pytest.mark.slow
def test_the_shipped_config_outside_a_checkout_warns_and_never_calls_a_broken_model_healthy(
    archive, tmp_path
):
    with plain_torchserve(archive.parent, in_checkout=False) as server:
        assert post(server, "up", saved(photo())).ok
        eventually(lambda: "`pixserve config`" in server.log.read_text())
    with zipfile.ZipFile(archive) as good, zipfile.ZipFile(tmp_path / "up.mar", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name)[: 999 if name.endswith(".pt") else None])
    with plain_torchserve(tmp_path, in_checkout=False) as server:
        server.process.wait(120)
        assert "cut off" in server.log.read_text() and "`pixserve config`" in server.log.read_text()


@pytest.mark.slow
def test_the_shipped_config_leaves_other_handlers_their_parsed_json(tmp_path):
    theirs = write(tmp_path / "h.py", "handle = lambda data, _: data and [data[0]['body']['a']]")
    archive_plainly(tmp_path, "theirs", theirs)
    echo = "load_model = str\npredict = lambda model, payload: bytes(payload)"
    pixserve.build(
        UPSCALER, tmp_path / "ours.mar", name="ours", script=write(tmp_path / "s/s.py", echo)
    )
    with plain_torchserve(tmp_path) as server:
        options = {"body": b'{"a":  "b"}', "headers": {"Content-Type": "application/json"}}
        assert post(server, "theirs", **options).text == "b"
        assert post(server, "ours", **options).content == options["body"]
        assert "plugins_path, which" not in server.log.read_text()


@pytest.mark.slow
def test_ping_names_an_archive_that_did_not_open(tmp_path):
    (tmp_path / "cut.mar").write_bytes(b"PK\3\4")
    with plain_torchserve(tmp_path, "m=cut.mar") as server:
        assert ping(server).status_code == 503 and "cut.mar" in ping(server).json()["message"]
    with plain_torchserve(tmp_path, None) as server:
        assert ping(server).status_code == 503 and "No model" in ping(server).json()["message"]


@pytest.mark.slow
def test_the_plain_archiver_route(tmp_path):
    settings = "pixserve:\n  runtime: torch\n  precision: fp32\n  max_side: 99"
    config = write(tmp_path / "model-config.yaml", settings)
    archive_plainly(tmp_path, "sharp", SHARPEN, "--config-file", config)
    with plain_torchserve(tmp_path, "sharp.mar", config=command("config").stdout) as server:
        eventually(lambda: ping(server).ok)
        assert decibels(post(server, "sharp", saved(photo())).content, sharpened()) > 60
        page = requests.get(f"{server.url}/ui")
        assert "<title>" in page.text and "'self'" in page.headers["Content-Security-Policy"]
        assert "javascript" in requests.get(f"{server.url}/ui/app.js?1").headers["Content-Type"]
        assert requests.get(f"{server.url}/ui/models").json() == {"models": [{"name": "sharp"}]}
        assert requests.get(f"{server.url}/ui/absent.js").json()["type"] == "NotFound"
        assert "/ping" in requests.get(f"{server.url}/openapi.json").json()["paths"]
        assert pixels_of(post(server, "sharp", saved(photo(200, 200))).content).shape[0] == 198


@pytest.mark.slow
def test_serve_takes_anothers_archive_as_it_is(tmp_path):
    echo = write(tmp_path / "echo.py", "def handle(data, _):\n  return data and [data[0]['body']]")
    with pixserve.serve(archive_plainly(tmp_path, "echo", echo), port=0) as server:
        assert np.array_equal(pixels_of(post(server, "echo", saved(photo())).content), photo())
        for route in ("explanations/echo", "predictions/echo/1.0", "echo/predict"):
            assert requests.post(f"{server.url}/{route}", b"\xff").content == b"\xff"
        assert post(server, "echo", files={"other": b"x"}).json()["type"] == "InferenceError"
    broken = write(tmp_path / "broken.py", "def handle(data, _):\n  return Image.open(data)")
    with pytest.raises(ModelUnavailable, match="NameError: name 'Image'"):
        pixserve.serve(archive_plainly(tmp_path, "broken", broken), port=0)


@pytest.mark.slow
def test_no_request_waits_for_a_worker_that_torchserve_gave_up_on(tmp_path):
    stuck = write(
        tmp_path / "h.py", "import time\nhandle = lambda data, _: data and time.sleep(999)"
    )
    config = write(tmp_path / "c.yaml", "maxRetryTimeoutInSec: 0")
    model = archive_plainly(tmp_path, "m", stuck, "--config-file", config)
    with ThreadPoolExecutor(3) as clients, pixserve.serve(model, port=0, drain_seconds=0) as server:
        asked = [clients.submit(post, server, "m", b"x") for _ in range(3)]
        eventually(lambda: metric(server, "PixserveQueued") == 2)
        os.kill(*server.worker_pids(), signal.SIGKILL)
        errors = sorted(reply.result().json()["type"] for reply in asked)
        assert errors == ["ModelUnavailable", "ModelUnavailable", "WorkerDied"]
