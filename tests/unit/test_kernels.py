"""The native kernels against torch, with every buffer ending at a page that faults."""

import ctypes
import math
import mmap
import shutil
from types import SimpleNamespace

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
from pixserve.handlers.core.arena import Arena
from pixserve.handlers.graph.bands import BandRun, Plan
from pixserve.handlers.graph.capture import capture
from pixserve.handlers.graph.packer import Packer
from pixserve.handlers.graph.schedule import Schedule
from pixserve.handlers.images.tensors import NotFinite
from pixserve.handlers.native import compiler, library
from pixserve.handlers.native.attention import FusedAttend
from pixserve.handlers.native.engine import Engine
from pixserve.handlers.native.fused import Fused
from pixserve.handlers.native.fusion import fuse
from pixserve.handlers.native.library import INSTRUCTION_SETS, Kernels, load_library
from pixserve.handlers.runtimes.native import NativeRuntime
from tests import networks
from tests.support import decibels, load_zoo, photo, quickly
from tests.unit import drawn

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def guarded_empty(shape, dtype=torch.float32):
    nbytes = math.prod(shape) * dtype.itemsize
    end = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:end] = 0xFF  # NaN, so that reading what was never written shows
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    return torch.from_numpy(memory[end - nbytes : end]).view(dtype).view(*shape)


LAYOUTS = [pytest.param("Arm's layout", marks=pytest.mark.slow), "AVX-512's layout"]


@pytest.fixture(scope="module", params=[*INSTRUCTION_SETS, *LAYOUTS])
def kernels(request, tmp_path_factory):
    if request.param in INSTRUCTION_SETS:
        best = Kernels(load_library(), 1).instruction_set
        if INSTRUCTION_SETS.index(request.param) > INSTRUCTION_SETS.index(best):
            pytest.skip(f"this CPU has no {request.param}")
        return Kernels(load_library(), 2, request.param)
    path = tmp_path_factory.mktemp("kernels") / "lib.so"
    compiler.compile_library(path, f"-DTEST_LANES={4 if 'Arm' in request.param else 16}", "-O1")
    return Kernels(ctypes.CDLL(str(path)), 2, "portable")


def guarded_engine(kernels, levels=False):
    engine = Engine(kernels, levels)
    engine.arena = engine.scratch_arena = SimpleNamespace(empty=guarded_empty)
    return engine


def natively(kernels, module, image, rows=None, narrow=False, levels=False):
    engine = guarded_engine(kernels, levels)
    graph = fuse(capture(module, *image.shape[2:], image.device), engine)
    schedule = Schedule(graph, 2**30, rows)
    plan = Plan(schedule, 2**40, frozenset(schedule.held if narrow else ()))
    with torch.inference_mode():
        run = BandRun(plan, lambda top, bottom: image[:, :, top:bottom], engine)
        return torch.cat([band for _, band in run], 2), graph


def assert_close(kernels, module, image, rows=None, tolerance=1e-3, narrow=False, levels=False):
    with torch.no_grad():
        expected = module(image.clone())
    actual, graph = natively(kernels, module, image, rows, narrow, levels)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
    return graph


def left_to_torch(graph):
    names = (type(node).__name__ for node in graph.feature_maps)
    return [name for name in names if not name.startswith("Fused") and name != "Input"]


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


@settings(max_examples=2 * settings().max_examples)
@given(st.data(), st.integers(19, 45), st.integers(19, 110), st.integers(1, 30), st.booleans())
def test_fused_convolutions_of_random_shapes(kernels, data, height, width, rows, levels):
    torch.manual_seed(0)
    module, image = Sandwich(data.draw).eval(), torch.randn(1, 3, height, width)
    graph = assert_close(kernels, module, image, rows, 2e-2 if levels else 4e-3, levels=levels)
    fused = (c for node in graph.feature_maps if isinstance(node, Fused) for c in node.convolutions)
    assert any(conv.weight is module.conv.weight for conv in fused)


@settings(max_examples=3 * settings().max_examples)
@given(st.data(), st.integers(5, 20), st.integers(5, 70), st.integers(1, 20), st.booleans())
def test_random_graphs(kernels, data, height, width, rows, levels):
    torch.manual_seed(0)
    module, image = drawn.Tangle(data.draw).eval(), torch.randn(1, 3, height, width)
    assert_close(kernels, module, image, rows, 2e-2 if levels else 1e-3, levels=levels)


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [(drawn.windowed, 1e-4), (drawn.Patchwise, 2e-4), (drawn.AmongChannels, 2e-4)],
)
@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 20))
def test_attention_of_random_shapes(kernels, build, tolerance, data, tall, wide, rows):
    torch.manual_seed(0)
    module = build(data.draw).eval()
    image = torch.randn(1, 3, tall * module.side, wide * module.side)
    assert left_to_torch(assert_close(kernels, module, image, rows, tolerance)) == []


