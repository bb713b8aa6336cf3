"""Colour order, scaling and margins: what a file records, and what a network leaves out."""

import flatbuffers
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import pixserve
from pixserve.handlers.errors import ModelError
from tests.formats import graphs
from tests.signatures import networks
from tests.signatures.networks import PLAIN, as_class, blob, exported
from tests.support import UPSCALER, by_hand, decibels, photo, pixels_of, result_for
from tests.viewer import CASES, needs_cases

PHOTO = photo(67, 101)
GAINS = np.float32([1, 0.8, 0.5])
NATIVE = {"runtime": "native", "precision": "fp32"}


def described(path, nodes, constants, metadata, images=(), dtype="float32", channels=3):
    shape = [1, channels, "H", "W"]
    graphs.graph(path, nodes, {"x": (dtype, shape)}, {"y": ("float32", shape)}, constants)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    for port in (*model.graph.input, *model.graph.output):
        port.type.denotation = "IMAGE" * (port.name in images)
    onnx.save(model, path)
    return path


def tinted(path, metadata, **more):
    return described(path, [("Mul", "x k", "y")], {"k": GAINS[:, None, None]}, metadata, **more)


@needs_cases
@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "openvino"])
def test_a_file_that_says_bgr_gets_it(runtime):
    case = CASES / "onnx-bgr"
    model = pixserve.load(case / "warm.onnx", runtime=runtime, precision="fp32")
    assert decibels(model(case / "photo.png"), case / "right.png") > 50


def test_an_ir_keeps_the_order_in_any_spelling_and_the_setting_outranks_it(tmp_path):
    import openvino

    path = tinted(tmp_path / "m.onnx", {"image.bitmappixelformat": "BGR8"})
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "m.xml")
    assert decibels(pixserve.load(tmp_path / "m.xml")(PHOTO), PHOTO * GAINS[::-1]) > 50
    assert decibels(pixserve.load(path, channels="rgb", **PLAIN)(PHOTO), PHOTO * GAINS) > 50


def test_bgra_keeps_alpha_last(tmp_path):
    gains, rgba = np.float32([1, 0.8, 0.5, 0.9]), np.dstack([PHOTO, blob(67, 101) | 128])
    said = {"Image.BitmapPixelFormat": "Bgra8", "Image.NominalPixelRange": "Normalized_0_1"}
    nodes, constants = [("Mul", "x k", "y")], {"k": gains[:, None, None]}
    path = described(tmp_path / "m.onnx", nodes, constants, said, channels=4)
    result = pixserve.load(path, task="pictures", **NATIVE)(rgba)
    assert decibels(result, rgba * gains[[2, 1, 0, 3]]) > 50


@pytest.mark.parametrize(
    ("name", "span"),
    [
        ("NominalRange_0_255", 255),
        ("Normalized_0_1", 1),
        ("Normalized_1_1", 2),
        ("NominalRange_16_235", 219),
    ],
)
def test_each_recorded_range(tmp_path, name, span):
    constants, said = {"k": np.float32(span / 5)}, {"Image.NominalPixelRange": name}
    path = described(tmp_path / "m.onnx", [("Add", "x k", "y")], constants, said)
    assert decibels(pixserve.load(path, **NATIVE)(PHOTO), (PHOTO + 51.0).clip(0, 255)) > 55


def test_linear_light(tmp_path):
    said = {"Image.ColorSpaceGamma": "Linear", "Image.NominalPixelRange": "Normalized_0_1"}
    coded = PHOTO / 255
    light = np.where(coded > 0.04045, ((coded + 0.055) / 1.055) ** 2.4, coded / 12.92) * GAINS
    right = 255 * np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    assert decibels(pixserve.load(tinted(tmp_path / "m.onnx", said), **NATIVE)(PHOTO), right) > 50


