"""A user's file runs once, since BasicSR's registry refuses a class that comes twice."""

import sys

import numpy as np
import pytest
import torch

import pixserve
from tests.support import photo, write

PLAIN = {"runtime": "torch", "precision": "fp32", "range": "0..1"}
REGISTRY = """
    NAMES = []

    def register(kind):
        assert kind.__name__ not in NAMES, f"{kind.__name__} was already registered"
        NAMES.append(kind.__name__)
        return kind
"""
ARCHITECTURE = """
    import torch
    {imports}

    @register
    class {name}(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1))

        def forward(self, image):
            return 1 - image * self.gain
"""
SCAN = """
    import importlib, pathlib

    for file in pathlib.Path(__file__).parent.glob("*_arch.py"):
        importlib.import_module(f"{__name__}.{file.stem}")
"""


@pytest.fixture(autouse=True)
def installed_registry(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "a/b/site/registries.py", REGISTRY).parent)
    torch.save({"gain": torch.ones(1)}, tmp_path / "net.pt")
    yield
    sys.modules.pop("registries", None)


def architecture(path, imports="from registries import register", name="Net"):
    return write(path, ARCHITECTURE.format(imports=imports, name=name))


def inverts(folder, code, **more):
    model = pixserve.load(folder / "net.pt", model_file=code, **PLAIN, **more)
    return np.array_equal(model(photo()), 255 - photo())


@pytest.mark.parametrize(
    "imports",
    [
        "from toolbox.utils.registry import register",
        "from toolbox.utils.registry import register; from .other_arch import Other",
        "from ..utils.registry import register; from .other_arch import Other",
    ],
)
def test_a_file_that_its_package_imports_too(tmp_path, imports):
    package = tmp_path / "project/toolbox"
    write(package / "__init__.py", "from .archs import *")
    write(package / "utils/registry.py", REGISTRY)
    write(package / "archs/__init__.py", SCAN)
    architecture(package / "archs/other_arch.py", imports.split(";")[0], "Other")
    code = architecture(package / "archs/net_arch.py", imports)
    assert inverts(tmp_path, code) and inverts(tmp_path, code)


def test_two_models_of_one_file_with_another_between(tmp_path):
    first = architecture(tmp_path / "first/net.py")
    second = architecture(tmp_path / "second/net.py", name="Second")
    assert all(inverts(tmp_path, code) for code in (first, second, first, second))
    assert sys.modules["registries"].NAMES == ["Net", "Second"]


def test_a_handler_that_imports_the_model_s_file(tmp_path):
    code = architecture(tmp_path / "own/inverter.py")
    text = "import inverter, pixserve.handlers\nclass Own(pixserve.handlers.ImageHandler): ..."
    assert inverts(tmp_path, code, handler=write(tmp_path / "own/hooks.py", text))


def test_a_file_that_the_program_has_imported_itself(tmp_path, monkeypatch):
    code = architecture(tmp_path / "own/trained_here.py")
    monkeypatch.syspath_prepend(code.parent)
    __import__("trained_here")
    assert inverts(tmp_path, code) and inverts(tmp_path, code)


def test_a_copy_in_another_folder(tmp_path):
    assert all(inverts(tmp_path, architecture(tmp_path / name / "net.py")) for name in "xy")


def test_an_edit_is_seen(tmp_path):
    write(tmp_path / "own/listing.py", REGISTRY)
    code = architecture(tmp_path / "own/net.py", "from listing import register")
    assert inverts(tmp_path, code)
    code.write_text(code.read_text().replace("1 - image", "0 + image"))
    assert not inverts(tmp_path, code)
