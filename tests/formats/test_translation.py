"""ONNX and TFLite graphs in torch, against their own engines."""

import logging
import tarfile

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.backends.lite_rt import LiteRtBackend
from pixserve.handlers.backends.onnx_runtime import OnnxBackend
from pixserve.handlers.compiler.graph import Op
from pixserve.handlers.errors import ModelError
from pixserve.handlers.translation import from_onnx, from_tflite
from pixserve.handlers.translation.operators import OPERATORS
from pixserve.handlers.translation.program import Interpreter
from tests import networks
from tests.core.running import program_of
from tests.formats import graphs
from tests.support import by_hand, decibels, photo, result_for
from tests.viewer import DATA, needs_data

NATIVE = {"runtime": "native", "precision": "fp32", "range": "0..1"}
IMAGE = np.random.default_rng(0).normal(size=(1, 4, 6, 10)).astype(np.float32)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_translated(backend, read, image):
    (name,), (output,) = (
        [spec.name for spec in specs] for specs in (backend.inputs, backend.outputs)
    )
    program = read(backend.path, [name], output).simplified()
    actual = Interpreter(program)({name: torch.tensor(image)}).numpy()
    np.testing.assert_allclose(actual, backend({name: image})[output], atol=2e-5, rtol=1e-4)


def assert_as_onnx_runtime(folder, nodes, constants=None, opset=17):
    specs = {"x": ("float32", IMAGE.shape)}, {"y": ("float32", None)}
    path = graphs.graph(folder / "m.onnx", nodes, *specs, constants, {"": opset})
    assert_translated(OnnxBackend(path, "onnx", 1), from_onnx.read, IMAGE)


