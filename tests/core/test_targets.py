"""Every kind of kernel on every target against torch. Buffers end at a page that faults."""

import ctypes
import inspect
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.compiler.attention import attend
from pixserve.handlers.compiler.graph import FEATURE_MAPS, Op
from pixserve.handlers.host.machine import cpu_flags
from pixserve.handlers.images.tensors import NotFinite
from pixserve.handlers.targets.cpu import build as compiler
from pixserve.handlers.targets.cpu.library import INSTRUCTION_SETS, Library, load_library
from pixserve.handlers.targets.interface import Values
from tests import networks
from tests.core import drawn, running
from tests.core.running import Planned, guarded_empty, in_torch, in_triton, needs_triton, on_cpu

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


LAYOUTS = [
    pytest.param("Arm's layout", marks=pytest.mark.slow),
    pytest.param("AVX-512's layout", marks=[pytest.mark.slow] * ("avx512f" in cpu_flags())),
]


TRITON = pytest.param("triton", marks=needs_triton)
IN_32_BITS = ["torch", *INSTRUCTION_SETS, *LAYOUTS]
WAYS = st.integers(-1, 2)
"""Triton has up to four ways to run a kernel, and the C kernels take 16-bit levels in odd ones."""


@pytest.fixture(scope="module", params=[*IN_32_BITS, TRITON])
def targets(request, tmp_path_factory):
    """Makes a new target that works in the given way."""
    if request.param == "torch":
        return lambda way=0: in_torch()
    if request.param == "triton":
        return in_triton
    if request.param in INSTRUCTION_SETS:
        best = Library(load_library()).instruction_set
        if INSTRUCTION_SETS.index(request.param) > INSTRUCTION_SETS.index(best):
            pytest.skip(f"this CPU has no {request.param}")
        chosen = Library(load_library(), request.param)
    else:
        path = tmp_path_factory.mktemp("kernels") / "lib.so"
        lanes = 4 if "Arm" in request.param else 16
        compiler.compile_library(path, f"-DTEST_LANES={lanes}", "-O1")
        chosen = Library(ctypes.CDLL(str(path)), "portable")
    return lambda way=0: on_cpu(chosen, way % 2, guarded=True)


in_32_bits = pytest.mark.parametrize("targets", IN_32_BITS, indirect=True)


def drawing(*strategies, times=1):
    """As `given`, for each of many targets. An example takes Triton a second, so it gets fewer."""

    def decorate(test):
        def run(targets, **fixed):
            count = times * settings().max_examples // (6 if targets is in_triton else 2)

            @settings(max_examples=count)
            @given(st.tuples(*strategies))
            def each(drawn):
                test(targets, *fixed.values(), *drawn)

            each()

        names = list(inspect.signature(test).parameters.values())[: -len(strategies)]
        run.__signature__ = inspect.Signature(names)
        return run

    return decorate


def result_on(targets, module, image):
    return Planned(module, image.shape[2:], targets(), apart=True)(image)


def assert_close(targets, module, image, rows=None, tolerance=1e-3, narrow=False, way=0):
    planned = Planned(module, image.shape[2:], target := targets(way), rows, apart=True)
    if narrow:
        planned.storing(planned.plan.memory.stored, narrowed=planned.schedule.held)
    tolerance = tolerance if target.precision == "fp32" else max(tolerance, 2e-2)
    running.assert_close(planned, module, image, tolerance)
    assert not planned.overflows
    return planned


def left_to_torch(planned):
    return planned.left_to_torch


def among_channels(x):
    tokens = functional.normalize(x.flatten(2), dim=-1)
    return ((tokens @ tokens.mT).softmax(-1) @ x.flatten(2)).view_as(x)


def in_windows(x):
    tokens = x.view(1, 8, 3, 4, 4, 4).permute(0, 2, 4, 3, 5, 1).reshape(12, 16, 8)
    mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
    return mixed.view(1, 3, 4, 4, 4, 8).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


