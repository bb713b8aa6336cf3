"""The faults that show in the code itself, including on lines that no test request reaches."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterator
from pathlib import PureWindowsPath

from pyflakes import checker, messages

from ..handlers.models.toolkit import CONFLICT, HOOK_ARGUMENTS, REPLACED_BY_TRANSFORM
from . import causes
from .child.paths import likely_file
from .contents import Contents
from .findings import Finding
from .served_code import unconditional
from .targets import Target

SAGEMAKER_MODEL_FOLDER = "/opt/ml/model"
_READERS = {"load", "load_file", "open", "InferenceSession", "from_pretrained", "read_model"}
_ON_EVERY_SERVER = re.compile(r"/(proc|sys|dev|etc|usr)/")


def lint(trees: dict[str, ast.Module], contents: Contents, target: Target) -> Iterator[Finding]:
    for file, tree in trees.items():
        yield from _absolute_paths(file, tree, contents, target)
        if file in contents.entries and not contents.handler:
            yield from _hooks(file, tree)
        yield from _undefined_names(file, tree)


def _undefined_names(file: str, tree: ast.Module) -> Iterator[Finding]:
    first_lines: dict[str, int] = {}
    for message in sorted(checker.Checker(tree, file).messages, key=lambda found: found.lineno):
        if isinstance(message, messages.UndefinedName):
            first_lines.setdefault(message.message_args[0], message.lineno)
    for name, line in first_lines.items():
        yield causes.undefined_name(name).at(file, line)


def _hooks(file: str, tree: ast.Module) -> Iterator[Finding]:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "transform_fn" in functions and functions.keys() & REPLACED_BY_TRANSFORM:
        yield causes.explain("ValueError", CONFLICT).at(file, functions["transform_fn"].lineno)
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name, function in functions.items():
        given = function.args
        count = len([*given.posonlyargs, *given.args, *given.kwonlyargs])
        count += bool(given.vararg) + bool(given.kwarg)
        if name in HOOK_ARGUMENTS:
            passed = len(HOOK_ARGUMENTS[name])
            if count - passed not in {0, 1} and not function.decorator_list:
                message = f"{name} takes {count} arguments but {passed} were given."
                yield causes.explain("TypeError", message).at(file, function.lineno)
        elif name not in mentioned:
            absent = HOOK_ARGUMENTS.keys() - functions.keys() - mentioned
            for meant in difflib.get_close_matches(name, absent, 1, 0.85):
                cause = f"Nothing calls `{name}`: SageMaker's hook is named `{meant}`."
                yield Finding("warning", "hooks", file, function.lineno, cause, "Rename it.")


def _absolute_paths(
    file: str, tree: ast.Module, contents: Contents, target: Target
) -> Iterator[Finding]:
    """The run can miss these: the file may exist here, and native code opens it unobserved."""
    constants = {
        ast.unparse(node.targets[0]): node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
    }
    for call in unconditional(tree):
        if not isinstance(call, ast.Call) or not call.args:
            continue
        reader = ast.unparse(call.func).rpartition(".")[2]
        argument = constants.get(ast.unparse(call.args[0]), call.args[0])
        path = argument.value if isinstance(argument, ast.Constant) else None
        if reader not in _READERS or not isinstance(path, str):
            continue
        if not (path.startswith("/") or PureWindowsPath(path).drive):
            continue
        if _ON_EVERY_SERVER.match(path) or re.search(r"'[wax]b?\+?'", ast.unparse(call)):
            continue
        if target.on_sagemaker and path.startswith(SAGEMAKER_MODEL_FOLDER):
            continue
        packed = likely_file(path, contents.files)
        if path.startswith("/tmp/") and not packed:  # the script may write it first
            continue
        yield causes.wrong_path(path, contents).at(file, call.lineno)
        if packed:  # so that the run gets past it
            contents.rewrite_path(path, contents.root / packed)
