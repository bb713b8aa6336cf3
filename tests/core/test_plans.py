"""A plan keeps its calls, and holds nothing of a picture."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pixserve
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.steps import finish
from pixserve.handlers.errors import Cancelled
from pixserve.handlers.execute.plan import Plan
from pixserve.handlers.images.frames import as_levels
from pixserve.handlers.loading.binding import UNBOUND
from tests.core import drawn
from tests.core.running import Planned, on_cpu
from tests.support import decibels, photo, quickly

NATIVE = {"runtime": "native", "precision": "fp32"}


def assert_kept_calls_give_what_new_ones_give(module, sizes, rows, levels):
    target = on_cpu(levels=levels)
    plans = {size: Planned(module, size, target, rows) for size in sizes}
    for size, kept in [*plans.items()] * 2:
        image = torch.rand(1, 3, *size)
        expected = Planned(module, size, target, rows, apart=True)(image)
        target.arena.empty([2**21]).fill_(torch.nan)  # or those bands would still lie there
        assert torch.equal(kept(image), expected)


@settings(max_examples=60)
@given(data=st.data(), rows=st.none() | st.integers(1, 30), levels=st.booleans())
def test_plans_that_share_memory_do_not_disturb_each_other(data, rows, levels):
    torch.manual_seed(0)
    sizes = [data.draw(st.tuples(*[st.integers(least, least + 18)] * 2)) for least in (6, 65)]
    assert_kept_calls_give_what_new_ones_give(drawn.Tangle(data.draw).eval(), sizes, rows, levels)


@pytest.mark.parametrize("build", [drawn.windowed, drawn.AmongChannels])
@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 20))
@pytest.mark.slow
def test_attention_is_repeated(build, data, tall, wide, rows):
    torch.manual_seed(0)
    attention = build(data.draw).eval()
    size = tall * attention.side, wide * attention.side
    assert_kept_calls_give_what_new_ones_give(attention, [size], rows, levels=False)


def test_a_size_that_comes_again_prepares_nothing(monkeypatch):
    model = pixserve.load(**NATIVE)
    expected = model(photo(70, 90))
    model(255 - photo(70, 90))
    monkeypatch.delattr(Plan, "_prepared")
    monkeypatch.delattr(Plan, "__init__")
    result, notes = finish(
        model.choice.executable.run(
            as_levels(photo(70, 90)), UNBOUND, Control(), model.memory_bytes
        )
    )
    assert np.array_equal(result[0], expected) and notes["Runtime"].startswith("native")


def test_the_check_and_the_timing_run_the_executable_that_serves(monkeypatch):
    ran, real = set(), Plan.calls
    monkeypatch.setattr(Plan, "calls", lambda plan: ran.add(plan._compiled) or real(plan))
    model = pixserve.load(**NATIVE)
    checked, _ = set(ran), ran.clear()
    model(photo(200, 90))
    assert ran == checked and len(ran) == 1


def test_a_picture_that_runs_while_another_is_put_aside_spoils_neither(monkeypatch):
    monkeypatch.setattr("pixserve.handlers.core.steps.SLICE_SECONDS", 0)
    executable = pixserve.load(**NATIVE).choice.executable
    photos = as_levels(photo(80, 90)), 255 - as_levels(photo(80, 90))
    expected = [finish(executable.run(pixels, UNBOUND, Control()))[0] for pixels in photos]
    for steps in range(1, 5):
        paused, other = (executable.run(pixels, UNBOUND, Control()) for pixels in photos)
        assert [next(paused) for _ in range(steps)] == [None] * steps
        assert torch.equal(finish(other)[0], expected[1])
        assert torch.equal(finish(paused)[0], expected[0])


def test_a_plan_can_be_cancelled_and_then_used_again():
    model, control = pixserve.load(**NATIVE), Control()
    control.cancelled.set()
    with pytest.raises(Cancelled):
        pixels = as_levels(photo(80, 90))
        finish(model.choice.executable.run(pixels, UNBOUND, control, model.memory_bytes))
    assert control.done < 0.5
    assert decibels(model(photo(80, 90)), quickly()(photo(80, 90))) > 60
