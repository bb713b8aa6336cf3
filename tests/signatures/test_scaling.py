"""A classifier's or a segmenter's scaling comes from its file or from a trial, or is asked for."""

import json
import shutil
import zipfile

import flatbuffers
import numpy as np
import onnx
import pytest
import torch
import yaml
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import pixserve
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from tests.formats import graphs
from tests.signatures.networks import exported
from tests.signatures.test_mattes import MATTE, SIDE, Key, matte_of
from tests.support import ROOT, pixels_of, saved, write
from tests.viewer import DATA, needs_data

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
COLOUR = np.array([250, 120, 10])
FLAT = np.full((16, 16, 3), COLOUR, np.uint8)
LABELS = ["red", "green", "blue"]
ASKS = "--set range=0..1.*--set range=-1..1.*--set mean=imagenet --set std=imagenet.*0..255"


def seen_by(model):
    """The means of the channels, which are what these models give."""
    return next(iter(model(FLAT).values())).ravel()


@pytest.fixture
def means(tmp_path):
    return graphs.colour_classifier(tmp_path / "source/m.onnx")


def test_a_classifier_that_shows_no_scaling_stops_and_asks(means):
    with pytest.raises(SettingsError, match=ASKS):
        pixserve.load(means, labels=LABELS)


def test_a_model_without_labels_answers_tensors_and_asks_when_it_gets_a_photo(means, tmp_path):
    model = pixserve.load(pixserve.build(means, tmp_path / "m.mar"))
    assert model.infer(np.full((1, 3, 16, 16), 7))["y"].tolist() == [[7, 7, 7]]
    with pytest.raises(BadRequest, match=ASKS):
        model(FLAT)
    assert "--set range=" in graphs.parsed(graphs.ask(model, saved(FLAT)), 400)["message"]


class Begins(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.register_buffer("mean", torch.tensor(MEAN).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(STD).view(1, 3, 1, 1))

    def forward(self, x):
        return self.steps(x, self.mean, self.std).mean((2, 3))


NORMALISED = (COLOUR / 255 - MEAN) / STD
FIRST_STEPS = {
    "from 0..1": (lambda x, mean, std: (x - mean) / std, NORMALISED),
    "from 0..255": (lambda x, mean, std: (x / 255 - mean) / std, NORMALISED),
    "from 0..255 at once": (lambda x, mean, std: x * (1 / 127.5) - 1, COLOUR / 127.5 - 1),
    "from -1..1": (lambda x, mean, std: (x + 1) / 2, COLOUR / 255),
    "from ImageNet's": (lambda x, mean, std: x * std + mean, COLOUR / 255),
}


@pytest.mark.parametrize("name", ["m.onnx", "traced.pt", "m.pt2"])
@pytest.mark.parametrize("steps", FIRST_STEPS)
def test_a_normalisation_inside_the_graph_shows_what_it_takes(tmp_path, name, steps):
    function, expected = FIRST_STEPS[steps]
    path = exported(Begins(function), {"x": torch.rand(1, 3, 16, 16)}, tmp_path / name)
    assert seen_by(pixserve.load(path, task="tensors")) == pytest.approx(expected, abs=1e-3)


def test_other_arithmetic_shows_nothing(tmp_path):
    module = Begins(lambda x, mean, std: x * 3 - mean)
    with pytest.raises(SettingsError, match=ASKS):
        pixserve.load(
            exported(module, {"x": torch.rand(1, 3, 16, 16)}, tmp_path / "m.onnx"), labels=LABELS
        )


def test_an_archive_keeps_a_scaling_that_no_range_stands_for(tmp_path):
    module = Begins(FIRST_STEPS["from ImageNet's"][0])
    path = exported(module, {"x": torch.rand(1, 3, 16, 16)}, tmp_path / "m.onnx")
    model = pixserve.load(pixserve.build(path, tmp_path / "m.mar"))
    assert seen_by(model) == pytest.approx(COLOUR / 255, abs=1e-3)


def test_onnx_metadata_gives_the_range_and_the_order_and_settings_outrank_it(means):
    model = onnx.load(means)
    said = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    onnx.helper.set_model_props(model, said)
    onnx.save(model, means)
    assert seen_by(pixserve.load(means)) == pytest.approx(COLOUR[::-1])
    assert seen_by(pixserve.load(means, channels="rgb", range="0..1")) == pytest.approx(
        COLOUR / 255
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mean": "imagenet", "std": "imagenet"}, NORMALISED[::-1]),
        ({"range": "0..255", "mean": [104, 117, 123]}, [10 - 104, 120 - 117, 250 - 123]),
    ],
)
def test_bgr_with_a_mean(means, settings, expected):
    model = pixserve.load(means, channels="bgr", **settings)
    assert seen_by(model) == pytest.approx(expected, abs=1e-3)


def test_a_preprocessor_config_is_read_and_travels_in_the_archive(means, tmp_path):
    config = {"do_normalize": True, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.25] * 3}
    write(means.with_name("preprocessor_config.json"), json.dumps(config))
    archive = pixserve.build(means, tmp_path / "m.mar")
    write(means.with_name("preprocessor_config.json"), json.dumps(config | {"image_std": 0}))
    with pytest.raises(ModelError, match=r"preprocessor_config\.json beside m\.onnx"):
        pixserve.load(means)
    shutil.rmtree(means.parent)
    expected = (COLOUR / 255 - [0.5, 0.4, 0.3]) * 4
    assert seen_by(pixserve.load(archive)) == pytest.approx(expected, abs=1e-3)


