"""A picture's prepared kernel calls give what a run in bands gives."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import pixserve
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.steps import finish
from pixserve.handlers.errors import Cancelled
from pixserve.handlers.graph.bands import BandRun, Plan
from pixserve.handlers.graph.capture import capture
from pixserve.handlers.graph.nodes import Input
from pixserve.handlers.graph.schedule import Schedule
from pixserve.handlers.images.frames import as_levels
from pixserve.handlers.native.engine import Engine
from pixserve.handlers.native.fusion import fuse
from pixserve.handlers.native.library import Kernels, load_library
from pixserve.handlers.native.replay import Replay, replay_of
from tests import networks
from tests.support import decibels, photo, quickly
from tests.unit import drawn
from tests.unit.test_kernels import left_to_torch

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

NATIVE = {"runtime": "native", "precision": "fp32"}
BUDGET = 2**30


def assert_replays_equal_bands(module, sizes, rows, levels):
    engine, prepared = Engine(Kernels(load_library(), 2), levels), {}
    for size in sizes:
        graph = fuse(capture(module, *size, torch.device("cpu")), engine)
        plan = Plan(Schedule(graph, BUDGET, rows), BUDGET)
        assume(replay := replay_of(plan, engine))
        prepared[size] = plan, replay
    for size, (plan, replay) in [*prepared.items()] * 2:
        image, (expected, actual) = torch.rand(1, 3, *size), np.zeros((2, *size, 3), np.uint16)

        def read(top, bottom, image=image):
            return image[:, :, top:bottom]

        for top, band in BandRun(plan, read, engine):
            engine.write_pixels(band, 1, "-1..1", expected[top:])
        del band
        engine.arena.empty([2**21]).fill_(torch.nan)  # or the bands' own rows would still lie there
        finish(replay(read, 1, "-1..1", actual))
        # torch's own rounding depends on how its tensors lie in memory.
        graph = plan.schedule.graph
        in_torch = left_to_torch(graph) or any(isinstance(node, Input) for node in graph.measured)
        assert np.abs(actual.astype(int) - expected).max() <= (100 if in_torch else 0)


@settings(max_examples=60)
@given(data=st.data(), rows=st.none() | st.integers(1, 30), levels=st.booleans())
@torch.inference_mode()
def test_replays_that_share_memory_give_what_bands_give(data, rows, levels):
    torch.manual_seed(0)
    tangle = drawn.Tangle(data.draw).eval()
    module = nn.Sequential(tangle, networks.conv(tangle(torch.rand(1, 3, 6, 6)).shape[1], 3)).eval()
    # For one thread, and for both.
    sizes = [data.draw(st.tuples(*[st.integers(least, least + 18)] * 2)) for least in (6, 65)]
    assert_replays_equal_bands(module, sizes, rows, levels)


@pytest.mark.parametrize("build", [drawn.windowed, drawn.AmongChannels])
@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 20))
@torch.inference_mode()
def test_attention_is_replayed(build, data, tall, wide, rows):
    torch.manual_seed(0)
    attention = build(data.draw).eval()
    size = tall * attention.side, wide * attention.side
    last = networks.conv(attention(torch.rand(1, 3, *size)).shape[1], 3)
    assert_replays_equal_bands(nn.Sequential(attention, last), [size], rows, levels=False)


def test_a_size_is_timed_as_a_replay_and_each_result_is_its_own(monkeypatch):
    runtime = pixserve.load(**NATIVE).choice.runtime
    images = torch.rand(2, 1, 3, 70, 90)
    expected = [runtime(image) for image in images]
    runtime.specialise(images[0])
    monkeypatch.delattr(BandRun, "__iter__")
    assert all(map(torch.equal, [runtime(image) for image in images], expected))


@pytest.fixture
def replayed(monkeypatch):
    """The height of each result that a replay has finished."""
    heights, real = [], Replay.__call__

    def call(replay, read, shuffle, value_range, target, *more):
        yield from real(replay, read, shuffle, value_range, target, *more)
        heights.append(len(target))

    monkeypatch.setattr(Replay, "__call__", call)
    return heights


@pytest.mark.parametrize(("memory_mb", "heights"), [(1000, [64, 1400, 64]), (16, [64, 64])])
def test_a_picture_is_replayed_if_its_bands_fit_in_memory(replayed, memory_mb, heights):
    model = pixserve.load(**NATIVE, memory_mb=memory_mb)
    for side in 32, 700, 32:
        assert decibels(model(photo(side, side)), quickly()(photo(side, side))) > 60
    assert replayed == heights


def test_a_picture_that_runs_while_a_replay_is_paused_spoils_neither(replayed, monkeypatch):
    monkeypatch.setattr("pixserve.handlers.core.steps.SLICE_SECONDS", 0)
    tiler, photos = (
        pixserve.load(**NATIVE).tiler,
        (as_levels(photo(80, 90)), 255 - as_levels(photo(80, 90))),
    )
    expected = [finish(tiler.run(pixels, Control(), BUDGET))[0] for pixels in photos]
    paused, other = (tiler.run(pixels, Control(), BUDGET) for pixels in photos)
    next(paused)
    assert np.array_equal(finish(other)[0], expected[1])
    assert np.array_equal(finish(paused)[0], expected[0]) and replayed == [160] * 4


def test_a_replay_can_be_cancelled_and_then_used_again(replayed):
    model, control = pixserve.load(**NATIVE), Control()
    control.cancelled.set()
    with pytest.raises(Cancelled):
        finish(model.tiler.run(as_levels(photo(80, 90)), control, BUDGET))
    assert control.done < 0.5
    assert decibels(model(photo(80, 90)), quickly()(photo(80, 90))) > 60
    assert replayed == [160]
