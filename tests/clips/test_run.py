"""Clips through `pixserve run`: names, folders, resuming, the bar, and Ray."""

import os
import re
import subprocess

import numpy as np
import pytest
from PIL import Image

import pixserve
from pixserve.handlers import errors
from pixserve.handlers.clips import formats
from tests.clips.media import counting, identity, levels_apart, panning, played, shown, video
from tests.contract.gates import QUICK
from tests.contract.long_work import HELD, Holding, marked
from tests.sagemaker.cloud import REGION
from tests.sagemaker.conftest import cloud  # noqa: F401
from tests.support import PIXSERVE, UPSCALER, eventually, photo, pixels_of, saved


@pytest.fixture
def camera(tmp_path):
    """A folder with a photo, an animation and a video."""
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jpg").write_bytes(saved(photo(), "JPEG"))
    first, *rest = map(Image.fromarray, panning(3))
    first.save(folder / "b.gif", save_all=True, append_images=rest, duration=70)
    video(folder / "c.MOV", panning(4), sound="aac")
    return folder


def names(paths):
    return sorted(path.name for path in paths)


def test_a_folder_gives_its_videos_only_if_they_are_asked_for(camera, tmp_path, caplog):
    assert names(pixserve.run(UPSCALER, camera, tmp_path / "1", **QUICK).written) == [
        "a.png",
        "b.gif",
    ]
    assert "--param frames=all" in caplog.text
    report = pixserve.run(UPSCALER, camera, tmp_path / "2", frames="all", **QUICK)
    assert names(report.written) == ["a.png", "b.gif", "c.mov"] and not report.failed
    assert shown(tmp_path / "2/b.gif").times.tolist() == [0, 70, 140, 210]
    assert played(tmp_path / "2/c.mov").sound == played(camera / "c.MOV").sound
    assert len(pixserve.run(UPSCALER, camera, tmp_path / "2", frames="all", **QUICK).skipped) == 3
    assert names((tmp_path / "2").iterdir()) == [".pixserve-run.jsonl", "a.png", "b.gif", "c.mov"]
    report = pixserve.run(UPSCALER, camera, tmp_path / "3", format="webm", **QUICK)
    assert [len(played(path).pixels) for path in sorted(report.written)] == [1, 3, 4]
    report = pixserve.run(UPSCALER, camera, tmp_path / "4", frames="first", **QUICK)
    assert [len(shown(path).pixels) for path in sorted(report.written)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("source", "target", "keywords", "frames"),
    [
        ("b.gif", "o.png", {}, 1),
        ("b.gif", "o.png", {"frames": "all"}, 3),
        ("b.gif", "o.webp", {}, 3),
        ("b.gif", "o.tif", {}, 3),
        ("b.gif", "o.gif", {}, 3),
        ("c.MOV", "o.avif", {}, 4),
        ("c.MOV", "o.jpg", {}, 1),
        ("c.MOV", "o.gif", {"frames": "first"}, 1),
    ],
)
def test_the_name_of_the_result_says_how_many_frames(source, target, keywords, frames, camera):
    assert pixserve.run(UPSCALER, camera / source, camera / target, **keywords, **QUICK).written
    with Image.open(camera / target) as result:
        assert (getattr(result, "n_frames", 1), result.size) == (frames, (128, 96))


def test_every_kind_of_animation_and_a_tiff_come_back_whole_under_their_own_names(tmp_path):
    (folder := tmp_path / "in").mkdir()
    first, *rest = (Image.fromarray(frame) for frame in panning(3, 96, 128))
    for name in (wanted := ["a.gif", "b.png", "c.webp", "d.avif", "e.tif"]):
        first.save(folder / name, save_all=True, append_images=rest, duration=70)
    first.save(folder / "f.gif")
    written = pixserve.run(UPSCALER, folder, tmp_path / "out", **QUICK).written
    counts = {path.name: len(shown(path).pixels) for path in written}
    assert counts == dict.fromkeys(wanted, 3) | {"f.png": 1}
    pixserve.run(UPSCALER, folder / "b.png", tmp_path / "b.png", **QUICK)
    assert len(shown(tmp_path / "b.png").pixels) == 3


def test_a_damaged_clip_fails_alone_and_a_file_in_the_way_is_kept(camera, tmp_path):
    (camera / "d.mp4").write_bytes((camera / "c.MOV").read_bytes()[:-99])
    (out := tmp_path / "out").mkdir()
    (out / "c.mov").write_bytes(b"an original")
    report = pixserve.run(UPSCALER, camera, out, frames="all", **QUICK)
    assert {k.name: type(v) for k, v in report.failed.items()} == {"d.mp4": errors.CorruptImage}
    assert len(report.written) == 3 and (out / "c.kept-1.mov").read_bytes() == b"an original"
    assert not list(out.glob("*d.*"))


