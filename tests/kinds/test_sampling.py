"""`task=generate`: a seed gives one picture, whichever way it is asked for."""

import base64
import io
import subprocess
import sys

import numpy as np
import pytest
import requests
import torch
from openapi_spec_validator import validate
from torch import nn

import pixserve
from pixserve.handlers.errors import BadRequest, FileError, ModelError, SettingsError
from tests.kinds.networks import WEIGHTS, opened
from tests.servers import plain_torchserve, post
from tests.signatures.networks import exported
from tests.support import eventually
from tests.viewer import DATA, needs_data

MNIST = {"model": WEIGHTS / "mnist_generator.onnx", "task": "generate"}
CLASSES = """
import torch
from torch import nn

class Dcgan(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.ConvTranspose2d(24, 3, 16, bias=False), nn.Tanh())
    def forward(self, input):
        return self.main(input * 8)

class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(5, 4), nn.Linear(20, 256)
    def forward(self, noise, labels, psi: float = 1.0):
        joined = torch.cat([noise * psi, self.table(labels)], 1)
        return (6 * self.dense(joined)).sigmoid().view(-1, 1, 16, 16)

class Grainy(nn.Module):
    z_dim, c_dim = 12, 3
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(15, 768)
    def forward(self, z, c):
        plain = self.dense(torch.cat([z, c], 1)).view(-1, 3, 16, 16)
        return (plain + torch.randn_like(plain) + torch.empty_like(plain).normal_()).tanh()
"""


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def from_class(folder, name, **settings):
    (folder / "gans.py").write_text(CLASSES)
    exec(CLASSES, names := {})
    torch.manual_seed(0)
    torch.save((module := names[name]().eval()).state_dict(), weights := folder / f"{name}.pt")
    given = {"model_file": f"{folder / 'gans.py'}:{name}", "task": "generate"} | settings
    return module, pixserve.load(weights, **given)


def assert_shows(image, tensor, low):
    levels = ((tensor[0].detach() - low) / (1 - low) * 255).permute(1, 2, 0).numpy()
    assert np.abs(np.asarray(image) - levels).max() <= 0.51


def assert_is_the_three(image):
    right = opened((DATA.parent / "cases/generator-seed/right.png").read_bytes()).convert("RGB")
    assert np.abs(np.asarray(image, int) - np.asarray(right)).max() <= 1


def test_a_class_file_needs_no_shapes(tmp_path):
    module, model = from_class(tmp_path, "Dcgan")
    for seed in 0, 7, 2**53:
        assert_shows(model(seed), module(noise(seed, 1, 24, 1, 1)), -1)
    assert model(3, output_width=40).size == (40, 40)
    assert model().tobytes() != model().tobytes()


def test_a_class_is_an_index_and_optional_numbers_are_parameters(tmp_path):
    module, model = from_class(tmp_path, "Conditional")
    assert_shows(
        model(seed=1, labels=4, psi=0.5), module(noise(1, 1, 16), torch.tensor([4]), 0.5), 0
    )
    for wrong in -1, 5:
        with pytest.raises(BadRequest, match="from 0 to 4"):
            model(1, labels=wrong)


def test_a_networks_own_noise_follows_the_seed(tmp_path):
    module, model = from_class(tmp_path, "Grainy")
    before = torch.get_rng_state()
    image = model(9, c=2)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(9)
    assert_shows(image, module(torch.randn(1, 12), torch.eye(3)[2:]), -1)


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "traced.pt", "scripted.pt"])
def test_each_kind_of_export(tmp_path, name):
    module = from_class(tmp_path, "Dcgan")[0].main
    module[0].weight.data *= 8
    path = exported(module, {"z": torch.zeros(1, 24, 1, 1)}, tmp_path / name)
    assert_shows(pixserve.load(path, task="generate")(5), module(noise(5, 1, 24, 1, 1)), -1)


def test_what_cannot_be_known_is_asked_for(tmp_path):
    class Two(nn.Module):
        def forward(self, a, b):
            return (a + 0 * b).view(1, 1, 8, 8) / 50 + 0.5

    class Random(nn.Module):
        def forward(self, z):
            return (z + torch.randn_like(z)).view(1, 1, 8, 8).tanh()

    path = exported(Two(), dict.fromkeys("ab", torch.zeros(1, 64)), tmp_path / "two.onnx")
    assert "task=generate" in pixserve.load(path).describe()["warnings"][0]
    with pytest.raises(SettingsError, match="kind: noise"):
        pixserve.load(path, task="generate")
    told = {"task": "generate", "inputs": {"a": {"kind": "noise"}}}
    with pytest.raises(SettingsError, match="what is black"):
        pixserve.load(path, **told)
    model = pixserve.load(path, range="0..1", **told)
    assert_shows(model(2, b=np.ones(64)), noise(2, 1, 1, 8, 8) / 50 + 0.5, 0)
    with pytest.raises(BadRequest, match="has 3 values"):
        model(2, b=[1, 2, 3])
    path = exported(Random(), {"z": torch.zeros(1, 64)}, tmp_path / "random.onnx")
    with pytest.raises(ModelError, match="noise of its own"):
        pixserve.load(path, task="generate")


