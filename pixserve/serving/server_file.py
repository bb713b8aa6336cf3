"""Reads a server file, whose keys are the flags of `serve`, and puts it below other flags."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..archiver.config_file import Located, beside, read_bytes, read_yaml, with_paths_from
from ..archiver.finding import CHAIN_SUFFIXES, model_beside
from ..archiver.model import FILE_OPTIONS, check_name
from ..handlers.core import values
from ..handlers.core.settings import Settings
from ..handlers.core.values import Parser, key_name, nearest, quoted, whole_number
from ..handlers.errors import SettingsError
from ..handlers.loading.source import Code
from .hosting import checked_database, checked_origin, is_url
from .ports import ipv4_address
from .tokens import HOW_TO_MAKE, checked_secret

FORMAT_VERSION = 1
ACCESS = ("token", "token_file", "no_auth")
"""They exclude each other, so the source that gives any of them decides all three."""

Options = dict[str, Any]


def _host(value: Any) -> str:
    return str(ipv4_address(values.text(value)))


def _origins(value: Any) -> list[str]:
    given = value if isinstance(value, list) else str(value).replace(",", " ").split()
    return [checked_origin(str(each)) for each in given]


def _token(value: Any) -> str:
    if value is None:
        raise SettingsError(f"The token has no value. Give the secret itself; {HOW_TO_MAKE}")
    if not isinstance(value, str):
        raise SettingsError("YAML reads this token as something other than text. Put it in quotes.")
    return checked_secret(value)


_PATHS = ("token_file", "tls_cert", "tls_key", "log_file", "jobs_dir")
SERVER_FLAGS: dict[str, Parser] = {
    **dict.fromkeys(["host", "metrics_host"], _host),
    **dict.fromkeys(["port", "metrics_port"], whole_number(0, 65_535)),
    **dict.fromkeys(["max_workers", "jobs_max_mb", "jobs_keep_seconds"], whole_number(1)),
    **dict.fromkeys(["no_auth", "verbose"], values.boolean),
    **dict.fromkeys([*_PATHS, "address"], values.text),
    "drain_seconds": whole_number(0),
    "token": _token,
    "jobs_database": checked_database,
    "cors_origins": _origins,
    "log_format": values.one_of("text", "json"),
    "engine": values.one_of("torchserve", "ray"),
}
AS_FLAG = {"cors_origins": "cors_origin", "extra_files": "extra_file"}
_AS_KEYWORD = {flag: keyword for keyword, flag in AS_FLAG.items()}


def is_server_file(model: object) -> bool:
    """Whether what was given as a MODEL is one. A chain is YAML too, and has `steps`."""
    if not (isinstance(model, str | os.PathLike) and str(model).lower().endswith(CHAIN_SUFFIXES)):
        return False
    path = Path(model).expanduser()
    content = read_yaml(path) if os.path.isfile(path) else None  # noqa: PTH113
    keys = {key_name(key) for key in content} if isinstance(content, dict) else set()
    return "steps" not in keys and bool(keys & {"models", *SERVER_FLAGS, *AS_FLAG.values()})


def with_server_file(options: Options) -> Options:
    """Adds what the file says that `options` has as `server_file`, or among its `models`."""
    options, given = dict(options), options.get("models", [])
    paths = list(filter(is_server_file, given))
    models = [model for model in given if model not in paths]
    paths += [options.pop("server_file")] if "server_file" in options else []
    if not paths:
        return options
    if len({os.path.realpath(Path(path).expanduser()) for path in paths}) > 1:
        raise SettingsError(f"{paths[0]} and {paths[-1]} are both server files. Give one.")
    from_file = read_server_file(Path(paths[0]).expanduser())
    own = [_with_flags(model, options) for model in from_file.pop("models", [])]
    return outranking(options, from_file) | {"models": own + models}


def outranking(higher: Mapping[str, Any], lower: Mapping[str, Any]) -> Options:
    decided = ACCESS if any(higher.get(key, False) is not False for key in ACCESS) else ()
    return {key: value for key, value in lower.items() if key not in decided} | dict(higher)


def _with_flags(model: Options, options: Options) -> Options:
    """Leaves out of a model's entry what a flag or a variable sets for all models."""
    decided = {*options.get("settings", ()), *options.keys() & {*_model_keys()}}
    return {key: value for key, value in model.items() if key not in decided}


