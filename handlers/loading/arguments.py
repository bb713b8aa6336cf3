"""Finds what a network takes beside the photo, from its file or from its `forward`.

An argument's kind comes from the setting `inputs`, or else from its recorded shape, its annotation,
its default or its name. Where those leave it open, the likeliest forms are tried in turn.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..core.model import Field, Kind
from ..core.parameters import TYPES, Parameter, type_of
from ..core.settings import Settings
from ..core.tensors import TensorSpec
from ..core.values import quoted
from ..errors import SettingsError
from ..images.layout import ImageSpec

RESERVED = ("format", "quality", "max_side")
"""Options whose names no input may take."""
_REFERENCE_SIDE = 1024
_MOST_GUESSES = 16
_MASK = re.compile("mask|trimap", re.IGNORECASE)
_REFERENCE = re.compile("style|(^|_)ref", re.IGNORECASE)
_PICTURE = re.compile(r"im(a?ge?|$)|guide|content|frame|photo|^(other|second|[a-z]\d?)$", re.I)
_SCRIPT_TYPES = {"float": float, "int": int, "bool": bool, "Tensor": Tensor}
_NONE = inspect.Parameter.empty


class Form(enum.Enum):
    PLANE = "plane"
    """A picture or a mask that lies over the photo, and is cut into bands or tiles with it."""
    REFERENCE = "reference"
    """A picture of a size of its own, such as a style, which is always passed whole."""
    TENSOR = "tensor"
    PYTHON = "python"


@dataclass(frozen=True)
class Argument:
    field: Field
    form: Form
    channels: int = 3
    size: tuple[int, int] | None = None
    """The only height and width of a reference, if it has one."""
    max_side: int = _REFERENCE_SIDE
    spec: TensorSpec | None = None
    """The type and shape of a tensor, or of a number that is passed as one."""
    has_own_default: bool = False
    """Whether `forward` has the parameter's default, so that it need not be passed."""

    @property
    def name(self) -> str:
        return self.field.name


@dataclass(frozen=True)
class Arguments:
    further: tuple[Argument, ...] = ()
    positional: tuple[str, ...] = ("image",)
    """The names that are passed by position, in order. The rest are passed by name."""
    photo: str = "image"


@dataclass(frozen=True)
class Declared:
    """One argument of a `forward`, or of a function."""

    name: str
    annotation: Any
    default: Any
    is_positional: bool

    @property
    def is_needed(self) -> bool:
        return self.default is _NONE

    @property
    def is_number(self) -> bool:
        return bool(type_of(unwrapped(self.annotation)[0]) or type_of(self.default))


