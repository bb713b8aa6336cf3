"""Imports a user's Python file, and says where in it something went wrong."""

from __future__ import annotations

import importlib
import itertools
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core import values
from ..core.failures import explain, user_files
from ..errors import ModelError
from .imports import import_root, local_modules
from .source import Code

_serial = itertools.count()


def import_file(path: Path) -> ModuleType:
    path = path.resolve()
    root, files = import_root(path), local_modules(path)
    _forget_other_models(root, files)
    user_files.update(map(str, files))
    for folder in map(str, (root, path.parent)):
        if folder in sys.path:
            sys.path.remove(folder)
        sys.path.insert(0, folder)
    importlib.invalidate_caches()

    # As a member of a made-up package, the file may use relative imports too.
    package = ModuleType(f"_pixserve_user_{next(_serial)}")
    package.__path__ = [str(root)]
    sys.modules[package.__name__] = package
    name = ".".join([package.__name__, *path.parent.relative_to(root).parts, "_main"])
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), name.rpartition(".")[0]
    try:
        # Compiled afresh: cached bytecode misses an edit made within the same second.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except ModuleNotFoundError as error:
        raise ModelError(
            f"{explain(error)}. Install that package where the model is served, or put the "
            f"module beside {path.name}."
        ) from error
    except (Exception, SystemExit) as error:
        raise ModelError(
            f"Importing {path.name} failed: {explain(error)}. Correct it; code that should run "
            'only as a script goes under `if __name__ == "__main__":`.'
        ) from error
    return module


def classes_in(code: Code, base: type, base_name: str = "") -> list[Any]:
    """What `code` names, or else the subclasses of `base` that its file defines."""
    module = import_file(code.path)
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


def _is_users(module: ModuleType | None) -> bool:
    return getattr(module, "__file__", None) in user_files


def _forget_other_models(root: Path, files: list[Path]) -> None:
    """Two models in one process may each have a `layers.py`."""
    names = {part.removesuffix(".py") for f in files for part in f.parts[len(root.parts) :]}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in names and _is_users(module):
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
