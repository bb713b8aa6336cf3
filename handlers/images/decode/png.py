"""Reads PNG. The chunks are parsed here, and Pillow only inflates and unfilters.

Pillow's own reader skips the pixel data's checksums, drops the low byte of 16-bit colour, and
refuses a sound image over a large text chunk.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Collection, Iterator

import numpy as np
from PIL import Image

from ..picture import Pixels
from . import orientation, pillow
from .raster import Admit, CutShort, Damaged, Raster, check_limit, row_blocks

MOST_CHUNKS = 100_000

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_MODES = {_GREY: "L", _RGB: "RGB", _PALETTE: "P", _GREY_ALPHA: "LA", _RGBA: "RGBA"}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _PALETTE: (1, 2, 4, 8)}
_ESSENTIAL = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS"}
_OPTIONAL = {b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"eXIf", b"acTL", b"CgBI"}
# Left, top, and the steps across and down.
_ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_MAX_PROFILE_BYTES = 1 << 24
_EMPTY_CHUNK_BYTES = 12
_ZLIB_HEADER = b"\x78\x9c"


def read(data: bytes, admit: Admit) -> Raster:
    chunks, stream = survey(data)
    if len(chunks.get(b"IHDR", b"")) != 13:
        raise Damaged("it has no header")
    width, height, depth, kind, *methods, interlace = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    if kind not in _MODES:
        raise Damaged("its header names a colour type that does not exist")
    if depth not in _DEPTHS.get(kind, (8, 16)):
        raise Damaged("its header names a bit depth that its colour type cannot have")
    if any(methods) or interlace > 1 or max(width, height) >= 1 << 31:
        raise Damaged("its header is invalid")
    turn = orientation.from_exif(chunks.get(b"eXIf"))
    admit(*orientation.upright_size(width, height, turn))
    if not stream:
        raise Damaged("it has no pixel data")

    # Xcode rewrites a PNG for iOS: bare deflate, blue first, and colour multiplied by alpha.
    if is_apples := b"CgBI" in chunks:
        stream = _ZLIB_HEADER + stream
    samples = _samples(stream, (width, height), depth, kind, interlace)
    # Pillow leaves zeros, and says nothing, when the stream ends before the last row.
    if interlace or not samples[-1].any() or b"IEND" not in chunks:
        _check_length(stream, width, height, depth * samples.shape[2], interlace)
    if kind == _PALETTE:
        raster = Raster.interleaved(_looked_up(samples, chunks))
    else:
        raster = Raster.interleaved(samples)
        if raster.alpha is None:
            raster.alpha = _keyed(samples, chunks.get(b"tRNS", b""), depth)
        if depth < 8:
            samples *= 255 // (2**depth - 1)
    if is_apples and kind in (_RGB, _RGBA):
        raster.colour, raster.premultiplied = raster.colour[..., ::-1], kind == _RGBA
    raster.orientation = turn
    raster.frames = int.from_bytes(chunks.get(b"acTL", b"")[:4], "big")
    _describe_colour(raster, chunks)
    return raster


def survey(data: bytes) -> tuple[dict[bytes, bytes], bytes]:
    """The chunks that matter, and the compressed pixels."""
    found: dict[bytes, bytes] = {}
    stream = bytearray()
    for name, body in chunks(data):
        if name == b"IDAT":
            stream += body
        else:
            found.setdefault(name, bytes(body))
    return found, bytes(stream)


def chunks(
    data: bytes, also_essential: Collection[bytes] = ()
) -> Iterator[tuple[bytes, memoryview]]:
    """Those that matter and are sound. An essential one that is not sound raises."""
    view, position, count, name, has_pixels = memoryview(data), 8, 0, b"", False
    essential = {*_ESSENTIAL, *also_essential}
    # A file may lack its end chunk. If it lacks pixels too, that shows when they are inflated.
    while name != b"IEND" and not (has_pixels and position + _EMPTY_CHUNK_BYTES > len(data)):
        check_limit(count := count + 1, MOST_CHUNKS, "chunks")
        end = position + 8 + int.from_bytes(view[position : position + 4], "big")
        if end + 4 > len(data):
            raise CutShort
        name, body = data[position + 4 : position + 8], view[position + 8 : end]
        if name in essential or name in _OPTIONAL:
            if zlib.crc32(body, zlib.crc32(name)) == int.from_bytes(view[end : end + 4], "big"):
                has_pixels |= name == b"IDAT" and len(body) > 0
                yield name, body
            elif name in essential:
                raise Damaged(f"its {name.decode()} chunk fails its checksum")
        position = end + 4


def _samples(stream: bytes, size: tuple[int, int], depth: int, kind: int, interlace: int) -> Pixels:
    def unpacked(mode: str, layout: str) -> Pixels:
        return pillow.to_array(Image.frombytes(mode, size, stream, "zip", layout, interlace))

    mode = _MODES[kind]
    if depth < 8:
        return unpacked("P", f"P;{depth}")
    if depth == 8:
        return unpacked(mode, mode)
    if kind == _GREY:
        return unpacked("I;16", "I;16B")
    if kind == _GREY_ALPHA:
        return unpacked("RGBA", "RGBA").view(">u2").astype(np.uint16)
    # Pillow keeps the high byte. Told the opposite byte order, it keeps the low one.
    samples = unpacked(mode, f"{mode};16B").astype(np.uint16)
    samples <<= 8
    samples |= unpacked(mode, f"{mode};16L")
    return samples


def _check_length(stream: bytes, width: int, height: int, pixel_bits: int, interlace: int) -> None:
    missing = 0
    for left, top, across, down in _ADAM7 if interlace else ((0, 0, 1, 1),):
        if columns := len(range(left, width, across)):
            missing += len(range(top, height, down)) * (1 + (columns * pixel_bits + 7) // 8)
    inflater = zlib.decompressobj()
    for start in range(0, len(stream), 1 << 14):
        missing -= len(inflater.decompress(stream[start : start + (1 << 14)]))
        if missing <= 0:
            return
    raise Damaged("its pixel data ends before the last row")


def _looked_up(indices: Pixels, chunks: dict[bytes, bytes]) -> Pixels:
    colours = np.frombuffer(chunks.get(b"PLTE", b"")[:768], np.uint8)
    if not len(colours) or len(colours) % 3:
        raise Damaged("its palette is missing or incomplete")
    opacities = np.frombuffer(chunks.get(b"tRNS", b"")[:256], np.uint8)
    table = np.zeros((256, 4 if len(opacities) else 3), np.uint8)
    table[: len(colours) // 3, :3] = colours.reshape(-1, 3)
    table[:, 3:] = 255
    table[: len(opacities), 3:] = opacities[:, None]
    result = np.empty((*indices.shape[:2], table.shape[1]), np.uint8)
    for rows in row_blocks(*indices.shape[:2]):
        result[rows] = table.take(indices[rows, :, 0], axis=0)
    return result


def _keyed(samples: Pixels, key: bytes, depth: int) -> Pixels | None:
    if len(key) != 2 * samples.shape[2]:
        return None
    alpha = np.zeros(samples.shape[:2], samples.dtype)
    for channel, value in enumerate(np.frombuffer(key, ">u2") & (2**depth - 1)):
        alpha |= samples[..., channel] != value
    alpha *= np.iinfo(alpha.dtype).max
    return alpha


def _describe_colour(raster: Raster, chunks: dict[bytes, bytes]) -> None:
    """The order of precedence is cICP, iCCP, sRGB, then gAMA with cHRM."""
    cicp = chunks.get(b"cICP", b"")
    if cicp[2:] == b"\0\1":  # Full-range RGB; browsers ignore the other kinds.
        raster.cicp = cicp[0], cicp[1]
        return
    if b"iCCP" in chunks:
        compressed = chunks[b"iCCP"].partition(b"\0")[2][1:]
        try:
            raster.icc = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
        except zlib.error:
            raster.icc = b""
    if b"sRGB" not in chunks and len(chunks.get(b"gAMA", b"")) == 4:
        raster.gamma = int.from_bytes(chunks[b"gAMA"], "big") / 1e5
        if len(chunks.get(b"cHRM", b"")) == 32:
            raster.chromaticity = tuple(np.frombuffer(chunks[b"cHRM"], ">u4") / 1e5)
