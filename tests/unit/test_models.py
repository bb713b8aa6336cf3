"""What every kind of `Model` gets from the shared interface."""

import json
import time

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pixserve
from pixserve.handlers.core.model import Call, Control, Kind, Payload
from pixserve.handlers.errors import Cancelled
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.loading import checkpoint
from pixserve.handlers.wire.messages import Request
from tests.formats import graphs
from tests.support import (
    UPSCALER,
    answer,
    decibels,
    noise,
    one_weight_model,
    photo,
    quickly,
    saved,
    write,
)

ECHO = "load_model = lambda path: None\npredict = lambda model, payload: payload"
COLOURS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return {
        "generator": quickly(),
        "classifier": pixserve.load(
            graphs.colour_classifier(folder / "c.onnx"), labels=COLOURS, range="0..1"
        ),
        "tensors": pixserve.load(graphs.linear(folder / "linear.onnx")),
        "script": pixserve.load(UPSCALER, script=write(folder / "echo.py", ECHO)),
    }


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize(
    ("kind", "takes", "gives", "outputs"),
    [
        ("generator", Kind.PICTURE, Kind.PICTURE, ["image"]),
        ("classifier", Kind.PICTURE, Kind.CLASSES, ["y"]),
        ("tensors", Kind.TENSOR, Kind.TENSOR, ["y"]),
        ("script", Kind.PAYLOAD, Kind.PAYLOAD, ["payload"]),
    ],
)
def test_a_call_made_from_the_signature_runs_or_is_cancelled(models, kind, takes, gives, outputs):
    model = models[kind]
    (taken,), (given,) = model.signature.inputs, model.signature.outputs
    assert (taken.kind, given.kind) == (takes, gives)
    values = {
        Kind.PICTURE: Picture(photo()),
        Kind.TENSOR: np.ones((1, 4), np.float32),
        Kind.PAYLOAD: Payload(b"text", {}),
    }
    calls, control = [Call({taken.name: values[takes]}) for _ in range(2)], Control()
    assert {
        call: list(got) for call, got in filter(None, model.run(calls, control))
    } == dict.fromkeys(calls, outputs)
    control.cancelled.set()
    assert [type(got) for _, got in filter(None, model.run(calls, control))] == [Cancelled] * 2


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_large_picture_shows_progress_and_stops_between_bands(how, monkeypatch):
    model, seen = quickly(memory_mb=16), []
    control = Control(on_progress=lambda: seen.append(control.done))
    outputs = model.outcome(Call({"image": Picture(noise(400, 300))}), control)
    assert outputs["image"].notes["Fit"] == "bands"
    assert seen == sorted(seen) and len(set(seen)) > 3 and seen[-1] == 1

    def stop_midway():
        if control.done and how == "cancel":
            control.cancelled.set()
        elif control.done:
            monkeypatch.setattr(time, "monotonic", lambda: control.deadline + 1)

    control = Control(on_progress=stop_midway, deadline=time.monotonic() + 1000)
    error = model.outcome(Call({"image": Picture(noise(400, 300))}), control)
    assert isinstance(error, Cancelled) and 0 < control.done < 1
    assert model(photo()).size == (112, 80)


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=2, max_size=6))
def test_tensor_requests_share_a_batch_and_each_gets_its_own_rows(models, asked):
    arrays = [
        np.full((rows, 4 if fits else 5), n, np.float32) for n, (rows, fits) in enumerate(asked)
    ]
    bodies = [json.dumps({"instances": array.tolist()}).encode() for array in arrays]
    replies = answer(models["tensors"], [Request({"body": body}) for body in bodies], 2**20)
    for request, array, reply in zip(asked, arrays, replies, strict=True):
        if not request[1]:
            assert reply.status == 400
            continue
        assert graphs.parsed(reply) == {"predictions": (array @ graphs.WEIGHTS).tolist()}
        assert int(reply.headers.get("X-Pixserve-Batch", 1)) == asked.count(request)


