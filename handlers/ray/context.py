"""What handlers and scripts expect of TorchServe, for where there is none."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from ..loading.source import MANIFEST


class Context:
    """The part of TorchServe's context that describes the model and the request."""

    def __init__(self, folder: Path, gpu_id: int | None, batch_size: int) -> None:
        self.manifest = json.loads((folder / MANIFEST).read_bytes())
        model = self.manifest["model"]
        self.model_name = model["modelName"]
        self.model_yaml_config = yaml.safe_load((folder / model["configFile"]).read_bytes())
        self.system_properties = {
            "model_dir": str(folder),
            "gpu_id": gpu_id,
            "batch_size": batch_size,
            "server_name": "Ray",
        }
        self.request_processor: list[RequestProcessor] = []

    def get_request_header(self, index: int, name: str) -> str | None:
        return self.request_processor[index].get_request_property(name)

    def get_all_request_header(self, index: int) -> dict[str, str]:
        return self.request_processor[index].get_request_properties()


class RequestProcessor:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def get_request_property(self, name: str) -> str | None:
        return self._headers.get(name.lower())

    def get_request_properties(self) -> dict[str, str]:
        return dict(self._headers)


_IMPORTED: dict[str, dict[str, Any]] = {
    "ts.context": {"RequestProcessor": RequestProcessor},
    "ts.torch_handler.base_handler": {"BaseHandler": object},
    # Only a reply to TorchServe's frontend calls these.
    "ts.handler_utils.utils": {"send_intermediate_predict_response": None},
    "ts.metrics.dimension": {"Dimension": None},
}


def import_handlers() -> None:
    """Without TorchServe even where it is installed: its BaseHandler takes seconds to import."""
    stand_ins = {name: ModuleType(name) for name in _IMPORTED if name not in sys.modules}
    for name, module in stand_ins.items():
        vars(module).update(_IMPORTED[name])
    sys.modules.update(stand_ins)
    try:
        import_module("..torchserve.custom", __package__)
    finally:
        for name in stand_ins:  # users' code gets the real ones
            del sys.modules[name]
