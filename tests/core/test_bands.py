import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn import functional

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.compiler.graph import Op, Unsupported
from pixserve.handlers.core.steps import finish
from pixserve.handlers.core.traits import Traits
from pixserve.handlers.errors import OutOfMemory
from pixserve.handlers.execute import store
from pixserve.handlers.execute.tiles import blended_tiles
from tests import networks
from tests.core import drawn
from tests.core.running import Planned, in_torch, program_of
from tests.support import (
    ANIMEGAN,
    REAL_COMPACT,
    RLFN,
    ROOT,
    by_hand,
    decibels,
    load_zoo,
    photo,
    quickly,
    result_for,
)
from tests.viewer import DATA, needs_data

# Each with the multiple that its sides must be.
BUILDERS = {
    "AnimeGANv2": (AnimeGANv2, 1),
    "AnimeGANv2 unaligned": (lambda: AnimeGANv2(False), 4),
    "Compact": (lambda: Compact(8, 3, 3), 1),
    "Style": (networks.Style, 4),
    "UNet": (networks.UNet, 8),
    "Gated": (networks.Gated, 2),
}


def in_bands(module, image, rows, room=None, narrow=False):
    planned = Planned(module, image.shape[2:], in_torch(), rows)
    assert not planned.program.breaks
    if narrow or room is not None:
        held = planned.schedule.held
        planned.storing(held, 2**40 if room is None else room, held if narrow else ())
    return planned(image)


def why_not_in_bands(forward, height, width):
    try:
        return program_of(forward, height, width).why_not_in_bands
    except Unsupported as reason:
        return str(reason)


def assert_same(module, image, rows, tolerance=2e-4):
    with torch.no_grad():
        whole = module(image.clone())
    torch.testing.assert_close(in_bands(module, image, rows), whole, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=12)
