"""Each dialect's answers and errors. The peers are tritonclient's and ovmsclient's own codecs."""

import base64
import gzip
import io
import json

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from ovmsclient.tfs_compat.grpc.requests import make_predict_request
from ovmsclient.tfs_compat.grpc.tensors import make_ndarray, make_tensor_proto
from ovmsclient.tfs_compat.protos.tensorflow_serving.apis.predict_pb2 import PredictResponse
from tritonclient.utils import np_to_triton_dtype

import pixserve
from pixserve.handlers.wire.messages import Request
from tests.formats import graphs
from tests.formats.graphs import ask, npy, parsed
from tests.support import answer, photo, pixels_of, quickly, saved

ROWS = [[1, 2, 3, 4], [0.5, 0, -1, 2]]
DUE = (np.float32(ROWS) @ graphs.WEIGHTS).tolist()
PNG = saved(photo(9, 12))
B64 = {"b64": base64.b64encode(PNG).decode()}
TYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = {kind: graphs.echo(folder / f"{kind}.onnx", kind) for kind in [*TYPES, "object"]}
    files |= {
        "linear": graphs.linear(folder / "l.onnx"),
        "one": graphs.linear(folder / "o.onnx", 1),
    }
    files["pair"] = graphs.sum_and_difference(folder / "p.onnx")
    loaded = {name: pixserve.load(path) for name, path in files.items()}
    classifier = graphs.colour_classifier(folder / "c.onnx")
    loaded["colours"] = pixserve.load(classifier, labels=["red", "green", "blue"], range="0..1")
    return loaded | {"pictures": quickly()}


def by_triton(model, binary, outputs=None, **tensors):
    inputs = [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in tensors.items()
    ]
    body, length = triton.InferenceServerClient.generate_request_body(inputs, outputs, "id-7")
    reply = ask(model, body, **({"inference_header_content_length": str(length)} if length else {}))
    assert reply.status == 200, reply.body
    length = int(reply.headers.get("Inference-Header-Content-Length", 0)) or None
    return triton.InferenceServerClient.parse_response_body(reply.body, header_length=length)


def by_protobuf(model, **tensors):
    reply = ask(model, make_predict_request(tensors, "m").raw_request.SerializeToString())
    assert reply.status == 200, reply.body
    return PredictResponse.FromString(reply.body).outputs


@pytest.mark.parametrize("name", ["linear", "one"])
@pytest.mark.parametrize(
    ("body", "due"),
    [
        ({"instances": ROWS}, {"predictions": DUE}),
        (
            {"instances": [{"x": row} for row in ROWS], "signature_name": "serving_default"},
            {"predictions": DUE},
        ),
        ({"inputs": ROWS}, {"outputs": DUE}),
        ({"inputs": {"renamed": ROWS}}, {"outputs": DUE}),
        (ROWS, {"predictions": DUE}),
        (ROWS[0], {"predictions": DUE[:1]}),
        ({"x": ROWS}, {"outputs": DUE}),
        (json.dumps({"instances": ROWS}, indent=2).encode("utf-16"), {"predictions": DUE}),
    ],
)
def test_json(models, name, body, due):
    assert parsed(ask(models[name], body)) == due


def test_a_body_that_torchserve_has_parsed_or_that_came_as_a_form_field(models):
    requests = [
        Request({"body": {"instances": ROWS}}, {"content-type": "application/json"}),
        Request({"body": b"[[1]]"}),
        Request({"file": npy(ROWS)}, {"accept": "application/json"}),
    ]
    first, second, third = answer(models["linear"], requests, 2**20)
    assert parsed(first) == parsed(third) == {"predictions": DUE} and second.status == 400


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3,4\n0.5,0,-1,2",
        "1;2;3;4;\n0.5;0;-1;2;",
        "1\t2\t3\t4\n0.5\t0\t-1\t2",
        '\ufeff"1", 2,3,4\r\n5e-1,0,-1,2\r\n\r\n',
    ],
)
@pytest.mark.parametrize("content_type", ["text/csv; charset=utf-8", ""])
def test_csv(models, text, content_type):
    reply = ask(models["linear"], text.encode(), content_type=content_type)
    assert reply.content_type == "text/csv"
    assert np.loadtxt(io.BytesIO(reply.body), delimiter=",").tolist() == DUE


@pytest.mark.parametrize("count", [1, 2])
def test_json_lines(models, count):
    body = "".join(f"{row}\r\n" for row in ROWS[:count]).encode()
    reply = ask(models["linear"], body, content_type="application/jsonlines")
    assert reply.content_type == "application/jsonlines"
    assert list(map(json.loads, reply.body.splitlines())) == DUE[:count]


def test_accept_changes_the_dialect_or_is_refused(models):
    reply = ask(models["linear"], {"instances": ROWS}, accept="application/x-npy")
    assert np.load(io.BytesIO(reply.body)).tolist() == DUE
    assert "tensors" in parsed(ask(models["linear"], ROWS, accept="image/png"), 406)["message"]
    pair = {"inputs": {"a": [[1, 2]], "b": [[1, 1]]}}
    assert "2 outputs" in parsed(ask(models["pair"], pair, accept="text/csv"), 406)["message"]