WEIGHT = torch.linspace(-1, 1, 8 * 8 * 9).view(8, 8, 3, 3).sin()
OPERATORS = {
    **{op: getattr(torch, op) for op in ("sigmoid", "tanh", "erf", "exp", "abs")},
    **{op: getattr(functional, op) for op in ("silu", "mish", "gelu")},
    **{
        op: lambda x, op=op: getattr(torch, op)(x.sigmoid(), x.exp())
        for op in ("add", "sub", "mul", "div", "minimum", "maximum")
    },
    Op.INPUT: lambda x: x,
    Op.SQRT: lambda x: x.abs().sqrt(),
    Op.RECIPROCAL: lambda x: x.exp().reciprocal(),
    Op.MEAN: lambda x: x.mean(1, keepdim=True),
    Op.MEAN_SQUARE: lambda x: x.square().sum(1, keepdim=True),
    Op.CONV: lambda x: torch.conv2d(x, WEIGHT, padding=1),
    Op.CONV_TRANSPOSE: lambda x: torch.conv_transpose2d(x, WEIGHT, stride=(1, 2)),
    Op.UNFOLD: lambda x: functional.unfold(x, 3, padding=1).view(1, -1, 12, 16),
    Op.MAX_POOL: lambda x: functional.max_pool2d(x, 3, 2, 1),
    Op.POOL: lambda x: functional.avg_pool2d(x, 3, 2, 1),
    Op.PAD: lambda x: functional.pad(x, (1, 2, 3, 4), "reflect"),
    Op.RESIZE: lambda x: functional.interpolate(x, (17, 9), mode="bilinear"),
    Op.SHUFFLE: lambda x: torch.pixel_shuffle(x.tanh(), 2).tanh(),
    Op.SPREAD: lambda x: torch.pixel_shuffle(x, 2).tanh(),
    Op.UNSHUFFLE: lambda x: torch.pixel_unshuffle(x, 2),
    Op.ATTENTION: in_windows,
    Op.ROW_PRODUCTS: among_channels,
    Op.CHANNEL_MIX: among_channels,
    Op.RESUME: lambda x: x.flip(2) + x,
    Op.CONCAT: lambda x: torch.cat([x.tanh(), x], 1),
    Op.CHANNELS: lambda x: x[:, 3:6],
    Op.REORDER: lambda x: x.tanh().unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2),
    Op.AFFINE: lambda x: functional.group_norm(x, 2),
    Op.RECTIFY: lambda x: functional.prelu(x, WEIGHT[0, :, 0, 0]),
    Op.CHANNEL_NORM: lambda x: functional.layer_norm(x.movedim(1, 3), [8]).movedim(3, 1),
    Op.PER_PIXEL: lambda x: torch.where(x > 0, x.cos(), x),
}


@pytest.mark.parametrize("op", sorted(FEATURE_MAPS - {Op.DYNAMIC_CONV}))  # a pass spells that out
@pytest.mark.parametrize("rows", [None, 5])
def test_every_operator(targets, op, rows):
    torch.manual_seed(0)
    first = networks.conv(3, 8)
    planned = assert_close(
        targets, lambda x: OPERATORS[op](first(x)), torch.randn(1, 3, 12, 16), rows, 1e-4
    )
    assert op in {node.op for kernel in planned.program.kernels for node in kernel.nodes}


