"""Animations keep their frames, timing, loop count and transparency, as a browser sees them."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pixserve.handlers import errors
from tests.clips.media import counting, identity, levels_apart, panning, played, shown, video
from tests.support import photo, quickly, saved
from tests.viewer import DATA, needs_data
from tests.web.browser import CHROMIUM, chromium

ANIMATIONS = sorted((DATA / "animation").glob("*.*"))
KINDS = {".gif": "GIF", ".png": "PNG", ".webp": "WEBP", ".avif": "AVIF"}
PLAY = """async ([content, type]) => {
    const data = Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0));
    const decoder = new ImageDecoder({data, type});
    await Promise.all([decoder.tracks.ready, decoder.completed]);
    const track = decoder.tracks.selectedTrack, frames = [], delays = [];
    for (let frameIndex = 0; frameIndex < track.frameCount; frameIndex++) {
        const {image} = await decoder.decode({frameIndex});
        const canvas = new OffscreenCanvas(image.displayWidth, image.displayHeight);
        const context = canvas.getContext("2d");
        context.drawImage(image, 0, 0);
        const pixels = context.getImageData(0, 0, canvas.width, canvas.height).data;
        frames.push(btoa(Array.from(pixels, (level) => String.fromCharCode(level)).join("")));
        delays.push(image.duration / 1000);
        image.close();
    }
    return {frames, delays, repeats: String(track.repetitionCount)};
}"""


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=4)


@pytest.fixture(scope="module")
def in_browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    (blank := tmp_path_factory.mktemp("page") / "blank.html").write_text("")

    def play(path):
        seen = page.evaluate(
            PLAY, [base64.b64encode(path.read_bytes()).decode(), f"image/{path.suffix[1:]}"]
        )
        pixels = [np.frombuffer(base64.b64decode(each), np.uint8) for each in seen["frames"]]
        return SimpleNamespace(pixels=pixels, delays=seen["delays"], repeats=seen["repeats"])

    with chromium() as browser:
        (page := browser.new_page()).goto(blank.as_uri())
        yield play


def animation(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, KINDS[path.suffix], save_all=True, append_images=rest, **options)
    return path


@needs_data
@pytest.mark.parametrize("source", ANIMATIONS, ids=lambda path: path.name)
@pytest.mark.slow
def test_a_real_animation_looks_the_same_in_every_format(source, same, in_browser, tmp_path):
    before = in_browser(source)
    for suffix in KINDS:
        same.convert(source, result := tmp_path / f"out{suffix}")
        same.convert(result, again := tmp_path / f"again{suffix}")
        for after in map(in_browser, (result, again)):
            assert len(after.pixels) == len(before.pixels) > 1, suffix
            assert after.repeats == before.repeats, suffix
            np.testing.assert_allclose(after.delays, before.delays, atol=1, err_msg=suffix)
            assert levels_apart(before.pixels, after.pixels) <= (
                2.5 if suffix == ".avif" else 0.01
            ), suffix
        assert np.abs(shown(again).times - shown(source).times).max() <= 1


@pytest.mark.parametrize("suffix", KINDS)
def test_a_loop_count_goes_through_every_format(suffix, same, in_browser, tmp_path):
    source = animation(tmp_path / "in.png", panning(3), loop=3, duration=50)
    same.convert(source, tmp_path / f"out{suffix}")
    same.convert(tmp_path / f"out{suffix}", tmp_path / "back.png")
    assert in_browser(tmp_path / f"out{suffix}").repeats == "2"
    assert shown(tmp_path / "back.png").plays == 3


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 300), min_size=2, max_size=9),
    st.sampled_from([".png", ".webp"]),
    st.sampled_from([".png", ".webp", ".gif"]),
    st.integers(0, 2**16),
)
def test_few_colours_and_their_times_come_back_exactly(
    same, tmp_path_factory, delays, source, target, seed
):
    folder, random = tmp_path_factory.mktemp("exact"), np.random.default_rng(seed)
    palette = np.hstack([random.integers(0, 256, (200, 3)), np.full((200, 1), 255)]).astype("u1")
    palette[:20] = 0
    frames = [palette[random.integers(0, 200, (13, 17))] for _ in delays]
    clip = animation(
        folder / f"in{source}", frames, duration=[10 * n for n in delays], lossless=True
    )
    same.convert(clip, folder / f"out{target}")
    after = shown(folder / f"out{target}")
    assert levels_apart(frames, after.pixels) == 0
    assert after.times.tolist() == (10 * np.cumsum([0, *delays])).tolist()


@needs_data
def test_a_repeated_frame_is_kept_and_computed_once_and_16_bits_stay(tmp_path):
    seen = counting(model := identity(tmp_path))
    model.convert(DATA / "animation/duplicate_frame.gif", tmp_path / "out.gif")
    assert (len(seen), len(shown(tmp_path / "out.gif").pixels)) == (2, 3)
    model.convert(DATA / "animation/apng_mode_16bit.png", tmp_path / "out.png")
    assert (tmp_path / "out.png").read_bytes()[24] == 16


def test_an_animation_and_a_video_become_each_other(same, tmp_path):
    source = animation(tmp_path / "in.png", panning(4), duration=[0, 70, 330, 50])
    same.convert(source, tmp_path / "out.mp4")
    np.testing.assert_allclose(played(tmp_path / "out.mp4").times, [0, 0.1, 0.17, 0.5])
    times = [round(1000 * n / 30) for n in range(31)]
    notes = same.convert(
        video(tmp_path / "in.mp4", panning(31), times=times, sound="aac"), tmp_path / "out.gif"
    )
    assert np.abs(shown(tmp_path / "out.gif").times[:-1] - times).max() <= 5
    assert "no sound" in notes["Streams"]


@pytest.mark.parametrize("suffix", KINDS)
def test_a_still_can_be_written_in_any_of_them(suffix, tmp_path):
    (tmp_path / "in.jpg").write_bytes(saved(photo(), "JPEG"))
    quickly().convert(tmp_path / "in.jpg", tmp_path / f"out{suffix}")
    assert [each.shape for each in shown(tmp_path / f"out{suffix}").pixels] == [(80, 112, 4)]


@pytest.mark.parametrize("suffix", KINDS)
def test_an_avif_with_countless_plays_loops_for_ever(same, tmp_path, suffix):
    clip = animation(tmp_path / "in.avif", panning(3, 8, 8), duration=40)
    content = bytearray(clip.read_bytes())
    content[content.index(b"tkhd") + 32] = 0  # the first byte of the track's duration
    clip.write_bytes(content)
    same.convert(clip, tmp_path / f"out{suffix}")
    same.convert(tmp_path / f"out{suffix}", tmp_path / "again.png")
    assert Image.open(tmp_path / "again.png").info["loop"] == 0


@settings(max_examples=120)
@given(st.sampled_from(list(KINDS)), st.floats(0.02, 0.999), st.none() | st.integers(0, 255))
def test_any_damage_gives_an_animation_or_an_error_of_ours(
    same, tmp_path_factory, suffix, place, value
):
    folder = tmp_path_factory.mktemp("fuzz")
    clip = animation(folder / f"in{suffix}", panning(6, 8, 8), duration=40)
    content, at = clip.read_bytes(), int(place * clip.stat().st_size)
    clip.write_bytes(content[:at] + (b"" if value is None else bytes([value]) + content[at + 1 :]))
    try:
        same.convert(clip, folder / "out.png")
    except errors.BadRequest:
        assert list(folder.iterdir()) == [clip]
    else:  # a GIF that ends just after a frame is whole, for all that anyone can tell
        assert len(shown(folder / "out.png").pixels) == 6 or value is not None or suffix == ".gif"


@pytest.mark.parametrize("suffix", KINDS)
def test_limits_are_checked_before_any_frame_runs(suffix, tmp_path):
    clip = animation(tmp_path / f"in{suffix}", panning(6), duration=500)
    for setting in ({"max_frames": 5}, {"max_clip_seconds": 2}):
        seen = counting(model := identity(tmp_path, **setting))
        with pytest.raises(errors.TooLarge, match=next(iter(setting))):
            model.convert(clip, tmp_path / "out.gif")
        assert not seen


def test_calling_a_model_gives_the_first_frame_only_if_that_is_asked_for(same, tmp_path):
    clip = animation(tmp_path / "in.png", frames := panning(3))
    with pytest.raises(errors.BadRequest, match=r"3 frames.*frames=first.*convert"):
        same(clip)
    assert levels_apart([np.asarray(same(clip, frames="first"))], frames[:1]) == 0
    with pytest.raises(errors.BadRequest, match="convert"):
        same(Image.open(io.BytesIO(clip.read_bytes())), frames="all")


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])  # Pillow crashes while it writes such an AVIF
def test_every_frame_is_turned_upright_as_a_still_is(same, tmp_path, kind, orientation):
    frames = [Image.fromarray(frame) for frame in (photo(), 255 - photo())]
    (exif := Image.Exif())[274] = orientation
    options = {"save_all": True, "append_images": frames[1:], "lossless": True}
    frames[0].save(clip := tmp_path / "in", kind, exif=exif.tobytes(), **options)
    same.convert(clip, tmp_path / "out.png", frames="all")
    first, second = (frame[..., :3] for frame in shown(tmp_path / "out.png").pixels)
    assert np.array_equal(first, same(clip, frames="first"))
    assert np.array_equal(second, 255 - first)
