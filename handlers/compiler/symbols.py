"""Numbers that stand for a picture's sides and for parameters, so that one trace serves them all.

A network gets them as torch's `SymInt` and `SymFloat`. Arithmetic on them is recorded. Whenever
Python needs an answer, as in an `if`, the answer becomes a guard, and the trace holds wherever its
guards do. torch's own symbols would do this too, but importing their algebra takes a second.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partialmethod
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Arguments = Mapping[str, int | float]

_FAR = 3840
"""A multiple of every usual stride and window, so that adding it leaves a padding as it is."""
_INFIX: dict[str, tuple[str, Callable[..., Any]]] = {
    **dict.fromkeys(["truediv", "int_truediv", "float_truediv"], ("/", operator.truediv)),
    **dict.fromkeys(["floordiv", "int_floordiv"], ("//", operator.floordiv)),
    **dict.fromkeys(["pow", "float_pow", "pow_by_natural"], ("**", operator.pow)),
    **dict.fromkeys(["and_", "sym_and"], ("&", operator.and_)),
    **dict.fromkeys(["or_", "sym_or"], ("|", operator.or_)),
    **{
        name: (sign, getattr(operator, name))
        for name, sign in zip(
            ("add", "sub", "mul", "mod", "eq", "ne", "lt", "le", "gt", "ge"),
            ("+", "-", "*", "%", "==", "!=", "<", "<=", ">", ">="),
            strict=True,
        )
    },
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: function for name, (_, function) in _INFIX.items()},
    **{"sym_min": min, "sym_max": max, "sym_float": float, "sym_not": operator.not_},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "sym_int": math.trunc},
    **{"neg": operator.neg, "abs": abs, "sym_sqrt": math.sqrt},
}
_NEUTRAL = {"add": 0, "mul": 1, "floordiv": 1, "int_floordiv": 1}


class Pinned(Exception):
    """The network needs the very value of an argument, so the trace holds for no other."""


class Symbols:
    """The arithmetic and the guards of one trace."""

    def __init__(self) -> None:
        self.all: list[Symbol] = []
        self.guards: dict[int, Any] = {}
        """What a symbol must come to, by its place in `all`."""
        self.pinned = frozenset[str]()
        """Kept here as well, because a network may swallow the error."""
        self._known: dict[tuple[Any, ...], Symbol] = {}
        self._hints, self._steps = list[Any](), list[tuple[int, Any, int, int | None]]()
        self._arguments: dict[str, int] = {}

    def argument(self, name: str, value: float) -> Any:
        symbol = self.made(name, (), value, frozenset([name]))
        self._arguments[name] = symbol.index
        return torch.SymInt(symbol) if isinstance(value, int) else torch.SymFloat(symbol)

    def made(
        self, op: str, operands: tuple[Symbol, ...], hint: Any, names: frozenset[str]
    ) -> Symbol:
        key = op, operands, hint, type(hint)
        if key not in self._known:
            self.all.append(symbol := Symbol(self, op, operands, hint, names))
            self._known[key], places = symbol, [each.index for each in operands]
            self._hints.append(hint)
            if places:
                self._steps.append((symbol.index, _FUNCTIONS[op], *[*places, None][:2]))  # type: ignore[arg-type]
        return self._known[key]

    def bind(self, arguments: Arguments) -> Sizes | None:
        """None if a guard fails, so that these arguments need another trace."""
        values = self._hints.copy()
        for name, index in self._arguments.items():
            values[index] = arguments[name]
        try:
            for index, function, x, y in self._steps:
                values[index] = function(values[x]) if y is None else function(values[x], values[y])
        except (ArithmeticError, ValueError):  # the network will say so itself
            return None
        holds = [values[index] for index in self.guards] == list(self.guards.values())
        return Sizes(values) if holds else None


class Sizes:
    """Gives each symbol its number for one picture. Anything else passes unchanged."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def __call__(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([each if type(each) is int else self(each) for each in value])
        return self._values[value.node.index] if type(value) in SYMBOLIC else value


