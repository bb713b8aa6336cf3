"""Finds faces, and five points on each, with YuNet (Wu et al., 2023)."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..backends.choice import open_backend
from ..backends.formats import weights_format
from ..core.settings import Settings
from ..core.tensors import Array
from ..errors import ModelError
from ..images import resample
from ..images.layout import ImageSpec
from ..images.picture import Picture

_STRIDES = (8, 16, 32)
_LEAST_SCORE = 0.7
_SIDES = (1600, 400)
"""The photo is searched at these longest sides, since YuNet knows faces of 10 to 300 pixels."""
_LARGEST_FACE = 320
_SAME_FACE = 0.4
"""Two boxes show one face if this share of the smaller lies in the larger."""
_MOST_CANDIDATES = 5000


@dataclass(frozen=True)
class Face:
    score: float
    box: Array
    """Left, top, right and bottom."""
    points: Array
    """x + iy of the eyes, the nose and the corners of the mouth, each from the viewer's left."""

    @property
    def area(self) -> float:
        return float(np.prod(self.box[2:] - self.box[:2]))


class FaceDetector:
    def __init__(self, path: Path, threads: int) -> None:
        kind = weights_format(path)
        refusal = ModelError(
            f"{path.name} is not YuNet in ONNX. Give such a file, or `--set face_detector=yunet`."
        )
        if kind != "onnx":
            raise refusal
        self.backend = open_backend(path, kind, Settings(device="cpu"), threads)
        due = {f"{part}_{stride}" for part in ("cls", "obj", "bbox", "kps") for stride in _STRIDES}
        image = ImageSpec.of(self.backend.inputs[0])
        if not image or due - {spec.name for spec in self.backend.outputs}:
            raise refusal
        self._image = image

    def __call__(self, picture: Picture) -> list[Face]:
        """The largest comes first."""
        longer, fixed = max(picture.height, picture.width), self._image.size
        sides = [min(fixed)] if fixed else sorted({min(side, longer) for side in _SIDES})[::-1]
        faces: list[Face] = []
        small = Picture(picture.rgb)
        for side in sides:
            size = (max(1, round(n * side / longer)) for n in (picture.height, picture.width))
            if side < longer:
                small = resample.resize(small, *size, Image.Resampling.BOX)  # type: ignore[call-arg,arg-type]
            largest = np.inf if side == sides[-1] else _LARGEST_FACE
            for face in self._candidates(small, picture, largest):
                if not any(_overlap(face, other) for other in faces):
                    faces.append(face)
        return sorted(faces, key=lambda face: -face.area)

    def _candidates(self, small: Picture, picture: Picture, largest: float) -> list[Face]:
        """The best comes first."""
        step = _STRIDES[-1]
        size = self._image.size or [-(-n // step) * step for n in (small.height, small.width)]
        bgr = np.zeros((3, *size), np.float32)
        levels = small.with_depth(np.dtype(np.uint8)).rgb
        bgr[:, : small.height, : small.width] = levels.transpose(2, 0, 1)[::-1]
        outputs = self.backend({self._image.spec.name: self._image.tensor(bgr)})
        zoom = np.array([picture.width / small.width, picture.height / small.height])
        found = []
        for stride in _STRIDES:
            cls, obj, box, points = (
                outputs[f"{p}_{stride}"][0] for p in ("cls", "obj", "bbox", "kps")
            )
            scores = np.sqrt(cls.clip(0, 1) * obj.clip(0, 1))[:, 0]
            for index in np.flatnonzero(scores >= _LEAST_SCORE)[:_MOST_CANDIDATES]:
                cell = np.array(divmod(index, size[1] // stride))[::-1]
                centre, sides = (cell + box[index, :2]) * stride, np.exp(box[index, 2:]) * stride
                if sides.max() <= largest:
                    places = [centre - sides / 2, centre + sides / 2]
                    places += list((cell + points[index].reshape(5, 2)) * stride)
                    full = (np.array(places) + 0.5) * zoom - 0.5
                    found.append(Face(float(scores[index]), full[:2].ravel(), full[2:] @ [1, 1j]))
        return sorted(found, key=lambda face: -face.score)


def _overlap(first: Face, second: Face) -> bool:
    shared = np.minimum(first.box[2:], second.box[2:]) - np.maximum(first.box[:2], second.box[:2])
    return bool(shared.clip(0).prod() > _SAME_FACE * min(first.area, second.area))
