"""Carries a video's sound, subtitles, chapters and tags over to its result."""

from __future__ import annotations

import heapq
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import av
from av.subtitles.subtitle import SubtitleSet

from ..core.model import Options
from ..errors import BadRequest, UnsupportedMedia
from . import captions
from .clip import damaged
from .demuxing import ENDLESS, MODERN, demuxer_of, opened, packets_of
from .encodings import is_for_browsers
from .sound import SoundConverter
from .video_reader import Video

_OWN_TAGS = {"language", "title", "filename", "mimetype"}
"""Those of a stream that are kept even when the rest, such as where it was filmed, is stripped."""
_WRITTEN_ANEW = {"encoder", "duration", "major_brand", "minor_version", "compatible_brands"}
_TEXT_CODECS = {"mp4": "mov_text", "mov": "mov_text", "webm": "webvtt", "matroska": "ass"}
_HEARD_IN_BROWSERS = {"aac", "mp3"}
_ADTS_KIND = 0xFFF0FDC0
_SURROGATE = re.compile("[\udc80-\udcff]")
_MILLISECOND = Fraction(1, 1000)

Carry = Callable[[Any], Iterable[Any]]
"""Turns a packet of the source, or None at its end, into packets of the result."""


class Tracks:
    """A stream is copied packet for packet if it suits the result, and else converted."""

    def __init__(self, source: Any, video: Video, output: Any, options: Options) -> None:
        self._source, self._video, self._output, self._options = source, video, output, options
        self._end = video.index.times[-1] * video.index.time_base
        self._carriers: dict[int, Carry] = {}
        self._converters: list[SoundConverter] = []
        self._captions: Iterable[Any] = ()
        self._told: list[str] = []
        self._has_readable_sound = any(map(_is_readable, source.streams.audio))
        output.metadata.update(self._tags(source.metadata, set()))
        output.set_chapters([c | {"metadata": _valid(c["metadata"])} for c in source.chapters()])
        for stream in source.streams:
            name = stream.name if stream.type == "data" else ""
            is_menu = name == "dvd_nav_packet" or (name == "bin_data" and source.chapters())
            if stream.index != video.index.stream_index and not is_menu:
                self._add(stream)

    @property
    def notes(self) -> dict[str, str]:
        """They are complete once all packets are taken."""
        skipped = sum(converter.skipped for converter in self._converters)
        told = self._told + [f"{skipped} damaged packets of sound became silence"] * bool(skipped)
        return {"Streams": "; ".join(dict.fromkeys(told))} if told else {}

    def add_captions_as_text(self) -> None:
        """For a codec whose frames cannot carry them."""
        decoder: Any = av.CodecContext.create("cc_dec", "r")
        decoder.options = {"pkt_timebase": str(_MILLISECOND)}
        _, convert = self._text_converter(decoder)
        packets = captions.as_packets(self._video.captions, self._end)
        self._captions = (line for packet in packets for line in convert(packet))
        self._told.append("closed captions became subtitles")

    def packets(self) -> Iterator[Any]:
        return in_order(self._carried(), self._captions)

    def _carried(self) -> Iterator[Any]:
        for packet in packets_of(self._source, self._video.index.origin) if self._carriers else ():
            if carry := self._carriers.get(packet.stream_index):
                yield from carry(packet)
        for carry in self._carriers.values():
            yield from carry(None)
        if any(each.skipped > each.heard for each in self._converters):
            raise damaged("a video", "its sound is damaged")

    @cached_property
    def _changing(self) -> set[int]:
        """The streams of a broadcast's AAC whose packets state more than one rate or layout."""
        kinds = defaultdict[int, set[int]](set)
        if demuxer_of(self._video.file) in ENDLESS:
            with opened(self._video.file, self._video.index.max_pixels) as source:
                for packet in packets_of(source, 0):
                    if packet.stream.type == "audio":
                        header = int.from_bytes(memoryview(packet)[:4])
                        kinds[packet.stream_index].add(header & _ADTS_KIND)
        return {index for index, found in kinds.items() if len(found) > 1}

    def _add(self, stream: Any) -> None:
        muxer, codec = self._output.format.name, stream.codec_context
        is_readable = _is_readable(stream)
        name = codec.codec.canonical_name if is_readable else ""
        is_unheard = is_for_browsers(self._options) and name not in _HEARD_IN_BROWSERS
        if stream.type == "attachment" and muxer == "matroska":  # such as a subtitle's font
            self._output.add_stream_from_template(stream)
        elif is_readable and stream.type == "audio" and is_unheard:
            self._convert_sound(stream, "not every browser plays it")
        elif name == "aac" and stream.index in self._changing:
            self._convert_sound(stream, "its kind changes midway")
        elif is_readable and _fits(stream, muxer):
            new = self._output.add_stream_from_template(stream, opaque=True)
            self._follow(stream, new, _copier(new))
        elif is_readable and stream.type == "audio":
            self._convert_sound(stream, f"{muxer} cannot hold it")
        elif is_readable and codec.codec.text_sub:
            self._follow(stream, *(made := self._text_converter(codec)))
            self._say_converted("subtitles", stream, made[0], f"{muxer} cannot hold it")
        elif is_readable:
            raise BadRequest(
                f"The video's subtitles are pictures ({name}), which {muxer} cannot hold. "
                "Ask for mkv, or remove them first: `ffmpeg -i IN -c copy -sn OUT`."
            )
        # Phones add spatial sound that FFmpeg cannot read, beside the same sound in stereo. And a
        # broadcast may list sound that it never sends.
        elif stream.type == "audio" and not (self._has_readable_sound or codec):
            raise UnsupportedMedia(
                "The codec of the video's sound cannot be read, so the result would be silent. "
                "Export it with AAC, or remove the sound first: `ffmpeg -i IN -c copy -an OUT`."
            )
        else:
            name = f" ({codec.name})" if codec else ""
            self._told.append(f"a further {stream.type} stream{name} was left out")

    def _convert_sound(self, stream: Any, reason: str) -> None:
        # The older containers let a recording start and end within a packet.
        skips_damage = demuxer_of(self._video.file) not in MODERN
        converter = SoundConverter(stream, self._output, float(self._end), skips_damage)
        self._converters.append(converter)
        self._follow(stream, converter.new, converter)
        self._say_converted("sound", stream, converter.new, reason)

    def _text_converter(self, decoder: Any) -> tuple[Any, Carry]:
        decoder.open()
        new = self._output.add_stream(_TEXT_CODECS[self._output.format.name])
        new.codec_context.subtitle_header = decoder.subtitle_header
        new.time_base = new.codec_context.time_base = _MILLISECOND

        def convert(packet: Any) -> Iterator[Any]:
            for line in (lines := packet and decoder.decode2(packet)) or ():
                made = new.codec_context.encode_subtitle(SubtitleSet.create(line.ass, 0, 0))
                made.stream, made.time_base, made.duration = (
                    new,
                    _MILLISECOND,
                    lines.end_display_time,
                )
                made.pts = made.dts = round(lines.pts / 1000)
                yield made

        return new, convert

    def _follow(self, stream: Any, new: Any, carry: Carry) -> None:
        self._carriers[stream.index] = carry
        self.label(new, stream)

    def label(self, new: Any, stream: Any) -> None:
        new.metadata.update(self._tags(stream.metadata, _OWN_TAGS))
        new.disposition = int(stream.disposition)

    def _tags(self, tags: dict[str, str], always: set[str]) -> dict[str, str]:
        lowered = {name.lower(): text for name, text in _valid(tags).items()}
        keeps_all = self._options.metadata == "keep"
        kept = lowered.keys() - _WRITTEN_ANEW - {"alpha_mode"} if keeps_all else always
        return {name: text for name, text in lowered.items() if name in kept}

    def _say_converted(self, what: str, stream: Any, new: Any, reason: str) -> None:
        old, made = (each.codec_context.codec.canonical_name for each in (stream, new))
        self._told.append(f"{what} converted from {old} to {made}, because {reason}")


