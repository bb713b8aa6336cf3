"""A SavedModel on a real server without TensorFlow, asked by real clients in every dialect."""

import base64
import importlib.util
import io
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import grpc
import numpy as np
import ovmsclient
import pytest
import requests
import tritonclient.http as triton
from google.protobuf import json_format
from google.protobuf.wrappers_pb2 import BytesValue
from ovmsclient.tfs_compat.base.errors import InvalidInputError
from ovmsclient.tfs_compat.grpc.requests import make_predict_request
from ovmsclient.tfs_compat.grpc.tensors import make_ndarray
from ovmsclient.tfs_compat.protos.tensorflow_serving.apis.predict_pb2 import PredictResponse
from tritonclient.utils import InferenceServerException

import pixserve
from pixserve.handlers.errors import ModelError
from tests.formats import with_tensorflow
from tests.formats.graphs import npy
from tests.sagemaker.test_sdk import SDK_PINS
from tests.servers import metric
from tests.support import ROOT, eventually, saved, write
from tests.toolkit import venv_with

pytestmark = pytest.mark.slow  # it installs TensorFlow and the SageMaker SDK

WRONG = r"float32 \[\?, 28, 28, 1\], but got .*\[1, 27, 28, 1\]"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with_tensorflow.make_models(folder := tmp_path_factory.mktemp("tensorflow"))
    return SimpleNamespace(folder=folder, **np.load(folder / "held-out.npz"))


@pytest.fixture(scope="module")
def server(made):
    write(made.folder / "digits/labels.txt", "\n".join("0123456789"))
    with pixserve.serve(made.folder / "digits", port=0, range="0..1") as running:
        yield running


def assert_as_tensorflow(found, made):
    np.testing.assert_allclose(found, made.probabilities[: len(found)], atol=1e-5)
    assert len(found) >= 3


def test_it_has_learnt_and_tensorflow_is_absent(made):
    assert (made.probabilities.argmax(1) == made.digits).mean() > 0.9
    assert importlib.util.find_spec("tensorflow") is None


@pytest.mark.parametrize(
    "route",
    ["invocations", "predictions/digits", "models/digits/invoke", "v1/models/digits:predict"],
)
def test_every_dialect_gives_tensorflows_answer(server, made, route):
    def post(body, content_type="application/json", **headers):
        body = json.dumps(body) if isinstance(body, dict) else body
        reply = requests.post(
            f"{server.url}/{route}", body, headers={"Content-Type": content_type, **headers}
        )
        assert reply.ok, reply.text
        assert reply.headers["X-Pixserve-Runtime"] == "openvino on cpu"
        return reply

    def unpacked(response):
        return make_ndarray(response.outputs["probabilities"])

    images, binary = made.images[:3], "application/octet-stream"
    request = make_predict_request({"image": images}, "digits").raw_request
    entry = {
        "name": "image",
        "datatype": "FP32",
        "shape": images.shape,
        "data": images.ravel().tolist(),
    }
    lines = "\n".join(map(json.dumps, images.tolist()))
    rows = "\n".join(",".join(map(str, image.ravel())) for image in images)
    for found in [
        post({"instances": images.tolist()}).json()["predictions"],
        post({"inputs": {"image": images.tolist()}}).json()["outputs"],
        list(map(json.loads, post(lines, "application/jsonlines").text.splitlines())),
        np.loadtxt(io.StringIO(post(rows, "text/csv").text), delimiter=","),
        np.load(io.BytesIO(post(npy(images), "application/x-npy").content)),
        unpacked(PredictResponse.FromString(post(request.SerializeToString(), binary).content)),
        *(
            unpacked(json_format.Parse(reply.text, PredictResponse()))
            for reply in [
                post(request.SerializeToString(), binary, Accept="application/json"),
                post(json_format.MessageToJson(request)),
                post(json_format.MessageToJson(request.inputs["image"])),
            ]
        ),
        np.reshape(post({"inputs": [entry]}).json()["outputs"][0]["data"], (3, 10)),
    ]:
        assert_as_tensorflow(found, made)


def test_a_picture_of_a_digit_gets_its_label(server, made):
    file, due = saved(np.uint8(np.rint(made.images[0, ..., 0] * 255))), made.probabilities[0]
    best = pixserve.Client(server.url).classify(file)[0]
    assert (best.label, best.score) == (str(due.argmax()), pytest.approx(due.max(), abs=1e-4))
    body = {"instances": [{"b64": base64.b64encode(file).decode()}]}
    assert (
        requests.post(f"{server.url}/invocations", json=body).json()["predictions"][0]["label"][0]
        == best.label
    )


