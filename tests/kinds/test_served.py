"""Trained models give their right answers over HTTP, through `run` and on stock TorchServe."""

import io
import json

import numpy as np
import pytest
import requests
from openapi_spec_validator import validate

import pixserve
from pixserve.handlers.errors import UnsupportedMedia
from tests.kinds.networks import PHOTOS, WEIGHTS, file_of, opened, yolo
from tests.kinds.test_objects import FOUND, ROWS, WIDE, rows_of
from tests.servers import plain_torchserve, post
from tests.support import eventually, saved
from tests.viewer import needs_data

pytestmark = needs_data

PASCAL = [f"class {n}" for n in range(21)]
PASCAL[8], PASCAL[15] = "cat", "person"
MODELS = {
    "classes": {"model": WEIGHTS / "deeplabv3_pascal_quant.tflite", "labels": PASCAL},
    "depth": {"model": WEIGHTS / "tcmonodepth_192x320.onnx", "task": "depth"},
}


def photo_named(name):
    return next(PHOTOS.glob(f"{name}.*"))


def check_all(ask):
    """`ask` takes a model's name, a photo's path and options, and returns the result's bytes."""
    for name, index, share in ("grace_hopper", 15, 0.656), ("chelsea", 8, 0.773):
        image = opened(ask("classes", path := photo_named(name)))
        assert (image.mode, image.size) == ("P", opened(path.read_bytes()).size)
        assert np.mean(np.asarray(image) == index) == pytest.approx(share, abs=0.002)
    cut = opened(ask("classes", photo_named("grace_hopper"), keep="person"))
    assert np.asarray(cut)[..., 3].mean() / 255 == pytest.approx(0.656, abs=0.01)

    image = opened(ask("depth", photo_named("astronaut")))
    floats = np.load(io.BytesIO(ask("depth", photo_named("astronaut"), format="npy")))
    # Enlarging softens the lowest pixel, so the ends are read at the network's own size.
    own = ask("depth", photo_named("astronaut"), output_width=320, output_height=192)
    ends = [*map(float, opened(own).info["Depth-Range"].split(","))]
    assert [*ends, floats.mean()] == pytest.approx([0.043, 1.194, 0.692], abs=0.001)
    least, most = map(float, image.info["Depth-Range"].split(","))
    assert np.abs(np.asarray(image) / 65535 * (most - least) + least - floats).max() < 1e-4


def test_over_http(tmp_path):
    vector = {
        "model": file_of(tmp_path, lambda x: x.mean((2, 3))),
        "task": "embedding",
        "range": "0..1",
    }
    models = MODELS | {"objects": yolo(tmp_path / "yolo.onnx", ROWS), "vector": vector}
    with pixserve.serve(models, port=0) as server:
        check_all(
            lambda name, path, **more: post(server, name, path.read_bytes(), params=more).content
        )
        clients = {name: pixserve.Client(server.url, name) for name in models}
        assert (
            rows_of(vars(each) | {"box": [*each.box]} for each in clients["objects"].detect(WIDE))
            == FOUND
        )
        assert clients["vector"].embed(WIDE) == pytest.approx(WIDE.mean((0, 1)) / 255, abs=0.003)
        assert clients["depth"].predict(WIDE, format="npy").mode == "F"
        job = clients["classes"].submit(saved(WIDE))
        assert opened(clients["classes"].result(job)).mode == "P"
        with pytest.raises(UnsupportedMedia, match="Use `detect`"):
            clients["objects"].classify(WIDE)

        shown = {m["name"]: m for m in requests.get(f"{server.url}/ui/signatures").json()["models"]}
        assert (shown["classes"]["labels"], shown["classes"]["palette"][15]) == (PASCAL, "#c08080")
        assert (shown["objects"]["gives"], shown["depth"]["task"]) == ("objects", "depth")
        validate(described := requests.get(f"{server.url}/openapi.json").json())
        assert "schemas/Objects" in json.dumps(described["paths"]["/predictions/objects"])


def test_through_run(tmp_path):
    def ask(name, path, format="png", **more):
        target = tmp_path / f"out.{format}"
        assert not pixserve.run(inputs=path, output=target, params=more, **MODELS[name]).failed
        return target.read_bytes()

    check_all(ask)
    (tmp_path / "a.png").write_bytes(saved(WIDE))
    pixserve.run(yolo(tmp_path / "yolo.onnx", ROWS), [tmp_path / "a.png"], f"{tmp_path}/found/")
    assert rows_of(json.loads((tmp_path / "found/a.json").read_bytes())["objects"]) == FOUND


@pytest.mark.slow
def test_from_archives_on_stock_torchserve(tmp_path):
    for name, options in (MODELS | {"objects": {"model": yolo(tmp_path / "y.onnx", ROWS)}}).items():
        pixserve.build(output=tmp_path / f"{name}.mar", name=name, **options)
    config = "disable_token_authorization=true\ndefault_workers_per_model=1"
    with plain_torchserve(tmp_path, config=config, in_checkout=False) as server:

        def ask(name, path, **more):
            headers = {f"X-Pixserve-{key}": str(value) for key, value in more.items()}
            return post(server, name, path.read_bytes(), headers=headers).content

        eventually(lambda: post(server, "objects", saved(WIDE)).ok)
        check_all(ask)
        assert rows_of(post(server, "objects", saved(WIDE)).json()["objects"]) == FOUND
