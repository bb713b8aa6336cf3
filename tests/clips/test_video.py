"""Videos come back with their frames, times, colours, sound and shape."""

import os
import socket
import sys
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pixserve
from pixserve.handlers import Picture, errors
from pixserve.handlers.clips.clip import StreamInfo
from pixserve.handlers.clips.video_reader import ORIENTATIONS
from pixserve.handlers.clips.video_writer import VideoWriter
from pixserve.handlers.core.model import Options
from pixserve.handlers.images.decode.develop import develop
from pixserve.handlers.images.decode.raster import Raster
from tests.clips.media import counting, identity, levels_apart, panning, played, shown, video
from tests.support import ANIMEGAN, photo, pixels_of, quickly
from tests.viewer import DATA, needs_data

CLIPS = sorted((DATA / "video").glob("*.*"))
B_FRAMES = {"g": "12", "bf": "3", "sc_threshold": "0", "crf": "12"}


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"))


@pytest.fixture(scope="module")
def in_short_segments(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=7)


def assert_same_frames(before, after, levels=1.5):
    assert len(after.pixels) == len(before.pixels)
    assert np.abs(after.times - before.times).max() <= 0.001
    assert levels_apart(before.pixels, after.pixels) <= levels


@needs_data
@pytest.mark.parametrize("clip", CLIPS, ids=lambda path: path.name)
@pytest.mark.slow
def test_a_real_clip_comes_back_as_it_was(clip, same, tmp_path):
    notes = same.convert(clip, result := tmp_path / f"out{clip.suffix}")
    before, after = played(clip), played(result)
    assert_same_frames(before, after, 255 if "hdr" in clip.name else 1.5)
    assert after.sound == before.sound and notes["Frames"] == str(len(before.pixels))
    np.testing.assert_allclose(after.sound_times, before.sound_times, atol=0.001)
    assert (after.aspect, after.first.rotation) == (before.aspect, before.first.rotation)
    bits = before.first.format.components[0].bits if clip.suffix == ".webm" else 8
    assert after.first.format.components[0].bits == bits
    assert 2 not in (after.first.colorspace, after.first.color_primaries, after.first.color_trc)
    assert [path.name for path in tmp_path.iterdir()] == [result.name]


@needs_data
def test_hdr_is_tone_mapped_as_a_still_is_and_the_place_of_filming_is_stripped(same, tmp_path):
    clip = DATA / "video/dolbyVision-hdr.MOV"
    notes = same.convert(clip, tmp_path / "out.mov")
    first, after = played(clip).first, played(tmp_path / "out.mov")
    still = develop(Raster(first.to_ndarray(format="rgb48le").copy(), cicp=(9, 18)))
    assert levels_apart([pixels_of(still.to_pil())], after.pixels[:1]) < 2
    assert "HLG" in notes["Profile"] and "data stream was left out" in notes["Streams"]
    assert (after.first.colorspace, after.first.color_primaries, after.first.color_trc) == (1, 1, 1)
    assert b"+51.5334" not in (tmp_path / "out.mov").read_bytes()
    same.convert(clip, tmp_path / "kept.mov", metadata="keep")
    assert b"+51.5334" in (tmp_path / "kept.mov").read_bytes()


def test_a_small_untagged_clip_that_becomes_large_keeps_its_colours(tmp_path):
    red = np.full((360, 640, 3), (200, 40, 40), np.uint8)
    quickly().convert(video(tmp_path / "in.mp4", [red]), tmp_path / "out.mp4")
    after = played(tmp_path / "out.mp4")
    assert after.first.height == 720 and after.first.colorspace == 6
    assert np.abs(after.pixels[0][360, 640] - np.array([200, 40, 40])).max() <= 3