def test_ovmsclient(server, made):
    client = ovmsclient.make_http_client(f"127.0.0.1:{server.port}")
    assert client.get_model_status("digits", timeout=60)[1]["state"] == "AVAILABLE"
    inputs = client.get_model_metadata("digits", timeout=60)["inputs"]
    assert inputs == {"image": {"dtype": "DT_FLOAT", "shape": [-1, 28, 28, 1]}}
    assert_as_tensorflow(client.predict({"image": made.images}, "digits", timeout=60), made)
    with pytest.raises(InvalidInputError, match=WRONG):
        client.predict({"image": made.images[:1, 1:]}, "digits", timeout=60)


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_tritonclient(server, made, binary, compression):
    def infer(images):
        given = triton.InferInput("image", images.shape, "FP32").set_data_from_numpy(images, binary)
        wanted = [triton.InferRequestedOutput("probabilities", binary)]
        return client.infer(
            "digits", [given], outputs=wanted, request_compression_algorithm=compression
        )

    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_ready() and client.is_model_ready("digits")
        outputs = client.get_model_metadata("digits")["outputs"]
        assert outputs == [{"name": "probabilities", "datatype": "FP32", "shape": [-1, 10]}]
        assert_as_tensorflow(infer(made.images).as_numpy("probabilities"), made)
        with pytest.raises(InferenceServerException, match=WRONG) as raised:
            infer(made.images[:1, 1:])
        assert raised.value.message().startswith("The model expected")


def test_the_sagemaker_sdks_serializers(server, made):
    script, url = ROOT / "tests/formats/sdk_serializers.py", f"{server.url}/invocations"
    done = subprocess.run(
        [venv_with(SDK_PINS), script, url, made.folder / "held-out.npz"],
        env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout.splitlines()[-1])
    assert len(answers) == 6
    for found in answers.values():
        assert_as_tensorflow(found, made)


def test_our_client(server, made):
    assert_as_tensorflow(pixserve.Client(server.url).infer(made.images)["probabilities"], made)


def test_torchserves_grpc_answers_and_keeps_an_errors_status(server, made):
    def field(number, content):
        return bytes([8 * number + 2]) + BytesValue(value=content).SerializeToString()[1:]

    def predict(body):
        # PredictionsRequest is model_name 1 and the map input 3. Its reply is one field of bytes.
        request = field(1, b"digits") + field(3, field(1, b"data") + field(2, body))
        method = channel.unary_unary(
            "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
        )
        return BytesValue.FromString(method(request, timeout=120)).value

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        workers, labels = server.worker_pids("digits"), {"Type": "BadRequest"}
        before = metric(server, "PixserveErrors", **labels) or 0
        for wrong, hint in [
            (npy(made.images[:1, 1:]), WRONG),
            ('{"inputs": {"é": 1, "b": 2}}'.encode(), "by its name"),
        ]:
            with pytest.raises(grpc.RpcError, match=hint) as raised:
                predict(wrong)
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert "milliseconds" not in raised.value.details()
        eventually(lambda: metric(server, "PixserveErrors", **labels) == before + 2, 10)
        assert_as_tensorflow(np.load(io.BytesIO(predict(npy(made.images)))), made)
        assert server.worker_pids("digits") == workers


def test_what_openvino_lacks_is_named_and_tensorflow_runs_it_with_its_assets(made, tmp_path):
    source = shutil.copytree(made.folder / "words", tmp_path / "words")
    with pytest.raises(ModelError, match=r"openvino lacks .*StringUpper.*`pip install tensorflow`"):
        pixserve.load(source)
    built = with_tensorflow.run("-m", "pixserve", "build", source, "-o", tmp_path / "words.mar")
    assert "StringUpper" in built.stderr and "tensorflow is used instead" in built.stderr
    shutil.rmtree(source)
    code = "import pixserve, sys; print(pixserve.load(sys.argv[1]).infer(['coffee', 'mate']))"
    printed = with_tensorflow.run("-c", code, tmp_path / "words.mar").stdout
    assert "[ 1, -1]" in printed and "[b'COFFEE', b'MATE']" in printed
