"""A colouriser keeps the photo's own lightness, and a matte of the photo's size stays as it is."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch.nn import functional

import pixserve
from pixserve.handlers.errors import SettingsError, TooLarge
from pixserve.handlers.images import lab
from pixserve.handlers.samples import COFFEE, sample
from tests.kinds.networks import file_of

PHOTO = sample(COFFEE, 301, 450)


def by_littlecms(image):
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    levels = np.asarray(ImageCms.profileToProfile(image, *profiles, outputMode="LAB"))
    return levels[..., 0] / 2.55, levels[..., 1:].view(np.int8).astype(float)


def tinting(black, white, scale):
    """Dark parts get green and bright ones red, and all get a little yellow."""

    def tint(x):
        share = (functional.avg_pool2d(x[:, :1], 4) - black) / (white - black)
        return torch.cat([30 * share - 15, 0 * share + 8], 1) / scale

    return tint


@pytest.mark.parametrize(
    ("ends", "scale", "settings"),
    [
        ((0, 100), 1, {"l_range": "0..100"}),
        ((-50, 50), 1, {"l_range": "-50..50"}),
        ((-1, 1), 110, {"range": "-1..1", "ab_scale": 110}),
        ((0, 1), 128, {"l_range": "0..1", "ab_scale": 128}),
    ],
)
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_each_convention_gives_the_same_colours(tmp_path, name, ends, scale, settings):
    model = pixserve.load(file_of(tmp_path, tinting(*ends, scale), name, 1), **settings)
    grey = Image.fromarray(PHOTO).convert("L").convert("RGB")
    (before, _), (after, ab) = by_littlecms(grey), by_littlecms(model(grey))
    assert np.abs(after - before).max() < 1
    middle = (before > 25) & (before < 80)
    assert np.median(np.abs(ab[..., 0] - (0.3 * before - 15))[middle]) < 1.5
    assert np.median(ab[..., 1][middle]) == pytest.approx(8, abs=1)


def test_one_that_takes_grey_rgb_keeps_transparency(tmp_path):
    path = file_of(tmp_path, tinting(0, 1, 1))
    alpha = np.arange(450, dtype=np.uint8)[None].repeat(301, 0)
    result = pixserve.load(path, task="colorize", range="0..1")(np.dstack([PHOTO, alpha]))
    assert np.array_equal(np.asarray(result)[..., 3], alpha)
    # LittleCMS has D50, under which a colourful pixel's lightness differs a little.
    before, after = by_littlecms(Image.fromarray(PHOTO))[0], by_littlecms(result.convert("RGB"))[0]
    assert np.abs(after - before).mean() < 0.6


def test_a_colour_beyond_srgb_keeps_its_lightness():
    generator = torch.Generator().manual_seed(0)
    lightness = 100 * torch.rand(5000, generator=generator)
    rgb = lab.to_rgb(lightness, 100 * torch.randn(5000, 2, generator=generator))
    assert (lab.lightness(rgb) - lightness).abs().max() < 0.01


def test_a_colourisers_units_are_not_guessed(tmp_path):
    path = file_of(tmp_path, tinting(-1, 1, 110), "traced.pt", 1)
    for settings, words in (
        ({}, "task=colourise"),
        ({"task": "colourise"}, "l_range=0..100"),
        ({"l_range": "-1..1"}, "ab_scale=110"),
    ):
        with pytest.raises(pixserve.PixserveError, match=words):
            pixserve.load(path, **settings)


@pytest.mark.parametrize("size", ["450x301", "photo"])
def test_a_matte_of_the_photos_size_is_the_networks_own(tmp_path, size):
    def matte(x):
        return (12 * functional.avg_pool2d(x[:, :1], 5, 1, 2) - 6).sigmoid()

    path = file_of(tmp_path, matte)
    model = pixserve.load(path, task="mask", range="0..1", input_size=size)
    own = 255 * matte(torch.from_numpy(PHOTO).permute(2, 0, 1)[None] / 255)[0, 0].numpy()
    assert np.abs(np.asarray(model(PHOTO))[..., 3] - own)[:-2, :-2].max() <= 0.51
    if size == "photo":
        with pytest.raises(TooLarge, match="max_side"):
            model(np.zeros((4100, 4100, 3), np.uint8))
        with pytest.raises(SettingsError, match="Set the task"):
            pixserve.load(path, input_size=size)