class Sandwich(nn.Module):
    """A convolution between any of the layers that get fused into it."""

    def __init__(self, draw):
        super().__init__()

        def maybe(*layers):
            return draw(st.sampled_from([nn.Identity(), *layers]))

        channels, depthwise = draw(st.integers(1, 40)), draw(st.integers(0, 5)) == 0
        outputs = channels if depthwise else draw(st.integers(1, 80))
        kernel = draw(st.sampled_from([3, 1, 7, 5, 9, 2, (1, 3), (4, 2)]))
        stride, dilation = draw(
            st.sampled_from([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), ((1, 3), 1)])
        )
        sides = draw(st.tuples(*[st.integers(0, 4)] * 4))
        self.first = nn.Conv2d(3, channels, 1)
        self.before = nn.Sequential(
            maybe(nn.GroupNorm(1, channels), nn.InstanceNorm2d(channels), nn.BatchNorm2d(channels)),
            maybe(nn.LeakyReLU(0.2), nn.PReLU(channels)),
            maybe(
                nn.Upsample(scale_factor=2),
                nn.Upsample((37, 21), mode="bilinear", align_corners=True),
                nn.Upsample((19, 50), mode="bilinear"),
            ),
            maybe(
                nn.ReflectionPad2d(sides), nn.ReplicationPad2d(sides), nn.ZeroPad2d((3, -1, -1, 9))
            ),
        )
        groups, padding = channels if depthwise else 1, draw(st.integers(0, 4))
        self.conv = nn.Conv2d(
            channels, outputs, kernel, stride, padding, dilation, groups, draw(st.booleans())
        )
        self.after = nn.Sequential(maybe(nn.ReLU(), nn.PReLU(outputs)), maybe(nn.Sigmoid()))
        self.combine = draw(st.sampled_from([None, torch.add, torch.mul]))
        self.other = nn.Conv2d(channels, outputs, kernel, stride, padding, dilation)
        self.last = maybe(nn.GroupNorm(1, outputs))
        for parameter in (*self.before.parameters(), *self.after.parameters()):
            nn.init.uniform_(parameter, -1.5, 1.5)

    def forward(self, image):
        features = self.after(self.conv(self.before(self.first(image))))
        if self.combine:
            features = self.combine(features, self.other(self.before(self.first(image.square()))))
        return self.last(features)


@drawing(st.data(), st.integers(19, 45), st.integers(19, 110), st.integers(1, 30), WAYS, times=2)
def test_fused_convolutions_of_random_shapes(targets, data, height, width, rows, way):
    torch.manual_seed(0)
    if targets is in_triton:
        height, width, rows = 19 + height % 3, 19 + width % 5, rows + 9
    module, image = Sandwich(data.draw).eval(), torch.randn(1, 3, height, width)
    planned = assert_close(targets, module, image, rows, 4e-3, way=way)
    assert any(conv["weight"] is module.conv.weight for conv in planned.convolutions)


@drawing(st.data(), st.integers(5, 20), st.integers(5, 70), st.integers(1, 20), WAYS, times=3)
def test_random_graphs(targets, data, height, width, rows, way):
    torch.manual_seed(0)
    width, rows = (5 + width % 16, rows + 4) if targets is in_triton else (width, rows)
    module, image = drawn.Tangle(data.draw).eval(), torch.randn(1, 3, height, width)
    assert_close(targets, module, image, rows, way=way)


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [(drawn.windowed, 1e-4), (drawn.Patchwise, 2e-4), (drawn.AmongChannels, 2e-4)],
)
@drawing(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 20))
def test_attention_of_random_shapes(targets, build, tolerance, data, tall, wide, rows):
    torch.manual_seed(0)
    module = build(data.draw).eval()
    tall, wide = (min(tall, 3), min(wide, 2)) if targets is in_triton else (tall, wide)
    image = torch.randn(1, 3, tall * module.side, wide * module.side)
    assert left_to_torch(assert_close(targets, module, image, rows, tolerance)) == []


@pytest.mark.parametrize(("side", "across", "shift"), [(11, 2, 4), (35, 1, 0)])
@pytest.mark.parametrize("cosine", [False, True])
def test_attention_whose_queries_go_in_batches(targets, side, across, shift, cosine):
    torch.manual_seed(0)
    module = networks.Windowed(side, 2, 5, shift, cosine=cosine).eval()
    image = torch.randn(1, 3, across * side, across * side)
    assert left_to_torch(assert_close(targets, module, image, tolerance=1e-4)) == []


