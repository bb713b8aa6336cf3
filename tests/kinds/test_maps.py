"""task=classes and task=depth."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.nn import functional

import pixserve
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from pixserve.handlers.images.maps import classes_at
from tests.kinds.networks import COLOURS, file_of, flag, load, opened, scores
from tests.signatures.networks import ask
from tests.support import UPSCALER, photo, saved, write

FLAG, STRIPES = flag()
VOC = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])


def agree(first, second):
    return np.mean(np.asarray(first) == second)


def nearness(x):
    return 40 * x[:, :1] - 3


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    return load(tmp_path_factory.mktemp("stripes"), scores, labels=COLOURS)


@pytest.fixture(scope="module")
def depth(tmp_path_factory):
    return load(tmp_path_factory.mktemp("depth"), nearness, task="depth")


@pytest.mark.parametrize("seed", range(25))
def test_classes_are_those_of_scores_that_were_resized_whole(seed):
    random = np.random.default_rng(seed)
    shape, size = random.integers(1, [300 if seed == 0 else 9, 30, 30]), random.integers(1, 500, 2)
    coarse = torch.tensor(random.normal(size=(1, shape[0] + 1, 4, 4)), dtype=torch.float32)
    planes = functional.interpolate(coarse, tuple(shape[1:]), mode="bicubic")
    whole = functional.interpolate(planes, tuple(size), mode="bilinear")[0].numpy()
    found = classes_at(planes[0].numpy(), *size)
    assert (whole.max(0) - np.take_along_axis(whole, found[None], 0)).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "function", "settings"),
    [
        ("m.onnx", lambda x: x.argmax(1), {}),
        ("traced.pt", lambda x: x.argmax(1), {}),
        ("m.onnx", lambda x: x.argmax(1, keepdim=True).float(), {"task": "classes"}),
        ("m.onnx", lambda x: x.permute(0, 2, 3, 1), {"task": "classes"}),
        ("traced.pt", scores, {"task": "classes"}),
        ("m.onnx", lambda x: functional.pad(scores(x), (0, 0, 0, 0, 0, 37)), {"task": "classes"}),
    ],
)
def test_a_class_map_is_a_palette_png_of_the_photo_s_size(tmp_path, name, function, settings):
    reply = ask(load(tmp_path, function, name, **settings), saved(FLAG))
    image = opened(reply.body)
    assert (image.mode, image.size) == ("P", (90, 60))
    assert agree(image, STRIPES) > 0.95


def test_a_map_in_other_forms(stripes):
    assert stripes(FLAG).mode == "P"
    assert agree(stripes(FLAG), STRIPES) > 0.95
    assert agree(stripes(FLAG, output_width=180), flag(120, 180)[1]) > 0.95
    assert (
        agree(np.load(io.BytesIO(ask(stripes, {"a": saved(FLAG), "format": "npy"}).body)), STRIPES)
        > 0.95
    )
    lossy = np.asarray(opened(ask(stripes, {"a": saved(FLAG), "format": "jpeg"}).body))
    assert np.abs(lossy[30, [10, 45, 80]] - VOC.astype(int)).max() < 6
    overlay = np.asarray(stripes(FLAG, strength=0.5))
    assert np.abs(overlay[30, 45] - (VOC[1] / 2 + FLAG[30, 45] / 2)).max() <= 1
    exif = Image.Exif()
    exif[274] = 6
    assert agree(stripes(saved(np.rot90(FLAG), exif=exif)), STRIPES) > 0.95


def test_more_classes_than_a_palette_holds(tmp_path):
    model = load(tmp_path, lambda x: functional.pad(x, (0, 0, 0, 0, 300, 0)), task="classes")
    assert agree(opened(ask(model, saved(FLAG)).body), STRIPES + 300) > 0.95


@pytest.mark.parametrize(
    ("keep", "classes"),
    [
        ("RED", [0]),
        ("lime", [1]),
        ("green, lime", [1]),
        ("2, red", [0, 2]),
        ([1, "blue"], [1, 2]),
        (0, [0]),
    ],
)
def test_keep_cuts_classes_out(stripes, keep, classes):
    cut = np.asarray(stripes(FLAG, keep=keep))
    assert agree(cut[..., 3] > 127, np.isin(STRIPES, classes)) > 0.97
    assert (cut[..., :3] == FLAG)[cut[..., 3] == 255].all()


def test_keep_with_a_background_and_with_mistakes(stripes):
    assert stripes(FLAG, keep="red", background="white").getpixel((80, 30)) == (255, 255, 255)
    assert "X-Pixserve-Empty-keep" in ask(stripes, {"a": saved(FLAG[:, :20]), "keep": "2"}).headers
    for keywords, words in [
        ({"keep": "blu"}, "Did you mean 'blue'"),
        ({"keep": "3"}, "from 0 to 2"),
        ({"matte": True}, "Give `keep` too"),
    ]:
        with pytest.raises(BadRequest, match=words):
            stripes(FLAG, **keywords)


def test_depth_spans_16_bits_and_says_its_range(depth):
    scene = photo(70, 100)
    reply = ask(depth, saved(scene))
    floats = np.load(io.BytesIO(ask(depth, {"a": saved(scene), "format": "npy"}).body))
    small = Image.fromarray(scene).resize((32, 32), Image.Resampling.BILINEAR)
    right = Image.fromarray(np.float32(small)[..., 0] / 255 * 40 - 3)
    np.testing.assert_allclose(
        floats, right.resize((100, 70), Image.Resampling.BILINEAR), atol=1e-3
    )
    least, most = map(float, reply.headers["X-Pixserve-Depth-Range"].split(","))
    image = opened(reply.body)
    assert (image.mode, image.getextrema()) == ("I;16", (0, 65535))
    np.testing.assert_allclose(
        np.asarray(image) / 65535 * (most - least) + least, floats, atol=1e-3
    )
    assert image.info["Depth-Range"] == reply.headers["X-Pixserve-Depth-Range"]
    assert agree(depth(scene), image) == 1


def test_depth_on_a_fixed_scale(depth):
    grey = np.full((9, 9, 3), 51, np.uint8)
    assert abs(depth(grey, depth_min=0, depth_max=10).getpixel((4, 4)) - 32768) < 3
    assert depth(grey, depth_min=20).getextrema() == (0, 0)
    assert depth(grey, depth_max=1).getextrema() == (65535, 65535)
    with pytest.raises(BadRequest, match="must be below"):
        depth(grey, depth_min=3, depth_max=1)


def test_maps_in_a_clip_and_in_a_chain(stripes, tmp_path):
    frames = [Image.fromarray(each) for each in (FLAG, FLAG[:, ::-1])]
    frames[0].save(tmp_path / "in.png", save_all=True, append_images=frames[1:])
    stripes.convert(tmp_path / "in.png", tmp_path / "out.gif")
    with Image.open(tmp_path / "out.gif") as clip:
        made = [np.asarray(each.convert("RGB")) for each in ImageSequence.Iterator(clip)]
    assert agree(made, np.array([VOC[STRIPES], VOC[STRIPES][:, ::-1]])) > 0.95

    step = {"model": str(file_of(tmp_path, scores)), "task": "classes", "range": "0..1"}
    upscale = {"model": str(UPSCALER), "runtime": "torch", "precision": "fp32"}
    steps = [step | {"input_size": "32x32", "params": {"keep": 1}}, upscale]
    cut = np.asarray(pixserve.load(write(tmp_path / "c.yaml", json.dumps({"steps": steps})))(FLAG))
    assert agree(cut[..., 3] > 127, flag(120, 180)[1] == 1) > 0.97


@pytest.mark.parametrize(
    ("function", "settings", "words"),
    [
        (nearness, {}, "task=depth"),
        (nearness, {"task": "classes"}, "task=depth"),
        (lambda x: x.mean((2, 3)), {"task": "classes"}, "For a classifier"),
        (scores, {"task": "depth"}, "no map of one channel"),
        (scores, {"task": "classes", "labels": ["a", "b"]}, "2 labels, but the model has 3"),
        (scores, {"task": "classes", "range": None}, "--set range=0..1"),
        (nearness, {"task": "depth", "labels": ["a", "b"]}, "Leave one out"),
    ],
)
def test_a_start_that_stops(tmp_path, function, settings, words):
    rippled = (lambda x: function(x).flip(2)) if not settings else function
    with pytest.raises((ModelError, SettingsError), match=words):
        load(tmp_path, rippled, **settings)


def test_scores_that_may_be_features_stay_tensors_and_name_the_task(tmp_path):
    model = load(tmp_path, lambda x: scores(x).repeat(1, 7, 1, 1))
    assert model.describe()["task"] == "tensors"
    assert "task=classes" in model.describe()["warnings"][0]
