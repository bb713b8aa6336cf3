"""Packs the packets that a segment needs into a cut, and decodes that where the model runs.

A cut is no video file, since no container holds every codec. It is a message whose head says how
to set the decoder up, and whose blocks are the codec's own header and the packets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from ..blobs import framing
from ..blobs.framing import Head
from ..images.decode.develop import develop
from ..images.decode.raster import Raster
from ..images.picture import Pixels
from .clip import StreamInfo, damaged
from .demuxing import ANY_SIZE, explaining
from .interlacing import deinterlaced

_EXACTLY = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_FROM_THE_CONTAINER = (
    *("width", "height", "pix_fmt", "codec_tag", "bits_per_coded_sample", "reorder_depth"),
    *("field_order", "color_range", "colorspace", "color_primaries", "color_trc"),
)
LASTING = ("palette", "new_extradata")
"""The side data that holds for all later packets too."""
_SIDE_DATA = (*LASTING, "matroska_block_additional")
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders leave it out."""

Instead = Callable[[av.VideoFrame], object]
"""What it makes of a frame is yielded in place of the frame's RGB, unless it is None."""


@dataclass(frozen=True)
class Packet:
    number: int
    """That of the frame that it starts, or -1."""
    is_keyframe: bool
    content: bytes
    side_data: dict[str, bytes]

    @classmethod
    def of(cls, packet: Any, number: int) -> Packet:
        sides = {n: bytes(packet.get_sidedata(n)) for n in _SIDE_DATA if packet.has_sidedata(n)}
        return cls(number, packet.is_keyframe, bytes(packet), sides)


def describe_decoder(context: Any, has_webm_alpha: bool) -> tuple[Head, bytes]:
    """What `open_decoder` needs, and the codec's own header."""
    name = _WITH_ALPHA.get(context.name, context.name) if has_webm_alpha else context.name
    known = {
        key: fact for key in _FROM_THE_CONTAINER if (fact := getattr(context, key)) is not None
    }
    return {"codec": name, "context": known}, context.extradata or b""


def pack(head: Head, extradata: bytes, packets: Sequence[Packet]) -> bytes:
    listed = [(each.number, each.is_keyframe, list(each.side_data)) for each in packets]
    blocks = [block for each in packets for block in (each.content, *each.side_data.values())]
    return framing.pack(head | {"packets": listed}, [extradata, *blocks])


def frames_in(
    cut: bytes,
    frames: range,
    info: StreamInfo,
    max_pixels: int,
    threads: int,
    as_srgb: bool,
    instead: Instead | None = None,
) -> Iterator[tuple[int, Any]]:
    """Upright pictures, each with its number. Unless `as_srgb`, a wide gamut is left as it is."""
    for number, samples in samples_in(cut, frames, info, 2 * max_pixels, threads, instead):
        if not isinstance(samples, np.ndarray):
            yield number, samples
            continue
        raster = Raster.interleaved(samples)
        raster.orientation, raster.hdr_peak = info.orientation, info.hdr_peak
        if as_srgb or info.hdr_peak is not None:
            raster.cicp = info.primaries, info.transfer
        yield number, develop(raster)


def samples_in(
    cut: bytes,
    frames: range,
    info: StreamInfo,
    max_pixels: int,
    threads: int = 1,
    instead: Instead | None = None,
) -> Iterator[tuple[int, Any]]:
    """Progressive frames in RGB, all of the clip's size, each with its number."""
    head, blocks = framing.unpack(cut)
    fits = {(width, height): fit for width, height, *fit in head["fits"]}
    margin, scaler = head["margin"], VideoReformatter()
    around = range(max(frames.start - margin, 0), frames.stop + margin)
    with explaining(f" between frames {frames.start + 1:,} and {frames.stop:,}"):
        decoded = _decoded(head, blocks, around, max_pixels, threads)
        for frame in deinterlaced(decoded, head["parity"]):
            if (number := frame.pts or 0) not in frames:
                continue
            if instead and (taken := instead(frame)):
                yield number, taken
            else:
                width, height = fits.get((frame.width, frame.height), (info.width, info.height))
                yield number, _between_bars(to_rgb(frame, info, width, height, scaler), info)


def open_decoder(head: Head, extradata: bytes, max_pixels: int, threads: int) -> Any:
    decoder: Any = av.CodecContext.create(head["codec"], "r")
    for key, fact in head["context"].items():
        setattr(decoder, key, fact)
    decoder.extradata = extradata or None
    decoder.thread_type, decoder.thread_count = "FRAME", threads
    decoder.options = {"max_pixels": str(min(max_pixels, ANY_SIZE))}
    return decoder


def to_rgb(
    frame: av.VideoFrame, info: StreamInfo, width: int, height: int, scaler: VideoReformatter
) -> Pixels:
    if not frame.format.is_rgb:
        frame.colorspace = info.matrix
    layouts = ("rgb48le", "rgba64le") if info.is_deep else ("rgb24", "rgba")
    how: dict[str, Any] = {"interpolation": _EXACTLY, "dst_color_range": ColorRange.JPEG}
    rgb = scaler.reformat(frame, width, height, layouts[info.may_have_alpha], threads=1, **how)
    return np.require(rgb.to_ndarray(), requirements=["C", "W"])


def _decoded(
    head: Head, blocks: list[bytes], frames: range, max_pixels: int, threads: int
) -> Iterator[av.VideoFrame]:
    """Each has its number for a time."""
    decoder = open_decoder(head, blocks[0], max_pixels, threads)
    for packet in _packets(head, iter(blocks[1:])):
        try:
            made = decoder.decode(packet)
        except av.InvalidDataError:
            if not head["is_sound"]:
                raise
            continue  # it refers to a frame from before the cut, and is not wanted
        for frame in made:
            if frame.pts is not None and frame.pts in frames:
                if frame.is_corrupt:
                    raise damaged("a video", f"its frame {frame.pts + 1:,} is damaged")
                yield frame


def _packets(head: Head, blocks: Iterator[bytes]) -> Iterator[Any]:
    for number, is_keyframe, sides in head["packets"]:
        # A packet that FFmpeg allocates has the padding into which decoders read.
        packet: Any = av.Packet(len(content := next(blocks)))
        packet.update(content)
        packet.pts, packet.is_keyframe = number, is_keyframe
        for name, content in zip(sides, blocks, strict=False):
            kind = packet_sidedata_type_from_literal(name)
            side: Any = PacketSideData(kind, len(content))  # type: ignore[call-arg]
            side.update(content)
            packet.set_sidedata(side)
        yield packet
    yield None


def _between_bars(samples: Pixels, info: StreamInfo) -> Pixels:
    """For a frame of another shape than the clip's, as when a phone was turned in a call."""
    tall, wide = info.height - samples.shape[0], info.width - samples.shape[1]
    if not (tall or wide):
        return samples
    return np.pad(samples, [(tall // 2, tall - tall // 2), (wide // 2, wide - wide // 2), (0, 0)])
