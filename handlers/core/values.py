"""Parsers for the values of settings and request options, as people type them.

Each takes text or an already typed value, and raises ValueError with what it expected.
"""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import yaml

from .traits import RANGES

Parser = Callable[[Any], Any]
_FARTHEST_FRAME = 32


def whole_number(least: int, most: int = 2**53) -> Parser:
    def parse(value: Any) -> int:
        text = str(value).strip()
        if re.fullmatch(r"\d{1,3}([,_]\d{3})+", text):
            text = re.sub("[,_]", "", text)
        # "1.000" may mean a thousand, so only one or two zeros may follow a point.
        plain = re.fullmatch(r"\+?\d{1,18}(\.00?)?|\d+(\.\d+)?[eE]\+?\d{1,2}", text)
        if not plain or not float(text).is_integer() or not least <= float(text) <= most:
            upper = f"to {most}" if most < 2**53 else "up"
            raise ValueError(f"a whole number from {least} {upper}")
        return int(float(text))

    return parse


def boolean(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in {"true", "yes", "on", "1", "false", "no", "off", "0"}:
        raise ValueError("true or false")
    return text in {"true", "yes", "on", "1"}


def text(value: Any) -> str:
    if not isinstance(value, str | int | os.PathLike) or not str(value).strip():
        raise ValueError("a name")
    return str(value).strip()


def one_of(*names: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        text = str(value).strip().lower()
        text = aliases.get(text, text)
        if text not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return text

    return parse


def value_range(value: Any, others: tuple[str, ...] = ()) -> str:
    text = re.sub(r"[\s\[\]()]", "", str(value)).replace("−", "-")
    text = re.sub(r"(?<=\d)\.0(?!\d)", "", text).replace(",", "..")
    return one_of(*RANGES, *others)(text)


def device_name(value: Any) -> str:
    text = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", text):
        raise ValueError("auto, cpu, cuda, cuda:N or mps")
    return text


def width_by_height(value: Any) -> str:
    match = re.fullmatch(r"([1-9]\d{0,4})(?:\s*[x×]\s*([1-9]\d{0,4}))?", str(value).strip().lower())
    if not match:
        raise ValueError("WIDTHxHEIGHT, such as 256x256")
    return f"{match[1]}x{match[2] or match[1]}"


def mapping(value: Any) -> dict[str, Any]:
    try:
        # Through YAML and back, so that only what an archive can store is accepted.
        parsed = yaml.safe_load(value if isinstance(value, str) else yaml.safe_dump(value))
    except yaml.YAMLError:
        parsed = None
    if not isinstance(parsed, dict) or not all(isinstance(key, str) for key in parsed):
        raise ValueError('a mapping, such as "{scale: 4, width: 64}"')
    return parsed


def window(value: Any) -> tuple[int, int]:
    text = re.sub(r"[\s\[\]()']", "", str(value)).replace("−", "-")
    match = re.fullmatch(r"(-\d{1,3}|0)(?:,|\.\.)\+?(\d{1,3})", text)
    if not match or not 0 < max(-int(match[1]), int(match[2])) <= _FARTHEST_FRAME:
        raise ValueError(
            "the first and the last frame, counted from the current one and at most "
            f"{_FARTHEST_FRAME} away, such as [-3, 3] or [-1, 0]"
        )
    return int(match[1]), int(match[2])


def state(value: Any) -> dict[str, Any]:
    """Several outputs in a list go to their input as one tuple."""
    with suppress(ValueError):
        pairs = mapping(value)
        outputs = [n for each in pairs.values() for n in (each if type(each) is list else [each])]
        if outputs and {*map(type, outputs)} <= {str, int}:
            return pairs
    raise ValueError('inputs, each with the name or index of an output, such as "{hidden: 1}"')


def labels(value: Any) -> tuple[str, ...] | str:
    """A list, or the path of a file."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(yaml.YAMLError):
            value = yaml.load(value, yaml.BaseLoader)  # all text: "no" is a label like any other
    if isinstance(value, str | os.PathLike) and os.fspath(value).strip():
        return str(value).strip()
    if not isinstance(value, list | tuple) or not value or {*map(type, value)} - {str, int}:
        raise ValueError('a file, or a list such as [cat, dog], with "yes" and "no" in quotes')
    return tuple(map(str, value))


def channels(*imagenet: float, positive: bool = False) -> Parser:
    def parse(value: Any) -> tuple[float, ...]:
        text = str(value).strip().lower()
        words = re.split(r"[\s,]+", text.replace("'", "").strip("[](), "))
        with suppress(ValueError):
            numbers = imagenet if text == "imagenet" else tuple(map(float, words))
            if len(numbers) in (1, 3) and all(
                math.isfinite(n) and (n > 0 or not positive) for n in numbers
            ):
                return numbers
        raise ValueError(f"imagenet, or one or three numbers{' above 0' * positive}")

    return parse


def key_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or lists them all."""
    names = sorted(known)
    close = closest(word, names)
    return f"Did you mean {close}?" if close else f"Choose from {', '.join(names)}."


def closest(word: str, known: Iterable[str]) -> str | None:
    names = sorted(known)
    longer = [name for name in names if name.endswith(f"_{word}")]  # width, for output_width
    return next(iter(longer + difflib.get_close_matches(word[:100], names, n=1)), None)


def quoted(value: object) -> str:
    """A user's value, short and on one line, for a message."""
    if isinstance(value, bytes | bytearray):  # a form's field
        value = value[:400].decode("utf-8", "replace")
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def printable(text: str) -> str:
    """Other people's text, without anything that a terminal would act on."""
    if text.isprintable():
        return text
    text = re.sub(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)", "", text)
    return "".join(filter(str.isprintable, re.sub(r"[\t\r\n]", " ", text)))
