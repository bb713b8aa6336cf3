"""Reads a classifier's labels, in the forms in which they are published."""

from __future__ import annotations

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core import sniff
from ..core.text import as_text
from ..errors import SettingsError

_LARGEST_FILE = 2 * 2**20
_FORMS = "Give one label a line, or JSON: a list, or an object from index to label."


def read_labels(path: Path) -> tuple[str, ...]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SettingsError(
            f"Cannot read the labels in {path}: {error.strerror}. Check the path."
        ) from None
    if len(content) > _LARGEST_FILE:
        raise SettingsError(f"{path.name} is over 2 MiB, too large to be labels. {_FORMS}")
    return _parsed(as_text(content).strip(), content, path.name)


def labels_inside(model: Path) -> tuple[str, ...] | None:
    """A TFLite file with metadata is also a zip archive of its label files."""
    with suppress(zipfile.BadZipFile, OSError, SettingsError), zipfile.ZipFile(model) as archive:
        entries = [e for e in archive.infolist() if "label" in e.filename.lower()]
        if entries and entries[0].file_size <= _LARGEST_FILE:
            # This runs where pixserve may be absent, so it keeps to the standard library.
            content = archive.read(entries[0])
            text = content.decode(json.detect_encoding(content), "replace").strip()
            return _parsed(text, content, entries[0].filename)
    return None


def _parsed(text: str, content: bytes, name: str) -> tuple[str, ...]:
    if not text or "\0" in text or sniff.advice(content):
        raise SettingsError(f"{name} is {sniff.describe(content)}, not labels. {_FORMS}")
    if name.lower().endswith(".json") or re.match(r'\{|\[\s*"', text):
        try:
            return _from_json(json.loads(text))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise SettingsError(f"{name} is not JSON of labels. {_FORMS}") from None
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    filled = [line for line in lines if line]
    numbered = [found for line in filled if (found := re.fullmatch(r"(\d{1,6})[\s:,]+(.+)", line))]
    by_index = {int(found[1]): found[2] for found in numbered}
    if len(by_index) == len(filled) and sorted(by_index) == list(range(len(filled))):
        return tuple(by_index[index] for index in range(len(filled)))
    return tuple(filled)


def _from_json(parsed: Any) -> tuple[str, ...]:
    if isinstance(parsed, dict):
        parsed = parsed.get("id2label", parsed)  # a Hugging Face config.json
        parsed = [parsed[str(index)] for index in range(len(parsed))]
    if not isinstance(parsed, list) or not parsed:
        raise TypeError
    # TorchServe's index_to_name.json pairs a synset with each name.
    names = [entry[-1] if isinstance(entry, list) else entry for entry in parsed]
    if {*map(type, names)} - {str, int}:
        raise TypeError
    return tuple(map(str, names))