@pytest.mark.parametrize(("side", "across", "shift"), [(11, 2, 4), (35, 1, 0)])
@pytest.mark.parametrize("cosine", [False, True])
def test_attention_whose_queries_go_in_batches(kernels, side, across, shift, cosine):
    torch.manual_seed(0)
    module = networks.Windowed(side, 2, 5, shift, cosine=cosine).eval()
    image = torch.randn(1, 3, across * side, across * side)
    assert left_to_torch(assert_close(kernels, module, image, tolerance=1e-4)) == []


@given(st.data(), st.integers(1, 600), st.integers(1, 20), st.integers(1, 20), st.integers(1, 9))
def test_attention_on_tensors_of_any_strides(kernels, data, count, keys, depth, value_depth):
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
    result = FusedAttend(0.4, bias, guarded_engine(kernels))(q, k, v)
    expected = (q @ k * 0.4 + (bias if biased else 0)).softmax(-1) @ v
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@given(st.integers(2, 9), st.integers(1, 20), st.integers(1, 20), st.integers(1, 5), st.booleans())
def test_grouped_convolutions(kernels, groups, inputs, outputs, kernel, has_bias):
    torch.manual_seed(0)
    grouped = nn.Conv2d(groups * inputs, groups * outputs, kernel, 1, 1, 1, groups, has_bias)
    module = nn.Sequential(nn.Conv2d(3, groups * inputs, 1), grouped, nn.Tanh())
    assert left_to_torch(assert_close(kernels, module, torch.randn(1, 3, 9, 13), 4)) == []


def test_a_channel_shuffle_goes_into_the_convolutions_weights(kernels):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 12, 3)

    def forward(image):
        return torch.mul(
            *first(image).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2).chunk(2, 1)
        )

    graph = assert_close(kernels, forward, torch.randn(1, 3, 9, 8))
    assert [type(node).__name__ for node in graph.feature_maps] == ["Input", "Fused"]


@given(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.integers(1, 9))
def test_transposed_convolutions(kernels, kernel, stride, padding, longer, rows):
    torch.manual_seed(0)
    layer = nn.ConvTranspose2d(3, 11, (kernel, 3), stride, padding, (stride - 1) * longer)
    graph = assert_close(kernels, nn.Sequential(layer, nn.Tanh()), torch.randn(1, 3, 9, 13), rows)
    assert left_to_torch(graph) == []


@pytest.mark.parametrize(
    "name", ["sigmoid", "tanh", "silu", "mish", "gelu", "hardswish", "hardsigmoid"]
)
def test_activations_hold_from_the_tiny_to_the_huge(kernels, name):
    values = torch.cat([torch.linspace(-12, 12, 2800), torch.logspace(-30, 30, 100)])
    image = torch.cat([values, -values[-100:]]).view(1, 3, 10, 100)
    function = getattr(functional, name)
    torch.testing.assert_close(
        natively(kernels, function, image)[0], function(image), atol=4e-6, rtol=1e-6
    )
    assert natively(kernels, function, image * math.nan)[0].isnan().all()


@pytest.mark.parametrize("kernel", [1, 2, 3])
@pytest.mark.parametrize("value", [1.0, -1e12, 1e-9])
def test_16_bit_sums_cannot_overflow(kernels, kernel, value):
    """Pixels that point the same way as the weights give the largest sums there are."""
    layer = nn.Conv2d(600, 16, kernel, bias=False)
    nn.init.constant_(layer.weight, 0.5)

    def forward(image):
        return layer(torch.cat([image] * 200, 1))

    assert_close(kernels, forward, torch.full((1, 3, 8, 8), value), tolerance=4e-3, levels=True)
    assert not natively(kernels, forward, torch.full((1, 3, 8, 8), math.inf))[0].isfinite().any()


@pytest.mark.parametrize(
    "build",
    [AnimeGANv2, lambda: Compact(20, 2, 3), networks.Style, networks.UNet, networks.Gated],
    ids=["AnimeGANv2", "Compact", "Style", "UNet", "Gated"],
)
@pytest.mark.parametrize(("rows", "narrow"), [(None, False), (7, False), (7, True)])
def test_whole_networks(kernels, build, rows, narrow):
    torch.manual_seed(0)
    assert_close(kernels, build().eval(), torch.rand(1, 3, 40, 72), rows, 2e-3, narrow)


