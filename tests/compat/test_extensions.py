"""Code that users wrote against the release: handlers, SageMaker's hooks and entry points."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import ts
from ts.context import Context, RequestProcessor
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl

import pixserve
from pixserve.handlers import ImageHandler
from pixserve.handlers.errors import BadRequest
from pixserve.handlers.sagemaker import hooks
from tests.compat.released import PLAIN, PROBE, V1
from tests.support import decibels, noise, photo, pixels_of, saved, write

PACKAGE = """
    import torch

    from pixserve.handlers.architectures import Architecture, Traits
    from pixserve.handlers.runtimes.interface import Runtime


    class MyNet(torch.nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.gate = torch.nn.Parameter(torch.zeros(channels, 1, 1))

        def forward(self, image):
            return image * self.gate


    TRAITS = Traits("0..1", scale=2, multiple=1, min_side=1, fixed_size=None)
    MYNET = Architecture(
        "MyNet",
        matches=lambda weights: "gate" in weights,
        build=lambda weights, settings: (MyNet(len(weights["gate"])), TRAITS),
        reads=["align_corners"],
        finish=lambda net, traits: torch.nn.Sequential(net, torch.nn.Upsample(None, traits.scale)),
    )


    class Plain(Runtime):
        name = "plain"

        def __call__(self, images):
            print("plain", *images.shape[1:], images.dtype)
            return self.network.module(images)
"""
ENTRY_POINTS = """
    [pixserve.architectures]
    mynet = mynet:MYNET

    [pixserve.runtimes]
    plain = mynet:Plain
"""
USE_THE_PACKAGE = """
    import pixserve

    model = pixserve.load("mynet.pt", runtime="plain", precision="fp32")
    model("photo.png").save("out.png")
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(V1 / "upscaler.mar") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def context(unpacked, tmp_path):
    """What TorchServe gives the handler of an archive that torch-model-archiver made."""
    shutil.copy(unpacked / "model-weights/upscale-x2.pt", tmp_path)
    manifest = {"model": {"modelName": "m", "serializedFile": "upscale-x2.pt"}}
    metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs/metrics.yaml"))
    metrics.initialize_cache()
    metrics.model_name = "m"
    config = {"pixserve": PLAIN}
    return Context("m", str(tmp_path), manifest, 1, None, "0.12.0", True, metrics, config)


def handle(handler, context, bodies, headers=None):
    context.request_ids = {index: f"request-{index}" for index in range(len(bodies))}
    context.request_processor = [RequestProcessor(dict(headers or {})) for _ in bodies]
    context.metrics.request_ids = context.request_ids
    return handler.handle([{"body": bytearray(body)} for body in bodies], context)


def test_image_handler_is_a_base_handler_that_answers_a_batch(context):
    from ts.torch_handler.base_handler import BaseHandler

    handler = ImageHandler()
    assert isinstance(handler, BaseHandler)
    handler.initialize(context)
    assert (handler.context, handler.manifest) == (context, context.manifest)
    good, bad = handle(handler, context, [(V1 / "photo.png").read_bytes(), b"no picture"])
    assert decibels(bytes(good), V1 / "s3-result.png") > 50
    assert [context.get_response_status(index)[0] for index in (0, 1)] == [200, 415]
    assert context.get_response_content_type(0) == "image/png"
    assert json.loads(bad)["type"] == "UnsupportedMedia"


def test_a_subclasss_handle_is_used_and_a_hook_runs_once_for_each_picture(context):
    calls = []

    class Noting(ImageHandler):
        def handle(self, data, context):
            return super().handle(data[::-1], context)

        def postprocess(self, picture):
            calls.append((picture.rgb.dtype, picture.alpha))
            return picture.rgb[:5]

    handler = Noting()
    handler.initialize(context)
    calls.clear()
    replies = handle(handler, context, [saved(photo(8, 8)), saved(photo(8, 12))])
    assert [pixels_of(bytes(reply)).shape for reply in replies] == [(5, 24, 3), (5, 16, 3)]
    assert calls == [(np.uint8, None)] * 2


@pytest.mark.parametrize(("kind", "status"), [("serverless", 413), ("async", 200)])
def test_pixserve_endpoint_sets_the_largest_reply(context, monkeypatch, kind, status):
    class FiveMegabytes(ImageHandler):
        def postprocess(self, picture):
            return noise(1300, 1300) if picture.rgb.shape[1] == 26 else picture

    monkeypatch.setenv("PIXSERVE_ENDPOINT", kind)
    handler = FiveMegabytes()
    handler.initialize(context)
    handle(handler, context, [saved(photo(13, 13))])
    assert context.get_response_status(0)[0] == status


def test_a_handler_runs_without_a_server(tmp_path):
    model = pixserve.load(handler=f"{write(tmp_path / 'probe.py', PROBE)}:Probe", **PLAIN)
    assert decibels(model(V1 / "photo.png"), V1 / "s3-result.png") > 50
    with pytest.raises(BadRequest, match="Not that width"):
        model(photo(13, 13))


def test_a_hook_has_its_requests_inputs_and_may_return_each_form(tmp_path):
    code = """
        from pixserve.handlers import ImageHandler, Picture

        class Forms(ImageHandler):
            def postprocess(self, picture):
                if picture.alpha is None:  # the warm-up
                    return picture
                forms = {
                    "picture": Picture(picture.rgb[:, :3], picture.alpha[:, :3]),
                    "pil": picture.to_pil().crop((0, 0, 4, 16)),
                    "array": picture.rgb[:, :5],
                }
                return forms[self.request_parameters["form"]]
    """
    inputs = {"form": {"kind": "text", "default": "array"}}
    model = pixserve.load(handler=write(tmp_path / "forms.py", code), inputs=inputs, **PLAIN)
    clear = np.dstack([photo(8, 8), np.full((8, 8), 77, np.uint8)])
    made = [pixels_of(model(clear, form=form)) for form in ("picture", "pil", "array")]
    assert [each.shape for each in made] == [(16, 3, 4), (16, 4, 4), (16, 5, 3)]
    assert (made[0][..., 3] == 77).all() and np.array_equal(made[0], made[1][:, :3])


def test_sagemakers_hooks_serve_a_released_archive(unpacked):
    model = hooks.model_fn(str(unpacked))
    picture = hooks.input_fn(bytearray((V1 / "photo.png").read_bytes()), "image/png")
    result = hooks.predict_fn(picture, model)
    # These hooks stand in for the archive's handler, so nothing mirrors the picture.
    expected = np.fliplr(pixels_of(V1 / "upscaler.png"))
    for image in (result, result.to_pil()):
        body, content_type = hooks.output_fn(image, "image/png")
        assert content_type == "image/png" and decibels(body, expected) > 50


def test_a_package_registers_an_architecture_and_a_runtime(tmp_path, monkeypatch):
    site = tmp_path / "site"
    write(site / "mynet.py", PACKAGE)
    write(site / "mynet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mynet\nVersion: 1\n")
    write(site / "mynet-1.dist-info/RECORD", "mynet.py,,\n")
    write(site / "mynet-1.dist-info/entry_points.txt", ENTRY_POINTS)
    torch.save({"gate": torch.ones(3, 1, 1)}, tmp_path / "mynet.pt")
    (tmp_path / "photo.png").write_bytes(saved(photo()))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    # Another process, since entry points may be read once.
    program = [sys.executable, write(tmp_path / "use.py", USE_THE_PACKAGE)]
    said = subprocess.check_output(program, cwd=tmp_path, text=True)
    assert said.splitlines()[-1] == "plain 3 40 56 torch.float32"
    assert np.array_equal(pixels_of(tmp_path / "out.png"), photo().repeat(2, 0).repeat(2, 1))
