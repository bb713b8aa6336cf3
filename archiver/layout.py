"""Lays a model out as the folder that TorchServe serves. See docs/reference/archives.md."""

from __future__ import annotations

import ast
import json
import os
from pathlib import Path
from typing import Any

import yaml

from .. import handlers
from ..handlers.core import settings as stored
from ..handlers.errors import FileError
from ..handlers.host.files import files_in, write_atomically
from ..handlers.loading import source as files
from ..handlers.loading.imports import import_root, local_modules
from ..handlers.loading.source import CONFIG, MANIFEST, TASK_FILE, Code, Step
from . import catalogue
from .architecture_code import add_architecture_code
from .finding import USER_FILES, ModelSpec
from .model_files import add_as_it_is, add_weights, copy

BUNDLE = "_pixserve_handlers"
ENTRY = "pixserve_entry.py"
SAMPLE_REQUEST = "sample-request.json"
"""What `check` and `deploy` send to a model that needs more than a photo."""

_CHAIN_FILE, _FACE_DETECTOR = "chain.yaml", "face-detector.onnx"
_A_DAY = 86_400
_HOOKS = f'''"""SageMaker's hooks, for when the manifest's handler is not used."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from {BUNDLE}.sagemaker.hooks import input_fn, model_fn, output_fn, predict_fn
'''


def lay_out(model: ModelSpec, folder: Path, for_sagemaker: bool = False) -> None:
    try:
        add_bundle(folder)
        manifest = _add_model(model, folder) | {"modelVersion": "1.0", "handler": ENTRY}
        if for_sagemaker:
            _write(folder / "code/inference.py", _HOOKS)
        if model.requirements:
            # The toolkit installs the one; TorchServe the other, if it is configured to.
            copy(
                model.requirements, folder / ("code" if for_sagemaker else "") / "requirements.txt"
            )
            manifest |= {} if for_sagemaker else {"requirementsFile": "requirements.txt"}
        _write(folder / ENTRY, f"from {BUNDLE}.torchserve.entry import handle  # noqa: F401\n")
        _write(folder / MANIFEST, json.dumps({"runtime": "python", "model": manifest}, indent=2))
    except OSError as error:
        raise FileError(
            f"Cannot assemble the model: {error}. Check that file, and the room left in TMPDIR."
        ) from None


def add_bundle(folder: Path) -> None:
    handlers_folder = Path(handlers.__file__).parent
    for path in files_in(handlers_folder):
        copy(path, folder / BUNDLE / path.relative_to(handlers_folder))


def _add_model(model: ModelSpec, folder: Path) -> dict[str, Any]:
    """Adds its files and its model-config.yaml, and returns what the manifest must say of them."""
    source = model.source
    places: dict[str, Any] = {**_add_user_files(model, folder)}
    if source.steps:
        copy(source.weights, folder / (weights := _CHAIN_FILE))
    elif source.function:
        weights = Code.parse(places["function"]).path.as_posix()
    else:
        weights = (add_as_it_is if source.script else add_weights)(source.weights, folder)
        add_architecture_code(model, folder)
    if not source.is_first_version:
        places["version"] = files.SECTION_VERSION
    if source.face_detector:
        places["face_detector"] = _FACE_DETECTOR
        copy(source.face_detector, folder / _FACE_DETECTOR)
    if source.steps:
        places["steps"] = [
            _add_step(s, folder, f"steps/{n}") for n, s in enumerate(source.steps, 1)
        ]
    for name in _known_models_in(source.script) if source.script else ():
        copy(catalogue.weights_of(name), folder / files.NAMED_MODELS / f"{name}.pt")
    _write(folder / CONFIG, yaml.safe_dump(_model_config(model, places), sort_keys=False))
    return {"modelName": model.name, "serializedFile": weights, "configFile": CONFIG}


