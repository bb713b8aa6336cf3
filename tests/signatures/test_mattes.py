"""How a segmenter's output is chosen and read, and the colour at a cut-out's edge."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import pixserve
from pixserve.handlers.errors import InferenceError, ModelError, SettingsError
from pixserve.handlers.images.picture import Picture
from tests.signatures.networks import exported
from tests.support import decibels, pixels_of, result_for
from tests.viewer import CASES, needs_cases

SIDE = 64
SUBJECT, WALL = np.array([200, 40, 40]), np.array([30, 220, 40])


def disc(height=SIDE, width=SIDE, softness=0.06):
    rows, columns = np.ogrid[-0.5 : 0.5 : height * 1j, -0.5 : 0.5 : width * 1j]
    return ((0.3 - np.hypot(rows, columns)) / softness + 0.5).clip(0, 1)


def mixed(alpha, front=SUBJECT, back=WALL):
    return np.rint(front * alpha[..., None] + back * (1 - alpha[..., None])).astype(np.uint8)


SCENE, MATTE = mixed(disc()), disc() * 255


class Key(nn.Module):
    """Finds the subject's share of each pixel by its red, and gives what `finish` makes of it."""

    def __init__(self, finish):
        super().__init__()
        self.finish, self.red = finish, nn.Conv2d(3, 1, 1)
        self.red.weight.data = torch.tensor([1.5, 0, 0]).view(1, 3, 1, 1)
        self.red.bias.data = torch.tensor([-30 / 170])

    def forward(self, x):
        return self.finish(self.red(x).clamp(0, 1), x)


def load(folder, finish, name="m.onnx", **settings):
    path = exported(Key(finish), {"x": torch.rand(1, 3, SIDE, SIDE)}, folder / name)
    settings = {"input_size": f"{SIDE}x{SIDE}", "range": "0..1"} | settings
    return pixserve.load(path, task="mask", **settings)


def matte_of(model, scene=SCENE):
    return pixels_of(model(scene, matte=True))[..., 0]


def logit(matte):
    return (matte.clamp(1e-4, 1 - 1e-4) / (1 - matte.clamp(1e-4, 1 - 1e-4))).log()


def coarse(matte, factor, mode=None):
    small = functional.avg_pool2d(matte, factor)
    return functional.interpolate(small, scale_factor=factor, mode=mode) if mode else small


def ringing(matte):
    """The same once it is cut to 0..1."""
    return matte + 0.2 * (matte > 0.999).float() - 0.02 * (matte < 0.001).float()


