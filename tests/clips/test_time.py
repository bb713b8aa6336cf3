"""Models that see time give what a plain loop over the frames gives."""

import signal
import subprocess
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

import pixserve
from pixserve.handlers.blobs import framing
from pixserve.handlers.clips.conversion import Conversion
from pixserve.handlers.clips.rendering import render
from pixserve.handlers.core.model import Options, Usage
from pixserve.handlers.core.scenes import THUMBNAIL, is_cut
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError, TooLarge
from pixserve.handlers.samples import PORTRAIT, sample
from pixserve.handlers.tuning.choice import list_candidates
from pixserve.handlers.wire.messages import Request
from tests.clips import temporal_networks as nets
from tests.clips.loops import (
    FIRST,
    FRAMES,
    SCENES,
    chain,
    export_like,
    exported,
    interpolating_loop,
    levels,
    lossless,
    recurrent_loop,
    run,
    seeded,
    tensor,
    window_loop,
    worst,
)
from tests.clips.media import panning, played, shown
from tests.support import (
    DATA,
    PIXSERVE,
    UPSCALER,
    answer,
    decibels,
    eventually,
    photo,
    pixels_of,
    quickly,
    saved,
)
from tests.viewer import needs_data

# State


@pytest.fixture(scope="module")
def rvm(tmp_path_factory):
    module, keywords = seeded(tmp_path_factory.mktemp("rvm"), "Rvm")
    return module, quickly(**keywords, output=0, segment_frames=3), keywords


def test_state_is_found_carried_across_segments_and_reset_at_a_cut(rvm, tmp_path):
    module, model, _ = rvm
    made, notes = run(model, lossless(tmp_path))
    assert worst(made, recurrent_loop(module)) > 60 and notes["Cuts"] == "1"
    assert model.describe()["state"] == {f"r{n}": f"output_{n + 1}" for n in (1, 2, 3, 4)}
    forgetful = recurrent_loop(module, scenes=[[frame] for frame in FRAMES])
    assert worst(made, forgetful) < 40
    assert decibels(model(FIRST[0]), made[0]) > 60


def test_cuts_need_not_be_looked_for(rvm, tmp_path):
    module, _, keywords = rvm
    made, notes = run(quickly(**keywords, output=0, scene_cuts=False), lossless(tmp_path))
    assert worst(made, recurrent_loop(module, scenes=[FRAMES])) > 60 and "Cuts" not in notes


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", None])
def test_video_matting_needs_only_its_task(runtime, rvm, tmp_path):
    module, _, keywords = rvm
    if runtime:
        keywords = {"model": export_like(tmp_path / "rvm.onnx"), "runtime": runtime}
    model = quickly(**keywords, task="mask", segment_frames=4)
    expected, clip = list(recurrent_loop(module, 1)), lossless(tmp_path)
    assert worst(run(model, clip, matte=True)[0], expected) > 55
    model.convert(clip, tmp_path / "cut.png")
    alphas = (each[..., 3] for each in shown(tmp_path / "cut.png").pixels)
    assert worst(alphas, (each[..., 0] for each in expected)) > 55


@pytest.mark.parametrize("format", ["class", "trace", "onnx"])
def test_state_with_no_default_starts_as_zeros(format, tmp_path):
    module, keywords = seeded(tmp_path, "Carry")
    example, settings = {"x": tensor(FIRST[0][:32, :48]), "h": torch.zeros(1, 5, 16, 24)}, {}
    if format == "trace":
        torch.jit.trace(module, tuple(example.values())).save(path := tmp_path / "traced.pt")
        keywords = {"model": path}
    elif format == "onnx":
        keywords = {"model": exported(module, tmp_path / "m.onnx", example, ["a", "b"], (2, 3))}
    else:
        settings = {"state": "{h: 0}"}
    state, expected = torch.zeros(1, 5, 32, 48), []
    for frame in FIRST:
        state, picture = module(tensor(frame), state)
        expected.append(levels(picture))
    model = quickly(**keywords, **settings, range="0..1", segment_frames=3)
    assert worst(run(model, lossless(tmp_path, FIRST))[0], expected) > 60


