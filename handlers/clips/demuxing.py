"""Opens a video's container, reads its packets, and tells whether it is whole."""

from __future__ import annotations

import errno
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from typing import IO, Any

import av
import av.logging
from av.container import InputContainer

from ..blobs import sniff
from ..errors import CorruptImage, FileError
from .clip import boxes, damaged

MODERN = frozenset({"mov", "matroska"})
"""Their packets are whole frames, with the times at which players show them."""
ENDLESS = frozenset({"mpeg", "mpegts", "mpegvideo", "dv"})
"""They have no header and no end, so recorders and DVDs split them anywhere."""
ANY_SIZE = 2**31 - 1

_MOST_BOXES = 10**6
_LEAP_BACK, _LEAP_AHEAD = 0.3, 10
"""In seconds. Past these, an MPEG stream's clock was set anew."""
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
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


def demuxer_of(file: IO[bytes]) -> str:
    file.seek(0)
    return sniff.video_demuxer(file.read(1024)) or "mov"


@contextmanager
def opened(file: IO[bytes], max_pixels: int = ANY_SIZE, **more: str) -> Iterator[InputContainer]:
    """FFmpeg never chooses the demuxer, and that may open nothing else: no playlist, no URL."""
    options = {"protocol_whitelist": "none", "max_pixels": str(min(max_pixels, ANY_SIZE)), **more}
    with av.open(_Cursor(file), "r", demuxer_of(file), options, **_ANY_TAGS) as container:
        yield container


@contextmanager
def opened_with_every_stream(file: IO[bytes]) -> Iterator[InputContainer]:
    """A VOB lists no streams, and its subtitles or a second language may begin at any time."""
    is_unlisted, everything = demuxer_of(file) == "mpeg", str(2**60)
    search = {"probesize": everything, "analyzeduration": everything, "fflags": "+nobuffer"}
    with opened(file, **search if is_unlisted else {}) as container:  # type: ignore[arg-type]
        if is_unlisted:
            container.seek(0, unsupported_byte_offset=True)
        yield container


def packets_of(container: InputContainer, origin: float) -> Iterator[Any]:
    """Those of all streams, on a clock that starts `origin` seconds later and never leaps."""
    clock = _Clock(origin, may_leap=container.format.name in {"mpeg", "mpegts"})
    with suppress(IndexError):  # PyAV ends by flushing streams that it may not know
        for packet in container.demux():
            if packet.size:
                yield clock.set(packet)


class _Clock:
    """A DVD's titles and a camcorder's takes each count time anew. This lays them end to end."""

    def __init__(self, origin: float, may_leap: bool) -> None:
        self._offsets, self._may_leap, self._end = [-origin], may_leap, 0.0
        self._latest: dict[int, tuple[int, float]] = {}
        """The part that each stream is in, and its last decoding time."""

    def set(self, packet: Any) -> Any:
        unit, offset = packet.time_base.numerator / packet.time_base.denominator, self._offsets[-1]
        if self._may_leap and packet.stream.type in {"video", "audio"}:
            offset = self._follow(packet, unit)
        if ticks := round(offset / unit):
            times = packet.pts, packet.dts
            packet.pts, packet.dts = (time if time is None else time + ticks for time in times)
        return packet

    def _follow(self, packet: Any, unit: float) -> float:
        offsets = self._offsets
        part, before = self._latest.get(packet.stream_index, (len(offsets) - 1, None))
        if packet.dts is None:
            return offsets[part]
        decoded, shown = packet.dts * unit, (packet.pts or packet.dts) * unit
        if before is not None and not (
            before - _LEAP_BACK <= decoded <= self._end - offsets[part] + _LEAP_AHEAD
        ):
            if part == len(offsets) - 1:  # the first stream to leap sets the offset for all
                offsets.append(self._end - shown)
            part = len(offsets) - 1
        self._latest[packet.stream_index] = part, decoded
        self._end = max(self._end, shown + (packet.duration or 0) * unit + offsets[part])
        return offsets[part]


def fraction(ratio: Any) -> Fraction:
    """PyAV 19 has its own type, which rounds and lacks most methods."""
    return Fraction(ratio.numerator, ratio.denominator)


def cut_short() -> CorruptImage:
    return CorruptImage(
        "The file is a video, but it is cut short. Send the whole file again. If this is all that "
        "was recorded, `ffmpeg -i IN -c copy OUT` makes a whole file of it."
    )


def is_shorter_than_stated(file: IO[bytes]) -> bool:
    """FFmpeg reads what there is, and says nothing. But most containers state their length."""
    demuxer, size = demuxer_of(file), file.seek(0, io.SEEK_END)
    if demuxer == "mov":
        found = list(islice(boxes(file, 0, size), _MOST_BOXES))
        # A browser's recording is in fragments, each of which has a moof and then an mdat.
        if any(name == b"moof" for name, *_ in found[-2:]):
            return found[-1][0] == b"moof" or (found[-1][0] == b"mdat" and found[-1][2] != size)
        return any(end > size for name, _, end in found if name in {b"moov", b"moof", b"mdat"})
    if demuxer == "flv":  # each tag ends with its length, which its header also gives
        file.seek(max(size - 4, 0))
        file.seek(max(size - 3 - (length := int.from_bytes(file.read(4))), 0))
        return int.from_bytes(file.read(3)) + 11 != length
    if demuxer == "avi":
        return _end_of_avi(file) > size
    file.seek(0)
    head = file.read(2**16)
    if demuxer == "asf" and (start := head.find(_ASF_FILE_PROPERTIES)) > 0:
        is_live = int.from_bytes(head[start + 88 : start + 89]) & 1
        return not is_live and int.from_bytes(head[start + 40 : start + 48], "little") > size
    start = head.find(b"\x18\x53\x80\x67", 0, 1024) + 4
    if demuxer != "matroska" or not 4 <= start < len(head):
        return False
    digits = 9 - head[start].bit_length()
    unknown = 2 ** (7 * digits) - 1  # which a live recording states
    length = int.from_bytes(head[start : start + digits], "big") & unknown
    return length != unknown and start + digits + length > size


def _end_of_avi(file: IO[bytes]) -> int:
    """A large one has a RIFF chunk for each gigabyte. One from a pipe states the most there is."""
    end = 0
    for _ in range(_MOST_BOXES):
        file.seek(end + end % 2)
        head = file.read(8)
        if head[:4] != b"RIFF" or head[4:] == b"\xff" * 4:
            break
        end += end % 2 + 8 + int.from_bytes(head[4:], "little")
    return end


@contextmanager
def explaining(place: str = "") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, OverflowError) as error:
        if not isinstance(error, av.FFmpegError | OverflowError) and error.errno != errno.EINVAL:
            raise FileError(f"Cannot read the video: {error.strerror}. Check its disk.") from error
        raise damaged("a video", f"its data is damaged or cut short{place}") from error


@contextmanager
def complaints() -> Iterator[list[tuple[int, str, str]]]:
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
