"""The packages form the layers that docs/internals/design.md lists."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

ADAPTERS = ["torchserve", "ray", "sagemaker", "metrics"]
# Lowest first. The packages of one layer do not import each other.
HANDLERS = [
    *(["errors"], ["host", "blobs"], ["core"], ["devices"], ["scheduling"]),
    *(["images"], ["samples"], ["clips"], ["wire"], ["backends"]),
    ["architectures", "translation"],
    *(["loading"], ["compiler"], ["targets"], ["runtimes"], ["execute"], ["tuning"]),
    *(["models"], ["worker"]),
    ADAPTERS,
]
PIXSERVE = [
    *(["handlers", "plugin"], ["aws"], ["s3"], ["archiver"], ["client"], ["serving"]),
    *(
        ["checking", "files"],
        ["api", "sagemaker"],
        ["comparing"],
        ["cli"],
        ["container", "handler", "__main__"],
    ),
]
KINDS_OF_MODEL = {"Generator", "TensorModel", "ScriptModel", "Matting", "Faces", "Chain"}


def parsed_source():
    """Each module's tree and package, under the name that it has once installed."""
    for folder in ("pixserve", "handlers", "archiver", "plugin"):
        for path in (ROOT / folder).rglob("*.py"):
            parts = ["pixserve"] * (folder != "pixserve") + list(path.relative_to(ROOT).parts)
            package = ".".join(parts[:-1])
            name = package if path.stem == "__init__" else f"{package}.{path.stem}"
            yield name, (ast.parse(path.read_bytes()), package)


SOURCE = dict(parsed_source())


def imports_in(tree, package):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                inner = f"{base}.{alias.name}"
                yield inner if inner in SOURCE or base.split(".")[0] != "pixserve" else base


IMPORTS = {name: set(imports_in(*parsed)) for name, parsed in SOURCE.items()}


def breaches(imports, top, layers):
    levels = {name: level for level, layer in enumerate(layers) for name in layer}

    def member(module):
        return module.startswith(f"{top}.") and module.removeprefix(f"{top}.").split(".")[0]

    pairs = [(name, other) for name, others in imports.items() for other in others]
    pairs = [(a, b) for a, b in pairs if member(a) and member(b) and member(a) != member(b)]
    return [(a, b) for a, b in pairs if levels[member(a)] <= levels[member(b)]]


@pytest.mark.parametrize(
    ("top", "layers"), [("pixserve.handlers", HANDLERS), ("pixserve", PIXSERVE)]
)
def test_each_package_imports_only_those_below_it(top, layers):
    assert breaches(IMPORTS, top, layers) == []
    lowest, highest = f"{top}.{layers[0][0]}", f"{top}.{layers[-1][0]}"
    assert breaches({lowest: {highest}}, top, layers) == [(lowest, highest)]


def test_no_module_is_part_of_an_import_cycle():
    # The two public packages re-export lazily from what lies below them.
    facades = {"pixserve", "pixserve.handlers"}
    ours = {name: (others & SOURCE.keys()) - facades for name, others in IMPORTS.items()}
    assert len(list(TopologicalSorter(ours).static_order())) == len(SOURCE)


def importers_of(package):
    return {
        name
        for name, others in IMPORTS.items()
        if any(other == package or other.startswith(f"{package}.") for other in others)
    }


def test_only_adapters_import_a_server():
    inside = {name for name in SOURCE if name.startswith("pixserve.handlers.")}
    for package, adapter in [("ts", "torchserve"), ("ray", "ray"), ("starlette", "ray")]:
        assert {name.split(".")[2] for name in importers_of(package) & inside} == {adapter}
    assert not importers_of("unittest")


def test_nothing_outside_models_asks_which_kind_of_model_it_holds():
    asked = [
        name
        for name, (tree, _) in SOURCE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {"isinstance", "issubclass"}
        if KINDS_OF_MODEL & {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
    ]
    assert [name for name in asked if not name.startswith("pixserve.handlers.models")] == []
