"""Detectors, segmenters and depth models whose outputs their own library's processor reads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..core.model import Call, Control, Signature, Values
from ..core.settings import Settings
from ..core.tensors import Array, Tensors
from ..errors import ModelError
from ..images.frames import Frames
from ..images.picture import Picture
from ..images.resample import size_within
from ..loading.source import Source
from ..tuning.benchmark import time_backends
from ..tuning.pretrained import PretrainedBackend
from .boxes import Detections
from .dense import DenseNetwork
from .labels import labels_of
from .objects import OBJECTS, objects_in
from .tensors import PhotoReader

_LEAST_OBJECT_SCORE, _LEAST_SEGMENT_SCORE = 0.5, 0.9
"""The defaults of transformers' pipelines."""
_SEGMENTS_SIDE = 2048
"""The processor enlarges each segment's mask as floats, so a larger map is enlarged here."""
_UNLABELLED = "unlabelled"


def labels_for(backend: PretrainedBackend, settings: Settings) -> tuple[str, ...]:
    own = backend.network.labels
    if len(labels := labels_of(backend, settings) or own) != len(own):
        raise ModelError(
            f"There are {len(labels):,} labels, but the model has {len(own):,} classes. "
            "Give one for each, or leave `labels` out."
        )
    return labels


class PretrainedDetector(PhotoReader):
    backend: PretrainedBackend

    def __init__(self, backend: PretrainedBackend, source: Source, settings: Settings) -> None:
        super().__init__(backend, source, settings)
        self._labels = labels_for(backend, settings)
        outputs = (*self.signature.outputs, replace(OBJECTS, labels=self._labels))
        self.signature = Signature(self.signature.inputs, outputs, task="objects")

    def _after(self, call: Call, outputs: Tensors, control: Control) -> Values:
        if not isinstance(photo := next(iter(call.inputs.values())), Picture):
            return outputs
        network, least = self.backend.network, self.settings.min_score
        (found,) = network.processor.post_process_object_detection(
            network.as_output({name: torch.tensor(array) for name, array in outputs.items()}),
            _LEAST_OBJECT_SCORE if least is None else least,
            torch.ones(1, 2),
        )
        columns = (found[name].numpy() for name in ("boxes", "scores", "labels"))
        return objects_in(photo, Detections(*columns), self._labels)


class PretrainedMap(DenseNetwork):
    """Gives depth, scores for classes or, from a model of masks, each pixel's class."""

    def __init__(self, backend: PretrainedBackend, settings: Settings) -> None:
        self._backend, self._settings = backend, settings
        self._network, self.label, self.threads = backend.network, backend.label, backend.threads
        self._of_masks: Any = next(
            (
                read
                for kind in ("panoptic", "instance")
                if (
                    read := getattr(self._network.processor, f"post_process_{kind}_segmentation", 0)
                )
            ),
            None,
        )

    @property
    def labels(self) -> tuple[str, ...]:
        return labels_for(self._backend, self._settings) + (_UNLABELLED,) * bool(self._of_masks)

    def __call__(self, photo: Frames, control: Control) -> Array:
        network, size = self._network, (photo.height, photo.width)
        with control.abortable(self._backend.abort):
            output = network.as_output(self._backend.compute(network.features(photo.picture())))
            if network.task == "depth":
                (found,) = network.processor.post_process_depth_estimation(output, [size])
                return found["predicted_depth"].reshape(size).numpy()
            return self._segments(output, size) if self._of_masks else output.logits[0].numpy()

    def use_threads(self, threads: int) -> None:
        self._backend.use_threads(threads)
        self.threads = threads

    def describe(self) -> dict[str, Any]:
        backend = self._backend
        facts = {"architecture": self._network.name, "warnings": backend.warnings}
        return facts | {"runtime": backend.name, "device": backend.device}

    def benchmark(self) -> dict[str, Any]:
        return time_backends(self._backend, self._settings)

    def _segments(self, output: Any, size: tuple[int, int]) -> Array:
        least = self._settings.min_score
        (found,) = self._of_masks(
            output,
            threshold=_LEAST_SEGMENT_SCORE if least is None else least,
            overlap_mask_area_threshold=0.5,
            target_sizes=[size_within(*size, _SEGMENTS_SIDE)],
        )
        segments = found["segmentation"].numpy()
        classes = np.full(segments.shape, len(self._network.labels), np.uint16)
        for each in found["segments_info"]:
            classes[segments == each["id"]] = each["label_id"]
        return classes