def test_an_archive_of_the_first_version_with_no_scaling_still_gets_0_to_1(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/compat/v1/classifier.mar") as archive:
        archive.extractall(tmp_path)
    config = yaml.safe_load((tmp_path / "model-config.yaml").read_bytes())
    del config["pixserve"]["range"]
    write(tmp_path / "model-config.yaml", yaml.safe_dump(config))
    assert pixserve.load(tmp_path)(FLAT)[0]["score"] == pytest.approx(250 / 255)


def keyed(folder, gain, offset, flipped=False):
    """The colour key for inputs of `gain` × 0..1 + `offset`, with no step that shows it."""
    key = Key(lambda matte, _: matte)
    key.red.weight.data /= gain
    key.red.bias.data -= key.red.weight.data.sum() * offset
    key.red.weight.data = key.red.weight.data.flip(1) if flipped else key.red.weight.data
    return exported(key, {"x": torch.rand(1, 3, SIDE, SIDE)}, folder / "m.onnx")


@pytest.mark.parametrize(("gain", "offset"), [(255, 0), (1 / 0.229, -0.485 / 0.229)])
def test_a_colour_key_gets_the_one_scaling_in_which_it_is_sure_both_ways(tmp_path, gain, offset):
    model = pixserve.load(keyed(tmp_path, gain, offset), task="mask", input_size="64x64")
    assert np.abs(matte_of(model) - MATTE).max() < 2


@pytest.mark.parametrize(("gain", "offset"), [(2, -1), (1, 0), (0.5, 0.3)])
def test_a_segmenter_asks_if_several_scalings_suit_it(tmp_path, gain, offset):
    """The last is a key for brighter subjects in -1..1, and as good a key in 0..1."""
    with pytest.raises(SettingsError, match=ASKS):
        pixserve.load(keyed(tmp_path, gain, offset), task="mask", input_size="64x64")


def test_a_segmenter_of_bgr(tmp_path):
    path = keyed(tmp_path, 1, 0, flipped=True)
    model = pixserve.load(path, task="mask", input_size="64x64", channels="bgr", range="0..1")
    assert np.abs(matte_of(model) - MATTE).max() < 2


def retuned(name, path, gain, offset, output_gain=None, keeps_metadata=False):
    """A trained TFLite network that takes floats, and sees them times `gain` plus `offset`."""
    model = schema.ModelT.InitFromPackedBuf((DATA / "weights" / name).read_bytes(), 0)
    graph, model.metadata = model.subgraphs[0], model.metadata if keeps_metadata else None

    def tensor(shape, values=None):
        made = schema.TensorT()
        made.shape, made.name, made.buffer = shape, f"t{len(graph.tensors)}", len(model.buffers)
        model.buffers.append(schema.BufferT())
        if values is not None:
            model.buffers[-1].data = np.full(shape, values, np.float32).view(np.uint8)
        graph.tensors.append(made)
        return len(graph.tensors) - 1

    def step(kind, inputs, output):
        code, made = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
        made.opcodeIndex, made.inputs, made.outputs = len(model.operatorCodes), inputs, [output]
        model.operatorCodes.append(code)
        return made

    own = graph.tensors[inner := graph.inputs[0]]
    given, scaled = tensor(own.shape), tensor(own.shape)
    shifted = inner if own.type == schema.TensorType.FLOAT32 else tensor(own.shape)
    graph.inputs, graph.operators[:0] = (
        [given],
        [
            step("MUL", [given, tensor([3], gain)], scaled),
            step("ADD", [scaled, tensor([3], offset)], shifted),
            *([] if shifted == inner else [step("QUANTIZE", [shifted], inner)]),
        ],
    )
    if output_gain:
        result = tensor(graph.tensors[graph.outputs[0]].shape)
        graph.operators.append(step("MUL", [graph.outputs[0], tensor([1], output_gain)], result))
        graph.outputs = [result]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


@needs_data
@pytest.mark.parametrize(
    ("gain", "offset", "output_gain"), [(1, 0, 255), (1 / 255, 0, None), (STD, MEAN, None)]
)
def test_a_trial_finds_a_trained_segmenters_scaling(tmp_path, gain, offset, output_gain):
    path = retuned("selfie_segmentation.tflite", tmp_path / "m.tflite", gain, offset, output_gain)
    matte = pixserve.load(path, task="mask")(DATA / "images/photos/grace_hopper.bmp", matte=True)
    assert pixels_of(matte).mean() / 255 == pytest.approx(0.5787, abs=0.002)


@needs_data
def test_a_trial_with_no_clear_winner_asks(tmp_path):
    path = retuned("selfie_segmentation.tflite", tmp_path / "m.tflite", 0.5, 0.5)
    with pytest.raises(SettingsError, match=ASKS):
        pixserve.load(path, task="mask")


@needs_data
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1 / 127.5, -1), (2 * STD, 2 * MEAN - 1)])
def test_a_trial_finds_a_trained_classifiers_scaling(tmp_path, gain, offset):
    path = retuned("mobilenet_v1_0.25_128_quant.tflite", tmp_path / "m.tflite", gain, offset)
    model = pixserve.load(path, labels=DATA / "weights/imagenet_labels.txt")
    best = model(DATA / "images/photos/coffee.png")[0]
    assert (best["label"], best["score"]) == ("espresso", pytest.approx(0.82, abs=0.04))


@needs_data
def test_tflites_metadata_gives_the_scaling_where_no_trial_can(tmp_path):
    name = "mobilenet_v1_0.25_128_quant.tflite"
    model = pixserve.load(retuned(name, tmp_path / "m.tflite", 1, 0, keeps_metadata=True))
    (scores,) = model(DATA / "images/photos/coffee.png").values()
    assert scores[0, 968] == pytest.approx(0.82, abs=0.04)
