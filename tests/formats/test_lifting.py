"""An export of one size runs at others only if it then gives what its torch original gives."""

import logging
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pixserve
from pixserve.handlers.backends.choice import open_backend
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.loading.exported import as_network
from pixserve.handlers.loading.translated import translate
from tests.formats import graphs
from tests.formats.test_translation import tflite
from tests.networks import conv
from tests.support import by_hand, decibels, photo, pixels_of
from tests.viewer import CASES, DATA, needs_cases, needs_data

WIDTH = 4
WINDOW = {"filterHeight": 8, "filterWidth": 12, "strideH": 1, "strideW": 1}
PLAIN = {"runtime": "torch", "precision": "fp32", "range": "0..1"}


class Parts(nn.Module):
    """The layers that a block may use."""

    def __init__(self):
        super().__init__()
        self.conv, self.strided = conv(WIDTH, WIDTH), conv(WIDTH, WIDTH, stride=2)
        self.wide, self.narrow = conv(WIDTH, 4 * WIDTH), conv(4 * WIDTH, WIDTH)
        self.joined, self.unpadded = conv(2 * WIDTH, WIDTH), conv(WIDTH, WIDTH, 7, padding=0)
        self.up, self.linear = nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1), nn.Linear(WIDTH, WIDTH)
        self.group, self.layer = nn.GroupNorm(2, WIDTH), nn.LayerNorm(WIDTH)
        self.instance = nn.InstanceNorm2d(WIDTH, affine=True)
        self.gain, self.slope = nn.Parameter(torch.tensor(0.64)), nn.PReLU(init=0.37)
        self.embed = nn.Linear(2, WIDTH)


def sized(x, h, w, mode="bilinear"):
    return F.interpolate(x, (h, w), mode=mode)


