"""Finds the faces in a photo, at any angle.

YuNet often sees a turned face, even with a high score, but then puts its points where an upright
one would have them. So what it sees in the photo is only a *lead*. Small crops of each lead, turned
all the way round, show whether it is a face and which way is up.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..core.tensors import Array
from ..images import resample
from ..images.picture import Picture
from .yunet import Face, YuNet

_SIDES = (1600, 400)
"""The photo is searched at these longest sides, since YuNet knows faces of 10 to 300 pixels."""
_SMALLEST_FACE, _LARGEST_FACE = 12, 320
_CLEAR = 0.7
"""A lead with this score in the upright photo is trusted."""
_REFUTED, _CONFIRMED = 0.6, 0.8
"""The scores that a trusted lead, and any other, must reach in its crops."""
_MOST_CLEAR, _MOST_FAINT = 100, 4
"""How many leads of each kind are examined in one search."""
_SAME_FACE = 0.4
"""Two boxes show one face if this share of the smaller lies in the larger."""
_RING = np.radians(np.arange(0, 360, 30))
_SMALL_CROP, _LARGE_CROP = 64, 128
_FAN = [(math.radians(turn), share) for turn, share in [(-8, 0.5), (0, 0.6), (8, 0.55)]]
"""The crops whose points are averaged: each one's turn, and the share of it that the face fills."""
_SETTLED, _UPRIGHT = math.radians(4), math.radians(45)
_MOST_ROUNDS = 4
_BYTES = np.dtype(np.uint8)


class FaceDetector:
    def __init__(self, path: Path, threads: int) -> None:
        self._network = YuNet(path, threads)
        self.backend = self._network.backend

    def __call__(self, picture: Picture) -> list[Face]:
        """The largest comes first."""
        search = _Search(self._network, picture)
        *finer, coarsest = search.copies
        upright = [lead for copy in search.copies for lead in search.leads(copy, 0)]
        search.follow([lead for lead in upright if lead.score >= _CLEAR], trusts=True)
        turned = [lead for turns in (1, 2, 3) for lead in search.leads(coarsest, turns)]
        search.follow(sorted(upright + turned, key=lambda lead: -lead.score))
        # Small turned faces cost three more runs at full size, which an upright photo is spared.
        if not search.faces or any(abs(face.tilt) > _UPRIGHT for face in search.faces):
            turned = [lead for copy in finer for n in (1, 2, 3) for lead in search.leads(copy, n)]
            search.follow(sorted(turned, key=lambda lead: -lead.score))
        return sorted(search.faces, key=lambda face: -face.area)


