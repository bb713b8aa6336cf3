"""By default a result plays anywhere, and `codec` chooses any other encoding."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from pixserve.handlers import errors
from pixserve.handlers.blobs import framing
from pixserve.handlers.core.options import CODECS, Options
from tests.clips.media import counting, heard, identity, levels_apart, panning, played, shown, video
from tests.clips.test_nothing_lost import ask, conversion_of, hdr, rendered
from tests.codec.files import noise
from tests.viewer import CASES, DATA, needs_data
from tests.web.browser import CHROMIUM, chromium

SUFFIXES = {".mp4", ".mov", ".mkv", ".webm", ".vob", ".avi", ".wmv"}
SHARED = [
    path
    for path in sorted([*CASES.glob("*/*"), *DATA.glob("video/*")])
    if path.suffix.lower() in SUFFIXES and not path.name.startswith("right")
]
PLAY = """async (content) => {
  const video = document.createElement("video"), canvas = document.createElement("canvas");
  const happens = (name) => new Promise((resolve, reject) => {
    video.addEventListener(name, resolve);
    video.onerror = () => reject(new Error(video.error.message));
  });
  video.src = `data:video/mp4;base64,${content}`;
  const shown = new Promise((resolve) => video.requestVideoFrameCallback(resolve));
  await Promise.all([happens("loadeddata"), shown]);
  Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  Object.assign(video, { muted: true, playbackRate: 16 });
  const unlessEnded = (error) => video.ended || Promise.reject(error); // a short clip may end first
  await Promise.all([happens("ended"), video.play().catch(unlessEnded)]);
  return { frame: canvas.toDataURL(), soundBytes: video.webkitAudioDecodedByteCount };
}"""


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=3)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The default MP4 of each shared clip, made once."""
    model, made = identity(folder := tmp_path_factory.mktemp("shared")), {}

    def result_of(clip):
        if clip not in made:
            model.convert(clip, path := folder / f"{len(made)}.mp4")
            made[clip] = path
        return made[clip]

    return result_of


def encoding_of(path):
    with av.open(str(path)) as container:
        coder = container.streams.video[0].codec_context
        return coder.codec.canonical_name, coder.pix_fmt.replace("yuvj", "yuv")


@pytest.mark.parametrize("clip", SHARED, ids=lambda path: path.name)
def test_each_shared_clip_has_the_right_frames_times_and_sound(clip, results):
    before, after = played(clip), played(result := results(clip))
    assert encoding_of(result) == ("h264", "yuv420p")
    shift = after.times[0] - before.times[0] if clip.suffix == ".vob" else 0
    assert after.times - shift == pytest.approx(before.times, abs=0.001)
    is_mended = clip.name in {"dvd.mkv", "call.webm"}
    due = played(clip.with_stem("right")).pixels if is_mended else before.pixels
    height, width = due[0].shape[:2]
    assert after.pixels[0].shape[:2] == (height + height % 2, width + width % 2)
    if before.first.color_trc != 18:  # other tests judge the tone mapping
        assert levels_apart(due, [each[:height, :width] for each in after.pixels]) < 6
    if before.sound and (sound := heard(clip)).codec in {"aac", "mp3"}:
        assert after.sound == before.sound
        assert after.sound_times == pytest.approx(before.sound_times, abs=0.001)
    elif before.sound:
        made = heard(result)
        assert made.codec == "aac" and made.starts - shift == pytest.approx(sound.starts, abs=0.01)
        assert made.stops - shift == pytest.approx(sound.stops, abs=0.01)


