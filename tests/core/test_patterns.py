"""16 bits serve only a network that stays faithful on pictures which are not photos."""

import numpy as np
import pytest
from PIL import Image

import pixserve
from pixserve.handlers.devices.device import CPU
from pixserve.handlers.execute.footprint import Footprint
from pixserve.handlers.targets.interface import has_hardware_for
from pixserve.handlers.tuning.fidelity import FidelityCheck
from tests.support import RLFN, ROOT, decibels, one_weight_model, photo, quickly
from tests.viewer import DATA, needs_data

RLFN_CODE = {"model_file": ROOT / "examples/rlfn.py"}


def test_a_network_that_drifts_only_on_pure_black_and_white_is_caught(tmp_path):
    body = """
        is_bilevel = ((image == 0) | (image == 1)).all()
        return image * 0.9 if is_bilevel and image.dtype != torch.float32 else image
    """
    weights, code = one_weight_model(tmp_path, body)
    check = FidelityCheck(Footprint(quickly(weights, model_file=code, range="0..1").network), 1)
    verdict, runtime = check.admit("torch", "bf16")
    assert not runtime and "on a checkerboard" in verdict.skipped


@needs_data
@pytest.mark.parametrize(
    ("weights", "options", "candidate"),
    [
        (RLFN, RLFN_CODE, ("native", "int16")),
        (DATA / "weights/ffdnet_color.onnx", {"inputs": {"sigma": 0.1}}, ("torch", "bf16")),
    ],
    ids=["RLFN", "FFDNet"],
)
def test_trained_networks_that_drift_keep_fp32(weights, options, candidate):
    if not has_hardware_for(candidate[1], CPU):
        pytest.skip(f"this CPU has no {candidate[1]}")
    verdict, runtime = FidelityCheck(Footprint(quickly(weights, **options).network), 1).admit(
        *candidate
    )
    assert not runtime and "drifts" in verdict.skipped


@needs_data
@pytest.mark.slow
def test_rlfn_gives_a_dither_as_fp32_does():
    dither = np.asarray(Image.fromarray(photo(160, 200)).convert("1").convert("RGB"))
    model = pixserve.load(RLFN, runtime="native", **RLFN_CODE)
    assert decibels(model(dither), quickly(RLFN, **RLFN_CODE)(dither)) > 60