@in_32_bits
@drawing(st.data(), st.integers(1, 600), st.integers(1, 20), st.integers(1, 20), st.integers(1, 9))
def test_attention_on_tensors_of_any_strides(targets, data, count, keys, depth, value_depth):
    def drawn_tensor(*shape):
        order = data.draw(st.permutations(range(4)))
        stored = guarded_empty([shape[dim] for dim in order]).normal_()
        return stored.permute(*map(order.index, range(4)))

    torch.manual_seed(0)
    batch = data.draw(st.tuples(*[st.integers(1, 3)] * 2))
    tensors = [(count, depth), (depth, keys), (keys, value_depth)]
    q, k, v = (drawn_tensor(*batch, *shape) for shape in tensors)
    biased = data.draw(st.sampled_from([None, batch, (1, batch[1]), (1, 1)]))
    bias = biased and drawn_tensor(*biased, count, keys)
    result = targets().replacement(attend)(q, k, v, 0.4, bias)
    expected = (q @ k * 0.4 + (bias if biased else 0)).softmax(-1) @ v
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@drawing(
    st.integers(2, 9), st.integers(1, 20), st.integers(1, 20), st.integers(1, 5), st.booleans()
)
def test_grouped_convolutions(targets, groups, inputs, outputs, kernel, has_bias):
    torch.manual_seed(0)
    grouped = nn.Conv2d(groups * inputs, groups * outputs, kernel, 1, 1, 1, groups, has_bias)
    module = nn.Sequential(nn.Conv2d(3, groups * inputs, 1), grouped, nn.Tanh())
    assert left_to_torch(assert_close(targets, module, torch.randn(1, 3, 9, 13), 4)) == []


def test_a_channel_shuffle_goes_into_the_convolutions_weights(targets):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 12, 3)

    def forward(image):
        return torch.mul(
            *first(image).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2).chunk(2, 1)
        )

    planned = assert_close(targets, forward, torch.randn(1, 3, 9, 8))
    assert list(map(str, planned.program.kernels)) == [
        "input",
        "conv 3x3 › channels, channels, mul",
    ]


@drawing(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.integers(1, 9))
def test_transposed_convolutions(targets, kernel, stride, padding, longer, rows):
    torch.manual_seed(0)
    layer = nn.ConvTranspose2d(3, 11, (kernel, 3), stride, padding, (stride - 1) * longer)
    planned = assert_close(targets, nn.Sequential(layer, nn.Tanh()), torch.randn(1, 3, 9, 13), rows)
    assert left_to_torch(planned) == []


@pytest.mark.parametrize(
    "name", ["sigmoid", "tanh", "silu", "mish", "gelu", "hardswish", "hardsigmoid"]
)
def test_activations_hold_from_the_tiny_to_the_huge(targets, name):
    values = torch.cat([torch.linspace(-12, 12, 2800), torch.logspace(-30, 30, 100)])
    image = torch.cat([values, -values[-100:]]).view(1, 3, 10, 100)
    function, tolerances = getattr(functional, name), {"atol": 4e-6, "rtol": 1e-6}
    if targets is in_triton:
        image, tolerances = image.clamp(-6e4, 6e4).half().float(), {"atol": 4e-6, "rtol": 1e-3}
    torch.testing.assert_close(result_on(targets, function, image), function(image), **tolerances)
    assert result_on(targets, function, image * math.nan).isnan().all()


@pytest.mark.parametrize("kernel", [1, 2, 3])
@pytest.mark.parametrize("value", [1.0, -1e12, 1e-9])
@in_32_bits
def test_16_bit_sums_cannot_overflow(targets, kernel, value):
    """Pixels that point the same way as the weights give the largest sums there are."""
    layer = nn.Conv2d(600, 16, kernel, bias=False)
    nn.init.constant_(layer.weight, 0.5)

    def forward(image):
        return layer(torch.cat([image] * 200, 1))

    assert_close(targets, forward, torch.full((1, 3, 8, 8), value), tolerance=4e-3, way=1)
    assert not result_on(targets, forward, torch.full((1, 3, 8, 8), math.inf)).isfinite().any()


@pytest.mark.parametrize(
    "build",
    [AnimeGANv2, lambda: Compact(20, 2, 3), networks.Style, networks.UNet, networks.Gated],
    ids=["AnimeGANv2", "Compact", "Style", "UNet", "Gated"],
)
@pytest.mark.parametrize(("rows", "narrow"), [(None, False), (7, False), (7, True)])
def test_whole_networks(targets, build, rows, narrow):
    if targets is in_triton and narrow and build is not networks.Gated:
        pytest.skip("its maps have 16 bits already")
    torch.manual_seed(0)
    size = (16, 24) if targets is in_triton else (40, 72)
    assert_close(targets, build().eval(), torch.rand(1, 3, *size), rows, 2e-3, narrow)


