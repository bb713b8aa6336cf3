"""The flags that every command with a MODEL shares."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..archiver.model import FILE_OPTIONS
from ..handlers.core.settings import Settings
from ..handlers.core.values import key_name, quoted
from ..handlers.errors import SettingsError

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

MODEL_HELP = (
    "a file, folder, archive, chain, URL, s3:// or hf:// address, or known name such as upscale-x2"
)
NAME_HELP = "the model's name in URLs (default: its file's)"


def add_command(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    """Give it `set_defaults(action=function)`, which takes the arguments and returns a status."""
    command = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    command.add_argument("-v", "--verbose", action="store_true", help="show logs and tracebacks")
    return command


def add_model_command(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    command = add_command(commands, name, summary)
    model = command.add_argument_group("the model")
    model.add_argument("--model-file", metavar="FILE.py[:Class]", help="the network's class")
    model.add_argument("--handler", metavar="FILE.py[:Class]", help="a subclass of ImageHandler")
    model.add_argument(
        "--script", metavar="FILE.py", help="your own load_model and predict, or SageMaker's hooks"
    )
    model.add_argument("--warm-up", metavar="FILE", help="a request that the script must answer")
    model.add_argument(
        "--requirements", metavar="FILE.txt", help="the packages that your code needs"
    )
    model.add_argument(
        "--extra-file",
        dest="extra_files",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder that your code reads; may be repeated",
    )
    model.add_argument("--config", metavar="FILE.yaml", help="settings, one `key: value` a line")
    model.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one setting, such as range=0..255; may be repeated",
    )
    return command


def add_params(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--param",
        dest="params",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a further input or an option, such as mask=mask.png or strength=0.5; may be repeated",
    )


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those flags as keywords for the Python API."""
    settings = {key_name(k): v for k, v in assigned("--set", arguments.settings).items()}
    Settings().updated(settings)  # so that a slip is named before anything starts
    return {"settings": settings} | {key: getattr(arguments, key) for key in FILE_OPTIONS}


def assigned(flag: str, assignments: list[str]) -> dict[str, str]:
    if odd := [text for text in assignments if "=" not in text]:
        raise SettingsError(f"{flag} takes KEY=VALUE, and got {quoted(odd[0])}.")
    return dict(text.split("=", 1) for text in assignments)
