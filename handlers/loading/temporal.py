"""Finds where a network takes its frames, its time and its state.

A file's shapes or a `forward`'s arguments leave a few ways open, and those are tried in turn.
"""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.failures import explain
from ..core.model import Field, Kind
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.stream import INTERPOLATES, Reach
from ..core.tensors import TensorSpec
from ..core.traits import RANGES
from ..core.values import nearest, quoted
from ..errors import ModelError, SettingsError
from ..images.layout import ImageSpec
from ..images.tensors import to_tensor
from ..samples import PORTRAIT, sample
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
from .binding import RECALL, Bound
from .pairing import STATE, paired
from .programs import Size
from .wiring import PHOTO, Feeds, Sides, Slot, Uniform, Wiring, fed_back

Run = Callable[[Feeds], Any]

_RIFE = ("img0", "img1", "timestep")
_TIME = re.compile(r".*time.*|t|dt|embt", re.IGNORECASE)
_RATIO = "downsample_ratio"
_MATTING_STATE = re.compile(r"r[1-4]i?")
_STACKS = ("NCHW", "NHWC", "NTCHW", "NCTHW", "NTHWC")
_SIDES = (64, 128, 256)
_FACTORS = tuple(Fraction(2) ** power for power in (0, -1, -2, -3, -4, -5, 1, 2))
_MOST_TRIALS, _MOST_SECONDS = 2000, 15.0
_ONE, _PLANE = (1, 1, 1, 1), (1, 1, (2, Fraction(1)), (3, Fraction(1)))


@dataclass(frozen=True)
class Found:
    wiring: Wiring
    photo: TensorSpec | None
    """As if the file took one frame."""
    size: Size
    feeds: Feeds
    """Those of a trial's second frame."""


@dataclass(frozen=True)
class _Ways:
    """How each part of a network's inputs may be meant, the likeliest first."""

    slots: tuple[Slot, ...]
    timers: Sequence[Uniform | None]
    ratios: Sequence[Uniform | None]
    others: Sequence[Sequence[Argument]]
    zeros: Sequence[Sequence[Uniform]]
    state: Sequence[str]
    photo: TensorSpec | None = None
    specs: Sequence[TensorSpec] = ()


def is_asked_for(settings: Settings) -> bool:
    return bool(settings.window or settings.state or settings.task == "interpolate")


def find_wiring(
    run: Run,
    inputs: Sequence[TensorSpec] | nn.Module,
    settings: Settings,
    device: torch.device,
    name: str,
    is_ordered: bool = True,
) -> Found | None:
    """None if the settings ask for nothing, and the network does not plainly see time.

    `is_ordered` is false for a file whose inputs and outputs lie in no meaningful order.
    """
    is_module = isinstance(inputs, nn.Module)
    names = [each.name for each in (declared_by(inputs) if is_module else inputs)]  # type: ignore[arg-type,union-attr]
    if unknown := [each for each in settings.state or () if each not in names]:
        raise SettingsError(
            f"The setting state names {quoted(unknown[0])}, which {name} does not take. "
            f"{nearest(unknown[0], names)}"
        )
    reach = Reach(-settings.window[0], settings.window[1]) if settings.window else Reach()
    if settings.task == "interpolate" or (settings.task == "auto" and {*_RIFE} <= {*names}):
        if settings.window:
            raise SettingsError("A network that interpolates sees two frames. Leave `window` out.")
        reach = INTERPOLATES
    try:
        if isinstance(inputs, nn.Module):
            ways = list(_from_forward(inputs, reach, settings))
        else:
            specs = inputs if is_ordered else sorted(inputs, key=lambda spec: spec.name)
            ways = list(_from_specs(specs, reach, settings, name))
        ways = [each for each in ways if each.state or reach != Reach()]
        return _first_that_works(run, ways, reach, settings, device, name, is_ordered)
    except (ModelError, SettingsError):
        if is_asked_for(settings):
            raise
        return None


def _slots(names: Sequence[str], reach: Reach) -> Iterator[tuple[Slot, ...]]:
    """Each way for the first of these inputs to take the frames."""
    count = reach.before + reach.after + 1
    if len(names) >= count:
        yield from (tuple(Slot(n, axes) for n in names[:count]) for axes in _STACKS[:2])
    for axes, has_time in itertools.product(_STACKS, {False, reach.interpolates}):
        if names and (count > 1 or "T" in axes) and not (has_time and "T" in axes):
            yield (Slot(names[0], axes, count, has_time),)


def _time_among(names: Sequence[str], slots: Sequence[Slot], reach: Reach) -> list[str]:
    """The input that takes the time, if one of its own should."""
    if not reach.interpolates or slots[0].has_time:
        return []
    return (list(filter(_TIME.fullmatch, names)) or [*names] * (len(names) == 1) or [""])[:1]