@given(height=st.integers(9, 70), width=st.integers(9, 40), rows=st.integers(1, 40))
def test_any_band_size_gives_the_whole_image_result(name, height, width, rows):
    torch.manual_seed(0)
    build, multiple = BUILDERS[name]
    size = [-(-side // multiple) * multiple for side in (height, width)]
    # Bright at the bottom, so that a band's own statistics would be far off.
    image = torch.rand(1, 3, *size) * torch.linspace(0.1, 1, size[0])[:, None]
    assert_same(build().eval(), image, rows)


@st.composite
def layers(draw):
    kernel, stride, dilation = (
        draw(st.integers(1, 5)),
        draw(st.integers(1, 3)),
        draw(st.integers(1, 2)),
    )
    padding, half = draw(st.integers(0, 6)), draw(st.integers(0, kernel // 2))
    sides, flag = draw(st.tuples(*[st.integers(0, 8)] * 4)), draw(st.booleans())
    target = draw(
        st.sampled_from([{"size": (kernel * 7, 5 + padding)}, {"scale_factor": 0.4 * kernel}])
    )
    mode = draw(st.sampled_from(["bilinear", "bicubic"]))
    choices = [
        lambda: nn.Conv2d(3, 6, kernel, stride, padding, dilation, groups=3 if flag else 1),
        lambda: nn.Conv2d(3, 2, (kernel, 2), padding="same"),
        lambda: nn.ConvTranspose2d(
            3, 2, kernel, stride, half, (stride - 1) * flag, dilation=dilation
        ),
        lambda: nn.MaxPool2d(kernel, stride, half, dilation, ceil_mode=flag),
        lambda: nn.AvgPool2d(kernel, stride, half, flag, count_include_pad=padding % 2 == 0),
        lambda: nn.ReflectionPad2d(sides),
        lambda: nn.ReplicationPad2d(sides),
        lambda: nn.ConstantPad2d([side - 3 for side in sides], 0.5),
        lambda: nn.Upsample(**target, mode=mode, align_corners=flag),
        lambda: nn.Upsample(**target, mode="nearest" if flag else "nearest-exact"),
    ]
    return draw(st.sampled_from(choices))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=500)
@given(layers(), st.integers(9, 30), st.integers(1, 9))
def test_every_kind_of_layer_is_exact_in_bands(build, height, rows):
    torch.manual_seed(0)
    assert_same(build(), torch.randn(1, 3, height, 11), rows, tolerance=2e-5)


@settings(max_examples=150)
@given(st.data(), st.integers(5, 20), st.integers(5, 20), st.integers(1, 9))
def test_random_graphs_are_exact_in_bands(data, height, width, rows):
    torch.manual_seed(0)
    assert_same(drawn.Tangle(data.draw).eval(), torch.randn(1, 3, height, width), rows)


@pytest.mark.parametrize("build", [drawn.windowed, drawn.Patchwise, drawn.AmongChannels])
@settings(max_examples=80)
@given(st.data(), st.integers(1, 5), st.integers(1, 4), st.integers(1, 12))
def test_attention_is_exact_in_bands(build, data, tall, wide, rows):
    torch.manual_seed(0)
    module = build(data.draw).eval()
    assert_same(module, torch.randn(1, 3, tall * module.side, wide * module.side), rows)


def test_recording_attention_among_channels_takes_no_memory_for_each_pixel():
    def forward(image):
        tokens = functional.normalize(image.flatten(2), dim=-1)
        return ((tokens @ tokens.mT).softmax(-1) @ image.flatten(2)).view_as(image)

    program_of(forward, 30, 40)  # which imports what it needs
    tracemalloc.start()
    graph = program_of(forward, 3000, 4000).graph
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert any(node.op is Op.MOMENTS for node in graph.nodes) and peak < 10**6


class Experts(nn.Module):
    """The brightest colour picks the layer."""

    def __init__(self, *experts):
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(self, image):
        return self.experts[image.mean((0, 2, 3)).argmax() - 1](image)


def test_one_recording_of_a_mixture_of_experts_holds_for_every_picture():
    torch.manual_seed(0)
    module = Experts(*(nn.Conv2d(3, 4, side, padding="same") for side in (1, 3, 5)))
    for colour in torch.eye(3):
        assert_same(module, torch.rand(1, 3, 8, 6) + colour.view(3, 1, 1), 3)
    assert type(module.experts) is nn.ModuleList


@pytest.mark.parametrize(
    ("other", "cause"), [(nn.ReLU(inplace=True), "overwrite"), (nn.Conv2d(3, 1, 1), "in shape")]
)
def test_experts_that_cannot_all_run_side_by_side_are_refused(other, cause):
    with pytest.raises(Unsupported, match=cause):
        program_of(Experts(other, nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), 8, 6)


def shuffled(image, shape, order, result):
    return image.view(shape).permute(order).reshape(result)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: shuffled(x, (1, 3, 2, 2, 8, 6), (0, 1, 4, 2, 5, 3), (1, 3, 16, 12)),
        lambda x: shuffled(x, (1, 2, 2, 3, 8, 6), (0, 3, 4, 1, 5, 2), (1, 3, 16, 12)),
        lambda x: shuffled(x, (1, 12, 4, 2, 3, 2), (0, 3, 5, 1, 2, 4), (1, 48, 4, 3)),
        lambda x: shuffled(x, (1, 4, 3, 8, 6), (0, 2, 1, 3, 4), x.shape),
        lambda x: functional.instance_norm(x.view(1, 2, -1)).view_as(x),
        lambda x: (x.flatten(2) - x.flatten(2).mean(2, keepdim=True)).view_as(x),
        lambda x: functional.pad(x.movedim(1, 3), (0, 0, 1, 2, 3, 0))[:, 1:, :, 1:].movedim(3, 1),
        lambda x: (x.permute(0, 3, 2, 1) * torch.arange(8.0)[:, None]).transpose(1, 3),
        lambda x: x.view(1, 2, 3, 2, 8, 6)[:, :, 1:].flatten(1, 3),
        lambda x: x.view(1, 4, 3, 8, 6)[:, :, 2],
        lambda x: x.view(1, 3, 4, 8, 6).sum(1),
        lambda x: x.view(1, 2, 6, 8, 6).mean(1, keepdim=True)[:, 0],
        lambda x: torch.conv2d(x.transpose(2, 3), torch.arange(24.0).view(2, 12, 1, 1)).mT,
        lambda x: x.mean(1).unsqueeze(1).expand(-1, 5, -1, -1),
    ],
)
def test_reshapes_that_only_move_pixels_are_followed(forward):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 12, 1)
    assert_same(lambda x: forward(first(x)), torch.randn(1, 3, 8, 6), 3)