def photo_first(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Sorted by how likely each is to take the photo."""

    def doubt(spec: TensorSpec) -> tuple[bool, bool]:
        image = ImageSpec.of(spec, alpha=True)
        return not image or is_secondary(spec.name), bool(image and image.channels == 1)

    return sorted(specs, key=doubt)


def is_bare(spec: TensorSpec | None) -> bool:
    """Whether it is a scalar with no axes."""
    return bool(spec and not spec.shape)


def from_specs(specs: Sequence[TensorSpec], photo: ImageSpec, settings: Settings) -> Arguments:
    """For a file that records its inputs' shapes."""
    name = photo.spec.name
    further = tuple(argument_from(spec, photo, settings) for spec in specs if spec.name != name)
    return Arguments(further, tuple(spec.name for spec in specs), name)


def from_forward(module: nn.Module, settings: Settings) -> Iterator[Arguments]:
    """Each way in which a class's or a TorchScript module's arguments may be meant."""
    found = [each for each in declared_by(module) if each.name != "align_corners"]
    needed = [each.name for each in found if each.is_needed and each.is_positional]
    if not found:
        yield Arguments()
        return
    photo = min(needed or [found[0].name], key=is_secondary)
    guesses = [guesses_for(each, settings) for each in found if each.name != photo]
    for further in itertools.islice(itertools.product(*filter(None, guesses)), _MOST_GUESSES):
        yield Arguments(further, tuple(needed or [photo]), photo)


def optional_tensors(module: nn.Module) -> list[str]:
    """The arguments of `forward` that are None by default, and may be tensors."""
    optional = (each for each in declared_by(module) if each.default is None)
    return [each.name for each in optional if not type_of(unwrapped(each.annotation)[0])]


def mask_argument(settings: Settings) -> Arguments:
    """For an architecture that is known to take `mask`."""
    return Arguments((_picture("mask", "mask", True, _declaration("mask", settings)),))


def parameter_field(
    name: str, declaration: Mapping[str, Any], found: Parameter | None = None, needed: bool = True
) -> Field:
    """`found` is what the model itself shows of the parameter, and `needed` if it must be sent."""
    example = declaration.get("default", next(iter(declaration.get("choices", ())), None))
    try:
        if declaration.get("kind", "number") not in TYPES:
            raise ValueError("a number, a truth value or text")
        guess = Parameter(type_of(example) or "number")
        guess = replace(guess, type="number") if guess.type == "integer" else guess
        parameter = (found or guess).declared(declaration)
    except ValueError as expected:
        raise SettingsError(
            f"The settings give {quoted(dict(declaration))} for the input {name}, which must be "
            f"{expected}. Write it as in `--set 'inputs={{{name}: {{default: 1, min: 0}}}}'`."
        ) from None
    is_required = needed and parameter.default is None
    return Field(name, Kind.PARAMETER, required=is_required, parameter=parameter)


def argument_from(spec: TensorSpec, photo: ImageSpec, settings: Settings) -> Argument:
    declaration = _declaration(spec.name, settings)
    kind, image = declaration.get("kind"), ImageSpec.of(spec)
    if image and kind in (None, "picture", "reference", "mask"):
        is_free = image.size != photo.size or bool(_REFERENCE.search(spec.name))
        kind = kind or ("reference" if is_free else "mask" if image.channels == 1 else "picture")
        argument = _picture(spec.name, kind, True, declaration)
        field = replace(argument.field, spec=spec)
        return replace(argument, field=field, channels=image.channels, size=image.size)
    if kind != "tensor" and all(side in (1, None) for side in spec.shape or ()):
        if spec.name in (settings.model_args or {}):
            declaration = {"default": (settings.model_args or {})[spec.name], **declaration}
        found = Parameter({"f": "number", "b": "boolean"}.get(spec.dtype.kind, "integer"))
        # A bare scalar is usually a gain, so probes try 1. One with a shape may be a noise level.
        found = replace(found, usual=1) if is_bare(spec) else found
        if spec.dtype.kind in "iu" and not spec.quantisation and spec.dtype.itemsize < 8:
            found = replace(found, min=spec.real_range[0], max=spec.real_range[1])
        field = replace(parameter_field(spec.name, declaration, found), spec=spec)
        return Argument(field, Form.TENSOR, spec=spec)
    if declaration and kind != "tensor":
        raise SettingsError(
            f"The setting inputs gives {quoted(declaration)} for {spec}, which can only be "
            f"{'a picture' if image else 'a tensor'}. Leave that entry out."
        )
    return Argument(Field(spec.name, Kind.TENSOR, spec), Form.TENSOR, spec=spec)


def guesses_for(given: Declared, settings: Settings) -> list[Argument]:
    """Empty for an optional argument that callers cannot set."""
    name, needed = given.name, given.is_needed
    declaration = _declaration(name, settings)
    kind, default = declaration.get("kind"), None if needed else given.default
    annotation, choices = unwrapped(given.annotation)
    if name in RESERVED and not needed:
        return []
    if kind == "tensor":
        spec = TensorSpec(name, np.dtype(np.float32))
        return [Argument(Field(name, Kind.TENSOR, required=needed), Form.TENSOR, spec=spec)]
    if kind and kind not in TYPES:
        return [_picture(name, kind, needed, declaration)]
    own = type_of(annotation) or (None if default is None else type_of(default))
    # Text may be a path or code, so callers set it only from a list, or where settings allow.
    if own == "text" and not (choices or declaration or needed):
        return []
    if own:
        found = Parameter(own, default, choices=choices)
        if default is not None and not declaration:
            try:
                found.parse(default)
            except ValueError:  # such as infinity, or a tuple where `int` is annotated
                return []
        field = parameter_field(name, declaration, found, needed)
        return [Argument(field, Form.PYTHON, has_own_default="default" not in declaration)]
    if default is not None:
        return []
    field = parameter_field(name, declaration, None, needed)
    spec = TensorSpec(name, np.dtype(np.float32), (None, 1, 1, 1))
    numbers = [Argument(field, Form.TENSOR, spec=spec), Argument(field, Form.PYTHON)]
    if declaration:
        return numbers
    mask, picture, reference = (
        _picture(name, each, needed, {}) for each in ("mask", "picture", "reference")
    )
    if _MASK.search(name):
        return [mask, replace(mask, channels=3)]
    if _REFERENCE.search(name):
        return [reference, picture] if needed else []
    if not needed:
        return []
    return [picture, mask, *numbers] if _PICTURE.search(name) else [*numbers, picture, mask]


def _picture(name: str, kind: str, needed: bool, declaration: Mapping[str, Any]) -> Argument:
    field = Field(name, Kind.MASK if kind == "mask" else Kind.PICTURE, required=needed)
    field = replace(field, fill=declaration.get("fill", "white"), is_aligned=kind != "reference")
    form = Form.PLANE if field.is_aligned else Form.REFERENCE
    side = declaration.get("max_side", _REFERENCE_SIDE)
    return Argument(field, form, 1 if kind == "mask" else 3, max_side=side)


def _declaration(name: str, settings: Settings) -> dict[str, Any]:
    found = dict((settings.inputs or {}).get(name, {}))
    if "shape" in found or found.get("kind") in {"noise", "class"}:
        raise SettingsError(
            f"The setting inputs gives {quoted(found)} for {name}, which is for a model that draws "
            "from noise. Add `--set task=generate`, or leave that out."
        )
    return found


def is_secondary(name: str) -> bool:
    return bool(_MASK.search(name) or _REFERENCE.search(name))


def declared_by(module: nn.Module) -> list[Declared]:
    if schema := getattr(module.forward, "schema", None):
        return [
            Declared(
                each.name,
                _SCRIPT_TYPES.get(re.sub(r"Optional\[|\]", "", str(each.type)), object),
                each.default_value if each.has_default_value() else _NONE,
                not each.kwarg_only,
            )
            for each in schema.arguments[1:]
        ]
    return declared_in(module.forward)


def declared_in(function: Callable[..., Any]) -> list[Declared]:
    hints: dict[str, Any] = {}
    with suppress(Exception):  # an annotation may name what was imported for type checkers only
        hints = typing.get_type_hints(function)
    return [
        Declared(p.name, hints.get(p.name, _NONE), p.default, p.kind < p.VAR_POSITIONAL)
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def unwrapped(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type in `float | None`, or a `Literal`'s type and its values."""
    inner = [each for each in typing.get_args(annotation) if each is not type(None)]
    if typing.get_origin(annotation) is typing.Literal:
        return type(inner[0]), tuple(inner)
    is_optional = len(inner) == 1 < len(typing.get_args(annotation))
    return unwrapped(inner[0]) if is_optional else (annotation, ())
