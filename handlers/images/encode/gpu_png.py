"""Filters and deflates a PNG's blocks on a GPU. png.py makes the file of them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...devices.gpu import Function, gpu_of, why_no_triton
from ...devices.transfers import download
from ...errors import InternalError
from ..frames import Frames, bits
from ..picture import Picture
from . import Finish, deflate, png
from .deflate import ADLER_MODULUS
from .rows import blocks, mapped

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


class _Band(NamedTuple):
    facts: list[list[int]]
    """Each block's deflated size and its two Adler sums."""
    lengths: list[int]
    stream: Callable[[], Tensor]
    """It waits until the bytes are on the host."""


class _Block(NamedTuple):
    piece: deflate.Piece
    is_grey: bool
    repeats: bool
    """Whether the CPU's matches might make it smaller."""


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
        shape = frames.height, frames.width, 3
        blank = np.broadcast_to(np.zeros(3, f"u{frames.rgb.itemsize}"), shape)
        alpha = None if frames.alpha is None else blank[..., 0]
        outline = Picture(blank, alpha, metadata=frames.metadata)
        return partial(_finish, outline, self._bands(frames, blocks(outline)))

    def _try_out(self, device: torch.device) -> None:
        levels = np.random.default_rng(0).geometric(0.1, (24, 257, 4)).astype(np.uint16)
        levels[8:12, 30:] = 999
        deep, spans = Picture(levels[..., :3] * 7, levels[..., 3]), [slice(0, 17), slice(17, 24)]
        for picture in deep, Picture(levels[..., :3].astype(np.uint8)):
            (band,) = self._bands(Frames.of(picture).to(device), spans)
            ours = (block.piece for block in _blocks_in(band))
            cpus = (png.compressed(picture, rows) for rows in spans)
            if len({zlib.decompress(b"".join(deflate.stream(each))) for each in (ours, cpus)}) > 1:
                raise InternalError("The GPU's trial picture differs from the CPU's.")

    def _bands(self, frames: Frames, spans: list[slice]) -> list[_Band]:
        bands = list[_Band]()
        for first in range(0, len(spans), _BAND_BLOCKS):
            if bands:  # so that only one is ever pinned
                kept = bands[-1].stream().numpy().copy()
                bands[-1] = bands[-1]._replace(stream=partial(torch.from_numpy, kept))
            bands.append(self._band(frames, spans[first : first + _BAND_BLOCKS]))
        return bands

    def _band(self, frames: Frames, spans: list[slice]) -> _Band:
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
        return _Band(known, lengths, download(stream))


def _finish(outline: Picture, bands: list[_Band], threads: int, pause: Callable[[], None]) -> bytes:
    found = [block for band in bands for block in _blocks_in(band)]
    threads = min(threads, sum(block.repeats for block in found) // 2)
    return png.file_of(outline, mapped(_smallest, found, threads, pause))


def _blocks_in(band: _Band) -> Iterator[_Block]:
    words, start = band.stream().numpy(), 8 * _FINDINGS
    stream, findings = words.view(np.uint8).data, words[: len(band.facts)].tolist()
    for (size, low, high), length, found in zip(band.facts, band.lengths, findings, strict=True):
        adler = (high + length) % ADLER_MODULUS << 16 | (low + 1) % ADLER_MODULUS
        greys, repeats = (count / _PROBES for count in divmod(found, 2**32))
        is_grey = greys > png.GREY_SHARE
        piece = deflate.Piece(stream[start : (start := start + size)], adler, length)
        yield _Block(piece, is_grey, is_grey or repeats > _MOST_REPEATS or size < _LEAST_BYTES)


def _smallest(block: _Block) -> deflate.Piece:
    if not block.repeats:
        return block.piece
    again = deflate.piece(deflate.inflated(block.piece), block.is_grey)
    return min(block.piece, again, key=lambda piece: len(piece.deflated))
