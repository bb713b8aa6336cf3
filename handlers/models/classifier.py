"""Turns a model's scores into labels."""

from __future__ import annotations

import re

import numpy as np

from ..core.tensors import Array, Tensors, bytes_array
from ..errors import InferenceError, ModelError
from ..samples import COFFEE
from .photo_input import PhotoInput
from .scaling import Scaling, by_dimming

_COFFEE = re.compile(r"(n\d{8}\W+)?(espresso|cup|coffee|coffee[ _](mug|cup))", re.IGNORECASE)
"""The labels that are right for the sample photo of a cup of coffee."""
_RECOGNISED = 0.5
_ENOUGH_CLASSES = 20
"""Among fewer, the right one may win by luck."""


class Ranking:
    """Names the best classes of the one output that has a score for each."""

    def __init__(self, output: str, labels: tuple[str, ...], top_k: int, logits: bool) -> None:
        self.output, self.labels, self._top_k, self._logits = output, labels, top_k, logits

    @classmethod
    def of(cls, sample: Tensors, labels: tuple[str, ...], top_k: int) -> Ranking:
        """From the outputs for one made-up input. Raises if `labels` fits none of them."""
        widths = {
            name: array[0].size
            for name, array in sample.items()
            if array.dtype.kind == "f" and array.ndim > 1 and array[0].size in array.shape[1:]
        }
        for name, width in widths.items():
            # ImageNet's list is published with and without this first line.
            fitting = (
                labels[1:] if labels[0].lower() == "background" and len(labels) > width else labels
            )
            if len(fitting) == width:
                return cls(name, fitting, top_k, _are_logits(sample[name]))
        counts = " or ".join(f"{width:,}" for width in widths.values())
        raise ModelError(
            f"There are {len(labels):,} labels, but the model "
            f"{f'scores {counts} classes' if counts else 'gives no row of scores'}. "
            "Give one label for each, in the order of training."
        )

    def scaling_by_trial(self, photo: PhotoInput) -> Scaling | None:
        """Only a model that has a name for the sample photo can show that it recognises it."""
        right = [index for index, label in enumerate(self.labels) if _COFFEE.fullmatch(label)]
        coffee = photo.sample(COFFEE)

        def recognition(scaling: Scaling, light: float) -> float:
            try:
                scores = self._scores(photo.backend(photo.feeds(coffee * light, scaling)))
            except InferenceError:  # a wrong scaling may overflow
                return 0
            return float(scores[0, right].sum())

        is_telling = right and len(self.labels) >= _ENOUGH_CLASSES
        return by_dimming(photo.possible(), recognition, _RECOGNISED) if is_telling else None

    def _scores(self, outputs: Tensors) -> Array:
        scores = outputs[self.output].reshape(-1, len(self.labels)).astype(np.float32)
        if not np.isfinite(scores).all():
            raise InferenceError("The model's scores are NaN or infinite. Check `range`.")
        if self._logits or _are_logits(scores):
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        return scores

    def __call__(self, outputs: Tensors) -> Tensors:
        """`label`, `index` and `score`, each N×k, best first."""
        scores = self._scores(outputs)
        best = np.argsort(-scores, 1, kind="stable")[:, : self._top_k]
        return {
            "label": bytes_array((self.labels[index] for index in best.flat), best.shape),
            "index": best,
            "score": np.take_along_axis(scores, best, 1),
        }


def _are_logits(scores: Array) -> bool:
    return bool(scores.min() < 0 or scores.max() > 1.001)
