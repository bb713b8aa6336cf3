"""Finds where a network takes its frames, its time and its state.

A file's shapes or a `forward`'s arguments leave a few ways open, and those are tried in turn.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.pytorch import named_outputs
from ..core.failures import explain
from ..core.model import Field, Kind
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
    declared_by,
)
from .binding import RECALL, Bound
from .pairing import STATE, paired
from .programs import Size
from .ways import RIFE, STACKS, Ways, from_forward, from_specs, misfit, wirings
from .wiring import Feeds, Wiring, fed_back

Run = Callable[[Feeds], Any]

_SIDES = (64, 128, 256)
_MOST_TRIALS, _MOST_SECONDS = 2000, 15.0


@dataclass(frozen=True)
class Found:
    wiring: Wiring
    photo: TensorSpec | None
    """As if the file took one frame."""
    size: Size
    feeds: Feeds
    """Those of a trial's second frame."""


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
    names = [
        each.name for each in (declared_by(inputs) if isinstance(inputs, nn.Module) else inputs)
    ]
    if unknown := [each for each in settings.state or () if each not in names]:
        raise SettingsError(
            f"The setting state names {quoted(unknown[0])}, which {name} does not take. "
            f"{nearest(unknown[0], names)}"
        )
    reach = Reach(-settings.window[0], settings.window[1]) if settings.window else Reach()
    if settings.task == "interpolate" or (settings.task == "auto" and {*RIFE} <= {*names}):
        if settings.window:
            raise SettingsError("A network that interpolates sees two frames. Leave `window` out.")
        reach = INTERPOLATES
    try:
        if isinstance(inputs, nn.Module):
            ways = list(from_forward(inputs, reach, settings))
        else:
            specs = inputs if is_ordered else sorted(inputs, key=lambda spec: spec.name)
            ways = list(from_specs(specs, reach, settings, name))
        ways = [each for each in ways if each.state or reach != Reach()]
        return _first_that_works(run, ways, reach, settings, device, name, is_ordered)
    except (ModelError, SettingsError):
        if is_asked_for(settings):
            raise
        return None


def _first_that_works(
    run: Run,
    all_ways: Sequence[Ways],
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
        for wiring in itertools.islice(wirings(ways, reach, settings), _MOST_TRIALS):
            try:
                return trial.settled(wiring)
            except SettingsError:
                raise
            except Exception as error:
                faults.append(error)
            if time.monotonic() > deadline:
                break
        if any(isinstance(each, _Unfit) for each in faults):  # it has taken its frames
            break
    if not is_asked_for(settings):
        return None
    # One of our own says more, since the network has then run.
    if fault := next((each for each in faults if isinstance(each, _Unfit)), None):
        raise ModelError(f"{name} {fault}")
    cause = (
        f"{name} fails ({explain(faults[0]).rstrip('.')})" if faults else f"{name} takes no time"
    )
    raise misfit(cause, reach, settings) from (faults[0] if faults else None)


class _Unfit(Exception):
    """Its text follows the network's name."""


@dataclass(frozen=True)
class _Trial:
    run: Run
    ways: Ways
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
        is_needed = wiring.reach == Reach() or wiring.zeros or any(map(STATE.fullmatch, state))
        if state and is_needed and not pairs:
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
        is_matte, found = self.settings.task == "mask", dict[str, str]()
        own = wiring.slots[0].axes
        layouts = sorted(STACKS, key=lambda axes: axes not in (own, own.replace("T", "")))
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
            ours, theirs = ((each - each.mean(1, keepdim=True)).flatten() for each in pair)
            return float(torch.cosine_similarity(ours, theirs, 0)) if made.shape[1] == 3 else 0

        return other if likeness(other) > max(0.5, likeness(wiring)) else wiring