VECTORS = {"a": normal(4), "b": normal(4), "p": np.abs(normal(4))}
PLAIN = "Relu Sigmoid Tanh Erf Exp Log Sqrt Abs Neg Reciprocal Floor Ceil Round Sin Cos Sign"
PLAIN += " HardSigmoid HardSwish Softplus Elu LeakyRelu Identity Dropout Softmax Flatten Transpose"
PLAIN += " GlobalMaxPool GlobalAveragePool ReduceMean ReduceSum Squeeze"
ONNX_CASES = [
    *(([(name, "x", "y")],) for name in PLAIN.split()),
    *(
        ([(name, "x c", "y")], {"c": normal(4, 1, 1)})
        for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "PRelu")
    ),
    *(
        (
            [(name, "x c", "t"), ("Not", "t", "f"), (joint, "t f", "m"), ("Where", "m x c", "y")],
            {"c": normal(10)},
        )
        for name, joint in [("Less", "Or"), ("Greater", "And")]
    ),
    *(
        ([(name, "x c", "t"), ("Cast", "t", "y", {"to": 1})], {"c": IMAGE[0, 0]})
        for name in ("Equal", "LessOrEqual", "GreaterOrEqual")
    ),
    *(
        ([(name, "x", "y", {"axes": [1, -1], "keepdims": 0})],)
        for name in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2")
    ),
    ([("ReduceMean", "x c", "y")], {"c": [2, 3]}, 18),
    *(([("CumSum", "x c", "y")], {"c": np.int64(axis)}) for axis in (2, -1)),
    *(
        (
            [
                (
                    "GridSample",
                    "x c",
                    "y",
                    {"mode": mode, "padding_mode": edge, "align_corners": ends},
                )
            ],
            {"c": normal(1, 5, 7, 2)},
        )
        for mode in ("bilinear", "nearest")
        for edge in ("zeros", "border", "reflection")
        for ends in (0, 1)
    ),
    ([("Mish", "x", "y")], {}, 18),
    ([("Gelu", "x", "y", {"approximate": "tanh"})], {}, 20),
    ([("Softmax", "x", "y")], {}, 11),
    ([("Clip", "x", "y", {"min": -0.5})], {}, 9),
    ([("Clip", "x l h", "y")], {"l": np.float32(0), "h": np.float32(1)}),
    ([("Pow", "x c", "y")], {"c": np.float32(3)}),
    ([("Pow", "x c", "y")], {"c": np.float32([[[1]], [[2]], [[3]], [[2]]])}),
    ([("Mod", "x c", "y", {"fmod": 1})], {"c": np.float32(0.3)}),
    ([("PRelu", "x c", "y")], {"c": normal(10)}),
    ([("PRelu", "x c", "y")], {"c": normal(6, 10)}),
    ([("BatchNormalization", "x a b a p", "y")], VECTORS),
    ([("InstanceNormalization", "x a b", "y", {"epsilon": 0.1})], VECTORS),
    ([("GroupNormalization", "x a b", "y", {"num_groups": 2})], VECTORS, 21),
    ([("LayerNormalization", "x c c", "y", {"axis": 2})], {"c": normal(6, 10)}),
    ([("MatMul", "x c", "y")], {"c": normal(10, 3)}),
    ([("Einsum", "x x", "y", {"equation": "nchw,ndhw->ncd"})],),
    (
        [("Flatten", "x", "f", {"axis": 3}), ("Gemm", "f w a", "y", {"transB": 1, "alpha": 2.0})],
        VECTORS | {"w": normal(4, 10)},
    ),
    ([("Reshape", "x c", "y")], {"c": [0, 2, -1]}),
    ([("Unsqueeze", "x c", "y")], {"c": [-1, 1]}),
    ([("Expand", "x c", "y")], {"c": [2, 1, 1, 1]}),
    ([("Tile", "x c", "y")], {"c": [1, 2, 1, 2]}),
    ([("Concat", "x x", "y", {"axis": -2})],),
    ([("Split", "x", "y", {"axis": 1})],),
    ([("Slice", "x s e a t", "y")], {"s": [1, -2], "e": [99, -99], "a": [2, 3], "t": [2, -3]}),
    ([("Gather", "x c", "y", {"axis": 1})], {"c": [[3, -1], [0, 1]]}),
    ([("ScatterND", "x i u", "y")], {"i": [[0, 2]], "u": normal(1, 6, 10)}),
    ([("Constant", "", "c", {"value_ints": [2]}), ("CastLike", "c x", "f"), ("Mul", "x f", "y")],),
    ([("Shape", "x", "s", {"start": 2}), ("ConstantOfShape", "s", "c"), ("Add", "x c", "y")],),
    (
        [("Range", "a b c", "r"), ("Add", "x r", "y")],
        dict(zip("abc", np.float32([0, 5, 0.5]), strict=True)),
    ),
    *(
        ([("Pad", "x c", "y", {"mode": mode})], {"c": pads})
        for mode in ("constant", "reflect", "edge")
        for pads in ([0, 0, 1, 2, 0, 0, 3, 0], [0, 1, 2, 0, 0, 0, 1, 0])
    ),
    ([("Upsample", "x c", "y", {"mode": "linear"})], {"c": np.float32([1, 1, 2, 3])}, 9),
    *(
        (
            [
                ("Concat", "x x", "t", {"axis": 1}),
                ("Mul", "t c", "u"),
                ("DepthToSpace", "u", "y", {"blocksize": 2, "mode": mode}),
            ],
            {"c": normal(8, 1, 1)},
        )
        for mode in ("DCR", "CRD")
    ),
    ([("SpaceToDepth", "x", "y", {"blocksize": 2})],),
]
SLIDING = ["Conv", "ConvTranspose", "MaxPool", "AveragePool"]


@pytest.mark.parametrize("case", ONNX_CASES, ids=lambda case: "-".join(n[0] for n in case[0]))
def test_each_onnx_operator(case, tmp_path):
    assert_as_onnx_runtime(tmp_path, *case)


def test_no_operator_goes_untested():
    tested = {node[0] for case in ONNX_CASES for node in case[0]}
    assert OPERATORS.keys() == tested | {*SLIDING, "Resize"}


@given(
    st.sampled_from(SLIDING),
    st.tuples(st.integers(2, 4), st.integers(2, 4)),
    st.integers(1, 2),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"])
    | st.lists(st.integers(0, 1), min_size=4, max_size=4),
    st.integers(0, 1),
)
def test_sliding_windows_with_any_padding(tmp_path_factory, name, kernel, stride, pads, flag):
    options = {"kernel_shape": kernel, "strides": [stride] * 2}
    options["auto_pad" if isinstance(pads, str) else "pads"] = pads
    options |= {"count_include_pad": flag} if name == "AveragePool" else {}
    options |= {"group": 1 + flag} if "Conv" in name else {}
    nodes = [(name, "x w" if "Conv" in name else "x", "y", options)]
    assert_as_onnx_runtime(
        tmp_path_factory.mktemp("m"), nodes, {"w": normal(4, 4 >> flag, *kernel)}
    )


