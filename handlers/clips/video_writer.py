"""Encodes a segment of a video, and joins the segments with the source's sound and subtitles."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorRange

from ..core.model import Options
from ..errors import InferenceError, TooLarge
from ..host.machine import keeping_priority
from ..images.decode.orientation import upright
from ..images.encode.lossy import DEFAULT_QUALITY
from ..images.picture import Picture, Pixels
from . import captions, encodings
from .clip import BT709, Clip, StreamInfo, damaged
from .demuxing import opened, opened_with_every_stream
from .encodings import Encoding
from .tracks import Tracks, in_order
from .video_reader import ORIENTATIONS, Video

KEEPS_ROTATION = frozenset({"mp4", "mov"})
"""Few players turn a Matroska file, so its frames are stored upright."""

NVENC = "h264_nvenc"

_MUXERS = {"mp4": "mp4", "mov": "mov", "webm": "webm", "mkv": "matroska"}
UNDONE_BY = {6: 8, 8: 6}
_LONGEST_SIDE = 16_384
_RGB = 0
"""Its code as a matrix."""


class VideoWriter:
    """A segment is a Matroska file. Its frames are never reordered, so any can get any time."""

    def __init__(self, options: Options, info: StreamInfo, threads: int) -> None:
        self._options, self._format, self._info = options, options.format, info
        self._file, self._count, self._threads = io.BytesIO(), 0, threads
        self._container = av.open(self._file, "w", "matroska")
        self._stream: Any = None
        self._scaler: Any = None
        self.notes: dict[str, str] = {}

    def add(self, picture: Picture) -> None:
        if not self._stream:
            self._choose_encoding(picture)
        is_deep = self._info.is_deep or self._encoding.bits == 10
        samples = self._samples(picture.with_depth(np.dtype("u2" if is_deep else "u1")))
        height, width = samples.shape[:2]
        if self._encoding.needs_even_sides and (height % 2 or width % 2):
            samples = np.pad(samples, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            self.notes["Padded"] = f"from {width}x{height} to even sides, which players need"
        if self._format in KEEPS_ROTATION:
            orientation = self._info.orientation
            samples = upright(samples, UNDONE_BY.get(orientation, orientation))
        self._stream = self._stream or self._start(*samples.shape[:2])
        self._encode(self._to_yuv(samples))

    def add_segment(self, segment: bytes) -> None:
        """Takes the frames of a segment that NVENC has made, as they are stored."""
        with opened(io.BytesIO(segment)) as source:
            for frame in source.decode(video=0):
                if not self._stream:
                    self._encoding = Encoding("h264", "420", 8)
                    self._stream = self._start(frame.height, frame.width)
                self._encode(av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p"))

    def _encode(self, frame: Any) -> None:
        stream = self._stream
        frame.time_base = stream.codec_context.time_base
        frame.pts, self._count = self._count, self._count + 1
        self._container.mux(stream.encode(frame))

    def finish(self) -> list[bytes]:
        if self._stream:
            self._container.mux(self._stream.encode(None))
        self._container.close()
        with self._file:  # PyAV's objects refer to each other, and would keep it for a while
            return [self._file.getvalue()] if self._stream else []

    def _choose_encoding(self, first: Picture) -> None:
        if max(first.height, first.width) > _LONGEST_SIDE:
            raise TooLarge(
                f"The frames would be {first.width}x{first.height}, and a video may have "
                f"{_LONGEST_SIDE:,} pixels a side. Ask for a smaller `max_side`."
            )
        if first.alpha is not None:  # the model may make it
            self._info = replace(self._info, may_have_alpha=True)
        self._encoding = encodings.choose(self._options, self._info, min(first.height, first.width))
        self.notes |= encodings.losses(self._encoding, self._options, self._info)

    def _samples(self, picture: Picture) -> Pixels:
        peak, alpha = np.iinfo(picture.rgb.dtype).max, picture.alpha
        if self._encoding.has_alpha:
            opaque = np.full(picture.rgb.shape[:2], peak, picture.rgb.dtype)
            return np.dstack([picture.rgb, opaque if alpha is None else alpha])
        if alpha is None:
            return picture.rgb
        remedy = "codec=lossless" if self._options.codec else "webm, mov, webp or apng"
        self.notes["Alpha"] = f"laid on white; ask for {remedy} to keep it"
        cover = alpha[..., None] / np.float32(peak)
        return np.rint(peak - (peak - picture.rgb) * cover).astype(picture.rgb.dtype)

    def _start(self, height: int, width: int) -> Any:
        return self._open(*self._encoder(), height, width)

    def _encoder(self) -> tuple[str, dict[str, str]]:
        return _encoder(self._encoding, self._options.quality, self._threads)

    def _open(self, name: str, options: dict[str, str], height: int, width: int) -> Any:
        info, is_rgb = self._info, self._encoding.codec == "lossless"
        rate = Fraction(min(max(info.rate, 1), 240)).limit_denominator(1001)
        stream: Any = self._container.add_stream(
            name, rate, options, time_base=1 / rate, width=width, height=height
        )
        coder = stream.codec_context
        coder.pix_fmt = self._encoding.pixel_format
        coder.thread_type, coder.thread_count, coder.max_b_frames = "FRAME", self._threads, 0
        is_tone_mapped = info.hdr_peak is not None
        matrix, coder.color_primaries, coder.color_trc = (
            (BT709,) * 3 if is_tone_mapped else (info.matrix, info.primaries, info.transfer)
        )
        coder.colorspace = _RGB if is_rgb else matrix
        coder.color_range = ColorRange.JPEG if info.is_full_range or is_rgb else ColorRange.MPEG
        coder.sample_aspect_ratio = _stored_aspect(self._options, info)
        with keeping_priority():  # as root, SVT-AV1 takes the highest there is
            coder.open()
        return stream

    def _to_yuv(self, samples: Pixels) -> Any:
        """The frame in the encoder's pixel format."""
        layouts = ("rgb48le", "rgba64le") if samples.itemsize == 2 else ("rgb24", "rgba")
        rgb = av.VideoFrame.from_numpy_buffer(
            np.ascontiguousarray(samples), layouts[samples.shape[2] - 3]
        )
        self._scaler = self._scaler or _scaler(rgb, self._stream.codec_context, self._encoding)
        self._scaler.vpush(rgb)
        return self._scaler.vpull()