def test_each_tile_of_a_network_of_one_size_has_its_own_state(tmp_path):
    module, _ = seeded(tmp_path, "Carry")
    example = {"x": tensor(FIRST[0][:, :64]), "h": torch.zeros(1, 5, 32, 32)}
    model = quickly(exported(module, tmp_path / "m.onnx", example, ["a", "b"]), range="0..1")
    wide, notes = run(model, lossless(tmp_path, FIRST))
    left = run(model, lossless(tmp_path, [each[:, :64].copy() for each in FIRST]))[0]
    assert notes["Fit"].startswith("tiles")
    assert worst((each[:, :32] for each in wide), (each[:, :32] for each in left)) > 60


def test_clips_that_take_turns_keep_their_own_state(rvm, tmp_path):
    module, model, _ = rvm
    clips = [lossless(tmp_path, each, f"{n}.mkv").read_bytes() for n, each in enumerate(SCENES)]
    requests = [Request({"body": body, "format": b"apng"}, {}) for body in clips]
    *moving, still = answer(model, [*requests, Request({"body": saved(FIRST[3])}, {})], 2**30)
    made = [each[..., :3] for reply in moving for each in shown(reply.body).pixels]
    assert worst(made, recurrent_loop(module)) > 60
    assert worst([still.body], recurrent_loop(module, scenes=[FIRST[3:4]])) > 60


def test_pages_share_no_state(rvm, tmp_path):
    module, model, _ = rvm
    first, *rest = map(Image.fromarray, FIRST[:3])
    first.save(tmp_path / "in.tiff", save_all=True, append_images=rest)
    made = run(model, tmp_path / "in.tiff", smoothing="on")[0]
    assert worst(made, recurrent_loop(module, scenes=[[each] for each in FIRST[:3]])) > 60


def test_a_frame_too_large_to_run_whole_is_refused_with_a_size_that_fits(rvm, tmp_path):
    model = quickly(**rvm[2], output=0, memory_mb=32, tiles=True)
    clip = lossless(tmp_path, panning(2, 400, 600))
    with pytest.raises(TooLarge, match=r"recurrent.*max_side=\d+") as refusal:
        run(model, clip)
    side = int(str(refusal.value).partition("max_side=")[2].partition("`")[0])
    assert run(model, clip, max_side=side)[1]["Fit"] == "whole"


# Windows


@pytest.mark.parametrize(
    ("layout", "window", "runtime"),
    [
        ("channels", (-2, 2), "native"),
        ("channels", (-1, 0), "torch"),
        ("channels", (0, 2), "onnxruntime"),
        ("time", (-1, 1), "torch"),
        ("time", (-3, 1), "onnxruntime"),
        ("colours, then time", (-1, 1), "torch"),
    ],
)
def test_a_window_ends_with_its_scene_and_reaches_across_segments(
    layout, window, runtime, tmp_path
):
    count = window[1] - window[0] + 1
    module, keywords = seeded(tmp_path, "Window", layout=layout, count=count)

    def stacked(frames):
        return (
            torch.cat(frames, 1)
            if layout == "channels"
            else torch.stack(frames, 1 + ("," in layout))
        )

    if runtime == "onnxruntime":
        example = stacked([tensor(FIRST[0])] * count)
        free = example.ndim - 2, example.ndim - 1
        keywords = {"model": exported(module, tmp_path / "m.onnx", {"x": example}, ["y"], free)}
    model = quickly(**keywords, window=window, range="0..1", runtime=runtime, segment_frames=2)
    made, notes = run(model, lossless(tmp_path))
    expected = window_loop(lambda frames: module(stacked(frames)), SCENES, -window[0], window[1])
    assert worst(made, expected) > 60 and notes["Runtime"].startswith(runtime)
    assert decibels(model(FIRST[0]), levels(module(stacked([tensor(FIRST[0])] * count)))) > 60


