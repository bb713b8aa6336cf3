"""What `pixserve run` gets from a model for one file."""

from __future__ import annotations

from typing import Any

from ..core import sniff
from ..core.model import Options, Values
from ..images import decode
from ..images.picture import Picture
from .base import BatchedModel
from .script import ScriptModel


def result_for_file(
    model: BatchedModel, decoded: Any, inputs: Values, options: Options, is_format_open: bool
) -> Any:
    """As `process`, but a script's own file stays bytes unless another was asked for."""
    if not isinstance(model, ScriptModel):
        return model.process(decoded, inputs, options)
    result = model.picture_or_file(decoded)
    if isinstance(result, Picture) or is_format_open:
        return result
    is_as_asked = sniff.image_format(result[:4096]) == options.format and options.quality is None
    return result if is_as_asked else decode.decode(result, lambda *_: None)
