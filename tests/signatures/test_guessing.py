"""Where a guess could give a plausible wrong picture, pixserve finds the answer or asks."""

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import pixserve
from pixserve.archiver.unpacking import unpack
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from pixserve.handlers.wire.messages import Request
from tests.formats import graphs
from tests.signatures.networks import PHOTOS, PLAIN, WEIGHTS, exported
from tests.support import ROOT, answer, decibels, one_weight_model, photo, pixels_of, write
from tests.viewer import needs_data

PHOTO = photo()
DARK = PHOTO // 6
TOOLS = """
from torch.nn import functional as F
def blur(x): return F.avg_pool2d(x, 9, 1, 4, count_include_pad=False)
def grown(x, k): return F.interpolate(x, scale_factor=k)
"""


def network(folder, body, top="", arguments="", **settings):
    weights, code = one_weight_model(folder, body, TOOLS + top)
    code.write_text(code.read_text().replace("self, image)", f"self, image{arguments})"))
    return pixserve.load(weights, model_file=code, **PLAIN | {"range": "0..1"} | settings)


@needs_data
def test_a_low_light_export_gives_its_picture_and_not_its_gain_map():
    import onnxruntime

    path = WEIGHTS / "sci_medium_512x512.onnx"
    dark = pixels_of(PHOTOS / "astronaut.png")[..., :3] // 6
    feeds = {"input_image": np.float32(dark / 255).transpose(2, 0, 1)[None]}
    right = onnxruntime.InferenceSession(path).run(["30"], feeds)[0][0].transpose(1, 2, 0)
    assert decibels(pixserve.load(path, runtime="onnxruntime")(dark), right * 255) > 50


@needs_data
def test_zero_dce_gives_its_last_stage():
    code, clean = ROOT / "examples/zero_dce.py", pixels_of(PHOTOS / "coffee.png")
    model = pixserve.load(WEIGHTS / "zero_dce_Epoch99.pth", model_file=code, **PLAIN)
    assert decibels(model(np.uint8(clean * 0.15)), clean) == pytest.approx(15.44, abs=0.2)


@pytest.mark.parametrize(
    ("returned", "right"),
    [
        ("image - blur(image), image * 0.9", DARK * 0.9),
        ("[[grown(image, 0.25), grown(image, 0.5), image * 0.9], image.mean()]", DARK * 0.9),
        ("grown(image, 2), grown(image, 4)", DARK.repeat(4, 0).repeat(4, 1)),
        ("{'out': image * 0 + 0.3, 'aux': {'x': (image * 3).clamp(0, 1)}}", DARK * 3),
        ("[(image * k).clamp(0, 1) for k in (1.5, 3, 2)]", DARK * 3),
        ("blur(image) * 0.5 + 0.2, (image * 3).clamp(0, 1)", DARK * 3),
        ("image[:, :1].sigmoid(), image * 0.9, image * 0.9", DARK * 0.9),
    ],
    ids=["residual", "smaller", "larger", "flat gain", "stages", "illumination", "twice"],
)
def test_the_output_that_is_clearly_the_photo(tmp_path, returned, right):
    model = network(tmp_path, f"return {returned}")
    assert decibels(model(DARK), right) > 50 and model.warnings() == []


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "traced.pt"])
def test_it_is_found_in_each_format_without_a_range(tmp_path, name):
    class Residual(torch.nn.Module):
        def forward(self, image):
            return image - torch.nn.functional.avg_pool2d(image, 3, 1, 1), image * 0.9

    path = exported(Residual(), {"x": torch.rand(1, 3, 32, 32)}, tmp_path / name)
    model = pixserve.load(path, **{} if name == "m.xml" else PLAIN)
    assert decibels(model(PHOTO), PHOTO * 0.9) > 50


@pytest.mark.parametrize(
    "returned",
    ["image * 0.9, 1 - image", "image.flip(1), image.roll(1, 1)", "image, image[:, :1].sigmoid()"],
)
def test_outputs_that_are_equally_likely_are_listed(tmp_path, returned):
    with pytest.raises(SettingsError, match="output=output_0`, `--set output=output_1`"):
        network(tmp_path, f"return {returned}")


