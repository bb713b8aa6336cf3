"""Imports a user's Python file, and says where in it something went wrong."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from inspect import getattr_static
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core import values
from ..core.failures import explain, user_files
from ..errors import ModelError
from .imports import import_root, levels_climbed, local_modules
from .source import Code

_packages: dict[Path, str] = {}
"""For each folder that imports start from, a made-up package in which relative imports work."""
_contents: dict[str, bytes] = {}
"""Of each user's file, when it was last imported."""
_by_content: dict[tuple[bytes, ...], ModuleType] = {}


def import_file(path: Path, shared: bool = False) -> ModuleType:
    """With `shared`, a file that has run already does not run again unless it has changed.

    BasicSR and others list each class in a registry, which refuses one that comes twice.
    """
    path = path.resolve()
    root, files = import_root(path), local_modules(path)
    contents = {str(file): file.read_bytes() for file in files}
    # What the caller's own program has imported may have been edited since.
    theirs = None if str(path) in _contents else _imported(path)
    _forget_stale_modules(path, root, contents)
    user_files.update(contents)
    for folder in map(str, (root, path.parent)):
        if folder in sys.path:
            sys.path.remove(folder)
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    key = (path.name.encode(), *contents.values())
    try:
        package = _package_of(path, root)  # whose __init__.py may import every file in it
        module = (_imported(path) if shared and not theirs else None) or _run(path, package)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"{explain(error)}. Install that package where the model is served, or put the "
            f"module beside {path.name}."
        ) from error
    except (Exception, SystemExit) as error:
        # It has registered its classes before, perhaps as a copy in another step of a chain.
        if earlier := theirs or _by_content.get(key):
            return earlier
        raise ModelError(
            f"Importing {path.name} failed: {explain(error)}. Correct it; code that should run "
            'only as a script goes under `if __name__ == "__main__":`.'
        ) from error
    _by_content[key] = module
    return module


def _package_of(path: Path, root: Path) -> str:
    """Its real package if that serves, so that its neighbours do not run under two names."""
    if root not in _packages:
        _packages[root] = f"_pixserve_user_{len(_packages)}"
    made_up = sys.modules.setdefault(_packages[root], ModuleType(_packages[root]))
    made_up.__path__ = [str(root)]
    parts = path.parent.relative_to(root).parts
    inside = ".".join([made_up.__name__, *parts])
    name = ".".join(parts) if parts and levels_climbed(path) <= len(parts) else inside
    with suppress(Exception, SystemExit):  # the file itself may not need what fails here
        if str(path.parent) in importlib.import_module(name).__path__:
            return name
    return inside


def _imported(path: Path) -> ModuleType | None:
    latest_first = reversed(list(sys.modules.values()))
    return next((module for module in latest_first if _file_of(module) == str(path)), None)


def _run(path: Path, package: str) -> ModuleType:
    name = f"{package}.{path.stem.replace('.', '_')}"
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    names = [name]
    with suppress(ImportError):  # the user's other files may import it by its plain name
        spec = None if path.stem in sys.modules else find_spec(path.stem)
        names += [path.stem] if spec and spec.origin == str(path) else []
    before = {each: sys.modules[each] for each in names if each in sys.modules}
    sys.modules.update(dict.fromkeys(names, module))
    try:
        # Compiled afresh: cached bytecode misses an edit made within the same second.
        code = SourceFileLoader(name, str(path)).source_to_code(path.read_bytes(), str(path))
        exec(code, vars(module))
    except BaseException:
        for each in names:
            sys.modules.pop(each, None)
        sys.modules.update(before)
        raise
    return module


def classes_in(code: Code, base: type, base_name: str = "") -> list[Any]:
    """What `code` names, or else the subclasses of `base` that its file defines."""
    module = import_file(code.path, shared=True)
    members = vars(module)
    if code.name:
        if not callable(members.get(code.name)):
            known = [key for key, value in members.items() if callable(value)]
            raise ModelError(
                f"{code.path.name} defines no {code.name}. {values.nearest(code.name, known)}"
            )
        return [members[code.name]]
    classes = [c for c in members.values() if isinstance(c, type) and issubclass(c, base)]
    defined = [c for c in classes if c.__module__ == module.__name__]
    imported = [c for c in classes if _is_users(sys.modules.get(c.__module__))]
    if not (defined or imported):
        raise ModelError(
            f"{code.path.name} defines no subclass of {base_name or base.__name__}. Add one, or "
            f"name what to use as {code.path.name}:Name."
        )
    return list(dict.fromkeys(defined or imported))


def _file_of(module: object) -> str | None:
    """Not by `getattr`, which would make a lazy module load."""
    return getattr_static(module, "__file__", None)


def _is_users(module: ModuleType | None) -> bool:
    return _file_of(module) in user_files


def _forget_stale_modules(path: Path, root: Path, contents: dict[str, bytes]) -> None:
    """Those that an edit has outdated, and other models': two may each have a `layers.py`."""
    is_edited = any(_contents.get(file, content) != content for file, content in contents.items())
    _contents.update(contents)
    parts = (Path(file).with_suffix("").parts[len(root.parts) :] for file in contents)
    names = {part for each in parts for part in each}
    for name, module in list(sys.modules.items()):
        if not _is_users(module):
            continue
        file, dotted = Path(str(_file_of(module))), name.split(".")
        place = file.parent if file.stem == "__init__" else file.with_suffix("")
        is_ours = place in (root.joinpath(*dotted), path.parent.joinpath(*dotted))
        is_in_the_way = dotted[0] in names and not is_ours
        if is_in_the_way or (is_edited and file.is_relative_to(root) and name != "__main__"):
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(child, None)


def answer_to_public_name() -> None:
    """Lets the user's `import pixserve` reach an archive's own copy of this package."""
    ours = __name__.rsplit(".", 2)[0]
    if ours == "pixserve.handlers":
        return
    front = sys.modules["pixserve"] = ModuleType("pixserve")
    front.__path__ = []
    vars(front).update(handlers=sys.modules[ours], __getattr__=sys.modules[ours].__getattr__)
    for name, module in list(sys.modules.items()):
        if name == ours or name.startswith(f"{ours}."):
            sys.modules["pixserve.handlers" + name.removeprefix(ours)] = module