@pytest.mark.parametrize("way", [0, -1])
def test_each_part_of_a_concatenation_keeps_its_own_padding(targets, way):
    torch.manual_seed(0)
    first, last = networks.conv(3, 5), networks.conv(20, 3)

    def forward(image):
        features = first(image)
        parts = [functional.pad(features, (n, 3 - n, 3 - n, n), "reflect") for n in range(4)]
        return last(torch.cat(parts, 1))

    assert_close(targets, forward, torch.randn(1, 3, 9, 8), 5, way=way)


def test_coordinates_keep_their_precision(targets):
    first, columns = networks.conv(3, 3), torch.arange(3000.0).expand(1, 3, 2, 3000)

    def forward(image):
        return (((first(image) + columns) * 0.5).flip(2) - columns / 2).tanh()

    assert_close(targets, forward, torch.rand(1, 3, 2, 3000))


def test_animegan_leaves_nothing_to_torch():
    assert Planned(AnimeGANv2(), (32, 32), on_cpu()).left_to_torch == []


@in_32_bits
def test_denormals_are_flushed_only_inside_the_kernels(targets):
    image = torch.full((1, 3, 8, 8), 1e-30)
    assert not result_on(targets, lambda x: x * 1e-10, image).any()
    assert (image * 1e-10).all()


@in_32_bits
def test_a_flat_images_variance_is_not_drowned(targets):
    weight, bias = torch.full((8, 3, 1, 1), 0.01), torch.full((8,), 100.0)

    def forward(image):
        return functional.instance_norm(torch.conv2d(image, weight, bias), eps=1e-12)

    image = torch.rand(1, 3, 50, 50, generator=torch.Generator().manual_seed(0))
    assert_close(targets, forward, image, tolerance=0.01, narrow=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@in_32_bits
def test_nan_is_not_lost_in_16_bits(targets, poison):
    target = targets()
    band = target.empty_band((16, 5, 99)).fill_(1)
    band[0, 2, 3, 50] = poison
    assert not target.widen(*target.narrow(band), 0)[0, 2, 3, 50].isfinite()


@drawing(st.integers(1, 5), st.integers(1, 70), st.integers(0, 3), st.booleans(), st.booleans())
def test_a_runtimes_output_is_rounded_in_any_layout(targets, height, width, crop, deep, is_packed):
    torch.manual_seed(0)
    target, output = targets(), guarded_empty((1, 3, height, width), torch.float32).normal_()
    output = output.view(1, height, width, 3).movedim(3, 1) if is_packed else output
    shape = (max(1, height - crop), max(1, width - crop), 3)
    ours, peak = guarded_empty(shape, torch.uint16 if deep else torch.uint8), 65535 if deep else 255
    target.write_output(output, ours)
    exact = output.double()[0, :, : shape[0], : shape[1]].movedim(0, 2)
    assert (ours.double() - (exact.clamp(-1, 1) + 1) * peak / 2).abs().max() < 0.51
    output[0, 2, crop % shape[0], shape[1] - 1] = math.nan if deep else -math.inf
    with pytest.raises(NotFinite):
        target.write_output(output, ours)


@drawing(st.integers(1, 4), st.integers(1, 5), st.integers(1, 70), st.integers(0, 3), st.booleans())
def test_pixels_are_rounded_to_the_nearest_level(targets, shuffle, height, width, crop, deep):
    torch.manual_seed(0)
    target = targets()
    dtype = torch.float16 if targets is in_triton else torch.float32
    band = target.empty_band((3 * shuffle**2, height, width), dtype).normal_()
    shape = (max(1, height * shuffle - crop), max(1, width * shuffle - crop), 3)
    ours, peak = guarded_empty(shape, torch.uint16 if deep else torch.uint8), 65535 if deep else 255

    def write():
        target.write_pixels(band, shuffle, ours, values := Values(target.tally()))
        if values.tally.overflow:
            raise NotFinite

    write()
    exact = torch.pixel_shuffle(band.double(), shuffle)[0, :, : shape[0], : shape[1]].movedim(0, 2)
    assert (ours.double() - (exact.clamp(-1, 1) + 1) * peak / 2).abs().max() < 0.51
    band[0, 0, 0, 0] = math.inf
    with pytest.raises(NotFinite):
        write()
