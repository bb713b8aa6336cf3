"""A result that holds a number for each pixel of the photo, such as its class or its depth."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from .decode.raster import row_blocks
from .encode import Encoding, png
from .frames import Frames, as_levels, joined
from .palette import CLASS_COLOURS
from .picture import Metadata, Pixels, to_8_bits

DEPTH_RANGE = "Depth-Range"


@dataclass(frozen=True)
class Map:
    values: Pixels
    """H×W: classes as uint8 or uint16, or float32."""
    span: tuple[float, float] | None = None
    """For floats: the values that black and white stand for."""
    notes: Mapping[str, str] = field(default_factory=dict)
    metadata: Metadata | None = None

    def levels(self) -> Pixels:
        """What its PNG holds."""
        if not self.span:
            return self.values
        (least, most), levels = self.span, np.empty(self.values.shape, np.uint16)
        for rows in row_blocks(*self.values.shape):
            share = (self.values[rows] - least) / (most - least or 1)
            levels[rows] = (share * 65535 + 0.5).clip(0, 65535)
        return levels

    def to_pil(self) -> Image.Image:
        image = Image.fromarray(self.levels())
        if image.mode == "L":
            image.putpalette(CLASS_COLOURS.tobytes())
        image.info.update(self._text)
        return image

    def frames(self, dtype: torch.dtype) -> Frames:
        """A picture of it: each class in its colour, or depth in greys."""
        if self.span:
            levels = self.levels() if dtype == torch.uint16 else to_8_bits(self.levels())
            return Frames(joined(*[as_levels(levels[..., None])] * 3), None, self.notes)
        coloured = Map(self.values.astype(np.uint8, copy=False)).to_pil().convert("RGB")
        return Frames(as_levels(np.asarray(coloured)), None, self.notes).with_depth(dtype)

    def file(self, format: str) -> MapFile:
        """As npy, or else as PNG."""

        def finish(threads: int, pause: Callable[[], None]) -> bytes:
            if format == "npy":
                np.save(file := io.BytesIO(), self.values)
                return file.getvalue()
            palette = CLASS_COLOURS.tobytes() if self.values.dtype == np.uint8 else b""
            chunks = [(b"PLTE", palette)] if palette else []
            chunks += [(b"tEXt", f"{key}\0{text}".encode()) for key, text in self._text.items()]
            return png.write_plane(self.levels(), chunks, self.metadata, threads, pause)

        return MapFile(self.values.shape[1], len(self.values), self.notes, finish, self.to_pil)

    @property
    def _text(self) -> dict[str, str]:
        """A file on disk has no headers, so it carries its own scale."""
        return {DEPTH_RANGE: self.notes[DEPTH_RANGE]} if self.span else {}


@dataclass(frozen=True)
class MapFile(Encoding):
    to_pil: Callable[[], Image.Image]


def classes_at(planes: Pixels, height: int, width: int) -> Pixels:
    """Each pixel's class, from H×W classes or from C×H×W scores, which are resized bilinearly."""
    if planes.ndim == 2:
        return _nearest(planes, height, width)
    best = planes.argmax(0).astype(np.uint8 if len(planes) <= 256 else np.uint16)
    if best.shape == (height, width):
        return best
    (above, below, down), (left, right, across) = map(_neighbours, best.shape, (height, width))
    # Between four points of one class, that class wins. So only the borders are computed.
    wide = best[:, left]
    result, is_border = wide[above], wide != best[:, right]
    for rows in row_blocks(height, width * 2):
        span = slice(above[rows][0], below[rows][-1] + 1)
        differs = is_border[span].any(0) | (wide[span] != wide[span.start]).any(0)
        if not len(columns := np.flatnonzero(differs)):
            continue
        lefts, rights = planes[:, span, left[columns]], planes[:, span, right[columns]]
        lines = lefts + (rights - lefts) * across[columns]
        # A class whose best score in a column is below another's worst cannot win there.
        rivals = np.flatnonzero((lines.max(1) >= lines.min(1).max(0)).any(1))
        top, bottom = above[rows] - span.start, below[rows] - span.start
        most = np.full((len(top), len(columns)), -np.inf, np.float32)
        winners = np.zeros(most.shape, best.dtype)
        for rival, line in zip(rivals.tolist(), lines[rivals], strict=True):
            score = line[top] + (line[bottom] - line[top]) * down[rows, None]
            winners[score > most] = rival
            np.maximum(most, score, out=most)
        result[rows, columns] = winners
    return result


def _nearest(classes: Pixels, height: int, width: int) -> Pixels:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(classes.shape, (height, width), strict=True)
    )
    return classes.astype(np.uint8 if classes.max() < 256 else np.uint16).take(columns, 1)[rows]


def _neighbours(old: int, new: int) -> tuple[Pixels, Pixels, Pixels]:
    """For each new point: the old ones before and after it, and how far it lies between them."""
    places = ((np.arange(new) + 0.5) * (old / new) - 0.5).clip(0, old - 1)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), (places - before).astype(np.float32)