def test_the_range_in_which_a_filter_does_least_is_not_taken_for_its_own(tmp_path):
    with pytest.raises(ModelError, match="--set range="):
        network(tmp_path, "return image + 0.08 * (3 * image).tanh()", range=None)
    assert decibels(network(tmp_path, "return image * 0.8", range=None)(PHOTO), PHOTO * 0.8) > 50


def test_one_channel_that_is_no_grey_photo_needs_a_task(tmp_path):
    body = "return (8 * (image[:, :1] - image[:, 2:]) - 2).sigmoid()"
    with pytest.raises(SettingsError, match=r"task=mask.*task=pictures"):
        network(tmp_path, body)
    assert network(tmp_path, body, task="pictures")(PHOTO).size == (56, 40)
    grey = network(tmp_path, "return image.mean(1, keepdim=True)")
    assert decibels(pixels_of(grey(PHOTO))[..., 0], PHOTO.mean(2)) > 50


def amplifier(path, constants=None):
    picture = ("float32", [1, 3, "H", "W"])
    inputs = {"x": picture, "gain": ("float32", [])}
    return graphs.graph(path, [("Mul", "x gain", "y")], inputs, {"y": picture}, constants)


def test_a_scalar_with_no_default_must_be_given(tmp_path):
    model = pixserve.load(path := amplifier(tmp_path / "m.onnx"), **PLAIN)
    with pytest.raises(BadRequest, match="gain"):
        model(PHOTO)
    assert decibels(model(PHOTO, gain=0.5), PHOTO / 2) > 50
    assert decibels(pixserve.load(path, inputs={"gain": 0.5}, **PLAIN)(PHOTO), PHOTO / 2) > 50
    own = amplifier(tmp_path / "own.onnx", {"gain": np.float32(0.9)})
    assert decibels(pixserve.load(own, **PLAIN)(PHOTO), PHOTO * 0.9) > 50


def test_two_sets_of_weights_that_fit_need_a_key(tmp_path):
    weights, code = one_weight_model(tmp_path)
    for suffix in ("", "_ema"):
        sets = {f"G_A{suffix}": 0.9, f"G_B{suffix}": 0.5}
        torch.save({key: {"gain": torch.tensor([gain])} for key, gain in sets.items()}, weights)
        with pytest.raises(SettingsError, match=f"key=G_A{suffix}`, `--set checkpoint_key=G_B"):
            pixserve.load(weights, model_file=code, **PLAIN)
    model = pixserve.load(weights, model_file=code, checkpoint_key="G_B_ema", range="0..1", **PLAIN)
    assert decibels(model(PHOTO), PHOTO / 2) > 50
    with pytest.raises(SettingsError, match="Choose from G_A_ema, G_B_ema"):
        pixserve.load(weights, model_file=code, checkpoint_key="G_")


