"""What all models that make pictures share: further inputs, the options, and calls in Python."""

from __future__ import annotations

import hashlib
import os
import pickle
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..clips.conversion import admit_file, converting, folder_beside
from ..clips.formats import BY_SUFFIX, CLIP_TYPES
from ..core.model import Call, Control, Kind, Values
from ..core.steps import Steps
from ..errors import BadRequest, FileError, TooLarge
from ..host.files import content_digest, put, write_atomically
from ..images.encode import on_gpu
from ..images.finishing import admit, finished
from ..images.frames import Frames
from ..images.picture import Picture
from ..images.reading import ImageLike, check_one_frame
from ..wire.options import BACKGROUND, parse_options
from .base import BatchedModel
from .files import call_for

_NO_PHOTO = Picture(np.zeros((1, 1, 3), np.uint8))


@dataclass(frozen=True)
class Work:
    """A call on its way through a model."""

    call: Call
    photo: Frames
    frames: Frames
    """What the photo has become so far."""


class PictureModel(BatchedModel):
    """A subclass writes `_make`. To batch, it also overrides `_compute`.

    A call that brings `Frames` gets `Frames`, on whichever device they were made. One that brings
    a `Picture` gets a `Picture` or, if it is for a file, perhaps an `Encoding`.
    """

    def __call__(
        self, image: ImageLike | int | None = None, max_side: int | None = None, **keywords: Any
    ) -> Image.Image:
        """Runs a PIL image, an array, a file's bytes or a path, and returns an RGB(A) image.

        The keywords are the model's further inputs, as in `sigma=0.1` or `mask="mask.png"`, and
        options such as `output_width=800`. A model that draws takes a seed in the image's place.
        """
        if unfit := keywords.keys() & {"format", "quality"}:
            raise BadRequest(f"A PIL image has no {min(unfit)}. Give that to its `save`.")
        inputs, options = self.read_keywords(keywords | {"max_side": max_side})
        if options.target_bytes:
            raise BadRequest("A PIL image has no target_bytes. Write a file with `pixserve.run`.")
        if options.frames == "all":
            raise BadRequest("This returns one image. For every frame, use `convert(IN, OUT)`.")
        call = call_for(self, image, inputs, options)
        remedy = "For all of them, use `convert(IN, OUT)`."
        check_one_frame(self._photo_of(call), options.frames, remedy)
        return self._as_pil(call)

    def convert(
        self, source: str | os.PathLike[str], target: str | os.PathLike[str], /, **keywords: Any
    ) -> dict[str, str]:
        """Runs all of an animation, a video or a TIFF, and writes a file of `target`'s kind.

        If it is interrupted, the same call goes on from the last finished segment. It returns
        notes, such as the number of frames.
        """
        self.signature.require_clips()
        source, target = Path(source), Path(target)
        usual = {"frames": "all", "format": BY_SUFFIX.get(target.suffix.lower(), target.suffix)}
        inputs, options = self.read_keywords(keywords)
        chosen = parse_options(usual | {k: keywords[k] for k in usual.keys() & keywords.keys()})
        options = replace(options, frames=chosen.frames, format=chosen.format)
        if options.format not in CLIP_TYPES:
            raise BadRequest(f"A clip is written as one of {', '.join(CLIP_TYPES)}. Name one.")
        if source.resolve() == target.resolve():
            raise FileError(f"The result would overwrite the input {source}. Choose another name.")
        admit_file(source, self.limits)
        values = {k: v.to_array() if isinstance(v, Picture) else v for k, v in inputs.items()}
        given = hashlib.sha256(pickle.dumps(values)).hexdigest()
        recipe = ascii((self.fingerprint, content_digest(source), given))
        with converting(
            source, folder := folder_beside(target), options, self.limits, recipe
        ) as clip:
            self.run_segments(clip, inputs)
            notes = clip.join(folder / "result")
            with write_atomically(target) as file:
                put(folder / "result", file)
        return notes

    def parameters_of(self, call: Call) -> Values:
        """The call's further inputs, with the default of each parameter that it leaves out."""
        further = self.signature.further
        defaults = {name: f.parameter.default for name, f in further.items() if f.parameter}
        return defaults | {name: call.inputs[name] for name in further if name in call.inputs}

    def device_for(self, photo: Frames) -> torch.device | None:
        """Where the model wants to work on this photo, or None if any device will do."""
        return None

    def gpu_for(self, width: int, height: int) -> torch.device | None:
        shaped = torch.empty(1, height, width, 3, dtype=torch.uint8, device="meta")
        device = self.device_for(Frames(shaped))
        return device if device and device.type == "cuda" else None

    def _as_pil(self, call: Call) -> Image.Image:
        (result,) = self.complete(call).values()
        return result.to_pil()

    def _photo_of(self, call: Call) -> Picture | Frames:
        return _NO_PHOTO if self.signature.draws else call.inputs[self.signature.inputs[0].name]

    def _before(self, call: Call, control: Control) -> Work:
        photo = Frames.of(self._photo_of(call))
        if not self.signature.draws:
            admit(call.options, photo, self.limits)
        elif call.options.max_side or call.options.strength < 1:
            raise BadRequest(
                "The model takes no photo for `max_side` or `strength` to work on. Leave them out. "
                "For another size, give `output_width`."
            )
        photo = photo.to(self.device_for(photo) or photo.device)
        return Work(call, photo, photo)

    def _compute(self, batch: list[Work], control: Control) -> Steps[list[Work]]:
        (work,) = batch
        try:
            result = yield from self._make(work.call, work.frames, control)
        except TooLarge as error:  # a hook or an earlier step may have resized the photo
            error.longer_side = max(work.photo.height, work.photo.width)
            raise
        return [Work(work.call, work.photo, result)]

    @abstractmethod
    def _make(self, call: Call, frames: Frames, control: Control) -> Steps[Frames]: ...

    def _after(self, call: Call, work: Work, control: Control) -> Values:
        name = next(each.name for each in self.signature.outputs if each.kind is Kind.PICTURE)
        result = self._finished(work)
        if call.is_for_a_file and result.rgb.is_cuda:
            with control.computing():  # the first one compiles kernels
                return {name: on_gpu.begin(result, call.options)}
        return {name: result if isinstance(self._photo_of(call), Frames) else result.picture()}

    def _finished(self, work: Work) -> Frames:
        scene = work.call.inputs.get(BACKGROUND)
        photo = work.frames if self.signature.draws else work.photo
        return finished(work.frames, photo, work.call.options, self.limits, scene)
