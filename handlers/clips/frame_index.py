"""Finds which packet holds each of a video's frames, when it is shown, and how large it is."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition

from ..core.limits import Limits
from ..errors import UnsupportedMedia
from ..images.picture import Pixels
from . import demuxing
from .clip import damaged
from .demuxing import ENDLESS, MODERN, cut_short, fraction, opened

_NO_TIME = -(2**63)
_CAPTIONS, _CAPTIONS_WITHIN = re.compile(rb"GA94\x03"), 4096
_KEYFRAMES_IN_A_ROW = 32
"""Where every frame is a keyframe, one in so many shows the size."""
_PACKETS_OF_A_FRAME = 2
_MISSING_SECONDS = {"mxf": 0.1, "flv": 1}
"""These state only their duration. A file that falls short of it by more was cut off."""
_STEADY_FRAMES, _MOST_STRAY_FRAMES = 32, 3


class FrameIndex:
    """The packets of an ordinary MP4 or MKV tell nearly all. Any other video is decoded once.

    There a packet may be one field, two frames or none, and may lack its time or have another's.
    """

    sizes: Pixels
    """Each packet's, in bytes."""
    keys: Pixels
    """The positions of the packets from which decoding can start."""

    def __init__(self, file: IO[bytes], limits: Limits, max_side: int | None) -> None:
        self._file, self._demuxer = file, demuxing.demuxer_of(file)
        self.max_pixels = 2 * limits.settings.max_pixels  # a decoder pads its frames
        self.notes: dict[str, str] = {}
        self.shapes: dict[tuple[int, int], Fraction] = {}
        """The shape of a pixel at each size that the frames have."""
        self.captions: dict[int, bytes] = {}
        """By their packet's position."""
        self.first: Any = None
        """The first frame. Only one that comes straight from the file shows its display matrix."""
        self.is_interlaced = self.was_decoded = False
        if demuxing.is_shorter_than_stated(file):
            raise cut_short()
        with demuxing.complaints() as complaints, opened(file, self.max_pixels) as container:
            # Opening reads ahead, and so may meet the end of a live recording.
            complaints[:] = [line for line in complaints if "prematurely" in line[2]]
            stream = _picture_stream(container)
            self._read_header(container, stream)
            limits.admit(
                stream.codec_context.width or 1, stream.codec_context.height or 1, max_side
            )
            if self._demuxer in MODERN:
                seconds = float((stream.duration or 0) * self.time_base)
                limits.admit_clip(stream.frames, seconds or (container.duration or 0) / 1e6)
            stamps, durations, shown, is_plain = self._list(container, stream, limits)
            step = max(1, round(1 / (fraction(stream.guessed_rate or 25) * self.time_base)))
        # After damage, Matroska's reader skips to the next sound part and only logs that.
        if faults := [text for _, name, text in complaints if "matroska" in name]:
            is_cut = "prematurely" in faults[0]
            raise cut_short() if is_cut else damaged("a video", "its data is damaged or cut short")
        if not len(shown):
            raise damaged("a video", "it has no frame")
        if is_plain and self._sample():
            self.positions = shown[np.argsort(stamps[shown], kind="stable")]
            """Each frame's place among the packets."""
            self.keys = np.union1d([0], self.keys)
        else:
            self.positions, self.was_decoded = self._decode_all(), True
        self.numbers = np.full(len(self.sizes), -1)
        """Each packet's frame, or -1."""
        self.numbers[self.positions] = np.arange(len(self.positions))
        is_rough = self._demuxer in {"mpeg", "mpegvideo"}
        self.times = _times(stamps[self.positions], durations[self.positions], step, is_rough)
        shown_as = np.where(self.numbers < 0, len(self.positions), self.numbers)
        following = np.minimum.accumulate(shown_as[::-1])[::-1]
        firsts = np.where(self.numbers < 0, following, shown_as)[self.keys]
        self.key_frames = np.maximum.accumulate(firsts)
        """The first frame that can be decoded from each keyframe."""

    def packets(self) -> Iterator[tuple[int, Any]]:
        """The picture's, each with its position."""
        with opened(self._file, self.max_pixels) as container:
            every = demuxing.packets_of(container, self.origin)
            yield from enumerate(each for each in every if each.stream_index == self.stream_index)

    def _read_header(self, container: InputContainer, stream: Any) -> None:
        self.stream_index, self.time_base = stream.index, fraction(stream.time_base)
        self.origin = 0 if self._demuxer in MODERN else (container.start_time or 0) / 1e6
        """A broadcast's clock may start at any hour, and players count from there."""
        self.has_sound = bool(container.streams.audio)
        self.has_webm_alpha = has_webm_alpha(stream)
        self.pixel_aspect = fraction(stream.sample_aspect_ratio or 1)
        self.codec, self.field_order = stream.codec_context.name, stream.codec_context.field_order

    def _list(
        self, container: InputContainer, stream: Any, limits: Limits
    ) -> tuple[Pixels, Pixels, Pixels, bool]:
        """Returns the packets' times and durations, those that are shown, and if that is sure."""
        rows, end = array("q"), 0.0
        is_plain = self._demuxer in MODERN and self.codec != "mpeg4"  # DivX packs two frames in one
        for packet in demuxing.packets_of(container, self.origin):
            if packet.is_corrupt and self._demuxer not in ENDLESS:
                raise cut_short()
            end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index:
                time, duration = _NO_TIME if packet.pts is None else packet.pts, packet.duration
                rows.extend([time, duration or 0, packet.size, packet.is_keyframe, _shows(packet)])
                limits.admit_clip(len(rows) // 5, 0)
                is_plain &= not _CAPTIONS.search(packet, 0, _CAPTIONS_WITHIN)
        stated = (container.duration or 0) / 1e6
        if stated > end + self.origin + _MISSING_SECONDS.get(self._demuxer, np.inf):
            raise cut_short()
        stamps, durations, self.sizes, keys, shown = np.array(rows, np.int64).reshape(-1, 5).T
        self.keys = np.flatnonzero(keys) if keys.any() else np.zeros(1, np.int64)
        # What was copied out of an AVI has its times in the order of decoding.
        is_reordered = (stamps[1:] < stamps[:-1]).any()
        is_plain &= _NO_TIME not in stamps and (
            is_reordered or not stream.codec_context.has_b_frames
        )
        return stamps, durations, np.flatnonzero(shown), bool(is_plain)

    def _sample(self) -> bool:
        """Looks at the keyframes, where a size changes. Returns whether that was enough."""
        is_apart = np.diff(self.keys, prepend=-2) > 1
        is_due = (self.keys < _KEYFRAMES_IN_A_ROW) | (self.keys % _KEYFRAMES_IN_A_ROW == 0)
        wanted = set(self.keys[is_apart | is_due].tolist())
        for position, packet, decoder in self._fed():
            if position in wanted:
                with suppress(av.FFmpegError):  # damage is named when its frame is due
                    for frame in [*decoder.decode(packet), *decoder.decode(None)]:
                        self._note(frame, decoder)
                decoder.flush_buffers()
                wanted.remove(position)
            if self.is_interlaced or self.captions or not wanted:
                break
        return bool(self.first) and not (self.is_interlaced or self.captions)

    def _decode_all(self) -> Pixels:
        """Returns the position of each frame's packet."""
        self.first, self.captions, shown, keys = None, {}, array("q"), array("q")
        is_endless, count = self._demuxer in ENDLESS, len(self.sizes)
        for position, frame in self._frames():
            if frame and not frame.is_corrupt:
                shown.append(position)
                keys.extend([position] * frame.key_frame)
            elif is_endless and position >= len(self.sizes) - _PACKETS_OF_A_FRAME:
                count = min(count, position)
                self.notes["End"] = "the stream stops within a frame, which was left out"
            elif shown or not is_endless:
                raise damaged("a video", f"its frame {len(shown) + 1:,} is damaged")
        positions = np.array(shown, np.int64)
        if not len(positions := positions[positions < count]):
            raise damaged("a video", "none of its frames can be decoded")
        if positions.min():
            self.notes["Start"] = "what comes before the first keyframe cannot be decoded"
        self.sizes = self.sizes[:count]
        self.keys = np.union1d(self.keys[:1], np.intersect1d(self.keys[self.keys < count], keys))
        return positions

    def _frames(self) -> Iterator[tuple[int, Any]]:
        """Each with its packet's position. None stands for a packet that cannot be decoded."""
        for position, packet, decoder in self._fed():
            is_last = position == len(self.sizes) - 1
            for each in [packet] * int(position >= self.keys[0]) + [None] * is_last:
                try:
                    frames = decoder.decode(each)
                except av.FFmpegError:
                    yield position, None
                    continue
                for frame in frames:
                    self._note(frame, decoder)
                    yield position if frame.pts is None else frame.pts, frame

    def _fed(self) -> Iterator[tuple[int, Any, Any]]:
        """Each packet, with its position for a time, and a decoder that spares some effort."""
        for position, packet in self.packets():
            decoder = packet.stream.codec_context
            if not position:
                most = str(min(self.max_pixels, demuxing.ANY_SIZE))
                decoder.options = {"max_pixels": most, "skip_loop_filter": "all"}
                decoder.thread_count = 1  # with more, damage is reported late or never
            packet.pts, packet.dts = position, None
            yield position, packet, decoder

    def _note(self, frame: Any, decoder: Any) -> None:
        self.first = self.first or frame
        if (frame.width, frame.height) not in self.shapes:
            self.shapes[frame.width, frame.height] = fraction(decoder.sample_aspect_ratio or 1)
        self.is_interlaced |= bool(frame.interlaced_frame)
        if captions := side_data(frame, "A53_CC"):
            self.captions[frame.pts] = captions


def side_data(frame: Any, name: str) -> bytes:
    """`frame.side_data` would tie the frame into a cycle, which only a collection frees."""
    return bytes(SideDataContainer(frame).get(name) or b"")  # type: ignore[call-arg]


def _times(stamps: Pixels, durations: Pixels, step: int, is_rough: bool) -> array[int]:
    """When each frame starts and the last one ends. Those with no time get one from the others.

    A VOB states one time a sector, and FFmpeg's guesses at the others stray by a frame or two.
    """
    lengths = np.where(durations > 0, durations, step)
    steady, known = np.cumsum(lengths) - lengths, np.flatnonzero(stamps != _NO_TIME)
    lag = (stamps[known] if is_rough else np.sort(stamps[known])) - steady[known]
    if is_rough and len(lag):
        for some in np.array_split(lag, len(lag) // _STEADY_FRAMES or 1):
            strays = np.rint((some - np.sort(some)[len(some) // 2]) / step).astype(np.int64)
            if np.mean(strays == 0) > 0.5:  # else the rate varies
                some -= step * strays * (abs(strays) <= _MOST_STRAY_FRAMES)
    if len(known) < len(stamps):
        lag = np.interp(np.arange(len(stamps)), known, lag) if len(known) else 0 * steady
    starts = np.sort(steady + lag.round().astype(np.int64))
    gap = (starts[-1] - starts[0]) // (len(starts) - 1) if len(starts) > 1 else 0
    return array("q", np.append(starts, starts[-1] + max(durations[-1] or gap, 1)).tobytes())


def _picture_stream(container: InputContainer) -> Any:
    moving = (s for s in container.streams.video if not s.disposition & Disposition.attached_pic)
    if not (stream := next(moving, None)):
        raise UnsupportedMedia("The file has no picture, only sound or data. Send a video.")
    if not stream.codec_context:
        raise UnsupportedMedia(
            "The video's codec cannot be read. Export it as H.264, HEVC, VP9, AV1 or ProRes."
        )
    return stream


def _shows(packet: Any) -> bool:
    """Not if it is there only for other frames to refer to, or an edit list has cut it out."""
    codec, content = packet.stream.codec_context.name, memoryview(packet)
    if packet.is_discard:
        return False
    if codec == "vp8":
        return bool(content[0] & 0x10)
    if codec == "vp9" and content[-1] & 0xE0 != 0xC0:  # else it is several frames, and shows one
        shift = content[0] & 0x30 == 0x30  # profile 3 has one more bit before these two
        return bool(content[0] & (0x0A >> shift))
    return True


def has_webm_alpha(stream: Any) -> bool:
    return "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
