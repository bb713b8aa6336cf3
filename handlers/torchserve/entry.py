"""Where TorchServe enters an archive. Imports nothing heavy, so any failure can be reported."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from ..errors import ModelUnavailable
from ..worker import log
from ..worker.startup import start_handler
from . import health

ORIGINAL_DEVICES = "PIXSERVE_CUDA_VISIBLE_DEVICES"
"""The launcher hides values of CUDA_VISIBLE_DEVICES that the frontend cannot parse in here."""

HOOKS_MARK = "_pixserve_handlers.sagemaker"

_handler: Any = None


def handle(batch: list[Any] | None, context: Any) -> list[Any] | None:
    """TorchServe calls this once without a batch, to load."""
    global _handler
    if batch is None:
        _handler = _load(context)
        return None
    if isinstance(_handler, ModelUnavailable):
        return health.refuse(batch, context, _handler)
    return _handler.handle(batch, context)


def _load(context: Any) -> Any:
    log.start()
    if ORIGINAL_DEVICES in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[ORIGINAL_DEVICES]
    # TorchServe reads this for each request, so other models' workers still get their JSON parsed.
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    started = start_handler(context, _image_handler, health.report)
    _notice_replaced_hooks(Path(context.system_properties["model_dir"], "code", "inference.py"))
    if not isinstance(started, ModelUnavailable):
        started.serve_gateway()
    return started


def _image_handler() -> Any:
    from .handler import ImageHandler

    return ImageHandler


def _notice_replaced_hooks(path: Path) -> None:
    """The SageMaker SDK swaps in any inference.py that lies in the working folder."""
    if path.is_file() and HOOKS_MARK.encode() not in path.read_bytes():
        logging.getLogger("pixserve").warning(
            "code/inference.py was replaced after the build, and is not used. "
            "To serve it, build the archive with `--script inference.py`."
        )
