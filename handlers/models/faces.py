"""`region=faces`: runs another model on each aligned face, and blends the results into the photo.

A place in a picture is the complex number x + iy, so a similarity transform is z → a·z + b.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..core.limits import Limits
from ..core.model import Call, Control, Field, Kind, Options, Signature, Values
from ..core.parameters import Parameter
from ..core.steps import Steps
from ..core.tensors import Array
from ..core.traits import Traits
from ..errors import BadRequest, ModelError
from ..images import resample
from ..images.decode.raster import row_blocks
from ..images.picture import Picture, Pixels
from .face_detector import FaceDetector
from .pictures import PictureModel
from .yunet import Face

SIDE = 512
MOST_FACES = 64
_TEMPLATE = np.array(
    [192.98 + 239.95j, 318.90 + 240.19j, 256.63 + 314.02j, 201.26 + 371.41j, 313.09 + 371.15j]
)
"""Where FFHQ's aligned 512×512 crops have the five points."""
_CENTRE, _RADII, _FEATHER = 256 + 262j, (225, 245), 0.22
"""The oval of a crop that is blended back, and the share of its radius over which it fades."""
_ALIASES_ABOVE = 1.25
_AVATAR = Field("avatar", Kind.PARAMETER, required=False, parameter=Parameter("boolean", False))