def _scaler(rgb: av.VideoFrame, coder: Any, encoding: Encoding) -> av.filter.Graph:
    """Only the filter can put colour samples where players take them to be."""
    graph = av.filter.Graph()
    graph.threads = 1
    scaling = {
        "flags": "lanczos+accurate_rnd+full_chroma_inp",
        "out_color_matrix": str(int(coder.colorspace)),
        "out_range": "full" if coder.color_range == ColorRange.JPEG else "limited",
        "out_chroma_loc": "center" if encoding.has_centred_chroma else "left",
    }
    graph.link_nodes(
        graph.add_buffer(
            width=rgb.width, height=rgb.height, format=rgb.format, time_base=Fraction(1)
        ),
        graph.add("scale", **scaling),
        graph.add("format", coder.pix_fmt),
        graph.add("buffersink"),
    ).configure()
    return graph


def _encoder(encoding: Encoding, quality: int | None, threads: int) -> tuple[str, dict[str, str]]:
    """FFmpeg's name for it, and its options. They must give every segment the same headers."""
    loss = (100 - (quality or DEFAULT_QUALITY)) / 100
    x26x = {"preset": "veryfast", "crf": f"{min(51, max(1, 80 * loss)):.1f}"}
    vpx = {"deadline": "realtime", "cpu-used": "6", "row-mt": "1", "b": "0", "lag-in-frames": "0"}
    svt = {"preset": "10", "svtav1-params": f"lp={min(threads, 4)}"}
    os.environ.setdefault("SVT_LOG", "1")
    return {
        "h264": ("libx264", x26x | {"x264-params": "stitchable=1"}),
        "hevc": (
            "libx265",
            x26x | {"x265-params": f"log-level=none:info=0:bframes=0:pools={threads}"},
        ),
        "vp9": ("libvpx-vp9", vpx | {"crf": f"{60 * loss:.0f}"}),
        "av1": ("libsvtav1", svt | {"crf": f"{min(63, 1 + 80 * loss):.0f}"}),
        "prores": ("prores_ks", {"profile": "4444" if encoding.chroma == "444" else "hq"}),
        "lossless": ("ffv1", {"level": "3", "g": "1"}),
    }[encoding.codec]


def _stored_aspect(options: Options, info: StreamInfo) -> Fraction:
    if not encodings.keeps_pixel_shape(options, info):
        return Fraction(1)
    is_turned = info.orientation > 4 and options.format not in KEEPS_ROTATION
    return Fraction(*info.pixel_aspect[:: -1 if is_turned else 1])


