"""Puts the code that a state dict's architecture needs into its archive."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..handlers.backends.formats import weights_format
from ..handlers.errors import ModelError
from ..handlers.host import extensions
from ..handlers.loading.source import FOLDER, carried_with
from .finding import ModelSpec
from .vendoring import vendor

_HEAD_BYTES = 2**20
_BUILT_IN_KEYS = re.compile(
    r"(block_c\.1\.layers\.1\.1|model\.model\.1\.model\.1|model\.\d+\.conv_block\.[01]"
    r"|deconv3\.conv2d)\.weight$"
)
_COMPACT_KEY = re.compile(r"(module\.)?body\.\d+\.weight")


def add_architecture_code(model: ModelSpec, folder: Path) -> None:
    """The built-in architectures need nothing: they travel with the handlers."""
    weights = model.source.weights
    if model.source.script or model.source.model_file or not weights.is_file():
        return
    if carried := carried_with(weights):
        shutil.copytree(carried, folder / FOLDER, ignore=shutil.ignore_patterns("__pycache__"))
        return
    # What is wrong with a model is for the worker to say, which tries to load it next.
    provider = None
    with suppress(ModelError):
        provider = _provider(model)
    if provider:
        vendor(metadata.distribution(provider), folder / FOLDER)


def _provider(model: ModelSpec) -> str | None:
    path = model.source.weights
    kind = weights_format(path)
    if kind not in {"checkpoint", "safetensors"}:
        return None
    if not extensions.registered(extensions.ARCHITECTURES) and (
        not find_spec("spandrel") or is_plainly_built_in(path)
    ):
        return None
    from ..handlers.loading import checkpoint
    from ..handlers.loading.recognition import recognise
    from ..handlers.loading.state_dicts import state_dicts

    read = checkpoint.read_safetensors if kind == "safetensors" else checkpoint.read_checkpoint
    candidates = state_dicts(read(path), path, model.settings.checkpoint_key)
    return recognise(candidates, path, model.settings).provider


def is_plainly_built_in(path: Path) -> bool:
    """Spares `serve` the import of torch. Every checkpoint format starts with its keys as text."""
    with path.open("rb") as file:
        words = re.findall(rb"[\w.]{8,}", file.read(_HEAD_BYTES))
    keys = [word[: word.rfind(b".weight") + 7].decode() for word in words if b".weight" in word]
    is_compact = bool(keys) and all(map(_COMPACT_KEY.fullmatch, keys))
    return is_compact or any(map(_BUILT_IN_KEYS.search, keys))
