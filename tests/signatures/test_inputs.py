"""Parameters, masks and further pictures, in every file format and every dialect."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pixserve
from pixserve.cli import main
from pixserve.handlers.architectures.spandrel_import import import_spandrel
from pixserve.handlers.core.parameters import Parameter
from pixserve.handlers.errors import BadRequest, SettingsError
from pixserve.handlers.wire.messages import Request
from tests.signatures import networks
from tests.signatures.networks import PLAIN, as_class, ask, blob, exported
from tests.support import (
    UPSCALER,
    answer,
    decibels,
    noise,
    one_weight_model,
    photo,
    pixels_of,
    result_for,
    saved,
    write,
)

PHOTO, GUIDE, MASK = photo(), noise(40, 56), blob(40, 56)
MIXED = np.rint(np.where(MASK[..., None], PHOTO, GUIDE) * 0.6)


def b64(pixels):
    return base64.b64encode(saved(pixels)).decode()


@pytest.fixture(scope="module")
def mixer(tmp_path_factory):
    return as_class(networks.Mixer(), tmp_path_factory.mktemp("mixer"))


@pytest.fixture(scope="module")
def knobs(tmp_path_factory):
    inputs = {"level": {"min": 0, "max": 2}}
    return as_class(networks.Knobs(), tmp_path_factory.mktemp("knobs"), inputs=inputs)


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "traced.pt", "scripted.pt", "m.pt2"])
def test_each_format_shows_its_inputs(tmp_path, name):
    examples = {"image": torch.rand(1, 3, 32, 48), "guide": torch.rand(1, 3, 32, 48)}
    examples |= {"level": torch.rand(1, 1, 1, 1), "mask": torch.rand(1, 1, 32, 48)}
    path = exported(networks.Mixer(), examples, tmp_path / name)
    model = pixserve.load(path, range="0..1", **PLAIN if ".pt" in name else {})
    kinds = {name: field.kind.value for name, field in model.signature.further.items()}
    assert kinds == {"guide": "picture", "level": "parameter", "mask": "mask"}
    assert decibels(model(PHOTO, guide=GUIDE, level=0.6, mask=MASK), MIXED) > 55


def tensor(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


FILES = {"image": PHOTO, "guide": GUIDE, "mask": MASK}
FORM = {name: saved(pixels) for name, pixels in FILES.items()}
TEXT = {name: b64(pixels) for name, pixels in FILES.items()}
WRAPPED = {name: {"b64": text} for name, text in TEXT.items()}
OPEN_INFERENCE = [tensor(name, "BYTES", [text]) for name, text in TEXT.items()]
PIXELS = [tensor(n, "UINT8", p.ravel().tolist(), [1, *p.shape]) for n, p in FILES.items()]
DIALECTS = {
    "form": (FORM | {"level": b"0.6"}, {}),
    "query": (FORM, {"pixserve_query": "level=3%2F5"}),
    "header": (FORM, {"x_pixserve_level": "0.6"}),
    "attributes": (FORM, {"x_amzn_sagemaker_custom_attributes": "trace=1,level=0.6"}),
    "JSON": (TEXT | {"level": 0.6}, {}),
    "Hugging Face": (
        {"inputs": TEXT["image"], "parameters": {"level": 0.6}}
        | {k: TEXT[k] for k in ("guide", "mask")},
        {},
    ),
    "rows": ({"instances": [WRAPPED | {"level": 0.6}]}, {}),
    "columns": ({"inputs": WRAPPED | {"level": 0.6}}, {}),
    "Open Inference": ({"inputs": [*OPEN_INFERENCE, tensor("level", "FP32", [0.6])]}, {}),
    "its parameters": ({"inputs": PIXELS, "parameters": {"level": 0.6}}, {}),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_carries_them(mixer, dialect):
    content, headers = DIALECTS[dialect]
    body = content if isinstance(content.get("image"), bytes) else json.dumps(content).encode()
    reply = ask(mixer, body, accept="image/png", **headers)
    assert reply.status == 200, reply.body
    assert decibels(reply.body, MIXED) > 55 and "X-Pixserve-Ignored" not in reply.headers


def test_each_row_of_a_request_and_each_request_of_a_batch_has_its_own_values(knobs):
    rows = [{"image": {"b64": b64(PHOTO)}, "level": level} for level in (1, 0.5)]
    results = json.loads(ask(knobs, json.dumps({"instances": rows}).encode()).body)["predictions"]
    files = [base64.b64decode(each["b64"]) for each in results]
    forms = [Request({"file": saved(PHOTO), "level": level}) for level in (b"1", b"0.5")]
    for whole, half in (files, [reply.body for reply in answer(knobs, forms, 2**30)]):
        assert decibels(whole, PHOTO) > 90 and decibels(half, PHOTO / 2) > 50


def test_metadata_lists_them(mixer):
    inputs = json.loads(ask(mixer, b"", pixserve_route="oip-metadata").body)["inputs"]
    types = {each["name"]: each["datatype"] for each in inputs}
    assert types == {"image_bytes": "BYTES", "guide": "BYTES", "level": "FP64", "mask": "BYTES"}


def test_annotations_and_defaults_become_parameters_and_free_text_does_not(knobs):
    found = {name: field.parameter for name, field in knobs.signature.further.items()}
    assert found == {
        "level": Parameter("number", None, 0, 2),
        "steps": Parameter("integer", 0),
        "invert": Parameter("boolean", False),
        "channel": Parameter("text", "all", choices=("all", "red")),
    }
    result = knobs(PHOTO, level=1, steps=1, invert="yes", channel="red")
    assert decibels(result, 255 - PHOTO[..., [0, 0, 0]] / 2) > 50
    assert decibels(knobs(PHOTO, level=1), PHOTO) > 90


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "needs level, which is a number from 0 to 2, as in level=0.1"),
        ({"level": b""}, "needs level"),
        ({"level": b"3"}, "level is '3', but must be a number from 0 to 2, as in level=0.1"),
        ({"level": b"nan"}, "level is 'nan'"),
        ({"level": b"0,5"}, "level is '0,5'"),
        ({"level": saved(PHOTO)}, "level is 'an image'"),
        ({"level": b"1", "steps": b"1.5"}, "must be a whole number, as in steps=0"),
        ({"level": b"1", "channel": b"blue"}, "one of all, red"),
        ({"level": b"1", "steps": b"101"}, "steps=101 (networks.py line"),
    ],
)
def test_a_bad_parameter_is_named_with_what_was_expected(knobs, fields, said):
    reply = ask(knobs, {"image": saved(PHOTO), **fields})
    assert reply.status == 400 and said in str(reply.error)


def test_a_bad_picture_is_named_and_a_request_never_opens_a_path(mixer, tmp_path):
    (tmp_path / "mask.png").write_bytes(FORM["mask"])
    form = FORM | {"level": b"1"}
    for mask in (b"<html>", FORM["mask"][:60], str(tmp_path / "mask.png"), 7):
        reply = ask(mixer, form | {"mask": mask})
        assert 400 <= reply.status < 500 and "The input mask must be a picture" in str(reply.error)
    slip = ask(mixer, {"maks" if key == "mask" else key: value for key, value in form.items()})
    assert "'maks'" in str(slip.error) and "guide, level, mask" in str(slip.error)
    with pytest.raises(BadRequest, match="Did you mean level"):
        mixer(PHOTO, guide=GUIDE, mask=MASK, levl=1)


@given(st.one_of(st.text(), st.binary(), st.floats(), st.integers(), st.lists(st.none())))
def test_any_value_gives_one_within_the_bounds_or_a_plain_refusal(value):
    for kind, python in (("number", float), ("integer", int)):
        try:
            parsed = Parameter(kind, None, -3, 9).parse(value)
        except ValueError as expected:
            parsed = str(expected)
        assert (
            "from -3 to 9" in parsed
            if type(parsed) is str
            else type(parsed) is python and -3 <= parsed <= 9
        )


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"levl": 1}, "Did you mean level"),
        ({"level": {"default": 5, "max": 2}}, "must be a number up to 2"),
        ({"level": {"min": 3, "max": 2}}, "not above its `max`"),
        ({"level": {"minimum": 0}}, "not 'minimum'"),
        ({"level": {"kind": "colour"}}, "a `kind` that is one of"),
        ("level", "must be a mapping"),
    ],
)
def test_a_bad_declaration_stops_the_start(tmp_path, inputs, said):
    with pytest.raises(SettingsError, match=said):
        as_class(networks.Knobs(), tmp_path, inputs=inputs)


@pytest.mark.parametrize(
    ("fill", "mask"),
    [
        ("white", MASK),
        ("white", np.dstack([np.full_like(PHOTO, 255), MASK])),  # strokes on a clear canvas
        ("white", MASK > 0),
        ("white", MASK.astype(np.uint16) * 257),
        ("black", 255 - MASK),
        ("transparent", np.dstack([PHOTO, 255 - MASK])),
    ],
)
def test_each_convention_of_masks(tmp_path, fill, mask):
    model = as_class(networks.Mixer(), tmp_path, inputs={"mask": {"fill": fill}}, range="-1..1")
    expected = np.where(MASK[..., None], PHOTO, GUIDE)
    assert np.array_equal(model(PHOTO, guide=GUIDE, level=1, mask=mask), expected)


def test_a_mask_of_another_size_is_resized_and_an_empty_one_is_pointed_out(mixer):
    form = FORM | {"level": b"0.6"}
    larger = ask(mixer, form | {"mask": saved(MASK.repeat(3, 0).repeat(3, 1))})
    assert larger.headers["X-Pixserve-Resized-mask"] == "168x120 to 56x40"
    assert np.mean(np.abs(pixels_of(larger.body) - MIXED) <= 1) > 0.9
    empty = ask(mixer, form | {"mask": saved(MASK * 0)})
    assert empty.headers["X-Pixserve-Empty-mask"] == "no part of it is white"


def test_a_style_keeps_its_own_size_and_need_not_be_the_second_argument(tmp_path):
    style = np.full((9, 200, 3), (200, 0, 100), np.uint8)
    result = as_class(networks.Styler(), tmp_path)(PHOTO, style=style)
    assert decibels(result, PHOTO / 2 + (100, 0, 50)) > 50


@pytest.mark.parametrize("runtime", ["torch", "native"])
def test_bands_cut_the_mask_with_the_photo(tmp_path, runtime):
    torch.manual_seed(0)
    module, pixels, mask = networks.Inpainter(), photo(700, 600), blob(700, 600)
    model = as_class(module, tmp_path, runtime=runtime, memory_mb=24)
    tensors = [torch.tensor(np.atleast_3d(p)).permute(2, 0, 1)[None] / 255 for p in (pixels, mask)]
    for amount in (1.0, 0.5):  # at one size, so that a plan that was kept would show
        whole = (module(*tensors, amount)[0].permute(1, 2, 0) * 255).round().detach().numpy()
        result = result_for(model, pixels, mask=mask, amount=amount)
        assert result.notes["Fit"] == "bands" and result.notes["Runtime"].startswith(runtime)
        assert decibels(result.rgb, whole) >= 60 > decibels(result.rgb, pixels)


def test_a_runtime_that_bakes_defaults_in_serves_only_them(tmp_path):
    code = "import torch\nclass Net(torch.nn.Conv2d):\n"
    code += "  def __init__(self): super().__init__(3, 3, 1, bias=False)\n"
    code += "  def forward(self, x, gain=1.0): return super().forward(x) * gain"
    torch.save({"weight": torch.eye(3)[..., None, None]}, tmp_path / "w.pt")
    settings = {"runtime": "onnxruntime", "precision": "fp32", "range": "0..1"}
    model = pixserve.load(tmp_path / "w.pt", model_file=write(tmp_path / "n.py", code), **settings)
    assert ask(model, saved(PHOTO)).headers["X-Pixserve-Runtime"].startswith("onnxruntime")
    assert decibels(model(PHOTO, gain=0.5), PHOTO / 2) > 50


@pytest.mark.parametrize(
    "argument",
    ["top=float('inf')", "size: int = (1, 2)", "n: float = 1", "grid=numpy.ones(3)", "quality=3"],
)
def test_an_odd_default_is_left_to_the_class(tmp_path, argument):
    name = re.match(r"\w+", argument)[0]
    weights, code = one_weight_model(
        tmp_path, f"return image * (type({name}) is KIND)", "import numpy"
    )
    text = code.read_text().replace("self, image", f"self, image, {argument}")
    code.write_text(text + "\nKIND = type(Net.forward.__defaults__[0])")
    model = pixserve.load(weights, model_file=code, range="0..1", **PLAIN)
    assert np.array_equal(model(PHOTO), PHOTO)


def test_threads_that_share_a_model_each_get_their_own_result(knobs):
    levels = np.linspace(0.1, 1, 40)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda level: knobs(PHOTO, level=level), levels))
    assert min(decibels(r, PHOTO * level) for r, level in zip(results, levels, strict=True)) > 50


def test_run_takes_them_and_knows_when_they_have_changed(tmp_path, capsys):
    as_class(networks.Mixer(), tmp_path)
    for name, content in FORM.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    words = ["run", tmp_path / "net.pt", tmp_path / "image.png", "-o", f"{tmp_path}/out/"]
    words += [f"--model-file={networks.__file__}:Mixer", "--set=range=0..1", "--set=runtime=torch"]
    words += [
        "--set=precision=fp32",
        *(f"--param={n}={tmp_path / n}.png" for n in ("guide", "mask")),
    ]

    def run(*more):
        status, said = main([*map(str, words), *more]), capsys.readouterr()
        return status, said.out + said.err

    assert "needs level" in run()[1] and not (tmp_path / "out").exists()
    assert "1 written" in run("--param=level=0.6")[1]
    assert decibels(tmp_path / "out/image.png", MIXED) > 55
    assert "1 already done" in run("--param=level=0.6")[1]
    (tmp_path / "mask.png").write_bytes(saved(255 - MASK))
    assert "1 written" in run("--param=level=0.6")[1]
    with pytest.raises(SettingsError, match="Did you mean max_side"):
        pixserve.run(UPSCALER, tmp_path / "image.png", tmp_path / "x.png", max_sid=3)


def test_a_hook_reads_the_parameters_that_settings_declare(tmp_path):
    hook = """
        from pixserve.handlers import ImageHandler

        class Turning(ImageHandler):
            def postprocess(self, picture):
                return picture.to_pil().rotate(self.request_parameters["turn"], expand=True)
    """
    inputs = "{turn: {kind: integer, default: 0, choices: [0, 90]}}"
    model = pixserve.load(handler=write(tmp_path / "h.py", hook), inputs=inputs, **PLAIN)
    forms = [Request({"image": saved(PHOTO)} | more) for more in ({"turn": b"90"}, {})]
    sizes = [pixels_of(reply.body).shape[:2] for reply in answer(model, forms, 2**30)]
    assert sizes == [(112, 80), (80, 112)]


@pytest.mark.parametrize("runtime", ["torch", pytest.param("native", marks=pytest.mark.slow)])
def test_lama_serves_from_bare_weights_as_spandrel_runs_it(tmp_path, runtime):
    spandrel = import_spandrel()
    from spandrel.architectures.LaMa import LaMa

    torch.manual_seed(0)
    weights = LaMa(in_nc=4).state_dict()
    torch.save(weights, tmp_path / "lama.pt")
    model = pixserve.load(tmp_path / "lama.pt", **PLAIN | {"runtime": runtime})
    tensors = [torch.tensor(np.atleast_3d(p)).permute(2, 0, 1)[None] / 255 for p in (PHOTO, MASK)]
    with torch.no_grad():
        own = spandrel.MAIN_REGISTRY.load(weights).eval()(*tensors)[0].permute(1, 2, 0) * 255
    result = model(PHOTO, mask=Image.fromarray(MASK))
    assert decibels(result, own.round().numpy()) > 60 > decibels(result, PHOTO)