def test_a_repeated_frame_is_computed_until_its_whole_window_repeats(tmp_path):
    module, keywords = seeded(tmp_path, "Window")
    frames = [FIRST[0], *[FIRST[1]] * 5, FIRST[2]]
    made, notes = run(quickly(**keywords, window="-1,1", range="0..1"), lossless(tmp_path, frames))
    assert worst(made, window_loop(lambda each: module(torch.cat(each, 1)), [frames], 1, 1)) > 60
    assert notes["Repeats"].startswith("2 ")


# Interpolation


@pytest.mark.parametrize("name", ["Rife", "StackedRife"])
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", None])
def test_rifes_signatures_need_no_further_settings(name, runtime, tmp_path):
    module, keywords = seeded(tmp_path, name)
    if runtime:
        keywords, stack = {"runtime": runtime}, {"x": torch.rand(1, 7, 64, 96)}
        if name == "Rife":
            keywords["model"] = export_like(tmp_path / "rife.onnx")
        else:
            keywords["model"] = exported(module, tmp_path / "m.onnx", stack, ["y"], (2, 3))
    model = quickly(**keywords, task="interpolate", segment_frames=4)
    expected = list(interpolating_loop(lambda *given: nets.Rife.forward(module, *given), SCENES, 3))
    assert worst(run(model, lossless(tmp_path), fps="3x")[0], expected) > 55
    assert decibels(model(FIRST[0], img1=FIRST[1], timestep=1 / 3), expected[1]) > 55
    assert model(photo(33, 47), img1=photo(33, 47)).size == (47, 33)
    with pytest.raises(BadRequest, match=r"one picture.*img1"):
        model(FIRST[0])


@pytest.fixture(scope="module")
def fade(tmp_path_factory):
    keywords = seeded(tmp_path_factory.mktemp("fade"), "Fade")[1]
    return quickly(**keywords, task="interpolate", segment_frames=5)


@pytest.mark.parametrize("given", [{"timestep": 0.25}, {"timestep": 0.5}, {"img1": FIRST[1]}])
def test_an_input_that_a_clip_would_override_is_refused(given, fade, tmp_path):
    with pytest.raises(BadRequest, match=f"{min(given)} is for still pictures"):
        fade.convert(lossless(tmp_path), tmp_path / "out.mkv", **given)
    assert not (tmp_path / "out.mkv").exists()


