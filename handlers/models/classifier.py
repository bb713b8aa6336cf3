"""A photo into a model's input, and its scores into labels."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ..core.settings import Settings
from ..core.tensors import Array, Tensors, bytes_array
from ..core.traits import RANGES
from ..errors import InferenceError, ModelError
from ..images import resample
from ..images.layout import LUMA, ImageSpec
from ..images.picture import Picture

_USUAL_SIZE = (224, 224)


def photo_tensor(picture: Picture, image: ImageSpec, settings: Settings) -> Array:
    """The whole photo, stretched to the model's size, on white where it is transparent."""
    height, width = image.size or settings.input_height_and_width or _USUAL_SIZE
    photo = resample.resize(picture, height, width, Image.Resampling.BILINEAR)
    peak = np.float32(np.iinfo(photo.rgb.dtype).max)
    values = photo.rgb / peak
    if photo.alpha is not None:
        values = 1 - (1 - values) * (photo.alpha[..., None] / peak)
    values = values if image.channels == 3 else values @ LUMA[:, None]
    low, high = RANGES[settings.range or "0..1"]
    if image.spec.dtype.kind in "iu" and not settings.says_how_to_scale:
        # A model of integers is made for a photo's own 256 levels.
        low, high = (
            image.spec.real_range
            if image.spec.dtype.itemsize == 1
            else RANGES[image.range or "0..1"]
        )
    values = (values * (high - low) + low - (settings.mean or 0)) / np.asarray(settings.std or 1)
    return image.tensor(values.transpose(2, 0, 1))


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

    def __call__(self, outputs: Tensors) -> Tensors:
        """`label`, `index` and `score`, each N×k, best first."""
        scores = outputs[self.output].reshape(-1, len(self.labels)).astype(np.float32)
        if not np.isfinite(scores).all():
            raise InferenceError("The model's scores are NaN or infinite. Check `range`.")
        if self._logits or _are_logits(scores):
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        best = np.argsort(-scores, 1, kind="stable")[:, : self._top_k]
        return {
            "label": bytes_array((self.labels[index] for index in best.flat), best.shape),
            "index": best,
            "score": np.take_along_axis(scores, best, 1),
        }


def _are_logits(scores: Array) -> bool:
    return bool(scores.min() < 0 or scores.max() > 1.001)
