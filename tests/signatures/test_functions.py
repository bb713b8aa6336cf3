"""A Python function as a chain's step, and a script that asks for the decoded picture."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import pixserve
from pixserve.archiver.unpacking import unpack
from pixserve.handlers import Picture
from pixserve.handlers.errors import BadRequest, ModelError, SettingsError
from pixserve.handlers.images.encode import encode
from tests.clips.media import panning, shown
from tests.signatures.networks import PHOTOS, PLAIN, YUNET, ask
from tests.signatures.test_chains import KNOBS, chain
from tests.signatures.test_finishing import animation
from tests.signatures.test_options import from_a_camera
from tests.support import photo, pixels_of, result_for, saved, write
from tests.viewer import DATA, needs_data

PHOTO = photo()
PNG = saved(PHOTO)
STEPS = """
    from typing import Literal

    import numpy as np
    from PIL import Image

    from pixserve.handlers import Picture
    from pixserve.handlers.errors import BadRequest

    def invert(picture):
        np.invert(picture.rgb, out=picture.rgb)
        return picture.noting({"Bits": str(8 * picture.rgb.itemsize)})

    def turn(image: Image.Image, angle=90, way: Literal["left", "right"] = "left", *, note="none"):
        turned = image.rotate(angle if way == "left" else -angle, expand=True)
        return Picture(np.array(turned), notes={"Note": note})

    def beside(picture, other: Picture):
        return np.hstack([picture.rgb, other.rgb])

    def paint(picture, means: np.ndarray):
        return np.full_like(picture.rgb, np.rint(255 * means[0]))

    def fail(picture, how: int = 0):
        if how == 1:
            raise BadRequest("Too dark.")
        return [picture, None, None][how] if how < 3 else 1 / 0

    def vague(picture, thing):
        return picture

    def blind():
        pass
