"""Results are encoded on the GPU that has made them. Without one, a fake stands in."""

import base64
import io
import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from pixserve.handlers.core.options import Options
from pixserve.handlers.devices.gpu import Interpreter
from pixserve.handlers.images.encode import encode, gpu_png, on_gpu
from pixserve.handlers.models.files import file_work
from pixserve.handlers.scheduling.scheduler import Scheduler
from pixserve.handlers.wire.messages import Request, file_content
from tests.core.running import needs_triton
from tests.fake_cuda import FakeCuda, move_to_gpu
from tests.signatures.networks import blob
from tests.support import answer, decibels, photo, pixels_of, quickly, result_for, saved

pytestmark = needs_triton
ON_A_GPU = torch.cuda.is_available()
PHOTO = saved(photo(32, 40))


@pytest.fixture(scope="module")
def writers():
    return {}


@pytest.fixture
def model(monkeypatch, writers):
    monkeypatch.setattr(on_gpu, "_made", writers)
    if ON_A_GPU:
        yield quickly(device="cuda")
        return

    def load(self, function, usual=Interpreter.load):
        launch = usual(self, function)

        def on_the_fake(blocks, arguments):
            assert all(each.is_cuda for each in arguments if torch.is_tensor(each))
            with torch._C.DisableTorchFunction():
                launch(blocks, arguments)

        return on_the_fake

    def encode_jpeg(planes, quality):
        assert planes.is_cuda and planes.is_contiguous() and planes.dtype == torch.uint8
        pixels = planes.permute(1, 2, 0).cpu().numpy()
        file = saved(pixels, "JPEG", quality=quality, subsampling=0)
        return torch.frombuffer(bytearray(file), dtype=torch.uint8).to(planes.device)

    monkeypatch.setattr(Interpreter, "load", load)
    monkeypatch.setitem(sys.modules, "torchvision.io", SimpleNamespace(encode_jpeg=encode_jpeg))
    move_to_gpu(made := quickly())
    with FakeCuda():
        yield made


@pytest.fixture
def begun(monkeypatch):
    """The name of the type that each result has left the model as."""
    names, usual = [], on_gpu.begin

    def begin(*given):
        names.append(type(result := usual(*given)).__name__)
        return result

    monkeypatch.setattr(on_gpu, "begin", begin)
    return names


def reply_to(model, body, headers=None, **options):
    (reply,) = answer(model, [Request({"body": body, **options}, headers or {})], 2**30)
    assert reply.status == 200, reply.body
    return reply


def test_replies_and_files_of_run_are_begun_on_the_gpu(model, begun):
    due, reply = result_for(model, PHOTO).rgb, reply_to(model, PHOTO)
    assert "cuda" in reply.headers["X-Pixserve-Runtime"] and reply.usage.output_pixels == 64 * 80
    envelope = json.loads(reply_to(model, PHOTO, format="json").body)
    instances = json.dumps({"instances": [{"b64": base64.b64encode(PHOTO).decode()}]})
    (listed,) = json.loads(reply_to(model, instances.encode()).body)["predictions"]
    result = Scheduler(model).run(file_work(model, PHOTO, {}, Options(), False))
    files = reply.body, *map(base64.b64decode, (envelope["image"], listed["b64"]))
    for file in *files, file_content(result, Options()):
        assert np.array_equal(pixels_of(file), due)
    assert begun == ["Encoding"] * 4
    pixels = json.dumps({"instances": [photo(32, 40).tolist()]}).encode()
    assert np.array_equal(json.loads(reply_to(model, pixels).body)["predictions"], [due])


@pytest.mark.parametrize(
    ("options", "writer"),
    [
        ({}, "Encoding"),
        ({"quality": 98}, "Encoding"),
        ({"quality": 60}, "Picture"),
        ({"metadata": "keep"}, "Picture"),
        ({"output_width": 30}, "Picture"),
    ],
    ids=str,
)
def test_a_jpeg_is_as_the_cpu_would_write_it(model, begun, options, writer):
    pytest.importorskip("torchvision.io")
    body = saved(np.dstack([photo(32, 40), blob(32, 40)]), dpi=(300, 300))
    quality, others = options.get("quality"), {k: options[k] for k in options.keys() - {"quality"}}
    due = encode(result_for(model, body, **others), "jpeg", quality)
    made = reply_to(model, body, format="jpeg", **options).body
    assert begun == [writer] and decibels(made, due) > 40
    ours, cpus = (Image.open(io.BytesIO(file)) for file in (made, due))
    assert [each[1:3] for each in ours.layer] == [each[1:3] for each in cpus.layer]
    assert ours.info.get("dpi") == cpus.info.get("dpi")
    assert np.allclose(ours.quantization[0], cpus.quantization[0], atol=1)


@pytest.mark.parametrize("fault", ["raises", "is wrong", "lacks memory"])
def test_the_cpu_takes_over_from_a_writer_that_fails(model, begun, fault, monkeypatch, caplog):
    monkeypatch.setattr(on_gpu, "_made", {})
    broken = gpu_png.FUNCTIONS[0]._replace(text=gpu_png._TEXT.replace("down <= both", "down > 0"))
    with monkeypatch.context() as patch:
        if fault == "is wrong":
            patch.setattr(gpu_png, "FUNCTIONS", [broken, *gpu_png.FUNCTIONS[1:]])
        else:
            error = "no kernel image" if fault == "raises" else "CUDA out of memory"
            patch.setattr(gpu_png, "gpu_of", Mock(side_effect=RuntimeError(error)))
        replies = [reply_to(model, PHOTO) for _ in range(2)]
    assert all(np.array_equal(pixels_of(r.body), result_for(model, PHOTO).rgb) for r in replies)
    lines = [line for line in caplog.messages if "The CPU will write PNG" in line]
    assert begun == ["Picture"] * 2
    if fault == "lacks memory":  # which may pass
        assert not lines and not on_gpu._made
    else:
        assert len(lines) == 1 and ("no kernel" if fault == "raises" else "differs") in lines[0]
