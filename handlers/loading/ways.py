"""Lists the ways in which a network may take its frames, its time and its state."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from torch import nn

from ..core.model import Field, Kind
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.stream import Reach
from ..core.tensors import TensorSpec
from ..errors import SettingsError
from ..images.layout import ImageSpec
from .arguments import (
    Argument,
    Form,
    argument_from,
    declared_by,
    guesses_for,
    is_secondary,
    optional_tensors,
    parameter_field,
)
from .pairing import STATE
from .wiring import PHOTO, Sides, Slot, Uniform, Wiring

RIFE = ("img0", "img1", "timestep")
STACKS = ("NCHW", "NHWC", "NTCHW", "NCTHW", "NTHWC")
_TIME = re.compile(r".*time.*|t|dt|embt", re.IGNORECASE)
_RATIO = "downsample_ratio"
_MATTING_STATE = re.compile(r"r[1-4]i?")
_FACTORS = tuple(Fraction(2) ** power for power in (0, -1, -2, -3, -4, -5, 1, 2))
_ONE: Sides = (1, 1, 1, 1)
_PLANE: Sides = (1, 1, (2, Fraction(1)), (3, Fraction(1)))


@dataclass(frozen=True)
class Ways:
    """How each part of a network's inputs may be meant, the likeliest first."""

    slots: tuple[Slot, ...]
    timers: Sequence[Uniform | None]
    ratio: Uniform | None
    others: Sequence[Sequence[Argument]]
    zeros: Sequence[Sequence[Uniform]]
    state: Sequence[str]
    photo: TensorSpec | None = None
    specs: Sequence[TensorSpec] = ()


def _slots(names: Sequence[str], reach: Reach) -> Iterator[tuple[Slot, ...]]:
    """Each way for the first of these inputs to take the frames."""
    count = reach.before + reach.after + 1
    if len(names) >= count:
        yield from (tuple(Slot(n, axes) for n in names[:count]) for axes in STACKS[:2])
    for axes, has_time in itertools.product(STACKS, {False, reach.interpolates}):
        if names and (count > 1 or "T" in axes) and not (has_time and "T" in axes):
            yield (Slot(names[0], axes, count, has_time),)


def _time_among(names: Sequence[str], slots: Sequence[Slot], reach: Reach) -> list[str]:
    """The input that takes the time, if one of its own should."""
    if not reach.interpolates or slots[0].has_time:
        return []
    return (list(filter(_TIME.fullmatch, names)) or [*names] * (len(names) == 1) or [""])[:1]


def from_specs(
    specs: Sequence[TensorSpec], reach: Reach, settings: Settings, name: str
) -> Iterator[Ways]:
    def fits(slot: Slot) -> bool:
        due = (
            {"C": 3, "T": slot.count} if "T" in slot.axes else {"C": 3 * slot.count + slot.has_time}
        )
        shape = by_name[slot.name].shape or ()
        sides = dict(zip(slot.axes, shape, strict=False))
        is_free = all(sides.get(axis) is None for axis in "HW")
        return (
            len(shape) == len(slot.axes)
            and sides["N"] in (1, None)
            and all(
                sides[axis] == side or (is_free and sides[axis] is None)
                for axis, side in due.items()
            )
        )

    def is_state(spec: TensorSpec) -> bool:
        if settings.state or len(spec.shape or ()) < 2 or spec.name in (settings.inputs or ()):
            return spec.name in (settings.state or ())
        is_map = len(spec.shape or ()) > 3 and not set(spec.shape or ()) <= {1, None}
        return bool(STATE.fullmatch(spec.name)) or (is_map and not ImageSpec.of(spec))

    by_name = {spec.name: spec for spec in specs}
    maps = [
        s.name for s in specs if len(s.shape or ()) > 3 and s.name not in (settings.state or ())
    ]
    maps.sort(
        key=lambda each: is_secondary(each) or bool(STATE.fullmatch(each) and not reach.before)
    )
    found = (each for start in range(len(maps)) for each in _slots(maps[start:], reach))
    fitting = [slots for slots in found if all(map(fits, slots))]
    if not fitting:
        raise misfit(f"{name} takes {' and '.join(map(str, specs))}", reach, settings)
    for slots in (each for each in fitting if each[0].name == fitting[0][0].name):
        own, axes = by_name[slots[0].name], slots[0].axes
        size = [(own.shape or ())[axes.index(axis)] for axis in "HW"]
        photo = replace(own, shape=(1, 3, *size))
        rest = [spec for spec in specs if spec.name not in {slot.name for slot in slots}]
        state = list(filter(is_state, rest))
        rest = [spec for spec in rest if spec not in state]
        timers = _time_among([spec.name for spec in rest], slots, reach)
        if "" in timers:
            continue
        timer, ratio = (
            Uniform(name, _sides_of(by_name[name], size)[0]) if name in by_name else None
            for name in ("".join(timers), _RATIO)
        )
        others = [
            [argument_from(spec, ImageSpec(photo, "NCHW"), settings)]
            for spec in rest
            if spec.name not in (*timers, _RATIO)
        ]
        zeros = [[Uniform(s.name, sides) for sides in _sides_of(s, size, True)] for s in state]
        yield Ways(slots, [timer], ratio, others, zeros, [s.name for s in state], photo, specs)


