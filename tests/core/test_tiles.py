"""Blended tiles serve only if they keep the picture, or if the user has accepted them."""

import re
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixserve.handlers.core.steps import finish
from pixserve.handlers.core.traits import Traits
from pixserve.handlers.devices.device import CPU
from pixserve.handlers.errors import TooLarge
from pixserve.handlers.execute.trial import decibels_of_tiles
from pixserve.handlers.images.tensors import to_tensor
from tests.support import decibels, noise, one_weight_model, photo, quickly, result_for, write

BLUR = "return torch.nn.functional.avg_pool2d(image, 5, 1, 2, count_include_pad=False)"
LEVELS = "return image - image.mean() + 0.5"
CONTRAST = "return (image - 0.5) * 0.1 / (image.std() + 0.05) + 0.5"


def load(folder, body, **settings):
    weights, code = one_weight_model(folder, f"float(image.max())\n{body}")
    return quickly(weights, model_file=code, range="0..1", **settings)


def scene(kind):
    """Two halves that differ, or one small part that differs from all the rest."""
    pixels = photo(500, 700).copy()
    if kind == "halves":
        pixels[:250] = 200
    else:
        pixels = noise(500, 700)
        pixels[300:450, 100:250] //= 8
    return pixels


@pytest.mark.parametrize("kind", ["halves", "patch"])
def test_tiles_that_keep_the_picture_serve(tmp_path, kind):
    model = load(tmp_path, BLUR, memory_mb=16)
    result = result_for(model, scene(kind))
    assert re.match(r"tiles of .* dB from a whole run in a trial", result.notes["Fit"])
    assert decibels(result.rgb, load(tmp_path, BLUR)(scene(kind))) > 40


@pytest.mark.parametrize(
    ("body", "kind"), [(LEVELS, "halves"), (LEVELS, "patch"), (CONTRAST, "halves")]
)
def test_tiles_that_change_it_are_refused_with_three_remedies_that_work(tmp_path, body, kind):
    model, pixels = load(tmp_path, body, memory_mb=16), scene(kind)
    with pytest.raises(TooLarge, match="tiles=true") as refusal:
        model(pixels)
    side, more = re.search(r"max_side=(\d+).*`memory_mb` by (\d+)", str(refusal.value)).groups()
    assert result_for(model, pixels, max_side=int(side)).notes["Fit"] == "whole"
    with pytest.raises(TooLarge):
        model(pixels, max_side=int(side) * 3 // 2)
    roomy = load(tmp_path, body, memory_mb=16 + int(more))
    assert (whole := result_for(roomy, pixels)).notes["Fit"] == "whole"
    assert decibels(load(tmp_path, body, memory_mb=16, tiles=True)(pixels), whole.rgb) < 40


def test_tiles_keep_the_grid_of_a_network_that_halves_its_picture(tmp_path):
    body = """
        coarse = torch.nn.functional.avg_pool2d(image, 8)
        return 0.5 * image + 0.5 * torch.nn.functional.interpolate(coarse, scale_factor=8)
    """
    body, pixels = textwrap.dedent(body), scene("patch")
    assert decibels(load(tmp_path, body, memory_mb=16)(pixels), load(tmp_path, body)(pixels)) > 60


def test_a_chain_names_the_max_side_of_the_photo_that_was_sent(tmp_path):
    one_weight_model(tmp_path, f"float(image.max())\n{LEVELS}")
    steps = "steps: [{model: upscale-x2}, {model: net.pt, model_file: net.py, range: 0..1}]"
    chain = quickly(write(tmp_path / "chain.yaml", steps), memory_mb=16)
    with pytest.raises(TooLarge) as refusal:
        chain(scene("halves"))
    side = int(re.search(r"max_side=(\d+)", str(refusal.value))[1])
    assert chain(scene("halves"), max_side=side).width == 2 * side


def test_a_model_of_one_size_keeps_its_tiles(tmp_path):
    model = load(tmp_path, LEVELS, input_size="64x64")
    assert result_for(model, scene("halves")).notes["Fit"].startswith("tiles of 64x64")


@given(st.integers(32, 150), st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 8, 64]))
def test_a_trial_tells_local_work_from_global_at_any_size(side, height, wider, multiple):
    traits = Traits("0..1", multiple=multiple)
    size = traits.padded(height, traits.padded(side, side)[1] + wider)
    tile = tuple(map(min, traits.padded(side, side), size))
    pixels = np.zeros((*size, 3), np.uint8) + np.linspace(0, 255, size[1]).astype(np.uint8)[:, None]

    def trial(function):
        def run(part, *_):
            yield
            assert part.shape[:2] == traits.padded(*part.shape[:2])
            return function(to_tensor(part, "0..1", CPU))

        network = SimpleNamespace(traits=traits, output_channels=3, margin=0)
        return finish(decibels_of_tiles(pixels, tile, network, run))

    assert trial(lambda image: 1 - image) > 90 > 40 > trial(lambda x: x - x.mean() + 0.5)