def test_without_pyav_a_video_names_the_extra_and_an_animation_works(camera, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    report = pixserve.run(UPSCALER, camera, camera / "out", frames="all", **QUICK)
    assert len(report.written) == 2 and "`video` extra" in str(report.failed[camera / "c.MOV"])


def test_a_killed_run_shows_its_progress_and_redoes_one_segment(tmp_path):
    model = Holding(tmp_path)
    frames = [marked(HELD if number == 12 else number + 1, seed=number) for number in range(18)]
    clip, result = video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0"), tmp_path / "out.mp4"
    settings = model.settings | {"segment_frames": 5}
    words = ["run", model.weights, clip, "-o", result, "--model-file", model.code]
    words += [f"--set={key}={value}" for key, value in settings.items()]
    with (
        (tmp_path / "shown").open("w") as bar,
        subprocess.Popen([*PIXSERVE, *words], stderr=bar) as first,
    ):
        try:
            model.held()
            eventually(
                lambda: re.search(
                    r"(6[6-9]|7[0-2])%.*\d\d:\d\d left", (tmp_path / "shown").read_text()
                )
            )
            rival = pixserve.run(model.weights, clip, result, model_file=model.code, **settings)
            assert "Another run" in str(rival.failed[clip])
        finally:
            first.kill()
    assert not result.exists()
    model.close()
    model.open()
    assert pixserve.run(model.weights, clip, result, model_file=model.code, **settings).written
    assert [mark for _, mark in model.calls() if 0 < mark <= 18] == [11, 12, 14, 15, 16, 17, 18]
    pixserve.run(model.weights, clip, tmp_path / "whole.mp4", model_file=model.code, **settings)
    assert result.read_bytes() == (tmp_path / "whole.mp4").read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", ["nothing", "the option", "the file", "a segment"])
def test_only_sound_segments_of_the_same_work_are_taken_up(change, tmp_path):
    seen = counting(model := identity(tmp_path, segment_frames=4), fail_at=10)
    clip = video(tmp_path / "in.mp4", panning(10))
    with pytest.raises(errors.Cancelled):
        model.convert(clip, tmp_path / "out.mp4")
    if change == "the file":
        before = clip.stat()  # another clip, of the same size and time
        clip.write_bytes(clip.read_bytes().replace(b"VideoHandler", b"OtherHandler"))
        os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "a segment":
        os.truncate(min(tmp_path.glob(".*/*.segment")), 500)
    model.convert(clip, tmp_path / "out.mp4", quality=50 if change == "the option" else None)
    assert len(seen) - 10 == {"nothing": 2, "a segment": 6}.get(change, 10)
    assert len(played(tmp_path / "out.mp4").pixels) == 10


@pytest.mark.slow
def test_on_ray_one_clips_segments_spread_over_the_workers(tmp_path):
    model = Holding(tmp_path)
    frames = [marked(number + 1, seed=number) for number in range(18)]
    clip = video(tmp_path / "in.mkv", frames, "ffv1", pixels="bgr0")
    options = model.settings | {"model_file": model.code, "segment_frames": 3}
    report = pixserve.run(
        model.weights, clip, tmp_path / "out.apng", engine="ray", workers=2, **options
    )
    assert not report.failed
    assert (
        levels_apart([each[..., :3] for each in shown(tmp_path / "out.apng").pixels], frames) == 0
    )
    calls = [(pid, mark) for pid, mark in model.calls() if 0 < mark <= 18]
    assert len(calls) == 18 and len({pid for pid, _ in calls}) == 2


@pytest.mark.slow
def test_clips_on_s3(camera, cloud):  # noqa: F811
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="clips", CreateBucketConfiguration={"LocationConstraint": REGION})
    for path in camera.iterdir():
        s3.put_object(Bucket="clips", Key=f"in/{path.name}", Body=path.read_bytes())
    options = {"engine": "ray", "workers": 1, "frames": "all", **QUICK}
    report = pixserve.run(UPSCALER, "s3://clips/in", "s3://clips/out", **options)
    assert names(report.written) == ["a.png", "b.gif", "c.mov"] and not report.failed
    assert np.shape(played(cloud.read("s3://clips/out/c.mov")).pixels) == (4, 96, 128, 3)
    assert pixels_of(cloud.read("s3://clips/out/a.png")).shape == (80, 112, 3)
    assert s3.head_object(Bucket="clips", Key="out/c.mov")["ContentType"] == "video/quicktime"
    assert len(pixserve.run(UPSCALER, "s3://clips/in", "s3://clips/out", **options).skipped) == 3
