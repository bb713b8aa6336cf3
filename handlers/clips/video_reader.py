"""Reads MP4, MOV, WebM and MKV through PyAV.

`Video` lists a file's packets without decoding them, and cuts out those that a segment needs.
`frames_in` decodes such a cut, in whichever process runs the model.
"""

from __future__ import annotations

import errno
import io
import threading
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import chain, groupby, islice
from typing import IO, Any

import av
import av.filter
import av.logging
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from ..blobs import sniff
from ..core.limits import Limits
from ..errors import FileError, TooLarge, UnsupportedMedia
from ..images.decode import hdr
from ..images.decode.develop import develop
from ..images.decode.raster import Raster
from ..images.picture import Picture, Pixels
from .clip import BT709, Clip, StreamInfo, boxes, damaged

_EXACTLY = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""EXIF's number for the top left corner of each display matrix."""

_BT601 = 6
_MATRICES = {1, 4, 5, 6, 7, 9}
"""Those that FFmpeg's scaler can apply."""
_UNSTATED = {0, 2, 3}
_SEGMENT_BYTES = 32 * 2**20
_MOST_CUT_BYTES = 2**30
_MOST_DECODED_IN_VAIN = 8
"""For each frame of a segment, so that time stays linear even in a clip with a single keyframe."""
_SAMPLES_OF_HDR, _MOST_DECODED_FOR_HDR = 8, 250
_MOST_BOXES = 10**6
_LEAST_DEINTERLACED_SIDE = 8
_OPAQUE = 0.99
"""A lossy codec's opaque alpha falls a little short of the peak."""
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__[:3] == "18." else {}
"""PyAV 18 raises on a tag that is not UTF-8 unless it is told otherwise. Later ones never do."""
_listening = threading.Lock()