class _Search:
    def __init__(self, network: YuNet, picture: Picture) -> None:
        self._network, self._photo = network, Picture(picture.rgb)
        self.faces: list[Face] = []
        self._refuted: list[Face] = []
        longer, fixed = max(picture.height, picture.width), network.fixed_size
        sides = [min(fixed)] if fixed else sorted({min(side, longer) for side in _SIDES})[::-1]
        self.copies, small = list[Picture](), self._photo
        for side in sides:
            size = (max(1, round(n * side / longer)) for n in (picture.height, picture.width))
            if side < longer:
                small = resample.resize(small, *size, Image.Resampling.BOX)  # type: ignore[call-arg,arg-type]
            self.copies.append(small.with_depth(_BYTES))

    def leads(self, copy: Picture, turns: int) -> list[Face]:
        """What YuNet sees in a copy after so many quarter turns to the left, the best first."""
        turned, half = np.rot90(copy.rgb, turns), 0.5 + 0.5j
        middle = complex(*turned.shape[1::-1]) / 2 - half
        across, down = self._photo.width / copy.width, self._photo.height / copy.height

        def place(z: Array) -> Array:
            z = (z - middle) * 1j**turns + complex(copy.width, copy.height) / 2
            return z.real * across + 1j * z.imag * down - half

        largest = math.inf if copy is self.copies[-1] else _LARGEST_FACE
        return [
            face.moved(place, (across + down) / 2)
            for face in self._network(turned)
            if max(face.extent.real, face.extent.imag) <= largest
        ]

    def follow(self, leads: Sequence[Face], trusts: bool = False) -> None:
        examined = 0
        for lead in leads:
            is_spent = examined >= (_MOST_CLEAR if lead.score >= _CLEAR else _MOST_FAINT)
            if is_spent and not trusts:
                return
            if self._is_known(lead) or (lead.area < _SMALLEST_FACE**2 and not trusts):
                continue
            face, examined = lead if is_spent else self._examined(lead), examined + 1
            if not face or face.score < (_REFUTED if trusts else _CONFIRMED):
                self._refuted.append(lead)
            elif trusts and _angle_between(face.tilt, lead.tilt) < _SETTLED:
                self.faces.append(lead)
            elif not any(_overlap(face, other, min) for other in self.faces):
                self.faces.append(face)

    def _is_known(self, lead: Face) -> bool:
        return any(_overlap(lead, face, min) for face in self.faces) or any(
            _overlap(lead, other, max) for other in self._refuted
        )

    def _examined(self, lead: Face) -> Face | None:
        ring = self._in_crops(lead, [(tilt, 0.5) for tilt in _RING], _SMALL_CROP)
        scores = np.array([face.score if face else 0 for face in ring])
        # A face that is upside down can score as high, but not over so wide an angle.
        broad = (2 * scores + np.roll(scores, 1) + np.roll(scores, -1)) / 4
        is_peak = (broad >= np.roll(broad, 1)) & (broad >= np.roll(broad, -1))
        found = []
        for index in np.flatnonzero(is_peak & (broad > max(broad.max() - 0.1, 0.4))):
            if (start := ring[index]) and (face := self._settled(start)):
                found.append((face.score + broad[index] / 4, face))
        return max(found, key=lambda each: each[0])[1] if found else None

    def _settled(self, face: Face) -> Face | None:
        """YuNet sees only part of a tilt, so the crops are turned until it sees none."""
        for _ in range(_MOST_ROUNDS):
            tilt = face.tilt
            fan = self._in_crops(face, [(tilt + turn, share) for turn, share in _FAN], _LARGE_CROP)
            if not all(fan):
                return None
            face = Face(**{name: np.mean([vars(f)[name] for f in fan], 0) for name in vars(face)})
            if _angle_between(face.tilt, tilt) < _SETTLED / 2:
                break
        return face

    def _in_crops(
        self, face: Face, views: Sequence[tuple[float, float]], side: int
    ) -> list[Face | None]:
        """Each view is the tilt that its crop undoes, and the share of it that the face fills."""
        size = math.sqrt(face.area)
        patch, origin, zoom = self._patch(face.centre, 1.5 * size, side / 2 / size)
        steps = [cmath.rect(size / share / side, tilt) for tilt, share in views]
        crops = []
        for step in steps:
            a, corner = step * zoom, (face.centre - step * side * (0.5 + 0.5j) - origin) * zoom
            matrix = a.real, -a.imag, corner.real, a.imag, a.real, corner.imag
            crop = patch.transform(
                (side, side), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
            )
            crops.append(np.asarray(crop))
        return [
            each and each.moved(np.poly1d([step, face.centre]), abs(step))
            for each, step in zip(self._network.in_the_middle_of(crops), steps, strict=True)
        ]

    def _patch(
        self, centre: complex, reach: float, zoom: float
    ) -> tuple[Image.Image, complex, float]:
        """The photo round a place, shrunk to about `zoom`, with its corner's place and its zoom."""
        fine_enough = (c for c in self.copies[::-1] if c.width >= zoom * self._photo.width)
        copy = next(fine_enough, self._photo)
        own = max(copy.height, copy.width) / max(self._photo.height, self._photo.width)
        columns, rows = (
            slice(int(np.clip((n - reach) * own, 0, most - 1)), max(1, int((n + reach) * own) + 2))
            for n, most in ((centre.real, copy.width), (centre.imag, copy.height))
        )
        patch = Image.fromarray(Picture(copy.rgb[rows, columns]).with_depth(_BYTES).rgb)
        factor = max(1, round(own / zoom))
        origin = complex(columns.start, rows.start) / own - (0.5 + 0.5j)
        return patch.reduce(factor), origin, own / factor


def _overlap(first: Face, second: Face, pick: Callable[[float, float], float]) -> bool:
    return first.shared_with(second) > _SAME_FACE * pick(first.area, second.area)


def _angle_between(first: float, second: float) -> float:
    return abs(math.remainder(first - second, math.tau))