"""


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "steps.py", STEPS).parent


def test_it_gets_its_own_copy_at_the_photos_depth(folder):
    steps = "function: steps.py:invert", "function: steps.py:beside, from: {other: request.image}"
    model = chain(folder, f"{KNOBS}, params: {{level: 1}}", *steps)
    for dtype, bits in (np.uint8, "8"), (np.uint16, "16"):
        given = Picture(PHOTO).with_depth(np.dtype(dtype))
        made = result_for(model, given)
        assert np.array_equal(made.rgb, np.hstack([~given.rgb, given.rgb]))
        assert made.notes["Bits"] == bits
    alone = chain(folder, steps[0])
    assert np.array_equal(alone(PHOTO, strength=0), photo())


def test_its_arguments_are_inputs_but_text_only_where_the_file_allows(folder):
    model = chain(folder, "function: steps.py:turn, params: {note: ours}")
    assert np.array_equal(model(PHOTO), np.rot90(PHOTO))
    reply = ask(model, PNG, pixserve_query="way=right&angle=90&note=theirs&output_width=20")
    assert pixels_of(reply.body).shape == (28, 20, 3)
    assert (reply.headers["X-Pixserve-Note"], reply.headers["X-Pixserve-Ignored"]) == (
        "ours",
        "note",
    )
    assert np.array_equal(model(PHOTO, way="right"), np.rot90(PHOTO, -1))
    assert "one of left, right" in str(ask(model, PNG, pixserve_query="way=up").error)
    for allowing in "from: {note: request.note}", "inputs: {note: ours}":
        model = chain(folder, f"function: steps.py:turn, {allowing}")
        assert result_for(model, PHOTO, note="theirs").notes["Note"] == "theirs"


def test_it_makes_a_picture_from_a_network_that_fits_no_task(folder):
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    names = {"input_names": ["x"], "output_names": ["means"], "dynamo": False}
    torch.onnx.export(module, (torch.rand(1, 3, 40, 56),), folder / "means.onnx", **names)
    network = "model: means.onnx, task: tensors, range: 0..1, from: {image: request.image}"
    made = chain(folder, network, "function: steps.py:paint")(PHOTO)
    assert made.size == (56, 40) and np.allclose(made, PHOTO.mean((0, 1)), atol=0.51)
    with pytest.raises(ModelError, match=r"function: FILE\.py:NAME"):
        chain(folder, network)


def test_the_error_about_a_network_that_fits_no_task_points_to_both(tmp_path):
    module = torch.nn.Conv2d(3, 7, 3, 5)
    torch.jit.script(module).save(tmp_path / "odd.pt")
    with pytest.raises(ModelError, match=r"function: FILE\.py:NAME.*pixserve\.decode"):
        pixserve.load(tmp_path / "odd.pt", task="pictures")


@pytest.mark.parametrize(
    ("how", "status", "said"),
    [(1, 400, "Too dark."), (2, 500, "steps.py:fail returned None"), (3, 500, "steps.py line 27")],
)
def test_its_fault_fails_one_request(folder, how, status, said):
    model = chain(folder, "function: steps.py:fail")
    reply = ask(model, PNG, pixserve_query=f"how={how}")
    assert reply.status == status and said in str(reply.error)
    assert ask(model, PNG).status == 200


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("function: steps.py", "FILE.py:NAME"),
        ("function: nothing.py:invert", "no file 'nothing.py'"),
        ("function: steps.py:invrt", "Did you mean invert?"),
        ("function: steps.py:vague", "needs the argument thing"),
        ("function: steps.py:blind", "takes no picture"),
        ("function: steps.py:turn, params: {angel: 3}", "Did you mean angle?"),
        ("function: steps.py:turn, inputs: {angel: 3}", "Did you mean angle?"),
        ("function: steps.py:invert, model: upscale-x2", "a step of its own"),
        ("function: [1]", "names no model"),
        ("model: steps.py:invert", "Write `function:"),
    ],
)
def test_a_mistake_stops_the_start(folder, step, said):
    with pytest.raises((ModelError, SettingsError)) as error:
        chain(folder, step)
    assert said in str(error.value)


def test_it_runs_on_clips_and_again_after_an_edit(folder):
    model, frames = chain(folder, "function: steps.py:invert"), panning(3)
    (folder / "in").mkdir()
    (source := folder / "in/a.png").write_bytes(animation(frames, "PNG"))
    model.convert(source, folder / "out.png")
    assert np.array_equal(np.stack(shown(folder / "out.png").pixels)[..., :3], ~np.stack(frames))
    before = model.fingerprint
    write(folder / "steps.py", "def invert(picture):\n    return picture")
    edited = chain(folder, "function: steps.py:invert")
    assert edited.fingerprint != before and np.array_equal(edited(PHOTO), PHOTO)


@needs_data
def test_it_can_take_each_face(folder):
    model = chain(folder, "function: steps.py:invert, region: faces", face_detector=YUNET)
    given = pixels_of(PHOTOS / "astronaut.png")
    changed = (pixels_of(model(given)) != given).any(2)
    assert changed[110, 225] and not changed[300:].any()


@pytest.mark.slow
def test_an_archive_carries_it_to_where_pixserve_is_absent(folder):
    code = """
        from pathlib import Path
        import helper
        from pixserve.handlers import Picture

        def shade(picture: Picture):
            return helper.halved(picture.rgb) + int(Path(__file__).with_name("n.txt").read_text())
    """
    write(folder / "own/shade.py", code)
    write(folder / "own/helper.py", "def halved(rgb):\n    return rgb // 2")
    write(folder / "own/n.txt", "7")
    text = "steps:\n  - {function: own/shade.py:shade, extra_files: own/n.txt}"
    archive = pixserve.build(write(folder / "c.yaml", text), folder / "c.mar", **PLAIN)
    (folder / "own").rename(folder / "gone")
    assert np.array_equal(pixserve.load(archive)(PHOTO), PHOTO // 2 + 7)
    (root := folder / "unpacked").mkdir()
    unpack(archive, root)
    program = (
        "import sys; sys.modules['pixserve'] = None\n"
        "from _pixserve_handlers.sagemaker.hooks import *\n"
        "made = predict_fn(input_fn(sys.stdin.buffer.read(), ''), model_fn('.'))\n"
        "import pixserve; assert pixserve.decode(output_fn(made, '')[0]).width == 56\n"
        "sys.stdout.buffer.write(output_fn(made, '')[0])"
    )
    done = subprocess.run([sys.executable, "-c", program], input=PNG, cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert np.array_equal(pixels_of(done.stdout), PHOTO // 2 + 7)


SCRIPT = """
    import pixserve

    def load_model(path):
        return None

    def predict(model, payload):
        rgb = pixserve.decode(payload).rgb
        return {"shape": rgb.shape, "type": rgb.dtype.name}
"""


def test_a_script_gets_the_upright_picture_or_the_caller_a_4xx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = pixserve.load(tmp_path, script=write(tmp_path / "s.py", SCRIPT), max_pixels=3000)
    turned, upright = from_a_camera("JPEG"), {"shape": [56, 40, 3], "type": "uint8"}
    wrapped = json.dumps({"image": base64.b64encode(turned).decode()}).encode()
    deep = encode(Picture(PHOTO.swapaxes(0, 1).astype(np.uint16)), "png")
    assert all(json.loads(ask(model, body).body) == upright for body in (turned, wrapped, deep))
    gif = animation(panning(2, 8, 8))
    for body, status in (b"%PDF-1.4 ", 415), (PNG[:99], 400), (saved(photo(60)), 413), (gif, 400):
        assert ask(model, body).status == status
    assert ask(model, gif, pixserve_query="frames=first").status == 200
    assert not model.describe()["warnings"]
    with pytest.raises(BadRequest, match="2 frames"):
        pixserve.decode(gif)
    assert pixserve.decode(gif, 4, frames="first").width == 4
    assert pixserve.decode(deep, keep_depth=True).rgb.dtype == np.uint16


@needs_data
def test_a_script_reads_a_heic():
    import pillow_heif

    path = DATA / "images/heic/arrow.heic"
    assert pixserve.decode(path.read_bytes()).to_pil().size == pillow_heif.open_heif(path).size
