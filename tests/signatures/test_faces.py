"""`region=faces`, with the trained detector."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pixserve
from pixserve.handlers.errors import BadRequest, ModelError, TooLarge
from pixserve.handlers.models import faces
from tests.signatures import networks
from tests.signatures.networks import PHOTOS, PLAIN, WEIGHTS, YUNET, as_class, ask
from tests.support import decibels, pixels_of, saved
from tests.viewer import CASES, DATA, needs_cases, needs_data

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


@pytest.mark.slow
def test_no_face_of_a_crowd_is_passed_over(negative, astronaut, tmp_path):
    head = pixels_of(Image.fromarray(astronaut[40:200, 144:304]).resize((64, 64)))
    crowd = np.tile(head, (8, 9, 1))
    changed = (pixels_of(negative(crowd)) != crowd).any(2)
    assert changed[32::64, 32::64].all()
    limited = as_class(networks.Named(), tmp_path, output="negative", max_pixels=10**6, **FACES)
    with pytest.raises(TooLarge, match=r"72 faces.*max_pixels"):
        limited(crowd)


def turned(pixels, degrees):
    """The astronaut's head, turned to the left, and where its five points then are."""
    head = Image.fromarray(pixels[:240, 104:344]).rotate(degrees, Image.Resampling.BICUBIC)
    places = (POINTS @ [1, 1j] - (223.5 + 119.5j)) * np.exp(-1j * np.radians(degrees))
    return pixels_of(head), np.column_stack([places.real, places.imag]) + 119.5


@pytest.mark.parametrize("degrees", [40, 75, 90, 135, 180, 225, 270, 300])
def test_a_face_at_any_angle_is_cropped_upright_and_pasted_back(negative, astronaut, degrees):
    pixels, points = turned(astronaut, degrees)
    reply = ask(negative, saved(pixels))
    (found,) = points_in(reply.headers)
    assert np.abs(found - points).max() < 5
    ours, due = (faces.Alignment.of(each @ [1, 1j]).step for each in (found, points))
    assert abs(np.angle(ours / due, deg=True)) < 5
    face = np.s_[95:145, 95:145]
    assert decibels(pixels_of(reply.body)[face], 255 - pixels[face]) > 30


@needs_cases
@pytest.mark.parametrize("name", ["tilted", "lying"])
def test_the_avatar_of_a_turned_face(negative, name):
    avatar = negative(CASES / f"turned-face/{name}.jpg", avatar=True, strength=0)
    middle, due = np.s_[100:420, 100:420], pixels_of(CASES / "turned-face/right_avatar.jpg")
    assert decibels(pixels_of(avatar)[middle], due[middle]) > 20


@pytest.mark.parametrize("degrees", [75, 180, 270])
def test_a_turned_face_beside_an_upright_one(negative, astronaut, degrees):
    hopper = Image.open(PHOTOS / "grace_hopper.bmp").convert("RGB").resize((154, 180))
    pixels = astronaut.copy()
    pixels[320:500, 340:494] = pixels_of(hopper.rotate(degrees, Image.Resampling.BICUBIC))
    upright, other = points_in(ask(negative, saved(pixels)).headers)
    assert np.abs(upright - POINTS).max() <= 1
    step = faces.Alignment.of(other @ [1, 1j]).step
    assert abs(np.angle(step * np.exp(1j * np.radians(degrees)), deg=True)) < 8


@pytest.mark.parametrize("name", ["hubble_deep_field.jpg", "chelsea.png", "rocket.jpg"])
def test_no_face_is_made_up_at_any_angle(negative, name):
    for pixels in (np.rot90(pixels_of(PHOTOS / name), turns) for turns in range(4)):
        assert ask(negative, saved(pixels, "BMP")).headers["X-Pixserve-Faces"] == "0"


def test_a_detector_of_one_size_finds_a_turned_face_too(astronaut, tmp_path):
    model = onnx.load(YUNET)
    for side, length in zip(
        model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 256, 320), strict=True
    ):
        side.dim_value = length
    onnx.save(model, tmp_path / "fixed.onnx")
    served = pixserve.load(**PLAIN, **FACES | {"face_detector": tmp_path / "fixed.onnx"})
    pixels, points = turned(astronaut, 110)
    assert np.abs(points_in(ask(served, saved(pixels)).headers) - points).max() < 5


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
