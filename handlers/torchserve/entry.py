"""Where TorchServe enters an archive. Imports only the stdlib, so any failure can be reported."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..errors import ModelUnavailable
from ..loading.source import SECTION, Code
from ..settings import SECTION as SETTINGS_SECTION
from ..settings import Settings
from . import health, worker_log

ORIGINAL_DEVICES = "PIXSERVE_CUDA_VISIBLE_DEVICES"
"""The launcher hides values of CUDA_VISIBLE_DEVICES that the frontend cannot parse in here."""

_loaded: Any = None


def handle(batch: list[Any] | None, context: Any) -> list[Any] | None:
    """TorchServe calls this once without a batch, to load."""
    global _loaded
    if batch is None:
        _loaded = _load(context)
        return None
    if isinstance(_loaded, ModelUnavailable):
        return health.refuse(batch, context, _loaded)
    return _loaded.handle(batch, context)


def _load(context: Any) -> Any:
    worker_log.start()
    if ORIGINAL_DEVICES in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[ORIGINAL_DEVICES]
    try:
        config = context.model_yaml_config
        patience = Settings.from_stored(config.get(SETTINGS_SECTION)).stall_seconds
        with health.LoadRecord(context).loading(patience, last_step=False):
            from .custom import create_handler

            custom = config.get(SECTION, {}).get("handler")
            folder = Path(context.system_properties["model_dir"])
            handler = create_handler(Code.parse(folder / custom) if custom else None)
    except (Exception, SystemExit) as error:
        return health.record_failure(context, error)
    handler.initialize(context)
    return handler.failure or handler
