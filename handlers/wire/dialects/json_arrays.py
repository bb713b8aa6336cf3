"""Between JSON and arrays, within limits on size and nesting."""

from __future__ import annotations

import base64
import json
from itertools import chain
from typing import Any

import numpy as np

from ...core.tensors import BYTES, Array, bytes_array
from ...core.values import quoted
from ...errors import BadRequest, TooLarge
from .request import MOST_AXES, MOST_WRITTEN_VALUES

_MOST_CONTAINERS = 2**21


def check_size(text: bytes) -> None:
    values, containers = text.count(b",") + text.count(b"\n"), text.count(b"[") + text.count(b"{")
    if values > MOST_WRITTEN_VALUES or containers > _MOST_CONTAINERS:
        raise TooLarge(
            f"The body spells out over {MOST_WRITTEN_VALUES:,} values or {_MOST_CONTAINERS:,} "
            "lists. Send npy or a binary dialect, or fewer."
        )


def parse(text: bytes) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadRequest(f"The body is not valid JSON: {reason}. Correct that.") from None


def is_b64(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def to_array(value: object, name: str) -> Array:
    """Whole numbers become int64, others float64, and text and `{"b64": …}` bytes."""
    subject, shape = quoted(name) if name else "The tensor", list[int]()
    level: list[Any] = [value]
    while list in (kinds := set(map(type, level))):
        if len(kinds) > 1 or len(set(map(len, level))) > 1:
            raise BadRequest(
                f"{subject} is ragged at depth {len(shape)}. Give its rows one length."
            )
        if len(shape) == MOST_AXES:
            raise BadRequest(f"{subject} is nested over {MOST_AXES} deep. Send fewer axes.")
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    if kinds and kinds <= {str, dict}:
        return bytes_array((_bytes(item, subject) for item in level), tuple(shape))
    if not (kinds <= {int, float} or kinds == {bool}):
        found = " and ".join(sorted(kind.__name__.replace("NoneType", "null") for kind in kinds))
        raise BadRequest(f"{subject} holds {found}. Send only numbers, only booleans or only text.")
    dtypes = [bool] if kinds == {bool} else [np.int64, np.uint64] if kinds == {int} else []
    for dtype in [*dtypes, np.float64]:
        try:
            return np.array(level, dtype).reshape(shape)
        except OverflowError:
            continue
    raise BadRequest(f"{subject} holds a number too large for any type. Scale it down.")


def from_array(array: Array, name: str = "") -> Any:
    """Bytes become text where they are text, and else `{"b64": …}`."""
    if array.dtype != BYTES:
        return array.tolist()

    def written(item: bytes) -> object:
        text = None if name.endswith("_bytes") else as_text(item)
        return {"b64": base64.b64encode(item).decode()} if text is None else text

    return np.array([written(item) for item in array.flat], BYTES).reshape(array.shape).tolist()


def as_text(item: bytes) -> str | None:
    try:
        return item.decode("utf-8")
    except UnicodeDecodeError:
        return None


def _bytes(item: Any, subject: str) -> bytes | str:
    if isinstance(item, str):
        return item
    if not is_b64(item) or not isinstance(item["b64"], str):
        raise BadRequest(f'{subject} holds an object that is not {{"b64": "…"}}. Send its values.')
    digits = "".join(item["b64"].split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise BadRequest(f"{subject} is not valid base64. Encode the whole file again.") from None
