"""Gathers the flags of `serve`: the command line outranks variables, and both a server file."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from ..archiver.model import FILE_OPTIONS
from ..handlers.core import values
from ..handlers.core.values import Parser
from ..handlers.errors import SettingsError
from ..serving.server_file import (
    AS_FLAG,
    SERVER_FLAGS,
    Options,
    outranking,
    parsed_flag,
    with_server_file,
)

OTHER_FLAGS: dict[str, Parser] = {
    **dict.fromkeys([*FILE_OPTIONS, "name", "server_file"], values.text),
    "workers": str,
    "extra_files": lambda text: text.split(os.pathsep),
    "models": shlex.split,
}
"""Those that a server file has under each model, if at all. `--set` has its own variable."""


def variable_for(keyword: str) -> str:
    return f"PIXSERVE_{AS_FLAG.get(keyword, keyword).upper()}"


def gather(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """`flags` are the command line's, with None for any that it lacks."""
    given = {k: v for k, v in flags.items() if v is not None and v is not False and v != []}
    options = outranking(given, _from_variables())
    return outranking(with_server_file(options), defaults)


def _from_variables() -> Options:
    options = {}
    for keyword, parse in (SERVER_FLAGS | OTHER_FLAGS).items():
        text = os.environ.get(name := variable_for(keyword), "")
        # Kubernetes sets PIXSERVE_PORT to such a URL wherever a Service is called pixserve.
        if text and not (name.endswith("_PORT") and text.startswith("tcp://")):
            try:
                options[keyword] = parsed_flag(name, parse, text)
            except SettingsError as error:
                raise SettingsError(
                    str(error) if name in str(error) else f"{name}: {error}"
                ) from None
    return options
