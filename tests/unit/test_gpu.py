"""Needs a CUDA GPU. scripts/test-gpu runs these."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.targets.cuda_operators import CudaOperators
from pixserve.handlers.wire.messages import Request
from tests import networks
from tests.formats import graphs
from tests.servers import post, serve_command
from tests.support import (
    ANIMEGAN,
    answer,
    by_hand,
    decibels,
    eventually,
    noise,
    one_weight_model,
    photo,
    quickly,
    result_for,
    saved,
)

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
    for pixels in [photo(256, 256), photo(150, 225), photo() * 0 + 255] * 3:
        result = result_for(pipeline, pixels)
        assert result.notes["Runtime"] == pipeline.choice.target.label  # no quiet fall-back
        assert decibels(result.rgb, reference(pixels)) >= 45


@pytest.mark.parametrize("build", [AnimeGANv2, networks.UNet, networks.Windowed])
@pytest.mark.parametrize(("memory_mb", "fit"), [(4000, "whole"), (16, "bands")])
def test_an_onnx_file_runs_on_the_gpu_in_torch(build, memory_mb, fit, tmp_path):
    torch.manual_seed(0)
    module, pixels = build().eval(), photo(640, 800)
    path = graphs.exported(module, tmp_path / "m.onnx", free=True)
    pipeline = quickly(path, device="cuda", range="0..1", memory_mb=memory_mb)
    result = result_for(pipeline, pixels)
    assert (result.notes["Runtime"], result.notes["Fit"]) == ("torch fp32 on cuda:0", fit)
    assert decibels(result.rgb, by_hand(module, pixels)) >= 45


def test_an_onnx_file_that_computes_with_sizes_is_recorded(tmp_path):
    torch.manual_seed(0)
    module, pixels = AnimeGANv2().eval(), photo(96, 128)
    path = graphs.exported(module, tmp_path / "m.onnx", free=True)
    pipeline = quickly(path, device="cuda", range="0..1", runtime="cudagraph")
    for _ in range(3):
        result = result_for(pipeline, pixels)
        assert result.notes["Runtime"] == "cudagraph fp32 on cuda:0"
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
        result = result_for(pipeline, pixels)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.notes["Fit"] == "bands" and decibels(result.rgb, whole) >= 50


@given(st.data())
def test_depthwise_layers_give_what_torchs_own_do(data):
    def pair(*values):
        return data.draw(st.tuples(*[st.sampled_from(values)] * 2))

    channels, each = data.draw(st.integers(2, 9)), data.draw(st.integers(1, 2))
    padding = data.draw(st.sampled_from([pair(0, 1, 3), "same", "valid"]))
    stride, has_bias = 1 if padding == "same" else pair(1, 2), data.draw(st.booleans())
    layer = torch.nn.Conv2d(
        channels, channels * each, pair(1, 2, 3, 7), stride, padding, pair(1, 2), channels, has_bias
    )
    images = torch.rand(2, channels, 17, 20).contiguous(memory_format=torch.channels_last)
    expected, images = layer(images), images.cuda()
    for module in layer.cuda(), torch.jit.trace(layer, images, check_trace=False):
        with torch.inference_mode(), CudaOperators():
            torch.testing.assert_close(module(images).cpu(), expected, atol=2e-3, rtol=0)


class Pointwise(torch.nn.Module):
    """TorchScript would fuse these operators into one kernel."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, image):
        return (image * 0.8 + image * self.conv(image).sigmoid() * 0.3).clamp(0, 1)


@pytest.mark.parametrize("form", ["scripted", "traced", "function"])
def test_torchscript_gets_exact_bands_and_leaves_the_gpu_whole(form, tmp_path):
    module, path, code, pixels = Pointwise().eval(), tmp_path / "m.pt", None, photo(900, 1200)
    if form == "function":
        top = "@torch.jit.script\ndef swish(x):\n    return x * x.sigmoid() * 1.2"
        path, code = one_weight_model(tmp_path, "return swish(image * self.gain)", top)
        module = lambda x: x * x.sigmoid() * 1.2  # noqa: E731
    elif form == "traced":
        torch.jit.trace(module, torch.rand(1, 3, 32, 48)).save(path)
    else:
        torch.jit.script(module).save(path)
    model = quickly(path, model_file=code, device="cuda", range="0..1", memory_mb=16)
    result = result_for(model, pixels)
    assert result.notes["Fit"] == "bands" and decibels(result.rgb, by_hand(module, pixels)) >= 55


def test_a_mask_that_the_network_builds_on_the_cpu_is_recorded(tmp_path):
    body = """
        mask = torch.ones(image.shape[2:])
        mask[:4] = 0
        return image * self.gain * mask.to(image.device)
    """
    weights, code = one_weight_model(tmp_path, body)
    model = quickly(weights, model_file=code, device="cuda", range="0..1", runtime="cudagraph")
    expected = photo().copy()
    expected[:4] = 0
    for _ in range(3):
        result = result_for(model, photo())
        assert result.notes["Runtime"].startswith("cudagraph") and (result.rgb == expected).all()


def test_a_graph_keeps_a_mask_that_the_network_has_dropped_for_another_size(tmp_path):
    body = """
        if getattr(self, "mask", self.gain).shape != image.shape[2:]:
            self.mask = None
            self.mask = torch.full(image.shape[2:], 40 / image.shape[3], device=image.device)
        return image * self.gain * self.mask.to(image.device)
    """
    weights, code = one_weight_model(tmp_path, body)
    options = {"model_file": code, "range": "0..1"}
    model = quickly(weights, device="cuda", runtime="cudagraph", **options)
    reference = quickly(weights, device="cpu", **options)
    for pixels in [photo(40, 80), photo(80, 40)] * 4:
        assert decibels(model(pixels), reference(pixels)) >= 50


def test_a_server_batches_requests_and_gives_each_its_own_picture(animegan):
    reference, photos = quickly(animegan, device="cpu"), [noise(96, 128, n) for n in range(96)]
    with serve_command(animegan, "--name", "m") as server, ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda pixels: post(server, "m", saved(pixels)), photos))
    assert max(int(reply.headers.get("X-Pixserve-Batch", 1)) for reply in replies) > 1
    for reply, pixels in zip(replies, photos, strict=True):
        assert "cuda" in reply.headers["X-Pixserve-Runtime"]
        assert decibels(reply.content, reference(pixels)) >= 45


def test_a_worker_whose_gpu_is_spoilt_is_replaced(tmp_path):
    body = "return image * self.gain[torch.tensor([index], device=image.device)]"
    weights, code = one_weight_model(tmp_path, body)
    code.write_text(code.read_text().replace("(self, image)", "(self, image, index: int = 0)"))
    flags = ["--set", "range=0..1", "--set", "runtime=torch", "--set", "precision=fp32"]
    with serve_command(weights, "--model-file", code, "--name", "m", *flags) as server:
        assert post(server, "m?index=5", saved(photo())).status_code >= 500
        assert eventually(lambda: post(server, "m", saved(photo())).ok)
