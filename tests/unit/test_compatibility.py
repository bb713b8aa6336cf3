"""Which replacements would break a model's callers, judged from real loaded models."""

import json

import numpy as np
import pytest

import pixserve
from pixserve.handlers.models.interface import interface_of
from pixserve.serving.compatibility import breaking_changes
from tests.formats.graphs import echo, graph, linear
from tests.support import UPSCALER, one_weight_model, quickly, write

HOOK = "from pixserve.handlers import ImageHandler\nclass Hook(ImageHandler): pass"
PHOTO = {"x": ("float32", [1, 3, 8, 8])}


@pytest.fixture(scope="module")
def interface(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("versions"), {"foreign": {}}
    weights, code = one_weight_model(folder)

    def pictures(**inputs):
        files = {"model_file": code, "handler": write(folder / "hook.py", HOOK)}
        return quickly(weights, **files, range="0..1", inputs=inputs or None)

    def script(name, body):
        text = f"def load_model(path): pass\ndef predict(model, payload): return {body}"
        return pixserve.load(UPSCALER, script=write(folder / f"{name}.py", text))

    def classifier(*labels):
        nodes = [("ReduceMean", "x", "y", {"axes": [2, 3], "keepdims": 0})]
        path = graph(folder / "means.onnx", nodes, PHOTO, {"y": ("float32", [1, 3])})
        return pixserve.load(path, labels=list(labels) or None, range="0..1")

    def cut_out():
        nodes = [("ReduceMean", "x", "y", {"axes": [1]})]
        path = graph(folder / "matte.onnx", nodes, PHOTO, {"y": ("float32", [1, 1, 8, 8])})
        return pixserve.load(path, task="mask", range="0..1")

    def summing(name, *inputs):
        specs = dict.fromkeys(inputs, ("float32", ["N", 2]))
        nodes, output = [("Sum", " ".join(inputs), name)], {name: ("float32", ["N", 2])}
        return pixserve.load(graph(folder / f"{len(inputs)}{name}.onnx", nodes, specs, output))

    makers = {
        "plain": pictures,
        "upscaler": quickly,
        "optional": lambda: pictures(level={"default": 0.5, "min": 0, "max": 1}),
        "wider": lambda: pictures(level={"default": 1, "kind": "number", "min": 0, "max": 2}),
        "required": lambda: pictures(level={"kind": "number", "min": 0, "max": 1}),
        "worded": lambda: pictures(level={"kind": "text", "default": "a", "choices": ["a", "b"]}),
        "cut-out": cut_out,
        "rgb": lambda: classifier("red", "green", "blue"),
        "pets": lambda: classifier("red", "cat", "dog"),
        "means": classifier,
        "linear": lambda: pixserve.load(linear(folder / "linear.onnx")),
        "one row": lambda: pixserve.load(linear(folder / "row.onnx", batch=1)),
        "echo": lambda: pixserve.load(echo(folder / "echo.onnx")),
        "integers": lambda: pixserve.load(echo(folder / "integers.onnx", np.int64)),
        "a": lambda: summing("y", "a"),
        "b": lambda: summing("y", "b"),
        "a to z": lambda: summing("z", "a"),
        "a and b": lambda: summing("y", "a", "b"),
        "photo script": lambda: script("photos", "payload"),
        "json script": lambda: script("counts", "{'bytes': len(payload)}"),
        "other script": lambda: script("texts", "__import__('json').loads(payload)"),
    }

    def of(name):
        if name not in known:
            (model := makers[name]()).warm_up()
            known[name] = json.loads(json.dumps(interface_of(model)))
        return known[name]

    return of


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("cut-out", "means", "gives tensors, and the old one gives cut-outs"),
        ("cut-out", "plain", "gives pictures"),
        ("plain", "cut-out", "gives cut-outs"),
        ("rgb", "means", "gives tensors"),
        ("rgb", "pets", "2 of the labels are gone"),
        ("plain", "required", "requires the input level"),
        ("optional", "required", "requires the input level"),
        ("optional", "plain", "the input level is gone"),
        ("wider", "optional", "must be a number from 0 to 1, and was a number from 0 to 2"),
        ("optional", "worded", "must be one of a, b"),
        ("plain", "photo script", "no longer takes clips"),
        ("means", "linear", "no longer takes photos"),
        ("linear", "echo", "must be float32 ?×2, and was float32 ?×4"),
        ("linear", "echo", "is float32 ?×2, and was float32 ?×3"),
        ("echo", "integers", "is int64"),
        ("a", "a and b", "requires the input b"),
        ("a and b", "a", "the input b is gone"),
        ("a", "a to z", "the output y is gone"),
        ("photo script", "json script", "gives application/json"),
        ("photo script", "other script", "refuses a photo"),
        ("other script", "plain", "the old one runs code of its own"),
        ("plain", "foreign", "the new one runs code of its own"),
    ],
)
def test_what_breaks_callers_is_named(interface, old, new, said):
    assert said in "; ".join(breaking_changes(interface(old), interface(new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("plain", "upscaler"), ("plain", "optional"), ("required", "optional")),
        *(("optional", "wider"), ("a", "b"), ("linear", "one row"), ("one row", "linear")),
        *(("photo script", "plain"), ("other script", "json script"), ("foreign", "foreign")),
        *((name, name) for name in ("cut-out", "rgb", "worded", "means", "other script")),
    ],
)
def test_what_callers_can_go_on_with_is_let_through(interface, old, new):
    assert list(breaking_changes(interface(old), interface(new))) == []
