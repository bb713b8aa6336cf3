"""What a model's callers rely on, in plain types, so that a server can compare two versions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..core.model import Kind, Model
from ..core.tensors import TensorSpec
from ..wire.inputs import describe_inputs
from ..wire.options import cuts_out
from .script import ScriptModel
from .tensors import TensorModel


def interface_of(model: Model) -> dict[str, Any]:
    """Ask after the warm-up, which is all that is known of a script."""
    signature = model.signature
    if isinstance(model, ScriptModel):
        known = {"gives": model.warm_up_reply, "takes_files": not model.source.warm_up}
        return {"is_script": True} | (known if model.warm_up_reply else {})
    facts = {"takes_files": signature.takes_files, "takes_clips": signature.takes_clips}
    facts["interpolates"] = any(stage.interpolates for stage in signature.stages)
    if signature.task:
        labels = [label for each in signature.outputs for label in each.labels]
        told = {"task": signature.task, "labels": labels, "inputs": describe_inputs(signature)}
        return facts | told | {"gives": f"results of task={signature.task}"}
    if signature.gives(Kind.PICTURE):
        gives = "cut-outs" if cuts_out(signature.further) else "pictures"
        return facts | {"gives": gives, "inputs": describe_inputs(signature)}
    specs = {"tensors_in": _by_name(signature.input_specs)}
    if isinstance(model, TensorModel) and model.ranking:
        # A photo is resized to whatever the network takes.
        specs = {} if signature.takes(Kind.PICTURE) else specs
        return facts | specs | {"gives": "classes", "labels": model.ranking.labels}
    return facts | specs | {"gives": "tensors", "tensors_out": _by_name(signature.output_specs)}


def _by_name(specs: Iterable[TensorSpec]) -> dict[str, dict[str, Any]]:
    return {spec.name: {"dtype": spec.dtype.name, "shape": spec.shape} for spec in specs}
