"""Several outputs, other numbers of channels, and mattes."""

import numpy as np
import pytest
import torch
from PIL import Image

import pixserve
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.steps import finish
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from pixserve.handlers.images.edges import along_edges
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.images.picture import Picture
from tests.formats import graphs
from tests.signatures import networks
from tests.signatures.networks import PLAIN, as_class, blob, exported
from tests.support import decibels, photo, pixels_of, result_for

PHOTO = photo()


@pytest.mark.parametrize(
    ("module", "output"),
    [
        (networks.Several, 2),
        (networks.Several, "output_2"),
        (networks.Named, "negative"),
        (networks.Named, 1),
    ],
)
def test_a_name_or_an_index_picks_one(tmp_path, module, output):
    model = as_class(module(), tmp_path, output=output)
    assert np.array_equal(model(PHOTO), 255 - PHOTO) and model.warnings() == []


@pytest.mark.parametrize(("output", "said"), [(7, "does not have"), (0, "is no picture")])
def test_an_unknown_output_stops_the_start(tmp_path, output, said):
    with pytest.raises(SettingsError, match=f"{said}. Choose from output_1, output_2"):
        as_class(networks.Several(), tmp_path, output=output)


def test_a_model_of_tensors_gives_only_the_output_that_is_set(tmp_path):
    model = pixserve.load(graphs.sum_and_difference(tmp_path / "m.onnx"), output="difference")
    outputs = model.infer({"a": [[5, 5]], "b": [[1, 2]]})
    assert {name: array.tolist() for name, array in outputs.items()} == {"difference": [[4, 3]]}


@pytest.mark.parametrize("name", ["class", "m.onnx", "m.xml", "traced.pt", "m.pt2"])
@pytest.mark.parametrize("channels", [(1, 1), (3, 1), (4, 4), (3, 4)])
def test_one_and_four_channels_in_each_format(tmp_path, name, channels):
    module = networks.Channels(*channels)
    if name == "class":
        model = as_class(
            module, tmp_path, model_args=dict(zip(["inputs", "outputs"], channels, strict=True))
        )
    else:
        path = exported(module, {"x": torch.rand(1, channels[0], 32, 48)}, tmp_path / name)
        model = pixserve.load(path, range="0..1", **PLAIN if ".pt" in name else {})
    rgba = np.dstack([PHOTO, blob(40, 56) | 128])
    given, expected = {
        (1, 1): (PHOTO, PHOTO),
        (3, 1): (PHOTO, PHOTO[..., [0, 0, 0]]),
        (4, 4): (rgba, rgba),
        (3, 4): (PHOTO, PHOTO[..., [0, 1, 2, 0]]),
    }[channels]
    assert decibels(model(given), expected) > 55


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_rgba_with_its_channels_last(tmp_path, dtype):
    rgba = np.dstack([PHOTO, blob(40, 56) | 128])
    model = pixserve.load(graphs.doubler(tmp_path / "m.onnx", dtype, "NHWC", channels=4))
    assert np.array_equal(model(rgba), rgba.repeat(2, 0).repeat(2, 1))


def test_a_networks_alpha_is_its_own_in_bands_too(tmp_path):
    arguments = {"inputs": 3, "outputs": 4}
    model = as_class(networks.Channels(3, 4), tmp_path, model_args=arguments, runtime="native")
    assert np.array_equal(model(PHOTO), PHOTO[..., [0, 1, 2, 0]])


@pytest.mark.parametrize("name", ["m.onnx", "traced.pt"])
def test_four_channels_that_show_no_photo_stay_tensors(tmp_path, name):
    torch.manual_seed(0)
    classes = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Softmax(1))
    model = pixserve.load(exported(classes, {"x": torch.rand(1, 3, 32, 32)}, tmp_path / name))
    assert model.describe()["task"] == "tensors"
    assert any("task=pictures" in text for text in model.warnings())