KINDS = {
    "overshoot": lambda m, x: ringing(m),
    "levels": lambda m, x: m * 255,
    "levels that overshoot": lambda m, x: (m + 0.1 * (m > 0.999).float()) * 255 - 1e-3,
    "bytes": lambda m, x: (m * 255).round().to(torch.uint8),
    "tanh": lambda m, x: m * 2 - 1,
    "logits": lambda m, x: logit(m),
    "large logits": lambda m, x: logit(m) + 150 * ((m > 0.999).float() - (m < 0.001).float()),
    "two shares": lambda m, x: torch.cat([1 - m, m], 1),
    "two shares that overshoot": lambda m, x: torch.cat([1 - ringing(m), ringing(m)], 1),
    "two shares in levels": lambda m, x: torch.cat([1 - m, m], 1) * 255,
    "two logits": lambda m, x: torch.cat([-logit(m), logit(m)], 1) / 2,
    "two logits, channels last": lambda m, x: torch.cat([m * 0, logit(m)], 1).permute(0, 2, 3, 1),
    "four shares": lambda m, x: torch.cat([1 - m, m / 2, m / 4, m / 4], 1),
    "grey in three channels": lambda m, x: m.repeat(1, 3, 1, 1),
    "RGBA": lambda m, x: torch.cat([x, m], 1),
    "premultiplied RGBA in levels": lambda m, x: torch.cat([x * m, m], 1) * 255,
    "colour first": lambda m, x: (x * 1, m),
    "features first": lambda m, x: (torch.cat([x, x * x], 1) * 9 - 4, m),
    "coarsest first": lambda m, x: (coarse(m, 8), coarse(m, 4), coarse(m, 2), m),
    "coarsest first, of one size": lambda m, x: (*(coarse(m, n, "nearest") for n in (8, 2)), m),
    "seven of one size": lambda m, x: (m, *(coarse(m, n, "bilinear") for n in (2, 2, 4, 4, 8, 16))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_matte_is_found_and_read_rightly(tmp_path, kind):
    model = load(tmp_path, KINDS[kind])
    assert np.abs(matte_of(model) - MATTE).max() < 2
    assert model.describe()["warnings"] == []


@pytest.mark.parametrize("name", ["traced.pt", "m.pt2", "m.xml"])
@pytest.mark.parametrize("kind", ["overshoot", "RGBA", "coarsest first"])
def test_so_it_is_in_other_formats(tmp_path, name, kind):
    assert np.abs(matte_of(load(tmp_path, KINDS[kind], name)) - MATTE).max() < 2


@pytest.mark.parametrize(
    ("finish", "share"),
    [(KINDS["bytes"], 0.25), (KINDS["levels"], 0), (KINDS["logits"], 0.6), (KINDS["tanh"], 0.75)],
)
def test_a_flat_picture_is_read_as_any_other(tmp_path, finish, share):
    flat = mixed(np.full((SIDE, SIDE), share))
    assert np.abs(matte_of(load(tmp_path, finish), flat) - share * 255).max() < 2


def test_mattes_that_show_different_things_stop_the_start(tmp_path):
    def rim_and_matte(matte, _):
        return 4 * matte * (1 - matte), matte

    with pytest.raises(SettingsError, match="--set output="):
        load(tmp_path, rim_and_matte)
    assert np.abs(matte_of(load(tmp_path, rim_and_matte, output=1)) - MATTE).max() < 2


def test_values_that_are_no_matte_stop_the_start(tmp_path):
    with pytest.raises(ModelError, match=r"from 0 to 40 .*--set output_range="):
        load(tmp_path, lambda matte, _: matte * 40, range="0..1")
    with pytest.raises(ModelError, match="is a picture"):
        load(tmp_path, lambda _, photo: photo * 0.9)


def test_a_range_that_the_samples_hid_is_asked_for(tmp_path):
    def rare(matte, photo):
        return matte * 255 * (photo[:, 2:] - 40 / 255).abs().amax().lt(0.01).float()

    with pytest.raises(InferenceError, match=r"reaches 255 .*--set output_range="):
        load(tmp_path, rare, range="0..1")(SCENE)
    model = load(tmp_path, rare, range="0..1", output_range="0..255")
    assert np.abs(matte_of(model) - MATTE).max() < 2


@needs_cases
@pytest.mark.parametrize("case", ["range", "wrong-output", "normalisation", "halo"])
def test_the_reported_cases(case):
    folder = CASES / f"matte-{case}"
    model = pixserve.load(next(folder.glob("*.onnx")), task="mask")
    options = {"background": "white"} if case == "halo" else {"matte": True}
    right = Image.open(next(folder.glob("right*"))).convert("RGB")
    assert decibels(model(folder / "disc.png", **options), right) > 50


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return load(tmp_path_factory.mktemp("key"), lambda matte, _: matte)


@pytest.mark.parametrize("size", [(64, 64), (700, 1100)])
@pytest.mark.parametrize("seed", range(2))
def test_a_soft_edge_has_the_subjects_own_colour(key, size, seed):
    """Only red is fixed, since the model goes by it."""
    front, back = np.random.default_rng(seed).integers(0, 256, (2, 3))
    front[0], back[0] = SUBJECT[0], WALL[0]
    alpha = disc(*size)
    scene = mixed(alpha, front, back)
    cut = pixels_of(key(scene))
    assert np.abs(cut[..., :3] - front)[cut[..., 3] > 25].max() <= 12
    assert np.array_equal(cut[..., :3][cut[..., 3] == 255], scene[cut[..., 3] == 255])
    on_white = mixed(cut[..., 3] / 255, front, 255)
    assert np.abs(pixels_of(key(scene, background="white")) - on_white.astype(int)).max() <= 6


def test_each_stretch_of_an_edge_has_the_colour_beside_it_in_16_bits_too(key):
    alpha, slope = disc(), np.linspace(0, 255, SIDE)
    front = np.stack(np.broadcast_arrays(200, slope[:, None], slope), 2)
    back = np.stack(np.broadcast_arrays(30, 255 - slope, slope[::-1, None]), 2)
    cut = result_for(key, Picture(mixed(alpha, front, back).astype(np.uint16) * 257))
    assert (np.abs(cut.rgb / 257 - front) * alpha[..., None]).max() < 10


def test_a_wide_veil_keeps_its_detail(key):
    veil = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    veil[..., 0] = 115
    assert decibels(pixels_of(key(veil))[..., :3], veil) > 40


def test_a_cut_out_is_not_unmixed_twice(key):
    once = np.dstack([mixed(disc()), np.rint(MATTE).astype(np.uint8)])
    assert np.array_equal(pixels_of(key(once))[..., :3], once[..., :3])
