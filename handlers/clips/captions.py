"""Closed captions, which television carries inside the frames, as ATSC A/53 lays down."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av

Captions = list[tuple[Fraction, bytes]]
"""Triplets of bytes, by their time in seconds."""

CARRIERS = {"h264": b"\x06", "hevc": b"\x4e\x01"}
"""The codecs into whose frames we put them, with the header of an SEI unit."""
_MOST_BYTES = 3 * 31
_ERASE = b"\xfc\x94\x2c"


def embedded(packets: Iterable[Any], captions: Captions, codec: str) -> Iterator[Any]:
    """Each caption goes into the frame that is shown at its time."""
    waiting = deque(captions)
    for packet in packets:
        end, due = (packet.pts + packet.duration) * packet.time_base, b""
        while waiting and waiting[0][0] < end:
            due += waiting.popleft()[1]
        yield _with_units(packet, _units(due, codec), codec) if due else packet


def as_packets(captions: Captions, end: Fraction) -> Iterator[Any]:
    """For FFmpeg's decoder, in milliseconds. It gives a line only once that is erased."""
    for time, triplets in [*captions, (end, _ERASE)]:
        packet: Any = av.Packet(len(triplets))
        packet.update(triplets)
        packet.pts = round(1000 * time)
        yield packet


def _units(triplets: bytes, codec: str) -> bytes:
    units = b""
    for start in range(0, len(triplets), _MOST_BYTES):
        some = triplets[start : start + _MOST_BYTES]
        message = b"\xb5\x00\x31GA94\x03%c\xff%b\xff" % (0x40 | len(some) // 3, some)
        escaped = re.sub(rb"\0\0(?=[\0-\3])", b"\0\0\3", b"\x04%c%b\x80" % (len(message), message))
        units += len(unit := CARRIERS[codec] + escaped).to_bytes(4) + unit
    return units


def _with_units(packet: Any, units: bytes, codec: str) -> Any:
    """They belong just before the first slice."""
    content, at = bytes(packet), 0
    while not (content[at + 4] & 0x1F <= 5 if codec == "h264" else content[at + 4] < 0x40):
        at += 4 + int.from_bytes(content[at : at + 4])
    made: Any = av.Packet(len(content) + len(units))
    made.update(content[:at] + units + content[at:])
    for name in ("stream", "time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(made, name, getattr(packet, name))
    return made
