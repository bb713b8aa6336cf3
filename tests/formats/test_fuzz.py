"""A seeded, bounded fuzz run of the body parsers. PIXSERVE_FUZZ_RUNS makes it longer."""

import io
import json
import os
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ovmsclient.tfs_compat.grpc.requests import make_predict_request

import pixserve
from tests.formats import graphs
from tests.formats.graphs import ask, npy
from tests.formats.test_dialects import B64, proto, tensor
from tests.support import quickly

RUNS = int(os.environ.get("PIXSERVE_FUZZ_RUNS", 6000))
ROW = np.float32([[1, 2, 3, 4]])
HEAD = json.dumps(tensor(parameters={"binary_data_size": 16})).encode()
TEXTS = json.dumps(
    tensor(datatype="BYTES", shape=[1, 2], parameters={"binary_data_size": 11})
).encode()
SEEDS = [
    *(
        (json.dumps(body).encode(), {})
        for body in ({"instances": [{"x": [1, 2.5, 3, 4]}]}, {"inputs": ROW.tolist()})
    ),
    *(
        (json.dumps(body).encode(), {})
        for body in (tensor(), proto(1, 4, floatVal=[1, 2, 3, 4]), {"instances": [B64]})
    ),
    (json.dumps({"inputs": {"x": proto(1, 4, tensorContent="A" * 22 + "==")}}).encode(), {}),
    (HEAD + ROW.tobytes(), {"inference_header_content_length": str(len(HEAD))}),
    (TEXTS + b"\1\0\0\0a\2\0\0\0bc", {"inference_header_content_length": str(len(TEXTS))}),
    (make_predict_request({"x": ROW}, "m").raw_request.SerializeToString(), {}),
    (npy(ROW), {}),
    (b'1,2,"3",4\r\n5,6,7,8e1\r\n', {"content_type": "text/csv"}),
    (b"[1,2,3,4]\n[5,6,7,8]\n", {"content_type": "application/jsonlines"}),
]
PIECES = [
    *(bytes([byte]) for byte in b'[]{},:"\\\n\0-.e09\xff\x80'),
    b"null",
    b"NaN",
    b"9" * 30,
    b"[]",
    b"\\ud800",
]
KEYS = (
    "instances inputs outputs name shape datatype data parameters b64 x dtype tensorShape dim size"
)
KEYS += " floatVal stringVal binary_data_size id signature_name outputFilter format"
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 5)
    | st.integers()
    | st.floats()
    | st.sampled_from(["x", "FP32", "BYTES", "DT_FLOAT", "", B64["b64"]]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = [graphs.linear(folder / "l.onnx"), graphs.echo(folder / "e.onnx", "object")]
    classifier = pixserve.load(
        graphs.colour_classifier(folder / "c.onnx"), labels=[*"rgb"], range="0..1"
    )
    return [*map(pixserve.load, files), classifier, quickly()]


def mutated(body, rng):
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(body) + 1), rng.choice([0, 1, 1, 1, 2, 8, 10**6])
        start = rng.randrange(len(body) + 1)
        piece = rng.choice([b"", rng.randbytes(1), rng.choice(PIECES), body[start : start + 12]])
        body = body[:at] + piece + body[at + length :]
    return body


def assert_clear(reply, body):
    assert reply.status == 200 or 400 <= reply.status < 500, (body, reply.body)
    if reply.status != 200:
        message = json.loads(reply.body)["message"]
        assert "\n" not in message and len(message) < 1000 and message.endswith("."), (
            body,
            message,
        )


def test_damaged_bodies_give_right_answers_or_clear_4xx(models):
    rng, checked = random.Random(0), 0
    for _ in range(RUNS):
        seed, headers = rng.choice(SEEDS)
        body, model = mutated(seed, rng), rng.choice([models[0], *models])
        reply = ask(model, body, **headers)
        assert_clear(reply, body)
        if (
            reply.status == 200
            and model is models[0]
            and (rows := read_independently(body, headers)) is not None
        ):
            got = json.loads(ask(model, body, accept="application/json", **headers).body)
            with np.errstate(all="ignore"):
                due = np.float32(rows).reshape(-1, 4) @ graphs.WEIGHTS
            np.testing.assert_allclose(
                got.get("predictions") or got["outputs"], due, 1e-4, 1e-3, err_msg=repr(body)
            )
            checked += 1
    assert checked > RUNS // 1000


def read_independently(body, headers):
    if headers.get("content_type") == "text/csv" and b"[" not in body:
        return [float(cell) for cell in body.translate(bytes.maketrans(b",;", b"  "), b'"').split()]
    if body.startswith(b'{"inputs": [['):
        return json.loads(body)["inputs"]
    if body.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(body))
    return None


@settings(max_examples=RUNS // 15)
@given(st.data())
def test_any_value_in_any_place_of_an_envelope(models, data):
    body = data.draw(
        st.sampled_from([tensor(), proto(1, 4, floatVal=[1]), {"instances": [{"x": [1]}]}, {}])
    )
    body = place = json.loads(json.dumps(body))
    while data.draw(st.booleans()) and (
        inner := [
            v
            for v in (place.values() if isinstance(place, dict) else place)
            if isinstance(v, dict | list)
        ]
    ):
        place = data.draw(st.sampled_from(inner))
    place[data.draw(st.sampled_from(KEYS.split())) if isinstance(place, dict) else 0] = data.draw(
        VALUES
    )
    for model in models:
        assert_clear(ask(model, body), body)
