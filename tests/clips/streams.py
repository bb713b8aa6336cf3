"""Makes the kinds of stream that none of PyAV's encoders writes."""

from fractions import Fraction

import av
import numpy as np

from tests.clips.media import panning, video

FRAME = Fraction(1, 25)


def dvd(path):
    """Interlaced MPEG-2 with wide pixels, and AC-3."""

    def widen(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    options = {"flags": "+ildct+ilme", "bf": "2"}
    more = {"sound": "ac3", "unit": FRAME, "prepare": widen}
    return video(path, panning(15, 96, 128), "mpeg2video", options, **more)


def remuxed(source, target, change, **muxing):
    """`change` takes the picture's packets, and returns the content of each."""
    with av.open(str(source)) as old, av.open(str(target), "w", options=muxing) as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        packets = [packet for packet in old.demux(video=0) if packet.size]
        for packet, content in zip(packets, change(packets), strict=True):
            made = av.Packet(content)
            for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                setattr(made, name, getattr(packet, name))
            made.stream = stream
            new.mux(made)
    return target


def with_packed_b_frames(path, frames):
    """DivX puts a B-frame into the packet before, and fills its place with an empty frame."""

    def pack(packets):
        contents = [bytes(each) for each in packets]
        is_b = [each[each.index(b"\0\0\1\xb6") + 4] >> 6 == 2 for each in contents]
        for number in np.flatnonzero(is_b):
            contents[number - 1] += contents[number]
            contents[number] = b"\0\0\1\xb6\x50\x4f"
        return [
            each.replace(b"\0\0\1\xb3", b"\0\0\1\xb2DivX503b1393p\0\0\1\xb3") for each in contents
        ]

    options = {"bf": "1", "g": "6", "qmax": "2", "flags": "+bitexact"}
    return remuxed(
        video(path.with_stem("unpacked"), frames, "mpeg4", options, unit=FRAME), path, pack
    )


def with_captions(path, frames):
    """ "Hello" is on the screen from frame 5 to frame 15, in the user data of MPEG-2."""
    pairs = {0: b"\x14\x20", 1: b"\x14\x70", 2: b"He", 3: b"ll", 4: b"o\0", 5: b"\x14\x2f"}
    pairs[15] = b"\x14\x2c"

    def add(packets):
        for packet in packets:
            pair = pairs.get(
                round((packet.pts - packets[0].pts) * packet.time_base / FRAME), b"\0\0"
            )
            odd = bytes(each | (not each.bit_count() % 2) << 7 for each in pair)
            captions, first_slice = b"\0\0\1\xb2GA94\3\x41\xff\xfc%b\xff" % odd, b"\0\0\1\1"
            yield bytes(packet).replace(first_slice, captions + first_slice, 1)

    return remuxed(
        video(path.with_stem("bare"), frames, "mpeg2video", {"bf": "2"}, unit=FRAME), path, add
    )


def in_field_pictures(path, levels):
    """As a camcorder's H.264, it has a packet for each field. Each frame is 32x32 and flat."""

    def number(value):
        return f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1)

    def aligned(bits):
        return bits + "0" * (-len(bits) % 8)

    def unit(header, bits):
        bits = aligned(bits + "1")
        return b"\0\0\0\1%c%b" % (header, int(bits, 2).to_bytes(len(bits) // 8))

    sequence = f"{77:08b}{0:08b}{30:08b}11{number(2)}{number(1)}0{number(1)}100100"
    headers = unit(0x67, sequence) + unit(0x68, "1100111000111000")
    with av.open(str(path), "w") as container:
        stream = container.add_mux_stream("h264", 25, width=32, height=32)
        for field, level in enumerate(np.repeat(levels, 2)):
            is_key = field % 10 == 0
            bits = f"1{number(7)}1{field % 10 // 2:04b}1{field % 2}"
            bits += number(field // 10) + "00" if is_key else "0"
            bits += "1"
            for _ in range(2):  # two macroblocks of bare samples
                bits = aligned(bits + number(25)) + f"{level:08b}" * 256 + f"{128:08b}" * 128
            packet = av.Packet(headers * is_key + unit(0x65 if is_key else 0x61, bits))
            packet.stream, packet.time_base, packet.is_keyframe = stream, FRAME / 2, is_key
            packet.pts = packet.dts = field
            container.mux(packet)
    return path