def test_several_inputs_and_outputs(models):
    pair, a, b = models["pair"], np.int64([[5, 7]]), np.int64([[1, 2]])
    rows = parsed(ask(pair, {"instances": [{"b": [1, 2], "a": [5, 7]}]}))
    assert rows == {"predictions": [{"sum": [6, 9], "difference": [4, 5]}]}
    assert make_ndarray(by_protobuf(pair, a=a, b=b)["difference"]).tolist() == [[4, 5]]
    result = by_triton(
        pair, True, [triton.InferRequestedOutput("sum", binary_data=False)], b=b, a=a
    )
    assert result.get_response() == {
        "model_name": "m",
        "id": "id-7",
        "outputs": [{"name": "sum", "datatype": "INT64", "shape": [1, 2], "data": [6, 9]}],
    }


@given(st.data())
def test_any_tensor_comes_back_exactly_in_every_dialect(models, data):
    kind = data.draw(st.sampled_from(TYPES))
    elements = arrays.from_dtype(np.dtype(kind), allow_nan=False, allow_infinity=False)
    sent = data.draw(arrays.arrays(kind, (data.draw(st.integers(1, 3)), 2), elements=elements))
    model, as_json = models[kind], json_format.MessageToDict(make_tensor_proto(sent))
    response = json_format.Parse(ask(model, as_json).body, PredictResponse())
    answers = [
        parsed(ask(model, {"instances": sent.tolist()}))["predictions"],
        np.load(io.BytesIO(ask(model, npy(np.asfortranarray(sent))).body)),
        np.load(io.BytesIO(ask(model, npy(sent.astype(sent.dtype.newbyteorder(">")))).body)),
        by_triton(model, True, x=sent).as_numpy("y"),
        by_triton(model, False, [triton.InferRequestedOutput("y", False)], x=sent).as_numpy("y"),
        make_ndarray(by_protobuf(model, x=sent)["y"]),
        make_ndarray(response.outputs["y"]),
    ]
    if kind != "bool":
        text = "\n".join(",".join(map(repr, row)) for row in sent.tolist()).encode()
        answers.append(np.loadtxt(io.BytesIO(ask(model, text).body), kind, delimiter=",", ndmin=2))
    for got in answers:
        assert np.array_equal(got, sent)


def test_text_stays_text(models):
    words, model = [["grün", 'a,"b"']], models["object"]
    assert parsed(ask(model, {"instances": words})) == {"predictions": words}
    assert ask(model, text := 'grün,"a,""b"""\n'.encode(), content_type="text/csv").body == text
    got = by_triton(model, True, x=np.array(words, object)).as_numpy("y")
    assert [[item.decode() for item in got[0]]] == words


def tensor(**changes):
    return {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]} | changes
        ]
    }


def proto(*sides, **fields):
    return {
        "dtype": "DT_FLOAT",
        "tensorShape": {"dim": [{"size": side} for side in sides]},
        **fields,
    }


