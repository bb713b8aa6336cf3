"""Tells a model's task from what its file says, or else names the likely one."""

from __future__ import annotations

import re

from ..backends.interface import Backend
from ..core.settings import Settings
from ..core.tensors import TensorSpec
from ..images.layout import ImageSpec
from .boxes import decoder_for
from .labels import labels_of

_DEPTH = re.compile("(predicted_)?(depth|disparity)(_map)?", re.IGNORECASE)
_SMALLEST_MAP = 8


def plain_task(backend: Backend, settings: Settings) -> str | None:
    """For a model whose outputs can mean only one thing."""
    if not _takes_a_photo(backend):
        return None
    if (decoder := decoder_for(backend)) and decoder.is_recorded:
        return "objects"
    maps = [spec for spec in backend.outputs if spec.name != "aux"]
    if len(maps) != 1 or not (counts := _channels(only := maps[0])):
        return None
    if 1 in counts and only.dtype.kind in "iu" and only.dtype.itemsize > 2:
        return "classes"
    if 1 in counts and _DEPTH.fullmatch(only.name):
        return "depth"
    if 2 in counts and only.name.lower() in {"ab", "out_ab", "output_ab"}:
        return "colourise"
    return "classes" if len(labels_of(backend, settings)) in counts - {1} else None


def likely_task(backend: Backend) -> str:
    """A sentence for a model that is about to be served for tensors, or nothing."""
    if not _takes_a_photo(backend):
        draws = any(ImageSpec.of(spec, alpha=True) for spec in backend.outputs)
        draws &= not any(map(ImageSpec.of, backend.inputs))
        return "If it draws pictures from noise, add `--set task=generate`." * draws
    counts = [_channels(spec) for spec in backend.outputs]
    if decoder_for(backend):
        return "If it is a detector, add `--set task=objects`."
    if not counts or not all(counts):
        return ""
    if 1 in counts[0]:
        return "If it gives a depth map, add `--set task=depth`; for a matte, `--set task=mask`."
    hint = "If it gives a score for each class at each pixel, add `--set task=classes`"
    return hint + "; for CIELAB's a and b, `--set task=colourise`" * (2 in counts[0]) + "."


def _takes_a_photo(backend: Backend) -> bool:
    return len(backend.inputs) == 1 and bool(ImageSpec.of(backend.inputs[0]))


def _channels(spec: TensorSpec) -> set[int]:
    """How many it may have, if it is a map. A free side counts as a large one."""
    sides = (spec.shape or ())[1:]
    layouts = {2: [(1, *sides)], 3: [sides, sides[::-1]]}.get(len(sides), [])
    found = {c for c, *size in layouts if c and all((s or 512) >= _SMALLEST_MAP for s in size)}
    # Floats with no axis for channels are as likely a transformer's tokens.
    is_open = len(sides) == 2 and spec.dtype.kind == "f" and not _DEPTH.fullmatch(spec.name)
    return set() if is_open else found