def _from_specs(
    specs: Sequence[TensorSpec], reach: Reach, settings: Settings, name: str
) -> Iterator[_Ways]:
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
        raise _misfit(f"{name} takes {' and '.join(map(str, specs))}", reach, settings)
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
        numbers = [
            [Uniform(n, sides) for n in names for sides in _sides_of(by_name[n], size)[:1]]
            or [None]
            for names in (timers, [_RATIO] * (_RATIO in by_name))
        ]
        others = [
            [argument_from(spec, ImageSpec(photo, "NCHW"), settings)]
            for spec in rest
            if spec.name not in (*timers, _RATIO)
        ]
        zeros = [[Uniform(s.name, sides) for sides in _sides_of(s, size, True)] for s in state]
        yield _Ways(slots, *numbers, others, zeros, [s.name for s in state], photo, specs)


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


def _from_forward(module: nn.Module, reach: Reach, settings: Settings) -> Iterator[_Ways]:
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
        maps = [(1, n, (2, f), (3, f)) for f in _FACTORS for n in widths if n > 0]
        yield _Ways(
            slots,
            [Uniform(name, sides) for name in timers for sides in forms] or [None],
            [Uniform(_RATIO, None) if _RATIO in rest else None],
            list(filter(None, others)),
            [[Uniform(name, sides) for sides in (_ONE, *maps)] for name in state if name in needed],
            state,
        )


def _wirings(ways: _Ways, reach: Reach, settings: Settings) -> Iterator[Wiring]:
    specs = {spec.name: spec for spec in ways.specs}

    def number(name: str, found: Parameter, needed: bool) -> Argument:
        declaration = (settings.inputs or {}).get(name, {})
        if name in (settings.model_args or {}) and name in specs:
            declaration = {"default": (settings.model_args or {})[name], **declaration}
        field = parameter_field(name, declaration, found, needed)
        return Argument(replace(field, spec=specs.get(name)), Form.PYTHON)

    frames = [f"#frame{n:+}" if n else PHOTO for n in range(-reach.before, reach.after + 1)]
    if reach.interpolates:  # a caller can give it with a still
        frames[1] = ways.slots[1].name if len(ways.slots) > 1 else _RIFE[1]
    planes = [
        Argument(Field(name, Kind.PICTURE, specs.get(name), is_aligned=True), Form.PLANE)
        for name in frames
        if name != PHOTO
    ]
    is_known = reach.interpolates or (ways.state and all(map(_MATTING_STATE.fullmatch, ways.state)))
    # States mostly have one size, or else each has half the one before.
    starts = itertools.chain(
        zip(*ways.zeros, strict=False) if ways.zeros else [()],
        itertools.product(*ways.zeros) if len(ways.zeros) > 1 else (),
    )
    for zeros in starts:
        for timer, ratio, *others in itertools.product(ways.timers, ways.ratios, *ways.others):
            time_name = timer.name if timer else _RIFE[2] * reach.interpolates
            further = [*planes, *others]
            further += (
                [number(time_name, Parameter(min=0, max=1, usual=0.5), True)] if time_name else []
            )
            further += [number(_RATIO, Parameter(min=0.01, max=1), False)] if ratio else []
            yield Wiring(
                *(reach, ways.slots, tuple(frames), time_name, tuple(further), tuple(others)),
                *(timer, ratio, zeros),
                usual_range="0..1" if is_known else None,
            )


def _first_that_works(
    run: Run,
    all_ways: Sequence[_Ways],
    reach: Reach,
    settings: Settings,
    device: torch.device,
    name: str,
    is_ordered: bool,
) -> Found | None:
    faults, deadline = list[Exception](), time.monotonic() + _MOST_SECONDS
    for side, ways in itertools.product(_SIDES, all_ways):
        image = ways.photo and ImageSpec(ways.photo, "NCHW")
        fixed = settings.input_height_and_width or (image.size if image else None)
        if fixed and side != _SIDES[0]:
            continue
        trial = _Trial(run, ways, fixed or (side, side), settings, device, is_ordered)
        for wiring in itertools.islice(_wirings(ways, reach, settings), _MOST_TRIALS):
            try:
                return trial.settled(wiring)
            except SettingsError:
                raise
            except Exception as error:
                faults.append(error)
            if time.monotonic() > deadline:
                break
    if not is_asked_for(settings):
        return None
    # One of our own says more, since the network has then run.
    if fault := next((each for each in faults if isinstance(each, _Unfit)), None):
        raise ModelError(f"{name} {fault}")
    cause = (
        f"{name} fails ({explain(faults[0]).rstrip('.')})" if faults else f"{name} takes no time"
    )
    raise _misfit(cause, reach, settings) from (faults[0] if faults else None)


class _Unfit(Exception):
    """Its text follows the network's name."""