@pytest.mark.parametrize(
    ("gain", "images", "dtype"),
    [(1 / 255, ["x"], "float32"), (255, ["y"], "float32"), (1 / 255, [], "uint8")],
)
def test_an_output_in_another_range_than_the_input(tmp_path, gain, images, dtype):
    nodes = [("Cast", "x", "f", {"to": onnx.TensorProto.FLOAT}), ("Mul", "f k", "y")]
    said = {"Image.NominalPixelRange": "NominalRange_0_255"} if images else {}
    path = described(tmp_path / "m.onnx", nodes, {"k": np.float32(gain)}, said, images, dtype)
    assert decibels(pixserve.load(path, runtime="onnxruntime")(PHOTO), PHOTO) > 55


def test_a_format_that_onnx_does_not_define_stops(tmp_path):
    with pytest.raises(ModelError, match=r"'Yuv8'.*Bgr8"):
        pixserve.load(tinted(tmp_path / "m.onnx", {"Image.BitmapPixelFormat": "Yuv8"}))


def normalisation(mean, std):
    """TFLite's metadata for one input."""
    builder = flatbuffers.Builder()

    def table(slot, child):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(child)
        children = builder.EndVector()
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, children, 0)
        return builder.EndObject()

    vectors = [builder.CreateNumpyVector(np.float32(each)) for each in (mean, std)]
    builder.StartObject(2)
    for slot, vector in enumerate(vectors):
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
    options = builder.EndObject()
    builder.StartObject(2)
    builder.PrependUint8Slot(0, 1, 0)
    builder.PrependUOffsetTRelativeSlot(1, options, 0)
    builder.Finish(table(3, table(2, table(4, builder.EndObject()))), b"M001")
    return builder.Output()


