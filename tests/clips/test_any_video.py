"""Rips, camcorders' streams, editing codecs and recordings run, whole and in step."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pixserve
from pixserve.handlers import errors
from pixserve.handlers.blobs import sniff
from pixserve.handlers.clips.frame_index import FrameIndex
from pixserve.handlers.clips.interlacing import seen_parity
from pixserve.handlers.clips.video_reader import Video
from tests.clips import streams
from tests.clips.media import (
    counting,
    heard,
    identity,
    identity_files,
    levels_apart,
    panning,
    played,
    video,
)
from tests.clips.streams import FRAME
from tests.clips.test_nothing_lost import ask
from tests.codec.files import noise
from tests.support import photo
from tests.viewer import CASES, needs_cases

REORDERED = {"g": "6", "bf": "2", "qmin": "2", "qmax": "12"}


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=5)


def exactly(model, clip):
    """The notes and the result, which has lost nothing."""
    notes = model.convert(clip, result := clip.with_name("exact.mp4"), codec="lossless")
    return notes, played(result)


def old_video(path, count=14, codec="mpeg2video", size=(48, 64), **more):
    options = {} if codec == "libvpx" else REORDERED
    return video(path, panning(count, *size), codec, options, unit=FRAME, **more)


@pytest.mark.parametrize(
    ("suffix", "codec", "sound"),
    [
        (".vob", "mpeg2video", "ac3"),
        (".vob", "libx264", "mp2"),  # in which most packets lack a time
        (".mpg", "mpeg1video", "mp2"),
        (".ts", "libx264", "aac"),
        (".m2ts", "libx264", "pcm_bluray"),
        (".avi", "mpeg4", "libmp3lame"),
        (".avi", "libx264", "pcm_s16le"),  # whose times are in the order of decoding
        (".wmv", "mpeg4", "wmav2"),
        (".flv", "libx264", "aac"),
        (".mxf", "mpeg2video", "pcm_s24le"),
        (".3gp", "mpeg4", "aac"),
    ],
)
def test_an_old_container_gives_every_frame_and_its_sound_in_step(
    suffix, codec, sound, same, tmp_path
):
    rate = {"wmav2": 128_000}.get(sound)

    def set_rate(container, _):
        container.options["b"] = str(rate)

    more = {"prepare": set_rate} if rate else {}
    clip = old_video(tmp_path / f"in{suffix}", 14, codec, sound=sound, beep=0.2, **more)
    with av.open(str(clip)) as container:
        start = float(container.streams.video[0].start_time * container.streams.video[0].time_base)
    assert levels_apart(played(clip).pixels, exactly(same, clip)[1].pixels) == 0
    reply = ask(same, clip, 2**30)
    assert (reply.status, reply.content_type) == (200, "video/mp4")
    times = played(reply.body).times
    assert times[0] < 0.1 and np.diff(times) == pytest.approx([0.04] * 13, abs=0.001)
    assert heard(reply.body).starts - times[0] == pytest.approx(
        heard(clip).starts - start, abs=0.045
    )


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels", "size"),
    [
        (".avi", "rawvideo", "yuyv422", (48, 64)),
        (".avi", "huffyuv", "yuv422p", (48, 64)),
        (".avi", "utvideo", "gbrp", (48, 64)),
        (".mov", "rawvideo", "rgb24", (48, 64)),
        (".mov", "v210", "yuv422p10le", (48, 96)),
        (".mov", "cfhd", "yuv422p10le", (48, 64)),
        (".mov", "dnxhd", "yuv422p", (128, 256)),
        (".3gp", "h263", "yuv420p", (96, 128)),
        (".wmv", "wmv2", "yuv420p", (48, 64)),
        (".flv", "flv", "yuv420p", (48, 64)),
        (".rm", "rv20", "yuv420p", (48, 64)),
        (".m2v", "mpeg2video", "yuv420p", (48, 64)),
        (".y4m", "rawvideo", "yuv420p", (48, 64)),
    ],
)
def test_an_old_or_an_editing_codec(suffix, codec, pixels, size, same, tmp_path):
    options = {"profile": "dnxhr_hq"} if codec == "dnxhd" else {}
    clip = video(
        tmp_path / f"in{suffix}", panning(7, *size), codec, options, None, pixels, unit=FRAME
    )
    after = exactly(same, clip)[1]
    assert levels_apart(played(clip).pixels, after.pixels) <= ("10" in pixels)
    assert np.diff(after.times) == pytest.approx([0.04] * 6)


def test_a_palette_that_comes_once_holds_in_every_segment(same, tmp_path):
    palette, indices = noise(256, 1, 4)[:, 0] | np.uint8([255, 0, 0, 0]), noise(8, 8, 7)
    with av.open(str(clip := tmp_path / "in.avi"), "w") as container:
        stream = container.add_stream("msrle", 25, {"g": "2"}, width=8, height=8, pix_fmt="pal8")
        for each in indices.transpose(2, 0, 1).copy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray((each, palette), "pal8")))
    assert levels_apart(palette[indices.transpose(2, 0, 1), 1:], exactly(same, clip)[1].pixels) == 0


@pytest.mark.parametrize("suffix", [".dv", ".avi"])
def test_a_tape_is_deinterlaced_and_keeps_its_pixels_shape(suffix, same, tmp_path):
    frames = [np.full((576, 720, 3), level, "u1") for level in (60, 180)]
    clip = video(tmp_path / f"in{suffix}", frames, "dvvideo", unit=FRAME)
    assert "Interlaced" in same.convert(clip, tmp_path / "out.mp4")
    after = played(tmp_path / "out.mp4")
    assert levels_apart(frames, after.pixels) < 2 and after.aspect == Fraction(16, 15)


def test_frames_that_a_capture_dropped_leave_their_gap(same, tmp_path):
    times = [0, 40, 80, 280, 320, 360, 400]
    clip = video(tmp_path / "in.avi", panning(7), "mjpeg", {}, times, "yuvj422p", unit=FRAME)
    assert 1000 * exactly(same, clip)[1].times == pytest.approx(times)


def test_two_frames_in_one_packet(same, tmp_path):
    clip = streams.with_packed_b_frames(tmp_path / "in.avi", panning(17))
    after = exactly(same, clip)[1]
    assert levels_apart(played(clip.with_stem("unpacked")).pixels, after.pixels) == 0
    assert np.diff(after.times) == pytest.approx([0.04] * 16)


def test_one_frame_in_two_packets(same, tmp_path):
    clip = streams.in_field_pictures(tmp_path / "in.ts", levels := range(40, 200, 10))
    with av.open(str(clip)) as container:
        assert sum(bool(packet.size) for packet in container.demux()) == 32
    notes, after = exactly(same, clip)
    assert notes["Frames"] == "16" and after.times == pytest.approx(np.arange(16) * 0.04)
    assert (
        levels_apart([(level - 16) * 255 / 219 + np.zeros(1) for level in levels], after.pixels)
        < 1.5
    )


@pytest.mark.parametrize(("suffix", "sound"), [(".vob", "ac3"), (".ts", "ac3"), (".ts", "aac")])
def test_takes_that_each_count_time_anew_follow_each_other(suffix, sound, same, tmp_path):
    parts = [
        old_video(tmp_path / f"{n}{suffix}", 25, sound=sound, layout=layout, beep=0.4)
        for n, layout in enumerate(["stereo", "5.1", "stereo"])
    ]
    (clip := tmp_path / f"in{suffix}").write_bytes(b"".join(part.read_bytes() for part in parts))
    same.convert(clip, result := tmp_path / "out.mp4")
    times = played(result).times
    assert np.diff(times) == pytest.approx([0.04] * 74, abs=0.039)
    assert heard(result).starts - times[::25] == pytest.approx([0.4] * 3, abs=0.041)


@settings(max_examples=12, phases=[Phase.generate])
@given(
    st.sampled_from([(".vob", "mpeg2video"), (".ts", "libx264")]),
    st.floats(0, 0.3),
    st.floats(0.7, 1),
)
def test_any_part_of_a_stream_gives_its_whole_frames(same, tmp_path_factory, kind, start, stop):
    (suffix, codec), folder = kind, tmp_path_factory.mktemp("part")
    clip = old_video(folder / f"in{suffix}", 36, codec, (96, 128), sound="ac3")
    whole, content = played(clip).pixels, clip.read_bytes()
    first = int(start * len(content)) // (2048 if suffix == ".vob" else 1)
    clip.write_bytes(content[first * (2048 if suffix == ".vob" else 1) : int(stop * len(content))])
    notes, after = exactly(same, clip)
    numbers = [[np.array_equal(made, each) for each in whole].index(True) for made in after.pixels]
    # The B-frames before the last frame may be cut off.
    assert np.diff(after.times)[:-1] == pytest.approx(0.04 * np.diff(numbers)[:-1], abs=0.001)
    assert len(numbers) >= 6 and "further packets" not in notes["Frames"]


def test_sound_that_begins_late_in_a_vob_is_kept(same, tmp_path):
    with av.open(str(clip := tmp_path / "in.vob"), "w") as container:
        picture = container.add_stream("mpeg2video", 25, width=16, height=16)
        sound = container.add_stream("ac3", 48000, layout="mono")
        for number in range(300):
            frame = av.VideoFrame.from_ndarray(photo(16, 16 + number)[:, number:].copy())
            container.mux(picture.encode(frame))
        container.mux(picture.encode(None))
        tone = av.AudioFrame.from_ndarray(
            np.sin(np.arange(24000, dtype="f4") / 9)[None], "fltp", "mono"
        )
        tone.sample_rate, tone.time_base, tone.pts = 48000, Fraction(1, 48000), 11 * 48000
        container.mux([*sound.encode(tone), *sound.encode(None)])
    with av.open(str(clip)) as container:
        assert not any(each.rate for each in container.streams.audio)
    identity(tmp_path).convert(clip, result := tmp_path / "out.mp4")
    assert heard(result).starts - played(result).times[0] == pytest.approx([11], abs=0.045)


def moments_and_woven(count, parity):
    """A bar crosses the picture, and each frame holds two moments."""
    moments = [np.full((64, 160, 3), 40, "u1") for _ in range(2 * count)]
    for number, moment in enumerate(moments):
        moment[:, 4 * number : 4 * number + 16] = 220
    woven, second = [moment.copy() for moment in moments[::2]], slice(parity == "tff", None, 2)
    for frame, later in zip(woven, moments[1::2], strict=True):
        frame[second] = later[second]
    return moments[::2], woven


@pytest.mark.parametrize("parity", ["tff", "bff"])
@pytest.mark.parametrize(("suffix", "codec"), [(".avi", "huffyuv"), (".mp4", "libx264")])
def test_interlacing_that_nothing_marks_is_seen(suffix, codec, parity, same, tmp_path):
    moments, woven = moments_and_woven(12, parity)
    clip = video(tmp_path / f"in{suffix}", woven, codec, pixels="yuv422p", unit=FRAME)
    notes, after = exactly(same, clip)
    assert "Interlaced" in notes and levels_apart(moments, after.pixels) < 1.5


def test_interlacing_that_only_the_container_marks(same, tmp_path):
    def mark(_, stream):
        stream.codec_context.field_order = 3

    moments, woven = moments_and_woven(2, "bff")
    clip = video(tmp_path / "in.mov", woven, "qtrle", pixels="rgb24", prepare=mark)
    assert levels_apart(moments, exactly(same, clip)[1].pixels) < 1.5


@settings(max_examples=40)
@given(st.integers(-5, 5), st.integers(-5, 5), st.sampled_from([0, 30, 120]), st.integers(0, 60))
def test_no_progressive_motion_is_taken_for_interlacing(down, across, scanlines, grain):
    scene, random = photo(160, 160) // 2, np.random.default_rng(grain)
    scene[::2] += np.uint8(scanlines)
    frames = [scene[40 + n * down :, 40 + n * across :][:64, :64] for n in range(8)]
    frames = [each // 2 + random.integers(0, grain + 1, each.shape, "u1") for each in frames]
    assert seen_parity(zip(frames, frames[1:], strict=False)) is None  # noqa: RUF007


def test_deinterlacing_does_not_depend_on_the_segments(same, tmp_path):
    clip = video(tmp_path / "in.ts", panning(17), options={"x264-params": "tff=1:keyint=5"})
    assert levels_apart(*(exactly(m, clip)[1].pixels for m in (same, identity(tmp_path)))) == 0


def in_changing_sizes(path, sizes, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_mux_stream(codec, 25, width=sizes[0][1], height=sizes[0][0])
        for part, (height, width) in enumerate(sizes):
            coder = av.CodecContext.create(codec, "w")
            coder.height, coder.width, coder.pix_fmt, coder.time_base = (
                height,
                width,
                "yuv420p",
                FRAME,
            )
            frames = [av.VideoFrame.from_ndarray(np.full((height, width, 3), 200, "u1"))] * 4
            packets = [packet for frame in [*frames, None] for packet in coder.encode(frame)]
            for packet in packets:
                packet.stream, packet.pts, packet.dts = (
                    stream,
                    packet.pts + 4 * part,
                    packet.dts + 4 * part,
                )
            container.mux(packets)
    return path


@pytest.mark.parametrize(("suffix", "codec"), [(".webm", "libvpx"), (".ts", "libx264")])
def test_frames_that_change_size_get_the_largest_and_keep_their_shape(
    suffix, codec, same, tmp_path
):
    clip = in_changing_sizes(tmp_path / f"in{suffix}", [(24, 32), (96, 128), (64, 48)], codec)
    notes, after = exactly(same, clip)
    assert "largest" in notes["Resized"] and np.shape(after.pixels) == (12, 96, 128, 3)
    assert np.min(after.pixels[:8]) > 190 < np.min(after.pixels[11][:, 28:100])
    assert not after.pixels[11][:, :28].any() and not after.pixels[11][:, 100:].any()
    with pytest.raises(errors.TooLarge, match="128x96"):
        identity(tmp_path, max_pixels=10_000).convert(clip, tmp_path / "out.mp4")


def captions_in(path):
    with av.open(str(path)) as container:
        return [bytes(each.side_data.get("A53_CC") or b"") for each in container.decode(video=0)]


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", None), (".mkv", "hevc")])
def test_closed_captions_stay_in_their_frames(suffix, codec, same, tmp_path):
    clip = streams.with_captions(tmp_path / "in.ts", panning(20, 64, 64))
    same.convert(clip, result := tmp_path / f"out{suffix}", codec=codec)
    assert captions_in(result) == captions_in(clip) and captions_in(clip)[2] == b"\xfc\xc8\xe5"
    assert levels_apart(played(clip).pixels, played(result).pixels) < 3


@pytest.mark.parametrize(("count", "end"), [(20, 0.6), (12, 0.48)])
def test_closed_captions_become_subtitles_where_frames_cannot_hold_them(count, end, same, tmp_path):
    clip = streams.with_captions(tmp_path / "in.ts", panning(count))
    assert "captions became subtitles" in same.convert(clip, tmp_path / "out.webm")["Streams"]
    with av.open(str(tmp_path / "out.webm")) as container:
        (line,) = (packet for packet in container.demux(subtitles=0) if packet.size)
    assert (bytes(line), line.pts, line.pts + line.duration) == (b"Hello", 200, 1000 * end)


@needs_cases
def test_the_reported_clips_match_their_right_results(same, tmp_path):
    for clip, levels in (("interlaced/dvd.mkv", 4), ("growing-frames/call.webm", 4)):
        same.convert(clip := CASES / clip, result := tmp_path / "out.mp4")
        assert levels_apart(played(clip.with_stem("right")).pixels, played(result).pixels) < levels
    same.convert(clip := CASES / "captions/captions.mp4", result)
    assert captions_in(result) == captions_in(clip)


@settings(max_examples=40)
@given(
    st.sampled_from([".webm", ".mkv", ".mp4", ".avi", ".wmv", ".flv", ".mxf"]), st.floats(0.3, 0.8)
)
def test_a_recording_that_was_cut_off_never_passes_as_whole(same, tmp_path_factory, suffix, share):
    def as_a_browser_does(container, _):
        live = {"movflags": "frag_keyframe+empty_moov"} if suffix == ".mp4" else {"live": "1"}
        container.container_options.update(live)

    codec = {".webm": "libvpx", ".mxf": "mpeg2video", ".wmv": "mpeg4"}.get(suffix, "libx264")
    clip = tmp_path_factory.mktemp("cut") / f"in{suffix}"
    content = old_video(clip, 30, codec, prepare=as_a_browser_does).read_bytes()
    if suffix == ".webm":  # nor does a browser state the length of a cluster
        at = content.index(b"\x1f\x43\xb6\x75") + 4
        content = (
            content[:at] + b"\x01" + b"\xff" * 7 + content[at + 9 - content[at].bit_length() :]
        )
    clip.write_bytes(content)
    with clip.open("rb") as file:
        assert len(Video(file, same.limits, None)) == 30
    clip.write_bytes(content[: int(share * len(content))])
    with pytest.raises(errors.CorruptImage, match="cut short"):
        same.convert(clip, clip.with_name("out.mp4"))


def test_damage_within_a_stream_is_refused_before_any_frame_runs(tmp_path):
    content = (clip := old_video(tmp_path / "in.ts", 30, size=(96, 128))).read_bytes()
    middle = content.index(b"\0\0\1\xb3", len(content) // 2) // 188 * 188 + 376
    clip.write_bytes(content[:middle] + content[middle + 376 :])
    seen = counting(model := identity(tmp_path))
    with pytest.raises(errors.CorruptImage, match=r"frame \d+ is damaged"):
        model.convert(clip, tmp_path / "out.mp4")
    assert not seen


@settings(max_examples=60)
@given(
    st.sampled_from([".vob", ".ts", ".avi", ".wmv", ".flv", ".mxf"]),
    st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=40),
)
def test_any_damage_gives_a_video_or_an_error_of_ours(same, tmp_path_factory, suffix, changes):
    codec = {".flv": "libx264", ".wmv": "mpeg4"}.get(suffix, "mpeg2video")
    sound = {".flv": "aac", ".mxf": "pcm_s16le"}.get(suffix, "mp2")
    clip = old_video(
        tmp_path_factory.mktemp("fuzz") / f"in{suffix}", 4, codec, (16, 16), sound=sound
    )
    content = bytearray(clip.read_bytes())
    for place, value in changes:
        content[int(place**3 * len(content))] = value
    clip.write_bytes(content)
    try:
        same.convert(clip, result := clip.with_name("out.mp4"))
    except errors.BadRequest:
        assert list(clip.parent.iterdir()) == [clip]
    else:
        assert played(result).pixels


def test_an_ordinary_video_is_not_decoded_to_find_its_frames(same, tmp_path):
    with old_video(tmp_path / "in.mp4", codec="libx264").open("rb") as file:
        assert not FrameIndex(file, same.limits, None).was_decoded


def test_run_gives_an_mp4_for_each_old_video_in_a_folder(tmp_path):
    (folder := tmp_path / "tapes").mkdir()
    for name in ("a.VOB", "b.avi", "c.mts"):
        old_video(folder / name, 3)
    weights, options = identity_files(tmp_path)
    plain = {"runtime": "torch", "precision": "fp32"}
    pixserve.run(weights, folder, tmp_path / "out", params={"frames": "all"}, **options, **plain)
    assert [len(played(tmp_path / f"out/{name}.mp4").pixels) for name in "abc"] == [3] * 3


def test_text_and_flat_bytes_are_no_transport_stream():
    assert not sniff.video_format(b"G" * 2000) and not sniff.video_format(b"\0" + b"G" * 2000)
