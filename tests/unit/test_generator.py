import io
import json
import os
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import pixserve
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.errors import InferenceError, OutOfMemory, TooLarge
from pixserve.handlers.images.reading import read_picture
from pixserve.handlers.runtimes.eager import EagerRuntime
from pixserve.handlers.targets.reference.operators import _Conv as Conv
from pixserve.handlers.wire.messages import Request
from tests.support import (
    ROOT,
    answer,
    by_hand,
    decibels,
    load_zoo,
    noise,
    one_weight_model,
    photo,
    pixels_of,
    quickly,
    result_for,
    saved,
    write,
)


@pytest.fixture(scope="module")
def upscaler():
    return quickly()


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return load_zoo("Identity", tmp_path_factory.mktemp("identity"))[1]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """Takes only multiples of 4, from 8 up."""
    path = tmp_path_factory.mktemp("animegan") / "a.pt"
    torch.save(AnimeGANv2().state_dict(), path)
    return quickly(path, align_corners=False)


def ask(pipeline, body, limit=2**30, **headers):
    return answer(pipeline, [Request({"body": body}, headers)], limit)[0]


def test_the_public_surface():
    classes = ["Client", "PixserveError", "Predictor", "Server"]
    functions = ["bench", "build", "check", "compare", "decode", "delete", "deploy", "load"]
    functions += ["run", "serve"]
    assert pixserve.__all__ == classes + functions
    assert all(callable(getattr(pixserve, name)) for name in pixserve.__all__)
    assert f'version="{pixserve.__version__}"' in (ROOT / "setup.py").read_text()


