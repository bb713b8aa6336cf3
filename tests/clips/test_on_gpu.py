"""A video's frames cross to a GPU as YUV, and come out as FFmpeg's conversions would make them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import av
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from pixserve.handlers.clips import on_gpu, video_writer
from pixserve.handlers.clips.video_writer import VideoWriter
from pixserve.handlers.scheduling import scheduler
from tests.clips.media import identity, panning, video
from tests.fake_cuda import FakeCuda, move_to_gpu
from tests.support import decibels, noise

ON_A_GPU = torch.cuda.is_available()
FRAMES = [frame // 2 + noise(48, 64) // 2 for frame in panning(6)]


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Converts a clip on the CPU and then on the GPU. Gives both results, and the GPU's notes."""
    cpu = identity(tmp_path, device="cpu", segment_frames=3)
    model = identity(tmp_path, device="cuda" if ON_A_GPU else "cpu", segment_frames=3)
    monkeypatch.setattr(on_gpu, "_without_nvenc", set())

    def convert(clip, suffix="mp4", **options):
        cpu.convert(clip, due := tmp_path / f"due.{suffix}", **options)
        with ExitStack() as stack:
            if not ON_A_GPU:
                move_to_gpu(model)
                convert.gpu = stack.enter_context(FakeCuda())
                threads = ThreadPoolExecutor(4, "codec", TorchFunctionMode.__enter__, [convert.gpu])
                stack.enter_context(threads)
                monkeypatch.setattr(scheduler, "_codec_threads", lambda _: threads)
            notes = model.convert(clip, made := tmp_path / f"made.{suffix}", **options)
        return decoded(made), decoded(due), notes

    return convert


@pytest.fixture
def encoded(monkeypatch):
    """The planes that the encoder gets, from the CPU and then from the GPU."""
    seen, usual = [], VideoWriter._encode

    def encode(self, frame):
        seen.append(frame.to_ndarray().copy())
        usual(self, frame)

    monkeypatch.setattr(VideoWriter, "_encode", encode)
    return seen


def decoded(path):
    with av.open(str(path)) as container:
        return np.concatenate([f.to_ndarray(format="rgb24") for f in container.decode(video=0)])


def tagged(rotation=0, **facts):
    def prepare(container, stream):
        stream.set_display_rotation(rotation)
        for name, fact in facts.items():
            setattr(stream.codec_context, name, fact)

    return {"prepare": prepare}


@pytest.mark.parametrize(
    ("how", "suffix"),
    [
        ({}, "mp4"),
        (tagged(colorspace=1, color_range=2), "mp4"),
        (tagged(colorspace=9), "webm"),
        ({"options": {"x264-params": "chromaloc=1"}}, "mp4"),
        ({"options": {"x264-params": "chromaloc=2"}}, "mp4"),
        (tagged(90), "mp4"),
        (tagged(-90), "mkv"),
        (tagged(180), "mkv"),
    ],
)
def test_the_encoder_gets_the_same_planes_and_only_yuv_crosses(
    both, encoded, how, suffix, tmp_path
):
    both(video(tmp_path / "in.mp4", FRAMES, **how), suffix)
    due, made = np.split(np.array(encoded, int), 2)
    assert len(made) == len(FRAMES) and np.abs(made - due).max() <= 2 and decibels(made, due) > 52
    if not ON_A_GPU:
        assert both.gpu.uploads == [(72, 64)] * 6 and both.gpu.downloads == [made.shape[1:]] * 6


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ({"pixels": "yuv444p"}, {}),
        ({"pixels": "yuv420p10le"}, {"suffix": "mkv"}),
        ({"options": {"x264-params": "chromaloc=4"}}, {}),
        ({}, {"max_side": 40}),
        ({}, {"output_width": 35}),
        ({}, {"smoothing": "on"}),
        (tagged(sample_aspect_ratio=2), {"suffix": "webm"}),
    ],
)
def test_other_frames_are_converted_on_the_host(both, how, options, tmp_path):
    made, due, _ = both(video(tmp_path / "in.mp4", panning(6), **how), quality=100, **options)
    assert decibels(made, due) > 42


def test_a_repeated_frame_is_computed_once(both, tmp_path):
    clip = video(tmp_path / "in.mp4", FRAMES[:1] * 2 + FRAMES[1:2], options={"qp": "0"})
    made, due, notes = both(clip, quality=100)
    assert notes["Repeats"].startswith("1 ") and decibels(made, due) > 42


def test_nvenc_or_else_x264_is_as_good_as_the_cpu(both, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(on_gpu, "_NVENC_PIXELS_A_THREAD", 0)
    made, due, notes = both(clip := video(tmp_path / "in.mp4", panning(6, 192, 256)))
    assert decibels(made, decoded(clip)) > decibels(due, decoded(clip)) - 1
    assert (tmp_path / "made.mp4").stat().st_size < 2 * (tmp_path / "due.mp4").stat().st_size
    assert ("Encoder" in notes) != bool(on_gpu._without_nvenc) and "NVENC" not in caplog.text


@pytest.mark.parametrize("sessions", [1, 2])
def test_segments_join_whichever_of_them_nvenc_has_made(both, sessions, tmp_path, monkeypatch):
    usual, left = VideoWriter._open, [*range(sessions)]

    def with_a_stand_in(self, name, options, *size):
        if name == video_writer.NVENC:
            name, options = ("libx264", {"qp": options["qp"]}) if left else ("absent", {})
            left[:1] = []
        return usual(self, name, options, *size)

    monkeypatch.setattr(VideoWriter, "_open", with_a_stand_in)
    monkeypatch.setattr(on_gpu, "_NVENC_PIXELS_A_THREAD", 0)
    made, due, notes = both(video(tmp_path / "in.mp4", panning(6)))
    assert notes["Encoder"] == ("libx264", "h264_nvenc")[sessions - 1] and decibels(made, due) > 38