def parsed_flag(name: str, parse: Parser, value: object) -> Any:
    try:
        return parse(value)
    except ValueError as expected:
        raise SettingsError(f"{name} is {quoted(value)}, but must be {expected}.") from None


def read_server_file(path: Path) -> Options:
    file, options = Located(path, read_bytes(path)), Options()
    if not isinstance(file.content, dict):
        raise SettingsError(
            f"{path.name} is no server file. Write one `key: value` a line, such as `port: 8080`."
        )
    for key, value in file.content.items():
        name = _AS_KEYWORD.get(key_name(key), key_name(key))
        if name == "models":
            options[name] = _models(file, key, value)
            continue
        with file.at(key):
            if name in options:
                raise SettingsError(f"{name} is given twice. Keep one.")
            if name != "version":
                options[name] = _server_flag(path, name, value)
            elif str(value).removesuffix(".0") != str(FORMAT_VERSION):
                raise SettingsError(
                    f"The file is in format {quoted(value)}, and this pixserve reads format "
                    f"{FORMAT_VERSION}. Upgrade pixserve."
                )
            if len(both := [each for each in ACCESS if options.get(each)]) > 1:
                raise SettingsError(f"{both[0]} and {both[1]} exclude each other. Keep one.")
    return options


def _server_flag(path: Path, name: str, value: object) -> Any:
    if name in _model_keys():
        raise SettingsError(f"{name} belongs to a model. Move it under one, in `models`.")
    if name not in SERVER_FLAGS:
        known = [*SERVER_FLAGS, "models", "version"]
        raise SettingsError(f"There is no key {quoted(name)}. {nearest(name, known)}")
    parsed = parsed_flag(name, SERVER_FLAGS[name], value)
    if name in {"token_file", "tls_cert", "tls_key"}:
        return _existing(path, parsed)
    return str(beside(path, parsed)) if name in _PATHS and not is_url(parsed) else parsed


def _models(file: Located, key: str, entries: object) -> list[Options]:
    with file.at(key):
        if not (isinstance(entries, dict) and entries):
            raise SettingsError("Under `models`, write an indented `NAME: MODEL` for each model.")
    models = []
    for name, entry in entries.items():
        model: Options = {"name": str(name)}
        for inner, value in entry.items() if isinstance(entry, dict) else [("model", entry)]:
            with file.at(key, name, inner):
                option = _AS_KEYWORD.get(key_name(inner), key_name(inner))
                if option in model and option != "name":
                    raise SettingsError(f"{option} is given twice. Keep one.")
                model |= _model_option(file.path, option, value)
        with file.at(key, name):
            if isinstance(name, bool):
                raise SettingsError("YAML reads this name as true or false. Put it in quotes.")
            check_name(model["name"])
            if "model" not in model:
                raise SettingsError(f"{name} has no `model`. Give its file, or a known name.")
        models.append(model)
    return models


def _model_option(path: Path, name: str, value: object) -> Options:
    if name in SERVER_FLAGS:
        raise SettingsError(f"{name} belongs to the server. Move it out of `models`.")
    if name not in (known := _model_keys()):
        raise SettingsError(f"There is no key {quoted(name)}. {nearest(name, known)}")
    if name == "model":
        model = model_beside(path, parsed_flag(name, values.text, value))
        return {name: model if isinstance(model, str) else _existing(path, model)}
    if name == "extra_files":
        paths = value if isinstance(value, list) else [value]
        return {name: [_existing(path, parsed_flag(name, values.text, each)) for each in paths]}
    if name in {"model_file", "handler"}:
        code = Code.parse(parsed_flag(name, values.text, value))
        return {name: str(Code(Path(_existing(path, code.path)), code.name))}
    if name in FILE_OPTIONS:
        return {name: _existing(path, parsed_flag(name, values.text, value))}
    return with_paths_from(path, {name: value})


def _model_keys() -> list[str]:
    return ["model", *FILE_OPTIONS, *(each.name for each in fields(Settings))]


def _existing(file: Path, given: object) -> str:
    if not os.path.exists(path := beside(file, given)):  # noqa: PTH110
        raise SettingsError(f"There is no file {quoted(str(given))} beside it. Check the path.")
    return str(path)
