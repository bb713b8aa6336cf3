"""Runs several models in turn. Between them, pictures stay on their device, at 16 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image

from ..core.limits import Limits
from ..core.model import Call, Control, Field, Kind, Options, Signature, Values
from ..core.options import NO_TRIM_IN_CLIPS
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.stream import Reach, Stream
from ..core.traits import Traits
from ..core.values import nearest, quoted
from ..errors import BadRequest, ModelError, SettingsError
from ..images.frames import Frames, inverted, joined
from ..images.layout import ImageSpec
from ..images.picture import Picture
from ..images.reading import resized_note
from ..images.resample import size_within
from ..images.resizing import resize
from ..loading.source import Source, Step
from ..wire.inputs import SCENE, read_input
from ..wire.options import OPTION_NAMES, cuts_out, with_background
from .base import BatchedModel
from .pictures import PictureModel
from .tensors import TensorModel

REQUEST = "request"
_PHOTO = (REQUEST, "image")
_PICTURES = (Kind.PICTURE, Kind.MASK)
_STEP_OPTIONS = OPTION_NAMES - {"format", "quality", "metadata", "strict", "frames", "smoothing"}
_STEP_OPTIONS -= {"fps", "target_bytes"}
_NOTES, _NOWHERE = ("", "notes"), ("", "")

Origin = tuple[str, str]
"""A step's name or `request`, and the name of one of its values."""
Made = dict[Origin, Any]


@dataclass
class _Link:
    """A step, with the origin of each of its model's inputs."""

    name: str
    model: BatchedModel
    options: Options
    is_function: bool
    defaults: Values = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    scene: Values = field(default_factory=dict)
    """The picture that is its background, if it has one."""


