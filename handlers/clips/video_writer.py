"""Encodes a segment of a video, and joins the segments with the source's sound and subtitles."""

from __future__ import annotations

import heapq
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

from ..errors import InferenceError, TooLarge
from ..host.machine import keeping_priority
from ..images.decode.orientation import upright
from ..images.encode.lossy import DEFAULT_QUALITY
from ..images.picture import Picture, Pixels
from .clip import BT709, Clip, StreamInfo, damaged
from .tracks import Tracks
from .video_reader import ORIENTATIONS, Video, opened

KEEPS_ROTATION = frozenset({"mp4", "mov"})
"""Few players turn a Matroska file, so its frames are stored upright."""

_MUXERS = {"mp4": "mp4", "mov": "mov", "webm": "webm", "mkv": "matroska"}
_UNDONE_BY = {6: 8, 8: 6}
_LONGEST_SIDE = 16_384
_LEAST_HEVC_SIDE = 64


class VideoWriter:
    """A segment is a Matroska file. Its frames are never reordered, so any can get any time."""

    def __init__(self, format: str, info: StreamInfo, quality: int | None, threads: int) -> None:
        self._format, self._info, self._threads = format, info, threads
        self._loss = (100 - (quality or DEFAULT_QUALITY)) / 100
        self._file, self._count = io.BytesIO(), 0
        self._container = av.open(self._file, "w", "matroska")
        self._stream: Any = None
        self._to_yuv: Any = None
        self.notes: dict[str, str] = {}

    @property
    def _is_prores(self) -> bool:
        """H.264 and HEVC would lose the transparency."""
        return self._info.may_have_alpha and self._format in {"mov", "mkv"}

    def add(self, picture: Picture) -> None:
        if not self._stream and picture.alpha is not None:  # the model may make it
            self._info = replace(self._info, may_have_alpha=True)
        if self._format == "webm" and self._info.may_have_alpha and self._info.is_deep:
            self._info = replace(self._info, is_deep=False)
            self.notes["Depth"] = "8 bits, since only those can have transparency"
        info = self._info
        samples = self._samples(picture.with_depth(np.dtype("u2" if info.is_deep else "u1")))
        if self._format in KEEPS_ROTATION:
            samples = upright(samples, _UNDONE_BY.get(info.orientation, info.orientation))
        self._stream = stream = self._stream or self._start(samples)
        layouts = ("rgb48le", "rgba64le") if info.is_deep else ("rgb24", "rgba")
        rgb = av.VideoFrame.from_numpy_buffer(
            np.ascontiguousarray(samples), layouts[samples.shape[2] - 3]
        )
        self._to_yuv = self._to_yuv or self._scaler(rgb)
        self._to_yuv.vpush(rgb)
        frame = self._to_yuv.vpull()
        frame.time_base = stream.codec_context.time_base
        frame.pts, self._count = self._count, self._count + 1
        self._container.mux(stream.encode(frame))

    def finish(self) -> list[bytes]:
        if self._stream:
            self._container.mux(self._stream.encode(None))
        self._container.close()
        with self._file:  # PyAV's objects refer to each other, and would keep it for a while
            return [self._file.getvalue()] if self._stream else []

    def _samples(self, picture: Picture) -> Pixels:
        peak, alpha = np.iinfo(picture.rgb.dtype).max, picture.alpha
        if self._info.may_have_alpha and self._format != "mp4":
            opaque = np.full(picture.rgb.shape[:2], peak, picture.rgb.dtype)
            return np.dstack([picture.rgb, opaque if alpha is None else alpha])
        if alpha is None:
            return picture.rgb
        self.notes["Alpha"] = "laid on white; ask for webm, mov, webp or apng to keep it"
        cover = alpha[..., None] / np.float32(peak)
        return np.rint(peak - (peak - picture.rgb) * cover).astype(picture.rgb.dtype)

    def _start(self, samples: Pixels) -> Any:
        info, (height, width, channels) = self._info, samples.shape
        if max(height, width) > _LONGEST_SIDE:
            raise TooLarge(
                f"The frames would be {width}x{height}, and a video may have {_LONGEST_SIDE:,} "
                "pixels a side. Ask for a smaller `max_side`."
            )
        codec, options = self._encoder(min(height, width))
        chroma, is_deep = "444" if self._is_prores else "420", info.is_deep or self._is_prores
        if (height % 2 or width % 2) and self._format != "webm" and not self._is_prores:
            chroma = "444"
            self.notes["Chroma"] = (
                "4:4:4, because a side is odd; some players need even sides, or webm"
            )
        rate = Fraction(min(max(info.rate, 1), 240)).limit_denominator(1001)
        stream: Any = self._container.add_stream(
            codec, rate, options, time_base=1 / rate, width=width, height=height
        )
        coder = stream.codec_context
        coder.pix_fmt = f"yuv{'a' * (channels == 4)}{chroma}p{'10le' * is_deep}"
        coder.thread_type, coder.thread_count, coder.max_b_frames = "FRAME", self._threads, 0
        is_tone_mapped = info.hdr_peak is not None
        coder.colorspace, coder.color_primaries, coder.color_trc = (
            (BT709,) * 3 if is_tone_mapped else (info.matrix, info.primaries, info.transfer)
        )
        coder.color_range = ColorRange.JPEG if info.is_full_range else ColorRange.MPEG
        if self._format != "webm":
            is_turned = info.orientation > 4 and self._format not in KEEPS_ROTATION
            aspect = Fraction(*info.pixel_aspect)
            coder.sample_aspect_ratio = 1 / aspect if is_turned else aspect
        with keeping_priority():  # as root, SVT-AV1 takes the highest there is
            coder.open()
        return stream

    def _scaler(self, rgb: av.VideoFrame) -> av.filter.Graph:
        """Only the filter can put colour samples where players take them to be."""
        coder, graph = self._stream.codec_context, av.filter.Graph()
        graph.threads = 1
        scaling = {
            "flags": "lanczos+accurate_rnd+full_chroma_inp",
            "out_color_matrix": str(int(coder.colorspace)),
            "out_range": "full" if self._info.is_full_range else "limited",
            "out_chroma_loc": "center" if self._format == "webm" else "left",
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

    def _encoder(self, shorter_side: int) -> tuple[str, dict[str, str]]:
        """Every segment must have the same headers, so nothing here may follow the content."""
        if self._is_prores:
            return "prores_ks", {"profile": "4444"}
        if self._format == "webm" and self._info.is_deep:  # PyAV's libvpx has only 8 bits
            os.environ.setdefault("SVT_LOG", "1")
            options = {"preset": "10", "svtav1-params": f"lp={min(self._threads, 4)}"}
            return "libsvtav1", options | {"crf": f"{min(63, 1 + 80 * self._loss):.0f}"}
        if self._format == "webm":
            options = {"deadline": "realtime", "cpu-used": "6", "row-mt": "1", "b": "0"}
            return "libvpx-vp9", options | {
                "crf": f"{60 * self._loss:.0f}",
                "lag-in-frames": "0",
            }
        options = {"preset": "veryfast", "crf": f"{min(51, max(1, 80 * self._loss)):.1f}"}
        # Little hardware plays 10-bit H.264, and most plays 10-bit HEVC.
        if self._info.is_deep and shorter_side >= _LEAST_HEVC_SIDE:
            own = f"log-level=none:info=0:bframes=0:pools={self._threads}"
            return "libx265", options | {"x265-params": own}
        return "libx264", options | {"x264-params": "stitchable=1"}


def join(
    target: Path,
    format: str,
    clip: Clip,
    segments: Iterable[tuple[list[int], bytes]],
    keeps_metadata: bool,
) -> dict[str, str]:
    """`segments` are each one's frame numbers and file. Returns notes for the caller."""
    # Sound may start before zero, and moving everything for that would change the frames' times.
    options = {"avoid_negative_ts": "disabled"}
    if format in KEEPS_ROTATION:
        flags = "+faststart" + "+use_metadata_tags" * keeps_metadata
        options = {"movflags": flags}
    segments = iter(segments)
    first = next(segments)
    with ExitStack() as stack:
        template = stack.enter_context(opened(io.BytesIO(first[1]))).streams.video[0]
        source = stack.enter_context(opened(clip.file)) if isinstance(clip, Video) else None
        output = stack.enter_context(
            av.open(f"file:{target}", "w", _MUXERS[format], container_options=options)
        )
        stream: Any = output.add_stream_from_template(template, opaque=True)
        stream.time_base = clip.time_base
        stream.metadata.update(
            {k.lower(): v for k, v in template.metadata.items() if k.lower() == "alpha_mode"}
        )
        if format in KEEPS_ROTATION:
            _orient(stream, clip.info.orientation)
            if template.codec_context.name == "prores":
                stream.codec_context.codec_tag = "ap4h"
            if template.codec_context.name == "hevc":
                stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
        packets = [_timed(chain([first], segments), clip, stream)]
        notes = {}
        if source and isinstance(clip, Video):
            tracks = Tracks(source, clip.stream_index, output, keeps_metadata)
            tracks.label(stream, source.streams[clip.stream_index])
            packets.append(tracks.packets())
            notes = tracks.notes
        output.start_encoding()
        for packet in heapq.merge(*packets, key=lambda each: (each.dts or 0) * each.time_base):
            output.mux(packet)
    return notes


def try_tracks(format: str, clip: Clip) -> None:
    """Finds any fault in the sound or the subtitles now, and not once all frames are done."""
    if not isinstance(clip, Video):
        return
    try:
        with (
            opened(clip.file) as source,
            Path(os.devnull).open("wb") as nowhere,
            av.open(nowhere, "w", _MUXERS[format]) as output,
        ):
            for packet in Tracks(source, clip.stream_index, output, keeps_metadata=False).packets():
                output.mux(packet)
    except (av.FFmpegError, ValueError) as error:
        raise damaged("a video", "its sound or its subtitles are damaged") from error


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
