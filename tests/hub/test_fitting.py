"""A bare classifier's photo is cropped or padded as in its training."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import pixserve
from pixserve.handlers.errors import SettingsError
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.models.fitting import Fitting
from tests.support import noise

PHOTO = Image.fromarray(noise(90, 150))
CROPPED = PHOTO.resize((53, 32), Image.Resampling.BICUBIC).crop((12, 2, 40, 30))


@pytest.fixture
def seen(tmp_path):
    """Gives the pixels that a network of 28×28 gets with some settings."""
    network = torch.nn.Sequential(torch.nn.Flatten())
    path = tmp_path / "net.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 28, 28),), path, dynamo=False)

    def pixels(**settings):
        model = pixserve.load(path, task="embedding", range="0..255", **settings)
        return np.reshape(model(PHOTO), (3, 28, 28)).transpose(1, 2, 0).round()

    return pixels


def test_a_photo_is_stretched_cropped_or_padded(seen):
    assert np.array_equal(seen(), PHOTO.resize((28, 28), Image.Resampling.BILINEAR))
    assert np.array_equal(seen(crop_pct=0.875, interpolation="bicubic"), CROPPED)
    padded = ImageOps.pad(PHOTO, (28, 28), Image.Resampling.BILINEAR, (114,) * 3, (0.5, 0.49))
    assert np.array_equal(seen(pad_level=114), padded)
    assert not seen(input_fit="contain")[0].any()
    with pytest.raises(SettingsError, match="crop_pct"):
        seen(input_fit="contain", crop_pct=0.9)


@pytest.mark.parametrize(
    "said",
    [
        {"size": 28, "crop_pct": 0.875},
        {"size": {"shortest_edge": 32}, "crop_size": {"height": 28}, "do_center_crop": True},
    ],
)
def test_an_exports_preprocessor_config_says_how(seen, said, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(said | {"resample": 3}))
    assert np.array_equal(seen(), CROPPED)
    assert np.array_equal(seen(input_fit="stretch"), PHOTO.resize((28, 28)))


SIDES = st.integers(1, 40) | st.just(30_000)


@given(
    st.sampled_from(["cover", "contain"]),
    st.floats(0.1, 1),
    st.tuples(SIDES, st.integers(1, 40)).flatmap(st.permutations),
    st.tuples(st.integers(8, 64), st.integers(8, 64)),
)
def test_any_photo_gets_the_networks_size(fit, share, photo, size):
    levels = np.full((*photo, 4), 9000, np.uint16)
    fitted = Fitting(fit, share)(Picture(levels[..., :3], levels[..., 3]), *size)
    assert fitted.rgb.shape[:2] == fitted.alpha.shape == size
    assert fitted.rgb.max() == 9000 and (fit == "contain" or fitted.rgb.min() == 9000)
