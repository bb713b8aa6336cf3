"""Times candidates, each against the best so far, on pictures no larger than it takes to decide.

A heat on the small photo of the fidelity check sends home those that are far behind. The others
run the larger photo. A final on a still larger picture settles what is in doubt after that.
"""

from __future__ import annotations

import statistics
import time

from torch import Tensor

from ..core.device import CPU
from ..core.openmp import flushing_denormals
from ..samples import PORTRAIT
from .fidelity import FidelityCheck, Measurement
from .interface import Runtime

CLEARLY_FASTER = 1.1
"""By how much a coarser precision must win, so that timing noise changes no one's picture."""
_GPU_SIDE, _FINAL_SIDE = 512, 256
_MOST_SECONDS_A_FINAL = 0.5
"""There is no final for a network that would take eager torch longer than this."""
_WORTH_A_ROUND = 2.5
"""How many times more pixels a round must have than the one before it."""
_DECISIVE = 1.3
"""A larger picture would not make up for being this many times slower."""
_SECONDS_A_CALL = 0.004
"""What a call may cost one runtime more than another, whatever the picture's size."""
_LEAST_TURNS, _MOST_TURNS, _SECONDS_OF_TURNS = 3, 7, 0.15
_STEADY = 1.2
"""Turns whose ratios differ by more than this factor were disturbed, and so more follow."""
_HOPELESS = 1.7
"""Being this many times slower twice in a row ends a round."""


def timing_side(check: FidelityCheck) -> int:
    """On a CPU it stands for the even photo, for which every runtime has to plan anyway."""
    return check.even.side if check.network.device == CPU else _GPU_SIDE


class Race:
    def __init__(
        self, check: FidelityCheck, side: int, with_heats: bool = True, keeps: bool = False
    ) -> None:
        """Its times are for a picture of `side`. Without heats, it runs no other picture.

        With `keeps`, the runtimes that pass the whole check stay in `check.admitted`.
        """
        self._check, self._side, self._keeps = check, side, keeps
        self._best: tuple[Runtime, float] | None = None
        with_heats = with_heats and check.network.device == CPU  # a GPU idles on a small photo
        is_the_photo = with_heats and side == check.even.side
        self._image = check.even.image if is_the_photo else check.image(PORTRAIT, side, side)
        self._has_heat = with_heats and _is_much_larger(self._image, check.odd.image)
        self._final: Tensor | None = None
        if with_heats and check.even.seconds_a_pixel * _FINAL_SIDE**2 < _MOST_SECONDS_A_FINAL:
            final = check.image(PORTRAIT, _FINAL_SIDE, _FINAL_SIDE)
            self._final = final if _is_much_larger(final, self._image) else None

    @flushing_denormals()
    def time(self, name: str, precision: str) -> Measurement:
        """The first candidate's time is measured, and the others' follow from their ratios."""
        check = self._check
        try:
            runtime = check.build(name, precision)
            decibels = check.require_faithful(runtime, check.odd)
            if not (seconds := self._after_a_lost_heat(runtime)):
                decibels = min(decibels, check.require_faithful_on_patterns(runtime))
                decibels = min(decibels, check.require_faithful(runtime, check.even))
                seconds = self._after_the_other_rounds(runtime)
                if self._keeps:
                    verdict = Measurement(name, precision, decibels=decibels)
                    check.admitted[name, precision] = verdict, runtime
        except Exception as error:
            return Measurement.of_failure(name, precision, error)
        if not self._best or seconds < self._best[1]:
            self._best = runtime, seconds
        decibels = min(decibels, runtime.changed_decibels)
        return Measurement(name, precision, 1000 * seconds, decibels, side=self._side)

    def _after_a_lost_heat(self, runtime: Runtime) -> float | None:
        if not (self._best and self._has_heat):
            return None
        (best, record), photo = self._best, self._check.odd.image
        # One that exports the network for each size would spend more on a heat than it saves.
        if any(each.starts_as_reference and not each.is_reference for each in (runtime, best)):
            return None
        lag, share = self._lag(runtime, best, photo), photo.numel() / self._image.numel()
        return record * lag if _has_lost(lag, record * share) else None

    def _after_the_other_rounds(self, runtime: Runtime) -> float:
        if not self._best:
            self._warm_up(runtime, self._image)
            return min(_seconds(runtime, self._image) for _ in range(_LEAST_TURNS))
        best, record = self._best
        lag = self._lag(runtime, best, self._image)
        # A lead over another runtime may come from its costlier calls, or from the cache's size.
        has_won = runtime.name == best.name and lag < 1 / _DECISIVE
        if self._final is not None and not (has_won or _has_lost(lag, record)):
            lag = self._lag(runtime, best, self._final)
        return record * lag

    def _lag(self, runtime: Runtime, best: Runtime, image: Tensor) -> float:
        """How many times slower it is. The two take turns, so that a busy moment slows both.

        The median of the turns' ratios counts, since one side alone may catch a quiet moment.
        """
        for each in best, runtime:
            self._warm_up(each, image)
        lags = list[float]()
        for turn in range(1, _MOST_TURNS + 1):
            rival, own = _seconds(best, image), _seconds(runtime, image)
            lags.append(own / rival)
            is_steady = max(lags) < _STEADY * min(lags) and turn * own > _SECONDS_OF_TURNS
            is_clear = min(lags) > CLEARLY_FASTER or max(lags) < 1 / CLEARLY_FASTER
            is_decided = turn >= _LEAST_TURNS and (is_steady or is_clear)
            if is_decided or (turn > 1 and min(lags) > _HOPELESS):
                break
        return statistics.median(lags)

    def _warm_up(self, runtime: Runtime, image: Tensor) -> None:
        """The check has done most of that for its own photos."""
        runtime.specialise(image)
        if image is not self._check.odd.image and image is not self._check.even.image:
            for _ in range(1 + runtime.runs_to_settle):
                _seconds(runtime, image)


def _has_lost(lag: float, seconds_of_the_best: float) -> bool:
    return lag > _DECISIVE + _SECONDS_A_CALL / seconds_of_the_best


def _is_much_larger(image: Tensor, other: Tensor) -> bool:
    return image.numel() >= _WORTH_A_ROUND * other.numel()


def _seconds(runtime: Runtime, image: Tensor) -> float:
    started = time.perf_counter()
    runtime(image.clone())[0, 0, 0, 0].item()  # reading a value waits for a GPU
    return time.perf_counter() - started
