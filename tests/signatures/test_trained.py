"""Trained models with other signatures reach their known results, with no code of the user's."""

import json

import numpy as np
import pytest
import requests
from PIL import Image

import pixserve
from pixserve.cli import main
from pixserve.handlers.errors import BadRequest, SettingsError
from tests.signatures import networks
from tests.signatures.networks import PHOTOS, PLAIN, WEIGHTS, YUNET
from tests.signatures.test_faces import POINTS, points_in
from tests.support import ROOT, decibels, pixels_of, saved, write
from tests.viewer import DATA, needs_data

pytestmark = needs_data

CHAINS = {
    "denoise": "- model: {weights}/ffdnet_color.onnx",
    "style": """
        - model: {weights}/style_predict_quantized_256.tflite
        - model: {weights}/style_transfer_f16_384.tflite
          max_side: 384
    """,
    "cutout": "- {{model: {weights}/selfie_segmentation.tflite, task: mask}}",
    "brighten": "- {{model: {weights}/sci_medium_512x512.onnx, output: 30}}",
    "faces": "- {{model: upscale-x2, region: faces, face_detector: {yunet}, runtime: native}}",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each model with its settings, as a file that `serve` and `run` take, and the inputs."""
    folder = tmp_path_factory.mktemp("trained")
    for name, steps in CHAINS.items():
        write(folder / f"{name}.yaml", "steps:\n " + steps.format(weights=WEIGHTS, yunet=YUNET))
    clean = pixels_of(PHOTOS / "chelsea.png")[:, :450]
    noisy = clean + np.random.default_rng(0).normal(0, 25, clean.shape)
    (folder / "clean.png").write_bytes(saved(clean))
    (folder / "noisy.png").write_bytes(saved(noisy.round().clip(0, 255).astype(np.uint8)))
    astronaut = Image.open(PHOTOS / "astronaut.png")
    astronaut.point(lambda level: level // 6).save(folder / "dark.png")
    return folder


@pytest.fixture(
    scope="module",
    params=["run", *(pytest.param(e, marks=pytest.mark.slow) for e in ("torchserve", "ray"))],
)
def apply(request, folder):
    """Runs a model on a photo, through `run` or over HTTP, and returns the pixels."""

    def run(name, photo, **params):
        words = ["run", folder / f"{name}.yaml", photo, "-o", folder / "out.png"]
        assert main([*map(str, words), *(f"--param={k}={v}" for k, v in params.items())]) == 0
        return pixels_of(folder / "out.png")

    def post(name, photo, **params):
        files = {k: v.read_bytes() for k, v in params.items() if hasattr(v, "read_bytes")}
        query = {key: value for key, value in params.items() if key not in files}
        url = server.prediction_url(name)
        reply = requests.post(url, params=query, files=files | {"image": photo.read_bytes()})
        assert reply.ok, reply.text
        if name == "faces":
            assert np.abs(points_in(reply.headers)[0] - POINTS).max() <= 1
        return pixels_of(reply.content)

    if request.param == "run":
        yield run
        return
    models = [folder / f"{name}.yaml" for name in CHAINS]
    with pixserve.serve(models, port=0, engine=request.param) as server:
        yield post


def test_ffdnet_takes_sigma(apply, folder):
    result = apply("denoise", folder / "noisy.png", sigma=25 / 255)
    score = decibels(result, folder / "clean.png")
    assert score > 32.88  # the bare model's score, once the noise is clipped to fit into a file


def test_ffdnet_gets_its_published_score_on_noise_that_is_not_clipped(folder):
    clean = pixels_of(folder / "clean.png")
    noisy = (clean + np.random.default_rng(0).normal(0, 25, clean.shape)).transpose(2, 0, 1) / 255
    body = json.dumps({"instances": [{"image": noisy.tolist(), "sigma": [[[25 / 255]]]}]})
    reply = networks.ask(pixserve.load(WEIGHTS / "ffdnet_color.onnx"), body.encode())
    result = np.array(json.loads(reply.body)["predictions"][0]).transpose(1, 2, 0) * 255
    assert decibels(result, clean) >= 32.98


def test_magentas_two_networks(apply):
    result = apply("style", PHOTOS / "astronaut.png", style_image=PHOTOS / "coffee.png")
    score = decibels(result, DATA / "expected/astronaut.magenta-coffee.png")
    assert score >= 40


def test_selfie_segmentation(apply):
    result = apply("cutout", PHOTOS / "grace_hopper.bmp")
    opaque = result[..., 3] == 255
    assert np.array_equal(result[opaque, :3], pixels_of(PHOTOS / "grace_hopper.bmp")[opaque])
    mean = result[..., 3].mean() / 255
    assert round(mean, 2) == 0.58


def test_scis_second_output(apply, folder):
    model = pixserve.load(WEIGHTS / "sci_medium_512x512.onnx", task="tensors")
    own = model.infer(pixels_of(folder / "dark.png").transpose(2, 0, 1)[None] / np.float32(255))
    first, second = (255 * own[name][0].transpose(1, 2, 0) for name in ("output_image", "30"))
    result = apply("brighten", folder / "dark.png")
    score = decibels(result, second.round())
    assert score > 60 and decibels(result, first) < 25


def test_an_avatar(apply):
    result = apply("faces", PHOTOS / "astronaut.png", avatar="true", output_width=512)
    score = decibels(result, DATA / "expected/astronaut.aligned-face.png")
    assert score > 40


def test_the_files_alone_need_no_settings_to_show_their_signatures(folder):
    denoiser = pixserve.load(WEIGHTS / "ffdnet_color.onnx")
    assert decibels(denoiser(folder / "noisy.png", sigma="25/255"), folder / "clean.png") > 32.88
    with pytest.raises(BadRequest, match="needs sigma"):
        denoiser(folder / "noisy.png")
    with pytest.raises(SettingsError, match="task=mask"):
        pixserve.load(WEIGHTS / "selfie_segmentation.tflite", range="0..1")


def test_zero_dce_from_its_class():
    code, coffee = ROOT / "examples/zero_dce.py", pixels_of(PHOTOS / "coffee.png")
    settings = {"range": "0..1", "output": 1, **PLAIN, "runtime": "native"}
    model = pixserve.load(WEIGHTS / "zero_dce_Epoch99.pth", model_file=code, **settings)
    reply = networks.ask(model, saved((coffee * 0.15).round().astype(np.uint8)))
    score = decibels(reply.body, coffee)
    assert abs(score - 15.44) < 0.1 and reply.headers["X-Pixserve-Fit"] == "bands"