def test_animegan_leaves_nothing_to_torch():
    engine = Engine(Kernels(load_library(), 1))
    assert left_to_torch(fuse(capture(AnimeGANv2(), 32, 32, torch.device("cpu")), engine)) == []


def test_denormals_are_flushed_only_inside_the_kernels(kernels):
    image = torch.full((1, 3, 8, 8), 1e-30)
    assert not natively(kernels, lambda x: x * 1e-10, image)[0].any()
    assert (image * 1e-10).all()


def test_a_flat_images_variance_is_not_drowned(kernels):
    weight, bias = torch.full((8, 3, 1, 1), 0.01), torch.full((8,), 100.0)

    def forward(image):
        return functional.instance_norm(torch.conv2d(image, weight, bias), eps=1e-12)

    image = torch.rand(1, 3, 50, 50, generator=torch.Generator().manual_seed(0))
    assert_close(kernels, forward, image, tolerance=0.01, narrow=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_is_not_lost_in_16_bits(kernels, poison):
    engine, band = Engine(kernels), torch.ones(1, 16, 5, 99)
    band[0, 2, 3, 50] = poison
    assert not engine.widen(*engine.narrow(band), 0)[0, 2, 3, 50].isfinite()


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 70), st.integers(0, 3), st.booleans())
def test_pixels_are_written_as_torch_writes_them(kernels, shuffle, height, width, crop, deep):
    torch.manual_seed(0)
    band, engine = torch.randn(1, 3 * shuffle**2, height, width), Engine(kernels)
    shape = (max(1, height * shuffle - crop), max(1, width * shuffle - crop), 3)
    ours = guarded_empty(shape, torch.uint16 if deep else torch.uint8).numpy()
    theirs = np.empty_like(ours)
    engine.write_pixels(band, shuffle, "-1..1", ours)
    Packer().write_pixels(band, shuffle, "-1..1", theirs)
    different = np.abs(ours.astype(int) - theirs)
    assert different.max() <= 1 and (different > 0).sum() <= 1 + ours.size // 100
    band[0, -1, -1, -1] = math.inf
    with pytest.raises(NotFinite):
        engine.write_pixels(band, shuffle, "-1..1", ours)


@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize("build", [networks.Style, networks.Windowed])
def test_the_result_does_not_depend_on_the_threads(monkeypatch, build, levels):
    torch.manual_seed(0)
    module, image = build().eval(), torch.rand(1, 3, 64, 200)

    def on(threads):
        return natively(Kernels(load_library(), threads), module, image, levels=levels)[0]

    assert torch.equal(on(3), alone := on(1))
    monkeypatch.setattr(library, "parallel_call", lambda: None)
    assert torch.equal(on(3), alone)


def test_a_large_pictures_bands_do_not_depend_on_the_threads(tmp_path):
    network, image = load_zoo("Style", tmp_path)[1].network, torch.rand(1, 3, 900, 800)
    few, many = (NativeRuntime(network, "fp32", threads)(image) for threads in (1, 8))
    assert torch.equal(few, many)


@given(st.lists(st.tuples(st.integers(1, 50_000), st.integers(0, 9)), max_size=40))
def test_the_arena_never_overlaps_and_reuses_everything(requests):
    arena, alive = Arena(), {}
    start = arena.empty([1]).data_ptr()
    for size, slot in requests:
        alive[slot] = arena.empty([size]).fill_(slot)[size // 2 :]
        assert all(bool((tensor == slot).all()) for slot, tensor in alive.items())
    alive.clear()
    assert arena.empty([2**24]).data_ptr() == start


@pytest.fixture
def not_installed(monkeypatch, empty_cache):
    monkeypatch.setattr(compiler, "LIBRARY_NAME", "absent.so")
    load_library.cache_clear()
    yield
    load_library.cache_clear()


def test_missing_kernels_are_built_once_into_the_cache(not_installed, empty_cache, monkeypatch):

    assert decibels(quickly(runtime="native", device="cpu")(photo()), quickly()(photo())) > 60
    (built,) = empty_cache.glob("kernels/*/*.so")
    built.with_name("0" * 32 + ".so").write_bytes(built.read_bytes()[:5000])
    load_library.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert load_library()._name == str(built)


def test_without_kernels_everything_works_and_says_it_is_slower(not_installed, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    pipeline = pixserve.load(device="cpu")
    assert pipeline.choice.runtime.name != "native" and pipeline(photo()).size == (112, 80)
    assert "slower" in pipeline.warnings()[0] and "no C compiler" in pipeline.warnings()[0]
