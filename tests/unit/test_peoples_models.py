"""Checkpoints, classes and exports as their trainers and authors leave them."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

import pixserve
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.architectures.spandrel_import import import_spandrel
from pixserve.handlers.errors import ModelError, SettingsError
from tests.formats import graphs
from tests.support import (
    ANIMEGAN,
    EXPECTED,
    UPSCALER,
    by_hand,
    decibels,
    one_weight_model,
    photo,
    quickly,
    write,
)
from tests.viewer import CASES, DATA, needs_cases, needs_data

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def under(prefix, weights):
    return {f"{prefix}.{key}": value for key, value in weights.items()}


def undotted(weights):
    return {key.replace(".", ""): value for key, value in weights.items()}


ONE = torch.tensor(1)
AVERAGED = {
    "beside": lambda t, a: {"generator": t, "generator_ema": a},
    "StyleGAN": lambda t, a: {"G": t, "D": {"w": ONE}, "G_ema": a},
    "camel case": lambda t, a: {"netG": t, "netGEma": a},
    "timm": lambda t, a: {"state_dict": t, "state_dict_ema": under("module", a)},
    "DeiT": lambda t, a: {"model": t, "model_ema": a},
    "MMagic": lambda t, a: {"state_dict": under("generator", t) | under("generator_ema", a)},
    "MMEngine": lambda t, a: {
        "state_dict": t,
        "ema_state_dict": under("module", a) | {"steps": ONE},
    },
    "AveragedModel": lambda t, a: {"model": t, "swa": under("module", a) | {"n_averaged": ONE}},
    "ema-pytorch": lambda t, a: {
        "ema": under("online_model", t) | under("ema_model", a) | {"initted": ONE, "step": ONE}
    },
    "torch-ema": lambda t, a: {"model": t, "ema": {"decay": 0.9, "shadow_params": [*a.values()]}},
    "LitEma": lambda t, a: under("model", t) | under("model_ema", undotted(a) | {"decay": ONE}),
    "inside": lambda t, a: t | under("ema", a),
    "not Adam's": lambda t, a: {"optimizer": {"exp_avg": t}, "G": t, "G_avg": a},
}


@pytest.fixture(scope="module")
def upscaler():
    module = Compact(32, 6, 2).eval()
    module.load_state_dict(torch.load(UPSCALER))
    return module


@pytest.mark.parametrize("wrap", AVERAGED.values(), ids=AVERAGED)
def test_averaged_weights_are_used_and_announced(tmp_path, upscaler, wrap, caplog):
    averaged = dict(upscaler.state_dict())
    torch.save(wrap({k: v * 0.5 for k, v in averaged.items()}, averaged), tmp_path / "w.pth")
    with caplog.at_level(logging.INFO, "pixserve"):
        model = quickly(tmp_path / "w.pth")
    assert decibels(model(photo()), by_hand(upscaler, photo())) > 70
    assert "averaged (EMA)" in caplog.text and not model.describe()["warnings"]


@needs_cases
def test_the_reported_training_checkpoint():
    model = quickly(CASES / "ema-weights/training.pth")
    assert decibels(model(photo()), quickly()(photo())) > 55


def test_an_average_that_does_not_fit_is_not_passed_over_unasked(tmp_path, upscaler):
    weights = dict(upscaler.state_dict())
    other = {key: value * 0.5 for key, value in weights.items()}
    torch.save({"G": weights, "ema": {f"{k}/x": v for k, v in other.items()}}, tmp_path / "w.pth")
    with pytest.raises(ModelError, match=r"do not fit.*checkpoint_key=G`"):
        quickly(tmp_path / "w.pth")
    model = quickly(tmp_path / "w.pth", checkpoint_key="G")
    assert decibels(model(photo()), by_hand(upscaler, photo())) > 70


def test_a_layer_called_ema_is_no_average(tmp_path):
    code = """
        from torch import nn
        class EMA(nn.Conv2d):
            def __init__(self):
                super().__init__(3, 3, 3, padding=1)
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__()
                self.first, self.ema = nn.Conv2d(3, 3, 1), EMA()
    """
    layers = {"first": nn.Conv2d(3, 3, 1), "ema": nn.Conv2d(3, 3, 3, padding=1)}
    torch.save(nn.ModuleDict(layers).state_dict(), tmp_path / "w.pth")
    model = quickly(tmp_path / "w.pth", model_file=write(tmp_path / "n.py", code), range="0..1")
    assert decibels(model(photo()), by_hand(nn.Sequential(*layers.values()), photo())) > 60


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("saved_by", ["", "parametrizations."])
@pytest.mark.parametrize("read_by", ["", "parametrizations."])
def test_old_and_new_keys_of_a_norm_fit_either_class(tmp_path, norm, saved_by, read_by):
    def made(prefix):
        return (
            f"nn.Sequential(nn.utils.{prefix}{norm}(nn.Conv2d(3, 3, 3, padding=1)), nn.Sigmoid())"
        )

    torch.manual_seed(0)
    trained = eval(made(saved_by))
    for _ in range(3):
        trained(torch.rand(1, 3, 8, 8))
    torch.save(trained.eval().state_dict(), tmp_path / "w.pth")
    code = write(tmp_path / "n.py", f"from torch import nn\ndef net():\n  return {made(read_by)}")
    model = quickly(tmp_path / "w.pth", model_file=f"{code}:net", range="0..1")
    assert decibels(model(photo()), by_hand(trained, photo())) > 60


def dynamic(path, axes="NCHW", scalar=None):
    """Doubles a picture, and multiplies it by `gain` if there is one. No side is stated."""
    scales = np.float32([2 if axis in "HW" else 1 for axis in axes])
    inputs = {"x": ("float32", list(axes))} | (
        {} if scalar is None else {"gain": ("float32", scalar)}
    )
    constants = {"scales": scales, "roi": np.float32([])}
    constants |= {"gain": np.float32(1)} if scalar is None else {}
    nodes = [("Resize", "x roi scales", "big"), ("Mul", "big gain", "y")]
    return graphs.graph(path, nodes, inputs, {"y": ("float32", list("abcd"))}, constants)


DOUBLED = photo().repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("axes", ["NCHW", "NHWC"])
def test_an_export_with_a_dynamic_channel_axis_makes_pictures(tmp_path, axes, runtime):
    model = pixserve.load(dynamic(tmp_path / "m.onnx", axes), runtime=runtime)
    assert decibels(model(photo()), DOUBLED) > 100


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_scalar_input_is_what_the_request_or_model_args_says(tmp_path, runtime):
    path = dynamic(tmp_path / "m.onnx", scalar=[])
    model = pixserve.load(path, runtime=runtime)
    assert decibels(model(photo(), gain=1), DOUBLED) > 100
    assert model.describe()["runtime"] == runtime
    model = pixserve.load(path, runtime=runtime, range="0..1", model_args={"gain": 0.5, "gian": 1})
    assert decibels(model(photo()), DOUBLED / 2) > 50
    assert any("'gian'" in text for text in model.describe()["warnings"])
    with pytest.raises(SettingsError, match="gain, which must be a number"):
        pixserve.load(path, runtime=runtime, model_args={"gain": "much"})


def test_a_caller_can_still_send_such_a_model_its_tensors(tmp_path):
    model = pixserve.load(dynamic(tmp_path / "m.onnx", scalar=[]))
    body = {"inputs": {"x": np.ones((1, 5, 1, 1)).tolist(), "gain": 3}}
    assert np.array_equal(
        graphs.parsed(graphs.ask(model, body))["outputs"], np.full((1, 5, 2, 2), 3)
    )


@needs_cases
def test_the_reported_export_and_the_reported_old_keys():
    picture = CASES / "onnx-dynamic-channels/photo.png"
    exported = pixserve.load(CASES / "onnx-dynamic-channels/dynamic.onnx")
    assert decibels(exported(picture), quickly()(picture)) > 25
    folder = CASES / "weight-norm-old-keys"
    model = quickly(folder / "old.pth", model_file=folder / "net.py")
    assert decibels(model(picture), quickly()(picture)) > 25


# As upstream's class does, it takes align_corners in `forward`.
GENERATOR = """
    from pixserve.handlers.architectures import animegan

    class Generator(animegan.AnimeGANv2):
        def forward(self, input, align_corners=True):
            self.align_corners = align_corners
            return {result}
