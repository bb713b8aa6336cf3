"""The folder from which Java takes TorchServe's Python. Ours makes it fork its workers."""

from __future__ import annotations

import importlib.util
import json
import shutil
import sys
from pathlib import Path

from ...archiver.layout import BUNDLE, add_bundle
from ...handlers.errors import ServerError
from . import fork_server, worker_stub

_FORKING = "home"
_WORKER = "model_service_worker.py"


def prepare_forking(folder: Path) -> None:
    """`folder` is the server's. Java offers no other way to change how a worker is started."""
    stock, ours = _stock_package(), folder / _FORKING / "ts"
    ours.mkdir(parents=True)
    for name in "configs", "version.txt":
        (ours / name).symlink_to(stock / name)
    (ours / "stock_worker.py").symlink_to(stock / _WORKER)
    shutil.copyfile(worker_stub.__file__, ours / _WORKER)
    add_bundle(ours.parent / "shared")


def home_for(folder: Path) -> Path:
    return folder / _FORKING if (folder / _FORKING).is_dir() else _stock_package().parent


def with_fork_server(java: list[str], folder: Path) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that start Java, with a fork server if one was prepared."""
    if (home := home_for(folder)).parent != folder:
        return java, {}
    command = [sys.executable, "-P", fork_server.__file__, str(home), BUNDLE]
    return command, {fork_server.JAVA: json.dumps(java)}


def _stock_package() -> Path:
    spec = importlib.util.find_spec("ts")
    if not spec or not spec.origin:
        raise ServerError("TorchServe is missing. Run `pip install torchserve==0.12.0`.")
    return Path(spec.origin).parent


def frontend_jar() -> Path:
    return _stock_package() / "frontend" / "model-server.jar"
