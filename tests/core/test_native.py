"""The C kernels' threads and memory, and how they are built."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pixserve
from pixserve.handlers.compiler.program import SIDES
from pixserve.handlers.devices.arena import Arena
from pixserve.handlers.targets.cpu import build as compiler
from pixserve.handlers.targets.cpu import library, methods
from pixserve.handlers.targets.cpu.library import load_library
from tests import networks
from tests.core.running import Planned, assert_close, compiler_of, on_cpu
from tests.support import decibels, photo, quickly

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize("build", [networks.Style, networks.Windowed])
def test_the_result_does_not_depend_on_the_threads(monkeypatch, build, levels):
    torch.manual_seed(0)
    module, image = build().eval(), torch.rand(1, 3, 64, 200)

    def on(threads):
        return Planned(module, (64, 200), on_cpu(levels=levels, threads=threads))(image)

    assert torch.equal(on(3), alone := on(1))
    monkeypatch.setattr(library, "parallel_call", lambda: None)
    assert torch.equal(on(3), alone)


@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize("side", [7, 14, 20])
def test_a_classifiers_small_maps_are_right_on_any_threads(side, levels):
    torch.manual_seed(0)
    module = nn.Sequential(networks.conv(3, 256), nn.ReLU(), networks.conv(256, 32), nn.ReLU())
    (pinned := compiler_of(module)).pinned = dict.fromkeys(SIDES, "it is a classifier")
    few, many = (Planned(pinned, (side, side), on_cpu(None, levels, count)) for count in (1, 3))
    assert_close(many, module, image := torch.rand(1, 3, side, side), 2e-2 if levels else 1e-3)
    assert torch.equal(few(image), many(image))
    assert bool(methods.tiling_for(many.kernels[-1].core)) == (side > 12)


def test_a_large_pictures_bands_do_not_depend_on_the_threads():
    module, image = networks.Style().eval(), torch.rand(1, 3, 900, 800)
    few, many = (Planned(module, (900, 800), on_cpu(threads=count))(image) for count in (1, 8))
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


@pytest.mark.slow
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
    assert pipeline.choice.target.name != "native" and pipeline(photo()).size == (112, 80)
    assert "slower" in pipeline.warnings()[0] and "no C compiler" in pipeline.warnings()[0]
