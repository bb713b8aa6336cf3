"""Runs a segmenter on samples, to find its scaling and how its matte is read."""

from __future__ import annotations

import itertools

import numpy as np
from PIL import Image

from ..core.settings import Settings
from ..core.tensors import Array
from ..errors import InferenceError, ModelError, SettingsError, summarise
from ..images.picture import Picture
from ..samples import COFFEE, PORTRAIT, portrait_matte
from .matte_reading import MatteReader, Run, find_reader
from .photo_input import PhotoInput
from .scaling import COMMON, UNIT, Scaling, by_dimming

_FOUND = 0.8
"""The intersection over union at which a matte has found the portrait's subject."""
_COLOURS = np.array(list(itertools.product((0, 85, 170, 255), repeat=3)), np.uint8)
_IN_ORDER = np.arange(len(_COLOURS))
_CELLS = 8
_SURE = 0.1


class MatteTrials:
    def __init__(self, photo: PhotoInput, settings: Settings) -> None:
        self._photo, self._settings = photo, settings
        self._portrait = photo.sample(PORTRAIT)
        self._best_overlap = 0.0
        self._readers: dict[Scaling, MatteReader] = {}
        self._faults: dict[Scaling, ModelError | SettingsError] = {}

    def reader(self, scaling: Scaling) -> MatteReader:
        """The chart's vivid colours make a model show its whole range."""
        samples = self._portrait, self._photo.sample(COFFEE), self._chart(_IN_ORDER)
        return find_reader([self._run(each, scaling) for each in samples], self._settings)

    def scaling(self) -> Scaling | None:
        found = by_dimming(self._photo.possible(), self._overlap, _FOUND)
        if not found and self._best_overlap < _FOUND:
            found = self._of_colour_key()
        fault = self._faults.get(UNIT)
        # No scaling would mend outputs that never make sense, or choose among several that do.
        if not found and fault and (not self._readers or isinstance(fault, SettingsError)):
            raise fault
        return found

    def _overlap(self, scaling: Scaling, light: float) -> float:
        if (matte := self._matte(self._portrait * light, scaling, decides=light == 1)) is None:
            return 0
        person = portrait_matte()
        coarse = np.asarray(Image.fromarray(matte).resize(person.shape, Image.Resampling.BOX))
        overlap = float(np.minimum(coarse, person).sum() / np.maximum(coarse, person).sum())
        self._best_overlap = max(self._best_overlap, overlap)
        return overlap

    def _of_colour_key(self) -> Scaling | None:
        """For a model that goes by colour alone: the only scaling in which it is sure both ways.

        Where several fit, it is as good a key in each, only for other colours.
        """
        fitting = [each for each in self._photo.possible(COMMON) if self._keys(each)]
        return fitting[0] if len(fitting) == 1 else None

    def _keys(self, scaling: Scaling) -> bool:
        def cells(order: Array, light: float = 1) -> Array:
            decides = order is _IN_ORDER and light == 1
            if (matte := self._matte(self._chart(order) * light, scaling, decides)) is None:
                return np.array(np.nan)
            rows, columns = ((2 * np.arange(_CELLS) + 1) * n // (2 * _CELLS) for n in matte.shape)
            return matte[np.ix_(rows, columns)].ravel()[np.argsort(order)]

        answer = cells(_IN_ORDER)
        return bool(
            answer.min() < _SURE
            and answer.max() > 1 - _SURE
            and np.abs(cells(np.random.default_rng(0).permutation(_IN_ORDER)) - answer).max()
            < _SURE
            # Driven far beyond its range, any network goes by colour, but then ignores the light.
            and (
                scaling.range != "0..255"
                or np.abs(cells(_IN_ORDER, 0.5) - answer).mean() > 2 * _SURE
            )
        )

    def _chart(self, order: Array) -> Array:
        cells = Image.fromarray(_COLOURS[order].reshape(_CELLS, _CELLS, 3))
        chart = cells.resize(self._photo.size[::-1], Image.Resampling.NEAREST)
        return self._photo.values(Picture(np.asarray(chart)))

    def _matte(self, values: Array, scaling: Scaling, decides: bool) -> Array | None:
        """None if the output makes no sense, as it well may in a wrong scaling."""
        run = self._run(values, scaling)
        try:
            if decides:
                self._readers[scaling] = find_reader([run], self._settings)
            return self._readers[scaling](run[1])
        except (ModelError, SettingsError) as error:
            self._faults[scaling] = error
        except InferenceError:
            pass
        return None

    def _run(self, values: Array, scaling: Scaling) -> Run:
        try:
            return values, self._photo.backend(self._photo.feeds(values, scaling))
        except Exception as error:
            raise ModelError(
                f"The model fails on a sample photo: {summarise(error).rstrip('.')}. If it takes "
                "one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            ) from error
