import itertools
from collections import defaultdict
from dataclasses import replace

import pytest

import pixserve
from pixserve.handlers.core.machine import cpu_flags
from pixserve.handlers.runtimes.fidelity import FidelityCheck, Measurement
from pixserve.handlers.runtimes.onnx_export import for_one_size
from pixserve.handlers.runtimes.race import Race, timing_side
from tests.support import one_weight_model, quickly

TORCH, ONNX = ("torch", "fp32"), ("onnxruntime", "fp32")
HEAT, PHOTO, FINAL = 61, 160, 256
"""The widths of the rounds' pictures."""


def check_of(network, seconds_a_pixel=1e-6):
    """Its photos and its pace are the same however busy this machine is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pixserve.handlers.runtimes.fidelity._MOST_SECONDS_A_PHOTO", float("inf"))
        check = FidelityCheck(network, 1)
    check.even = replace(check.even, seconds_a_pixel=seconds_a_pixel)
    return check


@pytest.fixture
def race(monkeypatch):
    """Races two candidates by a clock of the test's, which is given whether a run is the second's.

    Returns the second's time as a multiple of the first's, and the widths at which it was timed.
    """

    def run(clock, candidates=(TORCH, ONNX), check=None, **options):
        widths = defaultdict(set)

        def seconds(runtime, image):
            is_second = (runtime.name, runtime.precision) == candidates[1]
            widths[is_second].add(image.shape[3])
            return clock(is_second, image[0, 0].numel())

        monkeypatch.setattr("pixserve.handlers.runtimes.race._seconds", seconds)
        check = check or check_of(quickly().network)
        own = Race(check, timing_side(check), **options)
        first, second = (own.time(*candidate) for candidate in candidates)
        return pytest.approx(second.milliseconds / first.milliseconds, rel=0.01), widths[True]

    return run


def lagging(lag):
    return lambda is_second, pixels: pixels * 1e-5 * (lag if is_second else 1)


@pytest.mark.parametrize(
    ("lag", "widths"),
    [
        (3, {HEAT}),
        (1.35, {HEAT, PHOTO}),
        (1.1, {HEAT, PHOTO, FINAL}),
        (0.5, {HEAT, PHOTO, FINAL}),
    ],
)
def test_a_candidate_runs_larger_pictures_until_it_has_lost(race, lag, widths):
    assert race(lagging(lag)) == (lag, widths)


def test_without_heats_a_loser_runs_the_timed_picture_and_no_other(race):
    assert race(lagging(3), with_heats=False) == (3, {152})


def test_a_costly_network_has_no_final(race):
    assert race(lagging(1.1), check=check_of(quickly().network, 1e-4)) == (1.1, {HEAT, PHOTO})


def test_a_costlier_network_is_timed_on_a_smaller_photo(tmp_path):
    body = "time.sleep(image[0, 0].numel() / 30_000)\nreturn image * self.gain"
    weights, code = one_weight_model(tmp_path, body, "import time")
    check = FidelityCheck(quickly(weights, model_file=code, range="0..1").network, 1)
    assert (check.even.image.shape[2:], timing_side(check)) == ((72, 80), 76)


@pytest.mark.skipif("avx2" not in cpu_flags(), reason="this CPU has no 16-bit kernels")
@pytest.mark.parametrize(("lag", "widths"), [(0.7, {HEAT, PHOTO}), (0.9, {HEAT, PHOTO, FINAL})])
def test_a_precision_that_is_far_ahead_of_its_own_runtime_needs_no_final(race, lag, widths):
    assert race(lagging(lag), [("native", "fp32"), ("native", "int16")]) == (lag, widths)


def test_costly_calls_do_not_put_out_a_runtime_that_is_faster_on_larger_pictures(race):
    def clock(is_second, pixels):
        return 0.003 + pixels * 1e-7 if is_second else pixels * 2e-7

    assert clock(True, 144 * 160) > clock(False, 144 * 160)
    assert race(clock)[0] == clock(True, FINAL**2) / clock(False, FINAL**2)


def test_one_slow_run_does_not_lose_a_heat(race):
    lags = iter([5])
    lag, _ = race(lambda is_second, pixels: pixels * 1e-5 * (next(lags, 0.5) if is_second else 1))
    assert lag == 0.5


@pytest.mark.parametrize("lucky", range(4, 13))
def test_a_quiet_moment_for_one_side_does_not_change_the_ratio(race, lucky):
    runs = itertools.count()

    def clock(is_second, _):
        return (0.8 if is_second else 1) * (0.6 if next(runs) == lucky else 1)

    assert race(clock, with_heats=False)[0] == 0.8


@pytest.mark.parametrize("candidates", [(TORCH, ONNX), (ONNX, TORCH)])
def test_a_heat_costs_no_export(race, tmp_path, monkeypatch, candidates):
    body = "return image * self.gain if image.shape[3] < 100 else 1 - image"
    weights, code = one_weight_model(tmp_path, body)
    check, exports = check_of(quickly(weights, model_file=code, range="0..1").network), []

    def export(network, images):
        exports.append(images.shape[3])
        return for_one_size(network, images)

    monkeypatch.setattr("pixserve.handlers.runtimes.backends.for_one_size", export)
    assert race(lagging(3), candidates, check) == (3, {PHOTO})
    assert exports == [PHOTO]


def test_what_lost_a_heat_is_checked_on_both_photos_before_it_serves(
    tmp_path, empty_cache, monkeypatch
):
    """Its export is wrong only on a wide picture, which a heat does not show."""
    body = "wide = torch.ones_like(image).cumsum(3) > 100\n"
    body += "return image * self.gain - 0.2 * torch.onnx.is_in_onnx_export() * wide.float()"
    weights, code = one_weight_model(tmp_path, body)
    check = check_of(quickly(weights, model_file=code, range="0..1").network)
    monkeypatch.setattr(
        "pixserve.handlers.runtimes.race._seconds", lambda it, _: 1 if it.is_reference else 9
    )
    race = Race(check, timing_side(check), keeps=True)
    assert [race.time(*each).skipped for each in (TORCH, ONNX)] == [None, None]
    assert "drifts" in check.admit(*ONNX)[0].skipped

    def timings(network, settings, threads, candidates, side):
        return [Measurement(*each, 1.0 if each == ONNX else 9.0, 99) for each in candidates]

    monkeypatch.setattr("pixserve.handlers.runtimes.choice.autotune", timings)
    monkeypatch.setattr("pixserve.handlers.runtimes.fidelity._MOST_SECONDS_A_PHOTO", float("inf"))
    model = pixserve.load(weights, model_file=code, range="0..1", device="cpu", precision="fp32")
    assert model.choice.runtime.name != "onnxruntime"