def join(
    target: Path, options: Options, clip: Clip, segments: Iterable[tuple[list[int], bytes]]
) -> dict[str, str]:
    """`segments` are each one's frame numbers and file. Returns notes for the caller."""
    # Sound may start before zero, and moving everything for that would change the frames' times.
    format, muxing = options.format, {"avoid_negative_ts": "disabled"}
    if format in KEEPS_ROTATION:
        muxing = {"movflags": "+faststart" + "+use_metadata_tags" * (options.metadata == "keep")}
    segments = iter(segments)
    first = next(segments)
    with ExitStack() as stack:
        template = stack.enter_context(opened(io.BytesIO(first[1]))).streams.video[0]
        output = stack.enter_context(
            av.open(f"file:{target}", "w", _MUXERS[format], container_options=muxing)
        )
        stream, codec = _add_picture(output, template, options, clip), template.codec_context.name
        packets, tracks = _timed(chain([first], segments), clip, stream), None
        if isinstance(clip, Video):
            source = stack.enter_context(opened_with_every_stream(clip.file))
            tracks = Tracks(source, clip, output, options)
            tracks.label(stream, source.streams[clip.index.stream_index])
            if clip.index.captions and codec in captions.CARRIERS:
                packets = captions.embedded(packets, clip.captions, codec)
            elif clip.index.captions:
                tracks.add_captions_as_text()
            packets = in_order(packets, tracks.packets())
        output.start_encoding()
        for packet in packets:
            output.mux(packet)
    return tracks.notes if tracks else {}


def try_tracks(options: Options, clip: Clip) -> None:
    """Finds any fault in the sound or the subtitles now, and not once all frames are done."""
    if not isinstance(clip, Video):
        return
    try:
        with (
            opened_with_every_stream(clip.file) as source,
            Path(os.devnull).open("wb") as nowhere,
            av.open(nowhere, "w", _MUXERS[options.format]) as output,
        ):
            for packet in Tracks(
                source, clip, output, replace(options, metadata="strip")
            ).packets():
                output.mux(packet)
    except (av.FFmpegError, ValueError) as error:
        raise damaged("a video", "its sound or its subtitles are damaged") from error


def _add_picture(output: Any, template: Any, options: Options, clip: Clip) -> Any:
    stream = output.add_stream_from_template(template, opaque=True)
    coder, stream.time_base = stream.codec_context, clip.time_base
    stream.metadata.update(
        {k.lower(): v for k, v in template.metadata.items() if k.lower() == "alpha_mode"}
    )
    if options.format in KEEPS_ROTATION:
        coder.sample_aspect_ratio = _stored_aspect(options, clip.info)
        _orient(stream, clip.info.orientation)
        if coder.name == "prores":
            coder.codec_tag = "ap4h" if "444" in coder.pix_fmt else "apch"
        if coder.name == "hevc":
            coder.codec_tag = "hvc1"  # Apple's players take no other
    return stream


def _orient(stream: Any, orientation: int) -> None:
    if orientation != 1:
        a, b, c, d = next(corner for corner, each in ORIENTATIONS.items() if each == orientation)
        # The picture is turned about its corner, and must then be moved back into view.
        width, height = stream.codec_context.width, stream.codec_context.height
        x, y = (-min(p, 0) * width - min(q, 0) * height for p, q in ((a, c), (b, d)))
        stream.set_display_matrix([n << 16 for n in (a, b, 0, c, d, 0, x, y, 2**14)])


def _timed(segments: Iterable[tuple[list[int], bytes]], clip: Clip, stream: Any) -> Iterator[Any]:
    headers, earlier = None, -(2**62)
    for frames, content in segments:
        with opened(io.BytesIO(content)) as segment:
            coder = segment.streams.video[0].codec_context
            own = coder.name, coder.extradata
            packets = [packet for packet in segment.demux() if packet.size]
        if (headers := headers or own) != own or len(packets) != len(frames):
            raise InferenceError(
                "The video's segments were encoded in different ways, and cannot be joined. "
                "Install the same release of PyAV on every machine, and run it again."
            )
        for number, packet in zip(frames, packets, strict=True):
            earlier = max(clip.times[number], earlier + 1)  # a muxer refuses equal times
            packet.stream, packet.time_base = stream, clip.time_base
            packet.pts = packet.dts = earlier
            packet.duration = max(1, clip.times[number + 1] - earlier)
            yield packet