class Symbol:
    """What torch calls a `SymNode`. Its methods have the names that torch calls."""

    def __init__(
        self,
        table: Symbols,
        op: str,
        operands: tuple[Symbol, ...],
        hint: Any,
        names: frozenset[str],
    ) -> None:
        self.table, self.index, self.op, self.operands = table, len(table.all), op, operands
        self.hint, self.names = hint, names
        """Its value in the trace, and the arguments that it depends on."""

    def _apply(self, op: str, *others: Symbol) -> Symbol:
        operands, last = (self, *others), (self, *others)[-1]
        if any(each.table is not self.table for each in others):
            raise RuntimeError("it keeps a size from an earlier picture")
        hint = _FUNCTIONS[op](*(each.hint for each in operands))
        if not (names := self.names | last.names) or (last is self and op in {"eq", "ne"}):
            return self._constant(hint)
        if op in {"add", "mul"} and not self.names:
            return last._apply(op, self)
        if not last.names and isinstance(hint, int):  # so that a plain layer keeps its input's size
            if op == "sub":
                return self._apply("add", self._constant(-last.hint))
            if op == self.op == "add" and not self.operands[1].names:
                total = self._constant(self.operands[1].hint + last.hint)
                return self.operands[0]._apply(op, total)
            if _NEUTRAL.get(op) == last.hint:
                return self
        return self.table.made(op, operands, hint, names)

    def _constant(self, value: Any) -> Symbol:
        return self.table.made("constant", (), value, frozenset())

    def _guard(self, *_: object) -> Any:
        if self.names and not self.is_bool() and self._far_away({}) != self.hint:
            self.table.pinned |= self.names
            raise Pinned
        self.table.guards[self.index] = self.hint
        return self.hint

    def _far_away(self, known: dict[Symbol, Any]) -> Any:
        if self not in known:
            operands = [each._far_away(known) for each in self.operands]
            own = self.hint + _FAR * bool(self.names)
            known[self] = _FUNCTIONS[self.op](*operands) if operands else own
        return known[self]

    def __format__(self, _: str) -> Any:
        parts = [f"({each})" if each.op in _INFIX else f"{each}" for each in self.operands]
        if self.op in _INFIX:
            return f" {_INFIX[self.op][0]} ".join(parts)
        if parts:
            return f"{self.op.removeprefix('sym_')}({', '.join(parts)})"
        return self.op if self.names else repr(self.hint)

    def _text(self) -> Any:
        """A network may use a size in the key of a cache."""
        return repr(self._guard())

    def _is(self, kind: type) -> bool:
        return type(self.hint) is kind

    def is_bool(self) -> bool:
        return self._is(bool)

    def is_constant(self) -> bool:
        return not self.names

    def maybe_as_int(self) -> Any:
        return None if self.names else self.hint

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def statically_known_true(self, *_: object) -> bool:
        return not self.names and bool(self.hint)

    def clone(self) -> Symbol:
        return self

    is_int, is_float = partialmethod(_is, int), partialmethod(_is, float)
    wrap_int = wrap_float = wrap_bool = _constant
    int_ = bool_ = guard_int = guard_float = guard_bool = _guard
    expect_true = expect_size = guard_size_oblivious = guard_or_false = guard_or_true = _guard
    _graph_repr = _text


Symbol.str = Symbol._text  # type: ignore[attr-defined]
for _op in _FUNCTIONS:
    setattr(Symbol, _op, partialmethod(Symbol._apply, _op))


def hint(value: Any) -> Any:
    """A number as it is in the trace. No guard is added, so no decision may rest on it."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def pinned(value: Any) -> Any:
    """A plain number, with the guard that this takes."""
    return value.node.guard_int() if isinstance(value, SYMBOLIC) else value
