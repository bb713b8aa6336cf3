"""`region=faces`, with the trained detector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pixserve
from pixserve.handlers.errors import BadRequest, ModelError
from pixserve.handlers.models import faces
from tests.signatures import networks
from tests.signatures.networks import PHOTOS, PLAIN, WEIGHTS, YUNET, as_class, ask
from tests.support import decibels, pixels_of, saved
from tests.viewer import DATA, needs_data

pytestmark = needs_data
POINTS = np.array([(203.4, 103.6), (247.5, 104.4), (224.1, 127.7), (204.0, 143.1), (242.9, 143.7)])
FACES = {"region": "faces", "face_detector": YUNET}


@pytest.fixture(scope="module")
def negative(tmp_path_factory):
    return as_class(networks.Named(), tmp_path_factory.mktemp("net"), output="negative", **FACES)


@pytest.fixture(scope="module")
def astronaut():
    return pixels_of(PHOTOS / "astronaut.png")


def points_in(headers):
    faces = headers["X-Pixserve-Face-Points"].split("; ")
    return np.array([[point.split(",") for point in face.split()] for face in faces], float)


def test_the_face_is_changed_in_place_with_a_soft_edge_and_nothing_else_is(negative, astronaut):
    reply = ask(negative, saved(astronaut))
    assert reply.headers["X-Pixserve-Faces"] == "1"
    assert np.abs(points_in(reply.headers)[0] - POINTS).max() <= 1
    result, face = pixels_of(reply.body), np.s_[90:150, 195:255]
    assert decibels(result[face], 255 - astronaut[face]) > 30
    rows, columns = np.nonzero((result != astronaut).any(2))
    assert rows.min() > 15 and rows.max() < 205 and columns.min() > 140 and columns.max() < 310
    old, new = (p[112, 130:200].astype(float).sum(1) for p in (astronaut, result))
    shares = ((new - old) / (765 - 2 * old))[np.abs(765 - 2 * old) > 60]
    assert np.sum((shares > 0.1) & (shares < 0.9)) >= 4


def test_a_photo_with_no_face_comes_back_as_it_was(negative):
    reply = ask(negative, (PHOTOS / "coffee.png").read_bytes())
    assert reply.headers["X-Pixserve-Faces"] == "0"
    assert np.array_equal(pixels_of(reply.body), pixels_of(PHOTOS / "coffee.png"))
    with pytest.raises(BadRequest, match="no face"):
        negative(PHOTOS / "coffee.png", avatar=True)


def test_the_avatar_is_the_aligned_crop(negative, astronaut):
    expected = pixels_of(DATA / "expected/astronaut.aligned-face.png")[..., :3]
    assert decibels(negative(astronaut, avatar=True, strength=0), expected) > 40
    assert decibels(negative(astronaut, avatar=True), 255 - expected) > 40
    assert negative(astronaut, avatar=True, output_width=64).size == (64, 64)


def test_several_faces_and_one_that_fills_a_large_photo(negative, astronaut):
    pair = np.hstack([astronaut[:, :320], astronaut[:, 170:]])
    assert ask(negative, saved(pair)).headers["X-Pixserve-Faces"] == "2"
    selfie = Image.fromarray(astronaut[:250, 100:350]).resize((2500, 2500))
    reply = ask(negative, saved(pixels_of(selfie), "BMP"), accept="image/jpeg")
    assert reply.headers["X-Pixserve-Faces"] == "1"
    assert np.abs(points_in(reply.headers)[0] / 10 + (100, 0) - POINTS).max() < 5


def test_an_upscaler_keeps_the_photos_size_and_its_alpha(astronaut):
    rgba = np.dstack([astronaut, networks.blob(512, 512) | 1])
    result = pixels_of(pixserve.load(**PLAIN, **FACES)(rgba))
    assert np.array_equal(result[..., 3], rgba[..., 3]) and 35 < decibels(result, rgba) < 99


@pytest.mark.parametrize("size", [(1, 1), (2, 3000)])
def test_any_size(negative, size):
    assert negative(np.zeros((*size, 3), np.uint8)).size == size[::-1]


@given(
    st.complex_numbers(min_magnitude=0.05, max_magnitude=9), st.complex_numbers(max_magnitude=3000)
)
def test_alignment_recovers_any_similarity(step, origin):
    found = faces.Alignment.of(origin + step * faces._TEMPLATE)
    assert abs(found.step - step) < 1e-9 and abs(found.origin - origin) < 1e-6


def test_the_detector_is_fetched_by_name_and_another_file_is_refused(
    monkeypatch, empty_cache, astronaut
):
    monkeypatch.setenv("PIXSERVE_MIRROR", WEIGHTS.as_uri())
    model = pixserve.load(region="faces", **PLAIN)
    assert ask(model, saved(astronaut)).headers["X-Pixserve-Faces"] == "1"
    with pytest.raises(ModelError, match="not YuNet"):
        pixserve.load(region="faces", face_detector=WEIGHTS / "ffdnet_color.onnx", **PLAIN)
