"""Further inputs and chains on both engines, on stock TorchServe and on AWS's toolkit."""

import subprocess

import pytest
import requests
import torch
from openapi_spec_validator import validate

import pixserve
from pixserve.client.payloads import with_keywords
from pixserve.handlers.errors import BadRequest
from tests import fake_gpu
from tests.servers import BIN, ENGINES, plain_torchserve, post
from tests.signatures import networks
from tests.signatures.networks import PHOTOS, PLAIN, YUNET
from tests.signatures.test_inputs import FORM, GUIDE, MASK, MIXED, PHOTO
from tests.support import UPSCALER, command, decibels, quickly, saved, write
from tests.toolkit import real_toolkit
from tests.viewer import needs_data

FURTHER = {"guide": GUIDE, "mask": MASK}
STOCK = "disable_token_authorization=true"
MIXER = """
    import torch

    class Mixer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1))

        def forward(self, image, guide, mask, level: float = 1.0):
            return (image * mask + guide * (1 - mask)) * level * self.gain
"""


@pytest.fixture(scope="module")
def mixer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixer")
    torch.save({"gain": torch.ones(1)}, folder / "mix.pt")
    options = {"model_file": write(folder / "mixer.py", MIXER), "range": "0..1", **PLAIN}
    return pixserve.build(folder / "mix.pt", folder / "model.tar.gz", **options)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_query_the_client_and_openapi(mixer, engine):
    with pixserve.serve(mixer, port=0, engine=engine, token="a-secret-of-some-length") as server:
        bearer = {"Authorization": "Bearer a-secret-of-some-length"}
        reply = post(
            server, "mix", files=FORM, params={"level": 0.6, "strenght": 1}, headers=bearer
        )
        assert decibels(reply.content, MIXED) > 55
        assert reply.headers["X-Pixserve-Ignored"] == "strenght (did you mean strength?)"

        client = pixserve.Client(server.url, token="a-secret-of-some-length")
        assert decibels(client.predict(PHOTO, guide=GUIDE, mask=MASK, level=0.6), MIXED) > 55
        with pytest.raises(BadRequest, match="did you mean level"):
            client.predict(PHOTO, guide=GUIDE, mask=MASK, levl=0.6)

        validate(described := requests.get(f"{server.url}/openapi.json", headers=bearer).json())
        body = described["paths"]["/predictions/mix"]["post"]["requestBody"]
        schema = body["content"]["multipart/form-data"]["schema"]
        assert schema["required"] == ["image", "guide", "mask"]
        assert schema["properties"]["level"]["default"] == 1
        assert "/predictions/mix" not in requests.get(f"{server.url}/openapi.json").text


@pytest.mark.slow
def test_deploy_checks_it_and_the_predictor_sends_them(mixer):
    predictor = pixserve.deploy(mixer, instance_type="local")
    try:
        assert decibels(predictor.predict(PHOTO, guide=GUIDE, mask=MASK, level=0.6), MIXED) > 55
    finally:
        predictor.delete()


@pytest.mark.slow
def test_awss_toolkit_passes_them_on(mixer):
    with real_toolkit(mixer) as toolkit:
        attributes = {"X-Amzn-SageMaker-Custom-Attributes": "level=0.6"}
        url, body = f"{toolkit.url}/invocations", with_keywords(FORM["image"], FURTHER)
        for content in ({"files": FORM}, {"data": body}):
            reply = requests.post(url, headers=attributes, timeout=300, **content)
            assert decibels(reply.content, MIXED) > 55


@pytest.mark.slow
def test_run_on_ray_takes_them(mixer, tmp_path):
    (tmp_path / "in.png").write_bytes(saved(PHOTO))
    inputs = FURTHER | {"level": 0.6}
    pixserve.run(mixer, tmp_path / "in.png", tmp_path / "out.png", engine="ray", **inputs)
    assert decibels(tmp_path / "out.png", MIXED) > 55


@pytest.mark.slow
@needs_data
def test_faces_and_then_an_upscaler_in_one_archive_everywhere(tmp_path):
    steps = f"""
        precision: fp32
        runtime: native
        steps:
          - model: {networks.WEIGHTS}/animeganv2_hayao.pt
            region: faces
            face_detector: {YUNET}
          - model: upscale-x2
    """
    chain, photo = write(tmp_path / "app.yaml", steps), (PHOTOS / "astronaut.png").read_bytes()
    expected, scores = pixserve.load(chain)(photo), {}
    assert expected.size == (1024, 1024) and decibels(expected, quickly()(photo)) < 35
    mar, tar = (pixserve.build(chain, tmp_path / name) for name in ("app.mar", "model.tar.gz"))
    assert pixserve.check(tar).ok
    for engine in ("torchserve", "ray"):
        with pixserve.serve(mar, port=0, engine=engine) as server:
            scores[engine] = decibels(post(server, "app", photo).content, expected)
    bare = {"PYTHONPATH": str(fake_gpu.without(tmp_path, "pixserve"))}
    with plain_torchserve(tmp_path, "app.mar", config=STOCK, environment=bare) as server:
        scores["stock"] = decibels(post(server, "app", photo).content, expected)
    with real_toolkit(tar) as toolkit:
        reply = requests.post(f"{toolkit.url}/invocations", data=photo, timeout=300)
        scores["toolkit"] = decibels(reply.content, expected)
    assert min(scores.values()) > 60, scores


@pytest.mark.slow
def test_stock_torchserve_with_our_handler_file_and_with_load_in_a_script(mixer, tmp_path):
    script = """
        import pixserve

        def load_model(folder):
            plain = {"runtime": "torch", "precision": "fp32"}
            return pixserve.load(folder, **plain), pixserve.load("upscale-x2", **plain)

        def predict(models, payload):
            return models[1](models[0](payload, output_scale=1))
    """
    store = tmp_path / "store"
    pixserve.build(UPSCALER, store / "s.mar", name="s", script=write(tmp_path / "s.py", script))
    pixserve.build(mixer, store / "mix.mar")
    bare = {"PYTHONPATH": str(fake_gpu.without(tmp_path, "pixserve"))}
    with plain_torchserve(store, config=STOCK, environment=bare) as server:
        expected = quickly()(quickly()(PHOTO, output_scale=1))
        assert decibels(post(server, "s", saved(PHOTO)).content, expected) > 60
        assert decibels(post(server, "mix", {"level": 0.6}, files=FORM).content, MIXED) > 55

    handler = command("config", "--handler").stdout.strip()
    config = write(tmp_path / "c.yaml", "pixserve: {runtime: torch, precision: fp32}")
    flags = ["--model-name=up", "--version=1", f"--serialized-file={UPSCALER}"]
    flags += [f"--handler={handler}", f"--config-file={config}", f"--export-path={tmp_path}"]
    subprocess.run([BIN / "torch-model-archiver", *flags], check=True)
    with plain_torchserve(tmp_path, "up.mar", config=STOCK) as server:
        assert decibels(post(server, "up", saved(PHOTO)).content, quickly()(PHOTO)) > 60
