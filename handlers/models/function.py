"""A user's Python function as a chain's step. Its arguments are the step's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from ..core.model import Call, Control, Field, Kind, Signature
from ..core.parameters import Parameter, type_of
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.values import nearest, quoted
from ..errors import InferenceError, ModelError, SettingsError
from ..images.frames import Frames
from ..images.picture import Picture
from ..images.reading import as_picture
from ..loading.arguments import RESERVED, Declared, declared_in, parameter_field, unwrapped
from ..loading.source import Source
from ..loading.user_code import answer_to_public_name, classes_in
from .pictures import PictureModel

_KINDS = {Picture: "picture", Image.Image: "picture", np.ndarray: "tensor"}


class Function(PictureModel):
    def __init__(self, source: Source, settings: Settings, threads: int) -> None:
        assert source.function
        super().__init__(source, settings)
        self.threads, self._name = threads, f"{source.function.path.name}:{source.function.name}"
        answer_to_public_name()
        self._function: Callable[..., Any] = classes_in(source.function, object)[0]
        if not (arguments := declared_in(self._function)) or not arguments[0].is_positional:
            raise ModelError(f"{self._name} takes no picture. Make that its first argument.")
        photo, *further = arguments
        self._wants_pil = {a.name for a in arguments if unwrapped(a.annotation)[0] is Image.Image}
        fields = [field for each in further for field in self._field_for(each)]
        for name in (settings.inputs or {}).keys() - {each.name for each in fields}:
            raise SettingsError(
                f"`inputs` names {quoted(name)}, which {self._name} does not take. "
                f"{nearest(name, [each.name for each in arguments])}"
            )
        self.signature = Signature(
            (Field(photo.name, Kind.PICTURE), *fields), (Field("image", Kind.PICTURE),)
        )

    def describe(self) -> dict[str, Any]:
        idle = ["task", "range", "output_range", "model_args", "input_size", "output"]
        warnings = self.settings.without_effect(idle, "the step is a function")
        return {"task": "pictures", "function": self._name, "warnings": warnings}

    def benchmark(self, side: int) -> dict[str, Any]:
        raise SettingsError("A function runs its own way, so there are no runtimes to compare.")

    def _field_for(self, argument: Declared) -> Iterator[Field]:
        """Nothing for an optional argument of a type that no request can send."""
        name, is_needed = argument.name, argument.is_needed
        declaration = (self.settings.inputs or {}).get(name, {})
        annotation, choices = unwrapped(argument.annotation)
        default = None if is_needed else argument.default
        origin = getattr(annotation, "__origin__", annotation)  # as in NDArray[np.float32]
        kind = declaration.get("kind") or next((v for k, v in _KINDS.items() if k is origin), None)
        kind = kind or type_of(annotation) or type_of(default)
        if is_needed and (name in RESERVED or not (kind or declaration)):
            remedy = "Annotate it as int, float, bool, str, Picture or numpy.ndarray."
            raise ModelError(
                f"{self._name} needs the argument {name}, which nothing can give it. "
                + ("That is an option's name, so rename it." if name in RESERVED else remedy)
            )
        if name in RESERVED or not (kind or declaration):
            return
        if kind in {"picture", "reference", "mask", "tensor"}:
            kinds = {"mask": Kind.MASK, "tensor": Kind.TENSOR}
            fill = declaration.get("fill", "white")
            yield Field(name, kinds.get(kind, Kind.PICTURE), required=is_needed, fill=fill)
            return
        found = Parameter(kind, choices=choices) if kind else None
        field = parameter_field(name, declaration, found, is_needed)
        if field.parameter and "default" not in declaration:
            field = replace(field, parameter=replace(field.parameter, default=default))
        # Text may be a path or code, so callers set it only where the chain's file allows.
        yield replace(field, is_private=kind == "text" and not (choices or declaration))

    def _make(self, call: Call, frames: Frames, control: Control) -> Steps[Frames]:
        yield from ()  # a function cannot be put aside
        photo = self._copy(self.signature.inputs[0].name, frames)
        further = {k: self._copy(k, v) for k, v in self.parameters_of(call).items()}
        with control.computing():
            made = self._function(photo, **further)
        if not isinstance(made, Picture | Image.Image | np.ndarray):
            raise InferenceError(
                f"{self._name} returned {quoted(made)}. Return a Picture, a PIL image or an array."
            )
        result = Frames.of(as_picture(made))
        self.limits.admit_result(result.width, result.height)
        return replace(result, notes={**frames.notes, **result.notes})

    def _copy(self, name: str, value: Any) -> Any:
        """The function may draw on what it gets, which other steps and requests share."""
        value = value.picture() if isinstance(value, Frames) else value
        if isinstance(value, Picture) and name in self._wants_pil:
            return value.to_pil()
        return deepcopy(value)
