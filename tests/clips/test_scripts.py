"""Whichever of pixserve's hooks a script borrows, no frame is lost without the caller's leave."""

import base64
import json
import shutil
from itertools import product

import numpy as np
import pytest
import requests

import pixserve
from pixserve.archiver.layout import lay_out
from pixserve.archiver.model import resolve
from pixserve.archiver.packing import pack
from pixserve.handlers.errors import BadRequest
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from tests.clips.test_all_frames import ask, frames_of, in_base64, several
from tests.contract.gates import QUICK
from tests.support import UPSCALER, photo, saved, write
from tests.toolkit import real_toolkit

MIXES = """
    import base64, io, json
    from PIL import Image, ImageSequence

    model_fn = hooks.model_fn

    def file_of(*frames):
        file = io.BytesIO()
        frames[0].save(file, "PNG", save_all=len(frames) > 1, append_images=frames[1:])
        return file.getvalue()

    def pil(image):
        return image if isinstance(image, Image.Image) else image.to_pil()

    def in_place(picture, model):
        result = hooks.predict_fn(picture, model)
        result.rgb[0] = 0
        return result

    INPUTS = {
        "ours": hooks.input_fn,
        "wrapped": lambda body, kind: hooks.input_fn(body, kind).to_pil(),
        "own": lambda body, kind: Image.open(io.BytesIO(body)).convert("RGB"),
        "all": lambda body, kind: ImageSequence.all_frames(Image.open(io.BytesIO(body))),
    }
    PREDICTS = {
        "ours": hooks.predict_fn,
        "own": lambda image, model: pil(image).rotate(180),
        "in-place": in_place,
        "all": lambda images, model: [pil(hooks.predict_fn(each, model)) for each in images],
    }
    OUTPUTS = {
        "ours": hooks.output_fn,
        "file": lambda image, accept: (file_of(pil(image)), "image/png"),
        "base64": lambda image, _: json.dumps([base64.b64encode(file_of(pil(image))).decode()]),
        "numbers": lambda image, accept: json.dumps(pil(image).getpixel((0, 0))),
        "all": lambda images, accept: (file_of(*images), "image/png"),
        "count": lambda images, accept: json.dumps(len(images)),
    }
    MIX = []

    def input_fn(body, kind):
        body = bytes(body)
        MIX[:] = body.partition(b"MIX ")[2].decode().split() or ["ours"] * 3
        return INPUTS[MIX[0]](body, kind)

    def predict_fn(data, model):
        return PREDICTS[MIX[1]](data, model)

    def output_fn(result, accept):
        return OUTPUTS[MIX[2]](result, accept)
"""
IMPORT = "\n    from {}.sagemaker import hooks"
PLAIN = """
    import io, json
    from PIL import Image

    def load_model(path):
        pass

    def predict(model, payload):
        return {}
"""


def check_every_mix(send):
    """`send` takes a body and headers, and gives the status and the reply's body."""

    def answer(mix, file, **headers):
        return send(file + f"MIX {' '.join(mix)}".encode(), headers)

    gif, pages = several("GIF"), several("TIFF")
    outputs = ["ours", "file", "base64", "numbers"]
    for mix in product(["ours", "wrapped", "own"], ["ours", "own", "in-place"], outputs):
        assert answer(mix, saved(photo()))[0] == 200, mix
        for file in (gif, pages):
            status, body = answer(mix, file)
            if mix == ("ours",) * 3:
                assert len(frames_of(base64.b64decode(json.loads(body)["image"]))[1]) == 3
            elif mix != ("own", "own", "numbers"):  # nothing shows how many frames it has seen
                assert status == 400 and b"frames=first" in body, mix
        assert answer(mix, gif, accept="image/png")[0] == 200, mix
        assert answer(mix, gif, **{"x-amzn-sagemaker-custom-attributes": "frames=first"})[0] == 200
    first = answer(["ours"] * 3, gif, accept="image/*", **{"x-pixserve-frames": "first"})[1]
    assert len(frames_of(first)[1]) == 1
    assert len(frames_of(answer(["all"] * 3, gif)[1])[1]) == 3
    assert answer(["all", "all", "count"], gif) == (200, b"3")


def test_every_mix_of_hooks_gives_all_frames_or_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXSERVE_SET", json.dumps(QUICK))
    script = write(tmp_path / "mixes.py", IMPORT.format("pixserve.handlers") + MIXES)
    worker = Worker(pixserve.load(shutil.copy(UPSCALER, tmp_path), script=script))

    def send(body, headers):
        (reply,) = worker.answer([Request({"body": body}, headers)])
        return reply.status, reply.body

    check_every_mix(send)


@pytest.mark.slow
def test_that_holds_where_awss_toolkit_calls_the_hooks_itself(tmp_path):
    lay_out(resolve(UPSCALER, tmp_path, settings=QUICK), folder := tmp_path / "m", True)
    (folder / "MAR-INF/MANIFEST.json").unlink()
    mixes = write(tmp_path / "mixes.py", IMPORT.format("_pixserve_handlers") + MIXES)
    with (folder / "code/inference.py").open("a") as script:
        script.write(mixes.read_text())
    pack(folder, tmp_path / "model.tar.gz")
    with real_toolkit(tmp_path / "model.tar.gz", {"SAGEMAKER_PROGRAM": "inference.py"}) as toolkit:

        def send(body, headers):
            headers = {"Content-Type": "application/x-image"} | headers
            reply = requests.post(f"{toolkit.url}/invocations", body, headers=headers, timeout=120)
            return reply.status_code, reply.content

        check_every_mix(send)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_a_script_of_ones_own_may_not_answer_with_one_frame(tmp_path, kind):
    def loaded(result):
        return pixserve.load(UPSCALER, script=write(tmp_path / "s.py", PLAIN.format(result)))

    file, still = several(kind), loaded("Image.new('RGB', (8, 8))")
    np.save(tmp_path / "a.npy", np.array(file))
    for body in (file, {"photo": in_base64(file)}, (tmp_path / "a.npy").read_bytes()):
        assert "frames=first" in str(ask(still, body).error)
        assert {ask(still, body, query=q).status for q in ("frames=first", "format=jpeg")} == {200}
    with pytest.raises(BadRequest, match="frames=first"):
        still(file)
    assert still(file, frames="first").size == (8, 8)
    assert ask(loaded("payload"), file).body == file
    assert ask(loaded("[len(payload)]"), file).body == b"[%d]" % len(file)
