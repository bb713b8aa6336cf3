"""Translated operators against ONNX's own node cases, and against ONNX Runtime at many sizes."""

import random
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests

import pixserve
from pixserve.handlers.backends.onnx_runtime import OnnxBackend
from pixserve.handlers.translation import from_onnx
from pixserve.handlers.translation.operators import OPERATORS
from pixserve.handlers.translation.program import Interpreter
from pixserve.handlers.translation.spatial import Untranslatable
from tests.formats import graphs
from tests.support import decibels, photo

ROUNDS = 150
LEAST_PASSING = 838
"""Of the node cases in onnx 1.24. Raise it when more are translated."""


def plain(value):
    """Halves become fp32, as they do before a translation gets them."""
    is_proto = isinstance(value, onnx.TensorProto)
    array = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def outcome(case, path):
    """A translation that raises is refused, and its file stays on its own engine."""
    onnx.save(case.model, path)
    (given, due), graph = case.data_sets[0], case.model.graph
    try:
        inputs = {i.name: torch.tensor(plain(v)) for i, v in zip(graph.input, given, strict=True)}
        programs = (from_onnx.read(path, list(inputs), each.name) for each in graph.output)
        results = [Interpreter(each.simplified())(inputs).numpy() for each in programs]
    except Exception:
        return "refused"
    for result, expected in zip(results, map(plain, due), strict=True):
        result, expected = result.astype(float), expected.astype(float)
        if result.shape != expected.shape or not np.allclose(
            result, expected, max(case.rtol, 2e-3), max(case.atol, 1e-5), equal_nan=True
        ):
            return "wrong"
    return "passes"


def test_no_node_case_of_onnx_is_wrong(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they divide by zero and overflow on purpose
        outcomes = {
            case.name: outcome(case, tmp_path / "m.onnx")
            for case in load_model_tests(kind="node")
            if all(node.op_type in OPERATORS for node in case.model.graph.node)
        }
    assert [name for name, each in outcomes.items() if each == "wrong"] == []
    assert list(outcomes.values()).count("passes") >= LEAST_PASSING


def resize(rng):
    options = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice(
            ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
        ),
        "nearest_mode": rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    }
    if options["mode"] == "cubic":
        options |= {"cubic_coeff_a": rng.choice([-0.75, -0.5]), "exclude_outside": rng.randrange(2)}
    if rng.random() < 0.4:
        sizes = [1, 4, *rng.choices([1, 2, 7, 14, 30, 64, 82], k=2)]
        return [("Resize", "x e e c", "y", options)], {"e": np.float32([]), "c": sizes}
    scales = np.float32([1, 1, *rng.choices([0.1, 1 / 3, 0.5, 0.7, 1, 1.1, 1.5, 2, 3, 7], k=2)])
    return [("Resize", "x e c", "y", options)], {"e": np.float32([]), "c": scales}


def upsample(rng):
    scales = np.float32([1, 1, *rng.choices([0.5, 0.7, 1, 1.1, 1.5, 2, 3], k=2)])
    node = "Resize", "x c", "y", {"mode": rng.choice(["nearest", "linear"])}
    return [node], {"c": scales}, 10


def window(rng, is_dilated):
    kernel = rng.choices([1, 2, 3, 5], k=2)
    options = {"kernel_shape": kernel, "strides": rng.choices([1, 2, 3], k=2)}
    options["dilations"] = rng.choices([1, 2], k=2) if is_dilated else [1, 1]
    if rng.random() < 0.3:
        return options | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = [rng.randrange(side) for side in kernel * 2]
    return options | {"pads": pads if rng.random() < 0.7 else pads[:2] * 2}


def pool(rng):
    name = rng.choice(["MaxPool", "AveragePool"])
    options = window(rng, rng.random() < 0.2) | {"ceil_mode": rng.randrange(2)}
    options |= {"count_include_pad": rng.randrange(2)} if name == "AveragePool" else {}
    return [(name, "x", "y", options)], {}


