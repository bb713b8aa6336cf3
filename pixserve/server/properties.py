"""TorchServe's config.properties: the shipped one, with changes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import pixserve

from .. import plugin

PLUGIN_FOLDER = Path(plugin.__file__).parent


def properties_text(changes: Mapping[str, object]) -> str:
    shipped = (Path(folder, "config.properties") for folder in pixserve.__path__)
    lines = next(path for path in shipped if path.is_file()).read_text().splitlines()
    changed = {key: f"{key}={_escaped(value)}" for key, value in changes.items()}
    lines = [changed.pop(line.partition("=")[0], line) for line in lines]
    return "\n".join([*lines, *changed.values(), ""])


def _escaped(value: object) -> str:
    # `torchserve` also reads the file in Python, without unescaping, so plain paths stay plain.
    return re.sub(r"[\\\n\r]", lambda match: f"\\u{ord(match[0]):04x}", str(value))