@needs_data
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.timeout(120)
def test_each_default_mp4_plays_in_chromium(results, tmp_path):
    deep = hdr(tmp_path / "deep.mov", panning(4, 66, 98), 18, sound="pcm_s16le")
    with chromium() as browser:
        page = browser.new_page()
        for clip in [*SHARED, deep]:
            stored, content = played(results(clip)), base64.b64encode(results(clip).read_bytes())
            seen = page.evaluate(PLAY, content.decode())
            due = np.rot90(stored.pixels[0], stored.first.rotation // 90)
            frame = Image.open(io.BytesIO(base64.b64decode(seen["frame"].split(",")[1])))
            frame = np.asarray(frame.convert("RGB").resize(due.shape[1::-1]))
            assert levels_apart([due], [frame]) < 6, clip.name
            assert bool(seen["soundBytes"]) == bool(stored.sound), clip.name


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
@pytest.mark.parametrize("sound", ["pcm_s16le", "ac3", "flac"])
def test_the_default_is_8_bit_h264_in_420_with_aac(suffix, sound, same, tmp_path):
    frames, result = panning(8, 72, 128), tmp_path / f"out{suffix}"
    clip = video(tmp_path / "in.mkv", frames, pixels="yuv420p10le", sound=sound, beep=0.1)
    notes = same.convert(clip, result, max_side=80)
    assert encoding_of(result) == ("h264", "yuv420p") and played(result).pixels[0].shape[0] == 46
    assert "80x45" in notes["Padded"] and "hevc-10bit" in notes["Depth"]
    assert heard(result).codec == "aac" and f"from {sound} to aac" in notes["Streams"]
    assert heard(result).starts == pytest.approx(heard(clip).starts, abs=0.005)


def test_an_odd_side_is_padded_and_no_pixel_moves(same, tmp_path):
    def turn(_, stream):
        stream.set_display_matrix([0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30])

    frames = [np.repeat(noise(33, 47, 3)[..., :1], 3, 2)]
    clip = video(tmp_path / "in.mov", frames, "png", pixels="gray", prepare=turn)
    same.convert(clip, tmp_path / "out.mp4", quality=100)
    made = np.rot90(played(tmp_path / "out.mp4").pixels[0], -1)
    assert (
        made.shape == (48, 34, 3)
        and levels_apart([np.rot90(frames[0], -1)], [made[:47, :33]]) < 1.5
    )


@pytest.mark.parametrize(
    ("pixels", "suffix"), [("yuv444p", ".mp4"), ("yuv422p", ".mov"), ("yuv444p", ".webm")]
)
def test_finer_chroma_is_kept_at_the_best_quality_and_else_its_loss_is_told(
    pixels, suffix, same, tmp_path
):
    frame, result = np.zeros((48, 64, 3), "u1"), tmp_path / f"out{suffix}"
    frame[::2, :, 0] = frame[1::2, :, 2] = 255
    clip = video(tmp_path / "in.mp4", [frame] * 4, options={"crf": "1"}, pixels=pixels)
    assert (
        "quality=100" in same.convert(clip, result)["Chroma"]
        and encoding_of(result)[1] == "yuv420p"
    )
    assert (
        "Chroma" not in same.convert(clip, result, quality=100) and encoding_of(result)[1] == pixels
    )
    assert levels_apart(played(clip).pixels, played(result).pixels) < 2


ENCODINGS = {
    "h264": (".mkv", "h264", "yuv420p"),
    "h264-10bit": (".mp4", "h264", "yuv420p10le"),
    "h264-444": (".mov", "h264", "yuv444p"),
    "h264-444-10bit": (".mp4", "h264", "yuv444p10le"),
    "hevc": (".mov", "hevc", "yuv420p"),
    "hevc-10bit": (".mp4", "hevc", "yuv420p10le"),
    "hevc-444": (".mkv", "hevc", "yuv444p"),
    "hevc-444-10bit": (".mp4", "hevc", "yuv444p10le"),
    "vp9": (".mp4", "vp9", "yuv420p"),
    "vp9-444": (".mp4", "vp9", "yuv444p"),
    "av1": (".mp4", "av1", "yuv420p"),
    "av1-10bit": (".mp4", "av1", "yuv420p10le"),
    "prores": (".mov", "prores", "yuv422p10le"),
    "prores-4444": (".mov", "prores", "yuv444p12le"),
    "lossless": (".mp4", "ffv1", "bgr0"),
}


def squeeze(_, stream):
    stream.codec_context.sample_aspect_ratio = Fraction(3, 2)


@pytest.mark.parametrize("codec", CODECS)
def test_each_codec(codec, same, tmp_path):
    suffix, *due = ENCODINGS[codec]
    clip = video(
        tmp_path / "in.mov", panning(5, 65, 97), pixels="yuv444p", sound="ac3", prepare=squeeze
    )
    notes = same.convert(clip, result := tmp_path / f"out{suffix}", codec=codec)
    before, after = played(clip), played(result)
    assert list(encoding_of(result)) == due and not notes.keys() & {"Chroma", "Depth", "Streams"}
    assert levels_apart(before.pixels, [each[:65, :97] for each in after.pixels]) < 3
    assert (after.sound, after.aspect) == (before.sound, before.aspect)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
@pytest.mark.parametrize("layout", ["rgb24", "rgba", "rgb48be", "rgba64be"])
def test_lossless_keeps_every_bit(layout, suffix, same, tmp_path):
    kind, channels = "u2" if "be" in layout else "u1", 3 + ("a" in layout)
    samples = np.random.default_rng(0).integers(1, np.iinfo(kind).max, (4, 9, 11, channels), kind)
    with av.open(str(clip := tmp_path / "in.mov"), "w") as container:
        stream = container.add_stream("png", 25, width=11, height=9, pix_fmt=layout)
        for frame in [*(av.VideoFrame.from_ndarray(each, layout) for each in samples), None]:
            container.mux(stream.encode(frame))
    same.convert(clip, result := tmp_path / f"out{suffix}", codec="lossless")
    with av.open(str(result)) as container:
        assert np.array_equal([f.to_ndarray(format=layout) for f in container.decode()], samples)


def test_an_mkv_gets_square_pixels_if_its_codec_cannot_state_others(same, tmp_path):
    clip = video(tmp_path / "in.mp4", panning(2), prepare=squeeze)
    assert "3/2" in same.convert(clip, tmp_path / "out.mkv", codec="vp9")["Pixels"]
    assert played(tmp_path / "out.mkv").pixels[0].shape == (48, 96, 3)


def test_a_codec_that_does_not_fit_names_what_does(same, tmp_path):
    clip = video(tmp_path / "in.mp4", panning(2))
    with pytest.raises(errors.BadRequest, match=r"mp4 cannot hold the codec prores.*mov, mkv"):
        same.convert(clip, tmp_path / "out.mp4", codec="prores")
    with pytest.raises(errors.BadRequest, match="HEVC needs 64 pixels"):
        same.convert(clip, tmp_path / "out.mp4", codec="hevc")
    assert "must be" in str(ask(same, clip, 2**30, "codec=xvid").error)
    assert "no codec" in str(ask(same, clip, 2**30, "codec=vp9&format=gif&strict=true").error)
    assert list(tmp_path.iterdir()) == [clip]


@pytest.mark.parametrize(("format", "computed"), [("mp4", 10), ("png", 7)])
def test_an_earlier_releases_segments_resume_unless_they_are_a_videos(format, computed, tmp_path):
    seen = counting(model := identity(tmp_path, segment_frames=3))
    clip = video(tmp_path / "in.mkv", frames := panning(7), "ffv1", pixels="bgr0")
    with conversion_of(model, clip, format) as conversion:
        head, blocks = framing.unpack(rendered(model, conversion))
    (tmp_path / "segments/00000000.segment").write_bytes(
        framing.pack(head | {"version": 1}, blocks)
    )
    with conversion_of(model, clip, format) as conversion:
        model.run_segments(conversion, {})
        conversion.join(result := tmp_path / f"out.{format}")
    made = (played if format == "mp4" else shown)(result).pixels
    assert len(seen) == computed and levels_apart(frames, [each[..., :3] for each in made]) < 3


def test_segments_of_another_codec_are_not_resumed():
    assert ascii(Options("mp4")) != ascii(Options("mp4", codec="hevc"))