@pytest.mark.parametrize("seed", range(8))
def test_each_new_frame_shows_its_own_time_at_any_rate(seed, fade, tmp_path):
    """Each frame's grey is its time, so a fade between two must have the grey of its own."""
    random = np.random.default_rng(seed)
    times = 500 * (seed % 2) + np.cumsum([0, *random.choice([16, 24, 40, 56], 12)])
    frames = [np.full((16, 16, 3), (each - times[0]) // 4, np.uint8) for each in times]
    clip = lossless(tmp_path, frames, times=times.tolist(), sound="flac")
    fps = ["2x", "2.5x", "60", "59.94", "7", "24000/1001", "144", "1x"][seed]
    greys = [each.mean() for each in run(fade, clip, fps=fps)[0]]
    fade.convert(clip, tmp_path / "out.mkv", fps=fps)
    made, source = played(tmp_path / "out.mkv"), played(clip)
    assert np.abs(greys - (np.minimum(1000 * made.times, times[-1]) - times[0]) / 4).max() < 1
    assert made.times[0] == source.times[0] and made.times[-1] < source.times[-1] + 0.056
    assert made.sound == source.sound and np.array_equal(made.sound_times, source.sound_times)
    if fps.endswith("x"):
        assert len(greys) == np.ceil(13 * float(fps[:-1]))
    else:
        steady = times[0] / 1000 + np.arange(len(greys)) / float(Fraction(fps))
        assert np.abs(made.times - steady).max() < 0.0006
        assert steady[-1] + 1 / Fraction(fps) > source.times[-1]


def test_an_animation_gets_twice_the_frames_by_default_and_its_outline_moves(fade, tmp_path):
    frames = [np.dstack([FIRST[0], np.full((64, 96), n, np.uint8)]) for n in (255, 55, 155)]
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "in.png", save_all=True, append_images=rest, duration=[100, 60, 30])
    fade.convert(tmp_path / "in.png", tmp_path / "out.png")
    made = shown(tmp_path / "out.png")
    assert [each[0, 0, 3] for each in made.pixels] == [255, 155, 55, 105, 155, 155]
    assert made.times.tolist() == [0, 50, 100, 130, 160, 175, 190]
    with pytest.raises(BadRequest, match="GIF of over 50"):
        fade.convert(tmp_path / "in.png", tmp_path / "out.gif")


# Chains, segments and resuming


@pytest.mark.parametrize("order", ["iu", "ui", "rwi", "iwr", "wir"])
def test_a_chain_gives_in_one_pass_what_its_steps_give_in_turn(order, tmp_path):
    steps = {
        "i": seeded(tmp_path, "Fade")[1] | {"task": "interpolate"},
        "u": {"model": UPSCALER},
        "r": seeded(tmp_path, "Rvm")[1] | {"output": 0},
        "w": seeded(tmp_path, "Window", count=4)[1] | {"window": [-1, 2], "range": "0..1"},
    }
    clip = lossless(tmp_path)
    for fps in ("2x", "10"):
        source = clip
        for number, step in enumerate(order):
            options = {"fps": fps} if step == "i" else {}
            quickly(**steps[step]).convert(source, source := tmp_path / f"{number}.png", **options)
        expected = [each[..., :3] for each in shown(source).pixels]
        model = quickly(chain(tmp_path, *map(steps.get, order)), segment_frames=3)
        assert worst(run(model, clip, fps=fps)[0], expected) > 48  # those were rounded to 8 bits


def conversion_in(folder, model, file):
    (folder / "segments").mkdir(exist_ok=True)
    return Conversion(file, folder / "segments", Options("apng", frames="all"), model.limits)


def rendered(model, segment):
    return model.run_frames(render(segment.content, model, {}, Usage()))


def test_segments_of_a_model_with_no_state_can_be_made_in_any_order(fade, tmp_path):
    with lossless(tmp_path).open("rb") as file:
        conversion = conversion_in(tmp_path, fade, file)
        # Workers take segments before any of them has said that the model interpolates.
        for rounds in range(3):
            for segment in list(iter(conversion.take, None))[::-1]:
                conversion.keep(rendered(fade, segment))
            assert (conversion.done == 1) == (rounds > 0)
        conversion.join(tmp_path / "spread.png")
    expected = interpolating_loop(lambda a, b, time: a.lerp(b, time), SCENES, 2)
    assert worst((each[..., :3] for each in shown(tmp_path / "spread.png").pixels), expected) > 52


@pytest.mark.parametrize(("lost", "resumed"), [(None, 9), (3, None), (6, None)])
def test_a_recurrent_clip_resumes_from_the_one_state_that_it_keeps(lost, resumed, rvm, tmp_path):
    model, clip = rvm[1], tmp_path / "in.png"
    first, *rest = map(Image.fromarray, FIRST + FIRST[::-1][1:])
    first.save(clip, save_all=True, append_images=rest)
    with clip.open("rb") as file:
        conversion = conversion_in(tmp_path, model, file)
        while conversion.done < 0.6:
            segment = conversion.take()
            assert not (conversion.done and conversion.take())
            conversion.keep(rendered(model, segment))
        stored = sorted(tmp_path.glob("segments/*"))
        assert [bool(framing.unpack(p.read_bytes())[1][0]) for p in stored] == [False, False, True]
        if lost:
            stored[lost // 3].write_bytes(b"")
        model.run_segments(conversion := conversion_in(tmp_path, model, file), {})
        notes = conversion.join(tmp_path / "resumed.png")
    assert notes.get("Resumed") == (resumed and f"after {resumed} frames")
    run(model, clip)
    assert (tmp_path / "resumed.png").read_bytes() == (tmp_path / "out.png").read_bytes()


def test_cuts_are_told_from_motion_even_in_the_dark():
    def cut(first, second, gain=1):
        pair = (Image.fromarray((each * gain).astype(np.uint8)) for each in (first, second))
        return is_cut(*(np.asarray(each.resize(THUMBNAIL, Image.Resampling.BOX)) for each in pair))

    scene, other = photo(180, 400), sample(PORTRAIT, 180, 320)
    crossed = scene[:, :320].copy()
    crossed[40:140, 100:200] = 255
    for gain in (1, 0.2):
        assert cut(scene[:, :320], other, gain)
        assert not any(cut(scene[:, :320], scene[:, n : n + 320], gain) for n in (3, 15, 30))
        assert not cut(scene[:, :320], crossed, gain) and not cut(scene, scene * 0.9, gain)


def test_only_a_network_that_warps_is_kept_from_16_bits(tmp_path):
    def offered(name, **settings):
        network = quickly(**seeded(tmp_path, name)[1], **settings).network
        return set(list_candidates(network, Settings(**settings))[0])

    assert offered("Rife", task="interpolate") == {("torch", "fp32")} == offered("Rvm", output="0")
    assert ("native", "int16") in offered("Window", window=(-1, 1), range="0..1")


# Bad input


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Window", {"window": [-3, 3]}, "window=.-3, 3. stands for 7 frames"),
        ("Window", {"window": [1, 3]}, "must be the first and the last frame"),
        ("Window", {"window": [-40, 0]}, "at most 32 away"),
        ("Rvm", {"task": "interpolate"}, "two RGB frames and a time"),
        ("Window", {"window": [-1, 1], "task": "tensors"}, "Leave out `window`"),
        ("Fade", {"window": [0, 1], "task": "interpolate"}, "Leave `window` out"),
        ("Rvm", {"state": {"r5": 2}}, "names 'r5', which Rvm does not take"),
        ("Rvm", {"state": {"r1": 9}}, "output 9, which the network does not have"),
        ("Rvm", {"state": {"r1": 3}}, r"gets output_3 \[1, 8, 16, 16\] as r1"),
        ("Rvm", {"state": "r1"}, "must be inputs, each with"),
        ("Carry", {"state": {"h": 1}}, r"h as \[1, 5, 32, 32\], but gives output_1 as \[1, 3, 64"),
    ],
)
def test_settings_that_do_not_fit_the_network_say_how(name, settings, message, tmp_path):
    with pytest.raises((SettingsError, ModelError), match=message):
        quickly(**seeded(tmp_path, name)[1], **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"fps": fps}, "from 1 to 480") for fps in ("481", "0", "101x", "nan", "1/0", "-2x")),
        ({"fps": "30x"}, "over the limit of 480"),
        ({"strength": 0.5}, "no original"),
    ],
)
def test_a_rate_past_the_limit_is_refused(options, message, fade, tmp_path):
    with pytest.raises(BadRequest, match=message):
        run(fade, lossless(tmp_path), **options)
    assert [each.name for each in tmp_path.iterdir()] == ["in.mkv"]