def test_a_tflite_file_s_mean_and_deviation(tmp_path):
    from ai_edge_litert import schema_py_generated as schema

    def made(kind, **fields):
        vars(thing := getattr(schema, f"{kind}T")()).update(fields)
        return thing

    mean, relu = [120, 60, 30], schema.BuiltinOperator.RELU
    ports = {"inputs": [0], "outputs": [1]}
    tensors = [made("Tensor", name=name, shape=[1, 40, 56, 3]) for name in "xy"]
    model = made(
        "Model",
        version=3,
        operatorCodes=[made("OperatorCode", builtinCode=relu, deprecatedBuiltinCode=relu)],
        subgraphs=[
            made("SubGraph", tensors=tensors, operators=[made("Operator", **ports)], **ports)
        ],
        buffers=[made("Buffer"), made("Buffer", data=normalisation(mean, [58, 57, 56]))],
        metadata=[made("Metadata", name="TFLITE_METADATA", buffer=1)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "m.tflite").write_bytes(builder.Output())
    result = pixserve.load(tmp_path / "m.tflite", runtime="litert")(photo())
    assert decibels(result, np.maximum(photo(), mean)) > 55


def test_bgr_as_a_setting_runs_on_the_kernels_and_changes_the_fingerprints():
    plain, swapped = (pixserve.load(UPSCALER, **NATIVE, channels=each) for each in ("rgb", "bgr"))
    result = result_for(swapped, PHOTO)
    assert decibels(result.rgb, pixels_of(plain(PHOTO[..., ::-1].copy()))[..., ::-1]) > 70
    assert not np.array_equal(result.rgb, plain(PHOTO))
    assert result.notes["Fit"] == "bands" and result.notes["Runtime"].startswith("native")
    assert plain.fingerprint != swapped.fingerprint
    assert plain.network.fingerprint != swapped.network.fingerprint


def test_further_pictures_are_bgr_too(tmp_path):
    model, guide = as_class(networks.Mixer(), tmp_path, channels="bgr"), 255 - PHOTO
    result = model(PHOTO, guide=guide, level=1, mask=blob(67, 101))
    assert decibels(result, np.where(blob(67, 101)[..., None], PHOTO, guide)) > 55


class Unpadded(nn.Module):
    """Blurs slightly, so that a wrong border shows. `after` more pixels go once it is enlarged."""

    def __init__(self, scale=2, reach=7, after=0, stride=1):
        super().__init__()
        self.scale, self.after, self.stride = scale, after, stride
        self.blur = nn.Conv2d(3, 3, 2 * reach + 1, groups=3, bias=False)
        nn.init.constant_(self.blur.weight, 0.3 / (2 * reach + 1) ** 2)
        self.blur.weight.data[..., reach, reach] += 0.7

    def forward(self, image):
        if self.stride > 1:
            image = torch.pixel_shuffle(torch.pixel_unshuffle(image, self.stride), self.stride)
        image = self.blur(image)
        image = nn.functional.interpolate(image, scale_factor=float(self.scale))
        return (
            image[..., self.after : -self.after, self.after : -self.after] if self.after else image
        )


def rightly(scale=2, reach=7, after=0, stride=1):
    padded = np.pad(PHOTO, [(reach, reach), (reach, reach), (0, 0)], "edge")
    return by_hand(Unpadded(scale, reach), padded)


@needs_cases
@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
def test_an_unpadded_export_gives_exactly_twice_the_size(runtime):
    case = CASES / "unpadded-network"
    model = pixserve.load(case / "x2.onnx", runtime=runtime, precision="fp32")
    assert decibels(model(case / "photo.png"), case / "right.png") > 60
    assert model(PHOTO[:1, :1]).size == (2, 2)


@pytest.mark.parametrize(
    "shape",
    [
        {"scale": 1, "reach": 2},
        {"scale": 2, "reach": 3, "after": 1},
        {"scale": 4, "reach": 8},  # at 64 pixels, this looks like ×3
        {"scale": 2, "reach": 3, "stride": 4},
    ],
    ids=str,
)
def test_an_unpadded_class_in_bands(tmp_path, shape):
    torch.save(Unpadded(**shape).state_dict(), tmp_path / "m.pt")
    model = pixserve.load(
        tmp_path / "m.pt", model_file=f"{__file__}:Unpadded", model_args=shape, **NATIVE
    )
    result = result_for(model, PHOTO)
    assert result.notes["Fit"] == "bands" and decibels(result.rgb, rightly(**shape)) > 60


@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
@pytest.mark.parametrize(("scale", "reach"), [(1, 4), (2, 7), (4, 8)])
def test_an_unpadded_export_of_one_size(tmp_path, scale, reach, runtime):
    module, path = Unpadded(scale, reach), tmp_path / "m.onnx"
    torch.onnx.export(module, (torch.rand(1, 3, 64, 64),), path, dynamo=False)
    model = pixserve.load(path, runtime=runtime, precision="fp32")
    assert decibels(model(PHOTO), rightly(scale, reach)) > 60


@pytest.mark.parametrize("factor", [0.5, 1.5])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_resize_is_not_taken_for_a_margin(tmp_path, factor, is_fixed):
    module, path = nn.Upsample(scale_factor=factor, mode="bilinear"), tmp_path / "m.onnx"
    if is_fixed:
        torch.onnx.export(module, (torch.rand(1, 3, 64, 64),), path, dynamo=False)
    else:
        exported(module, {"x": torch.rand(1, 3, 64, 64)}, path)
    assert pixserve.load(path).describe()["task"] == "tensors"


def test_a_mask_is_padded_with_the_photo(tmp_path):
    class Masked(Unpadded):
        def forward(self, image, mask):
            return super().forward(image * (1 - mask / 2))

    examples = {"image": torch.rand(1, 3, 32, 32), "mask": torch.rand(1, 1, 32, 32)}
    path = exported(Masked(), examples, tmp_path / "m.onnx")
    model = pixserve.load(path, range="0..1", **NATIVE)
    assert decibels(model(PHOTO, mask=Image.new("L", (101, 67), 255)), rightly() / 2) > 50
