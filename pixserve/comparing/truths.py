"""Finds the right answer to each input, in a folder of them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..files.places import Place
from ..handlers.errors import FileError
from ..handlers.images.picture import Picture

_MARK_OF_AN_INPUT = re.compile(r"(?:[_-]?x\d|[_-]l[rq])$", re.IGNORECASE)
_MARK_OF_A_TRUTH = re.compile(r"[_-](?:h[rq]|gt)$", re.IGNORECASE)


def paired(inputs: Mapping[Place, Path], truths: Mapping[Place, Path]) -> dict[Place, Place]:
    """By their paths within their folders, in which `babyx2.jpg` also goes with `baby_HR.png`."""
    by_key = defaultdict[object, list[Place]](list)
    for truth, name in truths.items():
        bare = name.parent, _MARK_OF_A_TRUTH.sub("", name.stem)
        for key in {name, (name.parent, name.stem), bare}:
            by_key[key].append(truth)
    pairs = {}
    for source, name in inputs.items():
        keys = name, (name.parent, name.stem), (name.parent, _MARK_OF_AN_INPUT.sub("", name.stem))
        if not (found := next((by_key[key] for key in keys if key in by_key), None)):
            raise FileError(f"{source} has no truth. Add a picture of that name to `--truth`.")
        if len(found) > 1:
            raise FileError(f"{found[0]} and {found[1]} may be the truth of {source}. Remove one.")
        pairs[source] = found[0]
    return pairs


def fitted(truth: Picture, result: Picture, scale: int) -> Picture:
    """Data sets crop a truth to a multiple of the scale before they shrink it."""
    height, width = result.height, result.width
    if not (0 <= truth.height - height < scale and 0 <= truth.width - width < scale):
        return truth
    alpha = None if truth.alpha is None else truth.alpha[:height, :width]
    return replace(truth, rgb=truth.rgb[:height, :width], alpha=alpha)