def convolution(rng):
    name, options = rng.choice(["Conv", "ConvTranspose"]), window(rng, rng.random() < 0.3)
    if name == "ConvTranspose":
        options["output_padding"] = [rng.randrange(stride) for stride in options["strides"]]
    weights = np.random.default_rng(0).random((4, 2, *options["kernel_shape"]), np.float32)
    return [(name, "x w b", "y", options | {"group": 2})], {"w": weights, "b": weights[:, 0, 0, 0]}


def pad(rng):
    top, left, bottom, right = rng.choices(range(-2, 5), k=4)
    node = "Pad", "x c", "y", {"mode": rng.choice(["constant", "reflect", "edge", "wrap"])}
    return [node], {"c": [0, 0, top, left, 0, 0, bottom, right]}


def cut(rng):
    bounds = [0, 1, 5, 32, 64, 70, -1, -5, -32, -64, -70, 2**63 - 1, -(2**63)]
    constants = {name: rng.choices(bounds, k=2) for name in "se"}
    steps = rng.choices([1, 2, 3, -1, -2], k=2)
    return [("Slice", "x s e a t", "y")], constants | {"a": [2, -1], "t": steps}


def ramp(rng):
    """Coordinates from the size, as networks make them."""
    nodes = [("Shape", "x", "s"), ("Gather", "s i", "w"), ("Cast", "w", "f", {"to": 1})]
    nodes += [("Div", "b f", "t"), ("Range", "a b t", "r"), ("Shape", "r", "y0")]
    nodes += [("Cast", "y0", "n", {"to": 1}), ("Mul", "x n", "y")]
    a, b = np.float32([rng.choice([0, -1, 0.1]), rng.choice([1, 2, 0.7])])
    return nodes, {"i": 3, "a": a, "b": b}


@pytest.mark.parametrize("draw", [resize, upsample, pool, convolution, pad, cut, ramp])
@pytest.mark.slow
def test_what_agrees_with_onnx_runtime_at_one_size_agrees_at_all(draw, tmp_path):
    rng, wrong, compared = random.Random(0), [], 0
    specs = {"x": ("float32", [1, 4, "h", "w"])}, {"y": ("float32", None)}
    for _ in range(ROUNDS):
        nodes, constants, opset = (*draw(rng), 19)[:3]
        path = graphs.graph(tmp_path / "m.onnx", nodes, *specs, constants, {"": opset})
        ours = Interpreter(from_onnx.read(path, ["x"], "y").simplified())
        engine = OnnxBackend(path, "onnx", 1)
        sizes = [rng.choices([*range(10, 100), *range(10, 100, 10)], k=2) for _ in range(6)]
        for size in [[64, 64], *sizes]:
            image = np.random.default_rng(0).random((1, 4, *size), np.float32)
            try:
                due = engine({"x": image})["y"]
            except Exception:
                break
            try:
                result = ours({"x": torch.tensor(image)}).numpy()
                agrees = result.shape == due.shape and np.allclose(result, due, atol=2e-4)
            except Untranslatable:
                agrees = False
            if not agrees:
                # The check at 64×64 keeps such a file on its engine.
                wrong += [(size, nodes, constants)] * (size != [64, 64])
                break
            compared += 1
    assert wrong == [] and compared > 3 * ROUNDS


def test_a_factor_that_is_not_whole_gives_the_engines_picture(tmp_path):
    """0.7 of 90 is 63 in fp32, and 62 in fp64."""
    options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    nodes = [("Resize", "x e c", "small", options), ("Shape", "x", "s")]
    nodes += [("Resize", "small e e s", "y", {"mode": "linear"})]
    spec = ("float32", [1, 3, "h", "w"])
    constants = {"e": np.float32([]), "c": np.float32([1, 1, 0.7, 0.7])}
    path = graphs.graph(tmp_path / "m.onnx", nodes, {"x": spec}, {"y": spec}, constants)
    ours, theirs = (
        pixserve.load(path, runtime=name, precision="fp32", range="0..1")
        for name in ("native", "onnxruntime")
    )
    for size in (90, 170), (33, 47):
        assert decibels(ours(photo(*size)), theirs(photo(*size))) > 60
