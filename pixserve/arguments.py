"""The command line's commands and flags."""

from __future__ import annotations

import argparse

from . import __version__


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="pixserve", description="Photo in, PNG out: serve an image generator with one command."
    )
    root.add_argument("--version", action="version", version=f"pixserve {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    model_help = "a weights file, a folder, a .mar, or a known name such as upscale-x2"

    serve = _command(commands, "serve", "serve models over HTTP, in the foreground")
    serve.add_argument("models", nargs="*", metavar="MODEL", help=f"{model_help} (the default)")
    serve.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    serve.add_argument("--no-auth", action="store_true", help="allow a host other than loopback")
    serve.add_argument("--name", help="the model's name in URLs (default: its file's)")
    serve.add_argument("--workers", metavar="N", help="processes a model (default: 1, or 1 a GPU)")
    serve.add_argument("--engine", choices=["torchserve"], default="torchserve")

    run = _command(commands, "run", "run files and folders through a model, with no server")
    run.add_argument("model", metavar="MODEL", help=model_help)
    run.add_argument("inputs", nargs="+", metavar="INPUT", help="an image or a folder of them")
    run.add_argument("-o", "--output", required=True, help="a file for one image, else a folder")
    run.add_argument("--format", help="png, jpeg, webp or npy (default: by suffix, else png)")
    run.add_argument("--quality", type=int, help="1 to 100, for JPEG and WebP")

    build = _command(commands, "build", "write a self-contained archive for TorchServe")
    build.add_argument("model", metavar="MODEL", help=model_help)
    build.add_argument("-o", "--output", required=True, help="the .mar to write")
    build.add_argument("--name", help="the model's name in URLs (default: its file's)")

    bench = _command(commands, "bench", "compare the runtimes on this machine")
    bench.add_argument("model", metavar="MODEL", help=model_help)
    bench.add_argument("--size", type=int, default=512, help="the image's side (default: 512)")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")

    config = commands.add_parser("config", help="print a config.properties for plain TorchServe")
    config.set_defaults(verbose=False)
    return root


def _command(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], name: str, summary: str
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
    model = command.add_argument_group("the model")
    model.add_argument("--model-file", metavar="FILE.py[:Class]", help="the network's class")
    model.add_argument("--handler", metavar="FILE.py[:Class]", help="a subclass of ImageHandler")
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
    command.add_argument("-v", "--verbose", action="store_true", help="show logs and tracebacks")
    return command
