"""Filters and deflates a PNG's blocks on a GPU. png.py makes the file of them."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...devices.gpu import Function, gpu_of, why_no_triton
from ...devices.transfers import download
from ...errors import InternalError
from ..frames import Frames, bits
from ..picture import Picture, Pixels
from . import Finish, deflate, png
from .rows import blocks

_TEXT = Path(__file__).with_name("png_kernels.py").read_text()
_SIZES, _LAYOUT = ("i32",) * 2, ("i32",) * 5
FUNCTIONS = [
    Function("filter_tile", _TEXT, ("*u8", "*i32", "*i32", *_LAYOUT), 8, 1),
    Function("code_block", _TEXT, ("*i32", "*i32", "*i32", *_SIZES), 4, 1),
    Function("pack_tile", _TEXT, ("*i32", "*i32", "*i32", "*i32", "*i64", *_SIZES), 8, 1),
    Function("probe", _TEXT, ("*u8", "*i32", "*i64", *_LAYOUT), 8, 1),
]
_MOST_WIDTH = 2**15
"""A row then fits into a block, and a band's offsets into 32 bits."""
# The kernels hold these numbers too.
_TILE, _PROBES = 4096, 256
_BAND_BLOCKS = _FINDINGS = 128
"""The stream starts with a word for each block, which holds what the probes have found."""
_MOST_REPEATS = 0.06
"""With fewer, matches save under a tenth. Most photos and networks' results have half as many."""
_LEAST_BYTES = 4096
"""In a smaller piece, the plain header of our code would show."""


class Writer:
    def __init__(self, device: torch.device) -> None:
        if why := why_no_triton():
            raise InternalError(f"{why}.")
        gpu = gpu_of(device)
        for function in FUNCTIONS:
            gpu.prepare(function)
        self._filter, self._code, self._pack, self._probe = map(gpu.load, FUNCTIONS)
        self._try_out(device)

    def __call__(self, frames: Frames, quality: int | None) -> Finish | None:
        if frames.width > _MOST_WIDTH:
            return None
        shape, kind = (frames.height, frames.width), f"u{frames.rgb.itemsize}"
        blank = np.broadcast_to(np.zeros(3, kind), (*shape, 3))
        outline = Picture(
            blank, None if frames.alpha is None else blank[..., 0], {}, frames.metadata
        )
        return partial(png.assemble, outline, self._pieces(frames, blocks(outline)))

    def _try_out(self, device: torch.device) -> None:
        levels = np.random.default_rng(0).geometric(0.1, (130, 257, 4)).astype(np.uint16)
        levels[40:60, 30:] = 999
        for picture in (
            Picture(levels[:50, :, :3].astype("u1")),
            Picture(levels[..., :3] * 7, levels[..., 3]),
        ):
            ours, cpus = (
                zlib.decompress(b"".join(deflate.stream(piece() for piece in pieces)))
                for pieces in (
                    self._pieces(Frames.of(picture).to(device), blocks(picture)),
                    png.pieces_of(picture),
                )
            )
            if ours != cpus:
                raise InternalError("The GPU's trial picture differs from the CPU's.")

    def _pieces(self, frames: Frames, spans: list[slice]) -> list[Callable[[], deflate.Piece]]:
        """For each block, what any thread can call to get its piece."""
        pieces = list[Callable[[], deflate.Piece]]()
        for first in range(0, len(spans), _BAND_BLOCKS):
            facts, arrived = self._band(frames, spans[first : first + _BAND_BLOCKS])
            if first + _BAND_BLOCKS < len(spans):  # so that only one band is pinned at a time
                arrived = partial(torch.from_numpy, arrived().numpy().copy())
            stream = cache(partial(_as_array, arrived))
            starts = accumulate((size for size, *_ in facts), initial=8 * _FINDINGS)
            pieces += [
                partial(_piece, stream, index, start, *own)
                for index, (own, start) in enumerate(zip(facts, starts, strict=False))
            ]
        return pieces

    def _band(
        self, frames: Frames, spans: list[slice]
    ) -> tuple[list[tuple[int, ...]], Callable[[], Tensor]]:
        """Each block's size, Adler sums and length, and the stream on its way to the host."""
        top, bottom = spans[0].start, spans[-1].stop
        above = min(top, 1)  # filters predict from the row above
        layers = [
            bits(each[0, top - above : bottom])
            for each in (frames.rgb, frames.alpha)
            if each is not None
        ]
        samples = (torch.cat(layers, 2) if layers[1:] else layers[0]).contiguous().view(torch.uint8)
        row, count = frames.width * (pixel := samples.shape[2]), len(spans)
        lengths = [(rows.stop - rows.start) * (row + 1) for rows in spans]
        sizes, tiles = (sum(lengths), lengths[0]), sum(-(-each // _TILE) for each in lengths)
        words, counts, codes, facts = (
            torch.empty(shape, dtype=torch.int32, device=frames.device)
            for shape in ((tiles, _TILE // 4), (tiles, 512), (count, 512), (count, 3))
        )
        self._filter(tiles, [samples, words, counts, *sizes, row, pixel, above])
        self._code(count, [counts, codes, facts, *sizes])
        known = facts.tolist()  # the only wait
        room = _FINDINGS + sum(size for size, *_ in known) // 8 + 1
        stream = torch.zeros(room, dtype=torch.int64, device=frames.device)
        self._pack(tiles, [words, counts, codes, facts, stream, *sizes])
        self._probe(count * _PROBES // 16, [samples, facts, stream, *sizes, row, pixel, above])
        return [(*own, n) for own, n in zip(known, lengths, strict=True)], download(stream)


def _as_array(arrived: Callable[[], Tensor]) -> Pixels:
    return arrived().numpy().view(np.uint32)


def _piece(
    stream: Callable[[], Pixels],
    index: int,
    start: int,
    size: int,
    low: int,
    high: int,
    length: int,
) -> deflate.Piece:
    """The CPU deflates a block again if its matches might make it smaller."""
    adler = (high + length) % deflate.ADLER_MODULUS << 16 | (low + 1) % deflate.ADLER_MODULUS
    piece = deflate.Piece(stream().view(np.uint8)[start : start + size].data, adler, length)
    repeats, greys = stream()[2 * index : 2 * index + 2].tolist()
    is_grey = greys > png.GREY_SHARE * _PROBES
    if repeats <= _MOST_REPEATS * _PROBES and size >= _LEAST_BYTES and not is_grey:
        return piece
    again = deflate.piece(deflate.inflated(piece), is_grey)
    return again if len(again.deflated) < size else piece
