"""Needs a CUDA GPU. scripts/test-gpu runs these."""

import pytest
import torch
from PIL import Image

import pixserve
from pixserve.handlers.core.stream import Stream
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.loading.binding import RECALL
from tests.clips.loops import (
    FRAMES,
    SCENES,
    interpolating_loop,
    recurrent_loop,
    run,
    seeded,
    window_loop,
    worst,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.mark.parametrize("name", ["Rvm", "Rife", "Window"])
def test_frames_and_state_stay_on_the_gpu(name, tmp_path, monkeypatch):
    module, keywords = seeded(tmp_path, name)
    settings, expected = {
        "Rvm": ({"output": 0}, recurrent_loop(module)),
        "Rife": ({"task": "interpolate"}, interpolating_loop(module, SCENES, 2)),
        "Window": (
            {"window": [-1, 1], "range": "0..1", "runtime": "triton"},
            window_loop(lambda frames: module(torch.cat(frames, 1)), SCENES, 1, 1),
        ),
    }[name]
    devices, begin = set(), Stream.begin

    def watched(stream, number):
        devices.update(
            each.device.type for each in stream.held.values() if isinstance(each, Frames)
        )
        devices.update(
            t.device.type
            for t in stream.memory.get(RECALL, {}).get(0, {}).values()
            if torch.is_tensor(t)
        )
        begin(stream, number)

    monkeypatch.setattr(Stream, "begin", watched)
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(clip := tmp_path / "in.png", save_all=True, append_images=rest, duration=40)
    model = pixserve.load(**keywords, **settings, device="cuda", segment_frames=4)
    assert worst(run(model, clip)[0], expected) > 50 and devices == {"cuda"}