def test_fps_needs_an_interpolator_and_counts_towards_max_frames(tmp_path):
    with pytest.raises(BadRequest, match="task=interpolate"):
        run(quickly(), lossless(tmp_path), fps=60)
    with pytest.raises(TooLarge, match="max_frames"):
        run(
            quickly(**seeded(tmp_path, "Fade")[1], task="interpolate", max_frames=20),
            lossless(tmp_path),
        )
    (reply,) = answer(quickly(), [Request({"body": saved(photo()), "fps": b"high"}, {})], 2**30)
    assert reply.status == 200 and "fps" in reply.http_headers()["X-Pixserve-Ignored"]


def test_a_chain_cannot_take_an_earlier_picture_for_a_new_frame(tmp_path):
    between = seeded(tmp_path, "Fade")[1] | {"task": "interpolate"}
    with pytest.raises(SettingsError, match="both interpolate"):
        quickly(chain(tmp_path, between | {"name": "a"}, between | {"name": "b"}))
    guided = seeded(tmp_path, "Rife")[1] | {"task": "pictures", "range": "0..1"}
    with pytest.raises(SettingsError, match=r"request\.image, which does not exist"):
        quickly(chain(tmp_path, between, guided | {"from": {"img1": "request.image"}}))


# Trained networks


def killed_half_way(clip, result, *words):
    """Runs the command, kills it once a segment is stored, and runs it again."""
    words = [*PIXSERVE, "run", *map(str, words), clip, "-o", result, "--param", "frames=all"]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as running:
        eventually(lambda: len(list(result.parent.glob(".*/*.segment"))) > 1)
        running.send_signal(signal.SIGKILL)
    assert not result.exists()
    again = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "after" in again.stderr + again.stdout
    return [each[..., :3] for each in shown(result).pixels]


