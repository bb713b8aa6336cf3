"""`pixserve.load`: a model in this process, with no server."""

from __future__ import annotations

import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .archiver.catalogue import DEFAULT_MODEL
from .archiver.model import Model, PathLike, resolve_ours
from .archiver.requirements import install_missing
from .keywords import sorted_out

if TYPE_CHECKING:
    from .handlers.pipeline import Pipeline
    from .handlers.tensors.model import TensorModel
    from .scripted import ScriptedModel


def load(model: PathLike = DEFAULT_MODEL, **options: Any) -> Pipeline | TensorModel | ScriptedModel:
    """Loads a model into this process. Call the result with an image to get a PIL image."""
    scratch = Path(tempfile.mkdtemp(prefix="pixserve-"))
    try:
        loaded = _in_this_process(resolve_ours(model, scratch, **sorted_out(options)))
    except BaseException:
        shutil.rmtree(scratch)
        raise
    # An unpacked archive's code may read its extra files at any time.
    weakref.finalize(loaded, shutil.rmtree, scratch, ignore_errors=True)
    return loaded


def _in_this_process(model: Model) -> Pipeline | TensorModel | ScriptedModel:
    from .handlers.opening import open_model
    from .handlers.pipeline import Pipeline
    from .scripted import ScriptedModel

    if model.requirements and (packages := install_missing(model.requirements)):
        sys.path.insert(0, str(packages))
    if model.source.script:
        return ScriptedModel(model)
    loaded = open_model(model.source, model.settings)
    if model.source.handler and isinstance(loaded, Pipeline):
        _attach_handler(loaded, model)
    return loaded


def _attach_handler(pipeline: Pipeline, model: Model) -> None:
    from ts.context import Context

    from .handlers.errors import ModelError, PixserveError
    from .handlers.loading.user_code import explain
    from .handlers.settings import SECTION
    from .handlers.torchserve.custom import create_handler

    config = {SECTION: model.settings.to_stored()}
    folder = str(model.source.weights.parent)
    try:
        handler = create_handler(model.source.handler)
        handler.pipeline, handler.guarding = pipeline, False
        handler.initialize(Context(model.name, folder, {}, 1, None, "", model_yaml_config=config))
    except PixserveError:
        raise
    except Exception as error:
        raise ModelError(f"The handler failed to start: {explain(error)}. Correct it.") from error
