"""`--script` through real servers, and SageMaker's limits on an archive."""

import io
import zipfile

import numpy as np
import pytest
from PIL import ImageOps

import pixserve
from pixserve.archiver.model import resolve
from pixserve.handlers.errors import ModelError
from pixserve.serving.server import Server
from tests import fake_gpu
from tests.servers import metric, ping, plain_torchserve, post
from tests.support import UPSCALER, decibels, eventually, photo, pixels_of, quickly, saved, write

PLAIN = """
    import json, os
    from helper import shout
    import tiny_requirement

    def load_model(modelpath):
        return open(os.path.join(modelpath, "greeting.txt")).read() + open("end.txt").read()

    def predict(model, payload):
        return [model, shout(json.loads(payload)["name"]), tiny_requirement.VALUE]
"""
HOOKS = """
    import json

    def model_fn(model_dir):
        return 3

    def input_fn(body, content_type, context):
        return json.loads(body), context.get_request_header(0, "X-Who")

    def predict_fn(data, model):
        return data[0] * model, data[1]

    def output_fn(prediction, accept):
        return f"{prediction[0] + 0} é {prediction[1]}", "text/x-é\\nfine"
"""
BORROWED = """
    from PIL import ImageOps
    from pixserve.handlers.sagemaker import hooks
    from pixserve.handlers.sagemaker.hooks import input_fn, model_fn, output_fn

    def predict_fn(picture, model):
        return ImageOps.mirror(hooks.predict_fn(picture, model).to_pil())
"""
IMAGE = """
    import io, torch
    from PIL import Image, ImageOps

    def load_model(path):
        return torch.load(path)

    def predict(model, payload):
        return ImageOps.invert(Image.open(io.BytesIO(payload)))
"""


def tiny_wheel(folder):
    path = folder / "tiny_requirement-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny_requirement.py", "VALUE = 7")
        info = "tiny_requirement-1.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny-requirement\nVersion: 1"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    write(folder / "model/greeting.txt", "hello")
    write(folder / "code/helper.py", "shout = str.upper")
    archive = pixserve.build(
        folder / "model",
        folder / "plain.tar.gz",
        name="plain",
        script=write(folder / "code/plain.py", PLAIN),
        extra_files=write(folder / "code/end.txt", "!"),
        requirements=write(folder / "r.txt", f"numpy\n{tiny_wheel(folder)}"),
        warm_up=write(folder / "request.json", '{"name": "a"}'),
    )
    (folder / "code/helper.py").unlink()
    hooks = {"script": write(folder / "hooks.py", HOOKS), "settings": {"batch_size": 2}}
    # A SageMaker folder whose script leaves every hook but one to the defaults.
    write(folder / "theirs/code/inference.py", "import torch\nmodel_fn = lambda _: torch.nn.ReLU()")
    models = [
        resolve(archive, folder),
        resolve(UPSCALER, folder, name="hooks", **hooks),
        resolve(folder / "theirs", folder),
    ]
    with Server(models, port=0) as running:
        yield running


def test_load_model_and_predict(server):
    reply = post(server, "plain", json={"name": "zoë"})
    assert (
        reply.json() == ["hello!", "ZOË", 7] and reply.headers["Content-Type"] == "application/json"
    )
    error = post(server, "plain", json={})
    assert error.status_code == 500 and "plain.py line 10: KeyError" in error.json()["message"]
    assert eventually(lambda: metric(server, "PixserveErrors", ModelName="plain")) == 1


def test_sagemakers_hooks(server):
    reply = post(server, "hooks", json=5, headers={"X-Who": "me"})
    assert (reply.content.decode(), reply.headers["Content-Type"]) == ("15 é me", "text/x-??fine")
    assert post(server, "hooks", b"{").status_code == 400
    assert post(server, "hooks", json="text").status_code == 500
    assert ping(server).ok


def test_the_toolkits_defaults_without_pickle(server):
    def npy(array):
        file = io.BytesIO()
        np.save(file, array)
        headers = dict.fromkeys(["Content-Type", "Accept"], "application/x-npy")
        return post(server, "theirs", file.getvalue(), headers=headers)

    assert post(server, "theirs", json=[[-1, 2]]).json() == [[0, 2]]
    csv = dict.fromkeys(["Content-Type", "Accept"], "text/csv")
    assert (
        post(server, "theirs", "-1,2\r\n3,4".encode("utf-8-sig"), headers=csv).text
        == "0.0,2.0\n3.0,4.0\n"
    )
    assert np.load(io.BytesIO(npy(np.array([-1.0, 3])).content)).tolist() == [0, 3]
    assert npy(np.array([{}], object)).status_code == 400


@pytest.mark.slow
def test_a_script_may_borrow_our_hooks_where_pixserve_is_absent(tmp_path):
    script = write(tmp_path / "inference.py", BORROWED)
    pixserve.build(UPSCALER, tmp_path / "store/m.mar", name="m", script=script)
    bare = {"PYTHONPATH": str(fake_gpu.without(tmp_path, "pixserve"))}
    bare["PIXSERVE_SET"] = '{"precision": "fp32"}'  # the hooks see only the weights' folder
    config = "disable_token_authorization=true"
    with plain_torchserve(tmp_path / "store", config=config, environment=bare) as running:
        reply = post(running, "m", saved(photo()), headers={"Accept": "image/png"})
    assert decibels(reply.content, ImageOps.mirror(quickly()(photo()))) > 45


def test_a_script_runs_on_files(tmp_path):
    script, source = write(tmp_path / "s.py", IMAGE), tmp_path / "a.png"
    source.write_bytes(saved(photo()))
    assert not pixserve.run(UPSCALER, source, tmp_path / "b.png", script=script).failed
    assert np.array_equal(pixels_of(tmp_path / "b.png"), 255 - photo())


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (
            "def model_fn(d): open(d + '/model.pt/model.pt')",
            r"line 1: FileNotFound.*holds upscale-x2\.pt",
        ),
        (
            "load_model = str\ndef predict(model, payload): return Image.open(payload)",
            "line 2: NameError",
        ),
        (
            "model_fn = lambda d: d\ninput_fn = lambda b, c: [b]\npredict_fn = lambda d, m: d.a",
            "line 3: Attr",
        ),
        ("def main(): pass", "has no hooks"),
    ],
)
@pytest.mark.slow
def test_a_broken_script_is_not_built(tmp_path, text, hint):
    with pytest.raises(ModelError, match=hint):
        pixserve.build(UPSCALER, tmp_path / "m.mar", script=write(tmp_path / "s.py", text))
    assert not (tmp_path / "m.mar").exists()


def test_a_requirement_that_cannot_be_had_is_named(tmp_path):
    wanted = write(tmp_path / "r.txt", "--no-index\nnot-a-package==9")
    with pytest.raises(ModelError, match=r"r\.txt.*not-a-package"):
        pixserve.build(UPSCALER, tmp_path / "m.mar", requirements=wanted)