@dataclass(frozen=True)
class Alignment:
    """Maps a place in the aligned crop to its place in the photo."""

    step: complex
    origin: complex

    @classmethod
    def of(cls, points: Array) -> Alignment:
        """The inverse of the least-squares fit of the points to the template."""
        ours, theirs = points - points.mean(), _TEMPLATE - _TEMPLATE.mean()
        step = np.vdot(ours, ours) / np.vdot(ours, theirs)
        return cls(complex(step), complex(points.mean() - step * _TEMPLATE.mean()))

    def bounds(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and columns of a photo that the crop touches."""
        corners = self.origin + self.step * SIDE * np.array([0, 1, 1j, 1 + 1j])
        rows, columns = (
            slice(int(np.clip(v.min() - 2, 0, most - 1)), int(np.clip(v.max() + 3, 1, most)))
            for v, most in ((corners.imag, height), (corners.real, width))
        )
        return rows, columns


class Faces(PictureModel):
    def __init__(self, inner: PictureModel) -> None:
        super().__init__(inner.source, inner.settings)
        further = inner.signature.further
        if unfit := [name for name, f in further.items() if f.is_aligned or name == _AVATAR.name]:
            raise ModelError(
                f"region=faces cannot pass {unfit[0]!r} on to the model, which would get only "
                "the faces. Leave `region` out."
            )
        if not inner.source.face_detector:
            raise ModelError(
                "region=faces needs a face detector, and there is none here. Build the archive "
                "with `pixserve build --set region=faces`, or give a file as `face_detector`."
            )
        self.inner, self.threads = inner, inner.threads
        self._detect = FaceDetector(inner.source.face_detector, self.threads)
        self.limits = Limits(self.settings, Traits("0..1"))
        photo = Field(inner.signature.inputs[0].name, Kind.PICTURE)
        self.signature = Signature((photo, *further.values(), _AVATAR), (photo,))

    def attach(self, handler: Any) -> None:
        self.inner.attach(handler)

    def share_machine(self, workers: int) -> None:
        self.inner.share_machine(workers)
        self.threads = self.inner.threads
        self._detect.backend.use_threads(self.threads)

    def benchmark(self, side: int) -> dict[str, Any]:
        return self.inner.benchmark(side)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe() | {"region": "faces"}

    def _make(self, call: Call, picture: Picture, control: Control) -> Steps[Picture]:
        with control.computing():
            faces = self._detect(picture)
        notes = _notes_on(faces)
        if call.inputs.get(_AVATAR.name):
            if not faces:
                raise BadRequest(
                    "The photo shows no face to make an avatar of. Send one that does."
                )
            crop = replace(
                aligned(picture, Alignment.of(faces[0].points)), metadata=picture.metadata
            )
            avatar = yield from self._on_face(call, crop, call.options, control)
            return avatar.noting({**picture.notes, **notes})
        rgb = picture.rgb.copy() if faces else picture.rgb
        faces = faces[:MOST_FACES][::-1]  # a larger face is nearer, and so lies on top
        for index, face in enumerate(faces):
            alignment = Alignment.of(face.points)
            part = control.part(index / len(faces), (index + 1) / len(faces))
            result = yield from self._on_face(call, aligned(picture, alignment), Options(), part)
            blend(result.with_depth(rgb.dtype), rgb, alignment)
            notes = {**result.notes, **notes}
        return Picture(rgb, picture.alpha, {**picture.notes, **notes})

    def _on_face(
        self, call: Call, crop: Picture, options: Options, control: Control
    ) -> Steps[Picture]:
        inputs = {name: value for name, value in call.inputs.items() if name != _AVATAR.name}
        inputs[self.signature.inputs[0].name] = crop
        (result,) = (yield from self.inner.outputs_of(Call(inputs, options), control)).values()
        return result

    def _after(self, call: Call, result: Picture, control: Control) -> Values:
        if call.inputs.get(_AVATAR.name):  # the options have been applied to the crop
            return {self.signature.outputs[0].name: result}
        return super()._after(call, result, control)


def aligned(picture: Picture, alignment: Alignment) -> Picture:
    """The crop. Where it reaches past the photo's edge, the photo is mirrored."""
    rows, columns = alignment.bounds(picture.height, picture.width)
    sampler = _Sampler(picture.rgb[rows, columns], abs(alignment.step))
    origin = alignment.origin - complex(columns.start, rows.start)
    levels = sampler(origin + alignment.step * _places(slice(0, SIDE), slice(0, SIDE)))
    return Picture(_rounded(levels, picture.rgb))


def blend(crop: Picture, rgb: Pixels, alignment: Alignment) -> None:
    """Lays the oval of a crop, which may have been enlarged, over `rgb` in place."""
    rows, columns = alignment.bounds(*rgb.shape[:2])
    zoom, peak = complex(crop.width / SIDE, crop.height / SIDE), np.iinfo(rgb.dtype).max
    sampler = _Sampler(crop.to_array(), zoom.real / abs(alignment.step))
    for block in row_blocks(rows.stop - rows.start, columns.stop - columns.start):
        part = slice(rows.start + block.start, rows.start + block.stop)
        places = (_places(part, columns) - alignment.origin) / alignment.step
        x, y = places.real, places.imag
        radius = torch.hypot((x - _CENTRE.real) / _RADII[0], (y - _CENTRE.imag) / _RADII[1])
        share = ((1 - radius) / _FEATHER).clamp_(0, 1)
        if not share.any():
            continue
        new = sampler(torch.complex((x + 0.5) * zoom.real - 0.5, (y + 0.5) * zoom.imag - 0.5))
        share = (share * share * (3 - 2 * share))[..., None]
        if crop.alpha is not None:
            share *= (new[..., 3:] / peak).clamp_(0, 1)
        old = torch.from_numpy(rgb[part, columns].astype(np.float32))
        rgb[part, columns] = _rounded(old.lerp_(new[..., :3], share), rgb)


class _Sampler:
    """Reads a picture between its pixels. `step` is how far apart the places will be."""

    def __init__(self, pixels: Pixels, step: float) -> None:
        self._height, self._width = pixels.shape[:2]
        if step > _ALIASES_ABOVE:
            size = (max(1, round(side / step)) for side in pixels.shape[:2])
            alpha = pixels[..., 3] if pixels.shape[2] == 4 else None
            pixels = resample.resize(Picture(pixels[..., :3], alpha), *size).to_array()  # type: ignore[arg-type]
        self._planes = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]

    def __call__(self, places: Tensor) -> Tensor:
        """H×W places give H×W×C levels."""
        grid = (2 * torch.view_as_real(places) + 1) / torch.tensor([self._width, self._height]) - 1
        found = functional.grid_sample(self._planes, grid[None], "bilinear", "reflection", False)
        return found[0].permute(1, 2, 0)


def _places(rows: slice, columns: slice) -> Tensor:
    return (
        torch.arange(columns.start, columns.stop)
        + 1j * torch.arange(rows.start, rows.stop)[:, None]
    )


def _rounded(levels: Tensor, like: Pixels) -> Pixels:
    return levels.round().clamp_(0, np.iinfo(like.dtype).max).numpy().astype(like.dtype, order="C")


def _notes_on(faces: list[Face]) -> dict[str, str]:
    if len(faces) > MOST_FACES:
        notes = {"Faces": f"the largest {MOST_FACES} of {len(faces)}"}
    else:
        notes = {"Faces": str(len(faces))}
    points = [" ".join(f"{z.real:.1f},{z.imag:.1f}" for z in face.points) for face in faces[:10]]
    return notes | ({"Face-Points": "; ".join(points)} if faces else {})
