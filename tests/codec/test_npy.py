import numpy as np
import pytest

from pixserve.handlers.errors import BadRequest, CorruptImage, UnsupportedMedia
from pixserve.handlers.images.decode import from_array
from tests.codec.files import distance, noise, npy, read, saved

RGB = noise(6, 7, 3)
both_ways = pytest.mark.parametrize("load", [from_array, lambda array: read(npy(array))])


@both_ways
@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (RGB, RGB),
        (RGB[None], RGB),
        (RGB.transpose(2, 0, 1)[None], RGB),
        (np.asfortranarray(RGB), RGB),
        (RGB[:3, :3], RGB[:3, :3]),
        (RGB[..., 0], RGB[..., [0, 0, 0]]),
        (RGB[..., :2], RGB[..., [0, 0, 0, 1]]),
        (RGB.astype(np.int64), RGB),
        (RGB.astype(np.float32), RGB),
        ((RGB / 255).astype(np.float16), RGB),
        (RGB > 99, (RGB > 99) * np.uint8(255)),
        ((RGB.astype("u2") * 200).astype(">u2"), RGB.astype("u2") * 200),
    ],
)
def test_layouts_and_types(load, array, expected):
    result = load(array).to_array()
    assert result.dtype == expected.dtype
    assert distance(result, expected) == 0
    assert not np.shares_memory(result, array)


@both_ways
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (RGB / 127.5 - 1, "from -.* Scale or clip"),
        (RGB / 200, "Scale or clip"),
        (RGB * 2.0, "Scale or clip"),
        (RGB.astype(int) * 2, "integers in 0..255"),
        (np.full((2, 2), np.nan), "NaN"),
        (np.stack([RGB, RGB]), "not one image"),
        (noise(5, 5, 5), "not one image"),
        (RGB[:0], "not one image"),
        (RGB.astype(complex), "not pixels"),
        (np.array([{}], object), "not pixels"),
    ],
)
def test_what_is_not_an_image_says_why(load, array, cause):
    with pytest.raises(BadRequest, match=cause):
        load(array)


@both_ways
def test_a_wrapped_file_keeps_its_trailing_nuls(load):
    black = np.zeros((4, 4, 3), np.uint8)
    assert distance(load(np.array(saved(black, "BMP"))).rgb, black) == 0


def test_a_wrapped_file_is_described_as_itself():
    with pytest.raises(UnsupportedMedia, match="HTML"):
        read(npy(np.array(b"<html>")))


def test_a_header_cannot_promise_more_than_the_body_holds():
    with pytest.raises(CorruptImage, match="promises more"):
        read(npy(RGB).replace(b"(6, 7, 3), }        ", b"(60000, 70000, 3), }"))