"""


@needs_data
@pytest.mark.parametrize(("name", "expected", "aligned"), EXPECTED[::2])
def test_known_weights_in_a_users_class_need_no_range(tmp_path, name, expected, aligned):
    code = write(tmp_path / "model.py", GENERATOR.format(result="super().forward(input)"))
    model = quickly(ANIMEGAN, model_file=code, align_corners=aligned)
    assert decibels(model(DATA / "images/photos" / name), DATA / "expected" / expected) > 80
    assert not [text for text in model.describe()["warnings"] if "no effect" in text]


@needs_data
def test_a_class_that_rescales_is_not_given_the_range_of_its_weights(tmp_path):
    result = "super().forward(input * 2 - 1) / 2 + 0.5"
    code = write(tmp_path / "model.py", GENERATOR.format(result=result))
    try:
        assert quickly(ANIMEGAN, model_file=code).network.traits.range == "0..1"
    except ModelError as error:
        assert "--set range=" in str(error)


def a_script(folder):
    code = "load_model = str\npredict = lambda model, payload: payload"
    return {"model": UPSCALER, "script": write(folder / "s.py", code)}


def a_class(folder):
    weights, code = one_weight_model(folder)
    return {"model": weights, "model_file": code, "runtime": "torch", "range": "0..1"}


MODELS = {
    "architecture": lambda _: {"model": UPSCALER, "runtime": "torch"},
    "class": a_class,
    "export": lambda folder: {"model": graphs.doubler(folder / "m.onnx", "float32", "NCHW")},
    "tensors": lambda folder: {"model": graphs.linear(folder / "m.onnx")},
    "classifier": lambda f: {
        "model": graphs.colour_classifier(f / "m.onnx"),
        "labels": [*"rgb"],
        "range": "0..1",
    },
    "script": a_script,
}


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        *((kind, "align_corners", False) for kind in MODELS),
        *((kind, "model_args", {"a": 1}) for kind in MODELS if kind != "class"),
        *((kind, "top_k", 2) for kind in MODELS if kind != "classifier"),
        *((kind, "output_range", "0..1") for kind in ("tensors", "classifier", "script")),
        *((kind, "max_side", 9) for kind in ("tensors", "script")),
        ("classifier", "input_size", "99x99"),
        ("script", "runtime", "onnxruntime"),
    ],
)
@pytest.mark.slow
def test_a_setting_that_can_have_no_effect_gets_a_warning(tmp_path, caplog, kind, setting, value):
    pixserve.load(**MODELS[kind](tmp_path))
    assert "no effect" not in caplog.text
    pixserve.load(**MODELS[kind](tmp_path), **{setting: value})
    assert f"{setting} has no effect" in caplog.text


@pytest.mark.parametrize("infix", [".eval_conv", ""])
def test_a_fused_span_checkpoint_gives_the_picture_of_its_training_form(tmp_path, infix):
    torch.manual_seed(0)
    span = import_spandrel().architectures.SPAN.SPAN
    module = span(num_in_ch=3, num_out_ch=3, feature_channels=12, upscale=2, img_range=255.0).eval()
    module.upsampler[0].weight.data /= 100
    module.upsampler[0].bias.data += 0.5
    wanted = by_hand(module, photo())  # which fuses it
    kept = {k: v for k, v in module.state_dict().items() if ".sk." not in k and ".conv." not in k}
    torch.save({k.replace(".eval_conv", infix): v for k, v in kept.items()}, tmp_path / "slim.pth")
    model = quickly(tmp_path / "slim.pth")
    assert model.network.name == "SPAN" and wanted.std() > 5
    assert decibels(model(photo()), wanted) > 60


@pytest.mark.parametrize(
    "line",
    [
        "self.cuda()(torch.rand(1, 3, 8, 8).cuda())",
        "self.to('cuda:0'); self.more = torch.ones(1, device='cuda')",
        "self.to(torch.device('cuda')); self.more = TOP.to(device=torch.device('cuda', 0))",
    ],
)
def test_a_class_that_moves_itself_to_a_gpu_loads_without_one(tmp_path, line):
    weights, code = one_weight_model(tmp_path, top="TOP = torch.ones(1).cuda()")
    code.write_text(code.read_text().replace("    def forward", f"        {line}\n    def forward"))
    assert decibels(quickly(weights, model_file=code)(photo()), photo()) > 100