def test_a_model_of_latents_with_further_inputs_stays_tensors(tmp_path):
    latents, step = ("float32", [1, 4, 16, 16]), ("float32", [1])
    nodes = [("Sub", "step x", "y")]
    path = graphs.graph(tmp_path / "m.onnx", nodes, {"x": latents, "step": step}, {"y": latents})
    assert pixserve.load(path).infer({"x": np.ones((1, 4, 16, 16)), "step": [3]})["y"].mean() == 2


def segmenter(path, kind):
    """Marks what is red, at 64×64, in one of the ways in which segmenters answer."""
    logits = torch.nn.Conv2d(3, 2 if kind == "classes" else 1, 1, bias=False)
    rows = torch.tensor([[0.0, 0, 0], [40, 0, -40]])[-logits.out_channels :]
    logits.weight = torch.nn.Parameter(rows[..., None, None])
    module = torch.nn.Sequential(logits, *[torch.nn.Sigmoid()] * (kind == "shares"))
    torch.onnx.export(module, (torch.rand(1, 3, 64, 64),), path, dynamo=False)
    return path


MASK = {"task": "mask", "range": "0..1"}
SHAPE = blob(300, 500)
SCENE = np.dstack([SHAPE, SHAPE * 0, 255 - SHAPE])


@pytest.mark.parametrize("kind", ["shares", "logits", "classes"])
def test_a_matte_cuts_the_photo_out_at_its_own_size(tmp_path, kind):
    result = pixels_of(pixserve.load(segmenter(tmp_path / "m.onnx", kind), **MASK)(SCENE))
    whole = np.isin(result[..., 3], (0, 255))
    assert np.array_equal(result[whole, :3], SCENE[whole])
    assert np.mean((result[..., 3] > 127) == (SHAPE > 127)) > 0.9995


def test_the_matte_alone_and_the_subject_over_a_colour(tmp_path):
    model = pixserve.load(segmenter(tmp_path / "m.onnx", "shares"), **MASK)
    cut = pixels_of(model(SCENE))
    alpha = cut[..., 3:]
    assert np.array_equal(model(SCENE, matte=True), alpha.repeat(3, 2))
    for spelling in ("lime", "#00ff00", "00FF00"):
        expected = cut[..., :3] * (alpha / 255) + np.array([0, 255, 0]) * (1 - alpha / 255)
        assert decibels(model(SCENE, background=spelling), expected) > 55
    with pytest.raises(BadRequest, match="background=white"):
        model(SCENE, background="blurry")


def test_a_torch_segmenter(tmp_path):
    arguments = {"inputs": 3, "outputs": 1}
    model = as_class(networks.Channels(3, 1), tmp_path, model_args=arguments, task="mask")
    assert decibels(pixels_of(model(SCENE))[..., 3], SHAPE) > 30
    with pytest.raises(ModelError, match="takes one photo"):
        pixserve.load(graphs.linear(tmp_path / "l.onnx"), task="mask")


def test_a_matte_follows_edges_that_are_finer_than_its_pixels():
    shape = blob(1500, 2000)
    coarse = Image.fromarray(shape).resize((64, 64), Image.Resampling.BOX)
    plain = np.asarray(coarse.resize((2000, 1500), Image.Resampling.BILINEAR))
    scene = Frames.of(Picture(np.dstack([shape, shape // 2, 255 - shape])))
    guided = finish(along_edges(np.asarray(coarse, np.float32) / 255, scene, Control()))
    guided = guided.numpy()[0, ..., 0]
    steps = [np.abs(np.diff(matte[750].astype(int))).max() for matte in (guided, plain)]
    assert steps[0] > 180 and steps[1] < 20
    assert np.array_equal(guided > 127, shape > 127)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (700, 2)])
def test_a_matte_of_any_size_keeps_16_bits_and_what_was_transparent(tmp_path, size):
    model = pixserve.load(segmenter(tmp_path / "m.onnx", "shares"), **MASK)
    rgb = np.full((*size, 3), (65535, 12345, 0), np.uint16)
    result = result_for(model, Picture(rgb, np.full(size, 30000, np.uint16)))
    assert np.array_equal(result.rgb, rgb) and (result.alpha == 30000).all()
