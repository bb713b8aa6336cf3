"""The released ways to serve besides `pixserve.serve`: plain TorchServe, and a container."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import requests

from pixserve.serving.ports import reserve
from tests.compat.released import PLAIN, PROBE, V1, status_of
from tests.servers import BIN, plain_torchserve, post
from tests.support import decibels, eventually, pixels_of, write

PNG = (V1 / "photo.png").read_bytes()


def is_healthy(url):
    try:
        return requests.get(f"{url}/ping", timeout=60).json() == {"status": "Healthy"}
    except requests.ConnectionError:
        return False


def test_plain_torchserve_serves_a_released_archive_and_one_of_its_own_archiver(tmp_path, capsys):
    store = tmp_path / "store"
    store.mkdir()
    shutil.copy(V1 / "upscaler.mar", store / "old.mar")
    with zipfile.ZipFile(V1 / "upscaler.mar") as archive:
        weights = archive.extract("model-weights/upscale-x2.pt", tmp_path)
    subprocess.run(
        [
            *(BIN / "torch-model-archiver", "--model-name", "probe", "--version", "1.0"),
            *("--serialized-file", weights, "--export-path", store),
            *("--handler", write(tmp_path / "probe.py", PROBE)),
            *("--config-file", write(tmp_path / "config.yaml", f"pixserve: {PLAIN}")),
        ],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        check=True,
    )
    assert status_of("config") == 0
    with plain_torchserve(store, config=capsys.readouterr().out) as server:
        eventually(lambda: is_healthy(server.url))
        assert decibels(post(server, "old", PNG).content, V1 / "upscaler.png") > 50
        reply = post(server, "probe", PNG)
        assert decibels(reply.content, V1 / "s3-result.png") > 50
        assert reply.headers["X-Pixserve-Steps"] == "pre run post"
        for path, kind in (("/ui", "text/html"), ("/openapi.json", "application/json")):
            page = requests.get(server.url + path, timeout=60)
            assert page.ok and kind in page.headers["Content-Type"]


def test_the_collector_that_released_config_files_name():
    program = [sys.executable, "-m", "pixserve.handlers.metrics"]
    said = subprocess.check_output(program, input=f"{os.getpid()}\n", text=True)
    metrics, workers = said.split("\n\n")
    assert re.search(r"^CPUUtilization\.Percent:[\d.]+\|#Level:Host\|#hostname:", metrics, re.M)
    assert re.fullmatch(rf"{os.getpid()}:\d+\n", workers)


def test_the_containers_entry_point_and_the_replace_command(tmp_path):
    with zipfile.ZipFile(V1 / "upscaler.mar") as archive:
        archive.extractall(tmp_path / "model")
    (port,) = reserve("127.0.0.1", 0, 0)
    url = f"http://127.0.0.1:{port}"
    variables = {
        "SAGEMAKER_BASE_DIR": str(tmp_path),
        "SAGEMAKER_BIND_TO_PORT": str(port),
        "PIXSERVE_SET": '{"max_side": 16}',
    }

    def invoke(query=""):
        return requests.post(f"{url}/invocations{query}", PNG, timeout=120)

    program = [sys.executable, "-m", "pixserve.container", "serve", "--host", "127.0.0.1"]
    with subprocess.Popen(program, env=os.environ | variables, stdout=-1, text=True) as process:
        try:
            assert url in process.stdout.readline()
            assert is_healthy(url)
            reply = invoke()
            assert pixels_of(reply.content).shape == (24, 32, 3)
            assert reply.headers["X-Pixserve-Hook"] == "mirror"
            assert invoke("?format=webp").headers["Content-Type"] == "image/webp"
            assert status_of("replace", V1 / "classifier.mar", "--port", port, "--force") == 0
            assert len(invoke().json()["predictions"]) == 2
        finally:
            process.terminate()
    assert process.returncode == 0
