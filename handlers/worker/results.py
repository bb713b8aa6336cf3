"""What `pixserve run` writes for one file: a picture or, from a classifier, JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..errors import SettingsError
from ..images.encode import encode
from ..images.picture import Picture

Result = Picture | dict[str, Any]


def check_format(format: str, makes_pictures: bool) -> None:
    if makes_pictures and format == "json":
        raise SettingsError("This model makes pictures, not JSON. Write png, jpeg, webp or npy.")
    if not makes_pictures and format != "json":
        raise SettingsError("This model makes no pictures. Write a .json, or add `--format json`.")


def encoded(result: Result, format: str, quality: int | None) -> bytes:
    if isinstance(result, Picture):
        return encode(result, format, quality)
    return json.dumps(result).encode() + b"\n"


def notes_of(result: Result) -> Mapping[str, str]:
    return result.notes if isinstance(result, Picture) else {}
