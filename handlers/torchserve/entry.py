"""Where TorchServe enters an archive. Imports nothing heavy, so any failure can be reported."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from ..core.settings import Settings
from ..errors import ModelUnavailable
from ..loading.source import SECTION, Code
from ..worker import log
from . import health

ORIGINAL_DEVICES = "PIXSERVE_CUDA_VISIBLE_DEVICES"
"""The launcher hides values of CUDA_VISIBLE_DEVICES that the frontend cannot parse in here."""

HOOKS_MARK = "_pixserve_handlers.sagemaker"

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
    log.start()
    if ORIGINAL_DEVICES in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[ORIGINAL_DEVICES]
    try:
        config = context.model_yaml_config
        folder, ours = Path(context.system_properties["model_dir"]), config.get(SECTION, {})
        settings, record = Settings.for_worker(config), health.LoadRecord(context)
        # Importing torch from a cold disk is slow, and is no stall of the user's code.
        with record.loading(settings.load_seconds, last_step=False):
            from . import custom
        with record.loading(settings.stall_seconds, last_step=False):
            if "script" in ours:
                handler: Any = custom.create_script_handler()
            else:
                code = Code.parse(folder / ours["handler"]) if "handler" in ours else None
                handler = custom.create_handler(code)
        _notice_replaced_hooks(folder / "code" / "inference.py")
    except (Exception, SystemExit) as error:
        return health.record_failure(context, error)
    handler.initialize(context)
    return handler.failure or handler


def _notice_replaced_hooks(path: Path) -> None:
    """The SageMaker SDK swaps in any inference.py that lies in the working folder."""
    if path.is_file() and HOOKS_MARK.encode() not in path.read_bytes():
        logging.getLogger("pixserve").warning(
            "code/inference.py was replaced after the build, and is not used. "
            "To serve it, build the archive with `--script inference.py`."
        )
