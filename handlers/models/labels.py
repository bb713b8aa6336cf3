"""Reads a classifier's labels, in the forms in which they are published."""

from __future__ import annotations

import csv
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backends.interface import Backend
from ..blobs import sniff
from ..blobs.text import as_text
from ..core.settings import Settings
from ..errors import SettingsError

_LARGEST_FILE = 2 * 2**20
_HEADING = re.compile(r"(label|name|class|category)s?$", re.IGNORECASE)
_INDEX = re.compile(r"(\d+)(?:\.0+)?")
_FORMS = "Give one label a line, or JSON: a list, or an object from index to label."


def labels_of(backend: Backend, settings: Settings) -> tuple[str, ...]:
    """Those of the settings, or else those in the model's file."""
    if isinstance(labels := settings.labels, str):  # an archive that was packed by hand
        return read_labels(backend.path.parent / labels)
    return labels or (backend.kind == "tflite" and labels_inside(backend.path)) or ()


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
        except json.JSONDecodeError as error:
            raise SettingsError(f"{name} is not JSON of labels: {error}. {_FORMS}") from None
        except KeyError as error:
            raise SettingsError(
                f"{name} is not JSON of labels: it has no key {error}. {_FORMS}"
            ) from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise SettingsError(f"{name} is not JSON of labels. {_FORMS}") from None
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    lines = [line for line in lines if line.strip(",;") and not re.fullmatch("sep=.", line)]
    if not lines:
        raise SettingsError(f"{name} holds no label. {_FORMS}")
    spaced = [f"{line} " for line in lines]  # a line break inside a cell becomes a space
    for delimiter in ",;\t":
        with suppress(csv.Error):
            rows = [
                [cell.strip() for cell in row]
                for row in csv.reader(spaced, delimiter=delimiter, skipinitialspace=True)
            ]
            if labels := _from_table(rows, delimiter, name):
                return labels
    numbered = [
        found.groups()
        for line in lines
        if (found := re.fullmatch(r"(\d+)(?:[\s:]|[.)]\s)+(.+)", line))
    ]
    if len(numbered) == len(lines) and (labels := _in_order(*zip(*numbered, strict=True))):
        return labels
    # A spreadsheet of one column quotes each label that has a comma.
    quoted = (re.fullmatch(r'"((?:[^"]|"")*)"', line) for line in lines)
    return tuple(
        q[1].replace('""', '"') if q else line for q, line in zip(quoted, lines, strict=True)
    )


def _from_table(rows: list[list[str]], delimiter: str, name: str) -> tuple[str, ...] | None:
    """The labels of a table that has a column of indices, and perhaps headings and titles."""
    is_sheet = name.lower().endswith((".csv", ".tsv"))
    for at, others in ((0, slice(1, None)), (-1, slice(None, -1))):
        found = [len(row) > 1 and _INDEX.fullmatch(row[at]) for row in rows]
        indices = [index[1] for index in found if index]
        start = next((n for n, index in enumerate(found) if index), len(rows))
        body, headings = rows[start:], rows[start - 1] if start else []
        if len(indices) < len(body):
            if is_sheet and at == 0 and 2 * len(indices) > len(rows):
                odd = next(row for row, index in zip(body, found[start:], strict=True) if not index)
                raise SettingsError(
                    f"The row {delimiter.join(odd)[:60]!r} of {name} lacks an index or a label. "
                    "Complete it, or remove it."
                )
            continue
        # In a plain list, the last few labels may happen to look like a table's rows.
        if not body or (start > (len(headings) > 1) and not (is_sheet and len(body) > 1)):
            continue
        cells = [row[others] for row in body]
        named = [n for n, heading in enumerate(headings[others]) if _HEADING.search(heading)]
        if named and {len(row) for row in body} == {len(headings)}:
            cells = [[row[named[-1]]] for row in cells]
        # Written by hand, a label may hold the delimiter without quotes.
        joined = [f"{delimiter} ".join(filter(None, row)) for row in cells]
        if not any(joined):
            raise SettingsError(f"{name} has indices, but no labels beside them. {_FORMS}")
        if labels := _in_order(indices, joined):
            return labels
        if is_sheet and at == 0 and len(body) > 1:
            raise SettingsError(
                f"The first column of {name} has numbers, but they do not count from 0 or 1 "
                "without a gap or a repeat. Give each class one row."
            )
    return None


def _in_order(indices: Sequence[str], labels: Sequence[str]) -> tuple[str, ...] | None:
    numbers = [int(index) if len(index) < 9 else -1 for index in indices]
    first = 0 if 0 in numbers else 1
    if sorted(numbers) != list(range(first, first + len(numbers))):
        return None
    return tuple(label for _, label in sorted(zip(numbers, labels, strict=True)))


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