def by_rows(x, h, w):
    return torch.cat([x[:, :, : h // 2] * 2, x[:, :, h // 2 :]], 2)


def in_windows(x, h, w, side):
    cut = x.reshape(1, WIDTH, h // side, side, w // side, side)
    return (cut - cut.mean((3, 5), keepdim=True)).reshape(1, WIDTH, h, w)


def as_tokens(p, x):
    return p.linear(x.flatten(2).transpose(1, 2)).transpose(1, 2)


def assigned(x, place):
    x = x.clone()
    x[place] = x[place] * 2
    return x


def box(x, side):
    return F.conv2d(x, torch.full((WIDTH, 1, side, side), side**-2), None, 1, side // 2, 1, WIDTH)


def with_sides(p, x, h, w):
    means = torch.cat([x.mean((2, 3))[:, :2], torch.tensor([[h / 100, w / 100]])], 1)
    return x + p.linear(means)[..., None, None]


def by_factor(x, factor):
    return F.interpolate(x, scale_factor=factor)


def gram(x, h, w):
    flat = x.flatten(2)
    return (flat @ flat.transpose(1, 2) / (h * w) @ flat).reshape(1, WIDTH, h, w)


# A block gets its layers, a feature map, and its height and width as Python's integers.
LIFTED = {
    "residual": lambda p, x, h, w: x + 0.2 * F.leaky_relu(p.conv(x), 0.1),
    "ranges": lambda p, x, h, w: (((x * 2 - 1) * 127.5 + 127.5) / 255 - 0.485) / 0.229,
    "fractions": lambda p, x, h, w: 0.7 * x + 0.3 * F.leaky_relu(p.conv(x), 0.05),
    "activations": lambda p, x, h, w: (
        F.gelu(x) + F.gelu(x, approximate="tanh") * F.relu6(x + 3) / 6
    ),
    "learnt numbers": lambda p, x, h, w: x + p.gain * p.slope(x),
    "pixel norm": lambda p, x, h, w: x * (x.pow(2).mean(1, True) + 1e-8).rsqrt() / 2**0.5,
    "mirrored": lambda p, x, h, w: p.unpadded(F.pad(x, [3] * 4, "reflect")),
    "instance norm": lambda p, x, h, w: p.instance(x),
    "group norm": lambda p, x, h, w: p.group(x),
    "norm by hand": lambda p, x, h, w: (x - x.mean((2, 3), True)) / (x.std((2, 3), True, True) + 1),
    "layer norm": lambda p, x, h, w: p.layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "tokens": lambda p, x, h, w: as_tokens(p, x).reshape(1, WIDTH, h, w),
    "excitation": lambda p, x, h, w: x * p.linear(x.mean((2, 3))).view(1, -1, 1, 1).expand_as(x),
    "global gate": lambda p, x, h, w: x * p.conv(F.adaptive_avg_pool2d(x, 1)).sigmoid(),
    "global map": lambda p, x, h, w: p.joined(torch.cat([x, sized(x.amax((2, 3), True), h, w)], 1)),
    "level map": lambda p, x, h, w: p.conv(x.mean((2, 3), True).repeat(1, 1, h, w)) + x,
    "channel halves": lambda p, x, h, w: torch.cat(x.chunk(2, 1)[::-1], 1) * x[:, :1],
    "channel sum": lambda p, x, h, w: x + x.sum(1, keepdim=True) / WIDTH,
    "channel shuffle": lambda p, x, h, w: x.view(1, 2, 2, h, w).transpose(1, 2).reshape(x.shape),
    "some channels": lambda p, x, h, w: assigned(x, np.s_[:, :2]),
    "zeros": lambda p, x, h, w: torch.max(p.conv(x), torch.zeros_like(x)),
    "flip": lambda p, x, h, w: x + p.conv(x).flip(3),
    "shuffles": lambda p, x, h, w: F.pixel_shuffle(p.wide(p.narrow(F.pixel_unshuffle(x, 2))), 2),
    "every other": lambda p, x, h, w: x + p.up(x[:, :, ::2, 1::2]),
    "transposed": lambda p, x, h, w: p.joined(torch.cat([x, p.up(F.max_pool2d(x, 2))], 1)),
    "by a factor": lambda p, x, h, w: x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2),
    "to the skip": lambda p, x, h, w: p.joined(torch.cat([x, sized(p.strided(x), h, w)], 1)),
    "padded to the skip": lambda p, x, h, w: x + F.pad(p.up(F.max_pool2d(x, 2)), [0, w % 2, 0, 0]),
    "spatial gate": lambda p, x, h, w: x * sized(F.max_pool2d(p.strided(x), 7, 3), h, w).sigmoid(),
}
BAKED = {
    "divisor": lambda p, x, h, w: x + x.sum((2, 3), True) / (h * w),
    "two sums": lambda p, x, h, w: x + x.sum(3, True).sum(2, True) * (1 / (h * w)),
    "length": lambda p, x, h, w: x + x.norm(dim=(2, 3), keepdim=True) / (h * w) ** 0.5,
    "count": lambda p, x, h, w: x + (x.mean((2, 3), True) * (h * w)).abs().log1p(),
    "side": lambda p, x, h, w: x + (x * w).sin(),
    "hundredths": lambda p, x, h, w: p.conv(x) * (h / 100),
    "quarter": lambda p, x, h, w: p.conv(x) * (h / 256),
    "offset": lambda p, x, h, w: x + (h + w) / 1000,
    "logarithm": lambda p, x, h, w: x * math.log2(h),
    "exponent": lambda p, x, h, w: x.abs() ** (w / 50),
    "bound": lambda p, x, h, w: x.clamp(max=h / 500),
    "slope": lambda p, x, h, w: F.leaky_relu(x, h / 100),
    "threshold": lambda p, x, h, w: torch.where(x > h / 1000, x, 0),
    "level": lambda p, x, h, w: x + torch.full_like(x, w / 100),
    "fill": lambda p, x, h, w: F.avg_pool2d(F.pad(x, [1] * 4, value=h / 100), 3, 1),
    "of a statistic": lambda p, x, h, w: x + x.mean() * (w / 90),
    "embedded": lambda p, x, h, w: x + p.embed(torch.tensor([[h, w]]) / 100)[..., None, None],
    "beside statistics": with_sides,
    "box filter": lambda p, x, h, w: box(x, h // 16 * 2 + 1),
    "factor": lambda p, x, h, w: x + p.conv(by_factor(x, 40 / h)).amax((2, 3), True),
    "third": lambda p, x, h, w: x + x[:, :, : h // 3].mean((2, 3), True),
    "small roll": lambda p, x, h, w: x + x.roll(w // 10, 3),
    "gram": lambda p, x, h, w: gram(x, h, w),
    "pyramid": lambda p, x, h, w: x + sized(F.adaptive_avg_pool2d(x, 4), h, w),
    "fine pyramid": lambda p, x, h, w: x + sized(F.adaptive_max_pool2d(x, 32), h, w),
    "window": lambda p, x, h, w: x + sized(F.avg_pool2d(x, (h // 8, w // 8)), h, w),
    "whole window": lambda p, x, h, w: x + sized(F.avg_pool2d(x, 64), h, w),
    "blur": lambda p, x, h, w: F.avg_pool2d(x, h // 16 * 2 + 1, 1, h // 16),
    "split": lambda p, x, h, w: by_rows(x, h, w),
    "chunks": lambda p, x, h, w: torch.cat(x.split(w // 2, 3)[::-1], 3),
    "corner": lambda p, x, h, w: x + x[:, :, :64, :64].mean((2, 3), True),
    "centre": lambda p, x, h, w: x + x[:, :, h // 2, w // 2, None, None],
    "lower half": lambda p, x, h, w: x + x[:, :, h // 2 :].mean((2, 3), True),
    "some rows": lambda p, x, h, w: assigned(x, np.s_[:, :, : h // 2]),
    "roll": lambda p, x, h, w: x + x.roll(w // 2, 3),
    "shift": lambda p, x, h, w: F.pad(x, [w // 8, -(w // 8), 0, 0]),
    "border": lambda p, x, h, w: x + F.pad(x, [w // 8] * 4).mean((2, 3), True),
    "to a multiple": lambda p, x, h, w: p.group(F.pad(x, [0, -w % 64, 0, -h % 64]))[..., :h, :w],
    "positions": lambda p, x, h, w: x + torch.linspace(0, 1, w),
    "thumbnail": lambda p, x, h, w: x + sized(p.conv(sized(x, 32, 32)), h, w),
    "working size": lambda p, x, h, w: sized(p.conv(sized(x, 64, 64)), h, w),
    "enlarged": lambda p, x, h, w: sized(p.strided(sized(x, 128, 128, "nearest")), h, w),
    "windows": lambda p, x, h, w: in_windows(x, h, w, h // 8),
}


class Stack(nn.Module):
    def __init__(self, names, live=False):
        """With `live`, a trace follows the height and the width."""
        super().__init__()
        torch.manual_seed(0)
        self.live = live
        self.blocks = [(LIFTED | BAKED)[name] for name in names]
        self.parts = nn.ModuleList(Parts() for _ in names)
        self.first, self.last = conv(3, WIDTH), conv(WIDTH, 3)

    def forward(self, image):
        x = self.first(image)
        for block, parts in zip(self.blocks, self.parts, strict=True):
            x = block(parts, x, *(x.shape[2:] if self.live else map(int, x.shape[2:])))
        return self.last(x) * 0.5 + 0.5


def lifted(path):
    settings = Settings(device="cpu")
    exported = as_network(open_backend(path, path.suffix[1:], settings, 1), settings)
    module = translate(exported).lifted
    return module if isinstance(module, nn.Module) else None


@torch.no_grad()
def is_lifted_and_right(names, size, folder):
    """Fails if it is lifted and wrong. At odd sizes either may raise, and pixserve then pads."""
    original = Stack(names).eval()
    if not (ours := lifted(graphs.exported(original, folder / "m.onnx", False, size))):
        return False
    for other in (96, 160), (40, 32), (75, 53):
        image = torch.rand(1, 3, *other) * torch.linspace(0, 1, other[0])[:, None]
        try:
            result, due = ours(image), original(image)
        except RuntimeError:
            assert other[0] % 2, names
        else:
            torch.testing.assert_close(result, due, atol=1e-3, rtol=1e-3, msg=f"{names} {other}")
    return True


@pytest.mark.parametrize("name", [*LIFTED, *BAKED])
def test_each_block(name, tmp_path):
    assert is_lifted_and_right([name], (64, 64), tmp_path) == (name in LIFTED)


def test_a_round_number_is_no_proof_beside_a_round_side(tmp_path):
    assert not is_lifted_and_right(["hundredths"], (80, 80), tmp_path)
    assert is_lifted_and_right(["residual", "ranges", "pixel norm"], (100, 200), tmp_path)


def test_stacks_of_blocks_at_any_exported_size(tmp_path):
    rng, plain = random.Random(0), sorted(LIFTED)
    for _ in range(16):
        names, size = rng.sample(plain, 3), rng.choice([(64, 64), (64, 128), (128, 96)])
        assert is_lifted_and_right(names, size, tmp_path), names
        names.insert(rng.randrange(4), rng.choice(sorted(BAKED)))
        is_lifted_and_right(names, (64, 64), tmp_path)


def test_a_u_net_runs_at_an_odd_size_as_its_original_does(tmp_path, caplog):
    original = Stack(["to the skip", "group norm", "spatial gate"]).eval()
    with caplog.at_level(logging.INFO, "pixserve"):
        model = pixserve.load(graphs.exported(original, tmp_path / "m.onnx", False), **PLAIN)
    assert decibels(model(photo(75, 101)), by_hand(original, photo(75, 101))) > 60
    assert "compared with its own engine only at that size" in caplog.text


def test_the_nearest_pixel_is_torchs_at_every_size(tmp_path):
    class Coarse(nn.Module):
        def forward(self, image):
            return sized(F.max_pool2d(F.max_pool2d(image, 2), 2), *image.shape[2:], "nearest")

    ours = lifted(graphs.exported(Coarse(), tmp_path / "m.onnx", False))
    for image in (torch.rand(1, 3, height, 8) for height in range(8, 300)):
        assert torch.equal(ours(image), Coarse()(image))


@pytest.mark.filterwarnings("ignore")
def test_a_mask_is_lifted_with_its_photo(tmp_path):
    class Filler(nn.Conv2d):
        def forward(self, image, mask):
            return image * (1 - mask) + mask * super().forward(torch.cat([image, mask], 1))

    original, examples = (
        Filler(4, 3, 3, padding=1),
        (torch.rand(1, 3, 64, 64), torch.ones(1, 1, 64, 64)),
    )
    torch.onnx.export(
        original, examples, tmp_path / "m.onnx", input_names=["image", "mask"], dynamo=False
    )
    model, pixels = pixserve.load(tmp_path / "m.onnx", **PLAIN), photo(75, 101)
    due = by_hand(lambda image: original(image, torch.ones(1, 1, 75, 101)), pixels)
    assert model.network.is_lifted
    assert decibels(model(pixels, mask=np.full((75, 101), 255, np.uint8)), due) > 50


@pytest.mark.parametrize("pads", [False, True])
def test_a_last_crop_follows_the_photo_unless_it_undoes_a_pad(pads, tmp_path):
    class Cropped(nn.Conv2d):
        def forward(self, image):
            h, w = map(int, image.shape[2:])
            padded = F.pad(image, [0, -w % 32, 0, -h % 32]) if pads else image
            return super().forward(padded)[:, :, :h, :w].clamp(0, 1)

    original = Cropped(3, 3, 3, padding=1)
    model = pixserve.load(graphs.exported(original, tmp_path / "m.onnx", False), **PLAIN)
    assert model.network.is_lifted != pads
    assert pads or decibels(model(photo(75, 101)), by_hand(original, photo(75, 101))) > 60


def test_a_target_that_no_feature_map_had_is_no_factor(tmp_path):
    layers = conv(3, 3), nn.Upsample((128, 192))
    path = graphs.exported(nn.Sequential(*layers), tmp_path / "m.onnx", False)
    assert pixserve.load(path, **PLAIN).network.traits.fixed_size == (64, 96)


@needs_cases
def test_a_sum_over_the_picture_keeps_the_size_and_the_log_says_why(caplog):
    with caplog.at_level(logging.INFO, "pixserve"):
        model = pixserve.load(CASES / "lifted-size/grey_world.onnx", **PLAIN)
    assert model.network.traits.fixed_size == (64, 64)
    assert "keeps its size of 64x64, because it sums over the picture" in caplog.text
    assert 90 < pixels_of(model(CASES / "lifted-size/photo.png")).mean() < 130


@pytest.mark.parametrize(
    ("case", "is_lifted"),
    [
        (("RESIZE_BILINEAR", [[32, 48]], ("ResizeBilinear", {})), True),
        (("MUL", [np.float32([0.5])], None), True),
        (("MUL", [np.float32([1 / 384])], None), False),
        (("ADD", [np.arange(24, dtype=np.float32)[:, None]], None), False),
        (("AVERAGE_POOL_2D", [], ("Pool2D", WINDOW)), False),
    ],
)
def test_tflite_has_the_same_rules(case, is_lifted, tmp_path):
    path = tflite(tmp_path / "m.tflite", *case, image=np.zeros((1, 16, 24, 3), np.float32))
    assert bool(lifted(path)) == is_lifted


@needs_data
@pytest.mark.parametrize(
    "name",
    ["pytorch_super_resolution.onnx", "sci_medium_512x512.onnx", "style_transfer_f16_384.tflite"],
)
def test_the_trained_convolutional_exports_are_lifted(name):
    settings = {"output": "30"} if name.startswith("sci") else {}
    assert pixserve.load(DATA / "weights" / name, **PLAIN, **settings).network.is_lifted
