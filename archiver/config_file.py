"""Reads settings from YAML: a plain list of them, or a whole model-config.yaml."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..handlers.blobs.text import as_text
from ..handlers.core import settings as stored
from ..handlers.core.values import key_name, quoted
from ..handlers.errors import SettingsError
from ..handlers.loading import source

_TORCHSERVE_NAMES = {
    "minWorkers": "workers",
    "batchSize": "batch_size",
    "maxBatchDelay": "batch_delay_ms",
    "jobQueueSize": "max_queue",
}
_DERIVED = {"maxWorkers", "responseTimeout", "startupTimeout", source.SECTION}


class _NoRepeats(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{quoted(key.value)} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        """Leaves numbers that YAML reads in a surprising way, like 0600 or 1.000, as text."""
        kind = self.construct_yaml_int if node.tag.endswith("int") else self.construct_yaml_float
        number, text = kind(node), node.value
        octal, thousands = text[:1] == "0" and text.isdecimal(), text.endswith(".000")
        return text if (octal and text != "0") or thousands or ":" in text else number


for _kind in ("int", "float"):
    _NoRepeats.add_constructor(f"tag:yaml.org,2002:{_kind}", _NoRepeats.construct_number)


class _AllText(_NoRepeats):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class Located:
    """A YAML file's content, with the line of each of its keys."""

    def __init__(self, path: Path, content: bytes, as_text: bool = False) -> None:
        """With `as_text`, nothing is read as a number or as true or false."""
        self.path, self._text = path, _tidy(content)
        self._loader = _AllText if as_text else _NoRepeats
        self.content = _parsed(path, content, self._loader)

    @contextmanager
    def at(self, *keys: object) -> Iterator[None]:
        """Starts any error with the file, and the line of the innermost of these keys."""
        try:
            yield
        except SettingsError as error:
            raise SettingsError(f"{self.path.name} line {self._line_of(keys)}: {error}") from None

    def _line_of(self, keys: Sequence[object]) -> int:
        documents = yaml.compose_all(self._text, self._loader)
        node = next(each for each in documents if isinstance(each, yaml.MappingNode))
        line, loader = node.start_mark.line, self._loader("")
        for key in keys:
            loader.flatten_mapping(node)
            for name, value in node.value:
                if loader.construct_object(name) == key:
                    line, node = name.start_mark.line, value
                    break
            if not isinstance(node, yaml.MappingNode):
                break
        return int(line) + 1


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_yaml(path: Path) -> Any:
    return _parsed(path, read_bytes(path), _NoRepeats)


def beside(file: Path, text: object) -> Path:
    """A path that a file names, which is relative to that file."""
    return file.absolute().parent / os.path.expanduser(str(text))  # noqa: PTH111


def _tidy(content: bytes) -> str:
    """Editors and web pages slip in tabs and no-break spaces, and YAML takes neither."""
    return as_text(content).replace("\xa0", " ").expandtabs(4).rstrip("\x1a\0")


def _parsed(path: Path, content: bytes, loader: type[_NoRepeats]) -> Any:
    try:
        documents = [
            each for each in yaml.load_all(_tidy(content), loader) if each not in (None, "")
        ]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if loader is _AllText:  # the file holds secrets, which the parser's words may quote
            problem = "a name is given twice" if "twice" in problem else "a value may need quotes"
        raise SettingsError(
            f"{path.name}{f' line {mark.line + 1}' if mark else ''} is not valid YAML: {problem}. "
            + (
                "Indent with spaces, not tabs."
                if b"\t" in content
                else "Write one `key: value` a line."
            )
        ) from None
    if len(documents) > 1:
        raise SettingsError(f"{path.name} holds several YAML documents. Remove the `---` between.")
    return documents[0] if documents else None


def read_settings(path: Path) -> dict[str, Any]:
    """The settings that a file gives, checked, as changes for `Settings.updated`."""
    content = read_yaml(path)
    try:
        if isinstance(content, dict):
            outer = {
                _TORCHSERVE_NAMES.get(k, k): v for k, v in content.items() if k not in _DERIVED
            }
            content = stored.without_version(outer.pop(stored.SECTION, None)) | outer
        return with_paths_from(path, stored.without_version(content))
    except SettingsError as error:
        raise SettingsError(f"{path.name}: {error}") from None


def with_paths_from(file: Path, given: dict[Any, Any]) -> dict[str, Any]:
    """Checks settings, and makes their paths relative to the file that names them."""
    parsed, changes = stored.Settings().updated(given), {key_name(k): v for k, v in given.items()}
    for name in ("labels", "face_detector"):
        value = getattr(parsed, name)
        if isinstance(value, str) and value != getattr(stored.Settings, name):
            changes[name] = str(beside(file, value))
    return changes