@pytest.mark.parametrize("size", [(12, 20), (18, 30), (3, 5), (7, 13)])
@pytest.mark.parametrize("places", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["linear", "floor", "round_prefer_floor", "round_prefer_ceil"])
def test_each_way_to_resize(mode, places, size, tmp_path):
    options = {"mode": mode} if mode == "linear" else {"nearest_mode": mode}
    options["coordinate_transformation_mode"] = places
    constants = {"none": np.float32([]), "size": [1, 4, *size]}
    assert_as_onnx_runtime(tmp_path, [("Resize", "x none none size", "y", options)], constants)


def tflite(path, operator, constants, options, first=0, image=IMAGE):
    """One operator, whose input at the place `first` is the image."""
    model, graph, layer = schema.ModelT(), schema.SubGraphT(), schema.OperatorT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    model.operatorCodes, graph.operators, graph.tensors = [schema.OperatorCodeT()], [layer], []
    code = model.operatorCodes[0]
    code.builtinCode = getattr(schema.BuiltinOperator, operator)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    for index, array in enumerate([image, image, *constants]):
        graph.tensors.append(tensor := schema.TensorT())
        array = array if isinstance(array, np.ndarray) else np.int32(array)
        tensor.name, tensor.shape, tensor.type = (
            f"t{index}",
            array.shape,
            2 * (array.dtype.kind == "i"),
        )
        if index > 1:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = list(array.tobytes())
    layer.inputs = list(range(2, len(graph.tensors)))
    layer.inputs.insert(first, 0)
    graph.inputs, graph.outputs, layer.outputs = [0], [1], [1]
    if options:
        kind, values = options
        layer.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
        layer.builtinOptions = getattr(schema, f"{kind}OptionsT")()
        vars(layer.builtinOptions).update(values)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


