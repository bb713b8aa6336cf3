"""A model's parameters, such as a noise level, and the setting `inputs`, which declares them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from . import values

TYPES = {"number": float, "integer": int, "boolean": bool, "text": str}
_PICTURE_KEYS = {"picture": (), "reference": ("max_side",), "mask": ("fill",), "tensor": ()}
_PARAMETER_KEYS = ("default", "min", "max", "choices")
_LATENTS = ("noise", "class")
_FILLS = values.one_of("white", "black", "transparent")
_LONGEST_TEXT = 10_000
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class Parameter:
    type: str = "number"
    """One of `TYPES`."""
    default: Any = None
    min: float | None = None
    max: float | None = None
    choices: tuple[Any, ...] = ()
    usual: float = 0.1
    """A number's example, where it has no default."""
    is_list: bool = False
    """For text: whether a list will do, which is joined with commas."""

    def parse(self, value: object) -> Any:
        """Takes text or a typed value. Raises ValueError with what it expected."""
        if self.is_list and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        try:
            parsed = _typed(value, self.type)
        except (ValueError, ArithmeticError):
            raise ValueError(self.expected) from None
        is_low = self.min is not None and parsed < self.min
        is_high = self.max is not None and parsed > self.max
        if is_low or is_high or (self.choices and parsed not in self.choices):
            raise ValueError(self.expected)
        return parsed

    @property
    def expected(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        if self.type == "boolean":
            return "true or false"
        if self.is_list:
            return "names or numbers, with commas between them"
        if self.type == "text":
            return f"text of up to {_LONGEST_TEXT:,} characters"
        bounds = [(" from", self.min), (" to" if self.min is not None else " up to", self.max)]
        said = "".join(f"{word} {bound:g}" for word, bound in bounds if bound is not None)
        return ("a number" if self.type == "number" else "a whole number") + said

    @property
    def example(self) -> Any:
        """A valid value, for error messages and the warm-up."""
        if self.is_list:
            return "1,2"
        if self.default is not None or self.choices:
            return self.choices[0] if self.default is None else self.default
        if self.type in {"boolean", "text"}:
            return False if self.type == "boolean" else "text"
        value = self.usual if self.type == "number" else 1
        value = value if self.min is None else max(value, self.min)
        return TYPES[self.type](value if self.max is None else min(value, self.max))

    def schema(self) -> dict[str, Any]:
        """As JSON Schema has it."""
        facts = {"default": self.default, "minimum": self.min, "maximum": self.max}
        facts |= {"enum": list(self.choices) or None, "examples": [self.example]}
        kind = "string" if self.type == "text" else self.type
        return {"type": kind} | {key: fact for key, fact in facts.items() if fact is not None}

    def declared(self, declaration: Mapping[str, Any]) -> Parameter:
        """A copy with one entry of the setting `inputs` applied. Raises ValueError on a clash."""
        kind = declaration.get("kind", self.type)
        bound = "number" if kind == "number" else "integer"
        changes = {
            key: Parameter(bound).parse(declaration[key])
            for key in ("min", "max")
            if key in declaration
        }
        if changes and kind in {"boolean", "text"}:
            raise ValueError("a number, since it has `min` or `max`")
        choices = tuple(map(Parameter(kind).parse, declaration.get("choices", self.choices)))
        result = replace(self, type=kind, choices=choices, **changes)
        if None not in (result.min, result.max) and result.min > result.max:  # type: ignore[operator]
            raise ValueError("a number with a `min` that is not above its `max`")
        default = declaration.get("default", self.default)
        return replace(result, default=None if default is None else result.parse(default))


def type_of(value: object) -> str | None:
    """The one of `TYPES` that a Python type, or a value of it, stands for."""
    return next(
        (name for name, kind in TYPES.items() if value is kind or type(value) is kind), None
    )


def _typed(value: object, kind: str) -> Any:
    if isinstance(value, bytes | bytearray):
        value = value[: 4 * _LONGEST_TEXT + 4].decode("utf-8-sig")
    if not isinstance(value, str | int | float) or len(text := str(value)) > _LONGEST_TEXT:
        raise ValueError
    if kind == "text":
        return text
    if kind == "boolean":
        return values.boolean(text.removesuffix(".0"))
    # A noise level is usually written as a fraction, such as 25/255.
    match = re.fullmatch(rf"({_NUMBER})(?:\s*/\s*({_NUMBER}))?", text[:100].strip())
    if not match or len(text) > 100:
        raise ValueError
    number = float(match[1]) / float(match[2] or 1)
    if not math.isfinite(number) or (kind == "integer" and (number % 1 or abs(number) > 2**53)):
        raise ValueError
    return TYPES[kind](number)


def declarations(value: Any) -> dict[str, dict[str, Any]]:
    """Parses the setting `inputs`. A bare value stands for `{default: VALUE}`."""
    try:
        given = values.mapping(value)
    except ValueError:
        raise ValueError('a mapping, such as "{sigma: {default: 0.1, min: 0, max: 1}}"') from None
    found = {}
    for name, entry in given.items():
        entry = entry if isinstance(entry, dict) else {"default": entry}
        try:
            found[name] = _declaration({values.key_name(key): v for key, v in entry.items()})
        except ValueError as expected:
            raise ValueError(f"a mapping in which {values.quoted(name)} has {expected}") from None
    return found


def _shape(value: object) -> list[int]:
    sides = value if isinstance(value, list) else [0]
    if not all(type(side) is int and side > 0 for side in sides) or math.prod(sides) > 2**26:
        raise ValueError("a list of sides, such as [1, 100]")
    return sides


def _declaration(entry: dict[str, Any]) -> dict[str, Any]:
    parsers = {
        "kind": values.one_of(
            *TYPES, *_PICTURE_KEYS, *_LATENTS, float="number", int="integer", str="text"
        ),
        "shape": _shape,
        "fill": _FILLS,
        "max_side": values.whole_number(8),
    }
    for key in parsers.keys() & entry.keys():
        try:
            entry[key] = parsers[key](entry[key])
        except ValueError as expected:
            raise ValueError(f"a `{key}` that is {expected}") from None
    for kind, keys in _PICTURE_KEYS.items():
        if entry.keys() & keys:
            entry.setdefault("kind", kind)
    allowed = ("kind", "shape", *_PICTURE_KEYS.get(entry.get("kind", ""), _PARAMETER_KEYS))
    if strangers := [key for key in entry if key not in allowed]:
        raise ValueError(f"no key but {', '.join(allowed)}, and so not {strangers[0]!r}")
    if not isinstance(entry.get("choices", []), list):
        raise ValueError("`choices` as a list")
    return entry