def test_every_kind_of_input_gives_the_same_picture(upscaler, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(saved(photo()))
    inputs = [photo(), path.read_bytes(), path, str(path), Image.open(path)]
    assert len({upscaler(image).tobytes() for image in inputs}) == 1


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(["RGB", "RGBA", "L", "LA", "P", "1"]),
    st.integers(0, 8),
)
def test_any_size_mode_and_orientation(identity, upscaler, strict, height, width, mode, turn):
    rgba = np.dstack([noise(height, width), noise(height, width, 1)[..., 0] // 2 + 1])
    image = Image.fromarray(rgba).convert("RGBA" if "A" in mode else "RGB").convert(mode)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = turn
    image.save(file, "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file)).convert("RGBA" if "A" in mode else "RGB")

    assert np.array_equal(pixels_of(ask(identity, file.getvalue()).body), upright)
    for pipeline, scale in ((upscaler, 2), (strict, 1)):
        result = pipeline(file.getvalue())
        assert (result.size, result.mode) == (
            (scale * upright.width, scale * upright.height),
            upright.mode,
        )


def test_alpha_is_scaled_without_a_dark_fringe(upscaler):
    rgba = np.zeros((40, 40, 4), np.uint8)
    rgba[10:30, 10:30] = (250, 200, 50, 255)
    result = np.asarray(upscaler(rgba)).astype(int)
    assert result[:16, :, 3].max() == 0 and result[24:56, 24:56, 3].min() == 255
    assert np.abs(result[result[..., 3] > 0][:, :3] - (250, 200, 50)).max() <= 6


def test_sixteen_bits_survive(identity):
    import imagecodecs

    deep = np.random.default_rng(0).integers(0, 65536, (9, 7, 4), np.uint16)
    assert np.array_equal(
        imagecodecs.png_decode(ask(identity, imagecodecs.png_encode(deep)).body), deep
    )


def test_max_side_is_reported_and_a_request_cannot_raise_it():
    pipeline = quickly(max_side=28)
    reply = ask(pipeline, saved(photo(40, 56)), **{"x-pixserve-max-side": "999"})
    assert pixels_of(reply.body).shape == (40, 56, 3)
    assert reply.headers["X-Pixserve-Resized"] == "56x40 to 28x20 by max_side=28"
    assert "X-Pixserve-Resized" not in ask(pipeline, saved(photo(20, 28))).headers


def claiming(width, height):
    png = bytearray(saved(photo()))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.parametrize(
    ("size", "hint"),
    [((60_000, 60_000), "max_pixels"), ((8300, 8300), "max_side=7244"), ((1, 9**8), "no side")],
)
def test_limits_are_applied_from_the_header(upscaler, size, hint):
    body = claiming(*size)
    tracemalloc.start()
    reply = ask(upscaler, body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reply.status == 413 and hint in json.loads(reply.body)["message"]
    assert peak < 5_000_000


@pytest.mark.parametrize("runtime", ["torch", "native"])
def test_networks_without_parameters(tmp_path, runtime):
    torch.save({}, tmp_path / "none.pt")
    code = write(tmp_path / "m.py", "import torch\ndouble = lambda: torch.nn.Upsample(None, 2)")
    doubled = quickly(
        tmp_path / "none.pt", model_file=f"{code}:double", runtime=runtime, device="cpu"
    )
    assert np.array_equal(doubled(photo()), photo().repeat(2, 0).repeat(2, 1))
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "same.pt")
    same = quickly(tmp_path / "same.pt", runtime=runtime, device="cpu")
    deep = np.random.default_rng(0).integers(0, 65536, (9, 7, 3), np.uint16)
    assert np.array_equal(result_for(same, deep).rgb, deep)


def test_a_fifty_megapixel_photo_is_within_the_limits(identity):
    picture = read_picture(saved(np.zeros((6144, 8160), np.uint8), "JPEG"), identity.limits)
    assert (picture.width, picture.height) == (8160, 6144)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes that are read")
@pytest.mark.parametrize(
    ("head", "limit"), [(b"GIF89a", "max_bytes"), (b"\0\0\0\x18ftypisom", "max_video_bytes")]
)
def test_convert_refuses_a_large_file_before_it_reads_it(tmp_path, head, limit):
    model, source = quickly(**{limit: 2**20}), tmp_path / "in"
    source.write_bytes(head)
    os.truncate(source, 2**26)
    before = psutil.Process().io_counters().read_chars
    with pytest.raises(TooLarge, match=limit):
        model.convert(source, tmp_path / "out.gif")
    assert psutil.Process().io_counters().read_chars - before < 2**25


def test_byte_limits():
    with pytest.raises(TooLarge, match="max_bytes"):
        quickly(max_bytes=100)(saved(photo()))
    reply = ask(quickly(), saved(photo()), limit=2000)
    assert reply.status == 413 and b"image/jpeg" in reply.body


def test_a_bad_item_fails_alone(upscaler):
    bodies = [saved(photo(20, 30), "JPEG"), b"just some text", saved(photo(7, 5))]
    replies = answer(upscaler, [Request({"body": body}) for body in bodies], 2**30)
    assert [reply.status for reply in replies] == [200, 415, 200]
    assert [pixels_of(replies[i].body).shape for i in (0, 2)] == [(40, 60, 3), (14, 10, 3)]


def test_pictures_of_one_size_run_together(upscaler):
    sizes = [(20, 30), (9, 9), (20, 30), (20, 30)]
    photos = [noise(*size, seed) for seed, size in enumerate(sizes)]
    replies = answer(upscaler, [Request({"body": saved(pixels)}) for pixels in photos], 2**30)
    assert [reply.headers.get("X-Pixserve-Batch") for reply in replies] == ["3", None, "3", "3"]
    for reply, pixels in zip(replies, photos, strict=True):
        assert decibels(reply.body, upscaler(pixels)) > 70


@pytest.mark.parametrize(
    ("body", "statuses"),
    [
        ("return image - image.mean() + 0.5", [200, 200]),
        ("return image.reshape(1, 3, *image.shape[2:])", [200, 200]),
        ("return image / image.amax((1, 2, 3), keepdim=True)", [200, 500]),
    ],
    ids=["mixes the batch", "takes one image", "one gives NaN"],
)
def test_a_batch_never_changes_anyones_result(tmp_path, body, statuses):
    weights, code = one_weight_model(tmp_path, body)
    pipeline = quickly(weights, model_file=code, range="0..1")
    photos = [photo(), photo() * 0]
    replies = answer(pipeline, [Request({"body": saved(pixels)}) for pixels in photos], 2**30)
    assert [reply.status for reply in replies] == statuses
    assert np.array_equal(pixels_of(replies[0].body), pipeline(photo()))


def test_nan_is_an_error_and_never_a_black_picture(tmp_path):
    weights, code = one_weight_model(tmp_path, "return image / image.amax(1, keepdim=True)")
    pipeline = quickly(weights, model_file=code, range="0..1")
    with pytest.raises(InferenceError, match="NaN"):
        pipeline(np.zeros((8, 8, 3), np.uint8))


def test_fp16_overflow_is_retried_in_fp32(tmp_path):
    weights, code = one_weight_model(tmp_path, "return image * 1e5 / 1e5")
    pipeline = quickly(weights, model_file=code, range="0..1")
    executable = pipeline.choice.executable
    executable.target = executable.runtime = EagerRuntime(pipeline.network, "fp16", None)
    dim, bright = (result_for(pipeline, p) for p in (photo() // 4, photo()))
    assert ["fp16" in result.notes["Runtime"] for result in (dim, bright)] == [True, False]
    assert np.array_equal(bright.rgb, photo())


def test_out_of_memory_is_retried_in_smaller_bands(tmp_path, monkeypatch):
    """The faked hardware has room for `room` rows of a convolution."""
    module, pipeline = load_zoo("Style", tmp_path)
    compute, room = Conv.compute, 12

    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def little_room(self, top, bottom, band):
        return (compute if bottom - top <= room else no_room)(self, top, bottom, band)

    monkeypatch.setattr(EagerRuntime, "forward", no_room)
    monkeypatch.setattr(Conv, "compute", little_room)
    result = result_for(pipeline, photo(400, 400))
    assert result.notes["Fit"] == "bands"
    assert decibels(result.rgb, by_hand(module, photo(400, 400))) > 55
    room = 0
    with pytest.raises(OutOfMemory, match="max_side"):
        pipeline(photo(400, 400))


def test_a_small_file_of_many_pixels_is_counted_by_its_pixels():
    flat = saved(np.full((3040, 6080, 3), 90, np.uint8), "JPEG")
    assert len(flat) < 2**20
    reply = ask(quickly(max_pixels=6080 * 3040 - 1), flat)
    assert reply.status == 413 and "6080x3040" in json.loads(reply.body)["message"]
    assert pixels_of(ask(quickly(max_side=64), flat).body).shape == (64, 128, 3)