@needs_data
@pytest.mark.slow
def test_over_http(tmp_path):
    chain = tmp_path / "large.yaml"
    chain.write_text(f"steps:\n- model: {MNIST['model']}\n  task: generate\n- model: upscale-x2\n")
    with pixserve.serve({"m": MNIST, "large": chain}, port=0) as server:
        url, asked, hot = (
            server.prediction_url("m"),
            {"seed": 7, "label": 3},
            np.eye(10)[3].tolist(),
        )
        for way in (
            {"params": asked},
            {"json": asked},
            {"data": asked},
            {"files": {key: (None, str(value)) for key, value in asked.items()}},
            {"json": {"seed": 7, "label": hot}},
            {"headers": {"X-Amzn-SageMaker-Custom-Attributes": "seed=7,label=3"}},
        ):
            assert_is_the_three(opened(requests.post(url, **way).content))
        assert_is_the_three(pixserve.Client(server.url, "m").generate(7, label=3))
        assert pixserve.Client(server.url, "large").generate(7, label=3).size == (64, 64)
        for label in 3, hot:
            rows = [{"seed": seed, "label": label} for seed in (1, 7)]
            _, second = requests.post(url, json={"instances": rows}).json()["predictions"]
            assert_is_the_three(opened(base64.b64decode(second["b64"])))

        drawn = requests.post(url, params={"label": 3})
        again = requests.post(url, params={"label": 3, "seed": drawn.headers["X-Pixserve-Seed"]})
        assert drawn.content == again.content
        job = requests.post(url, params=asked, headers={"Prefer": "respond-async"}).json()
        assert_is_the_three(opened(pixserve.Client(server.url).result(job["id"])))
        for way, words in (
            ({"params": {"seed": 7}}, "also needs label"),
            ({"params": {"seed": -1, "label": 3}}, "seed is"),
            ({"params": {"label": 10}}, "from 0 to 9"),
            ({"params": asked | {"strength": 0.5}}, "takes no photo"),
            ({"params": asked | {"format": "mp4"}}, "draws stills"),
            ({"params": asked, "data": drawn.content}, "takes no file"),
        ):
            reply = requests.post(url, **way)
            assert (reply.status_code, words in reply.text) == (400, True), reply.text
        validate(requests.get(f"{server.url}/openapi.json").json())


@needs_data
def test_run_takes_seeds_and_goes_on(tmp_path):
    command = [sys.executable, "-m", "pixserve", "run", MNIST["model"], "5-7", "9"]
    subprocess.run(
        [*command, "--set", "task=generate", "--param", "label=3", "-o", tmp_path], check=True
    )
    assert_is_the_three(opened((tmp_path / "seed-0007.png").read_bytes()))
    report = pixserve.run(inputs=range(10), output=tmp_path, label="3", **MNIST)
    assert (len(report.written), len(report.skipped)) == (6, 4)
    pixserve.run(inputs=7, output=tmp_path / "one.npy", label=3, **MNIST)
    assert_is_the_three(np.load(io.BytesIO((tmp_path / "one.npy").read_bytes())))
    for inputs, words in ("9-2", "rising"), ("0-100000", "over 100,000"), (tmp_path, "is none"):
        with pytest.raises(SettingsError, match=words):
            pixserve.run(inputs=inputs, output=tmp_path / "more", label=3, **MNIST)
    with pytest.raises(FileError, match="need a folder"):
        pixserve.run(inputs="1-2", output=tmp_path / "one.png", label=3, **MNIST)


@needs_data
@pytest.mark.slow
def test_from_an_archive_on_stock_torchserve(tmp_path):
    pixserve.build(output=tmp_path / "m.mar", name="m", **MNIST)
    config = "disable_token_authorization=true\ndefault_workers_per_model=1"
    with plain_torchserve(tmp_path, config=config, in_checkout=False) as server:
        eventually(lambda: post(server, "m", json={"label": 1}).ok)
        assert_is_the_three(opened(post(server, "m", json={"seed": 7, "label": 3}).content))
        headers = {"X-Pixserve-Seed": "7", "X-Pixserve-Label": "3"}
        assert_is_the_three(opened(post(server, "m", headers=headers).content))
