"""One trace serves every size and every value of a parameter, and only where that is right."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.compiler.graph import Unsupported
from pixserve.handlers.loading.binding import UNBOUND, Binding
from tests import networks
from tests.core import drawn
from tests.core.running import Planned, assert_close, compiler_of, in_torch, on_cpu
from tests.formats import graphs
from tests.support import by_hand, decibels, photo, result_for, write

SIZES = [(24, 40), (25, 31), (64, 16), (17, 17), (40, 24), (33, 48), (16, 64), (47, 29)]
MIXING = torch.linspace(-1, 1, 3 * 4 * 9).view(3, 4, 3, 3).sin()


def traces_for(function, cases):
    """Each case is a size with parameters. Every result is compared with torch's."""
    compiler, programs = compiler_of(function), set()
    for target in on_cpu(), in_torch():
        for size, values in cases:
            planned = Planned(compiler, size, target, 7, binding=Binding(values=values))
            assert_close(
                planned, lambda x, given=values: function(x, **given), torch.rand(1, 3, *size)
            )
            programs.add(planned.program)
    return len(programs)


def padded_to_windows(x):
    height, width = x.shape[2:]
    x = functional.pad(x, (0, -width % 8, 0, (8 - height % 8) % 8), "reflect")
    return functional.interpolate(functional.avg_pool2d(x, 8), scale_factor=8)[..., :height, :width]


def padded_by_numpy(x):
    below, right = (int(np.ceil(side / 2) * 2 - side) for side in x.size()[-2:])
    return torch.pixel_unshuffle(nn.ReplicationPad2d((0, right, 0, below))(x), 2)


def as_tokens(x):
    count, channels, height, width = x.shape
    tokens = functional.layer_norm(x.flatten(2).transpose(1, 2), [channels])
    return tokens.transpose(1, 2).view(count, -1, height, width)


def among_channels(x):
    tokens = functional.normalize(x.flatten(2), dim=-1)
    return ((tokens @ tokens.mT).softmax(-1) @ x.flatten(2)).view_as(x)


def at_several_scales(x):
    height, width = x.size()[-2:]
    small = functional.adaptive_max_pool2d(x, (height // 4, width // 4))
    return x * functional.interpolate(small, size=(height, width))


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: functional.interpolate(x, scale_factor=0.7, mode="bilinear"), 1),
        (lambda x: functional.interpolate(x, (x.shape[2] * 2, 9), mode="bicubic"), 1),
        (lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True), 4),
        (lambda x: x - x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3]), 1),
        (lambda x: x * math.ceil(x.shape[2] / 8) + x.shape[3] / 100, 1),
        (lambda x: x * x.mean((2, 3), keepdim=True).expand_as(x), 1),
        (lambda x: torch.cat([x, x.new_ones(1, 2, *x.shape[2:])], 1), 1),
        (lambda x: x[:, :, 2:-3, : x.shape[3] // 2], 1),
        (lambda x: x.tanh() if x.shape[2] > x.shape[3] else x.sigmoid(), 2),
        (lambda x: x * 2 if x.shape[2] % 2 else x, 2),
        (as_tokens, 1),
        (among_channels, 1),
        (at_several_scales, 1),
        # Older releases of torch ask for themselves whether a slice cuts anything off.
        (padded_to_windows, 1 if torch.__version__ >= "2.13" else 4),
        (padded_by_numpy, 4),
    ],
)
def test_a_new_size_needs_no_new_trace(function, most):
    assert traces_for(function, [(size, {}) for size in SIZES]) <= most


@pytest.mark.parametrize(
    "build", [AnimeGANv2, lambda: Compact(8, 2, 2), networks.Style, networks.UNet]
)
def test_whole_networks_are_traced_once(build):
    torch.manual_seed(0)
    assert traces_for(build().eval(), [((8 * n, 96 - 8 * n), {}) for n in (3, 5, 8)]) == 1


