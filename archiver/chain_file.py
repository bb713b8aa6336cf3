"""Reads a chain, which is a YAML file of steps. See docs/reference/chains.md."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..handlers.core import settings as stored
from ..handlers.core.settings import Settings
from ..handlers.core.values import key_name, quoted
from ..handlers.errors import ModelError, SettingsError, summarise
from ..handlers.images.decode import SUFFIXES
from ..handlers.loading.source import STEP_INHERITS, Code, Source, Step
from .config_file import beside, read_yaml, with_paths_from
from .finding import CHAIN_SUFFIXES, ModelSpec, model_beside

MOST_STEPS = 32

_SERVER_SETTINGS = {
    *("workers", "batch_size", "batch_delay_ms", "max_queue", "stall_seconds", "max_bytes"),
    *("max_reply_bytes", "scene_cuts", "idle_seconds"),
}
_CHAIN_SETTINGS = {*_SERVER_SETTINGS, *STEP_INHERITS, "max_side", "region", "face_detector"}
_CHAIN_SETTINGS |= {"segment_frames", "max_video_bytes", "max_frames", "max_clip_seconds"}
_EXAMPLE = "Write `steps:`, and under it a line such as `- model: upscale-x2` for each step."

Resolver = Callable[..., ModelSpec]


def read_chain(
    path: Path, overrides: Mapping[str, Any], resolve: Resolver
) -> tuple[tuple[Step, ...], Settings]:
    """`resolve` takes a step's model with its `model_file` and `settings`."""
    content = read_yaml(path)
    content = {key_name(k): v for k, v in content.items()} if isinstance(content, dict) else {}
    entries = content.pop("steps", None)
    if entries is None and content.keys() & {"models", "port", "host", "token_file"}:
        raise SettingsError(
            f"{path.name} is a server file, which only `pixserve serve {path.name}` takes. "
            "Give one of its models."
        )
    if not isinstance(entries, list) or not 0 < len(entries) <= MOST_STEPS:
        raise SettingsError(f"{path.name} has no list of 1 to {MOST_STEPS} steps. {_EXAMPLE}")
    try:
        own = with_paths_from(path, stored.without_version(content))
        settings = Settings().updated(own).updated(overrides)
    except SettingsError as error:
        raise SettingsError(f"{path.name}: {error}") from None
    steps: list[Step] = []
    for number, entry in enumerate(entries, 1):
        try:
            steps.append(_step(entry, path, settings, [step.name for step in steps], resolve))
        except (SettingsError, ModelError) as error:
            raise type(error)(f"{path.name}, step {number}: {error}") from None
        except (OSError, RuntimeError) as error:  # a name that is too long, or an unknown ~user
            raise SettingsError(
                f"{path.name}, step {number}: {summarise(error).rstrip('.')}. Check its paths."
            ) from None
    return tuple(steps), settings


def check_chain_settings(settings: Settings) -> None:
    for name in (each.name for each in fields(Settings) if each.name not in _CHAIN_SETTINGS):
        if getattr(settings, name) != getattr(Settings, name):
            raise SettingsError(
                f"The setting {name} is for one model, and this is a chain. Write it in the "
                "chain's file, under the step that it is meant for."
            )


def _step(entry: object, path: Path, chain: Settings, taken: list[str], resolve: Resolver) -> Step:
    entry = {"model": entry} if isinstance(entry, str) else entry
    given = {key_name(k): v for k, v in entry.items()} if isinstance(entry, dict) else {}
    model, name = given.pop("model", None), given.pop("name", None)
    function = given.pop("function", None)
    if function is not None and (model or given.get("model_file")):
        raise SettingsError("It has a `function` and a model. Give each a step of its own.")
    if not isinstance(model := model or function, str) or not model.strip():
        raise SettingsError(f"It is {quoted(entry)}, which names no model. {_EXAMPLE}")
    if model.lower().endswith(CHAIN_SUFFIXES):
        raise SettingsError(f"Its model, {model}, is a chain itself. Copy its steps to here.")
    if Code.parse(model).path.suffix == ".py" and not function:
        raise SettingsError(f"Its model, {model}, is code. Write `function: FILE.py:NAME`.")
    wires, params = (_mapping(key, given.pop(key, None)) for key in ("from", "params"))
    model_file, extras = given.pop("model_file", None), given.pop("extra_files", None) or []
    if misplaced := sorted(given.keys() & _SERVER_SETTINGS):
        raise SettingsError(f"{misplaced[0]} holds for the whole chain. Move it above `steps`.")
    settings = with_paths_from(path, given)
    if Settings().updated(settings).region == "faces":
        settings.setdefault("face_detector", chain.face_detector)

    extras = extras if isinstance(extras, list) else [extras]
    found = resolve(
        _function(path, model) if function else model_beside(path, model),
        model_file=model_file and beside(path, model_file),
        extra_files=[beside(path, extra) for extra in extras],
        settings=settings,
    )
    if found.source.script or found.source.handler or found.requirements:
        raise ModelError(
            f"{model} brings a script, a handler or requirements, which a step cannot have. "
            "Give its weights file."
        )
    for key, value in params.items():
        if isinstance(value, str) and Path(value).suffix.lower() in SUFFIXES:
            params[key] = beside(path, value)
            if not params[key].is_file():
                raise SettingsError(f"There is no file {value!r} for {key}. Check the path.")
    return Step(_name(name, found.name, taken), found.source, found.settings, wires, params)


def _function(path: Path, text: str) -> ModelSpec:
    code = Code.parse(text.strip())
    if not code.name:
        raise SettingsError(f"Its function is {quoted(text)}. Write it as FILE.py:NAME.")
    if not (file := Path(beside(path, str(code.path))).resolve()).is_file():
        raise SettingsError(f"There is no file {str(code.path)!r}. Check the path.")
    return ModelSpec(code.name, Source(file, function=Code(file, code.name)), Settings())


def _mapping(key: str, value: object) -> dict[str, Any]:
    plain = (str, int, float, list)
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(v, plain) for v in value.values()):
        example = "{mask: request.mask}" if key == "from" else "{sigma: 0.1}"
        raise SettingsError(f"`{key}` is {quoted(value)}, but must be a mapping such as {example}.")
    return {str(name): inner for name, inner in value.items()}


def _name(given: object, model: str, taken: list[str]) -> str:
    taken = [*taken, "request"]
    if given is None:
        model = model.replace(".", "_")
        return f"{model}-{len(taken)}" if model in taken else model
    if not re.fullmatch(r"[\w-]+", str(given)) or str(given) in taken:
        raise SettingsError(
            f"Its name is {quoted(given)}. Give it one of letters, digits, '_' and '-' that no "
            "other step has, and that is not `request`."
        )
    return str(given)
