"""Which of a segmenter's outputs is its matte, and what the numbers in it mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..core.settings import Settings
from ..core.tensors import Array, Tensors
from ..core.traits import RANGES
from ..errors import InferenceError, ModelError
from ..images.tensors import NotFinite
from ..loading.outputs import choose_output
from .dense import planes_of

Run = tuple[Array, Tensors]
"""A photo, as H×W×3 in 0..1, and the model's outputs for it."""

_OVERSHOOT = 0.5
"""How far beyond its range a matte may ring, as a share of that range."""
_FAR_OUT = 4
_MOST_CLASSES = 200
"""Whole numbers that go higher are levels."""
_NAMES = re.compile("alpha|pha|matte|mask", re.IGNORECASE)
_SET_RANGE = "Give the matte's range as `--set output_range=0..1`, `-1..1` or `0..255`."


@dataclass(frozen=True)
class MatteReader:
    output: str
    plane: int | None
    """None if each plane scores a class. The first is then the background."""
    range: str | None
    """None for logits."""
    most: float = np.inf
    """A larger value shows that the samples did not reveal the range."""

    def __call__(self, outputs: Tensors) -> Array:
        """H×W in 0..1."""
        planes = planes_of(outputs[self.output])
        assert planes is not None
        planes = planes if self.plane is None else planes[self.plane, None]
        values = torch.tensor(planes.astype(np.float32, copy=False))
        if not values.isfinite().all():
            raise NotFinite
        if (largest := float(values.abs().max())) > self.most:
            raise InferenceError(
                f"The model's matte seemed to be in {self.range} on sample photos, but reaches "
                f"{largest:g} on this one. {_SET_RANGE}"
            )
        if self.range:
            low, high = RANGES[self.range]
            values = ((values - low) / (high - low)).clamp(0, 1)
        else:
            values = values.sigmoid() if len(values) == 1 else values.softmax(0)
        return (values[0] if len(values) == 1 else 1 - values[0]).numpy()


def find_reader(runs: Sequence[Run], settings: Settings) -> MatteReader:
    first = runs[0][1]
    maps = {name: p.shape for name, array in first.items() if (p := planes_of(array)) is not None}
    if not maps:
        gives = " and ".join(f"{name!r} as {array.shape}" for name, array in first.items())
        raise ModelError(f"The model gives {gives}, and so no matte. Leave `task` at auto.")
    if settings.output is not None:
        return _reader(choose_output(list(first), list(maps), settings, "matte"), runs, settings)
    readers, faults = {}, []
    for name in maps:
        try:
            readers[name] = _reader(name, runs, settings)
        except ModelError as error:
            faults.append(error)
    if not readers:
        raise faults[0]
    # Many planes beside a matte are features, and smaller mattes are steps on the way to it.
    ranks = {
        name: (reader.plane is not None or maps[name][0] == 2, maps[name][1] * maps[name][2])
        for name, reader in readers.items()
    }
    best = [reader for name, reader in readers.items() if ranks[name] == max(ranks.values())]
    names = _finest(best, runs) if len(best) > 1 else [best[0].output]
    return readers[choose_output(list(first), names, settings, "matte")]


def _finest(readers: list[MatteReader], runs: Sequence[Run]) -> list[str]:
    """Of mattes of one size. It leaves several if they show different things."""
    mattes = [
        torch.tensor(np.array([reader(outputs) for _, outputs in runs])) for reader in readers
    ]
    if not all(_agree(mattes[0], other) for other in mattes[1:]):
        names = [reader.output for reader in readers]
        named = [name for name in names if _NAMES.search(name)]
        return named if len(named) == 1 else names
    edges = _edges(_photos(runs, mattes[0].shape[1:])).sum(1).flatten()
    fits = [float(torch.cosine_similarity(_edges(each).flatten(), edges, 0)) for each in mattes]
    # U²-Net's fused result comes first, and is a little softer than its finest side output.
    is_first = fits[0] >= max(fits[-1], 0.7 * max(fits))
    return [readers[0 if is_first else fits.index(max(fits))].output]