@dataclass(frozen=True)
class _Trial:
    run: Run
    ways: _Ways
    size: Size
    settings: Settings
    device: torch.device
    is_ordered: bool

    def settled(self, wiring: Wiring) -> Found:
        """The wiring with its state and its pictures. Raises if it is not the network's."""
        first = self._feeds(wiring)
        result = self._result(first)
        pictures = self._pictures(wiring, result)
        if not pictures:
            shapes = ", ".join(str(tuple(each.shape)) for each in named_outputs(result).values())
            raise ModelError(f"for frames of {self.size[1]}x{self.size[0]} it returns {shapes}")
        wiring = self._with_time_axis(replace(wiring, pictures=pictures), result)
        first, state = self._feeds(wiring), self.ways.state
        starts = {name: first.get(name) for name in state}
        try:
            pairs = paired(
                starts,
                result,
                lambda given: self._result(first | given),
                self.settings,
                self.is_ordered,
            )
        except ModelError as error:
            raise _Unfit(error) from error
        if state and not pairs and (wiring.reach == Reach() or wiring.zeros):
            raise _Unfit(
                f"takes {', '.join(state)}, and no output is plainly the next frame's. Name each, "
                f"as in `--set 'state={{{state[0]}: 1}}'`."
            )
        kept = {n for each in pairs.values() for n in (each if type(each) is list else [each])}
        if self.settings.output is None:
            pictures = {n: axes for n, axes in pictures.items() if n not in kept} or pictures
        further = [
            Argument(Field(spec.name, Kind.TENSOR, spec, required=False), Form.TENSOR, spec=spec)
            for spec in self.ways.specs
            if spec.name in pairs
        ]
        further += [Argument(Field(RECALL, Kind.TENSOR, required=False), Form.PYTHON)] * bool(pairs)
        wiring = replace(
            wiring,
            reach=replace(wiring.reach, is_recurrent=bool(pairs)),
            further=(*wiring.further, *further),
            state=pairs,
            pictures=pictures,
        )
        feeds = self._feeds(wiring, moves=True) | fed_back(pairs, result)
        return Found(wiring, self.ways.photo, self.size, feeds)

    def _photo(self) -> Tensor:
        return to_tensor(sample(PORTRAIT, *self.size), "0..1", self.device).contiguous()

    def _feeds(self, wiring: Wiring, moves: bool = False) -> Feeds:
        image, further = Bound(nn.Identity(), wiring.further, "0..1").unpack(self._photo())
        for place, name in enumerate(wiring.frames, -wiring.reach.before) if moves else ():
            further[name] = image.roll(place, 3)
        return wiring.feeds(image, further)

    @torch.inference_mode()
    def _result(self, feeds: Feeds) -> Any:
        return self.run({k: v.clone() if isinstance(v, Tensor) else v for k, v in feeds.items()})

    def _pictures(self, wiring: Wiring, result: Any) -> dict[str, str]:
        is_matte, found = self.settings.task == "mask", {}
        own = wiring.slots[0].axes
        layouts = sorted(_STACKS, key=lambda axes: axes not in (own, own.replace("T", "")))
        for (name, output), axes in itertools.product(named_outputs(result).items(), layouts):
            sides = dict(zip(axes, output.shape, strict=False))
            if output.ndim != len(axes) or sides.get("T", 1) not in (1, len(wiring.frames)):
                continue
            scale = sides["H"] // self.size[0]
            is_whole = (sides["H"], sides["W"]) == (scale * self.size[0], scale * self.size[1])
            if is_whole and sides["N"] == 1 and sides["C"] in ((1,) if is_matte else (1, 3, 4)):
                found.setdefault(name, axes)
        low, high = RANGES[self.settings.output_range or "0..1"]
        for name in found if is_matte else ():
            if (named_outputs(result)[name] - (low + high) / 2).abs().max() > high - low:
                raise _Unfit(
                    f"gives a matte, {name}, far outside {low:g}..{high:g}. Set "
                    "`output_range`, or end the network with a sigmoid."
                )
        return found

    def _with_time_axis(self, wiring: Wiring, result: Any) -> Wiring:
        """Three frames of three colours fit either way round, but only one keeps the colours."""
        (slot, *_), name = wiring.slots, next(iter(wiring.pictures))
        if (slot.axes, slot.count) != ("NTCHW", 3):
            return wiring
        turned = {
            n: "NCTHW" if "T" in each and named_outputs(result)[n].shape[1:3] == (3, 3) else each
            for n, each in wiring.pictures.items()
        }
        other = replace(wiring, slots=(replace(slot, axes="NCTHW"),), pictures=turned)

        def likeness(tried: Wiring) -> float:
            output = named_outputs(self._result(self._feeds(tried, moves=True)))[name]
            made = tried.picture(output, tried.pictures[name]).float()
            pair = nn.functional.adaptive_avg_pool2d(made, self.size), self._photo()
            colours = [(each[:, :3] - each[:, :3].mean(1, keepdim=True)).flatten() for each in pair]
            return (
                float(np.nan_to_num(torch.cosine_similarity(*colours, 0).item()))
                if made.shape[1] > 1
                else 0
            )

        return other if likeness(other) > max(0.5, likeness(wiring)) else wiring


def _misfit(found: str, reach: Reach, settings: Settings) -> SettingsError:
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