def test_shifted_windows_need_a_mask_that_keeps_the_edges_apart():
    def forward(image):
        tokens = image.roll(2, 2).view(3, 4, 4, 16).permute(1, 2, 3, 0).reshape(4, 64, 3)
        mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return mixed.view(1, 16, 16, 3).permute(0, 3, 1, 2).roll(-2, 2)

    assert "wrap round" in why_not_in_bands(forward, 16, 16)


def test_a_deep_network_takes_few_steps_for_each_layer():
    planned = Planned(Compact(8, 60, 2), (400, 50), in_torch(), rows=50)
    assert len(planned.schedule.steps) < 61 * (400 / 50 + 3)


def overwrites_a_slice(image):
    image = image * 1
    image[:, :, :2] *= 0
    return image


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.flip(2),
        lambda x: x.cumsum(2),
        lambda x: x.roll(1, 2),
        lambda x: x.transpose(2, 3),
        lambda x: x + x.transpose(2, 3),
        lambda x: x @ torch.ones(16, 16),
        lambda x: x.flatten(2).softmax(2).view_as(x),
        lambda x: functional.layer_norm(x, [16]),
        lambda x: x / x.max(),
        lambda x: x + torch.randn_like(x),
        lambda x: x if x.mean() > 0 else -x,
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: functional.pad(x, (1, 1, 1, 1), "circular"),
        lambda x: x - x.mean(2, keepdim=True),
        lambda x: torch.cat([x, x], 2),
        overwrites_a_slice,
    ],
)
def test_what_cannot_be_exact_is_not_passed_off_as_exact(forward):
    assert why_not_in_bands(forward, 16, 16)


def test_16_bits_and_disk_keep_the_picture(empty_cache, monkeypatch):
    torch.manual_seed(0)
    files, real = [], store._scratch_file
    monkeypatch.setattr(store, "_scratch_file", lambda: files.append(real()) or files[-1])
    module, image = networks.Style().eval(), torch.rand(1, 3, 64, 48)
    exact = in_bands(module, image, 8, room=2**30)
    assert not files
    torch.testing.assert_close(in_bands(module, image, 8, room=20_000), exact, atol=1e-5, rtol=0)
    assert files and all(file.closed for file in files)
    narrowed = in_bands(module, image, 8, room=0, narrow=True)
    assert 0 < (narrowed - exact).abs().max() < 1 / 255
    assert list(empty_cache.iterdir()) == []


@pytest.mark.parametrize(("gain", "offset"), [(1e6, 0), (1e-7, 0), (0.01, 50)])
def test_16_bit_storage_neither_overflows_nor_flattens(gain, offset):
    def forward(image):
        return functional.instance_norm(image * gain + offset, eps=1e-30)

    image = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        in_bands(forward, image, 8, narrow=True), forward(image), atol=0.01, rtol=0
    )


