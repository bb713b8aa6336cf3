"""Finds the user's own modules that a Python file imports, without running anything."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from ..errors import ModelError


def import_root(file: Path) -> Path:
    """The folder that the file's imports start from.

    That is its own, unless it imports through a folder that it lies in: `from models import block`
    in models/net.py, or `from ..layers import Block`.
    """
    root = file.parent
    for level, name in _imports(file):
        above = list(file.parents)
        if level > 1:
            found = above[min(level - 1, len(above) - 1)]
        elif level == 0 and not _module_files(file.parent, name.split(".")[0]):
            found = next((folder for folder in above[1:4] if _reaches(folder, name, file)), root)
        else:
            continue
        root = min(root, found, key=lambda folder: len(folder.parts))
    return root


def levels_climbed(file: Path) -> int:
    """The most dots that one of its relative imports has."""
    return max((level for level, _ in _imports(file)), default=0)


def local_modules(file: Path) -> list[Path]:
    """The file and every module of the user's that importing it needs."""
    root, found, waiting = import_root(file), {file}, [file]
    while waiting:
        current = waiting.pop()
        for level, name in _imports(current):
            relative_to = list(current.parents)[level - 1 : level] if level else [file.parent, root]
            for folder in relative_to:
                new = set(_module_files(folder, name)) - found
                found |= new
                waiting += new
    return sorted(found)


def _reaches(folder: Path, name: str, file: Path) -> bool:
    """Whether `name` is a module in `folder` that belongs with `file`."""
    own_package = file.relative_to(folder).parts[0] == name.split(".")[0]
    return (own_package or folder == file.parent.parent) and bool(_module_files(folder, name))


def _module_files(folder: Path, name: str) -> list[Path]:
    files = []
    if name.split(".")[0] == "pixserve":  # an archive brings its own
        return []
    for part in filter(None, name.split(".")):
        folder /= part
        files += [folder / "__init__.py", folder.with_name(f"{part}.py")]
    return [path for path in files if path.is_file()]


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    """Each import's relative level and dotted name."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise ModelError(
            f"{file.name} line {line} is not valid Python: {error.args[0]}. "
            "Correct it, and save the file as UTF-8."
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)