class _Cursor:
    """A place of its own in a file. Several demuxers read one file by turns."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def read(self, size: int) -> bytes:
        self._file.seek(self._position)
        self._position += len(content := self._file.read(size))
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position


@contextmanager
def opened(file: IO[bytes], max_pixels: int = 2**31 - 1) -> Iterator[InputContainer]:
    """Only two demuxers are ever used, and they may open nothing else: no playlist, no URL."""
    file.seek(0)
    demuxer = "matroska" if sniff.video_format(file.read(1024)) in {"webm", "mkv"} else "mov"
    options = {"protocol_whitelist": "none", "max_pixels": str(min(max_pixels, 2**31 - 1))}
    with av.open(_Cursor(file), "r", demuxer, options, **_ANY_TAGS) as container:
        yield container


@contextmanager
def _explaining(place: str = "") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, OverflowError) as error:
        if not isinstance(error, av.FFmpegError | OverflowError) and error.errno != errno.EINVAL:
            raise FileError(f"Cannot read the video: {error.strerror}. Check its disk.") from error
        raise damaged("a video", f"its data is damaged or cut short{place}") from error


class Video(Clip):
    is_video = True

    def __init__(self, file: IO[bytes], limits: Limits, max_side: int | None) -> None:
        self.file, self.notes, self._lead = file, {}, 0
        self._cut_without_lead: set[int] = set()
        self._max_pixels = 2 * limits.settings.max_pixels  # a decoder pads its frames
        if _is_cut_short(file):
            raise damaged("a video", "it is cut short")
        with _explaining(), opened(file, self._max_pixels) as container:
            stream = _picture_stream(container)
            self.stream_index, self.time_base = stream.index, _fraction(stream.time_base)
            limits.admit(stream.codec_context.width, stream.codec_context.height, max_side)
            seconds = (stream.duration or 0) * self.time_base
            limits.admit_clip(stream.frames, float(seconds) or (container.duration or 0) / 1e6)
            self._list_packets(container, stream, limits)
            self.has_sound = bool(container.streams.audio)
            aspect = _fraction(stream.sample_aspect_ratio or 1)
            has_alpha = _has_webm_alpha(stream)
        limits.admit_clip(len(self), float((self.times[-1] - self.times[0]) * self.time_base))
        self._packets, self._held = self._demux(), deque[tuple[int, Any]]()
        self.info = self._info(aspect if 1 / 8 <= aspect <= 8 else Fraction(1), has_alpha)

    def split(self, most: int) -> list[range]:
        """A segment ends at a keyframe if one is near, since the next then decodes none in vain."""
        segments, start = [], 0
        weights = np.cumsum(self._sizes[self._positions])
        while start < len(self):
            light = int(np.searchsorted(weights, weights[start] + _SEGMENT_BYTES)) - start
            in_vain = int(self._positions[start]) - self._keyframe_for(start, 0)
            length = max(1, min(most, light), in_vain // _MOST_DECODED_IN_VAIN)
            stop = min(start + length, len(self))
            before = int(np.searchsorted(self._key_frames, stop, "right"))
            if stop < len(self) and before and self._key_frames[before - 1] > start + length // 2:
                stop = int(self._key_frames[before - 1])
            segments.append(range(start, stop))
            start = stop
        return segments

    def cut(self, frames: range) -> list[bytes]:
        """A small video, in which each frame's time in milliseconds is its number plus one."""
        first = self._keyframe_for(frames.start, self._lead)
        self._cut_without_lead.discard(frames.start)
        if first > self._keyframe_for(frames.start, 1):
            self._cut_without_lead.add(frames.start)
        last = int(self._positions[frames.start : frames.stop].max())
        if self._sizes[first : last + 1].sum() > _MOST_CUT_BYTES:
            raise TooLarge(
                f"The video has over {_MOST_CUT_BYTES >> 20:,} MiB between two keyframes. "
                "Export it with a keyframe every few seconds."
            )
        if self._held and self._held[0][0] > first:
            self.close()
        with _explaining():
            while not self._held or self._held[-1][0] < last:
                self._held.append(next(self._packets))
                while self._held and self._held[0][0] < first:
                    self._held.popleft()
            while self._held[0][0] < first:
                self._held.popleft()
            return [self._packed([each for each in self._held if each[0] <= last])]

    def weights(self) -> tuple[Pixels, Pixels]:
        return self._sizes[self._positions], self._sizes[self._positions]

    def is_transparent(self) -> bool:
        scaler = VideoReformatter()
        for span in self.split(len(self)):
            for frame in _decoded(self.cut(span)[0], span, self._max_pixels, 1):
                alpha = _samples(frame, self.info, scaler)[..., 3]
                if alpha.min() < _OPAQUE * np.iinfo(alpha.dtype).max:
                    return True
        return False

    def start_earlier(self, frames: range) -> bool:
        """Some encoders mark keyframes from which the picture takes a while to recover."""
        self._lead = 1
        return frames.start in self._cut_without_lead

    def close(self) -> None:
        self._held.clear()
        self._packets.close()  # type: ignore[attr-defined]
        self._packets = self._demux()  # which opens nothing until a cut needs it

    def _list_packets(self, container: InputContainer, stream: Any, limits: Limits) -> None:
        times, sizes, flags, durations = array("q"), array("q"), array("b"), array("q")
        with _complaints() as complaints:
            for packet in container.demux():
                if packet.is_corrupt:
                    raise damaged("a video", "it is cut short")
                if packet.size and packet.stream.index == stream.index:
                    guess = packet.dts or (times[-1] + 1 if times else 0)
                    times.append(guess if packet.pts is None else packet.pts)
                    sizes.append(packet.size)
                    durations.append(packet.duration or 0)
                    flags.append(packet.is_keyframe + 2 * _is_hidden(packet))
                    limits.admit_clip(len(times), 0)
                    self._check_parameters(packet)
        # After damage, Matroska's reader skips to the next sound part and only logs that.
        if any("matroska" in name for _, name, _ in complaints):
            raise damaged("a video", "its data is damaged or cut short")
        stamps, kinds, self._sizes = (np.array(each, np.int64) for each in (times, flags, sizes))
        shown = np.flatnonzero(kinds < 2)
        if not len(shown):
            raise damaged("a video", "it has no frame")
        self._positions = shown[np.argsort(stamps[shown], kind="stable")]
        """Each frame's place among the packets."""
        self._numbers = np.full(len(stamps), -1)
        self._numbers[self._positions] = np.arange(len(shown))
        self._keys = np.union1d([0], np.flatnonzero(kinds & 1))
        starts = stamps[self._positions]
        self._key_frames = np.maximum.accumulate(np.searchsorted(starts, stamps[self._keys]))
        """The first frame that can be decoded from each keyframe."""
        gap = (starts[-1] - starts[0]) // (len(starts) - 1) if len(starts) > 1 else 0
        end = starts[-1] + max(durations[self._positions[-1]] or gap, 1)
        self.times = array("q", np.append(starts, end).tobytes())

    def _check_parameters(self, packet: Any) -> None:
        if packet.has_sidedata("new_extradata"):
            new = bytes(packet.get_sidedata("new_extradata"))
            if new != packet.stream.codec_context.extradata:
                raise UnsupportedMedia(
                    "The video is joined from parts that were encoded in different ways. "
                    "Export it anew as one, or send the parts."
                )

    def _keyframe_for(self, frame: int, lead: int) -> int:
        index = int(np.searchsorted(self._key_frames, frame, "right")) - 1 - lead
        return int(self._keys[max(index, 0)])

    def _demux(self) -> Iterator[tuple[int, Any]]:
        with opened(self.file, self._max_pixels) as container:
            self._stream = container.streams[self.stream_index]
            yield from enumerate(each for each in container.demux(self._stream) if each.size)

    def _packed(self, packets: list[tuple[int, Any]]) -> bytes:
        file = io.BytesIO()
        # QuickTime's lossless codecs do not fit into Matroska. They never reorder frames.
        muxer = "mov" if self._stream.codec_context.name in {"png", "qtrle"} else "matroska"
        with av.open(file, "w", muxer, container_options={"avoid_negative_ts": "disabled"}) as cut:
            try:
                stream = cut.add_stream_from_template(self._stream, opaque=True)
            except ValueError:
                raise _unreadable(self._stream) from None
            stream.time_base = unit = Fraction(1, 1000)
            stream.metadata.update(self._stream.metadata)
            for position, packet in packets:
                # Matroska stores no decoding times, and takes any that do not fall.
                packet.pts, packet.dts = int(self._numbers[position]) + 1, 0
                if muxer == "mov":
                    packet.pts = packet.dts = packet.pts or position - len(self._numbers)
                packet.stream, packet.time_base, packet.duration = stream, unit, 1
                cut.mux(packet)
        return file.getvalue()

    def _info(self, aspect: Fraction, has_alpha: bool) -> StreamInfo:
        # Only a frame that comes straight from the file shows its display matrix.
        with _explaining(), opened(self.file, self._max_pixels) as container:
            frame: Any = next(container.decode(container.streams[self.stream_index]), None)
        if frame is None:
            raise damaged("a video", "none of its frames can be decoded")
        is_hd = frame.width >= 1280 or frame.height >= 720
        is_yuv = frame.format.name.startswith("yuv")
        is_full_range = frame.color_range == ColorRange.JPEG or "yuvj" in frame.format.name
        seconds = (self.times[-1] - self.times[0]) * self.time_base
        info = StreamInfo(
            frame.width,
            frame.height,
            float(len(self) / seconds),
            is_deep=frame.format.components[0].bits > 8,
            may_have_alpha=has_alpha or any(part.is_alpha for part in frame.format.components),
            orientation=_orientation(frame),
            pixel_aspect=aspect.limit_denominator(8000).as_integer_ratio(),
            # Players guess in the same way.
            matrix=frame.colorspace
            if frame.colorspace in _MATRICES
            else BT709
            if is_hd
            else _BT601,
            is_full_range=is_full_range and is_yuv,
            primaries=BT709 if frame.color_primaries in _UNSTATED else frame.color_primaries,
            transfer=BT709 if frame.color_trc in _UNSTATED else frame.color_trc,
        )
        if frame.interlaced_frame:
            self.notes["Interlaced"] = "deinterlaced, at its own frame rate"
        if info.transfer not in hdr.CURVES:
            return info
        keys = self._key_frames[self._key_frames < len(self)]
        keys = keys[:: -(-len(keys) // _SAMPLES_OF_HDR)]
        spans = [range(n, n + 1) for n in keys]
        if len(keys) < _SAMPLES_OF_HDR // 2:  # a short clip's one keyframe may be its darkest
            length = min(len(self), _MOST_DECODED_FOR_HDR)
            spans.append(range(0, length, -(-length // _SAMPLES_OF_HDR)))
        decoded = (_decoded(self.cut(span)[0], span, self._max_pixels, 1) for span in spans)
        frames = chain([frame], chain.from_iterable(decoded))
        samples = (_samples(each, info, VideoReformatter())[..., :3] for each in frames)
        peak = max(hdr.peak_of(each, info.primaries, info.transfer) for each in samples)
        return replace(info, hdr_peak=peak)


def _fraction(ratio: Any) -> Fraction:
    """PyAV 19 has its own type, which rounds and lacks most methods."""
    return Fraction(ratio.numerator, ratio.denominator)


def _orientation(frame: Any) -> int:
    if not (found := frame.side_data.get("DISPLAYMATRIX")):
        return 1
    corner = np.frombuffer(bytes(found), np.int32)[[0, 1, 3, 4]].astype(float)
    rounded = np.rint(corner / max(np.abs(corner).max(), 1)).astype(int)
    return ORIENTATIONS.get(tuple(rounded.tolist()), 1)


def frames_in(
    cut: bytes, frames: range, info: StreamInfo, max_pixels: int, threads: int, as_srgb: bool
) -> Iterator[tuple[int, Picture]]:
    """Upright pictures, each with its number. Unless `as_srgb`, a wide gamut is left as it is."""
    scaler = VideoReformatter()
    for frame in _deinterlaced(_decoded(cut, frames, 2 * max_pixels, threads)):
        raster = Raster.interleaved(_samples(frame, info, scaler))
        raster.orientation, raster.hdr_peak = info.orientation, info.hdr_peak
        if as_srgb or info.hdr_peak is not None:
            raster.cicp = info.primaries, info.transfer
        if (frame.width, frame.height) != (info.width, info.height):
            raster.notes["Resized"] = "the frames change their size, and all got the first one's"
        yield (frame.pts or 0) - 1, develop(raster)


def _decoded(cut: bytes, frames: range, max_pixels: int, threads: int) -> Iterator[av.VideoFrame]:
    place = f" between frames {frames.start + 1:,} and {frames.stop:,}"
    with _explaining(place), io.BytesIO(cut) as file, opened(file, max_pixels) as container:
        stream = container.streams.video[0]
        decoder: Any = stream.codec_context
        if _has_webm_alpha(stream):  # FFmpeg's own decoders leave it out
            name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(decoder.name)
            decoder = av.CodecContext.create(name, "r") if name else decoder
        decoder.thread_type, decoder.thread_count = "FRAME", threads
        decoder.options = {"max_pixels": str(min(max_pixels, 2**31 - 1))}
        for packet in container.demux(stream):
            for frame in decoder.decode(packet):
                frame.pts = round(1000 * (frame.pts or 0) * (stream.time_base or 0))
                if frame.pts - 1 in frames:
                    if frame.is_corrupt:
                        raise damaged("a video", f"its frame {frame.pts:,} is damaged")
                    yield frame


def _deinterlaced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """A model would take the comb that two fields make for detail, and sharpen it for good."""
    runs = groupby(frames, lambda f: (f.interlaced_frame, f.width, f.height, f.format.name))
    for (is_interlaced, width, height, pixels), run in runs:
        if not is_interlaced or min(width, height) < _LEAST_DEINTERLACED_SIDE:
            yield from run
            continue
        # bwdif keeps the detail of what stands still, and takes a lone frame to stand still.
        first = list(islice(run, 2))
        name, mode = ("bwdif", "send_frame") if len(first) > 1 else ("estdif", "frame")
        graph, numbers = av.filter.Graph(), deque[int | None]()
        graph.threads = 1
        graph.link_nodes(
            graph.add_buffer(width=width, height=height, format=pixels, time_base=Fraction(1)),
            graph.add(name, mode=mode),
            graph.add("buffersink"),
        ).configure()
        for frame in chain(first, run, [None]):
            numbers.extend([frame.pts] if frame else [])
            graph.vpush(frame)
            if len(numbers) > (1 if frame else 0):  # it needs each frame's successor
                made = graph.vpull()
                made.pts = numbers.popleft()
                yield made


def _samples(frame: av.VideoFrame, info: StreamInfo, scaler: VideoReformatter) -> Pixels:
    if not frame.format.is_rgb:
        frame.colorspace = info.matrix
    layouts = ("rgb48le", "rgba64le") if info.is_deep else ("rgb24", "rgba")
    size, layout = (info.width, info.height), layouts[info.may_have_alpha]
    rgb = scaler.reformat(
        frame, *size, layout, interpolation=_EXACTLY, dst_color_range=ColorRange.JPEG, threads=1
    )
    return np.require(rgb.to_ndarray(), requirements=["C", "W"])


def _picture_stream(container: InputContainer) -> Any:
    moving = (s for s in container.streams.video if not s.disposition & Disposition.attached_pic)
    if not (stream := next(moving, None)):
        raise UnsupportedMedia("The file has no picture, only sound or data. Send a video.")
    if not stream.codec_context:
        raise _unreadable(stream)
    return stream


def _is_hidden(packet: Any) -> bool:
    """Whether it is there only for other frames to refer to, or an edit list has cut it out."""
    codec, content = packet.stream.codec_context.name, memoryview(packet)
    if packet.is_discard:
        return True
    if codec == "vp8":
        return not content[0] & 0x10
    if codec == "vp9" and content[-1] & 0xE0 != 0xC0:  # else it is several frames, and shows one
        shift = content[0] & 0x30 == 0x30  # profile 3 has one more bit before these two
        return not content[0] & (0x0A >> shift)
    return False


def _has_webm_alpha(stream: Any) -> bool:
    return "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))


def _unreadable(stream: Any) -> UnsupportedMedia:
    name = stream.codec_context.name if stream.codec_context else "unknown"
    return UnsupportedMedia(
        f"The video's codec ({name}) cannot be read. Export it as H.264, HEVC, VP9, AV1 or ProRes."
    )


def _is_cut_short(file: IO[bytes]) -> bool:
    """FFmpeg reads what there is, and says nothing. But both containers state their length."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if sniff.video_format(head := file.read(1024)) not in {"webm", "mkv"}:
        found = zip(range(_MOST_BOXES), boxes(file, 0, size), strict=False)
        return any(end > size for _, (name, _, end) in found if name in {b"moov", b"moof", b"mdat"})
    start = head.find(b"\x18\x53\x80\x67") + 4
    if not 4 <= start < len(head):
        return False
    digits = 9 - head[start].bit_length()
    unknown = 2 ** (7 * digits) - 1  # which a live recording states
    length = int.from_bytes(head[start : start + digits], "big") & unknown
    return length != unknown and start + digits + length > size


@contextmanager
def _complaints() -> Iterator[list[tuple[int, str, str]]]:
    """The errors that FFmpeg logs in this thread. Its settings for that are global."""
    with _listening:
        level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            with av.logging.Capture() as lines:
                yield lines
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips)
