"""Needs a CUDA GPU. Everything else in the suite also runs on one when it is there."""

import pytest
import torch

import pixserve
from pixserve.handlers.wire.messages import Request
from tests.support import ANIMEGAN, EXPECTED, answer, decibels, noise, photo, quickly, saved
from tests.viewer import DATA, needs_data

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"), needs_data]


@pytest.mark.parametrize("runtime", ["auto", "torch", "cudagraph", "compile"])
def test_the_expected_pictures_on_the_first_run_and_on_repeats(runtime):
    precision = "fp16" if runtime == "compile" else "auto"
    pipeline = pixserve.load(ANIMEGAN, device="cuda", runtime=runtime, precision=precision)
    for source, expected, _ in EXPECTED[:2] * 3:
        result = pipeline.process(pipeline.decode(DATA / "images/photos" / source))
        assert result.notes["Runtime"] == pipeline.choice.runtime.label  # no quiet fall-back
        assert decibels(result.rgb, DATA / "expected" / expected) >= 45


def test_a_replayed_batch_gives_each_request_its_own_picture():
    pipeline, reference = quickly(device="cuda", runtime="cudagraph"), quickly(device="cpu")
    for turn in range(3):
        photos = [noise(64, 80, seed=4 * turn + index) for index in range(4)]
        replies = answer(pipeline, [Request({"body": saved(p)}) for p in photos], 2**30)
        for reply, pixels in zip(replies, photos, strict=True):
            assert reply.headers["X-Pixserve-Batch"] == "4"
            assert decibels(reply.body, reference(pixels)) >= 45


def test_running_out_of_gpu_memory_is_retried_in_bands():
    pipeline, pixels = quickly(ANIMEGAN, device="cuda", memory_mb=8000), photo(1061, 1415)
    whole = pipeline(pixels)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(900e6 / torch.cuda.mem_get_info()[1])
    try:
        result = pipeline.process(pipeline.decode(pixels))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.notes["Fit"] == "bands" and decibels(result.rgb, whole) >= 50
