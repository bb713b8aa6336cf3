"""`task=objects`: labelled boxes, in the pixels of the upright photo."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Values
from ..core.settings import Settings
from ..core.tensors import Array, Tensors, bytes_array
from ..errors import InferenceError, ModelError
from ..images.picture import Picture
from ..loading.source import Source
from .boxes import Detections, Letterbox, decoder_for
from .labels import labels_of
from .tensors import PhotoReader

OBJECTS = Field("objects", Kind.OBJECTS)


def objects_in(photo: Picture, found: Detections, labels: Sequence[str]) -> Values:
    """A detector's outputs for one photo. The boxes are in shares of its width and height."""
    if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
        raise InferenceError("The model's boxes or scores are NaN or infinite. Check `range`.")
    height, width = photo.full_size or (photo.height, photo.width)
    boxes = found.boxes.astype(float).clip(0, 1) * [width, height, width, height]
    objects = [
        {
            "label": labels[index] if 0 <= index < len(labels) else str(index),
            "score": float(found.scores[row]),
            "box": boxes[row].round(2).tolist(),
        }
        for row in np.argsort(-found.scores, kind="stable")
        for index in [int(found.classes[row])]
    ]
    # As text, since photos with different numbers of objects may share a tensor.
    return {OBJECTS.name: bytes_array([json.dumps(objects)])}


class Detector(PhotoReader):
    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        if not (decoder := decoder_for(backend)):
            raise ModelError(
                f"{backend.path.name} gives {' and '.join(map(str, backend.outputs))}, and does "
                "not say how those stand for boxes. pixserve reads Ultralytics' exports, TFLite "
                "files with metadata, and torchvision's `boxes`, `labels` and `scores`. For any "
                "other, set `task=tensors`, or decode them in a `--script`."
            )
        usual = {k: v for k, v in decoder.settings.items() if getattr(settings, k) is None}
        super().__init__(backend, source, replace(settings, **usual))
        self._decode, self._labels = decoder, labels_of(backend, settings) or decoder.labels
        if decoder.labels and len(self._labels) != len(decoder.labels):
            raise ModelError(
                f"There are {len(self._labels):,} labels, but the model has "
                f"{len(decoder.labels):,} classes. Give one for each, or leave `labels` out."
            )
        outputs = (*self.signature.outputs, replace(OBJECTS, labels=self._labels))
        self.signature = replace(self.signature, outputs=outputs, task="objects")

    def _values(self, photo: Picture) -> Array:
        return self._frame(photo).values(photo, super()._values)

    def _after(self, call: Call, outputs: Tensors, control: Control) -> Values:
        if not isinstance(photo := next(iter(call.inputs.values())), Picture):
            return outputs
        frame, least = self._frame(photo), self.settings.min_score
        found = self._decode(self._of_photo(outputs), frame.size, 0.5 if least is None else least)
        return objects_in(photo, found._replace(boxes=frame.shares(found.boxes)), self._labels)

    def _frame(self, photo: Picture) -> Letterbox:
        assert self._photo
        return Letterbox.of(photo, self._photo.size, self._decode.border)