def astronauts(count):
    tiled = np.tile(pixels_of(DATA / "images/photos/astronaut.png")[..., :3], (3, 2, 1))
    sharp = [tiled[3 * t : 3 * t + 1280, t : t + 720] for t in range(count)]
    return sharp, [
        np.array(Image.fromarray(each).resize((180, 320), Image.BICUBIC)) for each in sharp
    ]


def noisy_cats(count):
    clean = pixels_of(DATA / "images/photos/chelsea.png")[:128, 150:342, :3]
    noisy = clean + np.random.default_rng(0).normal(0, 4, (count, *clean.shape))
    return clean, list(noisy.round().clip(0, 255).astype(np.uint8))


RRN, RRN_DECIBELS = DATA / "weights/rrn_32.tflite", [27.80, 27.93, 27.89, 27.89, 27.90, 27.91]
TEMPORALFIX = DATA / "weights/temporalfix_s2_fp16.onnx"


@needs_data
@pytest.mark.parametrize("runtime", ["torch", "litert"])
def test_rrn_scores_as_it_does_in_a_plain_loop(runtime, tmp_path):
    sharp, small = astronauts(6)
    model = pixserve.load(RRN, window=[-1, 0], runtime=runtime, segment_frames=4)
    scores = list(map(decibels, run(model, lossless(tmp_path, small))[0], sharp))
    assert scores == pytest.approx(RRN_DECIBELS, abs=0.02)


@needs_data
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_temporalfix_scores_as_it_does_in_a_plain_loop(runtime, tmp_path):
    clean, noisy = noisy_cats(7)
    model = pixserve.load(TEMPORALFIX, window=[-3, 3], runtime=runtime, segment_frames=2)
    assert decibels(run(model, lossless(tmp_path, noisy))[0][3], clean) == pytest.approx(
        43.79, abs=0.05
    )
    with pytest.raises(SettingsError, match=r"15 channels.*\[1, 21, \?, \?\]"):
        pixserve.load(TEMPORALFIX, window=[-2, 2])


@needs_data
@pytest.mark.slow
def test_trained_networks_score_the_same_when_they_are_killed_half_way(tmp_path):
    (sharp, small), (clean, noisy) = astronauts(12), noisy_cats(7)
    settings = ["--set", "segment_frames=1", "--set", "runtime=torch", "--set"]
    clip = lossless(tmp_path, small)
    made = killed_half_way(clip, tmp_path / "a.png", RRN, *settings, "window=[-1, 0]")
    assert list(map(decibels, made, sharp))[:6] == pytest.approx(RRN_DECIBELS, abs=0.02)
    clip = lossless(tmp_path, noisy + noisy[::-1] * 4)
    made = killed_half_way(clip, tmp_path / "b.png", TEMPORALFIX, *settings, "window=[-3, 3]")
    assert decibels(made[3], clean) == pytest.approx(43.79, abs=0.05)
