import argparse
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.errors import ModelError
from tests import networks
from tests.support import (
    ANIMEGAN,
    REAL_COMPACT,
    RLFN,
    ROOT,
    UPSCALER,
    by_hand,
    decibels,
    load_zoo,
    one_weight_model,
    photo,
    quickly,
    set5_score,
    write,
    zoo,
)
from tests.viewer import DATA, needs_data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def upscaler():
    module = Compact(32, 6, 2).eval()
    module.load_state_dict(torch.load(UPSCALER))
    return module


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def zeroed(weights):
    return {key: value * 0 for key, value in weights.items()}


CHECKPOINTS = {
    "params": lambda w: {"params": w},
    "ema first": lambda w: {"params": zeroed(w), "params_ema": w},
    "state_dict": lambda w: {"state_dict": prefixed("model.", w), "epoch": 3},
    "model": lambda w: {"step": 1, "optimizer": {"state": {0: {"m": torch.ones(1)}}}, "model": w},
    "DataParallel": lambda w: prefixed("module.", w),
    "compiled": lambda w: prefixed("_orig_mod.module.", w),
    "own key": lambda w: {"D": {"a.weight": torch.ones(1)}, "G": w},
    "whole GAN": lambda w: prefixed("generator.", w) | {"discriminator.w": torch.ones(1)},
    "arguments": lambda w: {
        "model": w,
        "args": argparse.Namespace(out=Path("x")),
        "psnr": np.float64(3),
    },
    "half": lambda w: {key: value.half() for key, value in w.items()},
}


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("modern", [True, False])
def test_checkpoints_load_however_they_were_saved(tmp_path, upscaler, wrap, modern):
    checkpoint = wrap(dict(upscaler.state_dict()))
    torch.save(checkpoint, tmp_path / "w.pth", _use_new_zipfile_serialization=modern)
    assert decibels(quickly(tmp_path / "w.pth")(photo()), by_hand(upscaler, photo())) > 55


def export(module, path, dynamic):
    free = {axis: torch.export.Dim(f"d{axis}", min=2, max=4096) for axis in (2, 3)}
    shapes = [free] if dynamic else None
    program = torch.export.export(module, (torch.rand(1, 3, 48, 80),), dynamic_shapes=shapes)
    torch.export.save(program, path.with_suffix(".pt2"))
    path.with_suffix(".pt2").rename(path)


SAVERS = {
    "safetensors": lambda module, path: save_file(module.state_dict(), path),
    "pickled whole": torch.save,
    "traced": lambda module, path: torch.jit.trace(module, torch.rand(1, 3, 20, 20)).save(path),
    "pt2": lambda module, path: export(module, path, dynamic=True),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_formats_are_told_from_their_bytes(tmp_path, upscaler, save):
    save(upscaler, tmp_path / "model.bin")
    pipeline = quickly(tmp_path / "model.bin")
    assert decibels(pipeline(photo(33, 71)), by_hand(upscaler, photo(33, 71))) > 70
    assert pipeline.describe()["large_images"] == "exact bands"


def test_scripted_animegan_is_found_to_need_minus_one_to_one(tmp_path):
    torch.manual_seed(0)
    module = AnimeGANv2().eval()
    torch.jit.script(module).save(tmp_path / "a.pt")
    assert decibels(quickly(tmp_path / "a.pt")(photo()), by_hand(module, photo(), -1, 1)) > 60


@pytest.mark.parametrize("size", [(1, 1), (48, 80), (131, 97)])
@pytest.mark.parametrize("kind", ["pt2", "traced"])
def test_an_export_with_a_baked_size_takes_any_photo(tmp_path, kind, size):
    module, *_ = zoo("Baked", tmp_path)
    if kind == "pt2":
        export(module, tmp_path / "m", dynamic=False)
    else:
        torch.jit.trace(module, torch.rand(1, 3, 48, 80)).save(tmp_path / "m")
    pipeline = quickly(tmp_path / "m", range="0..1")
    assert pipeline.network.traits.fixed_size == (48, 80)
    doubled = photo(*size).repeat(2, 0).repeat(2, 1)
    assert decibels(pipeline(photo(*size)), doubled) > 25


def test_old_instance_norm_statistics_are_dropped(tmp_path):
    module, weights, code = zoo("Style", tmp_path)
    old = {"down.1.running_mean": torch.ones(8), "down.1.running_var": torch.ones(8)}
    torch.save(module.state_dict() | old, weights)
    pipeline = quickly(weights, model_file=code, range="0..1")
    assert decibels(pipeline(photo()), by_hand(module, photo())) > 60


def test_a_pickle_never_runs_its_code(tmp_path):
    class Writes:
        def __reduce__(self):
            return shutil.copy, (str(UPSCALER), str(tmp_path / "ran"))

    torch.save({"model": torch.load(UPSCALER), "extra": Writes()}, tmp_path / "w.pt")
    assert quickly(tmp_path / "w.pt")(photo()).size == (112, 80)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"", "empty"),
        (UPSCALER.read_bytes()[:5000], "cut off"),
        (pickle.dumps([1, 2], 2), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_weights_is_named_for_what_it_is(tmp_path, content, hint):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ModelError, match=hint):
        quickly(tmp_path / "model.pt")


def test_an_unzipped_checkpoint_is_recognised(tmp_path):
    zipfile.ZipFile(UPSCALER).extractall(tmp_path)
    with pytest.raises(ModelError, match="unzipped"):
        quickly(next(tmp_path.iterdir()))