class Chain(PictureModel):
    def __init__(self, source: Source, settings: Settings, models: Sequence[BatchedModel]) -> None:
        super().__init__(source, settings)
        self.threads = max(model.threads for model in models)
        self._links: list[_Link] = []
        self._requested: dict[str, Field] = {"image": Field("image", Kind.PICTURE)}
        self._made: dict[Origin, Field] = {}
        self._latest = _PHOTO
        """The picture that the next step gets, unless it asks for another."""
        for step, model in zip(source.steps, models, strict=True):
            try:
                self._add(step, model)
            except (BadRequest, SettingsError) as error:
                raise SettingsError(f"The chain's step {step.name}: {error}") from None
        if not models[-1].signature.gives(Kind.PICTURE):
            raise ModelError(
                f"The chain's last step, {source.steps[-1].name}, makes no picture. "
                "Add one that does, such as `function: FILE.py:NAME`."
            )
        used = {origin[0] for link in self._links for origin in link.origins.values()}
        if idle := [link.name for link in self._links[:-1] if link.name not in used]:
            raise SettingsError(
                f"No later step uses the result of the chain's step {idle[0]}. Name it in one, "
                f"as in `from: {{INPUT: {idle[0]}}}`, or remove it."
            )
        self._check_time()
        reaches = [model.signature.stages[0] for model in models]
        self._starts = [n for n, reach in enumerate(reaches) if not n or reach != Reach()]
        """The first step of each stage."""
        obstacles = [model.signature.why_no_clips for model in models]
        obstacles += [NO_TRIM_IN_CLIPS for link in self._links if link.options.trim]
        draws = not any(_PHOTO in link.origins.values() for link in self._links)
        self.signature = Signature(
            tuple(self._requested.values())[draws:],
            (Field("image", Kind.PICTURE),),
            tuple(reaches[start] for start in self._starts),
            next(filter(None, obstacles), ""),
            "generate" * draws,
        )
        scale = math.prod(model.limits.traits.scale for model in models)
        is_resized = any(link.options != Options() for link in self._links)
        # Each step checks its own result too. This refuses a request before any of them has run.
        self.limits = Limits(settings, Traits("0..1", 1 if is_resized else scale))

    def share_machine(self, workers: int) -> None:
        for link in self._links:
            link.model.share_machine(workers)
        self.threads = max(link.model.threads for link in self._links)

    def seconds_a_pixel(self) -> float | None:
        total, pixels = 0.0, 1
        for link in self._links:
            if link.options != Options() or link.model.settings.max_side:
                break  # from here on, the time no longer follows the photo's size
            total += pixels * (link.model.seconds_a_pixel() or 0)
            pixels *= link.model.limits.traits.scale**2
        return total or None

    def benchmark(self, side: int) -> dict[str, Any]:
        raise SettingsError("Each step of a chain has its own runtimes. Give one step's model.")

    def describe(self) -> dict[str, Any]:
        steps = {link.name: link.model.describe() for link in self._links}
        warnings = [
            f"{name}: {text}" for name, facts in steps.items() for text in facts["warnings"]
        ]
        task = self.signature.task or "pictures"
        return {"task": task, "architecture": "chain", "steps": steps, "warnings": warnings}

    def device_for(self, photo: Frames) -> torch.device | None:
        models = (link.model for link in self._links if isinstance(link.model, PictureModel))
        return next(filter(None, (model.device_for(photo) for model in models)), None)

    def _add(self, step: Step, model: BatchedModel) -> None:
        fields = {each.name: each for each in model.signature.inputs}
        first = model.signature.inputs[0]
        aliases = {"image": first.name} if first.kind is Kind.PICTURE else {}

        def named(given: Mapping[str, Any], others: frozenset[str]) -> dict[str, Any]:
            found = {key if key in fields else aliases.get(key, key): v for key, v in given.items()}
            if unknown := [key for key in found if key not in fields and key not in others]:
                raise SettingsError(
                    f"Its model has no input {quoted(unknown[0])}. "
                    f"{nearest(unknown[0], [*fields, *others])}"
                )
            return found

        params, wires = named(step.params, _STEP_OPTIONS), named(step.wires, frozenset())
        options, scene = with_background({k: v for k, v in params.items() if k not in fields})
        link = _Link(step.name, model, options, bool(step.source.function))
        link.scene = {name: read_input(SCENE, v, model.limits) for name, v in scene.items()}
        for name, each in fields.items():
            if name in params:
                link.defaults[name] = read_input(each, params[name], model.limits)
            if name in wires:
                origin = self._origin(str(wires[name]), each)
            elif each.is_private and (name in params or not each.required):
                origin = _NOWHERE
            elif (
                each is first and model.signature.gives(Kind.PICTURE) and not model.signature.draws
            ):
                origin = self._latest
            else:
                namesakes = [
                    o for o, made in self._made.items() if (o[1], made.kind) == (name, Kind.TENSOR)
                ]
                origin = namesakes[-1] if namesakes else (REQUEST, name)
            if origin[0] == REQUEST:
                self._request(origin[1], each, link.defaults.get(name))
            for maker in self._links:
                if maker.name == origin[0] and isinstance(maker.model, TensorModel):
                    maker.model.follow(model)
            link.origins[name] = origin
        self._links.append(link)
        gives_pictures = model.signature.gives(Kind.PICTURE)
        for each in model.signature.outputs:
            if each.kind is Kind.PICTURE or not gives_pictures:
                self._made[step.name, each.name] = each
            if each.kind is Kind.PICTURE:
                self._latest = (step.name, each.name)

    def _origin(self, text: str, wanted: Field) -> Origin:
        step, _, name = text.partition(".")
        if step == REQUEST and name:
            return step, name
        found = [origin for origin in self._made if origin[0] == step and name in ("", origin[1])]
        if len(found) != 1:
            choices = ", ".join(".".join(origin) for origin in [_PHOTO, *self._made])
            raise SettingsError(
                f"{wanted.name} comes from {quoted(text)}, which is not one result of an earlier "
                f"step. Choose from {choices}, or `request.NAME` for a further input."
            )
        if (self._made[found[0]].kind in _PICTURES) != (wanted.kind in _PICTURES):
            raise SettingsError(
                f"{wanted.name} is a {wanted.kind.value}, but {text} gives a "
                f"{self._made[found[0]].kind.value}. Take it from another step."
            )
        return found[0]

    def _request(self, name: str, wanted: Field, default: Any) -> None:
        """Makes a step's input one of the chain's. Steps that use one name share its value."""
        own = replace(wanted, name=name, required=wanted.required and default is None)
        if own.parameter and default is not None:
            own = replace(own, parameter=replace(own.parameter, default=default))
        earlier = self._requested.setdefault(name, own)
        if earlier.kind is not own.kind:
            raise SettingsError(
                f"{wanted.name} is a {own.kind.value}, but the chain takes {name} as a "
                f"{earlier.kind.value}. Rename it, as in `from: {{{wanted.name}: request.other}}`."
            )
        self._requested[name] = replace(earlier, required=earlier.required or own.required)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        stream = call.stream
        if call.options.strength < 1 and any(_reframes(link.options) for link in self._links):
            raise BadRequest(
                "A step of the chain has `trim` or `fit`, so the result no longer lies over the "
                "photo. Leave `strength` out, or give it to that step."
            )
        if stream and stream.earlier:
            made = yield from self._stage(len(self._starts) - 1, stream, call, photo, control)
        else:
            given = self._given(call, photo)
            made = yield from self._through(0, len(self._links), given, call, stream, control)
        notes = {key: "; ".join(dict.fromkeys(texts)) for key, texts in made[_NOTES].items()}
        return replace(made[self._latest], notes=notes).with_depth(photo.rgb.dtype)

    def _given(self, call: Call, photo: Frames) -> Made:
        values: Made = {(REQUEST, name): value for name, value in call.inputs.items()}
        values[_PHOTO] = replace(photo, metadata=None)
        return values | {_NOTES: {name: [text] for name, text in photo.notes.items()}}

    def _stage(
        self, index: int, stream: Stream, call: Call, photo: Frames, control: Control
    ) -> Steps[Made]:
        """Makes the stream's current frame, once the earlier stages have made all that it needs."""
        start, stop = [*self._starts, len(self._links)][index : index + 2]
        centre, link = stream.centre(stream.number), self._links[start]
        if not (earlier := stream.earlier):
            values = self._given(call, Frames.of(stream.beside[centre]).to(photo.device))
            return (yield from self._through(start, stop, values, call, stream, control))
        while earlier.number < stream.last_needed(stream.number):
            earlier.begin(earlier.number + 1)
            made = yield from self._stage(index - 1, earlier, call, photo, control.part(0, 0))
            stream.held[earlier.number] = made[link.origins[link.model.signature.inputs[0].name]]
            stream.beside[earlier.number] = made
        return (yield from self._through(start, stop, stream.beside[centre], call, stream, control))

    def _through(
        self,
        start: int,
        stop: int,
        values: Made,
        call: Call,
        stream: Stream | None,
        control: Control,
    ) -> Steps[Made]:
        notes = {key: list(texts) for key, texts in values[_NOTES].items()}
        for index, link in enumerate(self._links[start:stop], start):
            # A function gets the photo's own depth, as a hook does.
            is_deep = len(self._links) > 1 and not link.is_function
            is_deep |= self._photo_of(call).rgb.itemsize == 2
            inputs = self._inputs_of(link, values, torch.uint16 if is_deep else torch.uint8)
            inputs |= link.scene
            step = Call(inputs, self._options_of(link, call.options), stream=stream)
            later = {o for other in self._links[index + 1 :] for o in other.origins.values()}
            values = {origin: value for origin, value in values.items() if origin in later}
            part = control.part(index / len(self._links), (index + 1) / len(self._links))
            outputs = yield from link.model.outputs_of(step, part)
            for name, value in outputs.items():
                value = Frames.of(value) if isinstance(value, Picture) else value
                values[link.name, name] = value
                for key, text in value.notes.items() if isinstance(value, Frames) else ():
                    notes.setdefault(key, []).append(text)
        return values | {_NOTES: notes}

    def _options_of(self, link: _Link, asked: Options) -> Options:
        """A request's background replaces the steps' own, and is laid at the end.

        Later steps see a colour behind a cut-out, unless its transparency is still needed.
        """
        if not asked.background:
            return link.options
        is_needed = _reframes(asked) or any(_reframes(each.options) for each in self._links)
        is_early = asked.has_colour and cuts_out(link.model.signature.further) and not is_needed
        return replace(link.options, background=asked.background if is_early else None)

    def _check_time(self) -> None:
        """A frame's neighbours must come from the clip, and an interpolated one has no others."""
        for index, link in enumerate(self._links):
            (reach,), signature = link.model.signature.stages, link.model.signature
            origin = link.origins[signature.inputs[0].name]
            if reach != Reach() and origin[0] == REQUEST and origin != _PHOTO:
                raise SettingsError(
                    f"The chain's step {link.name} sees time, but its picture is "
                    f"{'.'.join(origin)}, which is a still. Leave its `from` out."
                )
            if reach.interpolates and link.options.strength < 1:
                raise SettingsError(
                    f"The chain's step {link.name} makes new frames, which have no original to "
                    "be blended with. Leave its `strength` out."
                )
            stale = {each.name for each in self._links[:index]}
            for other in self._links[index + 1 :] if reach.interpolates else ():
                if other.model.signature.stages[0].interpolates:
                    raise SettingsError(
                        f"The chain's steps {link.name} and {other.name} both interpolate. One can "
                        "reach any rate, so remove the other."
                    )
                for old in other.origins.values():
                    if old == _PHOTO or (old[0] in stale and self._made[old].kind in _PICTURES):
                        raise SettingsError(
                            f"The chain's step {other.name} takes {'.'.join(old)}, which does not "
                            f"exist for the frames that {link.name} adds. Make that step the last."
                        )

    def _inputs_of(self, link: _Link, values: Mapping[Origin, Any], depth: torch.dtype) -> Values:
        inputs, model = {}, link.model
        for each in model.signature.inputs:
            origin = link.origins[each.name]
            if (value := values.get(origin, link.defaults.get(each.name))) is None:
                continue
            value = value.with_depth(depth) if isinstance(value, Frames) else value
            if each.kind is Kind.MASK and origin[0] != REQUEST:
                value = _as_mask(value, each.fill)
            inputs[each.name] = read_input(each, value, model.limits) if each.parameter else value
        first = model.signature.inputs[0]
        if first.kind is Kind.PICTURE:
            photo = replace(Frames.of(inputs[first.name]), notes={})
            photo = _admitted(photo, model.limits, link.options.max_side)
            if not model.signature.gives(Kind.PICTURE):
                image = first.spec and ImageSpec.of(first.spec)
                if image and image.size:
                    # As any reference is. The bilinear filter would soften a style's texture.
                    photo = resize(photo, *image.size, Image.Resampling.BICUBIC)
                return inputs | {first.name: photo.picture()}
            inputs[first.name] = photo
        return inputs


def _reframes(options: Options) -> bool:
    return options.trim or options.fit in {"contain", "cover"}


def _admitted(frames: Frames, limits: Limits, max_side: int | None) -> Frames:
    """A step's picture meets its model's limits as a request's would."""
    size, max_side = (frames.height, frames.width), limits.max_side(max_side)
    limits.admit(frames.width, frames.height, max_side)
    if not max_side or (small := size_within(*size, max_side)) == size:
        return frames
    return resize(frames, *small).noting(resized_note(size, small, max_side))


def _as_mask(result: Frames, fill: str) -> Frames:
    """A step's result marks what is opaque in it or, if it has no alpha, what is white."""
    levels = result.rgb[..., 1:2] if result.alpha is None else result.alpha
    rgb = joined(*[inverted(levels) if fill == "black" else levels] * 3)
    return Frames(rgb, inverted(levels) if fill == "transparent" else None)
