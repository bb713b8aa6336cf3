"""spandrel's architectures from bare weights, against spandrel's own results."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import pixserve
from pixserve.archiver.architecture_code import is_plainly_built_in
from pixserve.handlers.compiler.graph import Op
from pixserve.handlers.compiler.tracer.masks import Repeated
from pixserve.handlers.errors import ModelError
from tests.architectures.spandrel_zoo import (
    ARGUMENTS,
    architecture_of,
    picture_of,
    save,
    spandrel,
    spandrels_own,
)
from tests.core.running import program_of
from tests.support import by_hand, decibels, photo, quickly, result_for, write

IN_BANDS = [
    *("Compact", "DRUNet", "DnCNN", "ESRGAN", "ESRGAN-unshuffle", "FBCNN", "MMRealSR", "MoESR"),
    *("MoSR", "NAFNet", "PLKSR", "PLKSR/RealPLKSR", "RCAN", "SPAN", "SwiftSRGAN"),
    *("RealCUGAN/UpCunet2x", "RealCUGAN/UpCunet3x", "RealCUGAN/UpCunet4x"),
    *("DITN", "DRCT", "KBNet/KBNet_s", "MixDehazeNet", "SeemoRe"),
    *("SAFMN", "SAFMNBCIE", "SCUNet", "Swin2SR", "SwinIR", "Uformer"),
    *("DAT", "FDAT", "KBNet/KBNet_l", "RetinexFormer"),
]
COMMON = ["ESRGAN-unshuffle", "SPAN", "PLKSR/RealPLKSR", "DRUNet", "SwinIR", "OmniSR", "HAT"]


def slow_unless_common(keys):
    return [pytest.param(key, marks=[] if key in COMMON else pytest.mark.slow) for key in keys]


def photo_for(key):
    return photo(512, 512) if key == "GFPGAN" else photo(45, 51)


def assert_as_spandrel(model, path, pixels):
    torch.manual_seed(1)  # two of them add noise
    expected = picture_of(spandrels_own(path), pixels)
    torch.manual_seed(1)
    assert len(np.unique(expected)) > 1 and decibels(model(pixels), expected) > 55


def test_the_sweep_leaves_out_only_the_inpainter():
    known = {entry.architecture.id for entry in spandrel.MAIN_REGISTRY}
    assert known - set(map(architecture_of, ARGUMENTS)) == {"LaMa"}


@pytest.mark.parametrize("key", slow_unless_common(ARGUMENTS))
def test_it_is_recognised_and_gives_spandrels_picture(key, tmp_path):
    path = save(key, tmp_path)
    model = quickly(path)
    assert_as_spandrel(model, path, photo_for(key))
    assert (model.describe()["large_images"] == "exact bands") == (key in IN_BANDS)
    assert is_plainly_built_in(path) == (key == "Compact")
    scale = spandrels_own(path).scale
    assert model(photo(1, 2)).size == (2 * scale, scale)


@pytest.mark.parametrize("key", slow_unless_common(ARGUMENTS))
def test_it_runs_on_the_native_kernels(key, tmp_path):
    path = save(key, tmp_path)
    assert_as_spandrel(quickly(path, runtime="native"), path, photo_for(key))


@pytest.mark.parametrize(
    ("key", "changes"),
    [("ESRGAN", {"in_nc": 1, "out_nc": 1}), ("Compact", {"num_in_ch": 1, "num_out_ch": 1})],
)
def test_a_grey_model_works_on_luma_and_keeps_the_colour(key, changes, tmp_path):
    path = save(key, tmp_path, **changes)
    model, own = quickly(path, runtime="native"), spandrels_own(path)
    grey = photo()[..., [1, 1, 1]]
    assert decibels(model(grey), by_hand(lambda x: own(x[:, :1]).expand(-1, 3, -1, -1), grey)) > 55

    tinted = torch.tensor([0.6, 0.5, 0.3]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    red, green, blue = model.network.module(tinted)[0]
    assert torch.allclose(red - green, torch.tensor(0.1), atol=1e-5)
    assert torch.allclose(green - blue, torch.tensor(0.2), atol=1e-5)


def test_an_rgba_model_sees_and_makes_the_alpha(tmp_path):
    path = save("ESRGAN", tmp_path, in_nc=4, out_nc=4)
    model, own = quickly(path), spandrels_own(path)
    expected = by_hand(lambda x: own(torch.cat([x, x[:, :1] * 0 + 1], 1))[:, :3], photo())
    assert decibels(model(photo()), expected) > 55
    rgba = np.dstack([photo(), photo()[..., 0] | 1])
    assert decibels(model(rgba), by_hand(own, rgba)) > 55


@pytest.mark.slow
def test_an_inpainter_asks_for_its_mask(tmp_path):
    with pytest.raises(pixserve.PixserveError, match="also needs mask"):
        quickly(save("LaMa", tmp_path, in_nc=4))(photo())
    with pytest.raises(pixserve.PixserveError, match="fails on a sample photo"):
        quickly(save("LaMa", tmp_path, in_nc=3))


def test_spandrels_advice_on_tiles_and_precision_is_followed(tmp_path):
    path = save("HVICIDNet", tmp_path)
    model, own = quickly(path, memory_mb=16, tiles=True), spandrels_own(path)
    assert any("not made for tiles" in text for text in model.warnings())
    assert "not made for tiles" in result_for(model, photo(300, 400)).notes["Fit"]
    assert not own.supports_half
    with pytest.raises(ModelError, match="HVI-CIDNet does not support fp16"):
        quickly(path, precision="fp16")


@pytest.mark.parametrize(
    "key",
    [*slow_unless_common(["DAT", "FDAT", "KBNet/KBNet_l"]), "SwinIR", "SAFMN", "RetinexFormer"],
)
@pytest.mark.parametrize("runtime", ["torch", "native"])
@pytest.mark.slow
def test_attention_and_pooling_are_exact_in_little_memory(key, runtime, tmp_path):
    path, pixels = save(key, tmp_path), photo(301, 250)
    model = quickly(path, runtime=runtime, memory_mb=16)
    result = result_for(model, pixels)
    assert result.notes["Fit"] == "bands"
    assert decibels(result.rgb, by_hand(spandrels_own(path), pixels)) > 60


def test_shifted_windows_masks_are_never_spelt_out(tmp_path, monkeypatch):
    module = quickly(save("SwinIR", tmp_path)).network.module
    monkeypatch.delattr(Repeated, "spelt_out")
    graph = program_of(module, 400, 600).graph
    kinds = [len(node["groups"].bias) for node in graph.nodes if node.op is Op.ATTENTION]
    assert kinds == [2, 2 * 4]  # two heads, and the inside, two edges and a corner


def test_weights_that_only_look_like_an_architecture_name_what_is_wrong(tmp_path):
    weights = torch.load(save("SPAN", tmp_path))["params"]
    del weights["block_3.c2_r.sk.bias"]
    torch.save(weights, tmp_path / "cut.pth")
    with pytest.raises(ModelError, match=r"looks like SPAN.*block_3.c2_r.sk.bias.*--model-file"):
        quickly(tmp_path / "cut.pth")


def test_without_spandrel_the_error_names_its_pip_command(tmp_path, monkeypatch):
    torch.save({"first.weight": torch.ones(1)}, tmp_path / "unknown.pt")
    with pytest.raises(ModelError, match=r"those of spandrel.*--model-file") as installed:
        quickly(tmp_path / "unknown.pt")
    assert "pip install" not in str(installed.value)
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(ModelError, match=r"--model-file.*`pip install spandrel`"):
        quickly(tmp_path / "unknown.pt")


def test_a_torchvision_that_fails_at_import_does_no_harm(tmp_path):
    write(tmp_path / "torchvision/__init__.py", "raise RuntimeError('operator nms does not exist')")
    program = f"""if True:
        import sys, pixserve, numpy
        model = pixserve.load({str(save("SPAN", tmp_path))!r}, runtime="torch", precision="fp32")
        print(model(numpy.zeros((4, 5, 3), "uint8")).size, "torchvision" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == "(10, 8) False\n"
