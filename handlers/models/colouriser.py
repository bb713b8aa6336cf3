"""`task=colourise`: the network gives CIELAB's a and b, and the photo keeps its own lightness."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Signature
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.tensors import Array, Tensors
from ..errors import ModelError, SettingsError
from ..images import lab
from ..images.frames import Frames, blocks, empty
from ..images.picture import Picture
from ..images.resizing import resize
from ..loading.outputs import choose_output
from ..loading.source import Source
from ..samples import PORTRAIT, sample
from .dense import DenseModel, OnBackend, planes_of

_USUAL_SIDE = 256
_LEAST_OWN_UNITS = 3
"""A scaled a or b stays near 1, and the palest colour that shows is further from grey than this."""


class _OnLightness(OnBackend):
    """It gives a and b in CIELAB's own units."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        super().__init__(backend, settings, _USUAL_SIDE)
        self._range = settings.l_range or settings.range
        if self.photo.image.channels == 3:
            self.find_scaling()
        elif not self._range:
            raise SettingsError(
                "Nothing shows how the model wants the photo's lightness, and a wrong guess would "
                "give plausible wrong colours. Give what its training used for black and white: "
                "`--set l_range=0..100`, `-50..50`, `0..1` or `-1..1`."
            )
        outputs = self.sample_outputs()
        pairs = [n for n, a in outputs.items() if (p := planes_of(a)) is not None and len(p) == 2]
        if not pairs:
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(
                f"The model gives {gives}, and so no map of a and b. Leave `task` at auto."
            )
        name = choose_output(list(outputs), pairs, settings, "a and b")
        most = float(np.abs(outputs[name]).max())
        if not settings.ab_scale and most < _LEAST_OWN_UNITS:
            raise SettingsError(
                f"The model's a and b reach only {most:.2g}, so they are scaled. Give what its "
                "training divided them by, as in `--set ab_scale=110` or `--set ab_scale=128`."
            )
        scale = np.float32(settings.ab_scale or 1)
        self.read = lambda found: np.asarray(planes_of(found[name]), np.float32) * scale

    def _sample_feeds(self) -> Tensors:
        return self._feeds(Frames.of(Picture(sample(PORTRAIT, *self.photo.size))))

    def _feeds(self, photo: Frames) -> Tensors:
        small = resize(Frames(photo.rgb), *self.photo.size, Image.Resampling.BICUBIC)
        lightness = lab.lightness(small.rgb[0].cpu().float() / photo.peak)
        if scaling := self.photo.scaling:  # as DDColor does, it takes the grey photo as RGB
            grey = lab.to_rgb(lightness, torch.zeros(*lightness.shape, 2))
            return self.photo.feeds(grey.numpy(), scaling)
        black, white = map(float, str(self._range).split(".."))
        values: Array = (lightness / 100 * (white - black) + black).numpy()
        return {self.photo.image.spec.name: self.photo.image.tensor(values[None])}


class Colouriser(DenseModel):
    architecture = "colouriser"
    signature = Signature((Field("image", Kind.PICTURE),), (Field("image", Kind.PICTURE),))

    @classmethod
    def on(cls, backend: Backend, source: Source, settings: Settings) -> Colouriser:
        return cls(_OnLightness(backend, settings), source, settings)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        colours = torch.from_numpy(self._predicted(photo, control)).to(photo.device)
        wide = functional.interpolate(
            colours[None], (colours.shape[1], photo.width), mode="bilinear"
        )[0].permute(1, 2, 0)
        result = empty(photo.rgb.shape, photo.rgb.dtype, photo.device)
        for rows in blocks(result):
            lightness = lab.lightness(photo.rgb[0, rows].float() / photo.peak)
            rgb = lab.to_rgb(lightness, _stretched(wide, rows, photo.height))
            result[0, rows] = rgb.mul_(photo.peak).round_()
            control.checkpoint(rows.stop / photo.height)
            yield
        return Frames(result, photo.alpha, {**photo.notes, "Runtime": self.network.label})


def _stretched(lines: Tensor, rows: slice, height: int) -> Tensor:
    """These rows of `lines`, as a bilinear resize to `height` has them."""
    places = torch.arange(rows.start, min(rows.stop, height), device=lines.device)
    places = ((places + 0.5) * (len(lines) / height) - 0.5).clamp(min=0)
    above = places.long()
    below = (above + 1).clamp(max=len(lines) - 1)
    return lines[above].lerp_(lines[below], places.frac()[:, None, None])
