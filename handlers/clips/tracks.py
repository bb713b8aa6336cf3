"""Carries a video's sound, subtitles, chapters and tags over to its result."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
from av.subtitles.subtitle import SubtitleSet

from ..errors import BadRequest, UnsupportedMedia

_OWN_TAGS = {"language", "title", "filename", "mimetype"}
"""Those of a stream that are kept even when the rest, such as where it was filmed, is stripped."""
_WRITTEN_ANEW = {"encoder", "duration", "major_brand", "minor_version", "compatible_brands"}
_TEXT_CODECS = {"mp4": "mov_text", "mov": "mov_text", "webm": "webvtt", "matroska": "ass"}
_BITS_A_CHANNEL = 80_000
_SURROGATE = re.compile("[\udc80-\udcff]")
_OPUS_RATE = 48_000
_AAC_RATES = {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000}
_STANDARD_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}

Carry = Callable[[Any], Iterable[Any]]
"""Turns a packet of the source, or the empty one at its end, into packets of the result."""


class Tracks:
    """A stream is copied packet for packet if the new container can hold it, and else converted."""

    def __init__(self, source: Any, picture: int, output: Any, keeps_metadata: bool) -> None:
        self._source, self._output, self._keeps_metadata = source, output, keeps_metadata
        self._carriers: dict[int, Carry] = {}
        self._told: list[str] = []
        self._has_readable_sound = any(stream.codec_context for stream in source.streams.audio)
        output.metadata.update(self._tags(source.metadata, set()))
        output.set_chapters([c | {"metadata": _valid(c["metadata"])} for c in source.chapters()])
        for stream in source.streams:
            is_chapters = stream.type == "data" and stream.name == "bin_data" and source.chapters()
            if stream.index != picture and not is_chapters:
                self._add(stream)
        self.notes = {"Streams": "; ".join(dict.fromkeys(self._told))} if self._told else {}

    def packets(self) -> Iterator[Any]:
        streams = [self._source.streams[index] for index in self._carriers]
        for packet in self._source.demux(streams) if streams else ():
            yield from self._carriers[packet.stream.index](packet)

    def _add(self, stream: Any) -> None:
        muxer, codec = self._output.format.name, stream.codec_context
        is_readable = stream.type in {"audio", "subtitle"} and codec is not None
        if stream.type == "attachment" and muxer == "matroska":  # such as a subtitle's font
            self._output.add_stream_from_template(stream)
        elif is_readable and _fits(stream, muxer):
            new = self._output.add_stream_from_template(stream, opaque=True)
            self._follow(stream, new, _copier(new))
        elif is_readable and stream.type == "audio":
            self._convert_sound(stream, "libopus" if muxer == "webm" else "aac")
        elif is_readable and codec.codec.text_sub:
            self._convert_text(stream, _TEXT_CODECS[muxer])
        elif is_readable:
            raise BadRequest(
                f"The video's subtitles are pictures ({codec.codec.canonical_name}), which {muxer} "
                "cannot hold. Ask for mkv, or remove them first: `ffmpeg -i IN -c copy -sn OUT`."
            )
        # Phones add spatial sound that FFmpeg cannot read, beside the same sound in stereo.
        elif stream.type == "audio" and not self._has_readable_sound:
            raise UnsupportedMedia(
                "The codec of the video's sound cannot be read, so the result would be silent. "
                "Export it with AAC, or remove the sound first: `ffmpeg -i IN -c copy -an OUT`."
            )
        else:
            name = f" ({codec.name})" if codec else ""
            self._told.append(f"a further {stream.type} stream{name} was left out")

    def _convert_sound(self, stream: Any, codec: str) -> None:
        old = stream.codec_context
        rate = old.rate if codec == "aac" and old.rate in _AAC_RATES else _OPUS_RATE
        layout = _STANDARD_LAYOUTS.get(old.channels, "stereo" if old.channels < 6 else "5.1")
        new = self._output.add_stream(codec, rate, layout=layout)
        new.codec_context.bit_rate = min(_BITS_A_CHANNEL, 4 * rate) * new.codec_context.channels
        new.codec_context.time_base = Fraction(1, rate)

        def convert(packet: Any) -> Iterator[Any]:
            for frame in packet.decode():
                yield from new.encode(frame)
            yield from () if packet.size else new.encode(None)

        self._follow(stream, new, convert)
        self._say_converted("sound", stream, new)

    def _convert_text(self, stream: Any, codec: str) -> None:
        stream.codec_context.open()
        new = self._output.add_stream(codec)
        new.codec_context.subtitle_header = stream.codec_context.subtitle_header
        new.time_base = new.codec_context.time_base = Fraction(1, 1000)

        def convert(packet: Any) -> Iterator[Any]:
            for line in packet.decode() if packet.size else ():
                made = new.codec_context.encode_subtitle(SubtitleSet.create(line.ass, 0, 0))
                made.stream, made.time_base = new, packet.time_base
                made.pts, made.dts, made.duration = packet.pts, packet.pts, packet.duration
                yield made

        self._follow(stream, new, convert)
        self._say_converted("subtitles", stream, new)

    def _follow(self, stream: Any, new: Any, carry: Carry) -> None:
        self._carriers[stream.index] = carry
        self.label(new, stream)

    def label(self, new: Any, stream: Any) -> None:
        new.metadata.update(self._tags(stream.metadata, _OWN_TAGS))
        new.disposition = int(stream.disposition)

    def _tags(self, tags: dict[str, str], always: set[str]) -> dict[str, str]:
        lowered = {name.lower(): text for name, text in _valid(tags).items()}
        kept = lowered.keys() - _WRITTEN_ANEW - {"alpha_mode"} if self._keeps_metadata else always
        return {name: text for name, text in lowered.items() if name in kept}

    def _say_converted(self, what: str, stream: Any, new: Any) -> None:
        old, made = (each.codec_context.codec.canonical_name for each in (stream, new))
        muxer = self._output.format.name
        self._told.append(f"{what} converted from {old} to {made}, because {muxer} cannot hold it")


def _valid(tags: dict[str, str]) -> dict[str, str]:
    """PyAV 19 would write back bytes that are not UTF-8, which no container allows."""
    return {_SURROGATE.sub("\ufffd", k): _SURROGATE.sub("\ufffd", text) for k, text in tags.items()}


def _fits(stream: Any, muxer: str) -> bool:
    """Some muxers claim a codec that they then refuse, so a header is written to find out."""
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
        if not packet.size:
            return
        # Recorders repeat or omit a time now and then. Players do not mind, but a muxer does.
        time = packet.pts if packet.dts is None else packet.dts
        if new.type == "audio" and (time is None or (earlier is not None and time <= earlier)):
            packet.pts = packet.dts = time = 0 if earlier is None else earlier + 1
        packet.stream, earlier = new, time
        yield packet

    return copy
