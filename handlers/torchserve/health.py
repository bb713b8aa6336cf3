"""What a worker does once its model has failed to load. It needs only what TorchServe needs."""

from __future__ import annotations

import json
import logging
from typing import Any

from ..core.endpoint import is_multi_model, is_serving_on_sagemaker
from ..errors import ModelUnavailable
from . import frontend


def report(failure: ModelUnavailable) -> None:
    if frontend.has_our_launcher():
        return  # it reads the worker's load record, and tells the user itself
    logging.getLogger("pixserve").error("%s", failure)
    if is_serving_on_sagemaker():
        # AWS's image has no plugin, and its /ping would put a broken model into service.
        if not is_multi_model():
            frontend.stop()
        raise failure
    if warn_of_missing_plugin():
        logging.getLogger("pixserve").error("Stopping TorchServe, or /ping would say Healthy.")
        frontend.stop()
        raise failure


def warn_of_missing_plugin() -> bool:
    if is_missing := frontend.lacks_our_plugin():
        logging.getLogger("pixserve").warning(
            "The plugin is not in plugins_path, which TorchServe reads from its working folder. "
            "Without it there is no playground, and /ping says Healthy before a model can answer. "
            "Start TorchServe with the file that `pixserve config` prints."
        )
    return is_missing


def refuse(batch: list[Any], context: Any, failure: ModelUnavailable) -> list[bytes]:
    for index in range(len(batch)):
        context.set_response_status(failure.status, "Service Unavailable", index)
        context.set_response_content_type(index, "application/json")
    return [json.dumps(failure.as_json()).encode()] * len(batch)
