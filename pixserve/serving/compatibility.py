"""Finds what a new version of a model would break for those who call the old one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..handlers.core.values import quoted

Facts = Mapping[str, Any]


def breaking_changes(old: Facts, new: Facts) -> Iterator[str]:
    """Each is what `interface_of` returned, or empty for an archive with a handler of its own."""
    if not ("gives" in old and "gives" in new):
        if old.get("is_script") and new.get("is_script"):
            if old.get("takes_files"):
                yield "its script refuses a photo, which the old one answers"
        elif any(each and not each.get("is_script") for each in (old, new)):
            which = "old" if "gives" in new else "new"
            yield f"the {which} one runs code of its own, so nothing shows that they answer alike"
        return
    if old["gives"] != new["gives"]:
        yield f"it gives {new['gives']}, and the old one gives {old['gives']}"
        return
    if old["takes_files"] and not (new["takes_files"] or new.get("is_script")):
        yield "it no longer takes photos"
    if old.get("takes_clips") and not new.get("takes_clips"):
        yield "it no longer takes clips"
    if gone := sorted({*old.get("labels", ())} - {*new.get("labels", ())}):
        yield f"{len(gone)} of the labels are gone, such as {quoted(gone[0])}"
    yield from _inputs(old.get("inputs", {}), new.get("inputs", {}))
    if "tensors_in" in old:
        yield from _tensors_in(old["tensors_in"], new.get("tensors_in", {}))
    yield from _tensors_out(old.get("tensors_out", {}), new.get("tensors_out", {}))


def _inputs(old: Facts, new: Facts) -> Iterator[str]:
    for name, schema in new.items():
        if schema["x-required"] and not old.get(name, {}).get("x-required"):
            yield f"it requires the input {name}"
    for name, schema in old.items():
        if name not in new:
            yield f"the input {name} is gone"
        elif not _accepts_all(new[name], schema):
            now, before = (
                each["description"].split(", as in")[0].lower() for each in (new[name], schema)
            )
            yield f"the input {name} must be {now}, and was {before}"


def _accepts_all(new: Facts, old: Facts) -> bool:
    if any(old.get(key) != new.get(key) for key in ("x-kind", "x-fill")):
        return False
    if old["type"] != new["type"] and (old["type"], new["type"]) != ("integer", "number"):
        return False
    if "enum" in new:
        return "enum" in old and {*old["enum"]} <= {*new["enum"]}
    choices = old.get("enum", ()) if old["type"] != "string" else ()
    low = min(choices, default=old.get("minimum", -math.inf))
    high = max(choices, default=old.get("maximum", math.inf))
    is_within = new.get("minimum", low) <= low and high <= new.get("maximum", high)
    return is_within and _covers(new.get("x-shape"), old.get("x-shape"))


def _tensors_in(old: Facts, new: Facts) -> Iterator[str]:
    if len(old) == len(new) == 1:  # a lone tensor is taken under any name
        new = dict(zip(old, new.values(), strict=True))
    yield from (f"it requires the input {name}" for name in new if name not in old)
    for name, spec in old.items():
        if name not in new:
            yield f"the input {name} is gone"
            continue
        types = spec["dtype"], new[name]["dtype"]
        is_cast = types[0] == types[1] or all(each.startswith("float") for each in types)
        if not (is_cast and _covers(_rows(new[name]), _rows(spec))):
            yield f"the input {name} must be {_shown(new[name])}, and was {_shown(spec)}"


def _tensors_out(old: Facts, new: Facts) -> Iterator[str]:
    if len(old) == 1 < len(new):
        yield "it has several outputs, so that its JSON names each"
    for name, spec in old.items():
        if name not in new:
            yield f"the output {name} is gone"
            continue
        # A side that is free in either may well come out the same.
        shapes = _rows(spec), _rows(new[name])
        differs = None not in shapes and not (_covers(*shapes) or _covers(*shapes[::-1]))
        if differs or spec["dtype"] != new[name]["dtype"]:
            yield f"the output {name} is {_shown(new[name])}, and was {_shown(spec)}"


def _rows(spec: Facts) -> Sequence[int | None] | None:
    """A model with a batch of one is run row by row, and so takes any batch."""
    shape = spec["shape"]
    return [None, *shape[1:]] if shape and len(shape) > 1 and shape[0] == 1 else shape


def _covers(wide: Sequence[int | None] | None, narrow: Sequence[int | None] | None) -> bool:
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(
        w in {None, n} for w, n in zip(wide, narrow, strict=True)
    )


def _shown(spec: Facts) -> str:
    return f"{spec['dtype']} {'×'.join(str(side or '?') for side in spec['shape'] or ())}".strip()
