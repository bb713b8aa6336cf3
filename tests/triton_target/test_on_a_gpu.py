"""Needs a CUDA GPU. scripts/test-gpu runs these."""

import pytest
import torch

from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.execute import memory
from pixserve.handlers.wire.messages import Request
from tests.support import answer, decibels, noise, photo, quickly, result_for, saved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


def on_both(module, folder):
    torch.save(module.state_dict(), path := folder / "seeded.pt")
    return quickly(path, device="cuda", runtime="triton", precision="auto"), quickly(
        path, device="cuda"
    )


@pytest.fixture(scope="module")
def animegan(tmp_path_factory):
    torch.manual_seed(0)
    return on_both(AnimeGANv2(), tmp_path_factory.mktemp("animegan"))


def assert_same(models, pixels, fit="whole"):
    result = result_for(models[0], pixels)
    assert (result.notes["Runtime"], result.notes["Fit"]) == ("triton fp16 on cuda:0", fit)
    assert decibels(result.rgb, models[1](pixels)) >= 50
    return result.rgb


def test_new_sizes_compile_nothing_and_replays_repeat_the_first_run(animegan):
    executable = animegan[0].choice.executable
    assert_same(animegan, photo())
    compiled = len(executable.kernels.gpu._compiled)
    for pixels in photo(150, 225), photo(257, 301), photo() * 0 + 255:
        first, *others = (assert_same(animegan, pixels) for _ in range(3))
        assert all((first == each).all() for each in others)
    assert len(executable.kernels.gpu._compiled) == compiled
    assert executable._recordings.has_recorded and not executable._recordings._has_given_up


def test_a_batch_gives_each_request_its_own_picture(animegan):
    for turn in range(3):
        photos = [noise(64, 80, seed=6 * turn + index) for index in range(6)]
        replies = answer(animegan[0], [Request({"body": saved(p)}) for p in photos], 2**30)
        for reply, pixels in zip(replies, photos, strict=True):
            assert reply.headers["X-Pixserve-Batch"] == "6"
            assert decibels(reply.body, animegan[1](pixels)) >= 50


@pytest.mark.parametrize("megabytes", [100, 600])
def test_bands_stay_within_their_memory(animegan, monkeypatch, megabytes):
    monkeypatch.setattr(animegan[0], "memory_bytes", megabytes * 2**20)
    assert_same(animegan, pixels := photo(1061, 1415), "bands")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    animegan[0](pixels)
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * megabytes * 2**20


def test_a_band_of_over_two_to_the_31_elements(tmp_path, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("this GPU has too little memory")
    torch.manual_seed(0)
    ours, reference = on_both(Compact(64, 1, 1), tmp_path)
    monkeypatch.setattr(memory, "_GPU_BAND_BYTES", 2**33)
    ours.memory_bytes, pixels = 2**40, noise(6000, 6000)
    result = result_for(ours, pixels)
    assert result.notes["Runtime"].startswith("triton")
    assert decibels(result.rgb[-50:], result_for(reference, pixels[-100:]).rgb[-50:]) >= 50
