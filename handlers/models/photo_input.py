"""Feeds a photo to a classifier or a segmenter, in the size, order and scaling that it wants."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..backends.interface import Backend
from ..core.settings import Settings
from ..core.tensors import Array, Tensors
from ..errors import ModelError, SettingsError
from ..images import resample
from ..images.lab import to_linear
from ..images.layout import LUMA, ImageSpec
from ..images.picture import Picture
from ..loading.preprocessor import NAME, read_preprocessor
from ..samples import PORTRAIT
from .normalisation import scaling_in_graph
from .scaling import CAFFE, COMMON, IMAGENET, IMAGENET_MEAN, IMAGENET_STD, KNOWN, UNIT, Scaling

logger = logging.getLogger("pixserve")

_QUANTISATION_SLACK = 0.05


class PhotoInput:
    def __init__(self, backend: Backend, image: ImageSpec, settings: Settings, side: int) -> None:
        """`side` is for a model with no size of its own, if the settings give none."""
        self.backend, self.image, self._settings = backend, image, settings
        self.size = image.size or settings.input_height_and_width or (side, side)
        self._recorded = backend.conventions(image.spec.name)
        self._beside = read_preprocessor(backend.path)
        self._order = settings.channels or self._recorded.channels or self._beside.channels
        self.scaling: Scaling | None = None
        """None until `find_scaling` has found it."""
        self.warnings: list[str] = []

    @property
    def range(self) -> str | None:
        """The setting `range` that stands for its scaling, or that it was given."""
        is_plain = self.scaling in COMMON and self.scaling != IMAGENET
        if self.scaling and is_plain and self.image.spec.dtype.kind == "f":
            return self.scaling.range
        return self._settings.range

    @property
    def question(self) -> str:
        *most, last = (f"`{each.flags}`" for each in self.possible(COMMON))
        return (
            f"Neither {self.backend.path.name} nor a trial shows how it wants a photo's values, "
            "and a wrong guess would give a plausible wrong answer. Load it with the scaling of "
            f"its training: {', '.join(most)} or {last}. Other numbers for `mean` and `std` work "
            "too, and `--set channels=bgr` is for a model that takes blue first."
        )

    def possible(self, scalings: tuple[Scaling, ...] = KNOWN) -> list[Scaling]:
        return [each for each in scalings if each.channels <= self.image.channels]

    def find_scaling(self, trial: Callable[[], Scaling | None], may_assume: bool) -> None:
        """With `may_assume`, a model that shows nothing gets 0..1."""
        for origin, find in (
            ("the settings", self._from_settings),
            ("the type of its input", self._from_type),
            ("its metadata", lambda: self._from_levels(self._recorded.mean, self._recorded.std)),
            ("its first layers", self._from_graph),
            (NAME, lambda: self._from_levels(self._beside.mean, self._beside.std)),
            ("a trial", trial),
        ):
            # Caffe's scaling leaves the order of colours in doubt, and no trial shows that.
            if (found := find()) and (found is not CAFFE or self._order == "bgr"):
                self.scaling = found
                logger.info("Photos are scaled as by `%s`, going by %s.", found.flags, origin)
                return
        if may_assume:
            self.scaling = UNIT
            self.warnings.append(
                "Photos go in as 0..1, as they did when this archive was built. If the model was "
                "trained on other values, set `range`, or `mean` and `std`."
            )

    def values(self, picture: Picture, size: tuple[int, int] | None = None) -> Array:
        """H×W×3 in 0..1: the whole photo, stretched, and on white where it is transparent."""
        photo = resample.resize(picture, *(size or self.size), Image.Resampling.BILINEAR)
        peak = np.float32(np.iinfo(photo.rgb.dtype).max)
        values = photo.rgb / peak
        return values if photo.alpha is None else 1 - (1 - values) * (photo.alpha[..., None] / peak)

    def sample(self, path: Path) -> Array:
        with Image.open(path, formats=["PNG"]) as photo:
            return self.values(Picture(np.asarray(photo)))

    def feeds(self, values: Array, scaling: Scaling) -> Tensors:
        if self._recorded.is_linear:
            values = to_linear(torch.from_numpy(values)).numpy()
        if self.image.channels == 1:
            values = values @ LUMA[:, None]
        elif self._order == "bgr":
            values = values[..., ::-1]
            # Numbers are in the network's order, but ImageNet's belong to their colours.
            mean, std = (
                numbers[::-1] if numbers in (IMAGENET_MEAN, IMAGENET_STD) else numbers
                for numbers in (scaling.mean, scaling.std)
            )
            scaling = replace(scaling, mean=mean, std=std)
        return {self.image.spec.name: self.image.tensor(scaling(values).transpose(2, 0, 1))}

    def _from_settings(self) -> Scaling | None:
        given = {name: getattr(self._settings, name) for name in ("range", "mean", "std")}
        given = {name: value for name, value in given.items() if value}
        return Scaling(**given) if given else None

    def _from_type(self) -> Scaling | None:
        spec = self.image.spec
        if spec.dtype.kind == "f":
            return None
        if spec.dtype.itemsize > 1 and not spec.quantisation:
            return Scaling("0..255")
        low, high = spec.real_range
        for each in self.possible():
            errors = abs(each.ends.min() - low), abs(each.ends.max() - high)
            if max(errors) <= _QUANTISATION_SLACK * (high - low) and (
                each.channels > 1 or spec.dtype.itemsize > 1
            ):
                return each
        # Any other model of bytes is made for a photo's own 256 levels.
        levels = Scaling(mean=(low / (low - high),), std=(1 / (high - low),))
        return levels if spec.dtype.itemsize == 1 else None

    def _from_levels(
        self, mean: tuple[float, ...] | None, std: tuple[float, ...] | None
    ) -> Scaling | None:
        if not (mean and std):
            return None
        if self.image.channels == 1:  # a file may repeat the number for three colours
            mean, std = mean[:1], std[:1]
        return Scaling("0..255", mean, std)

    def _from_graph(self) -> Scaling | None:
        found = scaling_in_graph(self.backend, self.feeds(self.sample(PORTRAIT), UNIT))
        return found if found in self.possible() else None


def needs_one_photo(backend: Backend, settings: Settings) -> ModelError:
    return ModelError(
        f"task={settings.task} needs a model that takes one photo, and this takes "
        f"{' and '.join(map(str, backend.inputs))}. If it takes one size only, give that as "
        "`--set input_size=WIDTHxHEIGHT`."
    )


def check_mean_and_std(backend: Backend, image: ImageSpec | None, settings: Settings) -> None:
    for name, numbers in (("mean", settings.mean), ("std", settings.std)):
        if numbers and not (image and len(numbers) in (1, image.channels)):
            raise SettingsError(
                f"The setting {name} has {len(numbers)} numbers, for a model that takes "
                f"{' and '.join(map(str, backend.inputs))}. Give one for each channel of a photo."
            )