def in_order(*packets: Iterable[Any]) -> Iterator[Any]:
    return heapq.merge(*packets, key=lambda each: (each.dts or 0) * each.time_base)


def _is_readable(stream: Any) -> bool:
    codec = stream.codec_context
    return bool(codec and (stream.type == "subtitle" or (stream.type == "audio" and codec.rate)))


def _valid(tags: dict[str, str]) -> dict[str, str]:
    """PyAV 19 would write back bytes that are not UTF-8, which no container allows."""
    return {_SURROGATE.sub("\ufffd", k): _SURROGATE.sub("\ufffd", text) for k, text in tags.items()}


def _fits(stream: Any, muxer: str) -> bool:
    """Some muxers claim a codec that they then refuse, so a header is written to find out."""
    if muxer == "mp4" and stream.codec_context.name.startswith("pcm_"):
        return False  # it fails only at the end, if the channels have no names
    try:
        with av.open(io.BytesIO(), "w", muxer) as trial:
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return False
    return True


def _copier(new: Any) -> Carry:
    earlier = None

    def copy(packet: Any) -> Iterator[Any]:
        nonlocal earlier
        if packet is None:
            return
        # Recorders repeat or omit a time now and then. Players do not mind, but a muxer does.
        time = packet.pts if packet.dts is None else packet.dts
        if new.type == "audio" and (time is None or (earlier is not None and time <= earlier)):
            packet.pts = packet.dts = time = 0 if earlier is None else earlier + 1
        packet.stream, earlier = new, time
        yield packet

    return copy
