"""The part of an archive's Python that a server can reach.

Scripts often carry their training code along. Its faults cannot fail a request, so they are cut
out before anything is judged.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from ..handlers.models.toolkit import HOOK_ARGUMENTS
from .contents import Contents
from .findings import Finding

_CALLED_FROM_OUTSIDE = {
    *HOOK_ARGUMENTS,
    *("handle", "initialize", "preprocess", "inference", "postprocess"),
    *("forward", "load_model", "predict"),
}
_NEVER_TRUE = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}


def served_code(contents: Contents) -> tuple[dict[str, ast.Module], list[Finding]]:
    """Each reachable file's tree, and the syntax errors met on the way."""
    trees: dict[str, ast.Module] = {}
    findings = []
    files = set(contents.entries)
    used = _CALLED_FROM_OUTSIDE | {(contents.handler or "").partition(":")[2]}
    known = None
    while known != (known := (len(files), len(used))):
        for name in sorted(files - trees.keys()):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    trees[name] = ast.parse((contents.root / name).read_bytes())
            except (SyntaxError, ValueError, RecursionError) as error:
                trees[name] = ast.Module([], [])
                line, cause = getattr(error, "lineno", 1), f"This is not Python: {error.args[0]}."
                findings.append(Finding("error", "syntax", name, line, cause, "Correct the line."))
        for name, tree in trees.items():
            for node in _reachable(tree, used):
                used.update(_names_used_by(node))
                files.update(_files_imported_by(node, name, contents.files))
    return {name: _Pruner(used).visit(tree) for name, tree in trees.items()}, findings


def unconditional(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that are under no `if`, and whose failure no `except` would catch."""
    yield node
    guarded = isinstance(node, ast.If | ast.IfExp) or (isinstance(node, ast.Try) and node.handlers)
    if isinstance(node, ast.With):
        guarded = "suppress" in ast.unparse(node.items[0])
    if not guarded:
        for child in ast.iter_child_nodes(node):
            yield from unconditional(child)


def _is_unused(node: ast.AST, used: set[str]) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return not (node.name in used or node.name.startswith("__"))


def _is_never_true(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE


def _reachable(node: ast.AST, used: set[str]) -> Iterator[ast.AST]:
    if not _is_unused(node, used):
        yield node
        skip = isinstance(node, ast.If) and _is_never_true(node)
        for child in getattr(node, "orelse", []) if skip else ast.iter_child_nodes(node):
            yield from _reachable(child, used)


def _names_used_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.alias):
        return [node.name] if node.asname else []
    if isinstance(node, ast.Attribute):
        # `model.train(False)` is torch's method, and not the script's training loop.
        return [] if node.attr == "train" else [node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _files_imported_by(node: ast.AST, importer: str, files: list[str]) -> Iterator[str]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    prefix = getattr(node, "module", None) or ""
    for folder in PurePosixPath(importer).parents:
        for alias in node.names:
            path = folder
            for part in filter(None, f"{prefix}.{alias.name}".split(".")):
                path /= part
                yield from (name for name in (f"{path}.py", f"{path}/__init__.py") if name in files)


class _Pruner(ast.NodeTransformer):
    def __init__(self, used: set[str]) -> None:
        self._used = used
        self._annotations_run = True

    def visit(self, node: ast.AST) -> ast.Module:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            self._annotations_run &= all(alias.name != "annotations" for alias in node.names)
        if isinstance(node, ast.FunctionDef | ast.If) and (
            _is_unused(node, self._used) or _is_never_true(node)
        ):
            node.body = [line for line in node.body if isinstance(line, ast.Global)] or [
                ast.copy_location(ast.Pass(), node)
            ]
        for key in ("annotation", "returns"):
            if (hint := getattr(node, key, None)) and not self._is_evaluated(hint):
                setattr(node, key, ast.copy_location(ast.Constant(None), hint))
        return super().visit(node)

    def _is_evaluated(self, hint: ast.AST) -> bool:
        quoted = any(isinstance(getattr(part, "value", None), str) for part in ast.walk(hint))
        return self._annotations_run and not quoted
