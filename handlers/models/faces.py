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
from ..core.model import Call, Control, Field, Kind, Options, Signature
from ..core.parameters import Parameter
from ..core.steps import Steps
from ..core.stream import Reach
from ..core.tensors import Array
from ..core.traits import Traits
from ..errors import BadRequest, ModelError, TooLarge
from ..images.frames import Frames, blocks, empty, joined, peak_of
from ..images.resizing import resize
from .face_detector import FaceDetector
from .pictures import PictureModel, Work
from .yunet import Face

SIDE = 512
_FACES_ALWAYS_ADMITTED = 64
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
        why = inner.signature.why_no_clips
        if inner.signature.stages != (Reach(),):
            why = (
                "region=faces runs each face on its own, so this model would not see the frames "
                "round it. To run a clip, leave `region` out."
            )
        self.signature = Signature((photo, *further.values(), _AVATAR), (photo,), why_no_clips=why)

    def attach(self, handler: Any) -> None:
        self.inner.attach(handler)

    def share_machine(self, workers: int) -> None:
        self.inner.share_machine(workers)
        self.threads = self.inner.threads
        self._detect.backend.use_threads(self.threads)

    def benchmark(self, side: int) -> dict[str, Any]:
        return self.inner.benchmark(side)

    def explain(self, side: int) -> dict[str, Any]:
        return self.inner.explain(side)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe() | {"region": "faces"}

    def device_for(self, photo: Frames) -> torch.device | None:
        return self.inner.device_for(photo)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        given = self._photo_of(call)  # the detector runs on the host
        with control.computing():
            faces = self._detect(given.picture() if isinstance(given, Frames) else given)
        notes = _notes_on(faces)
        if call.inputs.get(_AVATAR.name):
            if not faces:
                raise BadRequest(
                    "The photo shows no face to make an avatar of. Send one that does."
                )
            crop = replace(aligned(photo, Alignment.of(faces[0].points)), metadata=photo.metadata)
            avatar = yield from self._on_face(call, crop, call.options, control)
            return avatar.noting({**photo.notes, **notes})
        if len(faces) > _FACES_ALWAYS_ADMITTED and len(faces) * SIDE**2 > self.settings.max_pixels:
            raise TooLarge(
                f"The photo shows {len(faces):,} faces, and each takes a crop of {SIDE}x{SIDE}. "
                f"Send it in parts, or raise the setting `max_pixels` to {len(faces) * SIDE**2:,}."
            )
        rgb = photo.rgb
        rgb = empty(rgb.shape, rgb.dtype, rgb.device).copy_(rgb) if faces else rgb
        faces = faces[::-1]  # a larger face is nearer, and so lies on top
        for index, face in enumerate(faces):
            alignment = Alignment.of(face.points)
            part = control.part(index / len(faces), (index + 1) / len(faces))
            result = yield from self._on_face(call, aligned(photo, alignment), Options(), part)
            blend(result.to(rgb.device).with_depth(rgb.dtype), rgb, alignment)
            notes = {**result.notes, **notes}
        return Frames(rgb, photo.alpha, {**photo.notes, **notes})

    def _on_face(
        self, call: Call, crop: Frames, options: Options, control: Control
    ) -> Steps[Frames]:
        inputs = {name: value for name, value in call.inputs.items() if name != _AVATAR.name}
        inputs[self.signature.inputs[0].name] = crop
        (result,) = (yield from self.inner.outputs_of(Call(inputs, options), control)).values()
        return result

    def _finished(self, work: Work) -> Frames:
        is_avatar = work.call.inputs.get(_AVATAR.name)  # then the options were applied to the crop
        return work.frames if is_avatar else super()._finished(work)


def aligned(photo: Frames, alignment: Alignment) -> Frames:
    """The crop. Where it reaches past the photo's edge, the photo is mirrored."""
    rows, columns = alignment.bounds(photo.height, photo.width)
    sampler = _Sampler(Frames(photo.rgb[:, rows, columns]), abs(alignment.step))
    origin = alignment.origin - complex(columns.start, rows.start)
    places = origin + alignment.step * _places(slice(0, SIDE), slice(0, SIDE), photo.device)
    levels = sampler(places).round_().clamp_(0, photo.peak)
    return Frames(levels.to(photo.rgb.dtype, memory_format=torch.contiguous_format))


def blend(crop: Frames, rgb: Tensor, alignment: Alignment) -> None:
    """Lays the oval of a crop, which may have been enlarged, over `rgb` in place."""
    rows, columns = alignment.bounds(*rgb.shape[1:3])
    zoom, peak = complex(crop.width / SIDE, crop.height / SIDE), peak_of(rgb)
    sampler = _Sampler(crop, zoom.real / abs(alignment.step))
    for block in blocks(rgb[:, rows, columns]):
        part = slice(rows.start + block.start, rows.start + block.stop)
        places = (_places(part, columns, rgb.device) - alignment.origin) / alignment.step
        x, y = places.real, places.imag
        radius = torch.hypot((x - _CENTRE.real) / _RADII[0], (y - _CENTRE.imag) / _RADII[1])
        share = ((1 - radius) / _FEATHER).clamp_(0, 1)
        if not share.any():
            continue
        new = sampler(torch.complex((x + 0.5) * zoom.real - 0.5, (y + 0.5) * zoom.imag - 0.5))
        share = (share * share * (3 - 2 * share))[..., None]
        if crop.alpha is not None:
            share *= (new[0, ..., 3:] / peak).clamp_(0, 1)
        old = rgb[:, part, columns]
        old.copy_(old.float().lerp_(new[..., :3], share).round_().clamp_(0, peak))


class _Sampler:
    """Reads a picture between its pixels. `step` is how far apart the places will be."""

    def __init__(self, frames: Frames, step: float) -> None:
        self._size = torch.tensor([frames.width, frames.height], device=frames.device)
        if step > _ALIASES_ABOVE:
            height, width = (max(1, round(side / step)) for side in (frames.height, frames.width))
            frames = resize(frames, height, width)
        levels = frames.rgb if frames.alpha is None else joined(frames.rgb, frames.alpha)
        self._planes = levels.float().permute(0, 3, 1, 2)

    def __call__(self, places: Tensor) -> Tensor:
        """H×W places give 1×H×W×C levels."""
        grid = (2 * torch.view_as_real(places) + 1) / self._size - 1
        found = functional.grid_sample(self._planes, grid[None], "bilinear", "reflection", False)
        return found.permute(0, 2, 3, 1)


def _places(rows: slice, columns: slice, device: torch.device) -> Tensor:
    down, across = (torch.arange(span.start, span.stop, device=device) for span in (rows, columns))
    return across + 1j * down[:, None]


def _notes_on(faces: list[Face]) -> dict[str, str]:
    notes = {"Faces": str(len(faces))}
    points = [" ".join(f"{z.real:.1f},{z.imag:.1f}" for z in face.points) for face in faces[:10]]
    return notes | ({"Face-Points": "; ".join(points)} if faces else {})
