import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pixserve.handlers.images import transparency
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.images.resample import scale_alpha, shrink
from tests.codec.files import distance, noise

both_depths = pytest.mark.parametrize("dtype", [np.uint8, np.uint16])


def fill_transparent(picture):
    return transparency.fill_transparent(Frames.of(picture)).numpy()[0]


def test_a_picture_that_fits_is_returned_itself():
    picture = Picture(noise(4, 9, 3))
    assert shrink(picture, 9) is picture
    assert np.shares_memory(fill_transparent(picture), picture.rgb)


@both_depths
def test_shrink_keeps_type_notes_and_at_least_one_pixel(dtype):
    small = shrink(Picture(noise(2, 300, 3, dtype=dtype), notes={"Frames": "first of 2"}), 10)
    assert (small.rgb.shape, small.rgb.dtype) == ((1, 10, 3), dtype)
    assert small.notes == {"Frames": "first of 2"}


@both_depths
def test_shrink_averages_and_does_not_alias(dtype):
    stripes = np.zeros((64, 64, 3), dtype)
    stripes[:, ::2] = 200
    assert distance(shrink(Picture(stripes), 16).rgb[:, 3:-3], np.full((16, 10, 3), 100)) <= 1


@both_depths
def test_hidden_colour_does_not_bleed_when_shrinking(dtype):
    rgb, alpha = np.zeros((40, 40, 3), dtype), np.zeros((40, 40), dtype)
    rgb[9:30, 9:30], alpha[9:30, 9:30] = 201, np.iinfo(dtype).max
    small = shrink(Picture(rgb, alpha), 13)
    assert set(small.rgb[small.alpha > 0].ravel()) == {201}
    assert (small.alpha[0, 0] >> 4, small.alpha[6, 6]) == (0, np.iinfo(dtype).max)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 4900), st.sampled_from("BH"))
def test_one_visible_pixel_colours_everything(height, width, place, dtype):
    rgb, alpha = noise(height, width, 3, dtype=dtype), np.zeros((height, width), dtype)
    alpha.flat[place % alpha.size] = 1
    before = rgb.copy()
    assert (fill_transparent(Picture(rgb, alpha)) == rgb[alpha > 0]).all()
    assert distance(rgb, before) == 0


def test_the_fill_comes_from_the_nearer_side_and_spares_what_is_visible():
    rgb, alpha = noise(30, 200, 3), np.ones((30, 200), np.uint8)
    rgb[:, :20], rgb[:, 150:170], alpha[:, 20:150] = 50, 220, 0
    filled = fill_transparent(Picture(rgb, alpha))
    assert distance(filled[alpha > 0], rgb[alpha > 0]) == 0
    assert (filled[:, 20:60] == 50).all()
    assert (filled[:, 110:150] == 220).all()


@both_depths
def test_alpha_scales_smoothly_and_stays_opaque(dtype):
    peak = np.iinfo(dtype).max
    alpha = np.zeros((5, 8), dtype)
    alpha[:, 4:] = peak
    assert scale_alpha(alpha, 5, 8) is alpha
    large = scale_alpha(alpha, 15, 24)
    assert (large.shape, large.dtype) == ((15, 24), dtype)
    assert (large[:, 14:] == peak).all()
    assert not large[:, :10].any()
    assert 0 < large[0, 11] < large[0, 12] < peak
