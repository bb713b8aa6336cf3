"""The model.tar.gz for AWS's Ray Serve image, started as the image's entry point starts it."""

from contextlib import contextmanager

import pytest
import requests
from werkzeug import Response

import pixserve
from pixserve.archiver.layout import add_ray_files
from pixserve.archiver.unpacking import unpack
from pixserve.handlers import errors
from pixserve.serving.ports import reserve
from tests.contract.gates import QUICK, gated
from tests.ray_engine.nodes import ray_nodes
from tests.sagemaker.cloud import ROLE, refusal
from tests.sagemaker.conftest import cloud  # noqa: F401
from tests.support import UPSCALER, decibels, eventually, photo, pixels_of, quickly, saved, write

SERVE = ("-c", "from ray.serve.scripts import cli; cli()")


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    path = tmp_path_factory.mktemp("ray") / "model.tar.gz"
    return pixserve.build("upscale-x2", path, engine="ray", **QUICK)


@contextmanager
def as_the_image(folder, environment):
    """Yields the URL that the image's adapter posts to, once its /ping would be 200."""
    port = reserve("127.0.0.1", 0, 0)[0]
    with ray_nodes() as nodes:
        nodes.variables |= environment | {"PYTHONPATH": str(folder)}
        nodes.add(cores=2)
        nodes.run(*SERVE, "start", "--http-host=127.0.0.1", f"--http-port={port}")
        running = nodes.start(*SERVE, "run", folder / "config.yaml")

        def is_healthy():
            assert running.poll() is None
            return requests.get(f"http://127.0.0.1:{port}/-/healthz", timeout=60).ok

        eventually(is_healthy, 400)
        yield f"http://127.0.0.1:{port}/"


@pytest.mark.slow
def test_a_deploy_answers_in_the_image(cloud, tarball, tmp_path):  # noqa: F811
    def adapter(request, _):
        """Passes on the body and two headers, and nothing else."""
        if not started:
            container = cloud.container("upscale-x2")
            (tmp_path / "sent.tar.gz").write_bytes(cloud.read(container["ModelDataUrl"]))
            (folder := tmp_path / "model").mkdir()
            unpack(tmp_path / "sent.tar.gz", folder)
            started.append(
                cloud.servers.enter_context(as_the_image(folder, container["Environment"]))
            )
        headers = {name: request.headers[name] for name in ("Content-Type", "Accept")}
        reply = requests.post(started[0], request.data, headers=headers, timeout=400)
        if reply.ok:
            return Response(reply.content, content_type=reply.headers["Content-Type"])
        original = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text}
        return refusal("ModelError", "Received an error from the model.", 424, **original)

    started, cloud.overrides["Invoke"] = [], adapter
    options = {"instance_type": "ml.c5.xlarge", "role": ROLE, "skip_check": True}
    predictor = pixserve.deploy(tarball, engine="ray", **options)
    assert cloud.container("upscale-x2")["Image"].endswith("/ray:serve-ml-sagemaker-cpu-v1")
    assert decibels(predictor.predict(photo()), quickly()(photo())) >= 50
    assert predictor.predict(photo(40, 56), max_side=28, format="jpeg").size == (56, 40)
    newer = {"Accept": "image/png", "X-Amzn-SageMaker-Custom-Attributes": "max_side=28"}
    reply = requests.post(started[0], saved(photo(40, 56)), headers=newer, timeout=400)
    assert pixels_of(reply.content).shape == (40, 56, 3)
    with pytest.raises(errors.CorruptImage):
        predictor.predict(saved(photo())[:200])
    predictor.delete()
    assert cloud.inventory() == []


def test_the_tarball_is_an_archive_like_the_others(tarball, tmp_path):
    assert decibels(pixserve.load(tarball)(photo()), quickly()(photo())) >= 50
    with pytest.raises(errors.FileError, match=r"takes a \.tar\.gz"):
        pixserve.build(UPSCALER, tmp_path / "model.mar", engine="ray")


def test_a_gpu_gets_its_image_and_host(cloud, tarball, capsys):  # noqa: F811
    options = {"instance_type": "ml.g5.xlarge", "role": ROLE, "skip_check": True, "engine": "ray"}
    pixserve.deploy(tarball, dry_run=True, **options)
    plan = capsys.readouterr().out
    assert "ray:serve-ml-sagemaker-cuda-v1" in plan and "inference-gpu-3-1" in plan
    newest = {"instance_type": "ml.g7e.2xlarge", "asynchronous": True}
    pixserve.deploy(tarball, dry_run=True, **options | newest)
    plan = capsys.readouterr().out
    assert '"RAYSERVE_BACKEND_TIMEOUT": "3600"' in plan and "inference-gpu-4-1" in plan
    with pytest.raises(errors.SettingsError, match="one model an endpoint"):
        pixserve.deploy([tarball, UPSCALER], **options)


@pytest.mark.slow
def test_a_local_deploy_is_checked_against_the_ray_image(tmp_path):
    script = "import fastapi\ndef load_model(path): pass\ndef predict(model, body): return 'hi'"
    options = {"script": write(tmp_path / "s.py", script), "instance_type": "local"}
    with pytest.raises(errors.ModelError, match="fastapi"):
        pixserve.deploy(UPSCALER, **options)
    predictor = pixserve.deploy(UPSCALER, engine="ray", **options)
    try:
        assert predictor.invoke(b"") == b"hi"
    finally:
        predictor.delete()


@pytest.mark.slow
def test_a_broken_model_tells_the_caller_why(tmp_path):
    (folder := tmp_path / "model").mkdir()
    unpack(gated(tmp_path / "m.tar.gz", load="1 / 0"), folder)
    add_ray_files(folder, "m")
    with as_the_image(folder, {"PIXSERVE_ENDPOINT": "realtime"}) as url:
        reply = requests.post(url, "{}", timeout=400)
    assert reply.status_code == 503 and "ZeroDivisionError" in reply.json()["message"]
