"""Pairs a recurrent network's inputs with the outputs that they get at the next frame."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..backends.pytorch import named_outputs
from ..core.settings import Settings
from ..core.values import nearest, quoted
from ..errors import ModelError, SettingsError, summarise
from .wiring import Feeds, fed_back, parts_of, top_parts

STATE = re.compile(
    r"(prev|past)\w*|\w+_prev|hidden|memory|r\di?|"
    r"(h|c|hidden|rnn|lstm|gru|recurrent|in|input)?_?states?_?(in|\d*)",
    re.IGNORECASE,
)
_DIRECTION = re.compile(
    r"(?<![a-z])((in|out)(put)?|prev|past|next|new|present)(?![a-z])|(?<=\d)[io]$|[\W_]"
)

Pairs = dict[str, Any]


def paired(
    starts: Feeds, result: Any, run: Callable[[Feeds], Any], settings: Settings, is_ordered: bool
) -> Pairs:
    """Empty unless the settings name them or they are plain. Raises ModelError if they do not fit.

    `result` was made from `starts`, in which None is an argument's default. `run` takes others.
    """
    if settings.state:
        pairs = {name: _named(output, result) for name, output in settings.state.items()}
        _require_fit(pairs, starts, result, run)
        return pairs
    for pairs in _guesses(starts, result, is_ordered) if starts else ():
        values = fed_back(pairs, result)
        if all(STATE.fullmatch(name) or not _is_picture(each) for name, each in values.items()):
            with suppress(ModelError):
                second = _require_fit(pairs, starts, result, run)
                # An argument that has a default may be ignored, or be anything.
                if any(each is not None for each in starts.values()) or not _same(result, second):
                    return pairs
    return {}


def _named(output: Any, result: Any) -> Any:
    if isinstance(output, list):
        return [_named(each, result) for each in output]
    names = parts_of(result)
    by_index = {str(index): name for index, name in enumerate(top_parts(result))}
    if (
        found := str(output)
        if str(output) in names and isinstance(output, str)
        else by_index.get(str(output))
    ):
        return found
    raise SettingsError(
        f"The setting state names the output {quoted(output)}, which the network does not have. "
        f"{nearest(str(output), names)} An index counts from 0."
    )


def _guesses(starts: Feeds, result: Any, is_ordered: bool) -> Iterator[Pairs]:
    parts = {name: part for name, part in top_parts(result).items() if named_outputs(part)}

    def stem(name: str) -> str:
        return re.sub(r"^\d*$", "", _DIRECTION.sub("", name.lower()))

    def alike(test: Callable[[str, str], bool]) -> list[Pairs]:
        found = {name: [each for each in parts if test(name, each)] for name in starts}
        is_plain = all(len(each) == 1 for each in found.values())
        pairs = {name: each[0] for name, each in found.items()} if is_plain else {}
        return [pairs] if len(set(pairs.values())) == len(starts) < len(parts) else []

    yield from alike(lambda taken, given: stem(taken) == stem(given) != "")
    yield from alike(lambda taken, given: _shapes(starts[taken]) == _shapes(parts[given]))
    if is_ordered and len(parts) > len(starts):
        spare = [name for name, part in parts.items() if not _is_picture(part)]
        if len(starts) == 1 < len(spare):
            yield dict.fromkeys(starts, spare)
        if len(spare) <= len(starts):  # else they hold features, of which any might be meant
            yield dict(
                zip(
                    starts,
                    spare if len(spare) == len(starts) else list(parts)[-len(starts) :],
                    strict=True,
                )
            )


def _require_fit(pairs: Pairs, starts: Feeds, result: Any, run: Callable[[Feeds], Any]) -> Any:
    """Returns the second frame's result."""
    first = fed_back(pairs, result)

    def differ(name: str, taken: Any, given: Any) -> ModelError:
        return ModelError(
            f"takes its state {name} as {_shapes(taken)}, but gives {pairs[name]} as "
            f"{_shapes(given)}. In the setting `state`, name the output that has its shape."
        )

    spread = [name for name, start in starts.items() if start is not None and start.numel() == 1]
    for name, start in starts.items():
        if start is not None and name not in spread and _shapes(start) != _shapes(first[name]):
            raise differ(name, start, first[name])
    try:
        second = run(first)
        whole = run({name: torch.zeros_like(first[name]) for name in spread}) if spread else result
    except Exception as error:
        given = " and ".join(f"{pairs[name]} {_shapes(first[name])} as {name}" for name in pairs)
        raise ModelError(
            f"fails when it gets {given} ({summarise(error, 120).rstrip('.')}). In the setting "
            "`state`, name the output that has each input's shape."
        ) from error
    for name, value in fed_back(pairs, second).items():
        if _shapes(value) != _shapes(first[name]):
            raise differ(name, first[name], value)
    if not _same(result, whole):
        raise RuntimeError("one zero does not stand for its whole state")
    return second


def _shapes(value: Any) -> str:
    return ", ".join(str(list(each.shape)) for each in named_outputs(value).values())


def _is_picture(value: Any) -> bool:
    is_map = isinstance(value, Tensor) and value.ndim == 4
    return is_map and min(value.shape[1], value.shape[3]) in (1, 3)


def _same(first: Any, second: Any) -> bool:
    pairs: Mapping[str, Tensor] = named_outputs(second)
    return all(
        torch.allclose(each, pairs[name], atol=1e-5) for name, each in named_outputs(first).items()
    )