def test_weights_are_never_loaded_partially(tmp_path):
    weights = AnimeGANv2().state_dict()
    del weights["block_d.0.2.bias"]
    torch.save(weights, tmp_path / "a.pt")
    with pytest.raises(ModelError, match=r"looks like AnimeGANv2.*block_d\.0\.2\.bias is missing"):
        quickly(tmp_path / "a.pt")


def test_weights_of_another_class_give_a_short_error(tmp_path):
    with pytest.raises(ModelError, match="does not fit Style") as caught:
        quickly(UPSCALER, model_file=f"{networks.__file__}:Style")
    assert len(str(caught.value)) < 400


def test_diverged_weights_are_refused(tmp_path):
    weights, code = one_weight_model(tmp_path)
    torch.save({"gain": torch.tensor([float("nan")])}, weights)
    with pytest.raises(ModelError, match=r"gain in net\.pt holds NaN"):
        quickly(weights, model_file=code)


def test_of_several_classes_the_fitting_one_is_used_or_asked_for(tmp_path):
    _, weights, _ = zoo("UNet", tmp_path)
    assert quickly(weights, model_file=networks.__file__, range="0..1").network.name == "UNet"
    _, weights, _ = zoo("Identity", tmp_path)
    with pytest.raises(ModelError, match=r"fits Identity and TimesFour.*networks\.py:TimesFour"):
        quickly(weights, model_file=networks.__file__)


def test_constructor_arguments(tmp_path):
    torch.save(networks.Style(width=4).state_dict(), tmp_path / "s.pt")
    options = {"model_file": networks.__file__, "range": "0..1"}
    with pytest.raises(ModelError, match="model_args"):
        quickly(tmp_path / "s.pt", **options)
    assert quickly(tmp_path / "s.pt", model_args="{width: 4}", **options)(photo()).size == (56, 40)


def test_two_models_keep_their_own_helper_modules(tmp_path):
    results = []
    for gain in (1, 0.5):
        folder = tmp_path / str(gain)
        write(folder / "layers.py", f"GAIN = {gain}")
        weights, code = one_weight_model(folder, "return image * layers.GAIN", "import layers")
        results.append(np.asarray(quickly(weights, model_file=code, range="0..1")(photo())).mean())
    assert results[1] == pytest.approx(results[0] / 2, rel=0.01)


@pytest.mark.parametrize(
    ("top", "body", "hint"),
    [
        ("import no_such_package", "return image", r"net\.py line 2: .*no_such_package.*Install"),
        ("raise SystemExit(2)", "return image", "__main__"),
        ("def (", "return image", r"net\.py line 2 is not valid Python"),
        ("", "return imagee", r"net\.py line 7: NameError"),
        ("", "return image[:, :2]", r"returns \(1, 2, 64, 64\).*task=tensors"),
        ("", "return None, None", "a tuple with no picture"),
        ("", "return image / 0 * 0", "NaN"),
        ("", "return image * 0 + 1000", "--set range="),
    ],
)
def test_a_faulty_model_file_is_explained(tmp_path, top, body, hint):
    weights, code = one_weight_model(tmp_path, body, top)
    with pytest.raises(ModelError, match=hint):
        quickly(weights, model_file=code)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("name", "scale", "multiple", "least"),
    [("Identity", 1, 1, 1), ("Style", 1, 4, 8), ("UNet", 1, 8, 8), ("Gated", 2, 2, 2)],
)
def test_size_rules_are_found_by_running(tmp_path, name, scale, multiple, least):
    traits = load_zoo(name, tmp_path)[1].network.traits
    assert (traits.scale, traits.multiple, traits.min_side) == (scale, multiple, least)


def test_a_network_that_cannot_take_channels_last_still_runs(tmp_path):
    module, pipeline = load_zoo("UsesView", tmp_path)
    assert decibels(pipeline(photo()), by_hand(module, photo())) > 70


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_an_upscalers_range_is_found_or_asked_for_but_never_mistaken(tmp_path, low, high):
    top = f"""
        from pixserve.handlers.architectures.compact import Compact
        inner = Compact(32, 6, 2)
        inner.load_state_dict(torch.load({str(UPSCALER)!r}))
    """
    body = f"return inner((image - {low}) / {high - low}) * {high - low} + {low}"
    weights, code = one_weight_model(tmp_path, body, top)
    try:
        assert quickly(weights, model_file=code).network.traits.range == f"{low}..{high}"
    except ModelError as error:
        assert low == -1 and "--set range=-1..1" in str(error)


@needs_data
def test_the_built_in_upscaler_beats_bicubic_by_two_decibels():
    def bicubic(path):
        image = Image.open(path)
        return image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC)

    assert set5_score(bicubic, 2) == pytest.approx(33.67, abs=0.02)
    assert set5_score(quickly("upscale-x2"), 2) > 33.67 + 2


@needs_data
def test_real_weights_get_their_published_scores():
    rlfn = quickly(RLFN, model_file=ROOT / "examples/rlfn.py")  # saved on CUDA, and in 0..255
    assert set5_score(rlfn, 4) == pytest.approx(32.24, abs=0.005)
    assert set5_score(quickly(REAL_COMPACT), 4) == pytest.approx(28.23, abs=0.005)
    assert quickly(ANIMEGAN).network.name == "AnimeGANv2"


@needs_data
def test_an_unknown_architecture_asks_for_its_class():
    with pytest.raises(ModelError, match="--model-file"):
        quickly(DATA / "weights/FSRCNN-x2-trainckpt.pt")