class Resizes(nn.Module):
    """It does what exports spell with arithmetic on sizes."""

    def __init__(self):
        super().__init__()
        self.first, self.last = networks.conv(3, 4), networks.conv(8, 3)

    def forward(self, x):
        height, width = x.shape[2], x.shape[3]
        features = self.first(functional.pad(x, [0, width % 2, 0, height % 2], "replicate"))
        small = functional.interpolate(features, [height // 2, width // 3], mode="bilinear")
        small = functional.interpolate(small, scale_factor=2.0)
        again = functional.interpolate(small, features.shape[2:], mode="bicubic")
        return self.last(torch.cat([features, again], 1))[:, :, :height, :width]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["traced", "scripted", "onnx"])
def test_a_saved_graph_that_reads_its_size_needs_no_trace_for_each(form, tmp_path):
    torch.manual_seed(0)
    module, path = Resizes().eval(), tmp_path / ("m.onnx" if form == "onnx" else "m.pt")
    if form == "onnx":
        graphs.exported(module, path, True)
    else:
        example = torch.rand(1, 3, 33, 47)
        (torch.jit.trace(module, example) if form == "traced" else torch.jit.script(module)).save(
            path
        )
    model = pixserve.load(path, range="0..1", runtime="native", precision="fp32")
    for size in SIZES:
        assert decibels(model(photo(*size)), by_hand(module, photo(*size))) > 60
    assert not model.choice.executable.footprint.compiler.pinned


CACHE = {}


def cached_by_name(x):
    grid = CACHE.setdefault(f"{x.shape[2]}x{x.shape[3]}", len(CACHE))
    return x + grid


def swallows_errors(x):
    try:
        rows = len(range(x.shape[2]))
    except Exception:
        rows = 0
    return x * rows


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.linspace(0, 1, x.shape[3]),
        lambda x: x * (int(x.shape[2]) / 100),
        lambda x: x * np.sqrt(float(x.shape[2])),
        lambda x: sum(x.split(8, 2)[:2]),
        lambda x: x.flip(2) + x,
        cached_by_name,
        swallows_errors,
    ],
)
def test_a_network_that_needs_the_very_size_is_traced_for_each(function):
    assert traces_for(function, [(size, {}) for size in SIZES]) == len(SIZES)


def with_a_plane(plane):
    return lambda x, level: torch.conv2d(torch.cat([x, plane(x, level)], 1), MIXING)


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x, level: x * level + (1 - level) * x.tanh(), 1),
        (lambda x, level: x / (level / 255 + 1) - level, 1),
        (lambda x, level: torch.lerp(x, x.sigmoid(), level).clamp(max=level), 1),
        (lambda x, level: (x + 1) ** level, 3),
        (lambda x, level: x + torch.tensor([level]).view(1, 1, 1, 1).cos(), 1),
        (lambda x, level: x + torch.arange(3.0).view(3, 1, 1) * level, 1),
        (lambda x, level: x.tanh() if level > 1 else x * level, 2),
        (with_a_plane(lambda x, level: torch.full((1, 1, *x.shape[2:]), level)), 1),
        (with_a_plane(lambda x, level: x.new_full((len(x), 1, *x.shape[2:]), level / 255)), 1),
        (with_a_plane(lambda x, level: torch.ones_like(x[:, :1]) * level), 1),
        (with_a_plane(lambda x, level: torch.ones(1, 1, *x.shape[2:]) * level), 1),
        (with_a_plane(lambda x, level: torch.full_like(x[:, :1], level)), 1),
        (with_a_plane(lambda x, level: torch.tensor(level).repeat(1, 1, *x.shape[2:])), 1),
        (with_a_plane(lambda x, level: torch.tensor(level).expand(1, 1, *x.shape[2:])), 1),
        (lambda x, level: x * math.exp(level), 8),
        (lambda x, level: torch.conv2d(x, MIXING[:, :3] * level), 8),
        (lambda x, level: functional.leaky_relu(x - 0.5, level), 8),
        (lambda x, level: functional.interpolate(x, scale_factor=level), 8),
        (lambda x, level: x * level if isinstance(level, float) else x, 8),
    ],
)
def test_a_new_value_is_right_and_seldom_needs_a_trace(function, most):
    levels = [0.3, 2.0, 0.5, 1.7, 1.0, 0.25, 3.5, 0.9]
    assert (
        traces_for(function, [(s, {"level": v}) for s, v in zip(SIZES, levels, strict=True)])
        <= most
    )