def test_an_untagged_hd_clip_is_taken_for_bt709(same, tmp_path):
    clip = video(tmp_path / "in.mp4", [np.full((720, 16, 3), (200, 40, 40), np.uint8)])
    same.convert(clip, tmp_path / "out.png")
    due = played(clip).first.to_ndarray(format="rgb24", src_colorspace="itu709")
    assert levels_apart([due], [pixels_of(tmp_path / "out.png")]) < 1.5 < abs(due[0, 0, 0] - 200.0)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 400), min_size=1, max_size=40),
    st.sampled_from([".mp4", ".mov", ".mkv", ".webm"]),
    st.sampled_from([".mp4", ".mkv"]),
    st.sampled_from(["", "open-gop=1", "intra-refresh=1:bframes=0", "keyint=999"]),
)
def test_no_frame_is_lost_or_doubled_where_a_clip_is_split(
    in_short_segments, tmp_path_factory, steps, suffix, source, structure
):
    folder, times = tmp_path_factory.mktemp("split"), np.cumsum(steps).tolist()
    options = B_FRAMES | {"x264-params": structure}
    clip = video(folder / f"in{source}", panning(len(steps)), options=options, times=times)
    in_short_segments.convert(clip, folder / f"out{suffix}")
    before, after = played(clip), played(folder / f"out{suffix}")
    assert_same_frames(before, after, 3)
    assert max(levels_apart([a], [b]) for a, b in zip(before.pixels, after.pixels, strict=True)) < 4


@pytest.mark.parametrize(
    ("codec", "pixels", "suffix"),
    [
        ("libx265", "yuv420p10le", ".mp4"),
        ("libvpx", "yuv420p", ".webm"),
        ("libsvtav1", "yuv420p", ".mp4"),
        ("prores", "yuv422p10le", ".mov"),
        ("mjpeg", "yuvj422p", ".mov"),
        ("png", "rgb24", ".mov"),
        ("ffv1", "gray", ".mkv"),
        ("qtrle", "rgb24", ".mov"),
    ],
)
def test_other_codecs(codec, pixels, suffix, in_short_segments, tmp_path):
    clip = video(tmp_path / f"in{suffix}", panning(20, 64, 96), codec, pixels=pixels)
    in_short_segments.convert(clip, tmp_path / "out.mp4")
    assert_same_frames(played(clip), played(tmp_path / "out.mp4"), 3.5)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root gets real time")
@pytest.mark.parametrize("is_deep", [False, True])
@pytest.mark.parametrize("format", ["webm", "mp4"])
def test_no_encoder_makes_a_thread_real_time(format, is_deep):
    writer = VideoWriter(Options(format), StreamInfo(96, 64, 25, is_deep), threads=2)
    for frame in panning(3, 64, 96):
        writer.add(Picture(frame))
    policies = {os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()}
    assert writer.finish() and os.SCHED_FIFO not in policies


@pytest.mark.parametrize(
    ("name", "muxing", "first_time", "trailer"),
    [
        ("recorded live.webm", {"live": "1"}, 0, b""),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}, 0, b""),
        ("trimmed without encoding.mp4", {}, -200, b""),
        ("with a phone's trailer.mp4", {}, 0, b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data" * 9),
        ("concat:a|b %03d.mkv", {}, 0, b""),
    ],
)
def test_files_as_people_save_them(name, muxing, first_time, trailer, in_short_segments, tmp_path):
    codec, options = ("libvpx", {"b": "2M"}) if name.endswith("webm") else ("libx264", B_FRAMES)
    times, suffix = list(range(first_time, first_time + 1200, 40)), Path(name).suffix
    clip = video(
        tmp_path / f"in{suffix}",
        panning(30),
        codec,
        options,
        times,
        prepare=lambda container, _: container.container_options.update(muxing),
    )
    (tmp_path / name).write_bytes(clip.read_bytes() + trailer)
    in_short_segments.convert(tmp_path / name, result := tmp_path / f"out {name}")
    assert len(played(clip).pixels) == 30 + first_time // 40
    assert_same_frames(played(clip), played(result.read_bytes()), 2.5)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("size", [(1, 1), (33, 47), (2, 301)])
