"""task=objects and task=embedding."""

import base64
import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import pixserve
from pixserve.handlers.errors import InferenceError, ModelError, SettingsError
from tests.formats.graphs import ask, parsed
from tests.kinds.networks import Does, constant, load, yolo
from tests.signatures.networks import exported
from tests.support import photo, saved

ROWS = [
    [32, 32, 32, 16, 0.6, 0.1],
    [33, 32, 32, 16, 0.9, 0.1],
    [32, 32, 32, 16, 0.1, 0.3],
    [0, 20, 8, 16, 0.4, 0.0],
    [9, 30, 4, 4, 0.2, 0.1],
]
WIDE = photo(160, 320)
FOUND = [
    ("cat", 0.9, [85, 40, 245, 120]),
    ("cat", 0.4, [0, 0, 20, 60]),
    ("dog", 0.3, [80, 40, 240, 120]),
]


def rows_of(objects):
    return [(each["label"], round(each["score"], 4), each["box"]) for each in objects]


def test_an_ultralytics_export_needs_no_settings(tmp_path):
    model = pixserve.load(path := yolo(tmp_path / "m.onnx", ROWS))
    assert rows_of(parsed(ask(model, saved(WIDE)))["objects"]) == FOUND
    assert rows_of(pixserve.load(path, min_score=0.5)(WIDE)) == FOUND[:1]
    assert pixserve.load(path, min_score=1)(WIDE) == []
    assert model.infer(np.zeros((1, 3, 64, 64), np.float32))["output0"].shape == (1, 6, 5)
    file = {"b64": base64.b64encode(saved(WIDE)).decode()}
    both = parsed(ask(model, {"instances": [file, file]}))["predictions"]
    assert [rows_of(json.loads(each)) for each in both] == [FOUND, FOUND]


@pytest.mark.parametrize("max_side", [None, 40, 70, 80])
def test_boxes_are_in_the_upright_photo_s_pixels(tmp_path, max_side):
    exif = Image.Exif()
    exif[274] = 6
    model = pixserve.load(yolo(tmp_path / "m.onnx", ROWS), max_side=max_side)
    assert rows_of(model(saved(np.rot90(WIDE), "JPEG", exif=exif))) == FOUND


def test_a_letterboxed_box_lies_on_what_the_network_saw(tmp_path):
    def bounds(x):
        is_red, places = (x[0, 0] > 0.75).float(), torch.arange(64.0)
        starts = [(places + 99 * (1 - is_red.amax(axis))).amin() for axis in (0, 1)]
        ends = [((places + 1) * is_red.amax(axis)).amax() for axis in (0, 1)]
        return torch.stack([*starts, *ends, x[0, 1, 0, 0], x[0, 2, 32, 32]]).view(1, 1, 6)

    model = onnx.load(
        path := exported(Does(bounds), {"x": torch.rand(1, 3, 64, 64)}, tmp_path / "m.onnx")
    )
    onnx.helper.set_model_props(model, {"task": "detect", "names": "{0: 'a'}", "imgsz": "[64, 64]"})
    onnx.save(model, path)
    scene = np.zeros((256, 128, 3), np.uint8)
    scene[40:200, 16:80, 0] = 255
    assert rows_of(pixserve.load(path)(scene)) == [("a", round(114 / 255, 4), [16, 40, 80, 200])]


def test_torchvision_s_names_need_the_task(tmp_path):
    given = {"boxes": [[16, 16, 32, 64], [0, 0, 9, 9]], "labels": [1, 0], "scores": [0.8, 0.2]}
    path, settings = constant(tmp_path / "m.onnx", given), {"task": "objects", "range": "0..1"}
    assert "task=objects" in pixserve.load(path).describe()["warnings"][0]
    assert rows_of(pixserve.load(path, labels=["a", "b"], **settings)(WIDE)) == [
        ("b", 0.8, [80, 40, 160, 160])
    ]
    shares = constant(tmp_path / "n.onnx", given | {"boxes": [[0.1, 0.1, 0.5, 0.5]] * 2})
    with pytest.raises(InferenceError, match="not left, top, right and bottom in pixels"):
        pixserve.load(shares, **settings)(WIDE)


def test_boxes_are_never_guessed(tmp_path):
    with pytest.raises(ModelError, match="does not say how"):
        pixserve.load(constant(tmp_path / "m.onnx", {"y": np.ones((1, 84, 9))}), task="objects")
    with pytest.raises(ModelError, match="cannot be read"):
        pixserve.load(yolo(tmp_path / "n.onnx", ROWS, names="{0: open('x')}"))


@pytest.mark.parametrize("name", ["m.onnx", "traced.pt"])
def test_an_embedding(tmp_path, name):
    model = load(tmp_path, lambda x: (x, x.mean((2, 3), keepdim=True)), name, task="embedding")
    vector = parsed(ask(model, saved(WIDE)))["embedding"]
    np.testing.assert_allclose(vector, WIDE.mean((0, 1)) / 255, atol=0.003)
    assert model(WIDE) == vector


def test_an_embedding_must_be_one_plain_vector(tmp_path):
    def two(x):
        return x.mean((2, 3)), x.amax((2, 3))

    with pytest.raises(SettingsError, match="--set output="):
        load(tmp_path, two, task="embedding")
    assert (
        load(tmp_path, two, task="embedding", output=1)(np.full((9, 9, 3), 255, np.uint8))
        == [1] * 3
    )
    with pytest.raises(ModelError, match="no single vector"):
        load(tmp_path, lambda x: x.flatten(2), task="embedding")
