"""`task=classes`: each pixel's class, or the photo with all but some classes cut away."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Signature, Values
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.tensors import Array
from ..core.values import closest, quoted
from ..errors import BadRequest, InferenceError, ModelError
from ..images.edges import along_edges
from ..images.frames import Frames
from ..images.maps import Map, classes_at
from ..images.resample import size_within
from ..loading.outputs import choose_output
from ..loading.source import Source
from .dense import DenseNetwork, MapModel, OnBackend, planes_of
from .labels import labels_of
from .matting import Matting, cut_out

_KEEP = Field("keep", Kind.PARAMETER, required=False, parameter=Parameter("text", "", is_list=True))
_MOST_CLASSES = 2**16
_MATTE_SIDE = 512
"""Coarser scores are enlarged to this before they are cut, so that the edge has no steps."""


class ClassMap(MapModel):
    """Its network gives H×W classes, or C×H×W scores."""

    architecture = "segmenter of classes"

    def __init__(
        self, network: DenseNetwork, source: Source, settings: Settings, labels: Sequence[str] = ()
    ) -> None:
        super().__init__(network, source, settings)
        photo, *cutting = Matting.signature.inputs
        result = Field("image", Kind.PICTURE, labels=tuple(labels))
        self.signature = Signature((photo, _KEEP, *cutting), (result,), task="classes")

    @classmethod
    def on(cls, backend: Backend, source: Source, settings: Settings) -> ClassMap:
        network, labels = OnBackend(backend, settings), labels_of(backend, settings)
        outputs, size = network.sample_outputs(), network.photo.size
        maps = {name: p for name, a in outputs.items() if (p := _classes_in(a, size)) is not None}
        if not maps:
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(
                f"The model gives {gives}, and so no class for each pixel. For a classifier, leave "
                "`task` out and give `labels`. For one channel, set `task=mask` or `task=depth`."
            )
        # torchvision's segmenters also give `aux`, which only helps in training.
        name = choose_output(list(outputs), [n for n in maps if n != "aux"], settings, "classes")
        count = len(maps[name]) if maps[name].ndim == 3 else max(len(labels), maps[name].max() + 1)
        if labels and len(labels) != count:
            raise ModelError(
                f"There are {len(labels):,} labels, but the model has {count:,} classes. Give one "
                "for each, in the order of training, with the background's if it has one."
            )
        network.read = lambda found: _classes_in(found[name], size)  # type: ignore[assignment,return-value]
        return cls(network, source, settings, labels or _numbered(maps[name]))

    def _keeps_numbers(self, call: Call) -> bool:
        return not self._kept(call) and super()._keeps_numbers(call)

    def _predicted(self, photo: Frames, control: Control) -> Array:
        values = super()._predicted(photo, control)
        if values.ndim == 2 and not 0 <= values.min() <= values.max() < _MOST_CLASSES:
            raise InferenceError(
                f"The model's classes run from {values.min()} to {values.max()}, and a map holds "
                f"0 to {_MOST_CLASSES - 1}. Load it with `task=tensors`."
            )
        return values.astype(np.float32, copy=False) if values.ndim == 3 else values

    def _map(self, values: Array, height: int, width: int, chosen: Values) -> Map:
        classes = classes_at(values, height, width)
        if len(self.signature.outputs[0].labels) > 256:  # its files must all be of one type
            return Map(classes.astype(np.uint16))
        return Map(classes)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        if not (kept := self._kept(call)):
            return (yield from super()._make(call, photo, control))
        matte = self._matte(kept, photo, control)
        return (yield from cut_out(photo, matte, call, control))

    def _matte(
        self, kept: list[int], photo: Frames, control: Control
    ) -> Steps[tuple[Tensor, Mapping[str, str]]]:
        values = self._predicted(photo, control)
        size = np.maximum(values.shape[-2:], size_within(photo.height, photo.width, _MATTE_SIDE))
        coarse = np.isin(classes_at(values, *size) if values.ndim == 3 else values, kept)
        notes = {"Runtime": self.network.label}
        notes |= {} if coarse.any() else {"Empty-keep": "the photo shows none of these classes"}
        return (yield from along_edges(coarse.astype(np.float32), photo, control)), notes

    def _kept(self, call: Call) -> list[int]:
        labels, options = self.signature.outputs[0].labels, call.options
        if text := call.inputs.get(_KEEP.name, "").strip():
            words = [text] if _named(text, labels) else filter(str.strip, text.split(","))
            if kept := [index for word in words for index in _indices(word.strip(), labels)]:
                return kept
        is_backed = options.background not in {None, "transparent"} and options.fit != "contain"
        if is_backed or options.trim or call.inputs.get("matte"):
            raise BadRequest("`matte`, `background` and `trim` are for a cut-out. Give `keep` too.")
        return []


def _classes_in(array: Array, size: Sequence[int]) -> Array | None:
    if (planes := planes_of(array, size)) is None or len(planes) > 1:
        return planes
    return planes[0] if planes.dtype.kind != "f" or not (planes % 1).any() else None


def _numbered(sample: Array) -> tuple[str, ...]:
    """Only scores show how many classes there are."""
    return tuple(map(str, range(len(sample)))) if sample.ndim == 3 else ()


def _named(word: str, labels: Sequence[str]) -> list[int]:
    """A label may list synonyms, as in `car, auto`. A whole label outranks those."""
    word, folded = word.casefold(), [label.casefold() for label in labels]
    whole = [index for index, label in enumerate(folded) if label == word]
    return whole or [n for n, label in enumerate(folded) if word in re.split(r"\s*[,;]\s*", label)]


def _indices(word: str, labels: Sequence[str]) -> list[int]:
    if found := _named(word, labels):
        return found
    if re.fullmatch("[0-9]{1,5}", word) and int(word) < (len(labels) or _MOST_CLASSES):
        return [int(word)]
    fix = f"Give a label, or an index from 0 to {len(labels) - 1}."
    if not labels or labels[0] == "0":
        fix = "Give its index, or load the model with `--set labels=FILE`."
    elif close := closest(word.casefold(), labels):
        fix = f"Did you mean {quoted(close)}? {fix}"
    raise BadRequest(f"The input keep names {quoted(word)}, which is no class of the model. {fix}")
