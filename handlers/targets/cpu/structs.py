"""The structures, enumerations and constants of structs.h, read from that file."""

from __future__ import annotations

import ctypes
import enum
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_NUMBERS = {"i64": ctypes.c_int64, "int32_t": ctypes.c_int32, "float": ctypes.c_float}


def _declarations(header: str) -> dict[str, Any]:
    header = re.sub(r"/\*.*?\*/|\bconst\b", "", header, flags=re.DOTALL)
    found: dict[str, Any] = {k: int(v) for k, v in re.findall(r"#define (\w+) (\d+)\s", header)}
    for name, members in re.findall(r"enum (\w+) \{(.*?)\}", header, re.DOTALL):
        found[name] = enum.IntEnum(name, members.replace(",", " "), start=0)  # type: ignore[misc]
    for body, name in re.findall(r"typedef struct \{([^{}]*)\} (\w+);", header):
        fields = [
            (field, ctypes.c_void_p if "*" in stars else (_NUMBERS | found)[kind])
            for kind, names in re.findall(r"(\w+)(.*?);", body, re.DOTALL)
            for stars, field in re.findall(r"([* ]*)(\w+)", names)
        ]
        # Without slots, a misspelt field would be taken for a new attribute.
        found[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return found


C = SimpleNamespace(**_declarations(Path(__file__).with_suffix(".h").read_text("utf-8")))


def reserve(job: Any, floats: int) -> int:
    """Returns where these floats begin in each thread's scratch memory."""
    start: int = job.scratch_floats
    # One block more, for what is read or written in whole vectors.
    job.scratch_floats += (pieces(floats, C.BLOCK) + 1) * C.BLOCK
    return start


def pieces(length: int, piece: int) -> int:
    return -(-length // piece)
