"""Architectures of other packages, and archives that serve where those packages are absent."""

import shutil
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

import pixserve
from pixserve.archiver.architecture_code import add_architecture_code
from pixserve.archiver.model import resolve
from pixserve.handlers.errors import ModelError
from tests.servers import plain_torchserve, post
from tests.support import UPSCALER, by_hand, decibels, photo, quickly, saved, write

PLUGIN = """
    import torch
    from tiny_maths import flipped
    from pixserve.handlers.architectures import Architecture, Traits

    class Negative(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.white = torch.nn.Parameter(torch.zeros(1))

        def forward(self, image):
            return flipped(image, self.white)

    NEGATIVE = Architecture(
        "Negative",
        matches=lambda weights: "white" in weights,
        build=lambda weights, settings: (Negative(), Traits("0..1")),
    )
"""
PLAIN = {"runtime": "torch", "precision": "fp32"}
STOCK = "disable_token_authorization=true\ndisable_system_metrics=true"


def wheel(folder, name, files, entries="", requires=()):
    info = f"{name}-1.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
    files = files | {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/licenses/LICENSE": f"{name}'s terms",
        f"{info}/entry_points.txt": f"[pixserve.architectures]\n{entries}",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        for place, text in files.items():
            archive.writestr(place, textwrap.dedent(text))
    return path


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Installed by pip: a plugin, what it requires, and a package with three broken plugins."""
    folder = tmp_path_factory.mktemp("packages")
    wheels = [
        wheel(
            folder,
            "tiny_negative",
            {"tiny_negative/__init__.py": PLUGIN},
            "negative = tiny_negative:NEGATIVE",
            ["torch", "pixserve", "tiny-maths", "tiny-compiled", "pytest; extra == 'test'"],
        ),
        wheel(folder, "tiny_maths", {"tiny_maths.py": "def flipped(x, white): return white - x"}),
        wheel(folder, "tiny_compiled", {"tiny_compiled.abi3.so": ""}),
        wheel(
            folder,
            "a_broken",
            {"a_broken.py": "NOT_ONE = 3", "a_exits.py": "raise SystemExit('no licence key')"},
            "a = a_exits:A\nb = a_broken:NOT_ONE\nc = a_absent:C",
        ),
    ]
    install = ["install", "-q", "--no-index", "--no-deps", "--target", folder / "site", *wheels]
    subprocess.run(
        [sys.executable, "-m", "pip", "--disable-pip-version-check", *install], check=True
    )
    torch.save({"white": torch.ones(1)}, folder / "negative.pt")
    return folder


@pytest.fixture
def installed(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages / "site")
    return packages / "negative.pt"


def carried(model, folder, **options):
    folder.mkdir()
    add_architecture_code(resolve(model, folder, **options), folder)
    return sorted(path.name for path in folder.glob("architecture-code/*"))


def test_a_registered_architecture_is_recognised_beside_broken_ones(installed, caplog):
    assert quickly()(photo()).size == (112, 80) and "broken" not in caplog.text
    model = quickly(installed)
    assert model.describe()["architecture"] == "Negative"
    assert decibels(model(photo()), 255 - photo()) > 90
    assert caplog.text.count("of the package a_broken is broken") == 3


def test_unknown_weights_name_the_plugins_that_could_not_be_asked(installed, tmp_path):
    torch.save({"black": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ModelError, match=r"Negative.*--model-file.*a_broken.*no licence key"):
        quickly(tmp_path / "other.pt")


def test_a_plugin_travels_with_what_it_requires_and_their_licences(installed, tmp_path, caplog):
    assert carried(installed, tmp_path / "out") == [
        *("tiny_maths-1.dist-info", "tiny_maths.py", "tiny_negative", "tiny_negative-1.dist-info")
    ]
    licences = sorted(path.read_text() for path in tmp_path.rglob("licenses/*"))
    assert licences == ["tiny_maths's terms", "tiny_negative's terms"]
    assert "tiny_compiled, which holds compiled code" in caplog.text


def test_an_editable_plugin_travels_too(packages, tmp_path, monkeypatch):
    site = shutil.copytree(packages / "site", tmp_path / "site")
    shutil.move(site / "tiny_negative", tmp_path / "source/tiny_negative")
    write(site / "tiny_negative-1.dist-info/direct_url.json", '{"dir_info": {"editable": true}}')
    monkeypatch.delitem(sys.modules, "tiny_negative", raising=False)
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(tmp_path / "source")
    assert "tiny_negative" in carried(packages / "negative.pt", tmp_path / "out")


def test_other_models_carry_nothing(installed, tmp_path):
    code = write(tmp_path / "code.py", "")
    assert not carried(UPSCALER, tmp_path / "built-in")
    assert not carried(installed, tmp_path / "script", script=code)
    assert not carried(installed, tmp_path / "class", model_file=code)


def test_laying_out_a_built_in_model_does_not_import_torch(tmp_path):
    program = f"""if True:
        import pathlib, sys
        from pixserve.archiver import layout, model
        folder = pathlib.Path({str(tmp_path)!r})
        layout.lay_out(model.resolve("upscale-x2", folder), folder)
        sys.exit("torch" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_code_beside_bare_weights_is_not_run(packages, tmp_path):
    shutil.copytree(packages / "site", tmp_path / "architecture-code")
    weights = shutil.copy(packages / "negative.pt", write(tmp_path / "model-weights/x.pt", ""))
    with pytest.raises(ModelError, match="none of the known"):
        quickly(weights)


def bare_environment(folder):
    """This environment without pixserve and what only an architecture needs. Returns its bin/."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    absent = ("pixserve", "spandrel", "einops", "torchvision", "safetensors")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in absent):
            (site / path.name).symlink_to(path)
    program = "from ts.model_server import start\nstart()"
    write(folder / "bin/torchserve", f"#!{folder}/bin/python\n{program}").chmod(0o755)
    assert subprocess.run([folder / "bin/python", "-Ic", "import pixserve"], stderr=-3).returncode
    return folder / "bin"


@pytest.mark.slow
def test_archives_serve_and_rebuild_where_their_packages_are_absent(packages, tmp_path):
    from tests.architectures.spandrel_zoo import save, spandrels_own

    store, omni = tmp_path / "store", save("OmniSR", tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(packages / "site")
        first = pixserve.build(packages / "negative.pt", tmp_path / "first.tar.gz", **PLAIN)
    pixserve.build(first, store / "negative.mar")
    with zipfile.ZipFile(pixserve.build(omni, store / "omni.mar", name="omni", **PLAIN)) as archive:
        licences = [name for name in archive.namelist() if "/licenses/" in name]
        assert [name.split("/")[1].partition("-")[0] for name in licences] == ["einops", "spandrel"]
        assert all(b"Permission is hereby granted" in archive.read(name) for name in licences)

    with plain_torchserve(store, config=STOCK, bin=bare_environment(tmp_path / "bare")) as server:
        negative, enlarged = (post(server, name, saved(photo())) for name in ("negative", "omni"))
    assert negative.ok and enlarged.ok, negative.text + enlarged.text
    assert decibels(negative.content, 255 - photo()) > 90
    assert decibels(enlarged.content, by_hand(spandrels_own(omni), photo())) > 55