def test_a_full_disk_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(store, "_scratch_file", lambda: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(OutOfMemory, match="No space left"):
        in_bands(networks.Style().eval(), torch.rand(1, 3, 32, 32), 8, room=0)


def test_a_network_without_norms_holds_only_a_few_rows():
    planned = Planned(Compact(64, 16, 4), (3024, 4032), in_torch(), budget=600 * 2**20)
    assert not planned.schedule.held and planned.plan.memory.nbytes < 600 * 2**20


def test_rows_that_wait_for_a_long_path_stay_within_the_budget_too():
    def forward(image):
        skipped = features = first(image)
        for _ in range(6):
            pooled = functional.interpolate(functional.max_pool2d(features, 16), scale_factor=16)
            features = mixing(pooled) + features
        return last(features + skipped)

    torch.manual_seed(0)
    first, mixing, last = networks.conv(3, 32), networks.conv(32, 32), networks.conv(32, 3)
    image, budget = torch.rand(1, 3, 256, 64), 2**20
    assert Planned(forward, (256, 64), in_torch(), rows=1).plan.memory.nbytes > 2 * budget
    planned = Planned(forward, (256, 64), in_torch(), budget=budget)
    assert planned.plan.memory.nbytes + planned.plan.memory.stored_bytes <= budget
    torch.testing.assert_close(planned(image), forward(image), atol=1e-3, rtol=0)


def large_photo(width, height):
    with Image.open(DATA / "images/photos/coffee.png") as image:
        return np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.LANCZOS))


@needs_data
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.slow
def test_animegan_at_one_and_a_half_megapixels_in_600_mb(aligned):
    pixels = large_photo(1415, 1061)
    whole = quickly(ANIMEGAN, align_corners=aligned, memory_mb=16_000)
    whole = result_for(whole, pixels)
    banded = pixserve.load(ANIMEGAN, align_corners=aligned, memory_mb=600, precision="fp32")
    banded = result_for(banded, pixels)
    assert (whole.notes["Fit"], banded.notes["Fit"]) == ("whole", "bands")
    assert decibels(banded.rgb, whole.rgb) >= 50


@needs_data
@pytest.mark.parametrize(
    ("weights", "options"),
    [(ANIMEGAN, {}), (REAL_COMPACT, {}), (RLFN, {"model_file": ROOT / "examples/rlfn.py"})],
    ids=["AnimeGANv2", "SRVGGNetCompact", "RLFN"],
)
@pytest.mark.slow
def test_trained_networks_are_exact_in_very_little_memory(weights, options):
    pixels, pipeline = large_photo(251, 203), quickly(weights, memory_mb=16, **options)
    result = result_for(pipeline, pixels)
    low, high = map(float, pipeline.network.traits.range.split(".."))
    assert result.notes["Fit"] == "bands"
    assert decibels(result.rgb, by_hand(pipeline.network.module, pixels, low, high)) >= 55


def test_a_users_instance_norm_network_gets_exact_bands(tmp_path):
    module, pipeline = load_zoo("Style", tmp_path, memory_mb=16)
    result = result_for(pipeline, photo(600, 500))
    assert result.notes["Fit"] == "bands"
    assert decibels(result.rgb, by_hand(module, photo(600, 500))) >= 55


def test_attention_gets_tiles_and_says_so(tmp_path):
    module, pipeline = load_zoo("Attention", tmp_path, memory_mb=16, tiles=True)
    assert "blended tiles" in pipeline.warnings()[0]
    assert result_for(pipeline, photo(32, 32)).notes["Fit"] == "whole"
    result = result_for(pipeline, photo(200, 300))
    assert result.notes["Fit"].startswith("tiles of") and "not exact" in result.notes["Fit"]
    assert decibels(result.rgb, by_hand(module, photo(200, 300))) > 35


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(0, 50),
    st.integers(0, 50),
    st.integers(1, 3),
)
def test_tiles_cover_every_pixel_with_weight_one(tall, wide, more_rows, more_columns, scale):
    pixels, strips = torch.tensor(photo(tall + more_rows, wide + more_columns)), []
    network = SimpleNamespace(traits=Traits("0..1", scale), output_channels=3, margin=0)

    def enlarge(part, *_):
        yield
        return functional.interpolate(part.permute(2, 0, 1)[None].float(), scale_factor=scale)

    finish(
        blended_tiles(pixels, (tall, wide), network, enlarge, lambda _, strip: strips.append(strip))
    )
    torch.testing.assert_close(torch.cat(strips, 2), finish(enlarge(pixels)), atol=1e-3, rtol=0)
