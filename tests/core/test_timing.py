import itertools
from collections import defaultdict
from dataclasses import replace

import pytest

import pixserve
from pixserve.handlers.execute.footprint import Footprint
from pixserve.handlers.host.machine import cpu_flags
from pixserve.handlers.runtimes.onnx_export import for_one_size
from pixserve.handlers.tuning.fidelity import FidelityCheck, Measurement
from pixserve.handlers.tuning.timing import Timing, timing_side
from tests.support import one_weight_model, quickly

TORCH, ONNX = ("torch", "fp32"), ("onnxruntime", "fp32")
FIRST, PHOTO, LAST = 61, 160, 256
"""The widths of the rounds' pictures."""


def check_of(network, seconds_a_pixel=1e-6):
    """Its photos and its pace are the same however busy this machine is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pixserve.handlers.tuning.fidelity._MOST_SECONDS_A_PHOTO", float("inf"))
        check = FidelityCheck(Footprint(network), 1)
    check.even = replace(check.even, seconds_a_pixel=seconds_a_pixel)
    return check


@pytest.fixture
def timing(monkeypatch):
    """Times two candidates by a clock of the test's, which is given whether a run is the second's.

    Returns the second's time as a multiple of the first's, and the widths at which it was timed.
    """

    def run(clock, candidates=(TORCH, ONNX), check=None, **options):
        widths = defaultdict(set)

        def seconds(executable, image):
            is_second = (executable.target.name, executable.target.precision) == candidates[1]
            widths[is_second].add(image.shape[2])
            return clock(is_second, image[..., 0].numel())

        monkeypatch.setattr("pixserve.handlers.tuning.timing._seconds", seconds)
        check = check or check_of(quickly().network)
        own = Timing(check, timing_side(check), **options)
        first, second = (own.time(*candidate) for candidate in candidates)
        return pytest.approx(second.milliseconds / first.milliseconds, rel=0.01), widths[True]

    return run


def lagging(lag):
    return lambda is_second, pixels: pixels * 1e-5 * (lag if is_second else 1)


@pytest.mark.parametrize(
    ("lag", "widths"),
    [
        (3, {FIRST}),
        (1.35, {FIRST, PHOTO}),
        (1.1, {FIRST, PHOTO, LAST}),
        (0.5, {FIRST, PHOTO, LAST}),
    ],
)
def test_a_candidate_runs_larger_pictures_until_it_has_lost(timing, lag, widths):
    assert timing(lagging(lag)) == (lag, widths)


def test_without_rounds_a_loser_runs_the_timed_picture_and_no_other(timing):
    assert timing(lagging(3), with_rounds=False) == (3, {152})


def test_a_costly_network_has_no_last_round(timing):
    assert timing(lagging(1.1), check=check_of(quickly().network, 1e-4)) == (1.1, {FIRST, PHOTO})


def test_a_network_that_does_next_to_nothing_is_decided_on_a_large_picture(timing):
    def clock(is_second, pixels):
        return pixels * 1e-8 * (1 if not is_second else 0.9 if pixels < 10**6 else 2)

    assert timing(clock) == (2, {FIRST, PHOTO, 1024})


def test_a_costlier_network_is_timed_on_a_smaller_photo(tmp_path):
    body = "time.sleep(image[0, 0].numel() / 30_000)\nreturn image * self.gain"
    weights, code = one_weight_model(tmp_path, body, "import time")
    check = FidelityCheck(Footprint(quickly(weights, model_file=code, range="0..1").network), 1)
    assert (check.even.pixels.shape[1:3], timing_side(check)) == ((72, 80), 76)


@pytest.mark.skipif("avx2" not in cpu_flags(), reason="this CPU has no 16-bit kernels")
@pytest.mark.parametrize(("lag", "widths"), [(0.7, {FIRST, PHOTO}), (0.9, {FIRST, PHOTO, LAST})])
def test_a_precision_that_is_far_ahead_of_its_own_runtime_needs_no_last_round(timing, lag, widths):
    assert timing(lagging(lag), [("native", "fp32"), ("native", "int16")]) == (lag, widths)


def test_costly_calls_do_not_put_out_a_runtime_that_is_faster_on_larger_pictures(timing):
    def clock(is_second, pixels):
        return 0.003 + pixels * 1e-7 if is_second else pixels * 2e-7

    assert clock(True, 144 * 160) > clock(False, 144 * 160)
    assert timing(clock)[0] == clock(True, LAST**2) / clock(False, LAST**2)


def test_one_slow_run_does_not_lose_the_first_round(timing):
    lags = iter([5])
    lag, _ = timing(lambda is_second, pixels: pixels * 1e-5 * (next(lags, 0.5) if is_second else 1))
    assert lag == 0.5


@pytest.mark.parametrize("lucky", range(4, 13))
def test_a_quiet_moment_for_one_side_does_not_change_the_ratio(timing, lucky):
    runs = itertools.count()

    def clock(is_second, _):
        return (0.8 if is_second else 1) * (0.6 if next(runs) == lucky else 1)

    assert timing(clock, with_rounds=False)[0] == 0.8


@pytest.mark.parametrize("candidates", [(TORCH, ONNX), (ONNX, TORCH)])
def test_the_first_round_costs_no_export(timing, tmp_path, monkeypatch, candidates):
    body = "return image * self.gain if image.shape[3] < 100 else 1 - image"
    weights, code = one_weight_model(tmp_path, body)
    check, exports = check_of(quickly(weights, model_file=code, range="0..1").network), []

    def export(network, images):
        exports.append(images.shape[3])
        return for_one_size(network, images)

    monkeypatch.setattr("pixserve.handlers.runtimes.exported.for_one_size", export)
    assert timing(lagging(3), candidates, check) == (3, {PHOTO})
    assert exports == [PHOTO]


def test_what_lost_the_first_round_is_checked_on_both_photos_before_it_serves(
    tmp_path, empty_cache, monkeypatch
):
    """Its export is wrong only on a wide picture, which the first round does not show."""
    body = "wide = torch.ones_like(image).cumsum(3) > 100\n"
    body += "return image * self.gain - 0.2 * torch.onnx.is_in_onnx_export() * wide.float()"
    weights, code = one_weight_model(tmp_path, body)
    check = check_of(quickly(weights, model_file=code, range="0..1").network)
    monkeypatch.setattr(
        "pixserve.handlers.tuning.timing._seconds",
        lambda it, _: 1 if it.runtime.is_reference else 9,
    )
    own = Timing(check, timing_side(check), keeps=True)
    assert [own.time(*each).skipped for each in (TORCH, ONNX)] == [None, None]
    assert "drifts" in check.admit(*ONNX)[0].skipped

    def timings(network, settings, threads, candidates, side):
        return [Measurement(*each, 1.0 if each == ONNX else 9.0, 99) for each in candidates]

    monkeypatch.setattr("pixserve.handlers.tuning.choice.autotune", timings)
    monkeypatch.setattr("pixserve.handlers.tuning.fidelity._MOST_SECONDS_A_PHOTO", float("inf"))
    model = pixserve.load(weights, model_file=code, range="0..1", device="cpu", precision="fp32")
    assert model.choice.target.name != "onnxruntime"