@pytest.mark.parametrize(
    ("name", "body", "status", "hint"),
    [
        (
            "linear",
            {"instances": [[1, 2, 3]]},
            400,
            "expected 'x' as float32 [?, 4], but got 'x' as int64 [1, 3]",
        ),
        ("linear", npy(np.ones((2, 2, 2), "f")), 400, "[?, 4], but got 'x' as float32 [2, 2, 2]"),
        ("linear", b"1,2\n3,4", 400, "[?, 4], but got 'x' as int64 [2, 2]"),
        ("linear", tensor(shape=[2, 2]), 400, "[?, 4], but got 'x' as float32 [2, 2]"),
        ("linear", proto(1, 2, floatVal=[1, 2]), 400, "[?, 4], but got 'x' as float32 [1, 2]"),
        ("linear", tensor(shape=[2, 4]), 400, "takes 8 values, but 4 came"),
        ("linear", tensor(data=[[1, 2], [3, 4]]), 400, "nested as [2, 2]"),
        ("linear", tensor(datatype="BF16"), 400, "Choose from FP32"),
        ("linear", tensor(shape=[2**20, 2**20]), 413, "values"),
        ("linear", proto(2**23, 4, floatVal=[1]), 400, "but 1 came"),
        ("linear", proto(1, 4, tensorContent="AAAA"), 400, "takes 16 bytes, but 3 came"),
        ("linear", {"instances": [[1, 2, 3, 4], [1]]}, 400, "ragged"),
        ("linear", {"instances": [[1, 2, 3, None]]}, 400, "int and null"),
        ("linear", {"instances": [["1", "2", "3", "4"]]}, 400, "but got 'x' as bytes [1, 4]"),
        ("linear", {"instances": [[1e300, 2, 3, 4]]}, 400, "cannot hold"),
        ("linear", {"instances": []}, 400, "one or more"),
        ("linear", {"instances": ROWS, "signature_name": "other"}, 400, "Only the signature"),
        ("linear", b'{"instances": ' + b"[" * 9 + b"1" + b"]" * 9 + b"}", 400, "over 8 deep"),
        ("linear", b"[" * 100_000, 400, "nested too deeply"),
        ("linear", b"[" + b"1," * (2**23 + 1) + b"1]", 413, "8,388,608 values"),
        ("linear", npy(np.array([{}], object)), 415, "objects"),
        ("linear", npy(ROWS)[:-1], 400, "cut short"),
        ("linear", PNG, 400, "[?, 4], but the body is a PNG image"),
        ("linear", b"", 400, "[?, 4], but the body is empty"),
        ("uint8", {"instances": [[1, 256]]}, 400, "values from 1 to 256"),
        ("uint8", {"instances": [[-1, 2]]}, 400, "values from -1 to 2"),
        ("uint8", {"instances": [[0.5, 2]]}, 400, "Send uint8"),
        ("one", npy(np.ones((5000, 4))), 400, "4,096 at most"),
        ("pair", {"inputs": {"a": [[1, 2]]}}, 400, "'b' as int64 [?, 2], but got 'a'"),
        (
            "pair",
            {"inputs": {"a": [[1, 2]] * 2, "b": [[1, 2]] * 3}},
            400,
            "failed on 'a' as int64 [2, 2]",
        ),
        ("pictures", {"instances": [[1, 2, 3]]}, 400, "[N, H, W, 3]"),
        ("pictures", {"instances": [[[[0.5, 2.0, 0]]]]}, 400, "pixels in 0..1"),
        ("pictures", {"instances": [B64] * 65}, 400, "1 to 64"),
        ("pictures", {"instances": ["https://example.invalid/a.png"]}, 400, "never opens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_payload_shows_what_was_expected_and_what_came(models, name, body, status, hint):
    assert hint in parsed(ask(models[name], body), status)["message"]


def test_compressed_bodies_and_the_reply_limit(models):
    model, packed = models["linear"], gzip.compress(json.dumps(ROWS).encode())
    assert parsed(ask(model, packed, content_encoding="gzip")) == {"predictions": DUE}
    assert ask(model, packed[:-9], content_encoding="gzip").status == 400
    assert ask(model, gzip.compress(bytes(101 * 2**20), 1), content_encoding="gzip").status == 413
    assert "limit of 10" in parsed(ask(model, ROWS, limit=10), 413)["message"]


def test_a_generator_gives_files_for_files(models):
    model = models["pictures"]
    due = ask(model, PNG).body
    answers = [
        *parsed(ask(model, {"instances": [B64, B64]}))["predictions"],
        *parsed(ask(model, {"instances": [{"key": "7", "image": B64["b64"]}]}))["predictions"],
        parsed(ask(model, {"inputs": {"image_bytes": B64}}))["outputs"],
        json.loads(ask(model, B64, content_type="application/jsonlines").body),
        {
            "b64": parsed(ask(model, tensor(datatype="BYTES", shape=[1], data=[B64["b64"]])))[
                "outputs"
            ][0]["data"][0]
        },
    ]
    assert [base64.b64decode(found["b64"]) for found in answers] == [due] * 6
    assert by_triton(model, True, image=np.array([PNG], object)).as_numpy("image_bytes")[0] == due
    assert by_protobuf(model, image=PNG)["image_bytes"].string_val == [due]
    assert ask(model, {"instances": [B64]}, accept="image/png").body == due
    assert ask(model, {"inputs": B64["b64"]}).body == due
    jpeg = parsed(ask(model, {"instances": [B64], "format": "jpeg"}))["predictions"][0]["b64"]
    assert jpeg.startswith("/9j/")


def test_a_generator_gives_pixels_for_pixels(models):
    model, sent = models["pictures"], photo(9, 12)
    due = pixels_of(ask(model, PNG).body)
    assert np.array_equal(parsed(ask(model, {"instances": [sent.tolist()]}))["predictions"], [due])
    floats = np.float32(sent.transpose(2, 0, 1)[None] / 255)
    got = by_triton(model, True, x=floats).as_numpy("image")
    assert np.abs(got[0].transpose(1, 2, 0) * 255 - due).max() <= 0.51


def test_a_classifier_says_what_was_done_to_the_photo(tmp_path):
    classifier = graphs.colour_classifier(tmp_path / "c.onnx")
    model = pixserve.load(classifier, labels=["red", "green", "blue"], range="0..1", max_side=2)
    for body in PNG, {"instances": [B64]}:
        assert "max_side=2" in ask(model, body).headers["X-Pixserve-Resized"]


def test_a_classifier_takes_photos_in_every_wrapping(models):
    model = models["colours"]
    best = parsed(ask(model, PNG))["predictions"]
    assert [entry["label"] for entry in best] == ["red", "green", "blue"]
    for body in ({"image": B64["b64"]}, npy(np.array(PNG))):
        assert parsed(ask(model, body))["predictions"] == best
    rows = parsed(ask(model, {"instances": [B64, B64]}))["predictions"]
    assert rows == [{key: [entry[key] for entry in best] for key in best[0]}] * 2
    scores = np.load(io.BytesIO(ask(model, PNG, accept="application/x-npy").body))
    assert scores[0].tolist() == [entry["score"] for entry in best]
