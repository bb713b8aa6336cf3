"""No motion, segment or pixel is lost, and an error names whose fault it is."""

import errno
import resource
import signal
from contextlib import closing, contextmanager

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pixserve.handlers import errors
from pixserve.handlers.blobs import framing
from pixserve.handlers.clips.conversion import Conversion
from pixserve.handlers.clips.rendering import render
from pixserve.handlers.core.model import Options, Usage
from pixserve.handlers.wire.exchange import ReplyLimit
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from tests.clips.media import counting, identity, levels_apart, panning, played, shown, video
from tests.clips.test_animation import animation
from tests.codec.files import noise
from tests.support import photo, quickly, saved, write
from tests.viewer import CASES, needs_cases


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=5)


def colours(file):
    return [frame[..., :3] for frame in shown(file).pixels]


def hdr(path, frames, curve, **options):
    def tag(_, stream):
        coder = stream.codec_context
        coder.color_trc, coder.color_primaries, coder.colorspace = curve, 9, 9

    return video(path, frames, pixels="yuv420p10le", prepare=tag, **options)


@pytest.mark.parametrize(("suffix", "curve"), [(".mov", 18), (".mkv", 16), (".mp4", 16)])
def test_hdr_with_sound_and_one_keyframe_gives_every_frame(suffix, curve, same, tmp_path):
    frames = [noise(96, 128, 3) // 2 + frame // 2 for frame in panning(24, 96, 128)]
    options = {"g": "999", "crf": "4", "sc_threshold": "0"}
    clip = hdr(tmp_path / f"in{suffix}", frames, curve, options=options, sound="aac")
    assert clip.stat().st_size > 2**16  # more than a demuxer reads at once
    same.convert(clip, result := tmp_path / f"out{suffix}")
    assert len(played(result).pixels) == 24 and played(result).sound == played(clip).sound


def test_hdr_that_fades_in_after_its_only_keyframe_keeps_its_highlights(same, tmp_path):
    ramp = np.tile(np.linspace(0, 255, 64)[None, :, None], (16, 1, 3))
    frames = [(ramp * min(1, 0.3 + n / 8)).astype("u1") for n in range(16)]
    clip = hdr(tmp_path / "in.mp4", frames, 18, options={"crf": "1", "sc_threshold": "0"})
    same.convert(clip, tmp_path / "out.png")
    row = colours(tmp_path / "out.png")[-1][8, :, 1].astype(int)
    assert row[50] < row[54] < row[-1]


@needs_cases
def test_the_reported_clips(same, tmp_path):
    same.convert(clip := CASES / "hdr-video-with-sound/hlg.mov", tmp_path / "out.mov")
    before, after = played(clip), played(tmp_path / "out.mov")
    assert len(after.pixels) == len(before.pixels) and after.sound == before.sound
    same.convert(clip := CASES / "dim-motion/night.mp4", tmp_path / "out.png")
    assert levels_apart(played(clip).pixels, colours(tmp_path / "out.png")) == 0


@settings(max_examples=15)
@given(st.integers(1, 20), st.integers(1, 4), st.sampled_from([1, 3, 99]))
def test_nothing_that_moves_is_frozen(same, tmp_path_factory, levels, side, held):
    folder, scenes = tmp_path_factory.mktemp("faint"), panning(9)
    frames = [scenes[number // held] // 2 for number in range(9)]
    for number, frame in enumerate(frames):
        frame[21 : 21 + side, 3 * number : 3 * number + side] += levels
    same.convert(video(folder / "in.mkv", frames, "ffv1", pixels="bgr0"), folder / "out.png")
    assert levels_apart(frames, colours(folder / "out.png")) == 0


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
@pytest.mark.parametrize("least", [0, 255])
def test_a_transparent_video_stays_so_in_its_own_container(suffix, least, same, tmp_path):
    alpha = np.tile(np.linspace(least, 255, 63).astype("u1"), (47, 1))
    frames = [np.dstack([rgb, alpha]) for rgb in panning(7, 47, 63)]
    codec, pixels = ("png", "rgba") if suffix == ".mov" else ("ffv1", "bgra")
    clip = video(tmp_path / f"in{suffix}", frames, codec, pixels=pixels)
    result = tmp_path / f"out{suffix}"
    assert "Alpha" not in same.convert(clip, result)
    with av.open(str(result)) as container:
        assert container.streams.video[0].codec_context.name == ("h264" if least else "prores")
        made = [frame.to_ndarray(format="rgba")[:47, :63] for frame in container.decode(video=0)]
    assert levels_apart([alpha] * 7, [each[..., 3] for each in made]) < 1
    # An opaque one is H.264 in 4:2:0, which blurs its colours.
    assert levels_apart([f[:, 8:] for f in frames], [f[:, 8:] for f in made]) < (3 if least else 2)
    same.convert(result, tmp_path / "back.png")
    back = shown(tmp_path / "back.png").pixels
    assert levels_apart([alpha] * 7, [f[:47, :63, 3] for f in back]) < 1


@pytest.mark.parametrize(
    ("source", "target"), [("mov", "mov"), ("mkv", "mkv"), ("webm", "mov"), ("png", "mkv")]
)
def test_a_clip_that_fades_out_keeps_its_alpha(source, target, same, tmp_path):
    levels, clip = [255] * 11 + [128, 0], tmp_path / f"in.{source}"
    frames = [np.dstack([rgb, rgb[..., 0] * 0 + levels[n]]) for n, rgb in enumerate(panning(13))]
    if source == "png":
        first, *rest = map(Image.fromarray, frames)
        first.save(clip, save_all=True, append_images=rest)
    else:
        codecs = {"mov": ("png", "rgba"), "mkv": ("ffv1", "bgra"), "webm": ("libvpx", "yuva420p")}
        codec, pixels = codecs[source]
        video(clip, frames, codec, {"auto-alt-ref": "0"}, pixels=pixels)
    assert "Alpha" not in same.convert(clip, tmp_path / f"out.{target}")
    assert alpha_of(tmp_path / f"out.{target}") == pytest.approx(levels, abs=2)


def alpha_of(path):
    with av.open(str(path)) as container:
        return [each.to_ndarray(format="rgba")[..., 3].mean() for each in container.decode(video=0)]


def test_a_mov_keeps_the_alpha_that_the_model_makes(tmp_path):
    code = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, image):
                return torch.cat([image, image[:, :1] * 0 + 0.25], 1)
    """
    torch.save({}, weights := tmp_path / "w.pt")
    code = write(tmp_path / "net.py", code)
    model = quickly(weights, model_file=code, range="0..1", segment_frames=2)
    model.convert(video(tmp_path / "in.mov", panning(5)), tmp_path / "out.mov")
    assert alpha_of(tmp_path / "out.mov") == pytest.approx([64] * 5, abs=1)


@pytest.mark.parametrize("count", [1, 12])
def test_interlaced_video_has_no_comb(count, same, tmp_path):
    moments = [np.full((48, 128, 3), 40, "u1") for _ in range(2 * count)]
    for number, moment in enumerate(moments):
        moment[:, 4 * number : 4 * number + 16] = 220
    woven = [moment.copy() for moment in moments[::2]]
    for frame, later in zip(woven, moments[1::2], strict=True):
        frame[::2] = later[::2]
    clip = video(tmp_path / "in.mp4", woven, options={"x264-params": "bff=1", "crf": "1"})
    assert "deinterlaced" in same.convert(clip, tmp_path / "out.png")["Interlaced"]
    assert levels_apart(woven, moments[::2]) > 5
    assert levels_apart(colours(tmp_path / "out.png"), moments[::2]) < 1.5


def relabelled(path, old, new):
    """Its stream claims another codec, which PyAV cannot write."""
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


def test_subtitles_that_are_pictures_are_never_dropped(same, tmp_path):
    clip = video(tmp_path / "in.mkv", panning(6), subtitles="subrip")
    relabelled(clip, b"S_TEXT/UTF8", b"S_HDMV/PGS\0")
    with pytest.raises(errors.BadRequest, match=r"subtitles are pictures.*Ask for mkv"):
        same.convert(clip, tmp_path / "out.mp4")
    same.convert(clip, tmp_path / "out.mkv")
    with av.open(str(tmp_path / "out.mkv")) as container:
        assert container.streams.subtitles[0].codec_context.name == "pgssub"


def test_the_only_sound_is_never_dropped(same, tmp_path):
    clip = relabelled(video(tmp_path / "in.mkv", panning(6), sound="aac"), b"A_AAC", b"A_XYZ")
    with pytest.raises(errors.UnsupportedMedia, match="would be silent"):
        same.convert(clip, tmp_path / "out.mkv")


def a_dot_crosses(scene, count):
    frames = [scene.copy() for _ in range(count)]
    for number, frame in enumerate(frames):
        frame[5:8, number : number + 3] = 255
    return frames


def ask(model, path, most, query=""):
    request = Request({"body": path.read_bytes()}, {"pixserve-query": query})
    return Worker(model, ReplyLimit(most)).answer([request])[0]


@pytest.mark.parametrize("format", ["gif", "apng", "webp"])
def test_a_result_that_will_pass_its_limit_is_refused_after_one_segment(format, tmp_path):
    clip = animation(tmp_path / "in.gif", a_dot_crosses(noise(64, 64, 3) // 64 * 64, 60))
    seen = counting(model := identity(tmp_path, segment_frames=5))
    size = len(ask(model, clip, 2**30, f"format={format}&frames=all").body)
    assert ask(model, clip, size, f"format={format}&frames=all").status == 200
    seen.clear()
    reply = ask(model, clip, size * 3 // 4, f"format={format}&frames=all")
    assert reply.status == 413 and len(seen) == 5 and "max_reply_bytes" in str(reply.error)
    assert ask(model, clip, size - 1, f"format={format}&frames=all").status == 413


def test_a_busy_start_does_not_condemn_a_plain_clip(same, tmp_path):
    plain = [np.full((64, 64, 3), number, np.uint8) for number in range(55)]
    clip = animation(tmp_path / "in.png", [noise(64, 64, 3) + n for n in range(5)] + plain)
    whole = ask(same, clip, 2**30, "frames=all").body
    assert ask(same, clip, len(whole), "frames=all").body == whole


@contextmanager
def conversion_of(model, clip, format):
    (folder := clip.parent / "segments").mkdir(exist_ok=True)
    options = Options(format, frames="all")
    with clip.open("rb") as file, closing(Conversion(file, folder, options, model.limits)) as made:
        yield made


def rendered(model, conversion):
    return model.run_frames(render(conversion.take().content, model, {}, Usage()))


@pytest.mark.parametrize("format", ["gif", "png", "webp", "avif", "mp4"])
def test_segments_take_about_what_the_result_takes(format, tmp_path):
    model = identity(tmp_path, segment_frames=20)
    clip = animation(tmp_path / "in.png", a_dot_crosses(photo(96, 128), 40))
    with conversion_of(model, clip, format) as conversion:
        model.run_segments(conversion, {})
        conversion.join(result := tmp_path / "result")
    stored = sum(path.stat().st_size for path in tmp_path.glob("segments/*"))
    assert stored < 1.5 * result.stat().st_size


@pytest.mark.parametrize("count", [2, 11])
@pytest.mark.parametrize("clear_from", [0, 5, 99])
def test_an_avif_is_joined_from_its_segments(count, clear_from, same, tmp_path):
    frames = [np.dstack([rgb, np.full((48, 64), 255, np.uint8)]) for rgb in panning(count)]
    for frame in frames[clear_from:]:
        frame[:16, :16] = 0
    delays = [20 + 10 * number for number in range(count)]
    clip = animation(tmp_path / "in.png", frames, duration=delays, loop=3)
    same.convert(clip, result := tmp_path / "out.avif")
    after = shown(result)
    assert max(levels_apart([a], [b]) for a, b in zip(frames, after.pixels, strict=True)) < 3.5
    assert all((a[..., 3] == b[..., 3]).all() for a, b in zip(frames, after.pixels, strict=True))
    assert np.diff(after.times).tolist() == delays
    with av.open(str(result)) as container:  # FFmpeg reads both the still and the sequence
        still, *_, sequence = container.streams.video
        assert (still.frames, sequence.frames) == (1, count)
        assert levels_apart([frames[0][16:, :, :3]], [played(result).pixels[0][16:]]) < 3.5
    same.convert(result, tmp_path / "back.png")
    assert shown(tmp_path / "back.png").plays == 3


def test_segments_of_version_1_resume(tmp_path):
    seen = counting(model := identity(tmp_path, segment_frames=5))
    clip = animation(tmp_path / "in.png", frames := panning(12))
    with conversion_of(model, clip, "avif") as conversion:
        head, (carried, *_) = framing.unpack(rendered(model, conversion))
    stills = [saved(np.dstack([f, np.full((48, 64), 255, np.uint8)]), "PNG") for f in frames[:5]]
    stored = framing.pack(head | {"version": 1}, [carried, *stills])
    (tmp_path / "segments/00000000.segment").write_bytes(stored)
    with conversion_of(model, clip, "avif") as conversion:
        model.run_segments(conversion, {})
        assert conversion.join(tmp_path / "out.avif")["Resumed"] == "after 5 frames"
    assert len(seen) == 12 and levels_apart(frames, colours(tmp_path / "out.avif")) < 2.5


@contextmanager
def room_for(size):
    """No file may grow past this, which the system reports as it does a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", ["mp4", "mkv", "webm", "gif", "png", "webp", "avif", "tiff"])
def test_a_step_that_meets_a_full_disk_can_be_tried_again(format, same, tmp_path):
    clip, result = video(tmp_path / "in.mp4", panning(12), sound="aac"), tmp_path / "result"
    with conversion_of(same, clip, format) as conversion:
        for again in ("keep", "take"):
            segment = rendered(same, conversion)
            with pytest.raises(OSError) as raised, room_for(100):
                conversion.keep(segment)
            assert raised.value.errno == errno.EFBIG
            if again == "keep":
                conversion.keep(segment)
        same.run_segments(conversion, {})
        conversion.join(result)
        size, stored = result.stat().st_size, sorted(tmp_path.glob("segments/*"))
        for room in (0, size // 2, size - 1):
            with pytest.raises(OSError) as raised, room_for(room):
                conversion.join(result)
            assert raised.value.errno == errno.EFBIG and not result.exists()
        assert conversion.join(result)["Frames"] == "12" and result.stat().st_size == size
    assert sorted(tmp_path.glob("segments/*")) == stored and len(stored) == 3


def test_a_full_disk_is_named_and_the_segments_wait(tmp_path):
    seen = counting(model := identity(tmp_path, segment_frames=2))
    clip = animation(tmp_path / "in.png", panning(12))
    with pytest.raises(errors.FileError, match="Make room"), room_for(30_000):
        model.convert(clip, tmp_path / "out.png")
    assert model.convert(clip, tmp_path / "out.png")["Resumed"] == "after 12 frames"
    assert len(seen) == 12
    with room_for(100):
        reply = ask(model, clip, 2**30, "frames=all")
    assert reply.status == 507


@pytest.mark.parametrize(
    ("library", "name", "source"),
    [
        (av, "open", "in.mp4"),
        (av, "VideoFrame", "in.mp4"),
        (np, "dstack", "in.gif"),
    ],
)
def test_a_library_that_has_changed_is_blamed_on_neither_the_model_nor_the_file(
    library, name, source, same, tmp_path, monkeypatch
):
    clip = (video if source == "in.mp4" else animation)(tmp_path / source, panning(3))
    monkeypatch.delattr(library, name)
    reply = ask(same, clip, 2**30, "frames=all")
    assert reply.status == 500 and str(reply.error).startswith("pixserve itself failed")
