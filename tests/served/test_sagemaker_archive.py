"""model.tar.gz under AWS's real toolkit, and in our own container's entry point."""

import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import requests

import pixserve
from pixserve.archiver.packing import pack
from pixserve.archiver.unpacking import unpack
from pixserve.serving.ports import reserve
from tests.servers import is_alive
from tests.support import decibels, eventually, noise, photo, pixels_of, quickly, saved, write
from tests.toolkit import real_toolkit


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("sagemaker") / "model.tar.gz"
    return pixserve.build("upscale-x2", path, precision="fp32")


@pytest.fixture
def unpacked(archive, tmp_path):
    (tmp_path / "model").mkdir()
    unpack(archive, tmp_path / "model")
    return tmp_path / "model"


def invoke(url, body, **headers):
    return requests.post(f"{url}/invocations", data=body, headers=headers, timeout=120)


def test_it_is_reproducible(archive, tmp_path):
    again = pixserve.build("upscale-x2", tmp_path / "m.tar.gz", precision="fp32")
    assert again.read_bytes() == archive.read_bytes()


@pytest.mark.slow
def test_replies_keep_to_the_platforms_limits_or_say_what_to_do(unpacked, tmp_path):
    write(unpacked / "code/inference.py", "a stale script that the SDK swapped in")
    pack(unpacked, tmp_path / "model.tar.gz")
    roomy = {"TS_MAX_RESPONSE_SIZE": "50000000"}
    with real_toolkit(tmp_path / "model.tar.gz", roomy) as toolkit:
        large = saved(noise(900, 900))
        refused = invoke(toolkit.url, large)
        assert refused.status_code == 413
        assert all(
            hint in refused.text for hint in ("6,291,456", "JPEG", "max_side", "asynchronous")
        )
        attributes = {"X-Amzn-SageMaker-Custom-Attributes": "format=jpeg"}
        assert pixels_of(invoke(toolkit.url, large, **attributes).content).shape == (1800, 1800, 3)
        assert "was replaced after the build" in toolkit.log.read_text()


IMPATIENT = """
    import dataclasses, pathlib, time
    from pixserve.handlers import ImageHandler

    class Impatient(ImageHandler):
        def warm_up(self):
            self.endpoint = self.endpoint and dataclasses.replace(self.endpoint, seconds=2)
            super().warm_up()

        def preprocess(self, picture):
            if picture.width == 9:
                time.sleep(1.5)
            return picture
"""


@pytest.mark.slow
def test_work_that_has_waited_past_the_endpoints_limit_is_dropped(tmp_path):
    options = {"handler": write(tmp_path / "h.py", IMPATIENT), "runtime": "torch"}
    archive = pixserve.build("upscale-x2", tmp_path / "m.tar.gz", precision="fp32", **options)
    with real_toolkit(archive) as toolkit, ThreadPoolExecutor(8) as callers:
        assert invoke(toolkit.url, saved(photo())).ok
        replies = list(callers.map(invoke, [toolkit.url] * 8, [saved(photo(9, 9))] * 8))
        assert invoke(toolkit.url, saved(photo())).ok
    dropped = [reply for reply in replies if not reply.ok]
    assert 4 <= len(dropped) <= 6
    assert all(reply.elapsed.total_seconds() > 2 and "not run" in reply.text for reply in dropped)


@pytest.mark.slow
def test_a_broken_model_takes_the_server_down_with_its_cause(unpacked, tmp_path):
    (unpacked / "model-weights/upscale-x2.pt").write_bytes(b"<html>")
    pack(unpacked, tmp_path / "model.tar.gz")
    with real_toolkit(tmp_path / "model.tar.gz") as toolkit:

        def is_gone():
            with suppress(requests.ConnectionError):
                return not requests.get(f"{toolkit.url}/ping", timeout=60)
            return True

        eventually(is_gone)
        assert "is an HTML web page" in toolkit.log.read_text()


@pytest.mark.slow
def test_the_toolkit_can_use_inference_py_alone(unpacked, tmp_path):
    """As when a repacking loses the manifest."""
    (unpacked / "MAR-INF/MANIFEST.json").unlink()
    pack(unpacked, tmp_path / "model.tar.gz")
    with real_toolkit(tmp_path / "model.tar.gz", {"SAGEMAKER_PROGRAM": "inference.py"}) as toolkit:
        reply = invoke(toolkit.url, saved(photo()), **{"Accept": "application/x-npy"})
    assert decibels(np.load(io.BytesIO(reply.content)), quickly()(photo())) > 45


@pytest.mark.slow
def test_the_container_entry_point(tmp_path):
    slow = write(
        tmp_path / "slow.py",
        """
        import time
        from pixserve.handlers import ImageHandler

        class Handler(ImageHandler):
            def inference(self, picture):
                time.sleep(0.5)
                return super().inference(picture)
        """,
    )
    options = {"handler": slow, "runtime": "torch", "precision": "fp32"}
    (tmp_path / "model").mkdir()
    unpack(pixserve.build("upscale-x2", tmp_path / "m.tar.gz", **options), tmp_path / "model")
    (port,) = reserve("127.0.0.1", 0, 0)
    platform = {"SAGEMAKER_BASE_DIR": str(tmp_path), "SAGEMAKER_BIND_TO_PORT": str(port)}
    words = [sys.executable, "-m", "pixserve.container", "serve", "--host", "127.0.0.1"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(words, env=os.environ | platform, stdout=subprocess.PIPE) as container:
        try:
            assert container.stdout.readline().startswith(b"Ready")
            family = psutil.Process(container.pid).children(recursive=True)
            assert requests.get(f"{url}/ping").ok
            assert decibels(invoke(url, saved(photo())).content, quickly()(photo())) > 45
            # Half a second for 0.1 MP makes 25 MP take over two minutes.
            too_slow = invoke(url, saved(np.zeros((5000, 5000), np.uint8)))
            assert too_slow.status_code == 413 and "off at 60 s. Ask for max_side=" in too_slow.text
        finally:
            container.send_signal(signal.SIGTERM)
    assert container.returncode == 0 and not any(map(is_alive, family))

    (tmp_path / "model/model-weights/upscale-x2.pt").write_bytes(b"")
    broken = subprocess.run(words, env=os.environ | platform, capture_output=True, timeout=120)
    assert broken.returncode == 1 and b"is empty" in broken.stderr
