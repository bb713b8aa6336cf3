"""Needs a CUDA GPU. Everything else in the suite also runs on one when it is there."""

import pytest
import torch

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.wire.messages import Request
from tests import networks
from tests.formats import graphs
from tests.support import ANIMEGAN, answer, by_hand, decibels, noise, photo, quickly, saved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture(scope="module")
def animegan(tmp_path_factory):
    """The trained weights, or seeded ones on a machine that lacks them."""
    if ANIMEGAN.exists():
        return ANIMEGAN
    torch.manual_seed(0)
    torch.save(AnimeGANv2().state_dict(), path := tmp_path_factory.mktemp("gpu") / "seeded.pt")
    return path


@pytest.mark.parametrize("runtime", ["auto", "torch", "cudagraph", "compile"])
def test_the_cpus_pictures_on_the_first_run_and_on_repeats(animegan, runtime):
    precision = "fp16" if runtime == "compile" else "auto"
    pipeline = pixserve.load(animegan, device="cuda", runtime=runtime, precision=precision)
    reference = quickly(animegan, device="cpu")
    for pixels in [photo(256, 256), photo(150, 225)] * 3:
        result = pipeline.process(pipeline.decode(pixels))
        assert result.notes["Runtime"] == pipeline.choice.runtime.label  # no quiet fall-back
        assert decibels(result.rgb, reference(pixels)) >= 45


@pytest.mark.parametrize("build", [AnimeGANv2, networks.UNet, networks.Windowed])
@pytest.mark.parametrize(("memory_mb", "fit"), [(4000, "whole"), (16, "bands")])
def test_an_onnx_file_runs_on_the_gpu_in_torch(build, memory_mb, fit, tmp_path):
    torch.manual_seed(0)
    module, pixels = build().eval(), photo(320, 400)
    path = graphs.exported(module, tmp_path / "m.onnx", free=True)
    pipeline = quickly(path, device="cuda", range="0..1", memory_mb=memory_mb)
    result = pipeline.process(pipeline.decode(pixels))
    assert (result.notes["Runtime"], result.notes["Fit"]) == ("torch fp32 on cuda:0", fit)
    assert decibels(result.rgb, by_hand(module, pixels)) >= 45


def test_a_replayed_batch_gives_each_request_its_own_picture():
    pipeline, reference = quickly(device="cuda", runtime="cudagraph"), quickly(device="cpu")
    for turn in range(3):
        photos = [noise(64, 80, seed=4 * turn + index) for index in range(4)]
        replies = answer(pipeline, [Request({"body": saved(p)}) for p in photos], 2**30)
        for reply, pixels in zip(replies, photos, strict=True):
            assert reply.headers["X-Pixserve-Batch"] == "4"
            assert decibels(reply.body, reference(pixels)) >= 45


def test_running_out_of_gpu_memory_is_retried_in_bands(animegan):
    pipeline, pixels = quickly(animegan, device="cuda", memory_mb=8000), photo(1061, 1415)
    whole = pipeline(pixels)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(900e6 / torch.cuda.mem_get_info()[1])
    try:
        result = pipeline.process(pipeline.decode(pixels))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.notes["Fit"] == "bands" and decibels(result.rgb, whole) >= 50