def _add_step(step: Step, archive: Path, place: str) -> dict[str, Any]:
    manifest = _add_model(ModelSpec(step.name, step.source, step.settings), archive / place)
    _write(archive / place / MANIFEST, json.dumps({"model": manifest}, indent=2))
    params, places = dict(step.params), dict[str, str]()
    for name in [name for name, value in params.items() if isinstance(value, Path)]:
        places[name] = f"inputs/{len(places) + 1}"
        copy(params.pop(name), archive / place / places[name])
    return {
        "name": step.name,
        "folder": place,
        "from": dict(step.wires),
        "params": params,
        "files": places,
    }


def _known_models_in(script: Path) -> set[str]:
    """The names that a script, or a module that it imports, gives to `pixserve.load`."""
    codes = [code for path in local_modules(script) if b"pixserve" in (code := path.read_bytes())]
    calls = (
        call for code in codes for call in ast.walk(ast.parse(code)) if isinstance(call, ast.Call)
    )
    found = set()
    for call in (call for call in calls if ast.unparse(call.func) in {"pixserve.load", "load"}):
        given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "model")]
        found.add(getattr(given[0], "value", None) if given else catalogue.DEFAULT_MODEL)
    return found.intersection(catalogue.NAMES)  # type: ignore[return-value]


def _model_config(model: ModelSpec, code: dict[str, Any]) -> dict[str, Any]:
    settings = model.settings
    return {
        "minWorkers": settings.workers or 1,
        "maxWorkers": settings.workers or 1,
        "batchSize": settings.batch_size or 1,
        "jobQueueSize": settings.max_queue,
        "maxBatchDelay": settings.batch_delay_ms,
        # The handler's own watchdog is sooner, and can tell a long job from a stuck one.
        "responseTimeout": _A_DAY,
        "startupTimeout": settings.load_seconds + settings.stall_seconds,
        stored.SECTION: settings.to_stored(),
        files.SECTION: code,
    }


def _add_user_files(model: ModelSpec, folder: Path) -> dict[str, str]:
    """Copies them with their places relative to each other kept, and says where the code went."""
    source = model.source
    script = Code(source.script) if source.script else None
    roles = {"model_file": source.model_file, "handler": source.handler, "script": script}
    roles["function"] = source.function
    code = {role: given for role, given in roles.items() if given}
    paths = [path for given in code.values() for path in local_modules(given.path)]
    paths += [path for extra in source.extra_files for path in files_in(extra)]
    if not paths:
        return {}
    roots = [import_root(given.path) for given in code.values()]
    root = Path(os.path.commonpath([*roots, *(path.parent for path in paths)]))
    for path in paths:
        copy(path, folder / USER_FILES / path.relative_to(root))
    places = {
        role: str(Code(USER_FILES / given.path.relative_to(root), given.name))
        for role, given in code.items()
    }
    if source.warm_up:
        places["warm_up"] = f"warm-up{source.warm_up.suffix}"
        copy(source.warm_up, folder / places["warm_up"])
    return places


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


_TASK_FORMAT_VERSION = 1


def note_task(folder: Path, task: str) -> None:
    if task != "pictures":
        with write_atomically(folder / TASK_FILE) as file:
            file.write(json.dumps({"version": _TASK_FORMAT_VERSION, "task": task}).encode())


def makes_pictures(folder: Path) -> bool:
    return not (folder / TASK_FILE).is_file()


SERVE_CONFIG = "config.yaml"
DEPLOYMENT = "deployment.py"


def add_ray_files(folder: Path, name: str) -> None:
    application = {"name": name, "route_prefix": "/", "import_path": "deployment:build"}
    files = {
        SERVE_CONFIG: yaml.safe_dump({"applications": [application]}, sort_keys=False),
        DEPLOYMENT: f"from {BUNDLE}.ray.image import build  # noqa: F401\n",
    }
    for file_name, text in files.items():
        with write_atomically(folder / file_name) as file:
            file.write(text.encode())