STRIDED = {"strideH": 2, "strideW": 2}
TFLITE_CASES = [
    *((name, [], None) for name in ("LOGISTIC", "TANH", "RELU6", "HARD_SWISH", "SQUARE", "ABS")),
    *((name, [normal(10)], None) for name in ("ADD", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU")),
    (
        "CONV_2D",
        [normal(5, 3, 3, 10), normal(5)],
        ("Conv2D", STRIDED | {"fusedActivationFunction": 3}),
    ),
    ("CONV_2D", [normal(5, 2, 1, 10), normal(5)], ("Conv2D", STRIDED | {"padding": 1})),
    (
        "DEPTHWISE_CONV_2D",
        [normal(1, 3, 3, 20), normal(20)],
        ("DepthwiseConv2D", STRIDED | {"depthMultiplier": 2}),
    ),
    *(
        (
            "TRANSPOSE_CONV",
            [[1, 8, 12, 3], normal(3, side, side, 10)],
            ("TransposeConv", STRIDED),
            2,
        )
        for side in (2, 3, 4)
    ),
    *(
        (name, [], ("Pool2D", STRIDED | {"filterHeight": 3, "filterWidth": 3}))
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
    ),
    *(
        (name, [[9, 12]], (kind, places))
        for name, kind in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for places in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    ("SPACE_TO_DEPTH", [], ("SpaceToDepth", {"blockSize": 2})),
    ("MIRROR_PAD", [[[0, 0], [1, 2], [2, 0], [0, 0]]], ("MirrorPad", {"mode": 0})),
    ("MIRROR_PAD", [[[0, 0], [1, 1], [0, 1], [0, 0]]], ("MirrorPad", {"mode": 1})),
    ("PAD", [[[0, 0], [1, 2], [2, 0], [0, 1]]], None),
    ("MEAN", [[1, 2]], ("Reducer", {"keepDims": True})),
    ("LEAKY_RELU", [], ("LeakyRelu", {"alpha": 0.2})),
    ("SOFTMAX", [], ("Softmax", {"beta": 1.0})),
    ("CONCATENATION", [IMAGE * 2], ("Concatenation", {"axis": 3})),
    ("TRANSPOSE", [[0, 3, 1, 2]], None),
    ("RESHAPE", [[1, 24, 10]], None),
    ("FULLY_CONNECTED", [normal(3, 10), normal(3)], ("FullyConnected", {"keepNumDims": True})),
    (
        "STRIDED_SLICE",
        [[0, 1, 0, 9], [1, 3, 0, 0], [1, 1, 2, -1]],
        ("StridedSlice", {"endMask": 12, "shrinkAxisMask": 1}),
    ),
]


@pytest.mark.parametrize("case", TFLITE_CASES, ids=lambda case: case[0])
def test_tflite_operators(case, tmp_path):
    backend = LiteRtBackend(tflite(tmp_path / "m.tflite", *case), "tflite", 1)
    assert_translated(backend, from_tflite.read, IMAGE)


@pytest.mark.parametrize(
    ("build", "free"),
    [
        *((AnimeGANv2, free) for free in (True, False)),
        *((networks.Style, free) for free in (True, False)),
        (networks.UNet, False),
        (networks.Windowed, True),
    ],
)
def test_an_export_gets_the_kernels_and_exact_bands_at_any_size(build, free, tmp_path):
    torch.manual_seed(0)
    module, pixels = build().eval(), photo(136, 200)
    model = pixserve.load(
        graphs.exported(module, tmp_path / "m.onnx", free), memory_mb=16, **NATIVE
    )
    result = result_for(model, pixels)
    assert result.notes["Fit"] == "bands" and result.notes["Runtime"].startswith("native")
    assert decibels(result.rgb, by_hand(module, pixels)) > 60


def test_a_translated_norm_costs_no_more_passes_than_the_original(tmp_path):
    module = AnimeGANv2().eval()
    twin = pixserve.load(
        graphs.exported(module, tmp_path / "m.onnx", True), **NATIVE
    ).network.module
    passes = (program_of(each, 32, 32).graph.nodes for each in (module, twin))
    assert len({sum(node.op is Op.MOMENTS for node in nodes) for nodes in passes}) == 1


@pytest.mark.parametrize(
    ("build", "setting"), [(networks.Windowed, None), (networks.Style, "96x64")]
)
def test_a_size_stays_if_the_graph_needs_it_or_the_user_names_it(build, setting, tmp_path):
    path = graphs.exported(build().eval(), tmp_path / "m.onnx", free=False)
    settings = NATIVE | ({"input_size": setting} if setting else {})
    assert pixserve.load(path, **settings).network.traits.fixed_size == (64, 96)


def test_a_size_that_would_crash_the_engine_is_never_tried_on_it(tmp_path):
    layers = networks.conv(3, 16), nn.Conv2d(16, 16, 3, 2), nn.MaxPool2d(7, 3), networks.conv(16, 3)

    class Gate(nn.Sequential):
        def forward(self, image):
            return image + functional.interpolate(super().forward(image), image.shape[2:]) / 99

    path = graphs.exported(Gate(*layers), tmp_path / "m.onnx", free=True)
    model = pixserve.load(path, runtime="onnxruntime", range="0..1")
    assert model.network.traits.min_side == 15 and model(photo(3, 2)).size == (2, 3)


def test_what_cannot_be_translated_stays_with_its_engine_and_says_why(tmp_path, caplog):
    spec = ("float32", [1, 3, "h", "w"])
    nodes = [("Asin", "x", "t"), ("Sin", "t", "y")]
    path = graphs.graph(tmp_path / "m.onnx", nodes, {"x": spec}, {"y": spec})
    with caplog.at_level(logging.INFO, "pixserve"):
        model = pixserve.load(path, range="0..1")
    assert model.describe()["runtime"] == "onnxruntime" and decibels(model(photo()), photo()) > 50
    assert "because it uses the operator Asin" in caplog.text
    with pytest.raises(ModelError, match=r"runtime=native cannot run.*the operator Asin"):
        pixserve.load(path, **NATIVE)


@pytest.mark.slow
def test_a_translated_files_archive_asks_for_what_reads_it(tmp_path):
    path = graphs.doubler(tmp_path / "m.onnx", "float32", "NCHW")
    with tarfile.open(pixserve.build(path, tmp_path / "model.tar.gz")) as packed:
        lines = packed.extractfile("code/requirements.txt").read().decode().split()
    assert [line.partition("==")[0] for line in lines] == ["onnxruntime", "onnx"]
    with pytest.raises(ModelError, match="precision=int8 cannot run"):
        pixserve.load(path, precision="int8")


@needs_data
@pytest.mark.slow
def test_a_trained_tflite_model_gives_its_engines_picture():
    path = DATA / "weights/style_transfer_f16_384.tflite"
    ours, theirs = (pixserve.load(path, runtime=name) for name in ("native", "litert"))
    style = {field: normal(1, 1, 1, 100) for field in ours.signature.further}
    assert decibels(ours(photo(384, 384), **style), theirs(photo(384, 384), **style)) > 55
    assert ours.describe()["large_images"] == "exact bands"
