"""Real networks under Triton's interpreter, whole and in bands, against torch in fp32."""

import pytest
import torch

from benchmarks.harness import MODELS
from benchmarks.networks import SEEDED, files_of
from pixserve.handlers.compiler.graph import Op
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.steps import finish
from pixserve.handlers.execute.executable import UNLIMITED, Executable
from pixserve.handlers.images.tensors import psnr
from pixserve.handlers.loading.binding import UNBOUND
from pixserve.handlers.targets.cuda.target import TritonTarget
from pixserve.handlers.tuning.fidelity import result_of
from pixserve.handlers.tuning.patterns import patterns
from tests.architectures.spandrel_zoo import ARGUMENTS, save
from tests.core.running import needs_interpreter
from tests.support import decibels, photo, quickly, result_for
from tests.viewer import DATA

pytestmark = needs_interpreter
needs_weights = pytest.mark.skipif(not DATA.exists(), reason="the trained weights are absent")
TRAINED = MODELS | {"FFDNet": (DATA / "weights/ffdnet_color.onnx", None)}
SAMPLE = {"NAFNet", "SAFMN", "SwinIR"}
TOO_LARGE = {"GFPGAN", "RestoreFormer", "AuraSR", "IPT", "Uformer"}
"""For the interpreter."""


def trained(name, **options):
    (weights, code), more = TRAINED[name], {"inputs": {"sigma": 0.1}} if name == "FFDNet" else {}
    return quickly(weights, model_file=code, device="cpu", **more, **options)


def on_triton(model):
    return Executable(model.choice.executable.footprint, TritonTarget(model.network, "fp16", 1))


def assert_faithful(model, height=24, width=28):
    ours, size = on_triton(model), model.network.traits.padded(height, width)
    pixels = torch.from_numpy(photo(*size)[None].astype("uint16") * 257)
    expected = result_of(model.choice.executable, pixels)
    for rows in [None] if ours.footprint.obstacle(size, UNBOUND) else [None, size[0] // 2 - 1]:
        result = torch.zeros_like(expected)
        finish(ours.in_bands(result[0], pixels[0], UNBOUND, Control(), UNLIMITED, rows))
        assert psnr(result.float(), expected.float(), (0, 65535)) >= 50


@needs_weights
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "AnimeGANv2")) for n in TRAINED]
)
def test_trained_networks(name):
    assert_faithful(trained(name))


@pytest.mark.parametrize(
    "key",
    [
        key if key in SAMPLE else pytest.param(key, marks=pytest.mark.slow)
        for key in ARGUMENTS
        if key not in TOO_LARGE
    ],
)
def test_spandrels_architectures(key, tmp_path):
    assert_faithful(quickly(save(key, tmp_path), device="cpu"))


@needs_weights
@pytest.mark.parametrize("name", [*MODELS, *SEEDED])
def test_nothing_is_left_to_torch(name, tmp_path):
    weights, code = files_of(name, tmp_path)
    ours = on_triton(quickly(weights, model_file=code, device="cpu"))
    plan, _ = ours.plan(ours.network.traits.padded(64, 64), UNBOUND, UNLIMITED)
    assert plan.is_recordable
    kernels = (each for each in plan.program.kernels if each.result.op is not Op.INPUT)
    assert [str(each) for each in kernels if ours.kernels.lacks(each)] == []


@needs_weights
@pytest.mark.slow
def test_a_picture_that_rlfn_magnifies_is_run_again_in_fp32():
    ours, reference = trained("RLFN", runtime="triton", precision="auto"), trained("RLFN")
    for pixels, runtime in (photo(32, 40), "triton"), (next(patterns(32, 40))[1], "torch fp32"):
        result = result_for(ours, pixels)
        assert result.notes["Runtime"].startswith(runtime)
        assert decibels(result.rgb, reference(pixels)) >= 50
