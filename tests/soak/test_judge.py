"""The soak is only worth its judge, so each kind of breach is put before it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.soak import judge
from tests.soak.cases import make_cases
from tests.soak.judge import Kill, Outcome
from tests.support import pixels_of, saved

CASES = make_cases(20, seed=0)
KILL = Kill(CASES[0].model, sent=10.0, gone=10.1, capacity=1)
SAME_MODEL = next(case for case in CASES[1:] if case.model == KILL.model)
OTHER_MODEL = next(case for case in CASES if case.model != KILL.model)
LOSSY = next(c for c in CASES if c.options.get("format") == "jpeg" and not c.error)
EXACT = next(c for c in CASES if not c.options and not c.error)


def right(case):
    return Outcome(case, False, 9.9, 10.2, case.pixels, case.error, case.words)


def died(case, **changes):
    return replace(right(case), pixels=None, error="WorkerDied", **changes)


def showing(case, pixels):
    return replace(right(case), pixels=pixels)


def breaches(*changed, count=20, kills=(KILL,), memory=(100, 109)):
    outcomes = list({o.case.number: o for o in [*map(right, CASES), *changed]}.values())
    words = judge.verdicts(outcomes, kills, lambda case: case.pixels)
    return judge.breaches(count, outcomes, words, kills, memory)


def test_a_good_run_passes():
    assert sum(case.error is not None for case in CASES) == 2
    as_jpeg = showing(LOSSY, pixels_of(saved(LOSSY.pixels, "JPEG", quality=95)))
    assert breaches(as_jpeg, died(CASES[0])) == []


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ([showing(EXACT, None)], "unanswered"),
        ([showing(EXACT, LOSSY.pixels)], "wrong size"),
        ([showing(EXACT, EXACT.pixels ^ 2)], "wrong"),
        ([showing(LOSSY, np.flipud(LOSSY.pixels))], "wrong"),
        ([replace(right(CASES[9]), error="InferenceError")], "got InferenceError"),
        ([replace(right(CASES[9]), error=None, pixels=EXACT.pixels)], "got None"),
        ([died(CASES[0], through_client=True)], "failed with WorkerDied"),
        ([died(CASES[0], started=12.0, ended=12.1)], "failed with WorkerDied"),
        ([died(CASES[0], started=9.0, ended=9.1)], "failed with WorkerDied"),
        ([died(OTHER_MODEL)], "failed with WorkerDied"),
        ([died(CASES[0]), died(SAME_MODEL)], "failed with WorkerDied"),
    ],
)
def test_each_wrong_outcome_is_a_breach(changed, words):
    (breach,) = breaches(*changed)
    assert words in breach


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({"count": 21}, "do not match"),
        ({"kills": ()}, "no worker was killed"),
        ({"memory": (100, 111, 100)}, "moved by 11.0%"),
        ({"memory": (100, None)}, "did not live"),
    ],
)
def test_each_wrong_run_is_a_breach(run, words):
    (breach,) = breaches(**run)
    assert words in breach
