"""YuNet (Wu et al., 2023), which finds roughly upright faces and five points on each.

A place in a picture is the complex number x + iy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..backends.choice import open_backend
from ..backends.formats import weights_format
from ..core.settings import Settings
from ..core.tensors import Array
from ..errors import ModelError
from ..images.layout import ImageSpec
from ..images.picture import Pixels

_STRIDES = (8, 16, 32)
_LEAST_SCORE = 0.1
_MOST_CANDIDATES = 5000


@dataclass(frozen=True)
class Face:
    score: float
    centre: complex
    extent: complex
    """The width and the height of its box."""
    points: Array
    """The eyes, the nose and the corners of the mouth, each from the left when it is upright."""

    @property
    def area(self) -> float:
        return self.extent.real * self.extent.imag

    @property
    def tilt(self) -> float:
        """Clockwise, in radians."""
        left, right, _, low_left, low_right = self.points
        across, down = right - left + low_right - low_left, low_left + low_right - left - right
        return float(np.angle(across - 1j * down))

    def moved(self, place: Callable[[Array], Array], zoom: float = 1) -> Face:
        places = place(np.array([self.centre, *self.points]))
        return replace(
            self, centre=complex(places[0]), extent=self.extent * zoom, points=places[1:]
        )

    def shared_with(self, other: Face) -> float:
        """The area that lies in both boxes."""
        apart, reach = self.centre - other.centre, (self.extent + other.extent) / 2
        width = min(reach.real - abs(apart.real), self.extent.real, other.extent.real)
        height = min(reach.imag - abs(apart.imag), self.extent.imag, other.extent.imag)
        return max(width, 0) * max(height, 0)


class YuNet:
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
        self._image, self.fixed_size = image, image.size

    def __call__(self, rgb: Pixels) -> list[Face]:
        """All that may be a face in an 8-bit picture, the best first. A face comes many times."""
        (height, width), step = rgb.shape[:2], _STRIDES[-1]
        size = self.fixed_size or [-(-n // step) * step for n in (height, width)]
        bgr = np.zeros((3, *size), np.float32)
        bgr[:, :height, :width] = rgb.transpose(2, 0, 1)[::-1]
        outputs = self.backend({self._image.spec.name: self._image.tensor(bgr)})
        found: list[Face] = []
        for stride in _STRIDES:
            cls, obj, box, points = (
                outputs[f"{p}_{stride}"][0] for p in ("cls", "obj", "bbox", "kps")
            )
            scores = np.sqrt(cls.clip(0, 1) * obj.clip(0, 1))[:, 0]
            best = np.flatnonzero(scores >= _LEAST_SCORE)
            best = best[np.argsort(-scores[best])[:_MOST_CANDIDATES]]
            rows, columns = np.divmod(best, size[1] // stride)
            offsets = np.hstack([box[best, :2], points[best]]).reshape(-1, 6, 2) @ [1, 1j]
            places = ((columns + 1j * rows)[:, None] + offsets) * stride
            extents = np.exp(box[best, 2:]) @ [stride, 1j * stride]
            found += map(
                Face, scores[best].tolist(), places[:, 0].tolist(), extents.tolist(), places[:, 1:]
            )
        return sorted(found, key=lambda face: -face.score)

    def in_the_middle_of(self, crops: Sequence[Pixels]) -> list[Face | None]:
        """The best face at the centre of each square crop, with places counted from that centre."""
        side = len(crops[0])
        rows, columns = (n // side for n in self.fixed_size or (side, side * len(crops)))
        found: list[Face | None] = []
        for first in range(0, len(crops), rows * columns):
            # Side by side, since a run on a sheet of them costs less than one on each.
            sheet, centres = np.zeros((rows * side, columns * side, 3), np.uint8), []
            for index, crop in enumerate(crops[first : first + rows * columns]):
                top, left = (n * side for n in divmod(index, columns))
                sheet[top : top + side, left : left + side] = crop
                centres.append(complex(left, top) + (side - 1) * (0.5 + 0.5j))
            faces = self(sheet)
            for centre in centres:
                face = next((each for each in faces if abs(each.centre - centre) < side / 5), None)
                found.append(face and face.moved(np.poly1d([1, -centre])))
        return found
