"""`task=mask`: a segmenter sees the whole photo, and its matte cuts the subject out."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Signature
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.steps import Steps
from ..errors import BadRequest, ModelError, SettingsError
from ..host import machine
from ..images.edges import along_edges, foreground
from ..images.frames import Frames, joined, least
from ..images.layout import ImageSpec
from ..images.resizing import resize
from ..loading.source import Source
from ..tuning.benchmark import time_backends
from .matte_trials import MatteTrials
from .photo_input import PhotoInput, check_mean_and_std
from .pictures import PictureModel

logger = logging.getLogger("pixserve")

_USUAL_SIDE = 512


class Matting(PictureModel):
    signature = Signature(
        (
            Field("image", Kind.PICTURE),
            Field("matte", Kind.PARAMETER, required=False, parameter=Parameter("boolean", False)),
        ),
        (Field("image", Kind.PICTURE),),
    )

    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self.backend, self.threads = backend, backend.threads
        takes = " and ".join(map(str, backend.inputs))
        if len(backend.inputs) != 1 or not (image := ImageSpec.of(backend.inputs[0])):
            raise ModelError(
                f"task=mask needs a model that takes one photo, and this takes {takes}. If it "
                "takes one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            )
        check_mean_and_std(backend, image, settings)
        self._photo = photo = PhotoInput(backend, image, settings, _USUAL_SIDE)
        trials = MatteTrials(photo, settings)
        photo.find_scaling(trials.scaling, source.is_first_version)
        if not photo.scaling:
            raise SettingsError(photo.question)
        self._scaling, self._read = photo.scaling, trials.reader(photo.scaling)
        idle = ["align_corners", "top_k", "inputs", "memory_mb", "tune_seconds"]
        self._warnings = photo.warnings + backend.warnings
        self._warnings += settings.without_effect(idle, "task is mask")
        for warning in self._warnings:
            logger.warning("%s", warning)

    def share_machine(self, workers: int) -> None:
        self.backend.use_threads(self.settings.threads or machine.threads_per_worker(workers))
        self.threads = self.backend.threads
        torch.set_num_threads(self.threads)

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_backends(self.backend, self.settings)

    def describe(self) -> dict[str, Any]:
        return {
            "task": "pictures",
            "architecture": "segmenter",
            "range": self._photo.range,
            "runtime": self.backend.name,
            "device": self.backend.device,
            "threads": self.threads,
            "warnings": self._warnings,
        }

    def device_for(self, photo: Frames) -> torch.device | None:
        """Another backend may have a GPU that torch cannot use."""
        is_torchs = self.backend.name == "torch" and self.backend.device.startswith("cuda")
        return torch.device(self.backend.device) if is_torchs else None

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        return (yield from cut_out(photo, self._matte(photo, control), call, control))

    def _matte(self, photo: Frames, control: Control) -> Steps[tuple[Tensor, Mapping[str, str]]]:
        small = resize(photo, *self._photo.size, Image.Resampling.BILINEAR).picture()
        feeds = self._photo.feeds(self._photo.values(small), self._scaling)
        with control.computing():
            outputs = self.backend(feeds)
        matte = yield from along_edges(self._read(outputs), photo, control)
        return matte, {"Runtime": self.backend.label}


def cut_out(
    photo: Frames,
    finding: Steps[tuple[Tensor, Mapping[str, str]]],
    call: Call,
    control: Control,
) -> Steps[Frames]:
    """`finding` returns the matte, as levels of the photo's size, and notes for the caller."""
    is_bare = call.inputs.get("matte")
    if is_bare and call.options.background not in {None, "transparent"}:
        raise BadRequest("A matte has no background. Give `matte` or `background`, not both.")
    matte, notes = yield from finding
    alpha = matte if photo.alpha is None else least(matte, photo.alpha)
    notes = {**photo.notes, **notes}
    if is_bare:
        return Frames(joined(alpha, alpha, alpha), None, notes)
    return Frames((yield from foreground(photo, matte, control)), alpha, notes)