def _reader(name: str, runs: Sequence[Run], settings: Settings) -> MatteReader:
    stacked = np.array([planes_of(outputs[name]) for _, outputs in runs])
    values, count = torch.tensor(stacked.astype(np.float32)), stacked.shape[1]
    if not values.isfinite().all():
        raise ModelError(f"The model's output {name!r} is NaN or infinite. Check its weights.")
    plane = None
    if torch.allclose(values, values[:, :1], atol=1e-4):  # one plane, or one grey in several
        plane = 0
    elif count in (3, 4) and not _sums_to_one(values) and _shows_photo(values, runs):
        if count == 3:
            raise ModelError(f"The model's output {name!r} is a picture. Leave `task` at auto.")
        plane = 3
    values = values if plane is None else values[:, plane]
    if settings.output_range:
        return MatteReader(name, plane, settings.output_range)
    least, most = float(values.min()), float(values.max())
    if stacked.dtype.kind != "f" and least >= 0:
        # In 0..1, any class but the first is cut to 1.
        if most > _MOST_CLASSES:
            return MatteReader(name, plane, "0..255")
        return MatteReader(name, plane, "0..1", _MOST_CLASSES)
    if plane is None:
        if _sums_to_one(values):
            return MatteReader(name, None, "0..255" if most > _FAR_OUT else "0..1")
        if least < -_OVERSHOOT or most > 1 + _OVERSHOOT:
            return MatteReader(name, None, None)
    elif least >= -_OVERSHOOT and most <= 1 + _OVERSHOOT:
        return MatteReader(name, plane, "0..1", _FAR_OUT)
    elif -1.25 <= least <= -0.9 and most <= 1.25:
        return MatteReader(name, plane, "-1..1", _FAR_OUT)
    elif _are_levels(values):
        return MatteReader(name, plane, "0..255")
    elif least < -1.25:
        return MatteReader(name, plane, None)
    raise ModelError(
        f"The model's output {name!r} has {count} channel{'s' * (count > 1)} with values from "
        f"{least:.3g} to {most:.3g} on sample photos, which are neither a matte, nor logits, nor "
        f"the shares of classes. {_SET_RANGE} Or end the network with a sigmoid or a softmax."
    )


def _are_levels(values: Tensor) -> bool:
    """Levels fall below 0 only where an edge rings, and logits all over the background."""
    if (
        not 127 < values.max() <= 255 * (1 + _OVERSHOOT)
        or values.min() < -_OVERSHOOT * values.max()
    ):
        return False
    return bool((values < -2).sum() <= 0.5 * (values < 127).sum())


def _sums_to_one(values: Tensor) -> bool:
    errors = ((values.sum(1) / whole - 1).abs().mean() for whole in (1, 255))
    return bool(values.min() >= -_OVERSHOOT * values.max() / 2 and min(errors) < 0.15)


def _shows_photo(values: Tensor, runs: Sequence[Run]) -> bool:
    """Whether the first three planes are the photo's colours, perhaps multiplied by the fourth."""
    photos, last = _photos(runs, values.shape[2:]), values[:, -1:]
    return any(
        all(_correlation(values[:, index], shown[:, index]) > 0.8 for index in range(3))
        for photo in (photos, photos.flip(1))
        for shown in (photo, photo * (last - last.min()))
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().mean() < 0.02) or _correlation(first, second) > 0.5


def _correlation(first: Tensor, second: Tensor) -> float:
    first, second = ((each - each.mean()).flatten() for each in (first, second))
    return float(torch.cosine_similarity(first, second, 0))


def _photos(runs: Sequence[Run], size: Sequence[int]) -> Tensor:
    photos = torch.tensor(np.array([photo for photo, _ in runs], np.float32)).permute(0, 3, 1, 2)
    return functional.interpolate(photos, tuple(size), mode="area")


def _edges(planes: Tensor) -> Tensor:
    return planes.diff(dim=-1)[..., 1:, :].abs() + planes.diff(dim=-2)[..., 1:].abs()