def test_a_whole_number_may_place_pixels():
    def function(x, by):
        return functional.pad(x, (by, 0, 0, by))[..., : x.shape[2], : x.shape[3]] * by

    assert traces_for(function, [((20, 30), {"by": by}) for by in (1, 4, 9)]) == 1


@settings(max_examples=60)
@given(st.data(), st.lists(st.tuples(*[st.integers(5, 30)] * 2), min_size=2, max_size=4))
def test_random_graphs_hold_at_other_sizes(data, sizes):
    torch.manual_seed(0)
    traces_for(drawn.Tangle(data.draw).eval(), [(size, {}) for size in sizes])


def test_a_size_that_the_network_refuses_is_refused_and_changes_nothing():
    compiler = compiler_of(nn.Sequential(nn.ReflectionPad2d(5), nn.Conv2d(3, 3, 21)))
    program, _ = compiler.program(30, 30, UNBOUND)
    with pytest.raises(Unsupported):
        compiler.program(8, 30, UNBOUND)
    assert compiler.program(40, 50, UNBOUND)[0] is program and not compiler.pinned


def test_no_symbol_stays_behind_in_the_network():
    class Remembers(nn.Module):
        size = None

        def forward(self, x):
            if self.size != x.shape:
                self.size, self.ones = x.shape, torch.ones(1, 1, *x.shape[2:])
            return x + self.ones

    assert traces_for(module := Remembers(), [(size, {}) for size in SIZES[:1] * 2 + SIZES])
    assert type(module.ones) is torch.Tensor and type(module.size[2]) is int


LOOKS_AT_TYPES = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))
    def forward(self, image, level: float = 1.0):
        return image * self.gain * (level / 2 if isinstance(level, float) else level)
"""


def test_a_network_that_looks_at_a_parameters_type_gets_real_numbers(tmp_path):
    torch.save({"gain": torch.ones(1)}, weights := tmp_path / "w.pt")
    code = write(tmp_path / "net.py", LOOKS_AT_TYPES)
    model = pixserve.load(weights, model_file=code, range="0..1", runtime="native")
    for level in 0.8, 1.6:
        assert decibels(model(photo(), level=level), (photo() * level / 2).round()) > 50


def test_a_value_that_only_a_large_picture_allows_runs_on_the_kernels(tmp_path):
    torch.save({"gain": torch.ones(1)}, weights := tmp_path / "w.pt")
    source = LOOKS_AT_TYPES[: LOOKS_AT_TYPES.index("return")].replace("float = 1.0", "int = 1")
    shifted = 'torch.nn.functional.pad(image, (level, 0, 0, 0), "reflect")[..., : image.shape[3]]'
    code = write(tmp_path / "net.py", f"{source}return self.gain * {shifted}\n")
    model = pixserve.load(weights, model_file=code, range="0..1", runtime="native")
    result = result_for(model, photo(60, 90), level=50)
    assert result.notes["Runtime"].startswith("native")
    assert np.array_equal(result.rgb[:, 50:], photo(60, 90)[:, :40])


HOOKED = """
from pixserve.handlers import ImageHandler
class Handler(ImageHandler):
    def preprocess(self, picture):
        net = next(each for each in self.model.modules() if hasattr(each, "gain"))
        {change}
        return picture
"""


@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
@pytest.mark.parametrize(
    "change",
    [
        "net.share = picture.width / 100",
        "net.gain.detach().fill_(picture.width / 100)",
    ],
)
def test_what_a_hook_changes_in_the_network_shows(tmp_path, runtime, change):
    torch.save({"gain": torch.ones(1)}, weights := tmp_path / "w.pt")
    source = LOOKS_AT_TYPES.replace(", level: float = 1.0", "").replace(
        "    def __init", "    share = 1.0\n    def __init"
    )
    code = write(tmp_path / "net.py", source[: source.index("(level / 2")] + "self.share\n")
    handler = write(tmp_path / "hooks.py", HOOKED.format(change=change))
    model = pixserve.load(
        weights, model_file=code, handler=handler, range="0..1", runtime=runtime, precision="fp32"
    )
    for width in 40, 80, 40:
        pixels = photo(30, width)
        assert decibels(model(pixels), (pixels * (width / 100)).round()) > 50
