"""A YAML file of steps as a model."""

import numpy as np
import pytest
import torch

import pixserve
from pixserve.handlers.errors import ModelError, SettingsError
from tests.formats import graphs
from tests.signatures import networks
from tests.signatures.networks import PLAIN, ask, blob
from tests.signatures.test_outputs import SCENE, SHAPE, segmenter
from tests.support import decibels, noise, photo, pixels_of, quickly, saved, write

PHOTO = photo()
KNOBS = f"model: net.pt, model_file: {networks.__file__}:Knobs, range: 0..1"
MIXER = f"model: net.pt, model_file: {networks.__file__}:Mixer, range: 0..1"


def chain(folder, *steps, top="", **settings):
    torch.save({"gain": torch.ones(1)}, folder / "net.pt")
    lines = [top, "steps:", *(f"  - {{{step}}}" for step in steps)]
    return pixserve.load(write(folder / "chain.yaml", "\n".join(lines)), **PLAIN | settings)


def test_pictures_are_not_rounded_to_8_bits_between_steps(tmp_path):
    steps = [f"{KNOBS}, from: {{level: request.{name}}}" for name in ("down", "up")]
    result = chain(tmp_path, *steps)(PHOTO, down=1 / 64, up=64)
    assert np.array_equal(result, PHOTO)


def test_a_step_has_defaults_and_options_and_a_request_outranks_the_defaults(tmp_path):
    first = f"{KNOBS}, params: {{level: 0.5, output_width: 28}}"
    model = chain(tmp_path, first, "model: upscale-x2")
    dark, bright = pixels_of(model(PHOTO)), pixels_of(model(PHOTO, level=1))
    assert dark.shape == PHOTO.shape and decibels(dark, bright / 2) > 35
    assert model(PHOTO, output_scale=3).size == (168, 120)


def test_a_matte_feeds_a_mask_and_a_file_is_a_default(tmp_path):
    segmenter(tmp_path / "red.onnx", "shares")
    (tmp_path / "grey.png").write_bytes(saved(np.full((4, 4, 3), 99, np.uint8)))
    second = (
        f"{MIXER}, from: {{image: request.image, mask: red}}, params: {{guide: grey.png, level: 1}}"
    )
    model = chain(tmp_path, "model: red.onnx, task: mask, range: 0..1", second)
    assert decibels(model(SCENE), np.where(SHAPE[..., None], SCENE, 99)) > 30
    archive = pixserve.build(tmp_path / "chain.yaml", tmp_path / "chain.mar")
    for name in ("red.onnx", "grey.png", "net.pt", "chain.yaml"):
        (tmp_path / name).unlink()
    assert np.array_equal(pixserve.load(archive, **PLAIN)(SCENE), model(SCENE))


def test_a_number_that_one_step_measures_is_a_parameter_of_the_next(tmp_path):
    specs = {"x": ("float32", [1, 3, 8, 8])}, {"mean": ("float32", [1, 1, 1, 1])}
    graphs.graph(tmp_path / "meter.onnx", [("ReduceMean", "x", "mean")], *specs)
    steps = "model: meter.onnx, from: {x: request.image}", f"{KNOBS}, from: {{level: meter.mean}}"
    assert np.all(pixels_of(chain(tmp_path, *steps)(np.full((9, 9, 3), 51, np.uint8))) == 10)


def test_a_chains_runtime_reaches_each_exported_step_that_it_suits(tmp_path):
    specs = {"x": ("float32", [1, 3, 8, 8])}, {"mean": ("float32", [1, 1, 1, 1])}
    graphs.graph(tmp_path / "meter.onnx", [("ReduceMean", "x", "mean")], *specs)
    graphs.exported(quickly().network.module, tmp_path / "up.onnx", {2: "height", 3: "width"})
    steps = ["model: meter.onnx, from: {x: request.image}", "model: up.onnx, range: 0..1"]
    steps.append(f"{KNOBS}, from: {{level: meter.mean}}")
    for runtime in "torch", "native":
        facts = chain(tmp_path, *steps, runtime=runtime).describe()["steps"]
        assert (facts["up"]["runtime"], facts["up"]["precision"]) == (runtime, "fp32")
        assert facts["meter"]["runtime"] == "onnxruntime"


def test_a_steps_inputs_are_the_chains(tmp_path):
    model = chain(tmp_path, "model: upscale-x2", MIXER)
    form = {"file": saved(PHOTO), "guide": saved(noise(80, 112)), "level": b"1"}
    assert "also needs mask" in str(ask(model, form).error)
    reply = ask(model, form | {"mask": saved(blob(40, 56) * 0)})
    assert np.array_equal(pixels_of(reply.body), noise(80, 112))


@pytest.mark.slow
def test_check_takes_the_file_and_sends_the_inputs_that_it_needs(tmp_path):
    chain(tmp_path, MIXER, "model: upscale-x2", top="runtime: torch\nprecision: fp32")
    report = pixserve.check(tmp_path / "chain.yaml")
    assert report.ok and report.answered, str(report)
    broken = pixserve.check(write(tmp_path / "broken.yaml", "steps: [absent.pt]"))
    assert not broken.ok and "step 1" in str(broken)


def test_run_sees_a_change_in_any_step(tmp_path):
    chain(tmp_path, f"{KNOBS}, params: {{level: 1}}")
    (tmp_path / "in.png").write_bytes(saved(PHOTO))

    def run():
        return pixserve.run(tmp_path / "chain.yaml", tmp_path / "in.png", f"{tmp_path}/o/", **PLAIN)

    assert run().written and run().skipped
    torch.save({"gain": torch.ones(1) / 2}, tmp_path / "net.pt")
    assert run().written and decibels(tmp_path / "o/in.png", PHOTO / 2) > 50


@pytest.mark.parametrize(
    ("steps", "top", "said"),
    [
        ([], "", "no list of 1 to 32 steps"),
        (["modle: upscale-x2"], "", "step 1: .* names no model"),
        (["model: upscale-x2", "model: upscale-x3"], "", "step 2: .* Did you mean upscale-x2"),
        (["model: upscale-x2, regoin: faces"], "", "step 1: .* Did you mean region"),
        (["model: upscale-x2, workers: 2"], "", "Move it above `steps`"),
        (["model: upscale-x2"], "range: 0..1", "under the step that it is meant for"),
        (["model: upscale-x2"], "version: 2", "Upgrade pixserve"),
        (["model: chain.yaml"], "", "a chain itself"),
        (["model: upscale-x2, name: a", "model: upscale-x2, name: a"], "", "no other step has"),
        (["model: upscale-x2, from: later"], "", "`from` is 'later'"),
        (["model: upscale-x2, from: {image: later}"], "", "Choose from request.image"),
        ([f"{KNOBS}, params: {{levl: 1}}"], "", "Did you mean level"),
        ([f"{KNOBS}, params: {{level: high}}"], "", "level is 'high', but must be a number"),
        ([f"{MIXER}, params: {{guide: absent.png}}"], "", "no file 'absent.png'"),
        (["model: upscale-x2", f"{KNOBS}, from: {{level: upscale-x2}}"], "", "gives a picture"),
        (["model: upscale-x2", f"{KNOBS}, from: {{image: request.image}}"], "", "No later step"),
        (["model: upscale-x2, task: tensors"], "", "makes no picture"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, steps, top, said):
    with pytest.raises((SettingsError, ModelError), match=said):
        chain(tmp_path, *steps, top=top)
