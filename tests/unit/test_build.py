import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import ImageFilter
from safetensors.torch import save_file

import pixserve
from pixserve.handlers.errors import ModelError
from pixserve.handlers.loading.imports import import_root, local_modules
from tests.support import ROOT, UPSCALER, command, one_weight_model, photo, quickly, write, zoo


def test_a_build_is_reproducible_and_keeps_its_settings(tmp_path):
    for place in ("one", "two"):
        (tmp_path / place).mkdir()
        save_file(torch.load(UPSCALER), tmp_path / place / "up.safetensors")
        os.utime(tmp_path / place / "up.safetensors", (len(place), hash(place) % 10**9))
        pixserve.build(tmp_path / place / "up.safetensors", tmp_path / f"{place}.mar", max_side=28)
    assert (tmp_path / "one.mar").read_bytes() == (tmp_path / "two.mar").read_bytes()
    assert "model-weights/up.pt" in zipfile.ZipFile(tmp_path / "one.mar").namelist()
    assert quickly(tmp_path / "one.mar")(photo()).size == (56, 40)
    assert quickly(tmp_path / "one.mar", max_side=None)(photo()).size == (112, 80)

    (tmp_path / "cut.mar").write_bytes((tmp_path / "one.mar").read_bytes()[:100_000])
    with pytest.raises(ModelError, match="cut off"):
        quickly(tmp_path / "cut.mar")


def test_the_users_tree_travels_whole(tmp_path):
    project = tmp_path / "project"
    write(project / "a/gain.txt", "0.25")
    write(project / "b/gain.txt", "2")
    write(project / "unrelated.py", "SECRET = 1")
    write(
        project / "models/gains.py",
        """
        from pathlib import Path
        a, b = (float((Path(__file__).parents[1] / n / "gain.txt").read_text()) for n in "ab")
        """,
    )
    top = "from models.gains import a\nfrom . import gains"
    weights, code = one_weight_model(project / "models", "return image * a * gains.b", top)
    extras = [project / "a", project / "b/gain.txt"]
    archive = pixserve.build(
        weights, tmp_path / "m.mar", model_file=code, extra_files=extras, range="0..1"
    )
    shutil.rmtree(project)
    assert not any("unrelated" in name for name in zipfile.ZipFile(archive).namelist())
    assert np.abs(np.asarray(quickly(archive)(photo())) - photo() / 2).max() <= 0.5


def test_imports_from_a_folder_above_are_followed(tmp_path):
    net = write(tmp_path / "nets/sr/net.py", "import os\nfrom ..blocks import Block")
    blocks = write(tmp_path / "nets/blocks.py", "from . import deep")
    deep = write(tmp_path / "nets/deep/__init__.py", "")
    assert import_root(net) == tmp_path / "nets"
    assert local_modules(net) == sorted([net, blocks, deep])


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ("raise KeyError('oops')", "net.py line 8: KeyError"),
        ("ctypes.string_at(0)", "crashed while loading in net.py line 8"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_answer_leaves_the_old_archive(tmp_path, body, hint):
    weights, code = one_weight_model(tmp_path, body, "import ctypes")
    out = write(tmp_path / "store/m.mar", "old")
    done = command("build", weights, "--model-file", code, "-o", out)
    assert done.returncode == 1 and hint in done.stderr and "Traceback" not in done.stderr
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"


@pytest.mark.slow
def test_build_says_when_large_images_will_be_tiled(tmp_path):
    _, weights, code = zoo("Attention", tmp_path)
    done = command(
        "build", weights, "--model-file", code, "--set", "range=0..1", "-o", tmp_path / "m.mar"
    )
    assert done.returncode == 0 and "blended tiles" in done.stderr


def test_a_handler_works_without_a_server_too():
    sharp = quickly(handler=ROOT / "examples/sharpen_handler.py")(photo())
    assert sharp.tobytes() == quickly()(photo()).filter(ImageFilter.SHARPEN).tobytes()


def test_two_handlers_in_a_file_must_be_told_apart(tmp_path):
    text = "from pixserve.handlers import ImageHandler as H\nclass A(H): pass\nclass B(H): pass"
    path = write(tmp_path / "h.py", text)
    with pytest.raises(ModelError, match=r"--handler h\.py:B"):
        quickly(handler=path)
    assert type(quickly(handler=f"{path}:A")._handler).__name__ == "A"


def test_a_folder_is_a_model(tmp_path):
    _, code = one_weight_model(tmp_path)
    code.rename(tmp_path / "model.py")
    write(tmp_path / "model-config.yaml", "max_side: 28")
    assert quickly(tmp_path)(photo()).size == (28, 20)