def test_an_archive_of_the_first_version_keeps_what_it_was_built_with(tmp_path):
    picture = ("float32", [1, 3, "H", "W"])
    nodes, inputs = [("Mul", "x gain", "y"), ("Sub", "gain x", "z")], {"gain": ("float32", [])}
    path = graphs.graph(
        tmp_path / "m.onnx", nodes, {"x": picture, **inputs}, dict.fromkeys("yz", picture)
    )
    chosen = {"output": "y", "range": "0..1", **PLAIN}
    pixserve.build(path, output=tmp_path / "m.mar", settings=chosen)
    (folder := tmp_path / "archive").mkdir()
    unpack(tmp_path / "m.mar", folder)
    config = yaml.safe_load((folder / "model-config.yaml").read_bytes())
    del config["pixserve"]["output"], config["pixserveFiles"]["version"]
    (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
    assert np.array_equal(pixserve.load(folder)(PHOTO), PHOTO)


KEPT = {
    "an average": """
        last = getattr(self, "last", image)
        self.last = 0.9 * last + 0.1 * image if last.shape == image.shape else image
        return 0.9 * image + 0.1 * self.last""",
    "a global": """
        SEEN.append(image.mean())
        return image * 0.9 + 0.1 * SEEN[-2]""",
    "the first of its size": """
        if getattr(self, "first", image[0]).shape != image.shape:
            self.first = image
        return 0.8 * image + 0.2 * self.first""",
    "the frame before, of any size": """
        last, self.last = getattr(self, "last", image), image
        return 0.8 * image + 0.2 * last""",
    "the first of each size, for ever": """
        return 0.8 * image + 0.2 * BY_SIZE.setdefault(image.shape, image.clone())""",
    "in the class": """
        Net.firsts = {image.shape: blur(image)} | getattr(Net, "firsts", {})
        return image + 0.001 * Net.firsts[image.shape]""",
    "in a closure": "return (image + first_of(image.shape)(image)) / 2",
    "as bytes": """
        return 0.8 * image + BY_SIZE.setdefault(image.shape, (image * 255).byte()) / 1275""",
    "in numpy": """
        first = BY_SIZE.setdefault(image.shape, image.numpy().copy())
        return 0.8 * image + 0.2 * torch.from_numpy(first)""",
    "as a number": "return image - 0.1 * BY_SIZE.setdefault(image.shape, float(image.mean()))",
    "as a list": """
        return image - 0.1 * BY_SIZE.setdefault(image.shape, image.mean((0, 2, 3)).tolist())[0]""",
    "after many calls": """
        SEEN.append(image.mean())
        return image + 0.1 * SEEN[-2] if len(SEEN) > 100 else image""",
    "now and then": """
        SEEN.append(image.mean())
        return image if len(SEEN) % 100 else image + SEEN[-2]""",
    "beside noise": """
        SEEN.append(image.mean())
        return image + 0.01 * SEEN[-2] + 0.05 * torch.randn_like(image)""",
}


PLACES = """
import functools
SEEN, BY_SIZE, OWN = [0], {}, torch.Generator()
@functools.cache
def first_of(shape):
    kept = []
    return lambda image: (kept.append(image * 1), kept[0])[1]
"""


@pytest.mark.parametrize("body", KEPT.values(), ids=list(KEPT))
def test_a_module_that_keeps_state_is_refused(tmp_path, body):
    with pytest.raises(ModelError, match="keeps state between calls"):
        network(tmp_path, body, PLACES)


@pytest.mark.parametrize("task", ["mask", "tensors"])
@pytest.mark.parametrize("kind", ["an average", "the first of each size, for ever"])
def test_and_so_is_one_that_makes_no_pictures(tmp_path, task, kind):
    with pytest.raises(ModelError, match="keeps state between calls"):
        network(tmp_path, KEPT[kind] + "[:, :1]", PLACES, task=task)


def test_and_one_of_one_size_that_keeps_the_first_of_each_batch_size(tmp_path):
    with pytest.raises(ModelError, match="keeps state between calls"):
        network(tmp_path, KEPT["the first of each size, for ever"], PLACES, input_size="32x32")


@pytest.mark.parametrize(
    "body",
    [
        "return image + 0.002 * torch.rand(())",
        "return image + 0.002 * torch.randn(image.shape, generator=OWN)",
        "self.features = image * 1\nreturn self.features",
        "with torch.inference_mode(False): fresh = torch.empty(image.shape)\n"
        "return BY_SIZE.setdefault(image.shape, fresh).copy_(image) * 1",
        "return image * BY_SIZE.setdefault(image.shape, image.new_ones(image.shape[2:]))",
        "return image + BY_SIZE.setdefault(image.shape, torch.zeros(image.shape).type_as(image))",
        "SEEN[0] = SEEN[0] + image.mean()\nreturn image * 1",
        "SEEN.append(float(image.mean()))\nreturn image * 1",
    ],
)
def test_noise_tables_and_scratch_values_are_no_state(tmp_path, body):
    assert decibels(network(tmp_path, body, PLACES)(PHOTO), PHOTO) > 45


def animation(path):
    first, *rest = (Image.fromarray(PHOTO // n) for n in (1, 2, 3))
    first.save(path, save_all=True, append_images=rest)
    return path


RECURRENT = {
    ", r1=None, r2=None, downsample_ratio: float = 1": """
        r1 = blur(image)[:, :2] + (0 if r1 is None else r1)
        return [image + 0.01 * r1[:, :1], image[:, :1], r1, r1 * 2]""",
    ", carry=None": """
        h, c = carry or (0 * image[:, :2], 0)
        return image + 0.01 * h[:, :1], (h + image[:, :2], image.mean())""",
}


def last_frame(model, clip):
    model.convert(clip, result := clip.with_name("out.png"))
    with Image.open(result) as made:
        made.seek(2)
        return made.convert("RGB")


@pytest.mark.parametrize("arguments", RECURRENT)
def test_a_recurrent_class_runs_a_photo_and_remembers_in_a_clip(tmp_path, arguments):
    settings = {"arguments": arguments, "segment_frames": 1, "scene_cuts": False}
    model = network(tmp_path, RECURRENT[arguments], **settings)
    assert decibels(model(PHOTO), PHOTO) > 35
    assert 35 < decibels(last_frame(model, animation(tmp_path / "in.png")), model(PHOTO // 3)) < 50


def test_state_that_no_output_plainly_fits_refuses_a_clip_until_it_is_named(tmp_path):
    body, clip = (
        "return image if prev is None else (image + prev) / 2",
        animation(tmp_path / "a.png"),
    )
    model = network(tmp_path, body, arguments=", prev=None")
    (reply,) = answer(model, [Request({"body": clip.read_bytes(), "frames": b"all"}, {})], 2**30)
    assert reply.status == 400 and b"state={prev: " in reply.body
    named = network(tmp_path, body, arguments=", prev=None", state={"prev": 0}, scene_cuts=False)
    assert decibels(last_frame(named, clip), (PHOTO / 2 + PHOTO // 2 / 2 + PHOTO // 3) / 2) > 50


def test_such_an_export_refuses_a_clip_in_a_chain_too(tmp_path):
    picture, state = ("float32", [1, 3, "H", "W"]), ("float32", [1, 1, 1, 1, 2])
    nodes, outputs = (
        [("Relu", "x", "y"), ("Neg", "a", "b"), ("Abs", "a", "c")],
        {"b": state, "c": state},
    )
    graphs.graph(tmp_path / "m.onnx", nodes, {"x": picture, "a": state}, {"y": picture, **outputs})
    chain = write(
        tmp_path / "c.yaml", "steps: [{model: m.onnx, range: 0..1, runtime: onnxruntime}]"
    )
    with pytest.raises(BadRequest, match=r"recurrent.* as a\."):
        zeros = np.zeros((1, 1, 1, 1, 2), np.float32)
        pixserve.load(chain).convert(animation(tmp_path / "in.gif"), tmp_path / "out.gif", a=zeros)


@needs_data
def test_a_recurrent_model_of_tensors_says_why_it_runs_no_clip(tmp_path):
    model = pixserve.load(WEIGHTS / "rrn_32.tflite")
    (reply,) = answer(
        model, [Request({"body": animation(tmp_path / "a.gif").read_bytes()}, {})], 2**30
    )
    assert reply.status == 400 and b"recurrent" in reply.body and b"input_2" in reply.body


def test_an_optional_argument_that_is_no_state_leaves_clips_alone(tmp_path):
    body = "return image * (0.9 if mask is None else mask), image.mean(1, keepdim=True)"
    model = network(tmp_path, body, arguments=", mask=None, noise=None")
    model.convert(animation(tmp_path / "in.gif"), tmp_path / "out.gif")
    assert Image.open(tmp_path / "out.gif").n_frames == 3