def test_any_size(size, suffix, same, tmp_path):
    frames = [np.full((*size, 3), 40 * n, np.uint8) for n in range(4)]
    same.convert(video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0"), tmp_path / f"o{suffix}")
    made = played(tmp_path / f"o{suffix}").pixels
    assert made[0].shape[:2] == tuple(side + side % 2 * (suffix == ".mp4") for side in size)
    assert levels_apart([frame[:1, :1] for frame in frames], made) < 1.5


@pytest.mark.parametrize("corner", ORIENTATIONS)
def test_the_model_sees_a_turned_clip_upright_and_players_show_it_so(corner, tmp_path):
    a, b, c, d = (n << 16 for n in corner)
    matrix = [a, b, 0, c, d, 0, 0, 0, 2**30]
    frames = panning(1)
    clip = video(
        tmp_path / "in.mp4",
        frames,
        options={"crf": "1"},
        prepare=lambda _, s: s.set_display_matrix(matrix),
    )
    # The matrix takes a stored point (x, y) to (a x + c y, b x + d y).
    y, x = np.indices(frames[0].shape[:2])
    across, down = (p * x + q * y for p, q in (corner[::2], corner[1::2]))
    due = np.zeros((np.ptp(down) + 1, np.ptp(across) + 1, 3), np.uint8)
    due[down - down.min(), across - across.min()] = played(clip).pixels[0]
    seen = counting(model := identity(tmp_path))
    for suffix in (".mp4", ".mkv"):
        model.convert(clip, tmp_path / f"out{suffix}")
    assert levels_apart([due], [seen[0].rgb]) < 0.5
    assert levels_apart([due], played(tmp_path / "out.mkv").pixels) < 3
    kept = played(tmp_path / "out.mp4")
    assert levels_apart(played(clip).pixels, kept.pixels) < 3
    found = np.frombuffer(
        bytes(kept.first.side_data.get("DISPLAYMATRIX") or np.int32(matrix)), "i4"
    )
    assert found[[0, 1, 3, 4, 8]].tolist() == [a, b, c, d, 2**30]
    assert corner == (1, 0, 0, 1) or "DISPLAYMATRIX" in kept.first.side_data


def test_where_a_format_gets_no_pixel_shape_the_picture_is_stretched(same, tmp_path):
    def squeeze(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    clip = video(tmp_path / "in.mp4", panning(2), prepare=squeeze)
    assert "3/2" in same.convert(clip, tmp_path / "out.webm")["Pixels"]
    assert played(tmp_path / "out.webm").pixels[0].shape == (48, 96, 3)
    same.convert(clip, tmp_path / "out.mkv")
    assert played(tmp_path / "out.mkv").aspect == Fraction(3, 2)


@pytest.mark.parametrize(
    ("source", "sound", "text", "target", "converted"),
    [
        (".mp4", "aac", "mov_text", ".mp4", []),
        (".mkv", "flac", "subrip", ".mkv", []),
        (".webm", "libopus", "webvtt", ".webm", []),
        (".mp4", "aac", "mov_text", ".mkv", ["mov_text"]),
        (".mp4", "aac", "mov_text", ".webm", ["aac", "mov_text"]),
        (".mkv", "flac", "ass", ".mov", ["flac", "ass"]),
        (".mov", "pcm_s16le", "mov_text", ".webm", ["pcm_s16le", "mov_text"]),
    ],
)
def test_sound_subtitles_and_chapters(source, sound, text, target, converted, same, tmp_path):
    def add_chapters(container, _):
        marks = [(1, 0, 200, "Début"), (2, 200, 480, "End")]
        unit = Fraction(1, 1000)
        container.set_chapters(
            [
                {"id": n, "start": a, "end": b, "time_base": unit, "metadata": {"title": title}}
                for n, a, b, title in marks
            ]
        )

    codec = "libvpx-vp9" if source == ".webm" else "libx264"
    clip = tmp_path / f"in{source}"
    video(clip, panning(12), codec, sound=sound, subtitles=text, prepare=add_chapters)
    told = same.convert(clip, result := tmp_path / f"out{target}").get("Streams", "")
    assert told.count("converted") == len(converted) and "left out" not in told
    assert all(f"from {name} to" in told for name in converted)
    assert_same_frames(played(clip), played(result), 3)
    assert (played(result).sound == played(clip).sound) == (sound not in converted)
    with av.open(str(result)) as container:
        chapters = [
            (c["metadata"]["title"], c["start"] * c["time_base"]) for c in container.chapters()
        ]
        assert [title for title, _ in chapters] == ["Début", "End"]
        assert chapters[1][1] == pytest.approx(0.2, abs=0.03)
        stream = container.streams.subtitles[0]
        packets = [packet for packet in container.demux(stream) if packet.size > 2]
        (line,) = packets[0].decode()
        assert (line.dialogue.decode(), stream.language) == ("Ça va", "fra")
        assert float(packets[0].duration * packets[0].time_base) == pytest.approx(0.12)
    with av.open(str(result)) as container:
        heard = list(container.decode(audio=0))
        assert sum(frame.samples for frame in heard) / heard[0].rate == pytest.approx(
            0.48, abs=0.05
        )


def with_sound_changed(clip, change):
    with (
        av.open(str(clip)) as source,
        av.open(str(changed := clip.with_stem("changed")), "w") as copy,
    ):
        streams = [copy.add_stream_from_template(each, opaque=True) for each in source.streams]
        packets = [packet for packet in source.demux() if packet.size]
        change([packet for packet in packets if packet.stream.type == "audio"])
        for packet in packets:
            packet.stream = streams[packet.stream.index]
            copy.mux(packet)
    return changed


def test_sound_that_repeats_a_time_is_copied(same, tmp_path):
    def stutter(packets):
        packets[6].pts = packets[6].dts = packets[5].pts

    clip = with_sound_changed(video(tmp_path / "in.mkv", panning(12), sound="aac"), stutter)
    same.convert(clip, tmp_path / "out.mp4")
    assert played(tmp_path / "out.mp4").sound == played(clip).sound


def test_sound_that_cannot_be_converted_is_refused_before_any_frame_runs(tmp_path):
    def garble(packets):
        packets[9].update(b"\xff" * packets[9].size)

    clip = with_sound_changed(video(tmp_path / "in.mkv", panning(12), sound="aac"), garble)
    seen = counting(model := identity(tmp_path))
    with pytest.raises(errors.CorruptImage, match="its sound"):
        model.convert(clip, tmp_path / "out.webm")
    assert not seen


def test_transparency_survives_in_webm_and_is_laid_on_white_elsewhere(same, tmp_path):
    frames = [np.dstack([rgb, np.full((48, 64), 255, np.uint8)]) for rgb in panning(3)]
    for frame in frames:
        frame[:, :32, 3] = 0
    clip = video(tmp_path / "in.mov", frames, "png", pixels="rgba")
    same.convert(clip, tmp_path / "out.webm")
    same.convert(tmp_path / "out.webm", tmp_path / "back.png")
    alpha = shown(tmp_path / "back.png").pixels[2][..., 3]
    assert alpha[:, :30].max() < 5 and alpha[:, 34:].min() > 250
    assert "white" in same.convert(clip, tmp_path / "out.mp4")["Alpha"]
    assert played(tmp_path / "out.mp4").pixels[0][:, :28].min() > 245


@pytest.mark.parametrize("crf", ["0", "18"])
def test_a_repeated_frame_is_computed_once(crf, tmp_path):
    frames = [frame for frame in panning(8, 96, 128) for _ in range(3)]
    clip = video(tmp_path / "in.mp4", frames, options={"crf": crf})
    seen = counting(model := identity(tmp_path))
    notes = model.convert(clip, tmp_path / "out.mp4")
    repeats = sum(np.array_equal(a, b) for a, b in pairwise(played(clip).pixels))
    assert repeats >= (16 if crf == "0" else 8)
    assert len(seen) == 24 - repeats and notes["Repeats"].startswith(f"{repeats} ")
    assert_same_frames(played(clip), played(tmp_path / "out.mp4"), 2.5)


def test_a_small_change_is_no_repeat(tmp_path):
    frames = [photo(96, 128).copy() for _ in range(3)]
    frames[1][41, 41] ^= 64
    frames[2] = np.minimum(frames[1], 252) + 3
    seen = counting(model := identity(tmp_path))
    model.convert(video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0"), tmp_path / "out.mp4")
    assert len(seen) == 3


def a_lamp_blinks_in_one_corner(count):
    frames = [photo(64, 96).copy() for _ in range(count)]
    for number, frame in enumerate(frames):
        frame[:24, :24] = 255 * (number % 2)
    return frames


def flicker(path):
    return np.abs(
        np.diff([each[40:, 64:, :3].astype(int) for each in shown(path).pixels], axis=0)
    ).mean()


@needs_data
@pytest.mark.parametrize("runtime", ["torch", "native"])
def test_smoothing_steadies_a_still_background_across_segments_and_forgets_at_a_cut(
    runtime, tmp_path
):
    after_cut = 255 - photo(64, 96)
    frames = [*a_lamp_blinks_in_one_corner(12), after_cut]
    clip, steady = (
        video(tmp_path / f"{n}.mkv", frames[:n], "ffv1", pixels="bgr0") for n in (13, 12)
    )
    whole, split = (quickly(ANIMEGAN, runtime=runtime, segment_frames=n) for n in (60, 5))
    whole.convert(steady, tmp_path / "plain.png")
    assert "Smoothing" not in whole.convert(steady, tmp_path / "smooth.png", smoothing="on")
    assert 0 < flicker(tmp_path / "smooth.png") < flicker(tmp_path / "plain.png") / 2
    split.convert(clip, tmp_path / "split.png", smoothing="on")
    *before, last = shown(tmp_path / "split.png").pixels
    assert levels_apart(before, shown(tmp_path / "smooth.png").pixels) == 0
    assert levels_apart([last[..., :3]], [pixels_of(whole(after_cut))]) < 0.05


def test_smoothing_says_so_where_it_has_no_effect(tmp_path):
    notes = quickly().convert(
        video(tmp_path / "in.mp4", panning(2)), tmp_path / "o.mp4", smoothing=0.5
    )
    assert "no effect" in notes["Smoothing"]


@pytest.mark.parametrize("name", ["first.mp4", "last.mp4", "in.mkv", "in.webm"])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_cut_off_clip_is_refused_and_leaves_nothing(name, share, same, tmp_path):
    def index_first(container, _):
        container.container_options["movflags"] = "+faststart" if name == "first.mp4" else "0"

    codec = "libvpx-vp9" if name.endswith("webm") else "libx264"
    whole = video(tmp_path / name, panning(40, 96, 128), codec, prepare=index_first).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(errors.CorruptImage, match=r"a video, but .*cut short.* Send the whole"):
        same.convert(tmp_path / name, tmp_path / "out.mp4")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_damage_late_in_a_clip_is_refused_and_an_earlier_result_stays(
    name, in_short_segments, tmp_path
):
    clip = video(tmp_path / name, panning(60, 96, 128), options=B_FRAMES)
    content = bytearray(clip.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    clip.write_bytes(content)
    (tmp_path / "out.mp4").write_bytes(b"earlier")
    with pytest.raises(errors.CorruptImage, match="damaged"):
        in_short_segments.convert(clip, tmp_path / "out.mp4")
    assert (tmp_path / "out.mp4").read_bytes() == b"earlier" and len(list(tmp_path.iterdir())) == 2


@settings(max_examples=80)
@given(
    st.sampled_from([".mp4", ".mkv"]),
    st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_any_damage_gives_a_video_or_an_error_of_ours(same, tmp_path_factory, suffix, changes):
    folder = tmp_path_factory.mktemp("fuzz")
    clip = video(folder / f"in{suffix}", panning(4, 16, 16), sound="aac")
    content = bytearray(clip.read_bytes())
    for place, value in changes:
        content[int(place * len(content))] = value
    clip.write_bytes(content)
    try:
        same.convert(clip, folder / "out.mp4")
    except errors.BadRequest:
        assert list(folder.iterdir()) == [clip]
    else:
        with av.open(str(folder / "out.mp4")) as container:
            assert 1 <= len(list(container.decode(video=0))) <= 4


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"max_frames": 29}, "max_frames"),
        ({"max_clip_seconds": 1}, "max_clip_seconds"),
        ({"max_video_bytes": 500}, "max_video_bytes"),
        ({"max_pixels": 1000}, "max_pixels"),
    ],
)
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_limits_are_checked_before_any_frame_runs(setting, named, suffix, tmp_path):
    seen = counting(model := identity(tmp_path, **setting))
    with pytest.raises(errors.TooLarge, match=named):
        model.convert(video(tmp_path / f"in{suffix}", panning(30)), tmp_path / "out.mp4")
    assert not seen


def test_a_playlist_opens_neither_a_file_nor_a_url(same, tmp_path):
    private = video(tmp_path / "private.mp4", panning(2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp4"
        lists = [f"ffconcat version 1.0\nfile {each}\n" for each in (private.name, url)]
        lists += [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{each}\n#EXT-X-ENDLIST\n"
            for each in (private, url)
        ]
        for text in lists:
            for start in (b"", private.read_bytes()[:32], b"\x1a\x45\xdf\xa3"):
                (tmp_path / "list.mp4").write_bytes(start + text.encode())
                with pytest.raises((errors.UnsupportedMedia, errors.CorruptImage)):
                    same.convert(tmp_path / "list.mp4", tmp_path / "out.mp4")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_chain_and_options_apply_to_each_frame(tmp_path):
    (tmp_path / "chain.yaml").write_text("steps:\n  - model: upscale-x2\n  - model: upscale-x2\n")
    chain, frames = quickly(tmp_path / "chain.yaml"), panning(3, 16, 24)
    clip = video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0")
    options = {"strength": 0.5, "output_width": 72}
    chain.convert(clip, tmp_path / "out.png", **options)
    made = [each[..., :3] for each in shown(tmp_path / "out.png").pixels]
    assert levels_apart(made, [pixels_of(chain(frame, **options)) for frame in frames]) == 0


@needs_data
def test_faces_are_found_in_each_frame(tmp_path):
    detector = DATA / "weights/yunet_n_dynamic.onnx"
    model = pixserve.load(region="faces", face_detector=detector, runtime="torch", precision="fp32")
    portrait = pixels_of(DATA / "images/photos/astronaut.png")
    frames = [portrait[:256, left : left + 256, :3].copy() for left in (90, 110)]
    model.convert(video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0"), tmp_path / "out.png")
    made = [each[..., :3] for each in shown(tmp_path / "out.png").pixels]
    assert (
        levels_apart(made, [pixels_of(model(f)) for f in frames]) == 0 < levels_apart(made, frames)
    )


@pytest.mark.parametrize("source", [".mp4", ".mkv"])
@pytest.mark.parametrize("target", [".mp4", ".mkv"])
def test_tags_that_are_not_utf_8_come_back_as_valid_text(source, target, same, tmp_path):
    def tag(container, stream):
        container.metadata["title"] = stream.metadata["title"] = "CafX noir"
        stream.metadata["handler_name"] = "CafX noir"
        chapter = {"id": 1, "start": 0, "end": 80, "time_base": Fraction(1, 1000)}
        container.set_chapters([chapter | {"metadata": {"title": "CafX noir"}}])

    clip = video(tmp_path / f"in{source}", panning(3), sound="aac", prepare=tag)
    clip.write_bytes(clip.read_bytes().replace(b"CafX", "Café".encode("latin-1")))
    same.convert(clip, result := tmp_path / f"out{target}", metadata="keep")
    with av.open(str(result)) as container:
        titles = container.metadata["title"], container.chapters()[0]["metadata"]["title"]
    assert titles == ("Caf\ufffd noir",) * 2 and len(played(result).pixels) == 3