def test_a_classifiers_photos_share_a_batch(models):
    photos = [np.full((9 + n, 20, 3), np.eye(3)[n] * 255, np.uint8) for n in range(3)]
    replies = answer(models["classifier"], [Request({"body": saved(p)}) for p in photos], 2**20)
    assert [graphs.parsed(reply)["predictions"][0]["label"] for reply in replies] == COLOURS
    assert [reply.headers["X-Pixserve-Batch"] for reply in replies] == ["3"] * 3


def test_a_model_that_mixes_its_rows_never_gets_two_callers_at_once(tmp_path):
    nodes = [("ReduceMean", "x", "mean", {"axes": [0]}), ("Sub", "x mean", "y")]
    spec = ("float32", ["N", 2])
    model = pixserve.load(graphs.graph(tmp_path / "m.onnx", nodes, {"x": spec}, {"y": spec}))
    replies = answer(model, [Request({"body": b"[[1, 2]]"}), Request({"body": b"[[7, 9]]"})], 2**20)
    assert [graphs.parsed(reply) for reply in replies] == [{"predictions": [[0, 0]]}] * 2


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 1), (1, 3), (1, 1)])
def test_a_grey_network_gives_one_picture_from_torchscript_and_from_onnx(tmp_path, inputs, outputs):
    network = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.Upsample(scale_factor=2))
    nn.init.constant_(network[0].weight, 1 / inputs)
    torch.jit.script(network).save(tmp_path / "m.pt")
    free = {"dynamic_axes": {"x": {2: "h", 3: "w"}}, "input_names": ["x"], "dynamo": False}
    torch.onnx.export(network, (torch.rand(1, inputs, 16, 16),), tmp_path / "m.onnx", **free)
    scripted = quickly(tmp_path / "m.pt", range="0..1")(photo())
    exported = pixserve.load(tmp_path / "m.onnx", range="0..1", precision="fp32")
    assert decibels(scripted, exported(photo())) > 60
    weights = [1 / 3] * 3 if inputs == 3 else [0.299, 0.587, 0.114]
    due = (photo() @ weights).repeat(2, 0).repeat(2, 1)
    assert decibels(np.asarray(scripted) @ [0.299, 0.587, 0.114], due) > 45
    assert bool(np.ptp(np.asarray(scripted), axis=2).any()) == (inputs == outputs)


def test_the_fingerprint_follows_what_shapes_a_result_and_nothing_else(tmp_path):
    weights, code = one_weight_model(tmp_path)
    extra = write(tmp_path / "table.txt", "1")

    def fingerprint(**settings):
        options = {"model_file": code, "extra_files": extra, "range": "0..1"} | settings
        return quickly(weights, **options).fingerprint

    seen = [fingerprint()]
    assert fingerprint(threads=1, memory_mb=64, max_queue=3) == seen[0]
    seen.append(fingerprint(max_side=100))
    for path in (extra, code):
        path.write_text(path.read_text() + "\n")
        seen.append(fingerprint())
    torch.save({"gain": torch.ones(1) / 2}, weights)
    assert len({*seen, fingerprint()}) == 5


def test_a_classifier_is_loaded_once(tmp_path, monkeypatch):
    weights, code = one_weight_model(tmp_path, "return image.mean((2, 3))")
    reads = counting(monkeypatch, checkpoint, "read_checkpoint")
    assert pixserve.load(weights, model_file=code).describe()["task"] == "tensors"
    assert len(reads) == 1


def test_an_onnx_file_is_parsed_once(tmp_path, monkeypatch):
    path = graphs.doubler(tmp_path / "m.onnx", "float32", "NCHW")
    parses = counting(monkeypatch, onnx.ModelProto, "FromString")
    (tmp_path / "in.png").write_bytes(saved(photo()))
    assert pixserve.run(path, tmp_path / "in.png", tmp_path / "out.png", range="0..1").written
    assert len(parses) == 1