def _sides_of(
    spec: TensorSpec, size: Sequence[int | None], may_spread: bool = False
) -> list[Sides]:
    """A map's sides follow the frame's. With `may_spread`, one value may stand for all of it."""
    shape = [1 if (axis, side) == (0, None) else side for axis, side in enumerate(spec.shape or ())]
    found: list[Sides] = [tuple(side or 1 for side in shape)]
    for axis in (len(shape) - 2, len(shape) - 3) if len(shape) > 3 else ():
        height, width = shape[axis : axis + 2]
        factors: Sequence[Fraction] = _FACTORS if height is width is None else ()
        if (
            size[0]
            and size[1]
            and height
            and width
            and height > 1
            and height * size[1] == width * size[0]
        ):
            factors = [Fraction(height, size[0])]  # a trace's example, which need not bind
        maps = [(*found[0][:axis], (2, f), (3, f), *found[0][axis + 2 :]) for f in factors]
        if maps:
            return [*found * (may_spread and None in shape), *maps]
    return found


def from_forward(module: nn.Module, reach: Reach, settings: Settings) -> Iterator[Ways]:
    declared = {each.name: each for each in declared_by(module) if each.name != "align_corners"}
    needed = [name for name, each in declared.items() if each.is_needed]
    optional = [name for name in optional_tensors(module) if not is_secondary(name)]
    layers = (each.shape for each in module.parameters() if each.ndim == 4)
    widths = dict.fromkeys(n for made, taken, *_ in layers for n in (made, taken, taken - 3))
    first = [name for name in needed or list(declared)[:1] if name not in (settings.state or ())]
    for slots in _slots(first, reach):
        rest = [name for name in declared if name not in {slot.name for slot in slots}]
        unknown = [name for name in rest if name not in (settings.inputs or ()) and name != _RATIO]
        named = [n for n in unknown if STATE.fullmatch(n) and (n in needed or n in optional)]
        state = list(settings.state or named or (n for n in unknown if n in optional))
        state = [name for name in state if not (reach.interpolates and _TIME.fullmatch(name))]
        rest = [name for name in rest if name not in state]
        timers = _time_among([n for n in rest if n in needed or _TIME.fullmatch(n)], slots, reach)
        if "" in timers:
            continue
        forms: list[Sides | None] = [_ONE, None, _PLANE]
        if any(declared[name].is_number for name in timers):
            forms = [None, _ONE, _PLANE]
        others = [guesses_for(declared[n], settings) for n in rest if n not in (*timers, _RATIO)]
        maps: list[Sides] = [(1, n, (2, f), (3, f)) for f in _FACTORS for n in widths if n > 0]
        yield Ways(
            slots,
            [Uniform(name, sides) for name in timers for sides in forms] or [None],
            Uniform(_RATIO, None) if _RATIO in rest else None,
            list(filter(None, others)),
            [[Uniform(name, sides) for sides in (_ONE, *maps)] for name in state if name in needed],
            state,
        )


def wirings(ways: Ways, reach: Reach, settings: Settings) -> Iterator[Wiring]:
    specs = {spec.name: spec for spec in ways.specs}

    def number(name: str, found: Parameter, needed: bool) -> Argument:
        declaration = (settings.inputs or {}).get(name, {})
        if name in (settings.model_args or {}) and name in specs:
            declaration = {"default": (settings.model_args or {})[name], **declaration}
        field = parameter_field(name, declaration, found, needed)
        return Argument(replace(field, spec=specs.get(name)), Form.PYTHON)

    frames = [f"#frame{n:+}" if n else PHOTO for n in range(-reach.before, reach.after + 1)]
    if reach.interpolates:  # a caller can give it with a still
        frames[1] = ways.slots[1].name if len(ways.slots) > 1 else RIFE[1]
    planes = [
        Argument(Field(name, Kind.PICTURE, specs.get(name), is_aligned=True), Form.PLANE)
        for name in frames
        if name != PHOTO
    ]
    is_known = reach.interpolates or (ways.state and all(map(_MATTING_STATE.fullmatch, ways.state)))
    # Several states mostly have one shape.
    starts = itertools.chain(
        zip(*ways.zeros, strict=False) if ways.zeros else [()],
        itertools.product(*ways.zeros) if len(ways.zeros) > 1 else (),
    )
    time = next((each.name for each in ways.timers if each), RIFE[2] * reach.interpolates)
    numbers = [number(time, Parameter(min=0, max=1, usual=0.5), True)] if time else []
    numbers += [number(_RATIO, Parameter(min=0.01, max=1), False)] if ways.ratio else []
    for zeros in starts:
        for timer, others in itertools.product(ways.timers, itertools.product(*ways.others)):
            yield Wiring(
                *(reach, ways.slots, tuple(frames), time, (*planes, *others, *numbers), others),
                *(timer, ways.ratio, zeros),
                usual_range="0..1" if is_known else None,
            )


def misfit(found: str, reach: Reach, settings: Settings) -> SettingsError:
    count = reach.before + reach.after + 1
    if reach.interpolates:
        return SettingsError(
            f"task=interpolate needs two RGB frames and a time, as three inputs or stacked as 7 "
            f"channels, but {found}. Export it with those, or leave `task` at auto."
        )
    if settings.window:
        return SettingsError(
            f"The setting window={list(settings.window)} stands for {count} frames, as {3 * count} "
            f"channels, on an axis of {count} or as {count} inputs, but {found}. Give the window "
            "that it was trained with."
        )
    return SettingsError(
        f"With the setting state, {found}. Check that `state` names each of its states, and set "
        "`window` if it takes several frames, as in `--set 'window=[-1, 0]'`."
    )
