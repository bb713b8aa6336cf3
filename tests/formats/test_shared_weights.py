"""Every shared model file gives its known answer through one real server, with no user code."""

import io

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import pixserve
from tests.servers import post
from tests.support import ANIMEGAN, REAL_COMPACT, command, decibels, pixels_of, saved, set5_score
from tests.viewer import DATA, needs_data

pytestmark = needs_data

WEIGHTS, PHOTOS = DATA / "weights", DATA / "images/photos"
LUMA = WEIGHTS / "pytorch_super_resolution.onnx"
QUANTISED = WEIGHTS / "animeganv2_hayao_256x256_integer_quant.tflite"
MOBILENET = WEIGHTS / "mobilenet_v1_0.25_128_quant.tflite"


@pytest.fixture(scope="module")
def run():
    # Untuned, to start sooner: a runtime that ran out of time gives way to plain torch.
    models = [ANIMEGAN, REAL_COMPACT, LUMA, QUANTISED, MOBILENET]
    with pixserve.serve(models, port=0, tune_seconds=1, threads=2, precision="fp32") as server:

        def run(model, photo):
            reply = post(
                server, model.stem, photo if isinstance(photo, bytes) else photo.read_bytes()
            )
            assert reply.ok, reply.text
            return reply.json() if model == MOBILENET else reply.content

        yield run


@pytest.mark.slow
def test_the_upscaler(run):
    assert set5_score(lambda path: run(REAL_COMPACT, path), 4) == pytest.approx(28.23, abs=0.02)


def test_animegan_and_its_quantised_twin(run):
    chelsea = run(ANIMEGAN, PHOTOS / "chelsea.png")
    assert decibels(chelsea, DATA / "expected/chelsea.animeganv2.png") >= 45
    small = pixels_of(Image.open(PHOTOS / "astronaut.png").resize((256, 256)))
    bare = Interpreter(str(QUANTISED))
    bare.allocate_tensors()
    bare.set_tensor(bare.get_input_details()[0]["index"], np.float32(small[None] / 127.5 - 1))
    bare.invoke()
    due = np.rint((bare.get_tensor(bare.get_output_details()[0]["index"])[0] + 1) * 127.5)
    assert decibels(run(QUANTISED, saved(small)), due) >= 45
    assert decibels(run(QUANTISED, PHOTOS / "chelsea.png"), chelsea) > 17


def test_the_luma_model_gives_any_photo_back_three_times_as_large_in_colour(run):
    sharp = Image.open(PHOTOS / "coffee.png").convert("RGB")
    for size in [(250, 131), (50, 33)]:
        small = sharp.resize(size, Image.Resampling.BICUBIC)
        made = Image.open(io.BytesIO(run(LUMA, saved(pixels_of(small)))))
        assert made.size == (3 * size[0], 3 * size[1])
        assert decibels(made, small.resize(made.size, Image.Resampling.BICUBIC)) > 27
        assert np.ptp(pixels_of(made), axis=2).mean() > 60


def test_the_classifier(run):
    best = run(MOBILENET, PHOTOS / "coffee.png")["predictions"][0]
    assert (best["label"], round(best["score"], 2)) == ("espresso", 0.82)
    labelled = pixserve.load(MOBILENET, labels=WEIGHTS / "imagenet_labels.txt")
    assert labelled(PHOTOS / "coffee.png")[0] == best


@pytest.mark.parametrize(
    ("name", "hints"),
    [
        ("FSRCNN-x2-trainckpt.pt", ["--model-file"]),
        ("selfie_segmentation.tflite", ["task=mask"]),
    ],
)
@pytest.mark.slow
def test_those_that_need_more_say_what(name, hints):
    done = command("serve", WEIGHTS / name, "--port", "0")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(hint in done.stderr for hint in hints)
