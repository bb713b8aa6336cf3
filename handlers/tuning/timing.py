"""Times candidates, each against the best so far, on pictures no larger than it takes to decide.

A first round on the small photo of the fidelity check drops those that are far behind. The others
run the larger photo. A last round on a still larger picture settles what is in doubt after that.
"""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import torch
from torch import Tensor

from ..devices.device import CPU
from ..execute.executable import Executable
from ..images.tensors import to_tensor
from ..samples import COFFEE, PORTRAIT
from .fidelity import GPU_SIDE, FidelityCheck, Measurement, result_of

CLEARLY_FASTER = 1.1
"""By how much a coarser precision must win, so that timing noise changes no one's picture."""
_LAST_SIDE = 256
_MOST_SECONDS_A_ROUND = 0.5
"""There is no last round for a network that would take eager torch longer than this."""
_LARGE_SIDE, _BRIEF_SECONDS = 1024, 0.05
"""A network that is so quick on so large a picture has its last round there, or noise decides."""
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
    """On a CPU it stands for the even photo, for which every candidate has to plan anyway."""
    return check.even.side if check.network.device == CPU else GPU_SIDE


class Timing:
    def __init__(
        self, check: FidelityCheck, side: int, with_rounds: bool = True, keeps: bool = False
    ) -> None:
        """Its times are for a picture of `side`. Without rounds, it runs no other picture.

        With `keeps`, those that pass the whole check stay in `check.admitted`.
        """
        self._check, self._side, self._keeps = check, side, keeps
        self._best: tuple[Executable, float] | None = None
        with_rounds = with_rounds and check.network.device == CPU  # a GPU idles on a small photo
        self._small = _levels(check, COFFEE, *check.odd.pixels.shape[1:3])
        is_the_photo = with_rounds and side == check.even.side
        size = check.even.pixels.shape[1:3] if is_the_photo else (side, side)
        self._image = _levels(check, PORTRAIT, *size)
        self._has_first_round = with_rounds and _is_much_larger(self._image, self._small)
        self._checked = [self._small, *[self._image] * is_the_photo]
        """The check has run these sizes already."""
        self._last: Tensor | None = None
        if with_rounds and check.even.seconds_a_pixel * _LAST_SIDE**2 < _MOST_SECONDS_A_ROUND:
            last = _levels(check, PORTRAIT, _LAST_SIDE, _LAST_SIDE)
            self._last = last if _is_much_larger(last, self._image) else None

    def time(self, name: str, precision: str) -> Measurement:
        """The first candidate's time is measured, and the others' follow from their ratios."""
        check = self._check
        try:
            own = check.build(name, precision)
            decibels = check.require_faithful(own, check.odd)
            if not (seconds := self._after_a_lost_round(own)):
                decibels = min(decibels, check.require_faithful_on_patterns(own))
                decibels = min(decibels, check.require_faithful(own, check.even))
                seconds = self._after_the_other_rounds(own)
                if self._keeps:
                    verdict = Measurement(name, precision, decibels=decibels)
                    check.admitted[name, precision] = verdict, own
        except Exception as error:
            return Measurement.of_failure(name, precision, error)
        if not self._best or seconds < self._best[1]:
            self._best = own, seconds
        decibels = min(decibels, own.runtime.changed_decibels) if own.runtime else decibels
        return Measurement(name, precision, 1000 * seconds, decibels, side=self._side)

    def _after_a_lost_round(self, own: Executable) -> float | None:
        if not (self._best and self._has_first_round):
            return None
        (best, record), photo = self._best, self._small
        # One that exports the network for each size would spend more on this round than it saves.
        runtimes = (each.runtime for each in (own, best) if each.runtime)
        if any(each.starts_as_reference and not each.is_reference for each in runtimes):
            return None
        lag, share = self._lag(own, best, photo), photo.numel() / self._image.numel()
        return record * lag if _has_lost(lag, record * share) else None

    def _after_the_other_rounds(self, own: Executable) -> float:
        if not self._best:
            self._warm_up(own, self._image)
            seconds = min(_seconds(own, self._image) for _ in range(_LEAST_TURNS))
            on_large = seconds * _LARGE_SIDE**2 / self._image.shape[1:3].numel()
            if self._last is not None and on_large < _BRIEF_SECONDS:
                self._last = _levels(self._check, PORTRAIT, _LARGE_SIDE, _LARGE_SIDE)
            return seconds
        best, record = self._best
        lag = self._lag(own, best, self._image)
        # A lead over another runtime may come from its costlier calls, or from the cache's size.
        has_won = own.target.name == best.target.name and lag < 1 / _DECISIVE
        if self._last is not None and not (has_won or _has_lost(lag, record)):
            lag = self._lag(own, best, self._last)
        return record * lag

    def _lag(self, own: Executable, best: Executable, image: Tensor) -> float:
        """How many times slower it is. The two take turns, so that a busy moment slows both.

        The median of the turns' ratios counts, since one side alone may catch a quiet moment.
        """
        for each in best, own:
            self._warm_up(each, image)
        lags = list[float]()
        for turn in range(1, _MOST_TURNS + 1):
            rival, seconds = _seconds(best, image), _seconds(own, image)
            lags.append(seconds / rival)
            is_steady = max(lags) < _STEADY * min(lags) and turn * seconds > _SECONDS_OF_TURNS
            is_clear = min(lags) > CLEARLY_FASTER or max(lags) < 1 / CLEARLY_FASTER
            is_decided = turn >= _LEAST_TURNS and (is_steady or is_clear)
            if is_decided or (turn > 1 and min(lags) > _HOPELESS):
                break
        return statistics.median(lags)

    def _warm_up(self, own: Executable, image: Tensor) -> None:
        if runtime := own.runtime:
            runtime.specialise(to_tensor(image[0], own.network.traits.range, own.network.device))
        if not any(image is each for each in self._checked):
            for _ in range(1 + own.target.runs_to_settle):
                _seconds(own, image)


def _levels(check: FidelityCheck, path: Path, height: int, width: int) -> Tensor:
    return torch.from_numpy(check.photo(path, height, width)[None].copy())


def _has_lost(lag: float, seconds_of_the_best: float) -> bool:
    return lag > _DECISIVE + _SECONDS_A_CALL / seconds_of_the_best


def _is_much_larger(image: Tensor, other: Tensor) -> bool:
    return image.numel() >= _WORTH_A_ROUND * other.numel()


def _seconds(own: Executable, image: Tensor) -> float:
    started = time.perf_counter()
    result_of(own, image)
    return time.perf_counter() - started
